"""Describe an error in one line, with the place in the user's code where it was raised."""

import sysconfig
import traceback
from pathlib import Path

import ebmlab

MAX_LENGTH = 600
_NOT_USERS = (Path(ebmlab.__file__).parent, Path(sysconfig.get_path("stdlib")))


def describe(error: BaseException) -> str:
    """Return the error's type and message, and the user's file and line if their code is involved."""
    message = f"{type(error).__name__}: {' '.join(str(error).split())[:MAX_LENGTH]}"
    place = place_in_users_code(error)
    return message if place in message else message + place


def place_in_users_code(error: BaseException) -> str:
    """Return text such as " (mine.py, line 12, in setup)", or "" if no frame is in the user's code."""
    place = ""
    cause: BaseException | None = error
    while cause:
        frames = traceback.extract_tb(cause.__traceback__)
        for frame in frames:
            if is_users_file(frame.filename):
                path = Path(frame.filename)
                shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
                place = f" ({shown}, line {frame.lineno}, in {frame.name})"
        cause = cause.__cause__
    return place


def is_users_file(name: str) -> bool:
    """Return whether a source file is neither ebmlab's, Python's, nor that of an installed package."""
    path = Path(name)
    if path.suffix != ".py" or not path.is_absolute() or {"site-packages", "dist-packages"} & {*path.parts}:
        return False
    return not any(path.is_relative_to(folder) for folder in _NOT_USERS)

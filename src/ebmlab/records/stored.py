"""What every stored JSON file shares: a format number, atomic writes and clear read errors."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ebmlab.atomic import write_text
from ebmlab.errors import InputError

FORMAT = 1


def explain(error: ValidationError, prefix: str = "") -> str:
    """pydantic's complaints on one line, each under its dotted key."""
    complaints = []
    for problem in error.errors():
        key = ".".join(map(str, filter(None, (prefix, *map(str, problem["loc"])))))
        unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        complaint = "unknown key" if unknown else problem["msg"].removeprefix("Value error, ")
        complaints.append(f"{key}: {complaint}" if key else complaint)
    return "; ".join(complaints)


class _Header(BaseModel):
    format: int


class Stored(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> Self:
        content = path.read_bytes()
        try:
            if (found := _Header.model_validate_json(content).format) > FORMAT:
                raise InputError(f"{path} has format {found}, which needs a newer ebmlab")
            return cls.model_validate_json(content)
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {explain(error)}") from None

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")

"""Finding a pretrained model's files: in a folder, in the hub's cache or on the hub."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from logging import WARNING, getLogger
from pathlib import Path
from types import ModuleType

from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.arrays import file_digest
from ebmlab.files.network import offline

SETTINGS = ("config.json", "*processor_config.json")
WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")  # in the order in which the loaders prefer them
NEEDED = "config.json, model.safetensors or pytorch_model.bin and, unless it is timm's, an image processor"


def extra(package: str, needer: str) -> ModuleType:
    for name in ("timm", "httpx", "httpx2"):  # under Hydra's logging, they would report each load and request
        if not (logger := getLogger(name)).level:
            logger.setLevel(WARNING)
    try:
        return import_module(package)
    except ImportError:
        raise InputError(
            f"{needer} needs {package}, of the hub extra: in ebmlab's folder, pip install '.[hub]'"
        ) from None


def model_folder(source: str, role: str) -> Path:
    """`source` is a folder or `owner/name`. A cached model is used as it is, so that results stay put."""
    if (local := Path(source).expanduser()).is_dir() and source:
        if not _is_whole(local):
            raise InputError(f"the {role} {source} needs {NEEDED}")
        return local
    if source.count("/") != 1 or source.startswith((".", "/", "~")):
        examples = "timm/resnet18.a1_in1k or facebook/dinov2-small"
        raise InputError(f"the {role} {source!r} is no folder, and no hub model's name such as {examples}")
    download = extra("huggingface_hub", f"the {role} {source}").snapshot_download
    why = "it is not in the hub's cache, and EBMLAB_OFFLINE is set"
    for cached in (True,) if offline() else (True, False):
        for weights in WEIGHTS:
            files = [*SETTINGS, "*.index.json", weights]
            try:
                folder = Path(download(source, allow_patterns=files, local_files_only=cached))
            except Exception as error:  # of the hub, the cache or the connection
                why = why if cached else cause(error)
                continue
            if _is_whole(folder):
                return folder
            why = why if cached else f"an image model has {NEEDED}"
    raise MissingDataError(f"the {role} {source} is no folder, and cannot be had from the hub: {why}")


def model_digest(folder: Path) -> str:
    """Of the files that a model is loaded from. Others, such as a model card, may come and go."""
    files = sorted([*(file for pattern in SETTINGS for file in folder.glob(pattern)), *_weights(folder)])
    digests = [(file.name, file_digest(file)) for file in files]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]


def _weights(folder: Path) -> list[Path]:
    return next(filter(None, (list(folder.glob(pattern)) for pattern in WEIGHTS)), [])


def _is_whole(folder: Path) -> bool:
    """The hub's cache has only what was asked for, and only what had arrived."""
    weights, settings = _weights(folder), folder / "config.json"
    shards = (int(found[1]) for file in weights if (found := re.search(r"-of-(\d+)", file.name)))
    if not settings.is_file() or len(weights) < next(shards, 1):
        return False
    return b'"architecture"' in settings.read_bytes() or any(
        folder.glob(SETTINGS[1])
    )  # timm has no processor


@contextmanager
def quiet(logging: ModuleType) -> Iterator[None]:
    """For transformers' `logging`: each run loads the model again, and would print a bar and unused heads."""
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__

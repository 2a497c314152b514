"""Find a pretrained model's files in a local folder, in the Hugging Face cache or on the hub."""

import hashlib
import json
import logging
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ebmlab.errors import InputError, MissingDataError
from ebmlab.files.arrays import file_digest
from ebmlab.files.network import offline
from ebmlab.files.watching import note_input

CONFIG_FILE = "config.json"
PROCESSOR_PATTERN = "*processor_config.json"
SHARD_INDEX_PATTERN = "*.index.json"
# The formats of weights, in the order in which timm and transformers prefer them.
WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
REQUIRED_FILES = (
    "config.json, its weights (model.safetensors or pytorch_model.bin) and, unless it is a timm model, "
    "preprocessor_config.json"
)
MAX_ERROR_LENGTH = 300


def import_extra(package: str, needed_by: str) -> ModuleType:
    """Import a package of the optional `hub` extra, or explain how to install it.

    Args:
        package: The module to import.
        needed_by: What needs it, as the subject of the error message: "this backbone", for example.
    """
    # Hydra logs at the INFO level, at which these libraries would report every load and request.
    for name in ("timm", "httpx", "httpx2"):
        logger = logging.getLogger(name)
        if logger.level == logging.NOTSET:
            logger.setLevel(logging.WARNING)
    try:
        return import_module(package)
    except ImportError:
        raise InputError(
            f"{needed_by} needs {package}, which is part of the hub extra. "
            "To install it, run pip install '.[hub]' in ebmlab's folder."
        ) from None


def model_folder(source: str, role: str) -> Path:
    """Return the folder that holds a model's files, and download them first if necessary.

    A model that is already in the cache is never updated, so results do not change when its authors
    publish new weights.

    Args:
        source: A local folder, or the name of a hub model in the form `owner/name`.
        role: What the model is used as, such as "backbone". It appears in error messages.

    Raises:
        InputError: `source` is neither a model's folder nor a well-formed name.
        MissingDataError: The model is not cached and cannot be downloaded.
    """
    local = Path(source).expanduser()
    note_input(local)
    if source and local.is_dir():
        if not _is_complete(local):
            raise InputError(f"the {role} in the folder {source} is incomplete: it needs {REQUIRED_FILES}")
        return local
    if source.count("/") != 1 or source.startswith((".", "/", "~")):
        raise InputError(
            f"the {role} {source!r} matches no folder and no hub model's name. Such a name has the form "
            "owner/name, as in timm/resnet18.a1_in1k or facebook/dinov2-small."
        )

    hub = import_extra("huggingface_hub", f"the {role} {source}")
    try:
        return _snapshot(hub, source, cached_only=True)
    except MissingDataError:
        reason = "it is not in the hub's cache, and EBMLAB_OFFLINE is set"
    if not offline():
        try:
            return _snapshot(hub, source, cached_only=False)
        except MissingDataError as error:
            reason = str(error)
    raise MissingDataError(f"the {role} {source} is not a local folder, and cannot be downloaded: {reason}")


def model_digest(folder: Path) -> str:
    """Hash the files that a model is loaded from. Other files, such as its model card, are ignored."""
    files = [*folder.glob(CONFIG_FILE), *folder.glob(PROCESSOR_PATTERN), *_weight_files(folder)]
    digests = [(file.name, file_digest(file)) for file in sorted(files)]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]


def is_timm_model(folder: Path) -> bool:
    """Return whether a folder holds a timm model rather than a transformers model."""
    path = folder / CONFIG_FILE
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    return isinstance(config, dict) and "architecture" in config


def summarise_error(error: Exception) -> str:
    """Shorten another library's error message to one line, so that one of ours can quote it."""
    return " ".join(str(error).split())[:MAX_ERROR_LENGTH] or type(error).__name__


def _snapshot(hub: ModuleType, name: str, cached_only: bool) -> Path:
    """Fetch a hub model with its weights in one format, or raise `MissingDataError` with the reason."""
    for weights in WEIGHT_PATTERNS:
        patterns = [CONFIG_FILE, PROCESSOR_PATTERN, SHARD_INDEX_PATTERN, weights]
        try:
            folder = Path(hub.snapshot_download(name, allow_patterns=patterns, local_files_only=cached_only))
        except Exception as error:  # The hub, the cache and the connection each raise their own types.
            reason = summarise_error(error)
            continue
        if _is_complete(folder):
            return folder
        reason = f"an image model needs {REQUIRED_FILES}"
    raise MissingDataError(reason)


def _weight_files(folder: Path) -> list[Path]:
    """List a folder's weight files in the format that the loaders would choose."""
    for pattern in WEIGHT_PATTERNS:
        if files := list(folder.glob(pattern)):
            return files
    return []


def _is_complete(folder: Path) -> bool:
    """Return whether a folder has every file of its model. An interrupted download leaves only some."""
    for file in folder.glob("*"):
        note_input(file)  # safetensors reads in Rust, where no listener would see it.
    weights = _weight_files(folder)
    if not (folder / CONFIG_FILE).is_file() or len(weights) < _expected_shards(weights):
        return False
    # timm keeps its preprocessing settings in config.json, so it has no processor file.
    return any(folder.glob(PROCESSOR_PATTERN)) or is_timm_model(folder)


def _expected_shards(weights: list[Path]) -> int:
    """Read the number of weight files from a name such as model-00001-of-00003.safetensors."""
    for file in weights:
        if match := re.search(r"-of-(\d+)", file.name):
            return int(match[1])
    return 1

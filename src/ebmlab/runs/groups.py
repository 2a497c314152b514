"""Name the groups of a run's config. A check needs these names before it imports Lightning."""

from typing import Protocol

PART_GROUPS = ("energy", "loss", "sampler", "regulariser", "optimizer", "scheduler")
GROUPS = ("data", *PART_GROUPS)
SHARED_SETTINGS = ("name", "placebo")  # Any `experiment` takes these, whether or not its constructor does.
FIXED_TRAINER_SETTINGS = (
    "plugins",
    "default_root_dir",
    "enable_checkpointing",
    "enable_autolog_hparams",
    "inference_mode",
)


class Dataset(Protocol):
    """Describe what a run needs to know of whatever its `data` group loads."""

    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str: ...

"""Upgrade the files of format 1 in memory when they are read. No other module knows that format."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel


class RecordFields(BaseModel):
    """Declare the fields by which format 1 described a run's code."""

    revision: int | None = None  # a number that each experiment raised by hand
    sources: str | None = None  # a hash of the user's own classes, which is empty if there are none


def upgrade_record(record: Any, dotted: Callable[[Any], dict[str, Any]]) -> None:
    """Fill in the `code` of a format-1 record. It hashed no named files, so its `files` are not known."""
    if record.code:
        return
    experiment = (record.config.get("experiment") or {}).get("name")
    record.code = {"format": "1", f"the revision of {experiment}": str(record.revision)}
    if record.sources is not None:
        targets = sorted(
            str(value) for key, value in dotted(record.config).items() if key.endswith("._target_")
        )
        record.code[f"your classes among {', '.join(targets)}"] = record.sources
    record.files = None


def upgraded_model(
    model: dict[str, Any],
    config: dict[str, Any],
    training_data: Callable[[], Any],
    sizes_of: Callable[[Any], dict[str, Any]],
) -> dict[str, Any]:
    """Return a model.pt with the data's names, scales and sizes. Format 1 gets them from the data again."""
    if "coding" in model:
        return model
    dataset = training_data()
    return model | {
        "coding": getattr(dataset, "preprocessing", {}),
        "hyper_parameters": {"sizes": sizes_of(dataset), "parts": {"energy": config.get("energy")}},
    }


def upgraded_checkpoint(saved: dict[str, Any], module: Any, trainer: Any) -> dict[str, Any] | None:
    """Return the Lightning checkpoint that a format-1 one stands for, or None if `saved` is not one.

    Format 1 had its own training loop, and saved a `learner`, an `optimiser` and a `step`.
    """
    if "learner" not in saved:
        return None
    step, weights = saved["step"], saved["learner"]
    has_optimiser = saved["optimiser"] is not None
    # An early file has no extra state, and a stream or a grid held the only reference to its energy.
    missing: tuple[str, ...] = ("_extra_state",)
    if not any(key.startswith("energy.") for key in weights):
        missing += ("energy.",)
    filled = {key: value for key, value in module.state_dict().items() if key.startswith(missing)}
    return {
        "pytorch-lightning_version": version("pytorch-lightning"),
        "state_dict": filled | weights,
        "loops": {"fit_loop": _loop_at(trainer.fit_loop.state_dict(), step, has_optimiser)},
        "optimizer_states": [saved["optimiser"]] if has_optimiser else [],
        "lr_schedulers": [{"step": step}] if has_optimiser else [],
        "callbacks": {
            "Curves": {"rows": saved["rows"]},
            "Resume": {"threads": saved["threads"], "core_seconds": saved.get("core_seconds", 0.0)},
        },
    }


def _loop_at(loop: dict[str, Any], step: int, has_optimiser: bool) -> dict[str, Any]:
    """Advance the state of a new fit loop to `step`."""
    optimiser_steps = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
    for span in ("total", "current"):
        for name in ("epoch_loop.batch_progress", "epoch_loop.scheduler_progress"):
            loop[name][span] = dict.fromkeys(loop[name][span], step)
        loop["epoch_progress"][span] |= {"ready": 1, "started": 1}
        optimiser_steps[span] = dict.fromkeys(optimiser_steps[span], step if has_optimiser else 0)
    loop["state_dict"] = {"combined_loader": [{"position": step}]}
    loop["epoch_loop.state_dict"] = {"_batches_that_stepped": step}
    return loop


def receipt_key(project: str, group: str) -> list[str]:
    """Return what a wandb receipt's name is a hash of. Format 1 knew no entity, so it is the default's."""
    return [project, group]

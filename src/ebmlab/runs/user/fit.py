"""Train a user's LightningModule, and write a model.pt from which it can be restored."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from ebmlab.diversity import theta
from ebmlab.runs.fit import Attempt, Fitting, fitting
from ebmlab.runs.user.data import LoaderData
from ebmlab.runs.user.keeping import KEY, AttributeKeeper
from ebmlab.runs.user.project import InitialWeights, Project
from ebmlab.runs.user.seeding import seed_data
from ebmlab.runs.user.values import packed
from ebmlab.store.records import Config
from ebmlab.training import checkpoints
from ebmlab.training.checkpoints import RestoreError, State, UnsafeContentError


@dataclass(frozen=True)
class Trained:
    project: Project  # the very objects that were fitted
    best_checkpoint: Path | None  # the one that a monitoring `ModelCheckpoint` selected


def fit(config: Config, data: LoaderData, attempt: Attempt, on_checkpoint: Callable[[], None]) -> Trained:
    """Train the module. Resume from the run's checkpoint only if that restores everything."""
    try:
        return _fit(config, data, attempt, on_checkpoint, checkpoints.recover(attempt.folder.checkpoint))
    except (RestoreError, UnsafeContentError) as error:
        warnings.warn(f"{attempt.folder.path.name} trains from the start, as {error}", stacklevel=1)
    return _fit(config, data, attempt, on_checkpoint, None)


def _fit(
    config: Config, data: LoaderData, attempt: Attempt, on_checkpoint: Callable[[], None], saved: State | None
) -> Trained:
    project = Project(config)
    initial_weights = InitialWeights(project, attempt.needed.get("init_from"))
    with fitting(config, attempt, on_checkpoint) as session:
        keeper = AttributeKeeper(project, saved, lambda: session.resume.position)
        callbacks = [*session.callbacks, initial_weights, keeper]
        project.make_trainer(attempt.folder.path, session.loggers, callbacks)
        seed_data()
        try:
            session.fit(project.trainer, project.module, project.data, resume=saved is not None)
        except RuntimeError as error:
            if keeper.saved and "loading state_dict" in str(error):  # Training has added or resized weights.
                raise RestoreError("the weights in its checkpoint do not fit a new module") from None
            raise
        best = _best_checkpoint(project)
        model = _model_file(project, attempt.folder.checkpoints / "last.pt", best)
        model[KEY] = keeper.final_snapshot()
        model["metrics"] = _training_metrics(project, session)
        model["training_sample"] = torch.tensor(data.training_sample, dtype=torch.int64)
        checkpoints.save(attempt.folder.model, model)
    project.trainer.loggers = [attempt.logger]  # Test scores are not a part of the curves.
    return Trained(project, Path(best.best_model_path) if best else None)


def _best_checkpoint(project: Project) -> ModelCheckpoint | None:
    """Return the first `ModelCheckpoint` that monitors a metric and has saved something."""
    savers = project.trainer.checkpoint_callbacks
    return next((one for one in savers if getattr(one, "monitor", None) and one.best_model_path), None)


def _model_file(project: Project, scratch: Path, best: ModelCheckpoint | None) -> State:
    """Return a Lightning checkpoint of the weights that will be scored, without the optimisers' state."""
    trainer = project.trainer
    trainer.save_checkpoint(scratch, weights_only=False)
    last = trainer.strategy.checkpoint_io.load_checkpoint(scratch)
    model = last | {"scored_weights": {"checkpoint": "last", "step": last["global_step"]}}
    if best:
        model |= trainer.strategy.checkpoint_io.load_checkpoint(best.best_model_path)
        model["loops"] = last["loops"]
        model["scored_weights"] = {
            "checkpoint": "best",
            "step": model["global_step"],
            "monitor": best.monitor,
            "score": float(best.best_model_score),  # type: ignore[arg-type]
        }
    for_training_only = {
        callback.state_key
        for callback in trainer.callbacks
        if type(callback).__module__.startswith("ebmlab.") or callback in trainer.checkpoint_callbacks
    }
    model["callbacks"] = {
        key: state
        for key, state in model["callbacks"].items()
        if key not in for_training_only and packed(state) is not None
    }
    for key in ("optimizer_states", "lr_schedulers", KEY):
        model.pop(key, None)
    # What cannot be loaded safely is left out. If the model needs it, the check of a restore will say so.
    weights = model.pop("state_dict")
    for name in [name for name, value in weights.items() if not torch.is_tensor(value)]:
        if packed(weights[name]) is None:
            del weights[name]
    return {key: value for key, value in model.items() if packed(value) is not None} | {"state_dict": weights}


def _training_metrics(project: Project, session: Fitting) -> dict[str, float]:
    """Return what `callbacks=beta` measured. Scoring replaces the diversity if it can measure it too."""
    beta = project.beta
    if beta is None or beta.last_features is None:
        return {}
    ratios = [row["gradient_ratio"] for row in session.curves.rows if "gradient_ratio" in row]
    return {"diversity": float(theta(beta.last_features)), "gradient_ratio": statistics.median(ratios or [0])}

"""Score a user's LightningModule with `Trainer.test`, or with `Trainer.validate`."""

import math
from pathlib import Path

from ebmlab.errors import DivergenceError, InputError
from ebmlab.runs.user.data import has_test
from ebmlab.runs.user.observing import Observer
from ebmlab.runs.user.project import Project
from ebmlab.scoring import Scores
from ebmlab.store.records import NO_TEST_DATA, Config
from ebmlab.training.checkpoints import State


def validates(config: Config) -> bool:
    return config["evaluation"].get("split") == "validation"


def score(project: Project, checkpoint: Path | None, model: State) -> Scores:
    """Score the project's module, after loading `checkpoint` if one is given. `model` is its model.pt."""
    validating = validates(project.config)
    project.add_callback(observer := Observer())
    logged = project.evaluate(validating, checkpoint)
    require_logged(project, logged)
    finite = {name: value for name, value in logged.items() if math.isfinite(value)}
    if not finite:
        raise DivergenceError(f"{', '.join(logged)} came out not finite")

    scores = Scores(finite, examples_hash=observer.examples_hash, first_batch=observer.first_batch)
    if left_out := [name for name in logged if name not in finite]:
        scores.notes.append(f"Left out where it was not finite: {', '.join(left_out)}.")
    if validating:
        scores.caveats.append("validation data")
        if not has_test(project.config):
            scores.notes.append(NO_TEST_DATA)
    weights = scores.details["scored_weights"] = model.get("scored_weights", {"checkpoint": "last"})
    if "monitor" in weights:
        scores.notes.append(f"The scores are those of the best checkpoint by {weights['monitor']}.")
    _add_diversity(scores, project, model)
    return scores


def require_logged(project: Project, logged: dict[str, float]) -> None:
    if not logged:
        step = "validation_step" if validates(project.config) else "test_step"
        name = type(project.module).__name__
        raise InputError(f"{name}.{step} logs nothing: give it `self.log(name, value)`")


def _add_diversity(scores: Scores, project: Project, model: State) -> None:
    scores.metrics |= model["metrics"]
    if project.beta:
        diversity = project.beta.held_out_diversity()
        if diversity is None:
            scores.notes.append(
                "The diversity is that of the last training batch, as scoring ran no real examples."
            )
        else:
            scores.metrics["diversity"] = diversity

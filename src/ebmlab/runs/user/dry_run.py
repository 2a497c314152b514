"""Try a user's LightningModule briefly before any folder exists, and learn which metrics it logs."""

import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from ebmlab.errors import InputError
from ebmlab.runs.user.data import LoaderData, held_out_hashes
from ebmlab.runs.user.project import InitialWeights, Project
from ebmlab.runs.user.score import require_logged, validates
from ebmlab.runs.user.seeding import seed_data
from ebmlab.store.records import Config
from ebmlab.training.beta import Beta
from ebmlab.training.checkpoints import State

_ONE_BATCH = {"limit_test_batches": 1, "limit_val_batches": 1}
_ONE_STEP = {
    "limit_train_batches": 1,
    "max_epochs": 1,
    "min_epochs": None,
    "min_steps": None,
    "val_check_interval": None,
    "check_val_every_n_epoch": 1,
}


def logged_names(config: Config) -> list[str]:
    """Score the module on one batch, and return the names that it logs, or none if that cannot be told."""
    try:
        return _score_one_batch(config, after_a_step=False)
    except InputError:
        raise
    except Exception:  # Its test may need something that training makes, such as a threshold.
        pass
    try:
        return _score_one_batch(config, after_a_step=True)
    except InputError:
        raise
    except Exception as error:
        # A hook at an epoch's end may fail only because it got one batch, as an AUROC of one class does.
        functions = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        if any(name.startswith("on_") and name.endswith("_end") for name in functions):
            return []
        raise


def _score_one_batch(config: Config, after_a_step: bool) -> list[str]:
    limits = _ONE_BATCH | _ONE_STEP if after_a_step else _ONE_BATCH
    trainer = {key: value for key, value in (config["trainer"] | limits).items() if value is not None}
    with TemporaryDirectory() as scratch:
        project = Project(config | {"trainer": trainer})
        project.make_trainer(Path(scratch))
        if after_a_step:
            seed_data()
            project.trainer.fit(project.module, datamodule=project.data)
        else:
            project.prepare()
        if project.beta:
            project.beta.check(project.module)
        logged = project.evaluate(validates(config))
    require_logged(project, logged)
    return [*logged, *Beta.metrics] if project.beta else list(logged)


def check_initial_weights(config: Config, start: State | None) -> None:
    """Refuse an `init_from` whose weights do not fit, and a placebo that has no weights to move."""
    with TemporaryDirectory() as scratch:
        project = Project(config)
        weights = InitialWeights(project, start)
        if weights.is_pending:
            project.make_trainer(Path(scratch), with_users_callbacks=False)
            project.prepare(lambda: weights.on_fit_start(project.trainer, project.module))


def require_unseen_examples(config: Config, data: LoaderData, start: State) -> None:
    """Refuse to score on examples that the model of `init_from` was trained on."""
    held_out = held_out_hashes(config, validates(config))
    earlier = set(start["training_sample"].tolist()) if "training_sample" in start else set()
    leaked = len(earlier & held_out)
    # Data may hold duplicates. This run's own training examples show how many are to be expected.
    expected = len(held_out.intersection(data.training_sample))
    if leaked > 2 * expected:
        raise InputError(
            f"init_from={config['init_from']} was trained on examples that this run would be scored on "
            f"({leaked} of the {len(earlier)} that it noted). Keep each example on its side of the split."
        )

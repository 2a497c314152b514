"""The groups optimizer, scheduler, trainer, callbacks and logger."""

import copy

import pytest
import torch

from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.store.records import read_curve

TOY = ("experiment=toy", "evaluation.samples=100")
STREAM = ("experiment=continual", "data=file", "data.path=tints.npz", "experiment.tasks=3")
TAGS = ("experiment=multilabel", "data=file", "data.path=tags.npz")
STOCK = "pytorch_lightning.callbacks"


@pytest.mark.parametrize(
    ("options", "optimiser", "scheduler", "clip"),
    [
        ("optimizer=sgd", lambda w: torch.optim.SGD(w, 0.05, momentum=0.9), None, None),
        (
            "optimizer.lr=0.001 trainer.gradient_clip_val=0.01",
            lambda w: torch.optim.Adam(w, 1e-3),
            None,
            0.01,
        ),
        (
            "optimizer=adamw optimizer.weight_decay=0.5 scheduler=cosine",
            lambda w: torch.optim.AdamW(w, 0.05, weight_decay=0.5),
            lambda optimiser: torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 5),
            None,
        ),
    ],
)
def test_training_equals_torchs_own_loop(plan, built, options, optimiser, scheduler, clip):
    _, task, module = built(*options.split(), base=["experiment=bounds"])
    energy, data = copy.deepcopy(module.energy), module.datamodule(task, {})
    optimiser = optimiser(energy.parameters())
    schedule = (scheduler or (lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda k: 1 - k / 5)))(optimiser)
    for batch in data.train_dataloader():
        optimiser.zero_grad()
        energy.loss(*batch).backward()
        torch.nn.utils.clip_grad_norm_(energy.parameters(), clip or torch.inf)
        optimiser.step()
        schedule.step()
        energy.inner[0].project()
    execute(run := plan(*options.split(), base=["experiment=bounds"]))
    torch.testing.assert_close(torch.load(run.folder.model)["energy"], energy.state_dict())


@pytest.mark.parametrize("base", [("data=digits", "energy.width=2"), STREAM, ("experiment=bounds",)])
def test_mixed_precision_stays_near_float32(plan, small_files, base):
    runs = [plan(f"trainer.precision={precision}", base=base) for precision in ("32-true", "bf16-mixed")]
    assert [execute(run).status for run in runs] == ["finished"] * 2
    full, mixed = (read_curve(run.folder.curves, "loss") for run in runs)
    assert full != mixed
    assert mixed[0] == pytest.approx(full[0], rel=0.05, abs=0.01)


def test_what_changes_results_is_identity_and_what_only_watches_is_not(plan):
    changing = [
        *("optimizer=sgd", "optimizer=adamw", "optimizer.lr=0.001", "scheduler=cosine"),
        *("trainer.precision=bf16-mixed", "trainer.gradient_clip_val=1"),
        f"+callbacks.stop={{_target_:{STOCK}.EarlyStopping,monitor:loss}}",
    ]
    watching = ["callbacks=learning_rate", "logger=tensorboard", "+trainer.enable_progress_bar=true"]
    watching += ["trainer.precision=32-true", "~optimizer"]
    usual = plan(base=TOY).id
    assert len({usual, *(plan(option, base=TOY).id for option in changing)}) == 1 + len(changing)
    assert {plan(option, base=TOY).id for option in watching} == {usual}


def test_early_stopping_watches_the_validation(plan, hook):
    stop = (
        f"+callbacks.stop={{_target_:{STOCK}.EarlyStopping,monitor:validation_gap,patience:1,min_delta:1e9}}"
    )
    record = execute(plan(stop, hook.option, "experiment.epoch_steps=2", "energy.width=2"))
    assert (record.status, hook.steps) == ("finished", [0, 1, 2, 3])


def test_a_stream_that_is_stopped_early_has_no_score(plan, small_files):
    stop = f"+callbacks.stop={{_target_:{STOCK}.EarlyStopping,monitor:accuracy,patience:1,min_delta:1e9}}"
    record = execute(plan(stop, base=STREAM))
    assert (record.status, record.metrics, "stopped" in record.message) == ("failed", {}, True)


def test_any_lightning_logger_gets_the_curves_and_the_scores(plan):
    run = plan("logger._target_=pytorch_lightning.loggers.CSVLogger", "callbacks=learning_rate", base=TOY)
    record = execute(run)
    (theirs,) = run.folder.path.glob("lightning_logs/*/metrics.csv")
    assert read_curve(theirs, "loss") == read_curve(run.folder.curves, "loss") != {}
    assert list(read_curve(theirs, "final/log_likelihood").values()) == [record.metrics["log_likelihood"]]
    assert read_curve(theirs, "lr-Adam")[3] == 0.01


def test_tensorboard_writes_into_the_runs_folder(plan):
    execute(run := plan("logger=tensorboard", base=TOY))
    events = b"".join(path.read_bytes() for path in run.folder.path.glob("tensorboard/events.*"))
    assert all(name in events for name in (b"gradient_ratio", b"final/log_likelihood"))


@pytest.mark.parametrize(
    ("base", "options", "cause"),
    [
        (TOY, "+trainer.devices=2", "one device"),
        (TOY, "+trainer.accumulate_grad_batches=2", "each batch"),
        (TOY, "trainer.max_epochs=2", "number of steps"),
        (TOY, "trainer.precision=64-true", "float32 weights"),
        (TOY, "callbacks=beta", "twice"),
        (TOY, "+optimizer.momentum=0.9", "unknown key optimizer.momentum"),
        (TOY, "optimizer.lr=-1", "learning rate"),
        (TOY, "+scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau", "no metric"),
        (TOY, "+callbacks.x._target_=torch.nn.Identity", "not a pytorch_lightning.Callback"),
        (TOY, "logger._target_=torch.nn.Identity", "not a Lightning logger"),
        (TOY, "optimizer.lr=0.1 experiment.learning_rate=0.2", "would be ignored"),
        (TOY, "optimizer=sgd experiment.adam_betas=[0,0.9]", "would be ignored"),
        (TOY, "scheduler=cosine experiment.cooldown=0.2", "would be ignored"),
        (TOY, "trainer.gradient_clip_val=1 experiment.clip_norm=2", "would be ignored"),
        (STREAM, "trainer.val_check_interval=2", "when it validates"),
        (STREAM, "energy=quadratic optimizer=sgd", "closed form"),
        (STREAM, "energy=quadratic experiment.placebo=true", "placebo"),
        (TAGS, "optimizer=sgd", "its own Adam"),
        (TAGS, "trainer.precision=bf16-mixed", "tolerance"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(plan, small_files, base, options, cause):
    with pytest.raises(InputError, match=cause):
        plan(*options.split(), base=base)

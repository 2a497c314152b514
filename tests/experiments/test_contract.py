"""Every experiment, through training, a crash, resume, loading and scoring."""

import shutil

import pytest
import torch
from hydra.utils import get_class
from pytorch_lightning import Trainer

from ebmlab.runs.config import compose, search_path
from ebmlab.runs.execute import execute

STREAM = "experiment=continual data=file data.path=tints.npz experiment.tasks=3"
TAGS = "experiment=multilabel data=file data.path=tags.npz experiment.steps=3"
EXPERIMENTS = {
    "images": "data=digits energy.width=2 experiment.steps=5 experiment.epoch_steps=2 experiment.snapshots=2 "
    "experiment.weight_averaging=0.9 experiment.cooldown=0.5 beta=1e-8",
    "stable": "data=digits recipe=stable energy.width=2 experiment.steps=6 experiment.chains_from=0.2 "
    "loss.chains=2 experiment.buffer_size=4 experiment.restart_rate=0.5 beta=1e-8",
    "classes": "experiment=classes data=digits energy.width=2 experiment.steps=6 experiment.chains_from=0.2 "
    "loss.chains=2 experiment.buffer_size=4 experiment.restart_rate=0.5 beta=1e-8",
    "plane": "experiment=toy experiment.steps=5 sampler=mala evaluation.samples=100 beta=1e-8",
    "plane, all options": "experiment=toy experiment.steps=5 evaluation.samples=100 optimizer=sgd "
    "scheduler=cosine trainer.val_check_interval=2 trainer.gradient_clip_val=1 trainer.precision=bf16-mixed",
    "bounds": "experiment=bounds energy=joint_implicit data=synthetic_implicit beta=1e-6",
    "stream": f"{STREAM} beta=1e-9 experiment.class_order=shuffled",
    "blended stream": f"{STREAM} experiment.boundaries=agnostic energy=softmax_conv loss=replay",
    "ewc": f"{STREAM} energy=softmax_conv loss=online_ewc",
    "cached features": f"{STREAM} energy=gated_patches experiment.augment=false",
    "closed form": f"{STREAM} energy=quadratic",
    "pretraining": "experiment=pretraining data=file data.path=tints.npz experiment.steps=3",
    # The second rate blows its copies up, which must cost neither the run nor its checkpoints.
    "multilabel": f"{TAGS} experiment.learning_rates=[0.01,1e30] beta=1e-6",
    "imitation": "experiment=imitation data=file data.path=walks.npz experiment.steps=3",
    "regression": "experiment=regression beta=1e-6",
    "tabular": "experiment=tabular beta=1e-6",
}


VARIANTS = ("blended stream", "ewc", "cached features")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in VARIANTS)) for n in EXPERIMENTS]
)
def test_it_trains_crashes_resumes_loads_and_scores(
    name, plan, command, hook, small_files, every_step_saved, assert_same_result
):
    whole, cut = (plan(*EXPERIMENTS[name].split(), hook.option, f"runs_dir={d}", base=()) for d in "ab")
    record = execute(whole)
    assert (record.status, record.metrics.keys()) == ("finished", whole.metrics.keys())
    steps = list(hook.steps)
    assert steps == list(range(len(steps))) != []

    # Each step crashes once, after it has changed the weights, and is then the only one to be taken again.
    hook.steps.clear()
    hook.actions |= dict.fromkeys(steps, lambda: 1 / 0)
    for _ in steps:
        assert execute(cut).message.startswith("ZeroDivisionError")
    checkpoint = shutil.copy(cut.folder.checkpoint, "last.ckpt")
    assert execute(cut).status == "finished"
    assert hook.steps == sorted(steps * 2)
    assert_same_result(whole, cut)

    kind = get_class(whole.config["experiment"]["_target_"])
    part = "classifier" if name == "pretraining" else "energy"
    for path, prefix, key in ((whole.folder.model, "", part), (checkpoint, f"{part}.", "state_dict")):
        stored = torch.load(path, weights_only=True)[key]
        loaded = getattr(kind.load_from_checkpoint(path, weights_only=True), part).state_dict()
        kept = [key for key in loaded if prefix + key in stored]
        assert len(kept) >= len(loaded) - (name == "closed form") > 0
        assert all(torch.equal(loaded[key], stored[prefix + key]) for key in kept)

    assert command(f"evaluate {whole.folder.path}").code == 0
    assert whole.folder.read().metrics.items() >= record.metrics.items()


def test_a_plain_trainer_gives_the_same_weights_and_can_validate(built, plan):
    _, points, module = built(base=["experiment=toy"])
    trainer = Trainer(max_epochs=1, barebones=True, inference_mode=False, accelerator="cpu")
    trainer.fit(module, module.datamodule(points, {}))
    execute(run := plan(base=["experiment=toy"]))
    expected = torch.load(run.folder.model)["energy"]
    torch.testing.assert_close(module.energy.state_dict(), expected, rtol=0, atol=0)
    trainer = Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    assert trainer.validate(module, module.datamodule(points, {}), verbose=False)[0]["validation_gap"] != 0


def test_an_experiment_that_only_extends_another_has_its_settings(plan, workspace, small_files):
    (workspace / "experiment").mkdir()
    (workspace / "experiment/same.yaml").write_text("defaults: [mnist]")
    (workspace / "experiment/fewer.yaml").write_text(
        "# @package _global_\ndefaults: [continual]\nexperiment: {tasks: 2}"
    )
    for data in (["data=digits"], ["data=file", "data.path=tints.npz"]):
        assert plan("experiment=same", base=data).config == plan("experiment=mnist", base=data).config
    config = plan("experiment=fewer", base=data).config
    assert config["experiment"]["tasks"] == 2
    with search_path(str(workspace)):  # its own settings outrank those that go with a data set
        assert compose(["experiment=fewer", "data=cifar100"]).experiment.tasks == 2

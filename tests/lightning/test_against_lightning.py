"""The metrics equal those of a plain `Trainer.fit` and `Trainer.test`, also after a resume or a restore."""

import math
import warnings
from dataclasses import dataclass, field

import pytest
import torch

import ebmlab
from ebmlab.inference.evaluate import evaluate
from ebmlab.randomness import seed_globals
from ebmlab.runs.execute import execute
from ebmlab.runs.user.seeding import LoaderSeeding
from ebmlab.training.callbacks import LayerSeeding

pytestmark = pytest.mark.filterwarnings("ignore")
BEST = {"_target_": "ModelCheckpoint", "monitor": "val_loss"}


@dataclass
class Style:
    module: str
    data: str | None = "Data"
    arguments: dict = field(default_factory=dict)
    callbacks: list = field(default_factory=list)
    trainer: dict = field(default_factory=dict)
    package: str = "pytorch_lightning"
    resumes: bool = True  # False if the run must start again, as its checkpoint cannot be loaded

    def overrides(self):
        words = [
            f"+experiment.{key}={list(v) if isinstance(v, tuple) else v}" for key, v in self.arguments.items()
        ]
        words += [f"++trainer.{key}={value}" for key, value in self.trainer.items()]
        for number, node in enumerate(self.callbacks):
            home = "mine" if node["_target_"] == "Average" else "pytorch_lightning.callbacks"
            node = node | {"_target_": f"{home}.{node['_target_']}"}
            words += [f"+callbacks.c{number}.{key}={value}" for key, value in node.items()]
        return words


STYLES = {
    "plain": Style("Plain"),
    "import lightning": Style(
        "Overfits", callbacks=[BEST, {"_target_": "Average"}], package="lightning.pytorch"
    ),
    "no test_step": Style("Validated"),
    "scaling learnt in setup": Style("Plain", "ScaledInSetup"),
    "scikit-learn's scaler": Style("Plain", "ScikitScaler"),
    "an object in the data's state": Style("Overfits", "ObjectInState", callbacks=[BEST], resumes=False),
    "setup by stage": Style("Plain", "ByStage"),
    "validation by stage": Style("Validated", "ByStage"),
    "a loader's own generator": Style("Plain", "OwnGenerator"),
    "split by samplers": Style("Plain", "SplitBySampler"),
    "workers": Style("Plain", "Workers"),
    "several loaders": Style("Plain", "SeveralLoaders"),
    "named loaders": Style("OnNamedLoaders", "NamedLoaders"),
    "iterable data": Style("Plain", "Streams"),
    "from_datasets": Style("Plain", "from_datasets"),
    "loaders on the module": Style("OwnLoaders", None),
    "layers built in setup": Style("BuiltInSetup"),
    "layers built in configure_model": Style("BuiltInConfigureModel"),
    "lazy layers": Style("Lazy"),
    "tuple arguments": Style("TupleArguments", arguments={"shape": (2, 2), "betas": (0.5, 0.9), "lr": 0.1}),
    "torchmetrics": Style("WithTorchmetrics"),
    "metrics at the epoch's end": Style("AtEpochEnd"),
    "an undefined side metric": Style("UndefinedSideMetric"),
    "the sanity check": Style("CountsValidations"),
    "manual optimisation": Style("Adversarial"),
    "NumPy in the scheduler": Style("NumpySchedule"),
    "one cycle, accumulated": Style(
        "OneCycle", trainer={"accumulate_grad_batches": 2, "gradient_clip_val": 1}
    ),
    "unfreezing": Style("Unfreezes"),
    "the best checkpoint": Style(
        "Overfits", callbacks=[BEST, {"_target_": "EarlyStopping", "monitor": "val_loss", "patience": 3}]
    ),
    "configure_callbacks": Style("SelectsItself"),
    "a threshold in an attribute": Style("Threshold"),
    "an energy with a replay buffer": Style("Energy"),
    "on_save_checkpoint": Style("CustomCheckpoint"),
    "an average in a callback": Style("Plain", callbacks=[{"_target_": "Average"}]),
    "dropout and shuffling": Style("Random", "Shuffled"),
}


def in_plain_lightning(mine, style):
    """Return the metrics and the module of the script that the style's author would write."""
    callbacks = [
        getattr(mine, node["_target_"], None) or getattr(mine.pl.callbacks, node["_target_"])
        for node in style.callbacks
    ]
    callbacks = [
        kind(**{key: value for key, value in node.items() if key != "_target_"})
        for kind, node in zip(callbacks, style.callbacks, strict=True)
    ]
    if style.module == "Random":
        seed_globals(0, "parts")
        callbacks += [LayerSeeding(0), LoaderSeeding(0)]
    module = getattr(mine, style.module)(**style.arguments)
    data = style.data and getattr(mine, style.data)()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = mine.pl.Trainer(max_epochs=4, accelerator="cpu", callbacks=callbacks, **quiet, **style.trainer)
    trainer.fit(module, datamodule=data)
    best = trainer.checkpoint_callback.best_model_path if trainer.checkpoint_callback.monitor else None
    score = trainer.test if isinstance(module, mine.Plain) else trainer.validate
    results = score(module, datamodule=data, ckpt_path=best, verbose=False, weights_only=False)
    return {name: value for one in results for name, value in one.items() if math.isfinite(value)}, module


@pytest.mark.parametrize("name", STYLES)
def test_the_metrics_are_lightnings(name, styles, own, monkeypatch):
    style = STYLES[name]
    mine = styles(package=style.package)
    metrics, module = in_plain_lightning(mine, style)
    expected = pytest.approx(metrics, rel=1e-5)
    settings = (style.module, style.data, "trainer.max_epochs=4", *style.overrides())

    whole = own(*settings)
    record = execute(whole)
    assert (record.message, record.metrics) == ("", expected)
    assert whole.metrics.keys() >= metrics.keys()

    cut, epochs = own(*settings, "runs_dir=cut"), []

    def crash_once(self, *_):
        epochs.append(self.current_epoch)
        if epochs.count(2) == 1 and self.current_epoch == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(mine.pl.LightningModule, "on_train_batch_end", crash_once)
        with pytest.raises(KeyboardInterrupt):
            execute(cut)
        done = len(epochs)
        record = execute(cut)
    assert (record.message, record.metrics) == ("", expected)
    assert epochs[done] == (2 if style.resumes else 0)

    assert evaluate(cut.folder.path, []) == 0
    assert cut.folder.read().metrics == expected
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the model is not checked")
        loaded = ebmlab.load(cut.folder.path)
    if {"_target_": "Average"} not in style.callbacks:  # which swaps the weights only as a test begins
        x = mine.rows(9)[0]
        torch.testing.assert_close(loaded(x), module.eval()(x))

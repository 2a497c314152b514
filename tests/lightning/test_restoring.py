"""A model that cannot be brought back is trained again or refused, and never scored as if it were whole."""

import shutil
from pathlib import Path

import pytest
import torch

import ebmlab
from ebmlab.errors import InputError
from ebmlab.inference.evaluate import evaluate
from ebmlab.runs.execute import execute

BEST = [
    "+callbacks.best._target_=pytorch_lightning.callbacks.ModelCheckpoint",
    "+callbacks.best.monitor=val_loss",
]
CLOSURE = """
class Closure(Plain):
    shift = staticmethod(lambda x: x)

    def on_train_epoch_end(self):
        bias, earlier = float(self.net[2].bias[0].detach()), self.shift
        self.shift = lambda x: earlier(x) + bias

    def forward(self, x):
        return self.net(self.shift(x))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", 1 * self.loss(batch))
"""
UNSEEDED = """
class Unseeded(Plain):
    def __init__(self):
        super().__init__()
        order = np.random.default_rng().permutation(48)
        x, y = rows(0)
        self.parts = [TensorDataset(x[part], y[part]) for part in (order[:32], order[32:])]

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16)

    def test_dataloader(self):
        return DataLoader(self.parts[1], 16)
"""


def test_state_in_a_closure_is_refused_by_evaluate_and_load_and_trained_again_by_train(styles, own):
    styles(CLOSURE)
    before = execute(run := own("Closure")).metrics["test_loss"]
    for use in (lambda: evaluate(run.folder.path, []), lambda: ebmlab.load(run.folder.path)):
        with pytest.raises(InputError, match=r"does not reproduce the trained model.*module\.shift"):
            use()
    assert len(run.folder.read().evaluations) == 1

    styles(CLOSURE.replace("1 * ", "2 * "))
    edited = own("Closure")
    with pytest.warns(UserWarning, match="trains again"):
        record = execute(edited)
    assert (edited.id, record.metrics["test_loss"]) == (run.id, pytest.approx(2 * before))
    assert run.folder.replaced_model.exists()


def test_state_in_a_global_is_caught_by_the_outputs(styles, own):
    source = """
SCALE = [1.0]
class Global(Plain):
    def on_train_end(self):
        SCALE[0] = 3.0
    def forward(self, x):
        return self.net(SCALE[0] * x)
"""
    styles(source)
    execute(run := own("Global"))
    styles(source)  # as in a new process
    with pytest.raises(InputError, match="does not reproduce"):
        ebmlab.load(run.folder.path)


@pytest.mark.parametrize(
    ("source", "module", "data"), [(CLOSURE, "Closure", "Data"), (UNSEEDED, "Unseeded", None)]
)
@pytest.mark.filterwarnings("ignore:the test examples")
def test_a_resume_that_would_not_be_whole_starts_again(styles, own, hook, source, module, data):
    styles(source)
    run, hook.actions[4] = own(module, data, hook.option), lambda: 1 / 0
    assert execute(run).status == "failed"
    hook.steps.clear()
    with pytest.warns(UserWarning, match="trains from the start, as its checkpoint cannot restore module"):
        assert execute(run).status == "finished"
    assert hook.steps[0] == 0


def test_an_unseeded_split_is_one_run_that_is_never_scored_again(styles, own):
    styles(UNSEEDED)
    with pytest.warns(UserWarning, match="Give the split a seed"):
        execute(run := own("Unseeded", None))
    with pytest.warns(UserWarning, match="Give the split a seed"):
        assert own("Unseeded", None).is_done()
    with pytest.warns(UserWarning, match="a seed"), pytest.raises(InputError, match="does not reproduce"):
        evaluate(run.folder.path, [])


def test_the_record_says_which_weights_were_scored_and_the_choice_is_part_of_the_run(styles, own):
    styles()
    best, last = own("Overfits", "Data", *BEST), own("Overfits")
    found = [execute(run).evaluations[run.evaluation].details["scored_weights"] for run in (best, last)]
    assert found[0] == {"checkpoint": "best", "step": 3, "monitor": "val_loss", "score": found[0]["score"]}
    assert (found[1], best.id != last.id) == ({"checkpoint": "last", "step": 9}, True)
    assert own("Overfits", "Data", BEST[0]).id == last.id
    (saved,) = best.folder.path.glob("saved/*.ckpt")
    torch.testing.assert_close(torch.load(best.folder.model)["state_dict"], torch.load(saved)["state_dict"])


def test_runs_that_name_one_checkpoint_folder_do_not_share_its_files(styles, own):
    styles()
    runs = [own("Overfits", "Data", *BEST, "+callbacks.best.dirpath=kept", f"seed={seed}") for seed in (0, 1)]
    assert all(execute(run).status == "finished" for run in runs)
    assert sorted(path.parent.name for path in Path("kept").rglob("*.ckpt")) == [run.name for run in runs]


def test_a_model_loads_without_its_data_and_says_so(styles, own):
    mine = styles("""
class OnDisk(Data):
    def setup(self, stage):
        torch.load("rows/x.pt")
""")
    Path("rows").mkdir()
    torch.save(0, "rows/x.pt")
    execute(run := own("Threshold", "OnDisk"))
    threshold = ebmlab.load(run.folder.path).threshold
    shutil.rmtree("rows")
    with pytest.warns(UserWarning, match="not checked against its data.*x.pt"):
        loaded = ebmlab.load(run.folder.path)
    assert (type(loaded), loaded.threshold) == (mine.Threshold, threshold)


def test_a_failing_test_step_is_mended_without_training_again(styles, own, hook):
    source = """
class Late(Plain):
    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch) / (2 - batch_idx) + 1 / (2 - batch_idx))
"""
    styles(source)
    message = execute(own("Late", "Data", hook.option)).message
    assert ("ZeroDivisionError" in message, "(mine.py, line" in message, "in test_step)" in message) == (
        True,
    ) * 3
    hook.steps.clear()
    styles(source.replace("2 - ", "5 - "))
    assert (execute(own("Late", "Data", hook.option)).status, hook.steps) == ("finished", [])

"""What a user is told about their own code."""

import pytest
from pytorch_lightning.loops.optimization.automatic import Closure

from ebmlab.errors import InputError
from ebmlab.runs.execute import execute

SOURCE = """
class BadConstructor(Plain):
    def __init__(self):
        super().__init__()
        nn.Linear("4", 2)  # here

class BadSetup(Data):
    def setup(self, stage):
        {}["rows"]  # here

class BadStep(Plain):
    def test_step(self, batch, batch_idx):
        self(batch[0][:, :3])  # here

class NoLoss(Plain):
    def training_step(self, batch, batch_idx):
        pass

class AllUndefined(Plain):
    def test_step(self, batch, batch_idx):
        self.log("test_loss", math.nan)

class NeedsEveryBatch(AtEpochEnd):
    def on_test_epoch_end(self):
        self.log("third", self.outputs[2].mean())
"""


@pytest.mark.parametrize(
    ("module", "data", "function"),
    [("BadConstructor", "Data", "__init__"), ("Plain", "BadSetup", "setup"), ("BadStep", "Data", "forward")],
)
def test_an_error_names_the_users_file_and_line_before_any_folder_exists(
    styles, own, workspace, module, data, function
):
    styles(SOURCE)
    with pytest.raises(InputError, match=rf"\(mine.py, line \d+, in {function}\)") as caught:
        own(module, data)
    number = int(str(caught.value).rpartition("line ")[2].partition(",")[0])
    line = (workspace / "mine.py").read_text().splitlines()[number - 1]
    assert line.endswith(("# here", "self.net(x)"))
    assert not (workspace / "runs").exists()


def test_lightnings_warnings_about_the_code_reach_the_user(styles, own):
    styles(SOURCE)
    Closure.warning_cache.clear()  # Lightning gives each warning only once in a process.
    with pytest.warns(UserWarning, match="`training_step` returned `None`"):
        execute(own("NoLoss"))


def test_a_run_without_a_test_step_says_that_it_is_scored_on_validation_data(styles, own):
    styles()
    run = own("Validated")
    evaluation = execute(run).evaluations[run.evaluation]
    assert (evaluation.caveats, "no test_step" in evaluation.notes[0]) == (["validation data"], True)
    with pytest.raises(InputError, match="needs a test_step"):
        own("Validated", "Data", "++evaluation.split=test")


def test_a_run_diverges_only_if_no_metric_is_finite(styles, own):
    styles(SOURCE)
    assert [execute(own(name)).status for name in ("AllUndefined", "UndefinedSideMetric")] == [
        "diverged",
        "finished",
    ]


def test_a_hook_that_needs_the_whole_test_set_is_not_refused_by_the_dry_run(styles, own):
    styles(SOURCE)
    run = own("NeedsEveryBatch")
    assert (run.metrics, list(execute(run).metrics)) == ({}, ["third"])
    assert list(own("NeedsEveryBatch").metrics) == ["third"]

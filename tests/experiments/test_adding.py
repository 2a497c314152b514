"""An experiment of a user's own, made as docs/architecture.md says."""

from ebmlab.runs.execute import execute
from ebmlab.store.records import read_curve

EXPERIMENT = """
    from dataclasses import dataclass

    from ebmlab.experiments import Experiment
    from ebmlab.randomness import batch_indices
    from ebmlab.training.steps import Data

    @dataclass(eq=False, repr=False, kw_only=True)
    class Radius(Experiment):
        kinds = {"data": ("points",), "energy": ("energy",)}
        scoring = "scores.Error"
        steps: int = 30

        def __post_init__(self):
            super().__post_init__()
            self.energy = self.build_energy(**self.sizes)

        @classmethod
        def sizes_of(cls, points):
            return {"input_shape": (2,)}

        def datamodule(self, points, needed):
            rows = lambda step: points.train[batch_indices(len(points.train), 64, self.seed, step)]
            return Data(self.steps, rows, points.validation.split(200))

        def error(self, x):
            return (self.energy(x) - x.norm(dim=1)).square().mean()

        def training_step(self, x, step):
            loss = self.error(x)
            if self.logs_at(step):
                self.log("loss", loss)
            return loss

        def validation_step(self, x):
            self.log("validation_error", self.error(x))

        def configure_optimizers(self):
            return self.optimise(self.parameters(), lr=0.03)

        def check(self, data):
            self.error(data.batch(0).to(self.device))
            return "torch"

        def model(self, curves):
            return {"energy": self.energy.state_dict()}
"""
SCORING = """
    from dataclasses import dataclass

    from ebmlab.scoring import LOWER, Scores, Scoring

    @dataclass(frozen=True)
    class Error(Scoring):
        split: str = "test"

        def metrics(self, module, points):
            return {"error": LOWER}

        def score(self, module, points, cache_dir):
            return Scores({"error": 1 * module.error(getattr(points, self.split)).item()})
"""


def test_it_trains_validates_and_is_scored_again_after_an_edit(plan, user_module, workspace):
    user_module(EXPERIMENT)
    user_module(SCORING, "scores")
    for name, text in {
        "module": "experiment: {_target_: mine.Radius}\nevaluation: {split: validation}",
        "experiment": "defaults: [override /module: mine, override /data: rings, override /energy: mlp]",
    }.items():
        (workspace / name).mkdir()
        (workspace / name / "mine.yaml").write_text(f"# @package _global_\n{text}")
    settings = ["experiment=mine", "trainer.val_check_interval=10"]
    error = execute(run := plan(base=settings)).metrics["error"]
    curve = read_curve(run.folder.curves, "validation_error")
    assert list(curve) == [9, 19, 29]
    assert abs(curve[29] - error) < 1e-6 < error < read_curve(run.folder.curves, "loss")[0] / 10

    user_module(SCORING.replace("1 * ", "2 * "), "scores")
    edited = plan(base=settings)
    assert (edited.id, execute(edited).metrics["error"]) == (run.id, 2 * error)

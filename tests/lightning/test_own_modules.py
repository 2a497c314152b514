"""A textbook LightningModule and DataModule, neither of which imports ebmlab."""

import csv
import signal

import pytest
import torch

import ebmlab
from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.store.records import read_curve

OWN = (
    "experiment=lightning",
    "experiment._target_=mine.Net",
    "data._target_=mine.Blobs",
    "trainer.max_epochs=3",
)
SOURCE = """
    from pathlib import Path

    import pytorch_lightning as pl
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, random_split

    seen = []

    class Net(pl.LightningModule):
        def __init__(self, lr: float = 0.05, hidden: int = 8, term: float = 0.0, note: Path = Path("n")):
            super().__init__()
            self.save_hyperparameters()
            self.body = nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Dropout(0.2))
            self.head = nn.Linear(hidden, 2)
            self.register_buffer("calls", torch.zeros(2))

        def training_step(self, batch, batch_idx):
            seen.append(float(batch[0].sum()))
            features = self.body(batch[0])
            loss = nn.functional.cross_entropy(self.head(features), batch[1])
            self.log("loss", loss)
            spread = (features[:, :, None] - features[:, None]).square().sum() * 128 / len(features)
            return loss - self.hparams.term * spread

        def on_train_batch_end(self, *_):
            self.calls[0] += 1

        def on_train_epoch_start(self):
            self.calls[1] += 1

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", nn.functional.cross_entropy(self.head(self.body(batch[0])), batch[1]))

        def test_step(self, batch, batch_idx):
            logits = self.head(self.body(batch[0]))
            self.log("test/error", nn.functional.cross_entropy(logits, batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    class Shuffled:
        def __init__(self, rows):
            self.rows, self.epoch, self.position = rows, 0, 0
        def __len__(self):
            return 3
        def __iter__(self):
            if self.position == 3:
                self.epoch, self.position = self.epoch + 1, 0
            order = torch.randperm(48, generator=torch.Generator().manual_seed(self.epoch)).view(3, 16)
            while self.position < 3:
                self.position += 1
                x, y = self.rows[order[self.position - 1].tolist()]
                yield x + 0.1 * torch.randn_like(x), y
        def state_dict(self):
            return {"epoch": self.epoch, "position": self.position}
        def load_state_dict(self, state):
            vars(self).update(state)

    class Blobs(pl.LightningDataModule):
        def __init__(self, stateful: bool = False, shift: float = 0.0):
            super().__init__()
            self.stateful, self.shift = stateful, shift

        def setup(self, stage):
            x = torch.randn(120, 4) + self.shift
            rows = TensorDataset(x, (x[:, 0] > 0).long())
            self.train, self.val, self.test = random_split(rows, [48, 24, 48])

        def train_dataloader(self):
            return Shuffled(self.train) if self.stateful else DataLoader(self.train, 16, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.val, 16)

        def test_dataloader(self):
            return DataLoader(self.test, 16)

    class Plain(Net):
        def __init__(self, optimizer):
            super().__init__()
            self.make = optimizer

        def configure_optimizers(self):
            return self.make(self.parameters())

    class Untested(Net):
        def test_step(self, *_):
            pass
"""


@pytest.fixture(autouse=True)
def mine(user_module):
    user_module(SOURCE)
    return __import__("mine")


def weights(run):
    assert execute(run).status == "finished"
    return torch.load(run.folder.model)["state_dict"]


@pytest.mark.slow
def test_a_study_pairs_its_seeds_and_gives_a_verdict(command, workspace, mine):
    (workspace / "study").mkdir()
    (workspace / "study/own.yaml").write_text(
        f"title: Mine\nbase: [{', '.join(OWN)}]\nseeds: {{quick: 4}}\n"
        "rows: [{name: Slow, overrides: [+experiment.lr=1e-5]},"
        " {name: Fast, overrides: [+experiment.hidden=16]}]\n"
        "columns: [{name: Error, metric: test/error, better: lower}]\n"
        "claims: [{row: Fast, baseline: Slow, column: Error, by: 0.05}]\n"
    )
    words = "reproduce own logger=csv hydra/launcher=basic -cd ."
    assert command(words).code == 0
    with (workspace / "runs/reports/own-verdicts.csv").open(encoding="utf-8") as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == ["supported"]
    batches = [tuple(mine.seen[start : start + 9]) for start in range(0, 72, 9)]
    assert sorted(map(batches.count, batches)) == [2] * 8  # both rows of a seed, and no other seed
    assert (command(words).code, len(mine.seen)) == (0, 72)
    run = next(workspace.glob("runs/Net_*"))
    assert "test/error" in command(f"evaluate {run}").out
    assert mine.Net.load_from_checkpoint(run / "model.pt", weights_only=True).calls.tolist() == [9, 3]


@pytest.mark.parametrize("length", ["trainer.max_epochs=3", "trainer.max_epochs=null trainer.max_steps=8"])
@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ("", [0, 0, 0, 3, 3, 3, 6, 6]),
        ("+data.stateful=true", [0, 1, 2, 2, 4, 5, 5, 7]),
        ("+data.stateful=true trainer.val_check_interval=1", [0, 1, 2, 2, 4, 5, 5, 7]),
    ],
)
@pytest.mark.slow
def test_resume_is_exact(plan, hook, every_step_saved, assert_same_result, length, options, starts):
    settings = [*f"{length} {options}".split(), "+trainer.log_every_n_steps=1", hook.option]
    whole, cut = (plan(*settings, f"runs_dir={name}", base=OWN) for name in "ab")
    execute(whole)
    resumed_at = []
    for step in range(8):
        hook.actions[step] = lambda: 1 / 0
        assert execute(cut).status == "failed"
        resumed_at += hook.steps[:1] * bool(step)
        hook.steps.clear()
    assert execute(cut).status == "finished"
    assert resumed_at + hook.steps[:1] == starts
    assert_same_result(whole, cut)
    assert len(read_curve(cut.folder.curves, "loss")) >= 8


def test_a_signal_within_an_epoch_stops_at_once_and_goes_back_to_its_start(plan, hook):
    run, hook.actions[4] = plan(hook.option, base=OWN), lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        execute(run)
    execute(run)
    assert hook.steps == [0, 1, 2, 3, 4, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    "more", [[], ["+trainer.accumulate_grad_batches=2", "trainer.gradient_clip_val=0.1"]]
)
def test_the_beta_callback_equals_the_term_written_by_hand(plan, more):
    run = plan("callbacks=beta", "beta=1e-4", *more, base=OWN)
    by_hand, without = (weights(plan(f"+experiment.term={term}", *more, base=OWN)) for term in (1e-4, 0))
    torch.testing.assert_close(weights(run), by_hand)
    assert (by_hand["body.0.weight"] - without["body.0.weight"]).abs().max() > 0.01
    assert run.folder.read().metrics.keys() == run.metrics.keys()
    assert run.folder.read().metrics["gradient_ratio"] > 0.01
    torch.testing.assert_close(weights(plan("callbacks=beta", *more, base=OWN)), without, rtol=0, atol=0)


def test_it_takes_a_placebo_and_the_optimizer_group(plan):
    plain, placebo = (weights(plan(*more, base=OWN)) for more in ([], ["++experiment.placebo=true"]))
    assert 0 < (plain["head.weight"] - placebo["head.weight"]).abs().max() < 1e-4
    chosen = ("experiment._target_=mine.Plain", "optimizer=sgd")
    still, moved = (weights(plan(*chosen, f"optimizer.lr={lr}", base=OWN))["head.weight"] for lr in (0, 0.1))
    assert (still - moved).abs().max() > 0.01


def test_it_loads_and_can_be_started_from(plan):
    trained = weights(run := plan(base=OWN))
    module = ebmlab.load(run.folder.path)
    assert not module.training
    torch.testing.assert_close(module.state_dict(), trained)
    still = (f"init_from={run.folder.path}", "+experiment.lr=0.0", "seed=1")
    same, placebo = (weights(plan(*still, *more, base=OWN)) for more in ([], ["++experiment.placebo=true"]))
    assert torch.equal(same["head.weight"], trained["head.weight"])
    assert 0 < (placebo["head.weight"] - trained["head.weight"]).abs().max() < 1e-6


def test_rows_are_paired_by_their_test_examples(plan):
    usual, batched, shifted = (
        plan(option, base=OWN).data_digest for option in ("seed=1", "+data.stateful=true", "+data.shift=1")
    )
    assert usual == batched != shifted


def test_an_edit_of_test_step_only_scores_again(plan, user_module, mine):
    before = execute(first := plan(base=OWN)).metrics["test/error"]
    user_module(SOURCE.replace('"test/error", ', '"test/error", 2 * '))
    second = plan(base=OWN)
    assert (second.id, "mine.py" in second.reason) == (first.id, True)
    assert execute(second).metrics["test/error"] == pytest.approx(2 * before)
    assert __import__("mine").seen == []


def test_a_test_step_that_training_calls_is_training_code(plan, user_module):
    calling = SOURCE.replace("self.calls[1] += 1", "self.test_step")
    ids = set()
    for source in (calling, calling.replace('"test/error", ', '"test/error", 2 * ')):
        user_module(source)
        ids.add(plan(base=OWN).id)
    assert len(ids) == 2


def test_a_model_checkpoints_files_outlast_the_run(plan):
    execute(run := plan("+callbacks.best._target_=pytorch_lightning.callbacks.ModelCheckpoint", base=OWN))
    assert len(list(run.folder.path.rglob("*.ckpt"))) == 1


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("trainer.max_epochs=null", "how long to train"),
        ("beta=1", "callbacks=beta"),
        ("optimizer=sgd", "no parameter optimizer"),
        ("+experiment.width=3", "unknown key experiment.width"),
        ("+experiment.hidden=many", "valid integer"),
        ("experiment._target_=mine.Untested", "logs nothing"),
        ("experiment._target_=torch.nn.Identity", "not a pytorch_lightning.LightningModule"),
        ("data._target_=ebmlab.data.BundledDigits", "LightningDataModule"),
        ("callbacks=beta callbacks.beta.feature_layer=nope", "no layer 'nope'"),
    ],
)
def test_what_cannot_work_is_refused(plan, override, cause):
    with pytest.raises(InputError, match=cause):
        plan(*override.split(), base=OWN)

"""A run belongs to the data that it read, and is paired only with runs that were tested on the same."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ebmlab.errors import InputError
from ebmlab.runs.execute import execute
from ebmlab.store.archive import ScoredRun, pairing_obstacle, pooling_obstacle
from ebmlab.store.manifests import RunReference

SOURCE = """
from pathlib import Path

class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 600
    def __getitem__(self, row):
        name = "odd.txt" if row == 1 else "rest.txt"  # No sample of the rows holds the second.
        return rows(0)[0][row % 48], int(Path("labels", name).read_text())

class Lazily(Data):
    def __init__(self, workers: int = 0, root: str = "./"):
        super().__init__()
        self.workers = workers
    def train_dataloader(self):
        Path("log.txt").write_text(str(np.random.default_rng().random()))
        Path("log.txt").read_text()
        return DataLoader(Files(), 300, num_workers=self.workers)

UNSEEN = np.zeros(600, "i8")  # as a reader that is written in C fills it
class InMemory(Data):
    def train_dataloader(self):
        return DataLoader(TensorDataset(rows(0, 600)[0], torch.tensor(UNSEEN)), 300)

class Tested(Data):
    def __init__(self, flipped: int = -1, batch: int = 300, train: int = 0, streamed: bool = False):
        super().__init__()
        self.flipped, self.batch, self.train, self.streamed = flipped, batch, train, streamed
    def train_dataloader(self):
        return loader(self.train)
    def test_dataloader(self):
        x, y = rows(3, 600)
        y = y ^ (torch.arange(600) == self.flipped)
        second = DataLoader(TensorDataset(x, y), self.batch)
        return {"first": loader(2), "second": Batches(second) if self.streamed else second}

class Batches:
    def __init__(self, batches):
        self.batches = list(batches)
    def __iter__(self):
        return iter(self.batches)

class SplitBySeed(OwnLoaders):
    def setup(self, stage):
        self.parts = torch.utils.data.random_split(TensorDataset(*rows(0, 96)), [64, 32])
"""


@pytest.fixture(autouse=True)
def mine(styles):
    Path("labels").mkdir()
    for name in ("odd.txt", "rest.txt"):
        Path("labels", name).write_text("0")
    return styles(SOURCE)


def scored(run):
    reference = RunReference(seed=run.config["seed"], folder=run.name, evaluation=run.evaluation)
    return ScoredRun(reference, execute(run))


@pytest.mark.parametrize("workers", [0, 1])
def test_one_corrected_label_in_a_lazily_read_file_trains_again(own, workers):
    settings = ("Plain", "Lazily", f"+data.workers={workers}", "trainer.max_epochs=1")
    execute(first := own(*settings))
    Path("labels/odd.txt").write_text("0")
    assert own(*settings).is_done()
    Path("labels/odd.txt").write_text("1")
    second = own(*settings, "reuse=any_code")
    assert (second.is_done(), second.reason) == (False, "training again, as labels/odd.txt changed")
    execute(second)
    assert own(*settings).id == second.id
    Path("labels/odd.txt").write_text("0")
    assert own(*settings).id == first.id


def test_a_copy_of_the_project_follows_its_own_files(own, workspace, tmp_path_factory, monkeypatch):
    execute(own("Plain", "Lazily", "trainer.max_epochs=1"))
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path_factory.mktemp("copy") / "project"))
    assert own("Plain", "Lazily", "trainer.max_epochs=1").is_done()
    Path("labels/odd.txt").write_text("1")
    assert not own("Plain", "Lazily", "trainer.max_epochs=1").is_done()


def test_one_corrected_label_in_memory_is_another_run(own, mine):
    before = own("Plain", "InMemory").id
    mine.UNSEEN[1] = 1
    assert own("Plain", "InMemory").id != before


@pytest.mark.parametrize("streamed", [False, True])
def test_runs_are_paired_only_if_every_test_example_is_the_same(own, streamed):
    usual, *others = (
        scored(own("Plain", "Tested", "trainer.max_epochs=1", f"+data.streamed={streamed}", option))
        for option in ("+data.batch=300", "+data.batch=100", "+data.train=7", "+data.flipped=1")
    )
    assert [pairing_obstacle(usual, other, False) for other in others] == ["", "", "data"]


def test_seeds_of_a_module_that_splits_by_its_seed_are_pooled_but_not_paired(own):
    first, second = (scored(own("SplitBySeed", None, f"seed={seed}")) for seed in (0, 1))
    assert (pooling_obstacle(first, second, False), pairing_obstacle(first, second, False)) == ("", "data")


def test_init_from_is_refused_if_the_earlier_run_trained_on_the_test_examples(own):
    execute(earlier := own("SplitBySeed", None))
    start = f"init_from={earlier.folder.path}"
    assert execute(own("SplitBySeed", None, start)).status == "finished"
    with pytest.raises(InputError, match="was trained on examples that this run would be scored on"):
        own("SplitBySeed", None, start, "seed=1")


def test_an_upgrade_of_an_imported_library_is_another_run(styles, own, workspace, monkeypatch):
    def run_with(version):
        site = workspace / version / "site-packages"
        (site / f"my_lib-{version}.dist-info").mkdir(parents=True)
        (site / f"my_lib-{version}.dist-info/METADATA").write_text(f"Name: my-lib\nVersion: {version}\n")
        (site / f"my_lib-{version}.dist-info/top_level.txt").write_text("mylib\n")
        (site / "mylib.py").touch()
        with monkeypatch.context() as patch:
            patch.syspath_prepend(site)
            styles("def unused():\n    import mylib")
            run = own("Plain")
            return run, scored(run)

    (_, old), (run, new) = run_with("1.0"), run_with("2.0")
    assert "my-lib (library) changed" in run.reason
    assert [one.record.provenance.versions["my-lib"] for one in (old, new)] == ["1.0", "2.0"]
    assert new.record.provenance.versions["numpy"] == np.__version__
    assert pooling_obstacle(old, new, False)

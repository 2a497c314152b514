"""Classes from `pytorch_lightning` and from `lightning` work together."""

import pytest

from ebmlab.runs.execute import execute

SOURCE = """
import pytorch_lightning as other

class OtherData(other.LightningDataModule):
    def train_dataloader(self):
        return loader(0)
    def test_dataloader(self):
        return loader(2)

class Doubles(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]

class Counter(pl.Callback):
    steps = []
    def on_train_batch_end(self, *_):
        self.steps.append(1)
"""


@pytest.mark.filterwarnings("ignore")
def test_a_datamodule_and_a_logger_from_the_other_package_change_nothing(styles, own):
    styles(SOURCE, package="lightning.pytorch")
    logger = ("logger._target_=lightning.pytorch.loggers.CSVLogger",)
    mixed = own("Doubles", "OtherData", "callbacks=learning_rate", *logger)
    assert execute(mixed).metrics == execute(own("Doubles", "Data")).metrics != {}
    assert "lr-Adam" in next(mixed.folder.path.glob("lightning_logs/*/metrics.csv")).read_text()


def test_our_experiments_take_a_callback_from_lightning(styles, plan):
    mine = styles(SOURCE, package="lightning.pytorch")
    run = plan("+callbacks.count._target_=mine.Counter", base=["experiment=bounds"])
    assert (execute(run).status, len(mine.Counter.steps)) == ("finished", run.config["experiment"]["steps"])

"""Small LightningModules and DataModules in the styles that people write. None imports ebmlab.

The tests copy this file into a user's folder. Every weight and batch follows from a fixed seed of the code's
own, so that a plain script and ebmlab must agree exactly.
"""

import collections
import copy
import dataclasses
import math

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset


def generator(seed):
    return torch.Generator().manual_seed(seed)


def rows(seed, count=48):
    x = torch.randn(count, 4, generator=generator(seed))
    return x, (x[:, 0] + 0.5 * x[:, 1] > 0).long()


def loader(seed, **options):
    return DataLoader(TensorDataset(*rows(seed)), 16, **options)


def network(inputs=4, outputs=2, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


class Data(pl.LightningDataModule):
    def train_dataloader(self):
        return loader(0)

    def val_dataloader(self):
        return loader(1)

    def test_dataloader(self):
        return loader(2)


class Validated(pl.LightningModule):
    """It has no test_step."""

    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Plain(Validated):
    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("test_loss", self.loss(batch))


# Data that learns something, or is made in an unusual way.


class ScaledInSetup(pl.LightningDataModule):
    mean, std = 0.0, 1.0

    def setup(self, stage):
        x, y = rows(0 if stage == "fit" else 2)
        x = 50 + 10 * x
        if stage == "fit":
            self.mean, self.std = x.mean(0), x.std(0)
        self.rows = TensorDataset((x - self.mean) / self.std, y)

    def train_dataloader(self):
        return DataLoader(self.rows, 16)

    test_dataloader = train_dataloader


class ScikitScaler(Data):
    """Its scaler is fitted only when the training loader is made."""

    def __init__(self):
        super().__init__()
        self.scaler = StandardScaler()

    def train_dataloader(self):
        self.scaler.fit(3 * rows(0)[0].numpy())
        return self.scaled(0)

    def val_dataloader(self):
        return loader(1)

    def test_dataloader(self):
        return self.scaled(2)

    def scaled(self, seed):
        x, y = rows(seed)
        return DataLoader(TensorDataset(torch.tensor(self.scaler.transform(3 * x.numpy())), y), 16)


class ObjectInState(Data):
    def state_dict(self):
        return {"scaler": StandardScaler()}


class ByStage(Data):
    def setup(self, stage):
        if stage == "fit":
            self.training_rows, self.validation_rows = loader(0), loader(1)
        if stage == "test":
            self.test_rows = loader(2)

    def train_dataloader(self):
        return self.training_rows

    def val_dataloader(self):
        return self.validation_rows

    def test_dataloader(self):
        return self.test_rows


class OwnGenerator(Data):
    def train_dataloader(self):
        return loader(0, shuffle=True, generator=generator(5))


class SplitBySampler(Data):
    def train_dataloader(self):
        return loader(0, sampler=SubsetRandomSampler(range(32), generator(1)))

    def test_dataloader(self):
        return loader(0, sampler=list(range(32, 48)))


class Workers(Data):
    def train_dataloader(self):
        return loader(0, num_workers=1)


class SeveralLoaders(Data):
    def test_dataloader(self):
        return [loader(2), loader(3)]


class NamedLoaders(Data):
    def train_dataloader(self):
        return {"a": loader(0), "b": loader(4)}

    def test_dataloader(self):
        return {"near": loader(2), "far": loader(3)}


class OnNamedLoaders(Plain):
    def training_step(self, batch, batch_idx):
        return self.loss(batch["a"]) + self.loss(batch["b"])


class Stream(IterableDataset):
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __iter__(self):
        for x in self.random.normal(size=(48, 4)).astype("f4"):
            yield x, int(x[0] > 0)


class Streams(Data):
    def train_dataloader(self):
        return DataLoader(Stream(0), 16)

    def test_dataloader(self):
        return DataLoader(Stream(2), 16)


def from_datasets():
    """`from_datasets` shuffles, so the training rows are one batch, whose order only changes the rounding."""
    parts = [TensorDataset(*rows(seed)) for seed in range(3)]
    return pl.LightningDataModule.from_datasets(*parts, batch_size=48)


class OwnLoaders(Plain):
    def setup(self, stage):
        self.parts = torch.utils.data.random_split(TensorDataset(*rows(0, 96)), [64, 32], generator(3))

    def train_dataloader(self):
        return DataLoader(self.parts[0], 16)

    def test_dataloader(self):
        return DataLoader(self.parts[1], 16)


# Layers that are built late.


class BuiltInSetup(Plain):
    def __init__(self):
        pl.LightningModule.__init__(self)

    def setup(self, stage):
        if stage == "fit":
            self.net = network(self.trainer.datamodule.train_dataloader().dataset[0][0].numel())


class BuiltInConfigureModel(Plain):
    def __init__(self):
        pl.LightningModule.__init__(self)
        self.net = None

    def configure_model(self):
        self.net = self.net or network()


class Zeroed(nn.LazyLinear):
    cls_to_become = None

    def reset_parameters(self):
        if self.in_features:
            nn.init.zeros_(self.weight)
            nn.init.zeros_(self.bias)


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.net = Zeroed(2)


# Arguments.


class TupleArguments(Plain):
    def __init__(self, shape, betas=(0.9, 0.999), lr: int = 1e-3):
        super().__init__()
        self.save_hyperparameters()
        assert isinstance(betas, tuple)
        self.shape = (-1,) + shape  # noqa: RUF005  This is how the code that we must accept is written.

    def forward(self, x):
        return self.net(x.view(self.shape).flatten(1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr, self.hparams.betas)


# Metrics.


class WithTorchmetrics(Plain):
    """It keeps its best validation score as lightning-hydra-template does."""

    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.auroc = torchmetrics.AUROC("multiclass", num_classes=2)
        self.lowest = torchmetrics.MinMetric()

    def on_train_start(self):
        self.lowest.reset()

    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 if self.current_epoch < 1 else -1)

    def on_validation_epoch_end(self):
        self.lowest(self.trainer.callback_metrics["val_loss"])

    def test_step(self, batch, batch_idx):
        self.accuracy(self(batch[0]), batch[1])
        self.auroc.update(self(batch[0]).softmax(1), batch[1])
        self.log_dict({"accuracy": self.accuracy, "auroc": self.auroc, "lowest": self.lowest.compute()})


class AtEpochEnd(Plain):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def test_step(self, batch, batch_idx):
        self.outputs.append(self(batch[0]))

    def on_test_epoch_end(self):
        self.log("median", torch.cat(self.outputs).median())
        self.log("epochs", float(self.current_epoch))
        self.outputs.clear()


class UndefinedSideMetric(Plain):
    def test_step(self, batch, batch_idx):
        super().test_step(batch, batch_idx)
        self.log("recall_of_an_absent_class", math.nan)


class CountsValidations(Plain):
    """Lightning's sanity check is one of them."""

    validations = 0

    def on_validation_epoch_end(self):
        self.validations += 1

    def test_step(self, batch, batch_idx):
        self.log("validations", float(self.validations))


# Optimisation.


class Adversarial(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.forger = network(4, 4, seed=1)

    def training_step(self, batch, batch_idx):
        real, labels = batch[0], torch.ones_like(batch[1])
        for optimiser, sign in zip(self.optimizers(), (1, -1), strict=True):
            loss = cross_entropy(self(real), labels) + cross_entropy(self(self.forger(real)), 1 - labels)
            optimiser.zero_grad()
            self.manual_backward(sign * loss)
            optimiser.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 0.05) for part in (self.net, self.forger)]


class NumpySchedule(Plain):
    def configure_optimizers(self):
        adam = super().configure_optimizers()
        return [adam], [torch.optim.lr_scheduler.LambdaLR(adam, lambda epoch: np.cos(np.float32(epoch / 3)))]


class OneCycle(Plain):
    def configure_optimizers(self):
        adam, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 0.1, total_steps=steps)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Unfreezes(Plain):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)


class Overfits(Plain):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * (1 if self.current_epoch < 1 else -3)


class SelectsItself(Overfits):
    def configure_callbacks(self):
        return pl.callbacks.ModelCheckpoint(monitor="val_loss", save_weights_only=True)


# What training leaves outside the weights.


class Threshold(Plain):
    """Its test cannot run before it has been trained."""

    def on_train_end(self):
        self.threshold = float(self(rows(1)[0])[:, 0].detach().median())

    def test_step(self, batch, batch_idx):
        self.log("above", (self(batch[0])[:, 0] > self.threshold).float().mean())


class Chains:
    def __init__(self, energy):
        self.energy, self.noise = energy, generator(7)
        self.buffer = collections.deque([torch.zeros(16, 4)], maxlen=2)

    def sample(self):
        x = (self.buffer[0] + 0.1 * torch.randn(16, 4, generator=self.noise)).requires_grad_()
        (gradient,) = torch.autograd.grad(self.energy(x).sum(), x)
        self.buffer.append((x - gradient).detach())
        return self.buffer[-1]


class Energy(Plain):
    def __init__(self):
        super().__init__()
        self.net = network(outputs=1)
        self.chains = Chains(self.net)

    def loss(self, batch):
        return self(batch[0]).mean() - self(self.chains.buffer[-1]).mean()

    def training_step(self, batch, batch_idx):
        real, fake = self(torch.cat([batch[0], self.chains.sample()])).chunk(2)
        return (real - fake + real.square() + fake.square()).mean()


@dataclasses.dataclass
class Prior:
    shift: torch.Tensor


class CustomCheckpoint(Plain):
    prior = None

    def on_train_epoch_end(self):
        self.prior = Prior(self.net[2].bias.detach() + (self.prior.shift if self.prior else 0))

    def forward(self, x):
        return self.net(x) + (self.prior.shift if self.prior else 0)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["shift"] = self.prior.shift

    def on_load_checkpoint(self, checkpoint):
        self.prior = Prior(checkpoint["shift"])


class Average(pl.Callback):
    """It tests an average of the weights, and has no state_dict."""

    def setup(self, trainer, module, stage):
        if stage == "fit":
            self.average = copy.deepcopy(module.net)

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, *_):
        for mean, weight in zip(self.average.parameters(), module.net.parameters(), strict=True):
            mean.lerp_(weight, 0.2)

    def on_test_start(self, trainer, module):
        module.net.load_state_dict(self.average.state_dict())


class Random(Plain):
    """It and `Shuffled` draw from the global generators, which only a seeded oracle can follow."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 2))

    def on_train_epoch_end(self):
        torch.rand(3)


class Shuffled(Data):
    def train_dataloader(self):
        return loader(0, shuffle=True)

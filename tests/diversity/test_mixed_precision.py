"""Under mixed precision, `regularise` reports the gradient ratio that full precision gives."""

import copy
import math

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader

from ebmlab.diversity import ScaleFreeSpread, SpreadRegulariser, capture_features, regularise
from ebmlab.randomness import seeded, stream
from ebmlab.training import Beta

X = torch.randn(32, 4, generator=stream(0, "test"))
REGULARISERS = {
    "the paper's": SpreadRegulariser(),
    "overflows float16": SpreadRegulariser("dataset_sum", 1_000_000),
    "underflows float16": lambda features: 1e-9 * ScaleFreeSpread()(features),
}


@pytest.fixture
def network():
    with seeded(0, "test"):
        return nn.Sequential(nn.Linear(4, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 1))


def loss_and_features(network, dtype=None):
    """Run the forward pass, under autocast to `dtype` if there is one."""
    with torch.autocast("cpu", dtype, enabled=dtype is not None), capture_features(network) as captured:
        output = network(X.to(network[0].weight))
    assert output.dtype == (dtype or network[0].weight.dtype)
    return (output.to(network[0].weight)[:, 0] - X[:, 0]).square().mean(), captured[0]


def exact_ratio(network, regulariser, beta):
    """Compute the ratio from two plain backward passes in float64."""
    network = copy.deepcopy(network).double()
    loss, features = loss_and_features(network)
    norms = []
    for value in (beta * regulariser(features), loss):
        network.zero_grad()
        value.backward(retain_graph=True)
        gradients = [weights.grad.flatten() for weights in network.parameters() if weights.grad is not None]
        norms.append(torch.cat(gradients).norm().item())
    return norms[0] / norms[1]


@pytest.mark.parametrize("regulariser", REGULARISERS.values(), ids=REGULARISERS)
@pytest.mark.parametrize("beta", [1e-18, 1e-12, -1e-6, 1.0])
@pytest.mark.parametrize("loss_scale", [1e-10, 1, 2**16, 2**30])
def test_float16_gives_the_ratio_of_float32(network, regulariser, beta, loss_scale):
    ratios = {}
    for dtype in (None, torch.float16):
        loss, features = loss_and_features(network, dtype)
        _, diagnosis = regularise(
            loss_scale * loss, features.float(), regulariser, loss_scale * beta, network.parameters()
        )
        ratios[dtype] = diagnosis["gradient_ratio"]
    assert ratios[None] == pytest.approx(exact_ratio(network, regulariser, beta), rel=1e-5, abs=0)
    assert ratios[torch.float16] == pytest.approx(ratios[None], rel=5e-3, abs=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_loss_and_the_features_may_themselves_be_in_half_precision(network, dtype):
    diagnoses = []
    for chosen in (None, dtype):
        loss, features = loss_and_features(network, chosen)
        diagnoses.append(
            regularise(loss.to(features), features, ScaleFreeSpread(), 1e-18, network.parameters())[1]
        )
    assert diagnoses[1] == pytest.approx(diagnoses[0], rel=0.03, abs=0)


@pytest.mark.parametrize(("dtype", "passes"), [(None, 2), (torch.bfloat16, 2), (torch.float16, 8)])
def test_the_diagnosis_takes_its_stated_passes_and_changes_no_bit_of_the_gradient(network, dtype, passes):
    loss, features = loss_and_features(network, dtype)
    expected = torch.autograd.grad(loss + 1e-4 * SpreadRegulariser()(features.float()), network.parameters())

    loss, features = loss_and_features(network, dtype)
    seen = []
    features.register_hook(seen.append)
    total, _ = regularise(loss, features.float(), SpreadRegulariser(), 1e-4, network.parameters())
    assert len(seen) == passes
    total.backward()
    torch.testing.assert_close([weights.grad for weights in network.parameters()], expected, rtol=0, atol=0)


def test_a_gradient_that_is_nan_at_every_scale_gives_nan(network):
    loss, features = loss_and_features(network, torch.float16)
    _, diagnosis = regularise(
        loss * math.nan, features.float(), SpreadRegulariser(), 1e-6, network.parameters()
    )
    assert math.isnan(diagnosis["gradient_ratio"])


def test_the_beta_callback_logs_the_true_ratio_under_a_gradient_scaler(network, tmp_path):
    logged = []

    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.network = copy.deepcopy(network)

        def training_step(self, x):
            output = self.network(x)
            assert output.dtype == torch.float16
            return (output.float()[:, 0] - x[:, 0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            logged.append(metrics)

    # With the string alone, Lightning would choose bfloat16 on a CPU.
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**24))
    trainer = Trainer(
        accelerator="cpu",
        plugins=precision,
        callbacks=Beta(beta=1e-18),
        logger=Logger(tmp_path),
        max_steps=1,
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regression(), DataLoader(X, batch_size=len(X)))
    expected = exact_ratio(network, SpreadRegulariser(), 1e-18)
    assert logged[0]["gradient_ratio"] == pytest.approx(expected, rel=5e-3, abs=0)

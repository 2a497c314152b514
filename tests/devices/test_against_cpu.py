"""Each experiment is run on the device, and compared with the same run on the CPU."""

import pytest
import torch
from hydra.utils import get_class

from ebmlab.runs.devices import computing
from ebmlab.runs.execute import execute
from ebmlab.store.records import read_curve

pytestmark = pytest.mark.device


def test_it_learns_and_scores_as_on_the_cpu(plan, command, device, case):
    there, here = (
        plan(*case.settings.split(), f"device={name}", f"runs_dir={folder}", base=())
        for name, folder in ((device, "there"), ("cpu", "here"))
    )
    record, expected = execute(there), execute(here)
    assert (record.status, record.message, record.provenance.device) == ("finished", "", str(device))
    # Each device draws its own noise, so training agrees only as two seeds do.
    assert record.metrics[case.metric] == pytest.approx(expected.metrics[case.metric], rel=case.spread)
    assert read_curve(there.folder.curves, "loss").keys() == read_curve(here.folder.curves, "loss").keys()

    assert command(f"evaluate {there.folder.path} device=cpu").code == 0
    rescored = there.folder.read().metrics[case.metric]
    assert rescored == pytest.approx(record.metrics[case.metric], rel=0.01 if "acc" in case.metric else 1e-4)
    module = get_class(there.config["experiment"]["_target_"]).load_from_checkpoint(there.folder.model, "cpu")
    assert all(weights.isfinite().all() for weights in module.energy.parameters())


@pytest.mark.parametrize("settings", ["data=digits", "experiment=swiss_roll energy.width=1000"])
def test_the_same_weights_give_the_same_energies_and_gradients(built, device, settings):
    """TF32 keeps only three digits, and would miss this."""
    config, _, module = built(*settings.split(), f"device={device}", base=())
    x = torch.rand(64, *module.sizes["input_shape"], generator=torch.manual_seed(0))
    found = []
    for place in ("cpu", device):
        with computing(config):
            energies = module.energy.to(place)(x.to(place))
            gradients = torch.autograd.grad(energies.square().sum(), list(module.energy.parameters()))
        found.append([value.detach().cpu() for value in (energies, *gradients)])
    assert max((ours - theirs).norm() / ours.norm() for ours, theirs in zip(*found, strict=True)) < 3e-5


def test_attentions_gradient_repeats_bit_for_bit(plan, device):
    config = plan(f"device={device}").config
    x = torch.randn(2, 4, 1024, 32, generator=torch.manual_seed(0)).to(device).requires_grad_()
    with computing(config):
        outputs = (torch.nn.functional.scaled_dot_product_attention(x, x, x) for _ in range(3))
        first, *others = (torch.autograd.grad(output.square().sum(), x)[0] for output in outputs)
    assert all(torch.equal(first, other) for other in others)

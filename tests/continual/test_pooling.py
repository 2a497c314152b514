"""The fused convolution and pooling gives PyTorch's values and gradients, in every build of its C code."""

import copy
import platform
import shutil

import pytest
import torch
from torch import nn
from torch.nn import functional

from ebmlab.continual import GatedConvEnergy, pooling
from ebmlab.continual.pooling import pooled_convolution
from ebmlab.sampling.native import library

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the C code needs a compiler")


@pytest.fixture(autouse=True, params=pooling.available_builds() or ["none"])
def build(request, monkeypatch):
    if request.param != "none":
        monkeypatch.setattr(pooling, "available_builds", lambda: (request.param,))


def plain(x, layer):
    return functional.max_pool2d(layer(x.relu()), 2)


def results(function, x, layer, grad_pooled):
    """Return the pooled values, and then the gradients of the input, the weight and the bias."""
    x = x.clone().requires_grad_()
    pooled = function(x.clone(), layer)
    return pooled, *torch.autograd.grad(pooled, (x, *layer.parameters()), grad_pooled)


def problem(images, channels, height, width):
    """Draw small integers, so that sums are exact in any order, and ties and zeros are common."""
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, channels, 3)
    for parameter in layer.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).float()
    shapes = (images, channels, height, width), (images, channels, height // 2 - 1, width // 2 - 1)
    x, grad_pooled = (torch.randint(-2, 3, shape).float() for shape in shapes)
    return x, layer, grad_pooled


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "shape", [(3, 32, 32, 32), (11, 64, 14, 14), (1, 96, 4, 80), (2, 512, 6, 4), (2, 32, 7, 9), (2, 8, 6, 6)]
)
def test_the_gradients_are_autograds(shape, layout):
    x, layer, grad_pooled = problem(*shape)
    x = x.contiguous(memory_format=layout)
    ours, expected = (results(function, x, layer, grad_pooled) for function in (pooled_convolution, plain))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_the_papers_energy_takes_the_c_path_and_trains_alike(monkeypatch):
    if library.instruction_sets() == ("portable",) and platform.machine() == "x86_64":
        pytest.skip("an x86 processor without AVX2")
    torch.manual_seed(0)
    energy = GatedConvEnergy((3, 32, 32), 10, width=8)
    x, labels = torch.rand(16, 3, 32, 32), torch.ones(16, 1)

    def run():
        total = energy(x, labels.long()).sum()
        return total, *torch.autograd.grad(total, list(energy.parameters()))

    ours = run()
    monkeypatch.setattr(pooling, "available_builds", lambda: ())
    monkeypatch.setattr(type(energy.head.hidden), "forward", nn.Linear.forward)
    expected = run()
    assert not torch.equal(ours[3], expected[3])  # Different rounding shows that the C code ran.
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)


def test_threads_do_not_change_the_gradients():
    x, layer, grad_pooled = problem(19, 32, 8, 8)
    grad_pooled = grad_pooled / 7  # Sums now round, so their order matters.
    before = torch.get_num_threads()
    found = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        found.append(results(pooled_convolution, x, layer, grad_pooled)[:3])
    torch.set_num_threads(before)
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_nan_reaches_the_pooled_values_that_it_does_in_pytorch():
    x, layer, grad_pooled = problem(2, 32, 8, 8)
    x[0, 3, 3, 0] = x[1, 0, 7, 4] = torch.nan
    ours, expected = (results(function, x, layer, grad_pooled)[0] for function in (pooled_convolution, plain))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


def test_a_nan_reaches_the_gradients():
    x, layer, grad_pooled = problem(1, 32, 4, 4)
    grad_pooled[0, 0] = torch.nan
    assert all(part.isnan().any() for part in results(pooled_convolution, x, layer, grad_pooled)[1:])


def test_a_gradient_penalty_and_gradients_for_each_image_are_autograds():
    x, layer, grad_pooled = problem(2, 32, 6, 6)

    def derivatives(function):
        def total(image):
            return (function(image[None].clone(), layer) ** 2 * grad_pooled).sum()

        start = x[0].clone().requires_grad_()
        slopes = torch.autograd.grad(total(start), (start, layer.weight), create_graph=True)
        second = torch.autograd.grad(sum(slope.abs().sum() for slope in slopes), (start, *layer.parameters()))
        return *second, torch.vmap(torch.func.grad(total))(x)

    torch.testing.assert_close(derivatives(pooled_convolution), derivatives(plain))


def test_hooks_and_autocast_still_act():
    x, layer, grad_pooled = problem(2, 32, 6, 6)
    hooked = copy.deepcopy(layer)
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    torch.testing.assert_close(*(results(f, x, hooked, grad_pooled) for f in (pooled_convolution, plain)))
    with torch.autocast("cpu"):
        torch.testing.assert_close(*(results(f, x, layer, grad_pooled) for f in (pooled_convolution, plain)))

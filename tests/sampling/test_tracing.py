import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from ebmlab.energies import spectrally_normalise
from ebmlab.errors import InputError
from ebmlab.sampling import Langevin
from ebmlab.sampling.native import library

pytestmark = pytest.mark.skipif(not library.load(), reason="no kernel")


class Reversed(torch.autograd.Function):
    """An identity function that reverses the gradient, and calls no operation that the tracer could see."""

    @staticmethod
    def forward(context, x, in_place):
        if in_place:
            context.mark_dirty(x)
        return x

    @staticmethod
    def backward(_, gradient):
        return -gradient, None


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, (cls,), args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if func is nn.functional.linear else result


def stack(*middle):
    return nn.Sequential(nn.Linear(4, 4), *middle, nn.SiLU(), nn.Linear(4, 1), nn.Flatten(0))


def changed_through_a_view(x):
    hidden = FIRST(x)
    hidden.view(-1, 2, 2).relu_()
    return LAST(hidden).squeeze(-1)


def catches_errors(x):
    try:
        x = x.tanh()
    except Exception:
        x = x.contiguous()
    return LAST(x).squeeze(-1)


FIRST, LAST, HOOKED = nn.Linear(4, 4), nn.Linear(4, 1), stack()
HOOKED[0].register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],))
DOUBLING = LAST.weight.detach().as_subclass(Doubling)
SERVED = {
    "negated": lambda x: -LAST(FIRST(x).relu()).squeeze(-1),
    "swish as a product": lambda x: LAST((h := FIRST(x)) * torch.sigmoid(h)).view(x.shape[0]),
    "channels last": lambda x: LAST(
        x.view(-1, 2, 2, 1).to(memory_format=torch.channels_last).flatten(1)
    ).flatten(),
    "shared weights": lambda x: LAST(FIRST(FIRST(x).relu())).flatten(),
    "branches on the batch size": lambda x: LAST(FIRST(x) if len(x) > 4 else x).squeeze(-1),
    "branches on the device": lambda x: LAST(FIRST(x) if x.device.type == "cpu" else x).squeeze(-1),
    "in place, result dropped": lambda x: LAST(((h := FIRST(x)), h.relu_())[0]).squeeze(-1),
    "dropout, evaluating": stack(nn.Dropout()).eval(),
    "spectral norm, evaluating": spectrally_normalise(stack(), 2.0).eval(),
    "weight norm": nn.Sequential(parametrizations.weight_norm(nn.Linear(4, 4)), stack()),
}
UNSERVED = {
    "another activation": stack(nn.Tanh()),
    "residual": lambda x: LAST(FIRST(x).relu() + x).squeeze(-1),
    "rounded": lambda x: LAST(x.to(torch.bfloat16).to(torch.float32)).squeeze(-1),
    "scaled": lambda x: 2 * LAST(x).squeeze(-1),
    "scaled in place": lambda x: LAST(FIRST(x).mul_(2)).squeeze(-1),
    "changed through a view": changed_through_a_view,
    "result dropped": lambda x: LAST(((h := FIRST(x)), h.relu())[0]).squeeze(-1),
    "negated inside": lambda x: LAST((-FIRST(x)).relu()).squeeze(-1),
    "sigmoid": stack(nn.Sigmoid()),
    "rows mixed": lambda x: LAST(x - x.mean(0)).squeeze(-1),
    "the input as a weight": lambda x: nn.functional.linear(FIRST(x), x).sum(1),
    "branches on values": lambda x: (LAST(x) if x.sum() > 1e9 else LAST(FIRST(x))).squeeze(-1),
    "catches errors": catches_errors,
    "custom backward": lambda x: LAST(Reversed.apply(FIRST(x), False)).squeeze(-1),
    "custom backward in place": lambda x: LAST(Reversed.apply(FIRST(x), True)).squeeze(-1),
    "hooks": HOOKED,
    "hooks inside a function": lambda x: HOOKED(x),
    "tensor subclass": lambda x: nn.functional.linear(x, DOUBLING).squeeze(-1),
    "autocast": torch.autocast("cpu")(lambda x: LAST(FIRST(x)).squeeze(-1)),
    "dropout, training": stack(nn.Dropout()),
    "batch norm, training": stack(nn.BatchNorm1d(4)),
    "batch norm, evaluating": stack(nn.BatchNorm1d(4)).eval(),
    "spectral norm, training": spectrally_normalise(stack()),
}


def run(energy, backend):
    """Return the samples, and the state that sampling leaves in a copy of the energy."""
    energy = copy.deepcopy(energy)
    torch.manual_seed(0)
    samples = Langevin(2, 1, 0, backend=backend)(energy, torch.randn(5, 4))
    return samples, energy.state_dict() if isinstance(energy, nn.Module) else {}


def is_served(energy):
    return Langevin(2, 1, 0).backend_for(energy, torch.zeros(5, 4)).startswith("native")


@pytest.mark.parametrize("name", [*SERVED, *UNSERVED])
def test_auto_never_gives_a_wrong_answer_or_changes_more_than_torch_would(name):
    energy = (SERVED | UNSERVED)[name]
    assert is_served(energy) == (name in SERVED)
    torch.testing.assert_close(run(energy, "auto"), run(energy, "torch"))


def test_a_global_hook_sees_every_step():
    energy, seen = stack(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        run(energy, "auto")
    assert seen.count(nn.Sequential) == 2
    assert is_served(energy)


def test_a_compiled_energy_is_read_as_written():
    def refuse(*_):
        raise AssertionError("the trace was compiled")

    energy = stack()
    compiled = torch.compile(energy, backend=refuse)
    torch.testing.assert_close(run(lambda x: compiled(x), "native")[0], run(energy, "torch")[0])


def test_a_faulty_energy_raises_its_own_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        Langevin(1, 1, 0)(stack(), torch.zeros(2, 3))


def test_backend_native_says_why_it_refuses():
    with pytest.raises(InputError, match="tanh"):
        run(UNSERVED["another activation"], "native")
    with pytest.raises(InputError, match="float64"):
        Langevin(1, 1, 0, backend="native")(stack().double(), torch.zeros(2, 4).double())

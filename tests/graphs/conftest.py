"""Each test of graphs runs twice: on a stand-in for the CUDA graph, and on a real device."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ebmlab.accel import graphs
from ebmlab.bounds import energies
from ebmlab.sampling import langevin
from ebmlab.sampling.native.tracing import trace


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class StandIn(TorchDispatchMode):
    """Imitates a CUDA graph on the CPU.

    It refuses to read a value while it records, gives no result until it replays, and replays no Python.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name in ("_local_scalar_dense", "equal", "nonzero", "_unique2", "masked_select", "lift_fresh"):
            raise RuntimeError("operation not permitted when stream is capturing")
        assert torch.Tag.nondeterministic_seeded not in function.tags
        result = function(*args, **kwargs)
        read = {tensor.untyped_storage().data_ptr() for tensor in tensors((args, kwargs))}
        made = [x.untyped_storage().data_ptr() not in read for x in tensors(result)]
        if any(made) or function._schema.is_mutable:
            # Pin the memory as it is now, since a real graph does not follow a parameter's new `data`.
            pinned = tree_map_only(torch.Tensor, torch.detach, (args, kwargs, result))
            self.calls.append((function, *pinned, made))
        return result

    @classmethod
    def record(cls, work, device):
        with cls() as graph:
            results = work()
        for *_, result, made in graph.calls:
            for tensor, new in zip(tensors(result), made, strict=True):
                if new:
                    tensor.untyped_storage().fill_(255)

        @torch.no_grad()
        @torch.autocast("cpu", enabled=False)
        def replay():
            for function, args, kwargs, result, made in graph.calls:
                for slot, value, new in zip(
                    tensors(result), tensors(function(*args, **kwargs)), made, strict=True
                ):
                    if new:
                        slot.data.copy_(value)
            return results

        return replay


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.device)])
def gpu(request, monkeypatch):
    """Give the `device`, and count `records` and `replays`. A graph's first replay is its verification."""
    device = request.getfixturevalue("device") if request.param == "real" else torch.device("cpu")
    if request.param == "real" and device.type not in graphs.RECORDERS:
        pytest.skip(f"{device} has no graphs")
    seen = SimpleNamespace(device=device, records=0, replays=0)
    record = graphs.RECORDERS.get(device.type, StandIn.record)

    def counted(work, device):
        seen.records += 1
        replay = record(work, device)

        def again():
            seen.replays += 1
            return replay()

        return again

    monkeypatch.setitem(graphs.RECORDERS, device.type, counted)
    for module in (langevin, energies):
        monkeypatch.setattr(module, "GRAPHS", graphs.Graphs(module.GRAPHS.name))
    monkeypatch.setattr(langevin, "trace", lambda energy, x: trace(energy, x.to("meta")))  # no CPU kernel
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    torch.manual_seed(0)
    return seen

"""A pretend accelerator, which shows without a GPU where a step would wait for one.

Its tensors say that they are on the device `meta`, but wrap real CPU values. So code takes its accelerator
path, mixing devices fails as it does on CUDA, and the numbers can be compared with the CPU's.
"""

import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
Generator = torch.Generator
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Besides those that torch tags as having a value or a shape that depends on the data.
WAITING = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "_unique", "histc"}
# From the documentation of `torch.use_deterministic_algorithms`.
UNREPEATABLE = {
    "_adaptive_avg_pool2d_backward",
    "adaptive_max_pool2d_backward",
    "cumsum",
    "grid_sampler_2d_backward",
    "nll_loss2d_forward",
    "put_",
    "reflection_pad2d_backward",
    "upsample_bicubic2d_backward",
}


class Event(NamedTuple):
    step: int | None  # None outside of training steps, as in validation
    kind: str  # wait, transfer, float64 (which mps lacks) or unrepeatable (on CUDA)
    operation: str
    line: str


class DeviceTensor(torch.Tensor):
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real):
        layout = {"strides": real.stride(), "storage_offset": real.storage_offset(), "dtype": real.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, real.shape, device=DEVICE, **layout)
        tensor.real_values = real
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.real_values})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a tensor on the device to numpy")
        return self.detach().cpu().numpy()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return Accelerator().__torch_dispatch__(function, types, args, kwargs)


class DeviceGenerator(Generator):
    device = DEVICE


class AnyGenerator(type):
    def __call__(cls, device="cpu"):
        return DeviceGenerator() if torch.device(device).type == DEVICE.type else Generator(device)

    def __instancecheck__(cls, instance):
        return isinstance(instance, Generator)


class Constructors(TorchFunctionMode):
    """Torch drops Python data that is bound for `meta` before any dispatch, so send it by way of the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.matmul and isinstance(kwargs.get("out"), DeviceTensor):
            return kwargs["out"].copy_(function(*args))  # it compares storages, which wrappers do not share
        if function is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            function, args, kwargs = (
                torch.tensor,
                args[1:],
                {"dtype": args[0].dtype, "device": DEVICE} | kwargs,
            )
        bound = function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == DEVICE.type
        if bound and not isinstance(args[0], torch.Tensor):
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if isinstance(args[0], DeviceTensor) and any(isinstance(part, list) for part in index):
                index = tuple(torch.tensor(part) if isinstance(part, list) else part for part in index)
                args = args[0], index, *args[2:]
        result, generator = function(*args, **kwargs), kwargs.get("generator")
        if generator and isinstance(generator, DeviceGenerator) != isinstance(result, DeviceTensor):
            raise RuntimeError(f"{function.__name__} got a generator of another device")
        return result


class Accelerator(TorchDispatchMode):
    device = DEVICE

    def __init__(self):
        super().__init__()
        self.events, self.step, self.operations = [], None, 0

    def note(self, kind, operation):
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ or "site-packages" in frame.f_code.co_filename:
            frame = frame.f_back
        line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        self.events.append(Event(self.step, kind, operation, line))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        held = {id(leaf.real_values): leaf for leaf in leaves if isinstance(leaf, DeviceTensor)}
        target = kwargs.get("device")
        if not held and (target is None or target.type != DEVICE.type):
            return function(*args, **kwargs)
        self.operations += 1
        stays = target is None or target.type == DEVICE.type
        self.inspect(function, name, args, leaves, bool(held), stays)
        args, kwargs = tree_map(lambda x: x.real_values if isinstance(x, DeviceTensor) else x, (args, kwargs))
        result = function(*args, **kwargs | ({"device": CPU} if target else {}))
        if not stays or (name == "copy_" and id(result) not in held):
            return result
        return tree_map(lambda value: self.wrap(value, name, held), result)

    def inspect(self, function, name, args, leaves, held, stays):
        on_host = [x for x in leaves if isinstance(x, torch.Tensor) and not isinstance(x, DeviceTensor)]
        if name in ("_to_copy", "copy_"):
            if not stays or (name == "copy_" and not isinstance(args[0], DeviceTensor)):
                self.note("wait", "copy to the CPU")
            elif on_host:
                self.note("transfer", "copy to the device")
        elif name in INDEXING:
            indices = [index for index in args[1] if index is not None]
            if not isinstance(args[0], DeviceTensor):
                raise RuntimeError("a CPU tensor was indexed or filled with one on the device")
            if name != "index" and not isinstance(args[2], DeviceTensor) and args[2].dim():
                raise RuntimeError(f"{name} got values on the CPU")
            if not all(isinstance(index, DeviceTensor) for index in indices):
                self.note("transfer", "index on the CPU")
            elif any(index.dtype == torch.bool for index in indices):
                self.note("wait", "boolean mask")
        elif held and not name.endswith("_like") and any(tensor.dim() for tensor in on_host):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        elif name in WAITING or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {
            *function.tags
        }:
            self.note("wait", name)
        elif name in UNREPEATABLE and args[0].is_floating_point():
            self.note("unrepeatable", name)

    def wrap(self, value, name, held):
        if not isinstance(value, torch.Tensor):
            return value
        if (same := held.get(id(value))) is None:
            if value.dtype == torch.float64:
                self.note("float64", name)
            return DeviceTensor(value)
        if (same.shape, same.stride()) != (value.shape, value.stride()):  # as after `squeeze_`
            with torch._C._DisableTorchDispatch():
                same.resize_(value.untyped_storage().nbytes() // value.itemsize)
                same.as_strided_(value.shape, value.stride(), value.storage_offset())
        return same


@pytest.fixture
def accelerator(monkeypatch):
    """In `with accelerator() as gpu:`, tensors can go to `gpu.device`, and `gpu.events` lists the costs."""

    @contextmanager
    def pretend():
        with monkeypatch.context() as patch, Constructors(), Accelerator() as gpu:
            patch.setattr(torch, "Generator", AnyGenerator("Generator", (), {}))
            patch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
            yield gpu

    return pretend


@pytest.fixture
def watched(built, accelerator, workspace):
    """Train a smoke run under Lightning on the pretend accelerator, or with `pretend=False` on the CPU.

    The result has the trained `module`, back on the CPU, its `curves`, the `steps` taken, all `events`, and
    `unlogged`: the events of steps that log nothing. A step lasts from the fetch of its batch to that of the
    next, less any validation. `needed` has the models of the runs that this one needs.
    """
    from pytorch_lightning import Callback

    from ebmlab.runs.ours.fit import experiment_trainer
    from ebmlab.training.callbacks import Curves
    from ebmlab.training.packages import quiet_lightning

    class Clock(Callback):
        gpu = SimpleNamespace()

        def on_validation_start(self, *_):
            self.gpu.step = None

        on_train_epoch_end = on_validation_start

    def train(*overrides, pretend=True, needed=None):
        words = [word for text in overrides for word in text.split()]
        config, dataset, module = built("device=cpu", *words, base=())
        clock, curves, steps = Clock(), Curves(workspace / "curves.csv"), []

        def fetch(step):
            steps.append(step)
            clock.gpu.step = step
            return batch(step)

        data = module.datamodule(dataset, needed or {})
        batch, data.batch = data.batch, fetch
        with quiet_lightning():
            trainer = experiment_trainer(config, module, workspace, [curves], [clock])
            if pretend:
                trainer.strategy._root_device = DEVICE
                trainer.accelerator.setup_device = lambda _: None
                with accelerator() as clock.gpu:
                    trainer.fit(module, datamodule=data)
            else:
                trainer.fit(module, datamodule=data)
        events = getattr(clock.gpu, "events", [])
        unlogged = [event for event in events if event.step is not None and not module.logs_at(event.step)]
        return SimpleNamespace(
            module=module, curves=curves.rows, steps=steps, events=events, unlogged=unlogged
        )

    return train

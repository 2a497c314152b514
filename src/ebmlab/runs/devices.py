"""Which device a run takes, and the settings that make it repeat to the bit there."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from pytorch_lightning.utilities.seed import isolate_rng

from ebmlab.errors import InputError
from ebmlab.store.records import Config


def passed_on_mps(data_dir: str | Path, experiment: str) -> Path:
    """The file that `make check-gpu DEVICE=mps` leaves for a class that passed with this PyTorch."""
    return Path(data_dir, "passed-on-mps", f"{experiment}-{torch.__version__}").expanduser()


def device_of(config: Config, here: bool = True) -> torch.device:
    """`here` says that the run is for this machine, which must then have the device."""
    if (name := config["device"]) == "auto":
        tested = passed_on_mps(config["data_dir"], config["experiment"]["_target_"]).exists()
        name = "cuda" if is_here("cuda") else "mps" if tested and is_here("mps") else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda", "mps"):
        raise InputError(f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}")
    if here and not is_here(name):
        found = f"PyTorch finds {getattr(torch, device.type).device_count()} {device.type} devices here"
        raise InputError(f"device={device} is not available: {found}. Use device=cpu.")
    return device


def is_here(name: str) -> bool:
    device = torch.device(name)
    # CUDA's count comes from NVML, which also sees cards that this build or driver cannot use.
    usable = device.type != "cuda" or torch.cuda.is_available()
    return usable and (device.index or 0) < getattr(torch, device.type).device_count()


def numerics(config: Config, training: bool = True) -> dict[str, bool]:
    """How CUDA computes. By default PyTorch lets cuDNN round to TF32, and sum in any order."""
    if device_of(config).type != "cuda":
        return {}
    trainer = config["trainer"] if training else {}
    fast = str(trainer.get("precision", "32-true")) not in ("32", "32-true", "64", "64-true")
    deterministic = bool(trainer.get("deterministic", not fast))
    benchmark = bool(trainer.get("benchmark", not deterministic))
    return {"deterministic": deterministic, "tf32": fast, "cudnn_benchmark": benchmark}


@contextmanager
def computing(config: Config, training: bool = True) -> Iterator[None]:
    """With `numerics`. No flag outlasts it, whoever set it, as a worker goes on to other runs."""
    # Lightning has torch ask NVML for a GPU, for the sake of forks. Adam then does so at every step.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    cudnn, flags = torch.backends.cudnn, numerics(config, training)
    strict = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    with ExitStack() as undo:
        undo.callback(_set_deterministic, *strict)
        undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
        if flags:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            # An operation with no deterministic form, in a user's model, warns that it has none.
            _set_deterministic(flags["deterministic"], warn_only=True)
            torch.set_float32_matmul_precision("high" if flags["tf32"] else "highest")
            cudnn.benchmark, cudnn.allow_tf32 = flags["cudnn_benchmark"], flags["tf32"]
        yield


@contextmanager
def isolated_randomness() -> Iterator[None]:
    """Leave the caller's global random generators as they were."""
    with isolate_rng(include_cuda=torch.cuda.is_initialized()):
        yield


def _set_deterministic(mode: bool, warn_only: bool) -> None:
    if mode != torch.are_deterministic_algorithms_enabled():  # the first call takes seconds
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)
        # That would also fill each new tensor, at a launch apiece.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


# cuBLAS reads this once, and without it some releases sum in any order.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

"""Choose a run's device, and the settings that make the run repeat bit for bit there."""

import copy
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ebmlab.accel import cards, gpus
from ebmlab.accel.tf32 import allow_tf32, restoring_tf32
from ebmlab.errors import InputError
from ebmlab.store.records import Config

_FULL_PRECISIONS = ("32", "32-true", "64", "64-true")

# cuBLAS reads this once, when it starts. Without it, some releases sum in any order.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def passed_on_mps(data_dir: str | Path, experiment: str) -> Path:
    """Return the file that `make check-gpu DEVICE=mps` leaves for a class that passed with this PyTorch."""
    return Path(data_dir, "passed-on-mps", f"{experiment}-{torch.__version__}").expanduser()


def device_of(config: Config, here: bool = True) -> torch.device:
    """Return the device that the config asks for, or choose one if it says `auto`.

    If the run is not for this machine (`here`), the name is only checked, and `auto` gives the CPU.
    """
    name = config["device"]
    if name == "auto":
        return torch.device(_choose_device(config) if here else "cpu")
    device = _parse_device(name)
    if here and not is_here(name):
        raise InputError(f"device={device} is not available: {_why_unavailable(device)}")
    return device


def is_here(name: str) -> bool:
    """Return whether this machine has the device. A CUDA card counts only once a kernel has run on it."""
    device = torch.device(name)
    index = device.index or 0
    if device.type == "cuda":
        return index < gpus.card_count() and not gpus.try_card(index).problem
    return bool(index < getattr(torch, device.type).device_count())


def _parse_device(name: str) -> torch.device:
    complaint = f"device must be auto, cpu, cuda, cuda:N or mps, not {name!r}"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(complaint) from None
    if device.type not in ("cpu", "cuda", "mps"):
        raise InputError(complaint)
    return device


def _why_unavailable(device: torch.device) -> str:
    index = device.index or 0
    if device.type == "cuda" and index < gpus.card_count():
        return cards.no_cuda_device([gpus.try_card(index)])
    count = gpus.card_count() if device.type == "cuda" else getattr(torch, device.type).device_count()
    return f"PyTorch finds {count} {device.type} devices here. Use device=cpu."


def _choose_device(config: Config) -> str:
    card = _choose_card()
    if card:
        return "cuda" if card.index == 0 else f"cuda:{card.index}"
    has_passed = passed_on_mps(config["data_dir"], config["experiment"]["_target_"]).exists()
    return "mps" if has_passed and is_here("mps") else "cpu"


@cache
def _choose_card() -> cards.Card | None:
    """Return the first card with ample memory, or else the one with the most. Warn if none can be used."""
    tried = []
    for index in range(gpus.card_count()):
        card = gpus.try_card(index)
        if card.free_bytes >= cards.BYTES_PER_RUN:
            return card  # Trying a card takes some of its memory, so the others are left alone.
        tried.append(card)
    usable = [card for card in tried if not card.obstacle]
    if tried and not usable:
        warnings.warn(cards.falling_back_to_cpu(tried), stacklevel=1)
    return max(usable, key=lambda card: card.free_bytes, default=None)


def numerics(config: Config, training: bool = True) -> dict[str, bool]:
    """Return the flags with which CUDA computes, or nothing for another device.

    By default PyTorch lets cuDNN round to TF32 and sum in any order. We allow that only for training in half
    precision, which has chosen speed.
    """
    if device_of(config).type != "cuda":
        return {}
    trainer = config["trainer"] if training else {}
    given = {key: value for key, value in trainer.items() if value is not None}
    is_half = str(given.get("precision", "32-true")) not in _FULL_PRECISIONS
    deterministic = bool(given.get("deterministic", not is_half))
    benchmark = bool(given.get("benchmark", not deterministic))
    return {"deterministic": deterministic, "tf32": is_half, "cudnn_benchmark": benchmark}


@contextmanager
def computing(config: Config, training: bool = True) -> Iterator[None]:
    """Set CUDA's determinism and TF32 flags to the run's `numerics`, and restore them on exit.

    They are restored on any device and whoever changed them, because a worker goes on to other runs.
    """
    gpus.ask_cuda_itself()
    flags = numerics(config, training)
    with ExitStack() as stack:
        stack.enter_context(_restoring_determinism())
        stack.enter_context(restoring_tf32())
        if flags:
            allow_tf32(flags["tf32"])
            torch.backends.cudnn.benchmark = flags["cudnn_benchmark"]
            # An operation with no deterministic form only warns, unless the Trainer is told to be strict.
            is_strict = training and config["trainer"].get("deterministic") is True
            _set_deterministic(flags["deterministic"], warn_only=not is_strict)
            _fill_new_tensors(False)  # Deterministic mode would fill each one, at a kernel launch apiece.
            if flags["deterministic"] and not is_strict:
                # The fused attention kernels have a deterministic backward pass only in strict mode.
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


@contextmanager
def _restoring_determinism() -> Iterator[None]:
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    fills = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    benchmark = torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        _set_deterministic(enabled, warn_only)
        _fill_new_tensors(fills)
        torch.backends.cudnn.benchmark = benchmark


def _set_deterministic(enabled: bool, warn_only: bool) -> None:
    """Switch deterministic algorithms only if that changes anything, as the first switch takes seconds."""
    differs = enabled != torch.are_deterministic_algorithms_enabled()
    if differs or (enabled and warn_only != torch.is_deterministic_algorithms_warn_only_enabled()):
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _fill_new_tensors(fills: bool) -> None:
    torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]


@contextmanager
def isolated_randomness() -> Iterator[None]:
    """Leave the caller's global random generators as they were, on every device, even after an error."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        else:
            undo.enter_context(_keeping_the_queued_cuda_seed())
        yield


@contextmanager
def _keeping_the_queued_cuda_seed() -> Iterator[None]:
    """Restore a seed that waits for CUDA to start.

    Until then `torch.manual_seed` only queues its seed, and the next call replaces it. PyTorch has no public
    way to read that queue.
    """
    queued = copy.copy(torch.cuda._lazy_seed_tracker)
    try:
        yield
    finally:
        torch.cuda._lazy_seed_tracker = queued
        if torch.cuda.is_initialized():  # It started within the block, perhaps with the block's seed.
            torch.cuda.seed_all()  # A caller who set no seed gets a random one.
            for apply_seed, _ in filter(None, queued.get_calls()):
                apply_seed()

"""Try a CUDA card before a run takes it, and explain why one cannot be used.

`torch.cuda.is_available()` is not enough. It is true for a card that this PyTorch has no kernels for, and,
once Lightning has been imported, also for a driver that is too old.
"""

import os
import warnings
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import torch

from ebmlab.accel import nvidia_driver
from ebmlab.accel.cards import Card
from ebmlab.accel.nvidia_driver import Version


@dataclass(frozen=True)
class _Build:
    """Describe one of PyTorch's published CUDA builds."""

    cuda: Version
    min_driver: int
    oldest_card: Version  # the compute capabilities that it has kernels for
    newest_card: Version

    def supports(self, capability: Version | None) -> bool:
        return capability is None or self.oldest_card <= capability <= self.newest_card


# The newest comes first. A build runs on any driver that supports its major version of CUDA.
_BUILDS = (
    _Build(cuda=(13, 0), min_driver=580, oldest_card=(7, 5), newest_card=(12, 9)),
    _Build(cuda=(12, 6), min_driver=525, oldest_card=(5, 0), newest_card=(9, 0)),
)


def ask_cuda_itself() -> None:
    """Undo a setting of Lightning's, under which PyTorch asks NVML whether there is a GPU.

    NVML also counts the cards of a driver that is too old, and Adam would ask it at every step.
    """
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)


def card_count() -> int:
    """Count the cards that are worth trying. The driver may see one that this PyTorch does not."""
    with warnings.catch_warnings(action="ignore"):
        count = torch.cuda.device_count()
    return 1 if count == 0 and nvidia_driver.cuda_version() else count


@cache
def try_card(index: int) -> Card:
    """Run a tiny kernel on a card. This happens once in a process, so that its runs all choose alike."""
    ask_cuda_itself()
    try:
        with warnings.catch_warnings(action="ignore"):  # PyTorch's own say at length what `problem` says.
            torch.cuda.is_available()  # Its first call is the one that warns of an old driver.
            torch.ones(1, device=f"cuda:{index}").add(1).item()
            free_bytes, _ = torch.cuda.mem_get_info(index)
    except Exception as error:  # PyTorch raises AssertionError, RuntimeError and classes of its own here.
        return Card(index, problem=_explain(index, error))
    return Card(index, free_bytes=free_bytes, is_exclusive=nvidia_driver.is_exclusive(index))


def try_all_cards() -> list[Card]:
    """Try each visible card, in the order of their indices."""
    return [try_card(index) for index in range(card_count())]


def _explain(index: int, error: Exception) -> str:
    """Say why the kernel failed, and what would make it work."""
    reported = str(error).strip().partition("\n")[0].rstrip(". ")
    driver = nvidia_driver.cuda_version()
    capability = nvidia_driver.compute_capability(index)
    built_for = torch.version.cuda
    ours = f"PyTorch {torch.__version__}"
    if driver and not built_for:
        return f"{ours} was built without CUDA. {_remedy(driver, capability)}"
    if driver and built_for and driver[0] < int(built_for.partition(".")[0]):
        return (
            f"the NVIDIA driver supports CUDA {_dotted(driver)}, but {ours} needs CUDA {built_for}. "
            f"{_remedy(driver, capability)}"
        )
    if driver and capability and "no kernel image" in reported:
        return (
            f"{ours} has no kernels for its compute capability, {_dotted(capability)}. "
            f"{_remedy(driver, capability)}"
        )
    if nvidia_driver.is_exclusive(index):
        return f"it is in Exclusive_Process mode, and another process may be using it ({reported})."
    return f"a small test on it failed ({reported})."


def _remedy(driver: Version, capability: Version | None) -> str:
    """Name the PyTorch build or the driver that would use a card."""
    for_the_card = [build for build in _BUILDS if build.supports(capability)]
    for_the_driver = [build for build in for_the_card if build.cuda[0] <= driver[0]]
    others = [build for build in for_the_driver if _dotted(build.cuda) != torch.version.cuda]
    if others:
        return f"Its CUDA {_dotted(others[0].cuda)} build would use the card: {_install_command(others[0])}"
    if for_the_card and not for_the_driver:
        build = for_the_card[0]
        return (
            f"The card needs NVIDIA driver {build.min_driver} or later, "
            f"with PyTorch's CUDA {_dotted(build.cuda)} build."
        )
    return "Look for a build that supports the card at https://pytorch.org/get-started/locally/"


def _install_command(build: _Build) -> str:
    """Pin the build's tag too, because without it pip would be content with what is installed."""
    tag = f"cu{build.cuda[0]}{build.cuda[1]}"
    pins = [f"{name}=={version(name).partition('+')[0]}+{tag}" for name in ("torch", "torchvision")]
    return f"pip install {' '.join(pins)} --index-url https://download.pytorch.org/whl/{tag}"


def _dotted(numbers: Version) -> str:
    return f"{numbers[0]}.{numbers[1]}"

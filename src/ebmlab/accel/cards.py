"""Describe a CUDA card once it has been tried. This imports no torch, so a launcher can read it."""

from collections.abc import Sequence
from dataclasses import dataclass

GIB = 2**30
BYTES_PER_RUN = 6 * GIB
MIN_FREE_BYTES = GIB  # With less, `device=auto` leaves the card to whoever is using it.
MAX_RUNS_ON_A_CARD = 4


@dataclass(frozen=True)
class Card:
    """Hold what trying one card has shown."""

    index: int
    problem: str = ""  # why no kernel runs on it, with the remedy, or empty if one does
    free_bytes: int = 0
    is_exclusive: bool = False  # whether it takes only one process at a time

    @property
    def obstacle(self) -> str:
        """Return why `device=auto` does not take the card, or an empty string if it may."""
        if not self.problem and self.free_bytes < MIN_FREE_BYTES:
            return f"only {self.free_bytes / GIB:.1f} GiB of its memory is free."
        return self.problem

    @property
    def seats(self) -> int:
        """Return how many runs share the card. Our networks are too small to keep one busy alone."""
        if self.is_exclusive:
            return 1
        return max(1, min(self.free_bytes // BYTES_PER_RUN, MAX_RUNS_ON_A_CARD))


def describe_obstacles(cards: Sequence[Card]) -> str:
    """Say why each of these cards is not used. Cards with the same obstacle share a line."""
    names: dict[str, list[str]] = {}
    for card in cards:
        names.setdefault(card.obstacle, []).append(f"cuda:{card.index}")
    return "\n".join(f"{', '.join(alike)} cannot be used: {obstacle}" for obstacle, alike in names.items())


def falling_back_to_cpu(cards: Sequence[Card]) -> str:
    """Return the warning that `device=auto` gives when it takes none of these cards."""
    return f"device=auto takes the CPU, as {describe_obstacles(cards)}"


def no_cuda_device(cards: Sequence[Card]) -> str:
    """Return the error for a run that asks for CUDA and can take none of these cards."""
    cause = describe_obstacles(cards) if cards else "PyTorch finds no such CUDA device here."
    return f"{cause}\nTo run without a GPU, use device=cpu."

"""Decide which GPU each local worker gets. The cards are tried in another process, which imports torch."""

import os
import warnings
from dataclasses import dataclass

from ebmlab.accel.cards import (
    MAX_RUNS_ON_A_CARD,
    Card,
    describe_obstacles,
    falling_back_to_cpu,
    no_cuda_device,
)
from ebmlab.accel.nvidia_driver import has_gpu_driver
from ebmlab.errors import InputError
from ebmlab.launch.workers import Workers


@dataclass(frozen=True)
class Seating:
    """Hold the places that the GPUs have for runs."""

    gpus: tuple[str, ...] = ()  # a name for CUDA_VISIBLE_DEVICES for each place, taking the cards in turn
    has_exclusive_card: bool = False
    hides_gpus: bool = False  # whether `device=auto` found cards, and can use none of them

    @property
    def environment(self) -> dict[str, str]:
        """Return the variables that keep each worker from trying those cards, and warning, again."""
        return {"CUDA_VISIBLE_DEVICES": ""} if self.hides_gpus else {}

    def require_room(self, jobs: int) -> None:
        """Refuse a number of workers that would put two on a card that takes only one."""
        if self.has_exclusive_card and jobs > len(self.gpus):
            raise InputError(
                f"{jobs} runs at a time do not fit, as a GPU in Exclusive_Process mode takes only one. "
                f"Ask for at most {len(self.gpus)}."
            )


def seating_for(device: str) -> Seating:
    """Try the visible cards if `device` is `auto` or `cuda`, and seat runs on those that work."""
    if device != "cuda" and not (device == "auto" and has_gpu_driver()):
        return Seating()
    with Workers(1, threads=1) as probe:
        cards = probe.submit(_try_all_cards).result()

    usable = [card for card in cards if not card.obstacle]
    if not usable and device == "cuda":
        usable = [card for card in cards if not card.problem]  # It was asked for, so a full card is tried.
        if not usable:
            raise InputError(f"device=cuda is not available: {no_cuda_device(cards)}")
    if cards and not usable:
        warnings.warn(falling_back_to_cpu(cards), stacklevel=1)
        return Seating(hides_gpus=True)
    unused = [card for card in cards if card not in usable]
    if unused:
        warnings.warn(describe_obstacles(unused), stacklevel=1)
    gpus = [_name_of(card) for turn in range(MAX_RUNS_ON_A_CARD) for card in usable if turn < card.seats]
    return Seating(tuple(gpus), has_exclusive_card=any(card.is_exclusive for card in usable))


def _try_all_cards() -> list[Card]:
    from ebmlab.accel.gpus import try_all_cards  # It imports torch.

    return try_all_cards()


def _name_of(card: Card) -> str:
    """Return what CUDA_VISIBLE_DEVICES calls the card. Its index counts only the visible ones."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[card.index].strip() if visible else str(card.index)

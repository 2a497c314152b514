"""How a chain's step size changes along it."""

from typing import Literal

from ebmlab.errors import InputError

Schedule = Literal["constant", "linear", "geometric"]


def check_schedule(schedule: Schedule, final_share: float) -> None:
    if schedule not in ("constant", "linear", "geometric"):
        raise InputError(f"schedule must be constant, linear or geometric, not {schedule!r}")
    if not 0 < final_share <= 1:
        raise InputError(f"final_share must be in (0, 1], not {final_share}")


def step_share(schedule: Schedule, final_share: float, step: int, steps: int) -> float:
    """The factor on the step size: 1 at the first step and, unless constant, `final_share` at the last."""
    if schedule == "constant" or steps < 2:
        return 1.0
    along = step / (steps - 1)
    return 1 + (final_share - 1) * along if schedule == "linear" else final_share**along

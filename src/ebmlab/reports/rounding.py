"""Format means, errors and intervals with no more digits than their uncertainty supports."""

import math
from typing import NamedTuple

MAX_DIGITS = 4  # No number gets more significant digits than this, unless it is in the thousands.
SPREAD_DIGITS = 2  # An SEM, or half an interval's width, gets this many. The mean ends at the same place.
EXTRA_DECIMALS = 3  # The end of an interval may get this many more, to show on which side of zero it lies.
SMALLEST_PLAIN_MEAN = 1e-3  # A smaller mean gets a power of ten.
SMALLEST_PLAIN_EFFECT = 1e-4  # So does a smaller effect, unless it is a percentage.
LARGEST_PLAIN = 1e6
MIN_POWER = -300  # A smaller power of ten could underflow to 0.
MAX_PERCENT_DECIMALS = 5


def with_error(mean: float, sem: float = 0.0) -> str:
    """Format a mean and its standard error, as in "22.4 ± 2.4". An error that rounds to 0 is left out."""
    size = max(abs(mean), sem)
    power = _power(size, SMALLEST_PLAIN_MEAN)
    mean, sem, size = (number / 10.0**power for number in (mean, sem, size))
    decimals = _decimals(size, sem, MAX_DIGITS - 1 if power else MAX_DIGITS)
    text = f"{mean:z.{decimals}f}"
    if round(sem, decimals):
        text += f" ± {sem:.{decimals}f}"
        return f"({text})e{power}" if power else text
    if mean.is_integer():
        text = f"{mean:z.0f}"
    return f"{text}e{power}" if power else text


class EffectFormat(NamedTuple):
    """An effect, its interval and any placebo's effect share this format.

    Attributes:
        decimals: The number of decimals.
        power: The power of ten that follows each number, or 0 for none.
        unit: What follows the effect, such as "%".
        claimed: The claimed size, which the interval's ends are compared with.
    """

    decimals: int
    power: int
    unit: str
    claimed: float

    @classmethod
    def of(
        cls, effect: float, low: float = -math.inf, high: float = math.inf, unit: str = "", claimed: float = 0
    ) -> "EffectFormat":
        """Choose the format from the interval's width, or from the effect if the interval is infinite."""
        has_interval = math.isfinite(low)
        size = max(abs(low), abs(high)) if has_interval else abs(effect)
        half_width = (high - low) / 2 if has_interval else 0.0
        power = 0 if unit == "%" else _power(size, SMALLEST_PLAIN_EFFECT)
        digits = MAX_DIGITS if has_interval else MAX_DIGITS - 1
        decimals = _decimals(size / 10.0**power, half_width / 10.0**power, digits)
        if unit == "%":
            decimals = min(decimals, MAX_PERCENT_DECIMALS)
        elif not has_interval and float(effect).is_integer() and not power:
            decimals = 0
        return cls(decimals, power, unit, claimed)

    def effect(self, number: float) -> str:
        """Format an effect with its unit. One that rounds to zero gets no sign."""
        if not round(number / 10.0**self.power, self.decimals):
            return f"{0:.{0 if self.power else self.decimals}f}{self.unit}"
        return self._signed(number, self.decimals) + self.unit

    def end(self, number: float) -> str:
        """Format an interval's end, with more decimals if rounding would take it to zero or the claim."""
        for decimals in range(self.decimals, self.decimals + EXTRA_DECIMALS + 1):
            text = self._signed(number, decimals)
            if all((float(text) - limit) * (number - limit) > 0 for limit in (0, self.claimed)):
                break
        return text

    def interval(self, low: float, high: float) -> str:
        """Format an interval as "[-0.3, +2.7]"."""
        return f"[{self.end(low)}, {self.end(high)}]"

    def _signed(self, number: float, decimals: int) -> str:
        text = f"{number / 10.0**self.power:+.{decimals}f}"
        return f"{text}e{self.power}" if self.power else text


def with_interval(effect: float, low: float, high: float, unit: str = "", claimed: float = 0) -> str:
    """Format an effect as "+1.2 [-0.3, +2.7]". An infinite interval is left out."""
    shown = EffectFormat.of(effect, low, high, unit, claimed)
    if not math.isfinite(low):
        return shown.effect(effect)
    return f"{shown.effect(effect)} {shown.interval(low, high)}"


def _power(size: float, smallest_plain: float) -> int:
    """Return the power of ten to take out of numbers of this size, or 0 if they read well without one."""
    return 0 if smallest_plain <= size < LARGEST_PLAIN else max(_exponent(size, SPREAD_DIGITS), MIN_POWER)


def _decimals(size: float, spread: float, digits: int) -> int:
    """Count the decimals that show `SPREAD_DIGITS` of the spread, but at most `digits` of the size."""
    if not size:
        return 0
    decimals = digits - 1 - _exponent(size, digits)
    if spread:
        decimals = min(decimals, SPREAD_DIGITS - 1 - _exponent(spread, SPREAD_DIGITS))
    return max(0, decimals)


def _exponent(number: float, digits: int) -> int:
    """Return the number's power of ten once it is rounded to `digits`, or 0 if it is not finite."""
    return int(f"{number:.{digits - 1}e}".partition("e")[2] or 0)

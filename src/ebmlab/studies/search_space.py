"""Read a search space from Hydra's sweep syntax, and ask Optuna for the next settings to try."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from hydra.core.override_parser.types import IntervalSweep, Override

from ebmlab.errors import InputError

try:
    import optuna
    from optuna.distributions import (
        BaseDistribution,
        CategoricalDistribution,
        FloatDistribution,  # Optuna 2, which Hydra's own plugin installs, lacks this.
        IntDistribution,
    )
except ImportError:
    raise InputError(
        "hydra/sweeper=optuna needs the tune extra: in ebmlab's folder, pip install '.[tune]'"
    ) from None

Settings = tuple[str, ...]  # an override for each dimension
MAX_VALUES = 10_000
RESOLUTION = 1e-3  # A drawn value is rounded by at most this share of its interval.
EDGE = 0.05  # A value is near an end if it lies within this share of the interval.
# A draw that repeats a trial is made again. After the first few, it is random and no longer guided.
GUIDED_DRAWS = 3
MAX_DRAWS = 1000

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass(frozen=True)
class Dimension:
    """Describe one swept key, which has either `values` or an interval from `low` to `high`."""

    head: str  # the key, with any + before it
    values: tuple[str, ...] = ()
    ordered: bool = True  # It is false for a choice, and true for a range or an interval.
    low: float = 0  # The ends are ints if only whole numbers are meant.
    high: float = 0
    log: bool = False

    @classmethod
    def of(cls, override: Override) -> "Dimension":
        """Read a sweep such as `a,b,c`, `range(1,9)` or `tag(log,interval(1e-5,1))`."""
        head = override.get_key_element()
        line = override.input_line
        sweep = override.value()
        tags = set(getattr(sweep, "tags", ()))
        allowed_tags = {"log"} if isinstance(sweep, IntervalSweep) else set()
        if tags - allowed_tags:
            raise InputError(f"{line}: the only tag is log, on an interval, as in tag(log,interval(1e-5,1))")
        if not isinstance(sweep, IntervalSweep):
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_VALUES + 1))
            if not 0 < len(values) <= MAX_VALUES:
                raise InputError(f"{line} must have from 1 to {MAX_VALUES:,} values")
            if getattr(sweep, "shuffle", False):
                raise InputError(f"{line}: a search chooses its own order, so shuffle would be ignored")
            return cls(head, tuple(dict.fromkeys(values)), override.is_range_sweep())
        low, high = cast(float, sweep.start), cast(float, sweep.end)
        if not 0 < high - low < math.inf:
            raise InputError(f"{line}: an interval needs finite ends, the lower first")
        if tags and low <= 0:
            raise InputError(f"{line}: a logarithmic interval must lie above 0")
        return cls(head, low=low, high=high, log=bool(tags))

    @property
    def key(self) -> str:
        return self.head.lstrip("+")

    @property
    def size(self) -> float:
        """Return how many values it has, which is infinite for an interval of real numbers."""
        if self.values:
            return len(self.values)
        return self.high - self.low + 1 if isinstance(self.low, int) else math.inf

    @property
    def distribution(self) -> BaseDistribution:
        """Return what Optuna draws from: the indices of `values`, or else the interval itself."""
        if not self.ordered:
            return CategoricalDistribution(range(len(self.values)))
        if self.values:
            return IntDistribution(0, len(self.values) - 1)
        if isinstance(self.low, int):
            return IntDistribution(self.low, int(self.high), self.log)
        return FloatDistribution(self.low, self.high, self.log)

    def line(self, drawn: float) -> str:
        """Return the override for a draw from `distribution`."""
        if self.values:
            return f"{self.head}={self.values[int(drawn)]}"
        if isinstance(drawn, int):
            return f"{self.head}={drawn}"
        return f"{self.head}={self._rounded(drawn)!r}"

    def _rounded(self, drawn: float) -> float:
        """Round to the fewest digits, from three up, that keep the value close and inside the interval."""
        slack = RESOLUTION * (self.high - self.low)
        if self.log:  # Three digits change a number by at most five thousandths of itself.
            slack = min(slack, RESOLUTION * (5 * drawn))
        for digits in range(3, 17):
            rounded = float(f"{drawn:.{digits}g}")
            if self.low < rounded < self.high and abs(rounded - drawn) <= slack:
                return rounded
        return drawn

    def drawn(self, line: str) -> float:
        """Return the draw that an override stands for. This is the inverse of `line`."""
        text = line.partition("=")[2]
        return self.values.index(text) if self.values else type(self.low)(text)

    def extremes(self) -> list[str]:
        """Return the overrides to check before the search: every choice, or both ends.

        The very ends of an interval of real numbers are never drawn, so values just inside stand for them.
        """
        if not self.ordered:
            return [self.line(index) for index in range(len(self.values))]
        if self.values:
            return [self.line(index) for index in sorted({0, len(self.values) - 1})]
        if isinstance(self.low, int):
            return [self.line(self.low), self.line(self.high)]
        low, high = np.log([self.low, self.high]) if self.log else (self.low, self.high)
        inside = (low + share * (high - low) for share in (RESOLUTION, 1 - RESOLUTION))
        return [self.line(math.exp(place) if self.log else place) for place in inside]

    def at_an_end(self, line: str) -> bool:
        """Return whether the override's value is near an end of the interval."""
        if self.values:
            return False
        numbers = [self.low, self.drawn(line), self.high]
        low, value, high = map(math.log, numbers) if self.log else numbers
        return min(value - low, high - value) < EDGE * (high - low)


def extremes(space: Sequence[Dimension]) -> list[Settings]:
    """Return settings that take each dimension to its extremes, while the others keep their first value."""
    lines = [dimension.extremes() for dimension in space]
    first = tuple(own[0] for own in lines)
    found = [(*first[:index], line, *first[index + 1 :]) for index, own in enumerate(lines) for line in own]
    return list(dict.fromkeys(found))


def suggest(
    space: Sequence[Dimension], losses: Mapping[Settings, float], count: int, seed: int, random_trials: int
) -> list[Settings]:
    """Return up to `count` settings that have not been tried.

    They depend only on the arguments, so a search needs to store nothing but its trials.

    Args:
        space: The swept keys.
        losses: The loss of each earlier trial. It is infinite for one that has no score, because Optuna
            would ignore a trial that is marked as failed, and so come back to its region.
        count: How many settings are wanted.
        seed: The seed of the draws.
        random_trials: How many trials are drawn at random, before the losses guide the draws.
    """
    study = optuna.create_study()
    distributions = {d.head: d.distribution for d in space}
    for settings, loss in losses.items():
        params = {d.head: d.drawn(line) for d, line in zip(space, settings, strict=True)}
        study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=loss))
    found: list[Settings] = []
    for number in range(len(losses), len(losses) + count):
        for draw in range(MAX_DRAWS):
            state = int(np.random.SeedSequence([seed, number, draw]).generate_state(1)[0])
            study.sampler = _sampler(state, random_trials, guided=draw < GUIDED_DRAWS)
            trial = study.ask(distributions)
            settings = tuple(d.line(trial.params[d.head]) for d in space)
            if settings not in losses and settings not in found:
                found.append(settings)
                break
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
    return found


def _sampler(seed: int, random_trials: int, guided: bool) -> optuna.samplers.BaseSampler:
    if not guided:
        return optuna.samplers.RandomSampler(seed)
    # With constant_liar, the trials of one batch keep apart. Optuna 4 warns that it is experimental.
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials, constant_liar=True)

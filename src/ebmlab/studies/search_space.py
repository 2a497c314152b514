"""The settings that a search may try, from Hydra's sweep syntax, and Optuna's choice of the next ones."""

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
        FloatDistribution,  # which Optuna 2, the one that Hydra's own plugin installs, lacks
        IntDistribution,
    )
except ImportError:
    raise InputError(
        "hydra/sweeper=optuna needs the tune extra: in ebmlab's folder, pip install '.[tune]'"
    ) from None

Settings = tuple[str, ...]  # an override for each dimension
MAX_VALUES = 10_000
RESOLUTION = 1e-3  # of an interval: a value keeps only the digits that this needs
EDGE = 0.05  # the share of an interval that counts as its end
GUIDED_DRAWS, MAX_DRAWS = 3, 1000  # for settings that have not been tried

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass(frozen=True)
class Dimension:
    """One swept key. It has either `values`, or an interval from `low` to `high`."""

    head: str  # the key, with any +
    values: tuple[str, ...] = ()
    ordered: bool = True
    low: float = 0  # an int, if only whole numbers are meant
    high: float = 0
    log: bool = False

    @classmethod
    def of(cls, override: Override) -> "Dimension":
        head, line, sweep = override.get_key_element(), override.input_line, override.value()
        tags = set(getattr(sweep, "tags", ()))
        if tags - ({"log"} if isinstance(sweep, IntervalSweep) else set()):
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
        return len(self.values) or (self.high - self.low + 1 if isinstance(self.low, int) else math.inf)

    @property
    def distribution(self) -> BaseDistribution:
        """Over the number itself, or else over the places in `values`."""
        if not self.ordered:
            return CategoricalDistribution(range(len(self.values)))
        if self.values:
            return IntDistribution(0, len(self.values) - 1)
        if isinstance(self.low, int):
            return IntDistribution(self.low, int(self.high), self.log)
        return FloatDistribution(self.low, self.high, self.log)

    def line(self, drawn: float) -> str:
        """The override for a draw of `distribution`."""
        if self.values or isinstance(drawn, int):
            return f"{self.head}={self.values[int(drawn)] if self.values else drawn}"
        slack = RESOLUTION * min(self.high - self.low, 5 * drawn if self.log else math.inf)
        rounded = (float(f"{drawn:.{digits}g}") for digits in range(3, 17))
        fitting = (x for x in rounded if self.low < x < self.high and abs(x - drawn) <= slack)
        return f"{self.head}={next(fitting, drawn)!r}"

    def drawn(self, line: str) -> float:
        text = line.partition("=")[2]
        return self.values.index(text) if self.values else type(self.low)(text)

    def extremes(self) -> list[str]:
        """What to check in advance: each choice, or both ends. A real interval's own ends are never drawn."""
        if self.values:
            places = range(len(self.values))
            return list(map(self.line, sorted({0, places[-1]}) if self.ordered else places))
        if isinstance(self.low, int):
            return [self.line(self.low), self.line(self.high)]
        low, high = np.log([self.low, self.high]) if self.log else (self.low, self.high)
        inside = (low + share * (high - low) for share in (RESOLUTION, 1 - RESOLUTION))
        return [self.line(math.exp(place) if self.log else place) for place in inside]

    def at_an_end(self, line: str) -> bool:
        if self.values:
            return False
        numbers = [self.low, self.drawn(line), self.high]
        low, value, high = map(math.log, numbers) if self.log else numbers
        return min(value - low, high - value) < EDGE * (high - low)


def extremes(space: Sequence[Dimension]) -> list[Settings]:
    """Each dimension's extremes, while the others stay at their first."""
    lines = [dimension.extremes() for dimension in space]
    first = tuple(own[0] for own in lines)
    return list(dict.fromkeys((*first[:i], x, *first[i + 1 :]) for i, own in enumerate(lines) for x in own))


def suggest(
    space: Sequence[Dimension], losses: Mapping[Settings, float], count: int, seed: int, random_trials: int
) -> list[Settings]:
    """Up to `count` new settings. They are a function of the arguments, so a search needs no other state.

    A lost trial has an infinite loss: Optuna would pass over a failed one, and come back to its region.
    """
    study, distributions = optuna.create_study(), {d.head: d.distribution for d in space}
    for settings, loss in losses.items():
        params = {d.head: d.drawn(line) for d, line in zip(space, settings, strict=True)}
        study.add_trial(optuna.create_trial(params=params, distributions=distributions, value=loss))
    found: list[Settings] = []
    for number in range(len(losses), len(losses) + count):
        for draw in range(MAX_DRAWS):
            state = int(np.random.SeedSequence([seed, number, draw]).generate_state(1)[0])
            # With constant_liar, the trials of one batch keep apart. Optuna 4 calls it experimental.
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                study.sampler = (
                    optuna.samplers.TPESampler(seed=state, n_startup_trials=random_trials, constant_liar=True)
                    if draw < GUIDED_DRAWS
                    else optuna.samplers.RandomSampler(state)
                )
            trial = study.ask(distributions)
            settings = tuple(d.line(trial.params[d.head]) for d in space)
            if settings not in losses and settings not in found:
                found.append(settings)
                break
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
    return found

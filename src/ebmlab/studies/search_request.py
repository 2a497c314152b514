"""Read a search from a command line: what it tunes, what it fixes, and how Optuna is set up."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ebmlab.errors import InputError
from ebmlab.runs.config import MAX_TRIALS, OptunaSweeper, key_of, parse
from ebmlab.runs.precedence import with_sweeper_params
from ebmlab.studies.search_space import Dimension, Settings, extremes

NEVER_TEST = "A search never sees test data, as the best of many test scores is no honest estimate"
COMMAND_WIDTH = 100
SPLIT_KEYS = ("evaluation.split", "experiment.split")
_WHY_NOT_TUNED = {
    **dict.fromkeys(("experiment", "data", "data.path", "budget"), "the trials' scores would not compare"),
    **dict.fromkeys(("tag", "device", "runs_dir", "data_dir", "logger"), "it is no setting of the model"),
}


@dataclass(frozen=True)
class SearchRequest:
    """Describe a search as one command asks for it."""

    space: list[Dimension]
    fixed: list[str]  # the overrides that all trials share
    seeds: list[str]  # an override for each seed, if the seed is swept; a trial's score is their mean
    sweeper: OptunaSweeper
    config_dir: str | None
    launching: list[str]  # the overrides of Hydra's own settings

    @classmethod
    def of(cls, overrides: Sequence[str], sweeper: OptunaSweeper, config_dir: str | None) -> "SearchRequest":
        """Sort the overrides and `hydra.sweeper.params` by purpose. Call it within `search_path`."""
        _check_sweeper(sweeper)
        parsed = parse(with_sweeper_params(sweeper.params, overrides))
        latest = {override.get_key_element().lstrip("+"): override for override in parsed}
        space = []
        fixed = []
        seeds = []
        launching = []
        for key, override in latest.items():
            line = str(override.input_line)
            if override.is_hydra_override():
                launching.append(line)
            elif key in SPLIT_KEYS and "test" in line:
                raise InputError(f"{line} cannot be tuned on. {NEVER_TEST}.")
            elif not override.is_sweep_override():
                fixed.append(line)
            elif key in _WHY_NOT_TUNED:
                raise InputError(f"{key} cannot be tuned, as {_WHY_NOT_TUNED[key]}. Run a search for each.")
            elif key == "seed":
                seeds = [f"seed={value}" for value in Dimension.of(override).values]
                if not seeds:
                    raise InputError("a lucky seed is no result. With seed=0,1,2 each trial is their mean.")
            else:
                space.append(Dimension.of(override))
        space.sort(key=lambda dimension: dimension.key)
        return cls(space, fixed, seeds, sweeper, config_dir, launching)

    @property
    def first(self) -> Settings:
        """Return the settings in which every dimension has its first value."""
        return extremes(self.space)[0]

    @property
    def runs_per_trial(self) -> int:
        return max(1, len(self.seeds))

    def command(self, *words: str) -> list[str]:
        """Return the words of an `ebmlab train` command that has the same config folder."""
        folder = ["-cd", self.config_dir] if self.config_dir else []
        return ["ebmlab", "train", *words, *folder]

    def test_command(self, settings: Settings, to_test: Sequence[str]) -> str:
        """Return the command that scores these settings on test data, which `to_test` selects."""
        launching = [line for line in self.launching if not re.match(r"[+~]*hydra[./]sweeper", line)]
        words = ["-m"] if self.seeds or launching else []
        words += [line for line in self.fixed if key_of(line) not in SPLIT_KEYS]
        words += [*settings, *to_test, *launching]
        if self.seeds:
            words.append("seed=" + ",".join(line.partition("=")[2] for line in self.seeds))
        return _in_short_lines(self.command(*words))


def _check_sweeper(sweeper: OptunaSweeper) -> None:
    if sweeper.storage or sweeper.study_name:
        raise InputError("a search needs no storage or study_name: the same command finds it in runs_dir")
    if sweeper.direction not in (None, "minimize", "maximize"):
        raise InputError(f"hydra.sweeper.direction is minimize or maximize, not {sweeper.direction}")
    _require_count("n_trials", sweeper.n_trials, least=1)
    _require_count("n_jobs", sweeper.n_jobs, least=1)
    _require_count("sampler.n_startup_trials", sweeper.sampler.n_startup_trials, least=0)
    if sweeper.sampler.seed < 0:
        raise InputError("hydra.sweeper.sampler.seed must not be negative")


def _require_count(key: str, value: int | None, least: int) -> None:
    if value is not None and not least <= value <= MAX_TRIALS:
        raise InputError(f"hydra.sweeper.{key} must be from {least} to {MAX_TRIALS:,}, not {value}")


def _in_short_lines(words: Sequence[str]) -> str:
    """Join a command's words with line continuations, since a terminal's own wrapping can break a copy."""
    lines = [""]
    for word in map(shlex.quote, words):
        if len(lines[-1]) + len(word) + 2 > COMMAND_WIDTH:
            lines.append("  ")
        lines[-1] += f"{word} "
    return "\\\n".join(lines).rstrip()

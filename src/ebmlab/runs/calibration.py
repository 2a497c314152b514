"""Choose β from the gradient ratio that a run asks for. This module does not import torch.

While β is too small to change training, the gradient ratio is proportional to it. So one pilot run at a tiny
β gives the β for every ratio. A command checks its runs, trains the pilots that they await, and then checks
the runs again, which gives each its β.
"""

import copy
import math
from collections.abc import Sequence

from omegaconf import DictConfig

from ebmlab.errors import InputError
from ebmlab.runs.config import plain
from ebmlab.runs.run import Run, with_prerequisites
from ebmlab.store.records import Config, Record, dotted

# In float32 this is exactly zero, so a pilot trains as at β = 0, whatever its regulariser's scale.
# The ratio does not vanish with it, because `regularise` multiplies by β only afterwards, in float64.
PILOT_BETA = 1e-100
PILOT_SEED = 0
# Until its check, a run's config carries its pilot's under this key.
PILOT_CONFIG = "pilot_config"


def run_config(composed: DictConfig) -> Config:
    """Resolve a composed config into the plain values that `Checker.check` takes.

    A pilot's config is resolved here too, because other settings may follow the seed, as in
    `data.split_seed=${seed}`. All seeds of a setting then have the same pilot.
    """
    config = plain(composed)
    if not needs_pilot(config):
        return config
    pilot = copy.deepcopy(composed)
    pilot.seed = PILOT_SEED
    pilot.gradient_ratio = 0.0
    without_beta = dotted(plain(pilot))
    pilot.beta = PILOT_BETA
    pilot_config = plain(pilot)
    for key, value in dotted(pilot_config).items():
        if key != "beta" and repr(value) != repr(without_beta[key]):
            raise InputError(
                f"{key} refers to beta, which gradient_ratio chooses only later: set beta instead"
            )
    return config | {PILOT_CONFIG: pilot_config}


def needs_pilot(config: Config) -> bool:
    """Return whether the config asks for a gradient ratio other than 0, and has no β yet."""
    return bool(config.get("gradient_ratio")) and not config["beta"]


def split_off_pilot(config: Config) -> tuple[Config, Config]:
    """Return the run's own config and its pilot's. The run has the pilot's β until its own is chosen."""
    own = {key: value for key, value in config.items() if key != PILOT_CONFIG} | {"beta": PILOT_BETA}
    pilot: Config = config.get(PILOT_CONFIG, own) | {
        "seed": PILOT_SEED,
        "gradient_ratio": None,
        "pilot": True,
    }
    if (pilot.get("experiment") or {}).get("placebo"):  # A placebo must get the β of the row that it repeats.
        pilot["experiment"] = pilot["experiment"] | {"placebo": False}
    if (pilot.get("evaluation") or {}).get("folds"):  # Cross-validation is slow, and reports no ratio.
        pilot["evaluation"] = pilot["evaluation"] | {"folds": None}
    return own, pilot


def chosen_beta(ratio: float, pilot: Run) -> float | None:
    """Return the β that gives this gradient ratio, or None if the pilot has measured nothing usable."""
    measured = _measured_ratio(pilot.folder.read())
    if measured is None or not 0 < measured < math.inf:
        return None
    # With one digit, machines that round differently mostly choose the same β, and so share their runs.
    beta_for_ratio_one = float(f"{PILOT_BETA / measured:.0e}")
    return float(f"{ratio * beta_for_ratio_one:.3g}")


def awaited_pilots(runs: Sequence[Run]) -> list[Run]:
    """Return the pilots that must be trained before these runs have their β, after any runs they need."""
    pilots = {run.pilot.id: run.pilot for run in runs if run.pilot and run.awaits_pilot}
    return with_prerequisites([pilot for pilot in pilots.values() if not pilot.is_done()])


def require_beta(runs: Sequence[Run]) -> None:
    """Raise `InputError` if a run still has no β after its pilot was tried."""
    for run in runs:
        if run.pilot and run.awaits_pilot:
            setting = f" for {run.label!r}" if run.label else ""
            cause = _why_unusable(run.pilot.folder.read())
            raise InputError(f"β cannot be chosen{setting}, as the pilot run {run.pilot.name} {cause}")


def describe_choices(runs: Sequence[Run]) -> list[str]:
    """Return a line for each setting whose β a pilot chose."""
    lines = []
    for run in runs:
        if run.pilot:
            setting = run.label or f"gradient_ratio={run.config['gradient_ratio']:g}"
            lines.append(f"{setting} takes beta={run.config['beta']:g}")
    return list(dict.fromkeys(lines))


def _measured_ratio(record: Record | None) -> float | None:
    """Return the pilot's gradient ratio. Training measures it, so every evaluation has the same value."""
    for evaluation in record.evaluations.values() if record else ():
        if "gradient_ratio" in evaluation.metrics:
            return evaluation.metrics["gradient_ratio"]
    return None


def _why_unusable(record: Record | None) -> str:
    if record is None:
        return "did not start"
    if record.status == "diverged":
        return f"diverged even without the regulariser: {record.message}"
    if record.status != "finished":
        return f"failed: {record.message or 'it was stopped before its end'}"
    measured = _measured_ratio(record)
    if measured is None:
        return "has no metric gradient_ratio. Set beta instead."
    if measured == 0:
        return "found that the regulariser has no gradient"
    return f"measured a gradient ratio of {measured}. Set beta instead."

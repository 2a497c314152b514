"""Judge a study's claim from its cells, taking account of lost seeds, a placebo, β's size and devices."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from statistics import median

from ebmlab.reports.directions import sign_of
from ebmlab.reports.pairing import IncomparableError, MixedDevices, Pairing
from ebmlab.reports.seeds import LOST, Seed, ranges
from ebmlab.reports.statistics import FLOAT32_ROUNDING, FLOAT64_ROUNDING, NO_SPREAD, Effect, Verdict, decide
from ebmlab.store.archive import result_settings
from ebmlab.store.manifests import PLACEBO, Claim, Manifest

CANNOT_ACT = "β cannot act"
MATCHED_BY_PLACEBO = "the placebo matches the effect"
_STRENGTH_KEYS = ("beta", "gradient_ratio")  # the settings that turn the regulariser on
_REGULARISER_KEYS = {*_STRENGTH_KEYS, "regulariser"}


@dataclass(frozen=True)
class Judgement:
    """A judgement is a study's verdict on one claim, with what a report shows beside it.

    Attributes:
        claim: The claim.
        verdict: The verdict.
        scope: Each way in which the runs differ from the setting that the claim is about.
        placebo: The placebo's effect in the claim's unit, if there is one.
        undecided: Whether `seeds: auto` should add seeds, because they could give a verdict or make a
            provisional one firm.
        mixed_devices: The pairs whose runs used different devices.
    """

    claim: Claim
    verdict: Verdict
    scope: tuple[str, ...]
    placebo: float | None = None
    undecided: bool = False
    mixed_devices: MixedDevices = field(default_factory=MixedDevices)

    @property
    def caveats(self) -> list[str]:
        """Return the verdict's caveats in a few words each, for a table with no room for its detail."""
        caveats = []
        if self.verdict.provisional:
            caveats.append("provisional")
        if self.verdict.detail.startswith(MATCHED_BY_PLACEBO):
            caveats.append(MATCHED_BY_PLACEBO)
        if self.mixed_devices.pairs:
            caveats.append("across devices")
        return caveats


def judge_claim(
    claim: Claim,
    manifest: Manifest,
    cells: Mapping[tuple[str, str], list[Seed]],
    planned: int | None,
    pairing: Pairing,
) -> Judgement:
    """Judge a claim from a study's cells, which are keyed by row and column."""
    names = [claim.row, claim.baseline]
    if manifest.study.placebo == claim.baseline and claim.row != PLACEBO:
        names.append(PLACEBO)
    compared = [cells[name, claim.column] for name in names]
    main_runs = compared[0] + compared[1]
    scope = _scope(claim, manifest, main_runs)
    is_smoke = manifest.budget == "smoke"

    lost = [text for name in names for text in _describe_lost_seeds(name, cells[name, claim.column])]
    if lost:
        # A lost placebo seed says nothing against the claim, and neither does a smoke run.
        statuses = set() if is_smoke else {run.status for run in main_runs}
        word = next((status for status in LOST if status in statuses), "not tested")
        return Judgement(claim, Verdict(word, "; ".join(lost)), scope)
    if not all(compared):
        return Judgement(claim, Verdict("not tested", "the data is not available"), ())

    compared = _up_to_the_first_gap(compared)
    candidate, baseline, *placebo = compared
    sign = sign_of(manifest.better(manifest.study.column(claim.column)))
    placebo_effect = None
    over_placebo = None
    try:
        effect = pairing.effect(candidate, baseline, sign, claim.relative)
        if placebo:
            placebo_effect = pairing.effect(placebo[0], baseline, sign, claim.relative).mean
            over_placebo = pairing.effect(candidate, placebo[0], sign)
    except IncomparableError as obstacle:
        return Judgement(claim, Verdict("not tested", str(obstacle)), ())

    verdict = decide(effect, claim.by, planned, margin=claim.margin)
    if is_smoke:
        verdict = replace(
            verdict, verdict="not tested", detail="budget=smoke only shows that everything runs"
        )
        return Judgement(claim, verdict, (), placebo_effect)
    if ratio := _ratio_below_rounding(candidate, baseline):
        # Whatever the rows then differ by is magnified rounding, so no effect is reported.
        detail = f"its gradient is below rounding error, at a median {ratio:.0e} of the loss's"
        return Judgement(claim, Verdict(CANNOT_ACT, detail), scope)
    if placebo_effect is not None:
        controlled = decide(effect, claim.by, planned, over_placebo, claim.margin)
        verdict = _noting_noise(controlled, verdict, placebo_effect)

    undecided = _needs_more_seeds(verdict, effect, baseline)
    mixed = MixedDevices.among(compared)
    if mixed.pairs:
        remark = (
            f"in {mixed.pairs} of {effect.seeds} pairs the runs used different devices "
            f"({' and '.join(mixed.devices)}), so they do not share their noise"
        )
        verdict = replace(verdict, detail=_joined(verdict.detail, remark))
    return Judgement(claim, verdict, scope, placebo_effect, undecided, mixed)


def _noting_noise(controlled: Verdict, uncontrolled: Verdict, placebo_effect: float) -> Verdict:
    """Return the placebo-controlled verdict, which calls the effect noise if the placebo matches it."""
    if not controlled.has_interval or controlled.verdict in ("supported", "contradicted", "negligible"):
        return controlled
    if controlled.verdict == uncontrolled.verdict and abs(placebo_effect) < abs(controlled.effect):
        return controlled
    remark = f"{MATCHED_BY_PLACEBO}, so it may be noise"
    return replace(controlled, detail=_joined(remark, controlled.detail))


def _needs_more_seeds(verdict: Verdict, effect: Effect, baseline: list[Seed]) -> bool:
    if verdict.detail == NO_SPREAD:
        # Counts can tie by chance. Rows that are equal, or that ignore the seed, would tie for ever.
        return effect.mean != 0 and len({run.value for run in baseline}) > 1
    return verdict.verdict == "inconclusive" or verdict.provisional


def _joined(*details: str) -> str:
    return "; ".join(detail for detail in details if detail)


def _scope(claim: Claim, manifest: Manifest, runs: list[Seed]) -> tuple[str, ...]:
    """List how the runs differ from the claim's setting: stand-in data, shorter runs, another metric."""
    scope = list(manifest.stand_ins)
    if manifest.study.published.values:
        if manifest.changes:
            scope.append("changed settings" if manifest.budget == "paper" else f"budget={manifest.budget}")
        scope += [caveat for run in runs if run.evaluation for caveat in run.evaluation.caveats]
    metric = manifest.study.column(claim.column).metric
    if claim.paper_metrics and metric not in claim.paper_metrics:
        scope.append(f"the substitute metric {metric}")
    return tuple(dict.fromkeys(scope))


def _describe_lost_seeds(row: str, cell: list[Seed]) -> Iterator[str]:
    for status in LOST:
        if seeds := [run.reference.seed for run in cell if run.status == status]:
            yield f"{row} {status} in {len(seeds)} of {len(cell)} seeds ({ranges(seeds)})"


def _up_to_the_first_gap(cells: list[list[Seed]]) -> list[list[Seed]]:
    """Keep the seeds that all cells have, up to the first that lacks a value.

    The seeds that happen to finish first are not a fair sample.
    """
    shared = set.intersection(*({run.reference.seed for run in cell} for cell in cells))
    finished = set.intersection(
        *({run.reference.seed for run in cell if run.value is not None} for cell in cells)
    )
    kept = set(takewhile(lambda seed: seed in finished, sorted(shared)))
    return [[run for run in cell if run.reference.seed in kept] for cell in cells]


def _ratio_below_rounding(candidate: list[Seed], baseline: list[Seed]) -> float | None:
    """Return the gradient ratio if the cells differ only in a regulariser that rounding would swallow."""
    settings = _settings(candidate)
    baseline_settings = _settings(baseline)
    keys = settings.keys() | baseline_settings.keys()
    differing = [key for key in keys if settings.get(key) != baseline_settings.get(key)]
    if not differing or not all(_REGULARISER_KEYS.intersection(key.split(".")) for key in differing):
        return None
    # Mixed precision keeps float32 weights, and its 16-bit rounding need not swallow a small gradient in
    # every element. So the threshold is never raised above float32's, and only 64 bits lower it.
    is_double = str(settings.get("trainer.precision")).startswith("64")
    rounding = FLOAT64_ROUNDING if is_double else FLOAT32_ROUNDING
    ratio = max(_median_gradient_ratio(candidate), _median_gradient_ratio(baseline))
    # A ratio of exactly 0 shows nothing, because a measurement that underflowed gives that too.
    return ratio if 0 < ratio < rounding else None


def _settings(cell: list[Seed]) -> dict[str, object]:
    record = next(run.record for run in cell if run.record)
    return result_settings(record.config, record.provenance_keys)


def _median_gradient_ratio(cell: list[Seed]) -> float:
    """Return the median over seeds. A regulariser that is on but was not measured counts as infinite."""
    settings = _settings(cell)
    unmeasured = math.inf if any(settings.get(key) for key in _STRENGTH_KEYS) else 0.0
    return median(run.evaluation.metrics.get("gradient_ratio", unmeasured) for run in cell if run.evaluation)

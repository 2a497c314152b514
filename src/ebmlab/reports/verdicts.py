"""The verdict on a claim that was fixed in advance."""

from dataclasses import dataclass

import numpy as np

from ebmlab.records.study import Claim
from ebmlab.reports.intervals import MOST_SEEDS, Effect
from ebmlab.reports.results import Results, Run


@dataclass(frozen=True)
class Verdict:
    word: str
    detail: str = ""
    effect: Effect | None = None
    scope: tuple[str, ...] = ()  # how the setting differs from the paper's

    def __str__(self) -> str:
        detail = f": {self.detail}" if self.detail else ""
        scope = f" (for {'; '.join(self.scope)}: not yet a verdict on the paper)" if self.scope else ""
        return f"{self.word}{detail}{scope}"


def decide(effect: Effect, claimed: float) -> tuple[str, str]:
    """The first rule that fits, and any detail."""
    low, high = effect.interval()
    if high < 0:
        return "contradicted", ""
    if high < claimed:
        return "smaller than claimed", ""
    if low > 0:
        return "supported", ""
    if seeds := effect.seeds_to_decide(claimed):
        return "inconclusive", f"about {seeds} seeds would decide it"
    if effect.row_variance:
        return "inconclusive", "the test set is too small for more seeds to decide it"
    return "inconclusive", f"even {MOST_SEEDS:,} seeds would not decide it"


def judge(claim: Claim, results: Results) -> Verdict:
    sides = {name: results.cells[name, claim.column] for name in (claim.row, claim.baseline)}
    scope = _scope(claim, results, [run for runs in sides.values() for run in runs])
    diverged = [
        f"{name}, seed {run.reference.seed}"
        for name, runs in sides.items()
        for run in runs
        if run.status == "diverged"
    ]
    if diverged:
        return Verdict("diverged", "; ".join(diverged), scope=scope)
    if not all(sides.values()):
        return Verdict("not tested", "the data is not at hand")
    baselines = {run.reference.seed: run for run in sides[claim.baseline] if run.value is not None}
    pairs = [
        (run, baselines[run.reference.seed])
        for run in sides[claim.row]
        if run.value is not None and run.reference.seed in baselines
    ]
    if len(pairs) < 2:
        return Verdict("not tested", "fewer than two finished pairs")
    if claim.relative and any(baseline.value == 0 for _, baseline in pairs):
        return Verdict("not tested", "a relative effect needs a baseline that is not zero")
    effect = _effect(pairs, results.direction(claim.column), claim.relative)
    return Verdict(*decide(effect, claim.by), effect, scope)


def _effect(pairs: list[tuple[Run, Run]], direction: int, relative: bool) -> Effect:
    ours, theirs = np.array([[run.value for run in pair] for pair in pairs], dtype=float).T
    scale = direction * (100 / np.abs(theirs) if relative else np.ones(len(pairs)))
    examples = [run.example_scores() for pair in pairs for run in pair]
    by_test_row = None
    if all(scores is not None for scores in examples) and len({np.shape(scores) for scores in examples}) == 1:  # type: ignore[arg-type]
        table = np.array(examples)
        by_test_row = (scale[:, None] * (table[::2] - table[1::2])).mean(0)
    return Effect.of(scale * (ours - theirs), by_test_row)


def _scope(claim: Claim, results: Results, runs: list[Run]) -> tuple[str, ...]:
    manifest, metric = results.manifest, results.study.column(claim.column).metric
    scope = list(manifest.stand_ins)
    if manifest.changes:
        scope.append("changed settings" if manifest.budget == "paper" else f"budget={manifest.budget}")
    if claim.paper_metrics and metric not in claim.paper_metrics:
        scope.append(f"the substitute metric {metric}")
    scope += [caveat for run in runs if run.evaluation for caveat in run.evaluation.caveats]
    return tuple(dict.fromkeys(scope))

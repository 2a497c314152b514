"""The verdict on a claim that was fixed in advance."""

from dataclasses import dataclass

from ebmlab.manifests import Claim
from ebmlab.reports.intervals import MOST_SEEDS, Effect
from ebmlab.reports.pairs import Baseline
from ebmlab.reports.results import Results, Run

MOST_NAMED = 5  # diverged runs in a verdict's cell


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
        more = [f"and {len(diverged) - MOST_NAMED} more"] * (len(diverged) > MOST_NAMED)
        return Verdict("diverged", "; ".join(diverged[:MOST_NAMED] + more), scope=scope)
    baseline = Baseline(sides[claim.baseline])
    comparison = baseline.compare(sides[claim.row], results.direction(claim.column), claim.relative)
    if comparison.effect is None:
        return Verdict("not tested", comparison.obstacle)
    return Verdict(*decide(comparison.effect, claim.by), comparison.effect, scope)


def verdicts(results: Results) -> list[tuple[Claim, Verdict]]:
    return [(claim, judge(claim, results)) for claim in results.study.claims]


def _scope(claim: Claim, results: Results, runs: list[Run]) -> tuple[str, ...]:
    manifest, metric = results.manifest, results.columns[claim.column].metric
    scope = list(manifest.stand_ins)
    if manifest.changes:
        scope.append("changed settings" if manifest.budget == "paper" else f"budget={manifest.budget}")
    if claim.paper_metrics and metric not in claim.paper_metrics:
        scope.append(f"the substitute metric {metric}")
    scope += [caveat for run in runs if run.evaluation for caveat in run.evaluation.caveats]
    return tuple(dict.fromkeys(scope))

"""List the comparisons of a planned study or sweep, each with its design and its known spread."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ebmlab.reports.sweep_labels import Labels
from ebmlab.reports.sweep_rows import Settings
from ebmlab.runs.config import key_of
from ebmlab.runs.run import Run
from ebmlab.store.archive import Archive, result_settings
from ebmlab.store.manifests import Cell, Claim, Column, Manifest, Row, RunReference, Study
from ebmlab.studies.power import Design, design_of, plan_is_fixed
from ebmlab.studies.spreads import Spread, best_spread, claim_name, measured_spread

PILOT_SEEDS = 3


@dataclass(frozen=True)
class Comparison:
    """A comparison sets one row against its baseline.

    Attributes:
        name: The two rows and the column or metric.
        unit: What follows a number in the effect's unit, such as "%" or " nats".
        claimed: The claimed gain, or 0 if it has no size.
        design: How it will be judged.
        spread: The noise that stored runs show, if any do.
        pilot: A shorter command whose runs would show the spread, or nothing if there is none shorter.
        plan_is_fixed: Whether further seeds would be added to the design's plan, and not replace it.
    """

    name: str
    unit: str
    claimed: float
    design: Design
    spread: Spread | None
    pilot: str
    plan_is_fixed: bool = False


def study_comparisons(manifest: Manifest, archive: Archive, command: Sequence[str]) -> list[Comparison]:
    """Return a comparison for each claim that will get a verdict. `command` has the words that run it."""
    if manifest.budget == "smoke":
        return []
    comparisons = []
    is_fixed = plan_is_fixed(manifest, archive)
    for claim in manifest.study.claims:
        design = design_of(manifest, claim, archive)
        if not design.seeds:  # Its data is missing.
            continue
        pilot = ""
        if pilot_seeds := _pilot_seeds(design.seeds):
            # Without the second setting, the pilot's seeds would become the study's plan.
            settings = {"seeds": pilot_seeds, "planned": design.planned or design.seeds}
            changes = [f"study.{key}.{manifest.budget}={value}" for key, value in settings.items()]
            pilot = _changed(command, changes, dropped=("study.max_seeds", "study.max_core_hours"))
        metric = manifest.metrics.get(manifest.study.column(claim.column).metric)
        unit = "%" if claim.relative else _unit_text(metric.unit if metric else "")
        spread = best_spread(manifest, claim, archive)
        comparisons.append(Comparison(claim_name(claim), unit, claim.by, design, spread, pilot, is_fixed))
    return comparisons


def sweep_comparisons(
    rows: Mapping[str, Sequence[Run]], archive: Archive, command: Sequence[str]
) -> list[Comparison]:
    """Return a comparison of each row with the baseline, in the main metric."""
    rows = _with_one_unregularised_row(rows)
    baseline = _baseline(rows)
    first = rows[baseline][0]
    if len(rows) < 2 or not first.metrics:
        return []
    metric = next(iter(first.metrics))
    manifest = Manifest(
        name="sweep",
        budget=first.config["budget"],
        command="",
        created="",
        study=Study(
            title="",
            seeds={},
            rows=[Row(name=name) for name in rows],
            columns=[Column(name=metric, metric=metric)],
        ),
        metrics=first.metrics,
        cells=[
            Cell(row=name, column=metric, runs=_with_stored_seeds(runs, archive))
            for name, runs in rows.items()
        ],
        any_code=first.config["reuse"] == "any_code",
    )
    claims = [Claim(row=name, baseline=baseline, column=metric, by=0) for name in rows if name != baseline]
    spreads = {claim.row: measured_spread(manifest, claim, archive) for claim in claims}
    # A row with no pairs yet borrows the largest spread of the others.
    known = [replace(spread, source=f"your runs of {name}") for name, spread in spreads.items() if spread]
    borrowed = max(known, key=lambda spread: spread.sd, default=None)

    # The report's intervals hold all at once, for the main metric and for each that the user added.
    family = len(claims) * (1 + len(first.config["evaluation"].get("metrics", ())))
    unit = _unit_text(first.metrics[metric].unit)
    comparisons = []
    for claim in claims:
        seeds = sorted(_seeds(rows[claim.row]) & _seeds(rows[baseline]))
        pilot = ""
        if pilot_seeds := _pilot_seeds(len(seeds)):
            pilot = _changed(command, ["seed=" + ",".join(map(str, seeds[:pilot_seeds]))])
        design = Design(len(seeds), family=family)
        comparisons.append(
            Comparison(claim_name(claim), unit, 0, design, spreads[claim.row] or borrowed, pilot)
        )
    return comparisons


def _with_one_unregularised_row(rows: Mapping[str, Sequence[Run]]) -> dict[str, Sequence[Run]]:
    """Keep the first of the rows at gradient_ratio=0 that differ only in their regulariser, as reports do."""
    kept: dict[str, tuple[str, Sequence[Run]]] = {}
    for name, runs in rows.items():
        config, key = runs[0].config, name
        if config.get("gradient_ratio") == 0:
            key = repr(sorted(result_settings(config | {"regulariser": None}, ()).items()))
        kept.setdefault(key, (name, runs))
    return dict(kept.values())


def _baseline(rows: Mapping[str, Sequence[Run]]) -> str:
    """Return the row that the sweep's report will compare the others with."""
    names: dict[Settings, str] = {}
    for name, runs in rows.items():
        settings = result_settings(runs[0].config, runs[0].provenance_keys).items()
        row = frozenset((key, repr(value) if isinstance(value, list) else value) for key, value in settings)
        names.setdefault(row, name)
    return names[Labels({row: [] for row in names}).baseline(names)]


def _with_stored_seeds(runs: Sequence[Run], archive: Archive) -> list[RunReference]:
    """Return a row's runs, and any finished ones that have its settings and other seeds."""
    first = runs[0]
    references = {run.config["seed"]: run.reference for run in runs}
    settings = result_settings(first.config, first.provenance_keys)
    for copies in archive.by_id.values():
        folder, record = copies[0].folder, copies[0].record
        if (
            record
            and first.evaluation in record.evaluations
            and record.code == first.code
            and result_settings(record.config, first.provenance_keys) == settings
        ):
            seed = record.config["seed"]
            references.setdefault(
                seed, RunReference(seed=seed, folder=folder.path.name, evaluation=first.evaluation)
            )
    return list(references.values())


def _seeds(runs: Sequence[Run]) -> set[int]:
    return {run.config["seed"] for run in runs}


def _pilot_seeds(seeds: int) -> int:
    """Return how many of these seeds a pilot runs, or 0 if it would need them all."""
    return min(PILOT_SEEDS, seeds - 1) if seeds > 2 else 0


def _changed(command: Sequence[str], changes: Sequence[str], dropped: Sequence[str] = ()) -> str:
    """Return the command with these overrides in place of any that it has for their keys."""
    replaced = {*map(key_of, changes), *dropped}
    return shlex.join([*(word for word in command if key_of(word) not in replaced), *changes])


def _unit_text(unit: str) -> str:
    """Return what follows a difference in a metric with this unit."""
    if unit == "%":
        return " points"
    return f" {unit}" if unit else ""

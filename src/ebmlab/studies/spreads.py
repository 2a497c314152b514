"""Estimate from stored runs how much the paired differences behind a claim vary between seeds."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, TypeAdapter

from ebmlab.reports.claims import CANNOT_ACT
from ebmlab.reports.results import Results
from ebmlab.reports.statistics import Effect
from ebmlab.store.archive import Archive
from ebmlab.store.manifests import Claim, Contrasts, Manifest

# An installed copy has no results/ folder, so `python -m scripts.spreads` writes its spreads into this file.
PUBLISHED = Path(__file__).with_name("spreads.json")
OWN_RUNS = "your runs"
PUBLISHED_RUNS = "ebmlab's published runs"


@dataclass(frozen=True)
class Spread:
    """Hold the noise in a comparison of two rows, in the unit of the effect."""

    pairs: int  # the number of pairs that it was estimated from
    sd: float  # of one pair's difference, or of one fold's if there are `folds`
    row_error: float = 0.0  # the standard error from sampling test rows, which more seeds cannot lower
    rows: int = 0
    folds: int = 0
    source: str = OWN_RUNS
    cannot_act: bool = False  # whether β's gradient is below rounding error, so that no seeds would help

    @classmethod
    def of(cls, effect: Effect, scale: float = 1.0) -> "Spread":
        """Take the noise of a measured effect, multiplied by `scale`."""
        sd = scale * effect.seed_variance**0.5
        return cls(effect.seeds, sd, scale * effect.row_variance**0.5, effect.rows, effect.folds)


class PublishedSpread(BaseModel):
    """Hold one entry of spreads.json. Only its key is matched, and the names are for the reader."""

    key: str
    study: str
    budget: str
    claim: str
    pairs: int
    sd: float
    row_error: float
    rows: int
    folds: int
    cannot_act: bool


_TABLE = TypeAdapter(list[PublishedSpread])


def best_spread(manifest: Manifest, claim: Claim, archive: Archive) -> Spread | None:
    """Return the spread that rests on the most pairs, or None if no runs with these settings show one.

    The candidates are the study's own runs, those of its earlier versions, and the published ones.
    """
    key = claim_key(manifest, claim)
    candidates = [_claims_spread(manifest, claim, archive)]
    for stored in archive.manifests:
        for earlier in stored.study.claims:
            if claim_key(stored, earlier) == key:
                candidates.append(_claims_spread(stored, earlier, archive))
    candidates.append(_published().get(key))
    return max(filter(None, candidates), key=lambda spread: spread.pairs, default=None)


def measured_spread(manifest: Manifest, claim: Claim, archive: Archive) -> Spread | None:
    """Return the spread in the manifest's finished runs, or None if they would give no interval."""
    results = _comparison(manifest, claim, archive)
    effect = next((contrast.effect for contrast in results.contrasts()), None)
    if effect is None or not effect.seed_variance:
        return None
    if not claim.relative:
        return Spread.of(effect)
    baseline = abs(fmean(results.values(claim.baseline, claim.column)))
    return Spread.of(effect, scale=100 / baseline) if baseline else None


def claim_key(manifest: Manifest, claim: Claim) -> str:
    """Hash the study, the budget and the settings that a claim's spread depends on, but not the seeds."""
    study = manifest.study
    column = study.column(claim.column)
    rows = {row.name: row for row in study.rows}
    ignored = ["seeds="]
    if not column.metric.endswith("x"):  # Only metrics such as fid_digits_10x come from the long chains.
        ignored.append("evaluation.long_samples=")
    facts = {
        "study": manifest.name,
        "budget": manifest.budget,
        "base": study.base,
        "column": [column.overrides, column.metric, column.gradient_ratio],
        "rows": [
            [rows[name].overrides, rows[name].by_column.get(column.name, [])]
            for name in (claim.row, claim.baseline)
        ],
        "relative": claim.relative,
        "stand_ins": manifest.stand_ins,
        # The overrides of a command line show here.
        "changes": sorted(change for change in manifest.changes if not change.startswith(tuple(ignored))),
    }
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:12]


def claim_name(claim: Claim) -> str:
    """Name the comparison that a claim is about."""
    return f"{claim.row} against {claim.baseline}, in {claim.column}"


def published_table(manifests: Iterable[Manifest], archive: Archive) -> str:
    """Return the content of spreads.json for these studies."""
    entries = []
    for manifest in manifests:
        for claim in manifest.study.claims:
            if spread := _claims_spread(manifest, claim, archive):
                entry = PublishedSpread(
                    key=claim_key(manifest, claim),
                    study=manifest.name,
                    budget=manifest.budget,
                    claim=claim_name(claim),
                    pairs=spread.pairs,
                    sd=float(f"{spread.sd:.4g}"),
                    row_error=float(f"{spread.row_error:.4g}"),
                    rows=spread.rows,
                    folds=spread.folds,
                    cannot_act=spread.cannot_act,
                )
                entries.append(entry.model_dump_json())
    return "[\n" + ",\n".join(entries) + "\n]\n"


def _claims_spread(manifest: Manifest, claim: Claim, archive: Archive) -> Spread | None:
    """Return the measured spread, marked if the runs so far show that the claim's β cannot act."""
    results = Results(manifest, archive)
    if results.judge(claim).verdict.verdict != CANNOT_ACT:
        return measured_spread(manifest, claim, archive)
    pairs = min(len(results.values(row, claim.column)) for row in (claim.row, claim.baseline))
    return Spread(pairs, sd=0.0, cannot_act=True)


def _comparison(manifest: Manifest, claim: Claim, archive: Archive) -> Results:
    """Return the results of just the claim's two cells, with one contrasted against the other."""
    names = (claim.row, claim.baseline)
    study = manifest.study.model_copy(
        update={
            "rows": [row for row in manifest.study.rows if row.name in names],
            "contrasts": Contrasts(row=claim.baseline, columns=[claim.column]),
        }
    )
    cells = [cell for cell in manifest.cells if cell.row in names and cell.column == claim.column]
    return Results(manifest.model_copy(update={"study": study, "cells": cells}), archive)


@cache
def _published() -> dict[str, Spread]:
    return {
        entry.key: Spread(
            **entry.model_dump(exclude={"key", "study", "budget", "claim"}), source=PUBLISHED_RUNS
        )
        for entry in _TABLE.validate_json(PUBLISHED.read_bytes())
    }

"""Which runs may be pooled in a cell, or paired in an effect. It goes by their records, not by a manifest."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ebmlab.records.manifest import RunReference
from ebmlab.records.record import Record

EXTRACTOR_KEYS = ("extractor", "weights", "weights_url")


class Scoring(NamedTuple):
    """A run that has the evaluation that its reference names."""

    reference: RunReference
    record: Record

    @property
    def settings(self) -> dict[str, Any]:
        return self.record.evaluations[self.reference.evaluation].settings


def pairing_obstacle(a: Scoring, b: Scoring) -> str:
    """What two runs of one seed differ in that forbids their comparison, if anything."""
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if a.record.data.get("digest") != b.record.data.get("digest"):
        return "data"
    return "extractor" if _other_extractor(a, b) else ""


def pooling_obstacle(a: Scoring, b: Scoring) -> str:
    """The same for two seeds of a cell, whose data and scoring may differ where they follow the seed."""
    seeds = str(a.reference.seed), str(b.reference.seed)
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if a.record.data.get("digest") != b.record.data.get("digest"):
        unused = {key.removeprefix("data.") for key in a.record.provenance_keys}
        data = (scoring.record.config.get("data") or {} for scoring in (a, b))
        if not _follow_seeds(*data, seeds=seeds, unused=unused):
            return "data"
    if _other_extractor(a, b):
        return "extractor"
    if a.reference.evaluation != b.reference.evaluation and not _follow_seeds(
        a.settings, b.settings, seeds=seeds
    ):
        return "its evaluation"
    sources = {a.record.sources, b.record.sources} - {None}
    return "code" if a.record.revision != b.record.revision or len(sources) > 1 else ""


def _other_extractor(a: Scoring, b: Scoring) -> bool:
    # An evaluation's id covers its settings and the digest of its weights, but not their path.
    if a.reference.evaluation == b.reference.evaluation:
        return a.settings.get("extractor") != b.settings.get("extractor")
    return a.settings == b.settings or any(
        a.settings.get(key) != b.settings.get(key) for key in EXTRACTOR_KEYS
    )


def _follow_seeds(*nodes: Mapping[str, Any], seeds: tuple[str, str], unused: set[str] | None = None) -> bool:
    """Whether two nodes differ, and only where each holds its run's seed, as `fold${seed}.csv` does."""
    a, b = nodes
    found = False
    for key in a.keys() | b.keys():
        ours, theirs = (re.split(r"(\d+)", str(node.get(key))) for node in nodes)
        differences = {pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]}
        if len(ours) == len(theirs) and differences <= {seeds}:
            found = found or bool(differences)
        elif key not in (unused or ()):
            return False
    return found

"""Which runs may be pooled in a cell, or paired in an effect. It goes by their records, not by a manifest."""

import re
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from ebmlab.manifests import RunReference
from ebmlab.records import Record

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
    if a.record.config.get("budget") != b.record.config.get("budget"):
        return "budget"
    if a.record.data.get("digest") != b.record.data.get("digest"):
        nodes = (scoring.record.config.get("data") or {} for scoring in (a, b))
        if not _differ_by_seed(a, b, "data", *nodes):
            return "data"
    if _other_extractor(a, b):
        return "extractor"
    same = a.reference.evaluation == b.reference.evaluation
    if not (same or _differ_by_seed(a, b, "evaluation", a.settings, b.settings)):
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


def follows_seed(a: Any, b: Any, seeds: tuple[int, int]) -> bool:
    """Whether two values differ just where each holds its run's seed, as those of `fold${seed}.csv` do."""
    ours, theirs = (re.split(r"(\d+)", str(value)) for value in (a, b))
    differences = {pair for pair in zip_longest(ours, theirs) if pair[0] != pair[1]}
    return differences == {(str(seeds[0]), str(seeds[1]))}


def _differ_by_seed(a: Scoring, b: Scoring, name: str, *nodes: Mapping[str, Any]) -> bool:
    """Whether two config nodes differ by settings that follow the seed, and by no other that matters."""
    ours, theirs = nodes
    differing = {key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)}
    seeds = a.reference.seed, b.reference.seed
    following = {key for key in differing if follows_seed(ours.get(key), theirs.get(key), seeds)}
    return bool(following) and all(
        f"{name}.{key}" in a.record.provenance_keys for key in differing - following
    )

"""Sorting the runs that are in no study into tables and rows, by their records alone."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ebmlab.manifests import Manifest, RunReference
from ebmlab.records import Evaluation, Record, dotted
from ebmlab.reports.archive import Archive, best
from ebmlab.reports.likeness import follows_seed

Settings = frozenset[tuple[str, Any]]  # dotted keys, with their values
_NOT_SETTINGS = frozenset({"seed", "budget", "device", "data_dir", "runs_dir", "logger", "evaluation"})
# Only these may follow the seed: `beta=1 seed=1` and `beta=2 seed=2` are not one row.
_MAY_FOLLOW = re.compile(r"(seed|random_state|path)$")


@dataclass(slots=True)
class Entry:
    """One scoring of a run, or a run that has none."""

    reference: RunReference
    record: Record
    evaluation: Evaluation | None
    in_study: bool
    training: dict[str, Any] = field(default_factory=dict)
    scoring: dict[str, Any] = field(default_factory=dict)


Rows = dict[Settings, list[Entry]]


def sweep_tables(archive: Archive, studies: Iterable[Manifest]) -> dict[Hashable, Rows]:
    """A table for each experiment, budget, data set and extractor. Some rows may hold only a study's runs."""
    kinds: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in _entries(archive, studies):
        config = entry.record.config
        experiment = config.get("experiment") or {}
        kinds[experiment.get("name"), experiment.get("_target_"), config.get("budget")].append(entry)
    return {
        (kind, key): rows
        for kind, entries in kinds.items()
        if not all(entry.in_study for entry in entries)
        for key, rows in _tables(entries).items()
        if not all(entry.in_study for row in rows.values() for entry in row)
    }


def _entries(archive: Archive, studies: Iterable[Manifest]) -> Iterator[Entry]:
    listed: dict[str, set[str]] = defaultdict(set)
    references = {(r.folder, r.evaluation): r for study in studies for cell in study.cells for r in cell.runs}
    for reference in references.values():
        if record := archive.find(reference).record:
            listed[record.id].add(reference.evaluation)
    records = [copy.record for copies in archive.by_id.values() for copy in copies if copy.record]
    needed = {folder.rpartition("_")[2] for record in records for folder in record.needs.values()}
    needed |= {run.folder.rpartition("_")[2] for study in archive.manifests for run in study.pilots}
    for run_id, copies in archive.by_id.items():
        if run_id in needed and run_id not in listed:
            continue
        for name in dict.fromkeys(e for copy in copies if copy.record for e in copy.record.evaluations) or [
            ""
        ]:
            copy = best(copies, name)
            assert copy.record
            folder = copy.folder.path.name if copy.folder.path.name.endswith(f"_{run_id}") else run_id
            reference = RunReference(seed=copy.record.config.get("seed", 0), folder=folder, evaluation=name)
            in_study = name in listed.get(run_id, ()) if name else run_id in listed
            yield Entry(reference, copy.record, copy.record.evaluations.get(name), in_study)


def _tables(entries: list[Entry]) -> dict[Hashable, Rows]:
    for entry in entries:
        record = entry.record
        entry.training = _hashable({k: v for k, v in record.config.items() if k not in _NOT_SETTINGS})
        entry.training |= {"revision": record.revision, "code": record.sources or None}
        scoring = entry.evaluation.settings if entry.evaluation else record.config.get("evaluation") or {}
        entry.scoring = _hashable(scoring, "evaluation.")
    following, entries = _following_the_seed(entries)
    ignored = following | {key for entry in entries for key in entry.record.provenance_keys}
    split_by_seed, scored_by_seed = (
        any(k.startswith(n) for k in following) for n in ("data.", "evaluation.")
    )

    models: dict[tuple[Hashable, Settings], list[Entry]] = defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.record.provenance.started, entry.record.id)):
        training = _without(entry.training, ignored)
        data: Hashable = entry.record.data.get("digest")
        if split_by_seed:
            data = tuple(sorted(repr(item) for item in training if item[0].startswith("data.")))
        models[data, training].append(entry)

    tables: dict[Hashable, Rows] = defaultdict(dict)
    weights: dict[Settings, dict[str, int]] = defaultdict(dict)  # equal settings with two ids differ in these
    for (data, training), runs in models.items():
        for version, members in enumerate(_versions(runs), 1):
            variants: dict[tuple[Settings, int], list[Entry]] = defaultdict(list)
            unscored = [entry for entry in members if not entry.evaluation]
            for entry in members:
                if entry.evaluation:
                    ids = weights[scoring := _without(entry.scoring, ignored)]
                    rank = 0 if scored_by_seed else ids.setdefault(entry.reference.evaluation, len(ids))
                    variants[scoring, rank].append(entry)
            # A seed that diverged counts against its row however the other seeds were scored.
            for (scoring, rank), scored in (
                variants or {(_without(members[0].scoring, ignored), 0): []}
            ).items():
                extractor = dict(scoring).get("evaluation.extractor")
                tables[data, extractor, rank][training | scoring | {("version", version)}] = scored + unscored
    return tables


def _following_the_seed(entries: list[Entry]) -> tuple[set[str], list[Entry]]:
    """The keys like `data.split_seed=${seed}`, and the entries less any study's in which they do not."""
    own = [entry for entry in entries if not entry.in_study]
    first, settings = own[0], own[0].training | own[0].scoring

    def follows(entry: Entry, key: str) -> bool:
        value = entry.training.get(key, entry.scoring.get(key))
        seeds = first.reference.seed, entry.reference.seed
        return value == settings[key] if seeds[0] == seeds[1] else follows_seed(settings[key], value, seeds)

    if len({entry.reference.seed for entry in own}) < 2:
        return set(), entries
    keys = {key for key in settings if _MAY_FOLLOW.search(key) and all(follows(entry, key) for entry in own)}
    return keys, [
        entry for entry in entries if not entry.in_study or all(follows(entry, key) for key in keys)
    ]


def _versions(entries: list[Entry]) -> list[list[Entry]]:
    """Split runs of equal settings, given oldest first, where a seed comes again under another id.

    Something that their records do not show has then changed, such as a run that they need.
    """
    versions: list[list[Entry]] = [[]]
    ids: dict[int, str] = {}
    for entry in entries:
        if ids.setdefault(entry.reference.seed, entry.record.id) != entry.record.id:
            versions.append([])
            ids = {entry.reference.seed: entry.record.id}
        versions[-1].append(entry)
    return versions


def _without(settings: dict[str, Any], keys: set[str]) -> Settings:
    return frozenset([item for item in settings.items() if item[0] not in keys])


def _hashable(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {k: repr(v) if isinstance(v, list) else v for k, v in dotted(settings, prefix).items()}

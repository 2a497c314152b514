"""A manifest for each table of runs that are in no study, made from the keys that vary."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ebmlab.errors import InputError
from ebmlab.store.archive import (
    Archive,
    best,
    changed_code,
    follows_seed,
    result_settings,
    training_code,
)
from ebmlab.store.manifests import Cell, Manifest, RunReference, Study
from ebmlab.store.records import Evaluation, Metric, Record, curve_names, dotted
from ebmlab.store.varying import varying_settings

Settings = frozenset[tuple[str, Any]]  # dotted keys, with their values

# Only these may follow the seed: `beta=1 seed=1` and `beta=2 seed=2` are not one row.
_MAY_FOLLOW = re.compile(r"(seed|random_state|path|file|weights|checkpoint)$")
MAX_KEYS = 4  # with more, a name gives only the values that are not the usual ones
_IDENTITY_NOTES = {
    "code": "In a row's name, code numbers the versions of the code that trained it, oldest first.",
    "scoring code": "In a row's name, scoring code numbers the versions of the code that scored it.",
    "version": "Versions have equal settings but other ids, as after a named file changed. Oldest first.",
}
DRAWN_ROWS, DRAWN_CURVES = 8, 4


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
    """A table for each experiment, budget, data set, split and extractor. A row may hold only a study's."""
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
        scored = dict(item for copy in copies if copy.record for item in copy.record.evaluations.items())
        for name in _fullest(scored) or [""]:
            copy = best(copies, name)
            assert copy.record
            folder = copy.folder.path.name if copy.folder.path.name.endswith(f"_{run_id}") else run_id
            reference = RunReference(seed=copy.record.config.get("seed", 0), folder=folder, evaluation=name)
            in_study = name in listed.get(run_id, ()) if name else run_id in listed
            yield Entry(reference, copy.record, copy.record.evaluations.get(name), in_study)


def _own_metrics(evaluation: Evaluation) -> dict[str, Any]:
    return evaluation.settings.get("metrics") or {}


def _fullest(scored: dict[str, Evaluation]) -> list[str]:
    """A run's scorings, given oldest first, less those that another repeats with more of a user's metrics."""

    def repeats(fuller: Evaluation, other: Evaluation, is_later: bool) -> bool:
        ours, theirs = _own_metrics(fuller), _own_metrics(other)
        return (
            ours.keys() > theirs.keys()
            and (is_later or not theirs)  # or it may have an earlier version of a function
            and fuller.settings | {"metrics": 0} == other.settings | {"metrics": 0}
            and fuller.weights == other.weights
            and not any(file.startswith("ebmlab/") for file in changed_code(fuller.code, other.code))
        )

    found = list(scored.values())
    return [
        name
        for i, name in enumerate(scored)
        if not any(repeats(fuller, found[i], k > i) for k, fuller in enumerate(found))
    ]


def _validates(settings: Settings) -> bool:
    return not settings.isdisjoint({("evaluation.split", "validation"), ("experiment.split", "validation")})


class _CodeVersions:
    """Numbers runs so that no file has two digests under one number."""

    def __init__(self) -> None:
        self._versions: list[dict[str, str]] = []

    def number(self, code: Mapping[str, str]) -> int:
        for number, known in enumerate(self._versions, 1):
            if not changed_code(code, known):
                known |= code
                return number
        self._versions.append(dict(code))
        return len(self._versions)


def _tables(entries: list[Entry]) -> dict[Hashable, Rows]:
    entries = sorted(entries, key=lambda entry: (entry.record.provenance.started, entry.record.id))
    trained_by = _CodeVersions()
    scored_by: dict[int, _CodeVersions] = defaultdict(_CodeVersions)
    for entry in entries:
        record = entry.record
        entry.training = _hashable(result_settings(record.config | {"evaluation": {}}, ()))
        entry.training["code"] = trained_by.number(training_code(record))
        scoring = entry.evaluation.settings if entry.evaluation else record.config.get("evaluation") or {}
        entry.scoring = _hashable(scoring, "evaluation.")
        # An edit that retrains as well is named once.
        code = entry.evaluation.code if entry.evaluation else {}
        entry.scoring["scoring code"] = scored_by[entry.training["code"]].number(code)
    following, entries = _following_the_seed(entries)
    ignored = following | {key for entry in entries for key in entry.record.provenance_keys}
    split_by_seed, scored_by_seed = (
        any(k.startswith(n) for k in following) for n in ("data.", "evaluation.")
    )

    models: dict[tuple[Hashable, Settings], list[Entry]] = defaultdict(list)
    for entry in entries:
        training = _without(entry.training, ignored)
        data: Hashable = entry.record.data.get("digest")
        if split_by_seed:
            data = tuple(sorted(repr(item) for item in training if item[0].startswith("data.")))
        models[data, training].append(entry)

    tables: dict[Hashable, Rows] = defaultdict(dict)
    weights: dict[Hashable, dict[str, int]] = defaultdict(
        dict
    )  # two ids for the same scoring differ in these
    for (data, training), runs in models.items():
        for version, members in enumerate(_versions(runs, following), 1):
            variants: dict[tuple[Settings, int], list[Entry]] = defaultdict(list)
            unscored = [entry for entry in members if not entry.evaluation]
            for entry in members:
                if entry.evaluation:
                    scoring = _without(entry.scoring, ignored)
                    ids = weights[scoring, frozenset(entry.evaluation.code.items())]
                    rank = 0 if scored_by_seed else ids.setdefault(entry.reference.evaluation, len(ids))
                    variants[scoring, rank].append(entry)
            # A seed that diverged counts against its row however the other seeds were scored.
            for (scoring, rank), scored in (
                variants or {(_without(members[0].scoring, ignored), 0): []}
            ).items():
                row = training | scoring | {("version", version)}
                key = data, dict(scoring).get("evaluation.extractor"), rank, *["validation"] * _validates(row)
                tables[key][row] = scored + unscored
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


def _versions(entries: list[Entry], following: set[str]) -> list[list[Entry]]:
    """Split runs of equal settings, given oldest first, by their files and where a seed has a second id.

    Something that their records do not show has then changed, such as a run that they need.
    """
    versions: list[list[Entry]] = []
    latest: dict[Settings, tuple[list[Entry], dict[int, str]]] = {}
    for entry in entries:
        files, seed, run_id = (
            _without(entry.record.files or {}, following),
            entry.reference.seed,
            entry.record.id,
        )
        if files not in latest or latest[files][1].setdefault(seed, run_id) != run_id:
            versions.append([])
            latest[files] = versions[-1], {seed: run_id}
        latest[files][0].append(entry)
    return versions


def _without(settings: dict[str, Any], keys: set[str]) -> Settings:
    return frozenset([item for item in settings.items() if item[0] not in keys])


def _hashable(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    return {k: repr(v) if isinstance(v, list) else v for k, v in dotted(settings, prefix).items()}


class Labels:
    def __init__(self, rows: list[Settings]) -> None:
        self._varied = _varied(rows)
        ordered = sorted(rows, key=lambda row: _order(self._varied[row]))
        self._counts: dict[str, Counter[Any]] = defaultdict(Counter)
        for row in ordered:
            for key, value in self._varied[row].items():
                self._counts[key][value] += 1
        self._usual = {}
        if any(len(settings) > MAX_KEYS for settings in self._varied.values()):
            self._usual = {key: counts.most_common(1)[0][0] for key, counts in sorted(self._counts.items())}

        self.names: dict[Settings, str] = {}  # in the table's order
        seen: Counter[str] = Counter()  # values can differ and read alike, as 1 and "1" do
        for row in ordered:
            name = _spelled(self._named(row)) or ("the usual settings" if self._usual else "all runs")
            seen[name] += 1
            self.names[row] = name if seen[name] == 1 else f"{name} ({seen[name]})"

    def plainest(self, rows: Iterable[Settings]) -> Settings:
        """The row with the usual settings, or else the one whose values are nearest zero, such as beta=0."""
        return min(rows, key=lambda row: (len(self._named(row)), _order(self._varied[row], by_size=True)))

    def lines(self) -> tuple[str, dict[str, list[str]]] | None:
        """The setting to plot against, β if that varies, and the rows that differ in nothing else."""
        numeric = [k for k, values in self._counts.items() if all(type(v) in (int, float) for v in values)]
        numeric = [key for key in numeric if key not in _IDENTITY_NOTES and not key.startswith("evaluation.")]
        if not (against := "beta" if "beta" in numeric else next(iter(numeric), "")):
            return None
        lines = defaultdict(list)
        for row, name in self.names.items():
            lines[_spelled({k: v for k, v in self._named(row).items() if k != against})].append(name)
        return against, dict(list(lines.items())[:DRAWN_ROWS])

    def notes(self) -> list[str]:
        usual = [f"Unless a row says otherwise: {_spelled(self._usual)}."] * bool(self._usual)
        return usual + [text for key, text in _IDENTITY_NOTES.items() if key in self._counts]

    def _named(self, row: Settings) -> dict[str, Any]:
        return {key: v for key, v in self._varied[row].items() if not self._usual or v != self._usual[key]}


def _varied(rows: list[Settings]) -> dict[Settings, dict[str, Any]]:
    """What tells each row from the others. A class's arguments and code count if they vary for it."""
    settings = [dict(row) for row in rows]
    classes = sorted({key for row in settings for key in row if key.endswith("._target_")})

    def owners(key: str) -> list[str]:
        return [
            c for c in classes if c != key and (key == "code" or key.startswith(c.removesuffix("_target_")))
        ]

    return dict(zip(rows, varying_settings(settings, owners), strict=True))


def _spelled(settings: dict[str, Any]) -> str:
    words = []
    for key, value in settings.items():
        text = "unset" if value in (None, "") else str(value)
        if key.endswith("._target_"):
            key, text = key.removesuffix("._target_"), re.sub(r"^ebmlab\.(\w+\.)*", "", text)
        words.append(f"{key}={text.removesuffix('.0') if isinstance(value, float) else text}")
    return ", ".join(words)


def _order(settings: dict[str, Any], by_size: bool = False) -> list[tuple]:
    """For each key: unset first, then numbers, then text."""

    def place(value: Any) -> tuple:
        if isinstance(value, int | float):
            return 1, abs(value) if by_size else value
        return 2 * bool(value), str(value)

    return [(key, place(value)) for key, value in settings.items()]


def sweep_manifests(
    archive: Archive, studies: Sequence[Manifest], wanted: Sequence[str] = ()
) -> list[Manifest]:
    """Newest first. Each shows the `wanted` metrics that it has, or else its first and a user's own."""
    # Older records do not declare their metrics, but a study of the same experiment does.
    known = {name: metric for study in studies for name, metric in study.metrics.items()}
    tables = sweep_tables(archive, studies)
    manifests = [
        _manifest(key, _with_neighbours(rows), known, wanted, archive) for key, rows in tables.items()
    ]
    if unknown := [name for name in wanted if not any(name in manifest.metrics for manifest in manifests)]:
        choices = ", ".join(dict.fromkeys(name for manifest in manifests for name in manifest.metrics))
        raise InputError(f"no sweep has the metric {unknown[0]}. The sweeps' metrics: {choices or 'none'}")
    manifests.sort(key=lambda manifest: (manifest.created, manifest.name))
    titles: Counter[tuple[str, str]] = Counter()
    for manifest in manifests:
        titles[title := (manifest.study.title, manifest.budget)] += 1
        if titles[title] > 1:
            manifest.study.title += f", table {titles[title]}"
            manifest.study.notes.append(
                "Its data or its scoring differs from that of the tables with this name."
            )
    return manifests[::-1]


def _with_neighbours(rows: Rows) -> Rows:
    """The sweep's own rows, and a study's that are one setting away: its baseline was perhaps run there."""
    own = [row for row, entries in rows.items() if not all(entry.in_study for entry in entries)]
    if len(own) == len(rows):
        return rows
    shared = frozenset.intersection(*rows)
    # Another class brings its own arguments, and counts as one change.
    names = {key.removesuffix("._target_") for row in rows for key, _ in row - shared}

    def but_one(row: Settings) -> Iterator[Hashable]:
        varying = row - shared
        for name in names:
            yield name, frozenset(item for item in varying if not f"{item[0]}.".startswith(f"{name}."))

    near = {rest for row in own for rest in but_one(row)}
    return {row: entries for row, entries in rows.items() if not near.isdisjoint(but_one(row))}


def _manifest(
    key: Hashable, rows: Rows, known: dict[str, Metric], wanted: Sequence[str], archive: Archive
) -> Manifest:
    labels = Labels(list(rows))
    entries = [entry for row in labels.names for entry in rows[row]]
    scored = [entry.evaluation for entry in entries if entry.evaluation]
    declared = dict(chain.from_iterable(evaluation.declared.items() for evaluation in scored))
    given = dict.fromkeys(chain.from_iterable(evaluation.metrics for evaluation in scored))
    every = {n: declared.get(n) or known.get(n, Metric()) for n in (*declared, *given) if n in given}
    usual = [
        next(iter(every), "result"),
        *(name for evaluation in scored for name in _own_metrics(evaluation)),
    ]
    shown = [name for name in wanted if name in every] or usual
    metrics = {name: every.get(name, Metric()) for name in shown}

    config, data = entries[0].record.config, entries[0].record.data["name"]
    node, extractor = config.get("experiment") or {}, dict(next(iter(rows))).get("evaluation.extractor")
    experiment = node.get("name") or str(node.get("_target_")).rpartition(".")[2]
    subject = f"{experiment} on {data}" + (f", extractor {extractor}" if extractor else "")
    subject += ", validation data" * _validates(next(iter(rows)))
    notes = labels.notes()
    if others := [name for name in every if name not in metrics]:
        notes.append(f"`ebmlab report --metric NAME` shows another of: {', '.join(others)}.")
    if shared := len({entry.record.id for entry in entries if entry.in_study}):
        notes.append(f"Runs that a study has too: {shared:,}.")
    study = Study.model_validate(
        {
            "title": f"Sweep of {subject}" if len(rows) > 1 else f"Runs of {subject}",
            "seeds": {},
            "rows": [{"name": name} for name in labels.names.values()],
            "columns": [
                {"name": name, "metric": name, "label": f"{name} ({metric.unit})" if metric.unit else ""}
                for name, metric in metrics.items()
            ],
            "contrasts": _contrasts(rows, labels, metrics),
            "figures": list(_figures(rows, labels, archive)),
            "notes": notes,
        }
    )
    readable = re.sub(r"[^A-Za-z0-9]+", "_", f"{experiment} {config.get('budget')} {data}")[:60].strip("_")
    return Manifest(
        name=f"sweep-{readable}-{hashlib.sha256(repr(key).encode()).hexdigest()[:8]}",
        budget=str(config.get("budget")),
        command="",
        created=max(entry.record.provenance.started for entry in entries),
        study=study,
        metrics=every,
        cells=[cell for row, name in labels.names.items() for cell in _cells(name, rows[row], list(metrics))],
    )


def _cells(row: str, entries: list[Entry], metrics: list[str]) -> Iterator[Cell]:
    entries = sorted(entries, key=lambda entry: entry.reference.seed)
    for metric in metrics:
        runs = [e.reference for e in entries if not e.evaluation or metric in e.evaluation.metrics]
        yield Cell(row=row, column=metric, runs=runs)


def _contrasts(rows: Rows, labels: Labels, metrics: dict[str, Metric]) -> dict[str, Any] | None:
    """Against the plainest of the rows that have two finished seeds."""
    usable = [row for row in labels.names if sum(bool(entry.evaluation) for entry in rows[row]) > 1]
    if len(usable) < 2:
        return None
    return {"row": labels.names[labels.plainest(usable)], "columns": list(metrics)}


def _figures(rows: Rows, labels: Labels, archive: Archive) -> Iterator[dict[str, Any]]:
    if plot := labels.lines():
        yield {"kind": "setting", "name": "metric", "against": plot[0], "lines": plot[1]}
    chosen = list(labels.names.values())[:DRAWN_ROWS]
    which = f", first {DRAWN_ROWS} rows" * (len(rows) > DRAWN_ROWS)
    firsts = [rows[row][0] for row in list(labels.names)[:DRAWN_ROWS]]
    logged = dict.fromkeys(
        name for e in firsts for name in curve_names(archive.find(e.reference).folder.curves)
    )
    if curves := list(logged)[:DRAWN_CURVES]:
        yield {
            "kind": "curves",
            "name": "curves",
            "title": f"Training{which}",
            "rows": chosen,
            "curves": curves,
        }
    if images := [name for entry in firsts if entry.evaluation for name in entry.evaluation.image_columns]:
        yield {
            "kind": "images",
            "name": "images",
            "title": images[0] + which,
            "rows": chosen,
            "image": images[0],
        }

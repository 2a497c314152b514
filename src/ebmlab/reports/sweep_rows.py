"""Group the runs that are in no study into tables, and each table's runs into rows of equal settings."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ebmlab.store.archive import Archive, best, changed_code, follows_seed, result_settings, training_code
from ebmlab.store.manifests import Manifest, RunReference
from ebmlab.store.records import Evaluation, Record, dotted

Settings = frozenset[tuple[str, Any]]  # Each item is a dotted key and its value.

SPLIT_KEYS = ("evaluation.split", "experiment.split")
# Only these keys may follow the seed. The runs `beta=1 seed=1` and `beta=2 seed=2` are not one row.
_MAY_FOLLOW_THE_SEED = re.compile(r"(seed|random_state|path|file|weights|checkpoint)$")


@dataclass(slots=True)
class SweepRun:
    """Pair a run with one of its evaluations, or with None if it was never scored.

    `training` and `scoring` hold its dotted settings, each with a number for the version of the code.
    """

    reference: RunReference
    record: Record
    evaluation: Evaluation | None
    in_study: bool
    training: dict[str, Any] = field(default_factory=dict)
    scoring: dict[str, Any] = field(default_factory=dict)


Rows = dict[Settings, list[SweepRun]]


@dataclass(frozen=True)
class SweepTable:
    """A table holds the runs of one experiment, budget, data set, split and extractor.

    Attributes:
        key: What all its runs share. The names of the table's files are made from it.
        rows: The runs of each setting.
        run_ids: The ids of all its runs, including any that only repeat a seed of the baseline.
    """

    key: Hashable
    rows: Rows
    run_ids: set[str]


def sweep_tables(archive: Archive, studies: Iterable[Manifest]) -> list[SweepTable]:
    """Return every table that has at least one run from outside the studies."""
    by_experiment: dict[Hashable, list[SweepRun]] = defaultdict(list)
    for run in _runs(archive, studies):
        config = run.record.config
        experiment = config.get("experiment") or {}
        by_experiment[experiment.get("name"), experiment.get("_target_"), config.get("budget")].append(run)
    tables = []
    for experiment, runs in by_experiment.items():
        if _all_in_studies(runs):
            continue
        for key, rows in _rows_by_table(runs).items():
            if all(map(_all_in_studies, rows.values())):
                continue
            kept = _without_distant_study_rows(rows)
            run_ids = {run.record.id for row in kept.values() for run in row}
            tables.append(SweepTable((experiment, key), _with_one_baseline(kept), run_ids))
    return tables


def is_on_validation_data(row: Settings) -> bool:
    return any((key, "validation") in row for key in SPLIT_KEYS)


def is_regulariser_key(key: str) -> bool:
    return key.startswith("regulariser.")


def own_metrics(evaluation: Evaluation) -> dict[str, Any]:
    """Return the metrics that the user added under `evaluation.metrics`."""
    return evaluation.settings.get("metrics") or {}


def _all_in_studies(runs: Iterable[SweepRun]) -> bool:
    return all(run.in_study for run in runs)


def _runs(archive: Archive, studies: Iterable[Manifest]) -> Iterator[SweepRun]:
    """Yield each evaluation of each run. Pilots and prerequisites are left out, unless a study shows them."""
    in_studies: dict[str, set[str]] = defaultdict(set)  # the evaluations of each run id
    references = {(r.folder, r.evaluation): r for study in studies for cell in study.cells for r in cell.runs}
    for reference in references.values():
        if record := archive.find(reference).record:
            in_studies[record.id].add(reference.evaluation)
    auxiliary = _auxiliary_ids(archive)
    for run_id, copies in archive.by_id.items():
        if run_id in auxiliary and run_id not in in_studies:
            continue
        evaluations = dict(item for copy in copies if copy.record for item in copy.record.evaluations.items())
        for name in _without_superseded(evaluations) or [""]:
            copy = best(copies, name)
            assert copy.record
            folder = copy.folder.path.name if copy.folder.path.name.endswith(f"_{run_id}") else run_id
            reference = RunReference(seed=copy.record.config.get("seed", 0), folder=folder, evaluation=name)
            in_study = name in in_studies.get(run_id, ()) if name else run_id in in_studies
            yield SweepRun(reference, copy.record, copy.record.evaluations.get(name), in_study)


def _auxiliary_ids(archive: Archive) -> set[str]:
    """Return the ids of the runs that only serve others: pilots that chose β, and prerequisites."""
    records = [copy.record for copies in archive.by_id.values() for copy in copies if copy.record]
    folders = [folder for record in records for folder in record.needs.values()]
    folders += [run.folder for study in archive.manifests for run in study.pilots]
    pilots = {record.id for record in records if record.config.get("pilot")}
    return pilots | {folder.rpartition("_")[2] for folder in folders}


def _without_superseded(evaluations: dict[str, Evaluation]) -> list[str]:
    """Name a run's evaluations, given oldest first, except those that another repeats with more metrics."""
    everything = list(evaluations.values())
    return [
        name
        for position, (name, evaluation) in enumerate(evaluations.items())
        if not any(_supersedes(other, evaluation, i > position) for i, other in enumerate(everything))
    ]


def _supersedes(fuller: Evaluation, other: Evaluation, is_later: bool) -> bool:
    """Return whether `fuller` is the same evaluation as `other`, with more of the user's own metrics."""
    if not own_metrics(fuller).keys() > own_metrics(other).keys():
        return False
    if own_metrics(other) and not is_later:  # It may have used an earlier version of the user's function.
        return False
    return (
        fuller.settings | {"metrics": None} == other.settings | {"metrics": None}
        and fuller.weights == other.weights
        and not any(file.startswith("ebmlab/") for file in changed_code(fuller.code, other.code))
    )


def _rows_by_table(runs: list[SweepRun]) -> dict[Hashable, Rows]:
    """Split one experiment's runs into tables by their data and scoring, and then into rows."""
    runs = sorted(runs, key=lambda run: (run.record.provenance.started, run.record.id))
    _fill_in_settings(runs)
    following, runs = _keys_following_the_seed(runs)
    ignored = following | {key for run in runs for key in run.record.provenance_keys}
    scoring_follows_seed = any(key.startswith("evaluation.") for key in following)

    tables: dict[Hashable, Rows] = defaultdict(dict)
    # Evaluations with equal settings and code have different ids only if the extractor's weights differ.
    evaluation_ids: dict[Hashable, dict[str, int]] = defaultdict(dict)
    for (data, training), trained_alike in _by_training(runs, following, ignored).items():
        for version, members in enumerate(_versions(trained_alike, following), 1):
            by_scoring: dict[tuple[Settings, int], list[SweepRun]] = defaultdict(list)
            for run in members:
                if run.evaluation:
                    scoring = _without(run.scoring, ignored)
                    ids = evaluation_ids[scoring, frozenset(run.evaluation.code.items())]
                    weights = (
                        0 if scoring_follows_seed else ids.setdefault(run.reference.evaluation, len(ids))
                    )
                    by_scoring[scoring, weights].append(run)
            if not by_scoring:
                by_scoring[_without(members[0].scoring, ignored), 0] = []
            # A seed that diverged counts against its row, however the other seeds were scored.
            unscored = [run for run in members if not run.evaluation]
            for (scoring, weights), scored in by_scoring.items():
                row = training | scoring | {("version", version)}
                key: tuple[Hashable, ...] = (data, dict(scoring).get("evaluation.extractor"), weights)
                if is_on_validation_data(row):
                    key += ("validation",)
                tables[key][row] = scored + unscored
    return tables


class _CodeVersions:
    """Number the versions of the code, so that no file has two hashes under one number."""

    def __init__(self) -> None:
        self._versions: list[dict[str, str]] = []

    def number(self, code: Mapping[str, str]) -> int:
        for number, known in enumerate(self._versions, 1):
            if not changed_code(code, known):
                known |= code
                return number
        self._versions.append(dict(code))
        return len(self._versions)


def _fill_in_settings(runs: list[SweepRun]) -> None:
    """Set `training` and `scoring` of the runs, which must come oldest first."""
    training_versions = _CodeVersions()
    # Scoring code is numbered within each training version, so that an edit to both is named only once.
    scoring_versions: dict[int, _CodeVersions] = defaultdict(_CodeVersions)
    for run in runs:
        config = run.record.config
        run.training = _hashable(result_settings(config | {"evaluation": {}}, ()))
        run.training["code"] = training_versions.number(training_code(run.record))
        settings = run.evaluation.settings if run.evaluation else config.get("evaluation") or {}
        code = run.evaluation.code if run.evaluation else {}
        run.scoring = _hashable(settings, "evaluation.")
        run.scoring["scoring code"] = scoring_versions[run.training["code"]].number(code)


def _keys_following_the_seed(runs: list[SweepRun]) -> tuple[set[str], list[SweepRun]]:
    """Find the settings that follow the seed, such as `data.split_seed=${seed}`.

    Returns:
        Their keys, and the runs without those of a study in which these settings do not follow the seed.
    """
    own = [run for run in runs if not run.in_study]
    if len({run.reference.seed for run in own}) < 2:
        return set(), runs
    first_seed = own[0].reference.seed
    first_settings = own[0].training | own[0].scoring

    def follows(run: SweepRun, key: str) -> bool:
        value = run.training.get(key, run.scoring.get(key))
        if run.reference.seed == first_seed:
            return bool(value == first_settings[key])
        return follows_seed(first_settings[key], value, (first_seed, run.reference.seed))

    candidates = filter(_MAY_FOLLOW_THE_SEED.search, first_settings)
    keys = {key for key in candidates if all(follows(run, key) for run in own)}
    return keys, [run for run in runs if not run.in_study or all(follows(run, key) for key in keys)]


def _data_follows_seed(following: set[str]) -> bool:
    return any(key.startswith("data.") for key in following)


def _by_training(
    runs: list[SweepRun], following: set[str], ignored: set[str]
) -> dict[tuple[Hashable, Settings], list[SweepRun]]:
    """Group runs by their data and training settings. Data that follows the seed goes by its settings."""
    groups: dict[tuple[Hashable, Settings], list[SweepRun]] = defaultdict(list)
    for run in runs:
        training = _without(run.training, ignored)
        data: Hashable = run.record.data.get("digest")
        if _data_follows_seed(following):
            data = tuple(sorted(repr(item) for item in training if item[0].startswith("data.")))
        groups[data, training].append(run)
    return groups


def _versions(runs: list[SweepRun], following: set[str]) -> list[list[SweepRun]]:
    """Split runs with equal settings, given oldest first, into the versions that may be pooled.

    Runs are of different versions if their named files or their training data differ. A new version also
    starts where a seed comes again with another id. Something that the records do not show has then changed,
    such as a run that they need.
    """
    versions: list[list[SweepRun]] = []
    latest: dict[Hashable, list[SweepRun]] = {}
    ids_by_seed: dict[Hashable, dict[int, str]] = defaultdict(dict)  # of each latest version
    for run in runs:
        record = run.record
        # Loaders that split the data by the seed have an empty `digest`, and may differ in `training`.
        has_fixed_data = record.data.get("digest") and not _data_follows_seed(following)
        training_data = record.data.get("training") if has_fixed_data else None
        inputs = (_without(record.files or {}, following), training_data)
        if inputs not in latest or ids_by_seed[inputs].get(run.reference.seed, record.id) != record.id:
            latest[inputs] = []
            ids_by_seed[inputs] = {}
            versions.append(latest[inputs])
        latest[inputs].append(run)
        ids_by_seed[inputs][run.reference.seed] = record.id
    return versions


def _without_distant_study_rows(rows: Rows) -> Rows:
    """Keep the sweep's own rows, and a study's that are one setting away, as its baseline may be there."""
    own = [row for row, runs in rows.items() if not _all_in_studies(runs)]
    if len(own) == len(rows):
        return rows
    shared = frozenset.intersection(*rows)
    # Another class brings its own arguments, and counts as one change.
    names = {key.removesuffix("._target_") for row in rows for key, _ in row - shared}

    def with_one_left_out(row: Settings) -> Iterator[Hashable]:
        varying = row - shared
        for name in names:
            yield name, frozenset(item for item in varying if not f"{item[0]}.".startswith(f"{name}."))

    near = {rest for row in own for rest in with_one_left_out(row)}
    return {row: runs for row, runs in rows.items() if not near.isdisjoint(with_one_left_out(row))}


def _with_one_baseline(rows: Rows) -> Rows:
    """In a sweep of `gradient_ratio`, join the rows at β = 0, where the regulariser makes no difference."""
    if not any("gradient_ratio" in dict(row) for row in rows):
        return rows
    joined: Rows = {}
    baselines: dict[Settings, Settings] = {}
    for row, runs in rows.items():
        settings = dict(row)
        if settings.get("beta"):
            joined[row] = runs
            continue
        settings["gradient_ratio"] = 0.0
        rest = _without(settings, set(filter(is_regulariser_key, settings)))
        baseline = baselines.setdefault(rest, frozenset(settings.items()))
        joined[baseline] = _one_for_each_seed([*joined.get(baseline, []), *runs])
    return joined


def _one_for_each_seed(runs: list[SweepRun]) -> list[SweepRun]:
    """Keep the first run of each seed, but prefer one that was scored."""
    by_seed: dict[int, SweepRun] = {}
    for run in sorted(runs, key=lambda run: run.evaluation is None):
        by_seed.setdefault(run.reference.seed, run)
    return list(by_seed.values())


def _without(settings: Mapping[str, Any], keys: set[str]) -> Settings:
    return frozenset([item for item in settings.items() if item[0] not in keys])


def _hashable(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = dotted(settings, prefix)
    return {key: repr(value) if isinstance(value, list) else value for key, value in flat.items()}

"""Write the notes under a study's tables: how to read them, what is missing, and where the runs came from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ebmlab.reports.results import LOST, Contrast, Judgement, Results
from ebmlab.reports.rounding import with_error
from ebmlab.reports.seeds import ranges
from ebmlab.store.archive import library_versions
from ebmlab.store.manifests import PLACEBO, PLACEBO_OVERRIDE
from ebmlab.store.records import Provenance

MAX_OF_A_KIND = 12  # Each run can bring a note of its own.
BRIEF_NOTES = 3  # The terminal shows this many.
# Stored manifests have such notes, which can contradict each other. The headings name the metrics instead.
_OUTDATED_NOTE = "Columns that name no metric show "


def all_notes(results: Results, verdicts: Sequence[Judgement], contrasts: Sequence[Contrast]) -> list[str]:
    """Return every note of a report but its legend, each once."""
    manifest = results.manifest
    notes = []
    if verdicts:
        notes.append(_claims_tested(results, verdicts))
    if any(run.by_fold for cell in results.cells.values() for run in cell):
        notes.append(
            "Under cross-validation, an interval is Nadeau and Bengio's, as the folds share their rows. "
            "A cell's SEM is only that of splitting the same rows again."
        )
    if manifest.any_code:
        notes.append("reuse=any_code took runs that other code made: cells pool them, and effects pair them.")
    notes += _library_upgrades(results)
    notes += _mixed_devices([*verdicts, *contrasts])
    notes += _cap(results)
    notes += _placebo(results)
    notes += _published(results)
    notes += _study_notes(results)
    notes += _first_few(note for run in results.runs if run.evaluation for note in run.evaluation.notes)
    notes += _first_few(_prerequisites(results))
    notes += _missing_data(results)
    notes += _first_few(_exclusions(results))
    notes += _first_few(_lost_seeds(results))
    if manifest.changes:
        changes = ", ".join(manifest.changes)
        notes.append(f"Changed from the full protocol (its value in brackets): {changes}.")
    notes += _provenance(results)
    return list(dict.fromkeys(notes))


def terminal_notes(
    results: Results, verdicts: Sequence[Judgement], contrasts: Sequence[Contrast]
) -> list[str]:
    """Return the terminal's few notes: how to read the table, and then what matters most."""
    notes = [legend(results, verdicts, contrasts, brief=True)]
    for of_a_kind in (_lost_seeds(results), _exclusions(results), _missing_data(results)):
        if len(of_a_kind) > 1:
            notes.append(f"{of_a_kind[0]} The page has {len(of_a_kind) - 1:,} more.")
        else:
            notes += of_a_kind
    notes += _library_upgrades(results)
    notes += _mixed_devices(contrasts)  # A verdict says this itself.
    notes += _cap(results)
    notes += _placebo(results)
    notes += _study_notes(results)
    return notes[:BRIEF_NOTES]


def published_figures(results: Results, column: str) -> dict[str, str]:
    """Return each row's published figure in a column, as text with the source's number of decimals."""
    published = results.study.published
    decimals = published.decimals(column)
    return {
        row: " ± ".join(f"{number:.{decimals}f}" for number in figure)
        for row in published.values
        if (figure := published.figure(row, column))
    }


def legend(
    results: Results, verdicts: Sequence[Judgement], contrasts: Sequence[Contrast], brief: bool = False
) -> str:
    """Say how to read the tables. This is the one place that gives the usual number of seeds."""
    sentences = [_how_cells_read(results)]
    if results.study.floor and any(results.below_floor(*place) for place in results.cells):
        sentences.append(f"A cell with † does not beat the row “{results.study.floor}”.")
    if verdicts:
        sentences.append("An effect is the difference paired by seed, and positive is better.")
    if not brief and any(judged.claim.relative for judged in verdicts):
        sentences.append("An effect with a % is in percent of the baseline.")
    return " ".join([*sentences, *_how_contrasts_read(results, contrasts, brief)])


def _how_cells_read(results: Results) -> str:
    seeds = results.usual_seeds
    if not seeds:
        return "No cell has any runs."
    text = "Cells are from one seed" if seeds == 1 else f"Cells are mean ± SEM over {seeds:,} seeds"
    if any(len(runs) not in (0, seeds) for runs in results.cells.values()):
        text += ", unless they give another n"
    summaries = (results.summary(*place).numbers for place in results.cells)
    if any(len(numbers) > 1 and "±" not in with_error(*numbers) for numbers in summaries):
        return f"{text}. An SEM that rounds to 0 is left out."
    return f"{text}."


def _how_contrasts_read(results: Results, contrasts: Sequence[Contrast], brief: bool) -> Iterator[str]:
    tested = [contrast for contrast in contrasts if contrast.interval]
    if not tested or (brief and tested[0].baseline[0] == tested[0].row):
        return  # The terminal does not show contrasts between columns.
    subject = (
        "Exploratory comparisons" if brief else "Contrasts (positive is better) are exploratory, so they"
    )
    yield f"{subject} get intervals, but no verdict."
    if len(tested) > 1:
        level = f"The {len(tested):,} intervals have 95% simultaneous coverage"
    else:
        level = "The interval has 95% coverage"
    yield f"{level}, if the number of seeds was fixed in advance."
    if not brief and any(not results.direction(contrast.column) for contrast in tested):
        yield "A column marked (difference) has no known better direction: positive is larger."


def _claims_tested(results: Results, verdicts: Sequence[Judgement]) -> str:
    tested = sum(judged.verdict.verdict != "not tested" for judged in verdicts)
    sentences = [f"Claims tested: {tested} of {len(verdicts)}, all fixed in advance."]
    if results.planned:
        sentences.append(f"The first plan was {results.planned} seeds.")
    sentences.append("Each claim's interval has 95% coverage on its own, however often seeds were added.")
    return " ".join(sentences)


def _library_upgrades(results: Results) -> list[str]:
    """Name each library of which the counted runs used several versions, as `reuse=any_code` allows."""
    versions: dict[str, dict[str, None]] = defaultdict(dict)
    for run in results.runs:
        if run.scoring:
            for library, version in library_versions(run.scoring.code):
                versions[library][version] = None
    upgraded = [f"{library} ({' and '.join(used)})" for library, used in versions.items() if len(used) > 1]
    if not upgraded:
        return []
    return [f"These runs used different versions of {', '.join(upgraded)}, which can change their scores."]


def _mixed_devices(comparisons: Iterable[Judgement | Contrast]) -> list[str]:
    devices = sorted({device for comparison in comparisons for device in comparison.mixed_devices.devices})
    if not devices:
        return []
    return [
        f"Some paired runs used different devices ({' and '.join(devices)}), so they do not share their "
        "noise. The intervals still hold, but an effect includes any difference that the device itself makes."
    ]


def _cap(results: Results) -> list[str]:
    cap = results.manifest.capped
    if not cap:
        return []
    return [f"Seeds were added up to the cap {cap}, which left a claim undecided or provisional."]


def _placebo(results: Results) -> list[str]:
    study = results.study
    if not (study.placebo and any(PLACEBO_OVERRIDE in row.overrides for row in study.rows)):
        return []
    return [
        f"{PLACEBO} is {study.placebo} with each initial weight moved by one rounding step. "
        "It shows how large an effect rounding noise alone can give."
    ]


def _published(results: Results) -> Iterator[str]:
    if results.study.published.values:
        yield f"Published figures: {results.study.published.source}."
    for name in results.columns:
        if not results.comparable(name) and (figures := published_figures(results, name)):
            listed = "; ".join(f"{figure} for {row}" for row, figure in figures.items())
            yield f"The published figures for {name} are not comparable with ours. They are {listed}."


def _study_notes(results: Results) -> list[str]:
    return [note for note in results.study.notes if not note.startswith(_OUTDATED_NOTE)]


def _prerequisites(results: Results) -> Iterator[str]:
    for run in results.runs:
        if run.record:
            yield from (f"The {name} run: {folder}." for name, folder in run.record.needs.items())


def _lost_seeds(results: Results) -> list[str]:
    lost = (run for cell in results.cells.values() for run in cell if run.status in LOST)
    notes = (f"{run.reference.folder} {run.status}: {run.cause.removesuffix('.')}." for run in lost)
    return list(dict.fromkeys(notes))


def _exclusions(results: Results) -> list[str]:
    return [f"{run.reference.folder} is excluded: {run.excluded}." for run in results.runs if run.excluded]


def _missing_data(results: Results) -> list[str]:
    notes = (f"{cell.column}: {cell.missing}" for cell in results.manifest.cells if cell.missing)
    return list(dict.fromkeys(notes))


def _provenance(results: Results) -> list[str]:
    records = list({run.reference.folder: run.record for run in results.runs if run.record}.values())
    if not records:
        return []
    origins = [record.provenance for record in records]
    runs = "1 run" if len(records) == 1 else f"{len(records):,} runs"
    minutes = sum(origin.wall_seconds for origin in origins) / 60
    return [
        f"Data: {_distinct(record.data['name'] for record in records)}. "
        f"Seeds: {ranges([run.reference.seed for run in results.runs])}. "
        f"Commit: {_distinct(map(_commit, origins))}. "
        f"Hardware: {_distinct(origin.hardware for origin in origins)}. "
        f"Backend: {_distinct(origin.backend for origin in origins)}. "
        f"{runs} took {minutes:.1f} minutes in all."
    ]


def _commit(provenance: Provenance) -> str:
    if not provenance.commit:
        return "unknown"
    return provenance.commit[:10] + (" with changes" if provenance.dirty else "")


def _first_few(notes: Iterable[str]) -> list[str]:
    """Keep the first few distinct notes of one kind, and say how many more there are."""
    distinct = list(dict.fromkeys(notes))
    left_out = len(distinct) - MAX_OF_A_KIND
    if left_out <= 0:
        return distinct
    return [*distinct[:MAX_OF_A_KIND], f"The runs' records have {left_out:,} more such notes."]


def _distinct(values: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(values))

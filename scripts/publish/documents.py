"""Make every table and figure of results/, and the README's two tables, from results/records."""

import io
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import yaml
from PIL import Image

from ebmlab.errors import InputError
from ebmlab.reports import formats
from ebmlab.reports.figures import pictures
from ebmlab.reports.results import Results
from ebmlab.reports.tables import Content
from ebmlab.reports.words import caption
from ebmlab.store.archive import Archive
from scripts.publish import findings, headline, verdicts
from scripts.publish.records import manifests

# Of a study's budgets, the first in this order gets the study's folder, and each other a folder inside it.
BUDGETS = ("paper", "standard", "quick")
_README_TABLE = re.compile(r"(?<=<!-- make results -->\n).*?(?=<!-- end -->)", re.DOTALL)


def rebuild(root: Path, studies: Collection[str] = ()) -> list[Path]:
    """Write the files and return those that changed. If `studies` are named, draw only their figures."""
    found = reports(root / "results")
    files = {path: text.encode() for path, text in texts(root, found).items()}
    for folder, content in found:
        if not studies or content.results.manifest.name in studies:
            files |= _figures(content.results, folder)
    changed = [path for path, data in files.items() if not path.exists() or path.read_bytes() != data]
    for path in changed:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[path])
    return changed


def reports(results_dir: Path) -> list[tuple[Path, Content]]:
    """Compute the report of each study at each budget, with the folder that its files go to."""
    archive = Archive(results_dir / "records")
    if archive.problems:
        raise InputError(archive.problems[0])
    notes = _notes_on_runs(results_dir / "notes.yaml")
    found = []
    seen = set()
    for manifest in sorted(manifests(archive.runs_dir), key=lambda manifest: BUDGETS.index(manifest.budget)):
        folder = results_dir / manifest.name
        if manifest.name in seen:
            folder /= manifest.budget
        manifest.study.notes += notes.pop(f"{manifest.name}-{manifest.budget}", [])
        found.append((folder, Content(Results(manifest, archive))))
        seen.add(manifest.name)
    if notes:
        raise InputError(f"results/notes.yaml has notes on {', '.join(notes)}, which is not published.")
    return found


def _notes_on_runs(path: Path) -> dict[str, list[str]]:
    """Read the notes that hold only for the published runs, under names such as table1-standard."""
    return yaml.safe_load(path.read_bytes()) if path.exists() else {}


def texts(root: Path, found: list[tuple[Path, Content]]) -> dict[Path, str]:
    """Return the content of every published text file, including the generated parts of the READMEs."""
    files = {}
    for folder, content in found:
        manifest = content.results.manifest
        figures = {f"{spec.name}.png": caption(spec, content.results) for spec in manifest.study.figures}
        for name, text in formats.files(content, figures).items():
            if not name.endswith(".tex"):
                files[folder / _published_name(name, manifest.name)] = text
    main = [content for folder, content in found if folder.parent == root / "results"]
    files[root / "results" / "verdicts.md"] = verdicts.page(main)
    readme = (root / "README.md").read_text("utf-8")
    files[root / "README.md"] = _README_TABLE.sub(lambda _: headline.tables(main), readme)
    if (overview := root / "results" / "README.md").exists():
        pages: dict[str, dict[str, str]] = defaultdict(dict)
        for folder, content in found:
            manifest = content.results.manifest
            pages[manifest.name][manifest.budget] = f"{folder.relative_to(overview.parent)}/README.md"
        files[overview] = findings.with_questions(overview.read_text("utf-8"), root / "configs/study", pages)
    return files


def _figures(results: Results, folder: Path) -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        figures = pictures(results, Path(scratch))
        if figures.problems:
            raise InputError(figures.problems[0])
        study = results.manifest.name
        return {
            folder / _published_name(picture.file, study): _with_palette(Path(scratch, picture.file))
            for picture in figures.drawn
        }


def _published_name(file: str, study: str) -> str:
    """Return the name that a report's file has in its study's folder, such as seeds.csv."""
    ending = file.removeprefix(study)
    return {".md": "README.md", ".csv": "table.csv"}.get(ending, ending.removeprefix("-"))


def _with_palette(path: Path) -> bytes:
    """Convert a PNG to one with a palette, which takes a third of the space."""
    with Image.open(path) as image, io.BytesIO() as file:
        image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
        return file.getvalue()

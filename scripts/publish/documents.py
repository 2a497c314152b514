"""Every table and figure of results/, and the README's verdicts, from results/records."""

import io
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

from PIL import Image

from ebmlab.errors import InputError
from ebmlab.reports import formats
from ebmlab.reports.figures import pictures
from ebmlab.reports.results import Results
from ebmlab.reports.tables import Content
from ebmlab.reports.words import caption
from ebmlab.store.archive import Archive
from scripts.publish import verdicts
from scripts.publish.records import manifests

BUDGETS = ("paper", "standard", "quick")  # a study's first gets its folder, and the others one inside it
_VERDICTS = re.compile(r"(?<=<!-- make results -->\n).*?(?=<!-- end -->)", re.DOTALL)


def rebuild(root: Path, studies: Collection[str] = ()) -> list[Path]:
    """Return the files that changed. If `studies` are named, only their figures are drawn."""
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
    """Each study at each budget, with the folder that its files go to."""
    archive, found, seen = Archive(results_dir / "records"), [], set()
    if archive.problems:
        raise InputError(archive.problems[0])
    for manifest in sorted(manifests(archive.runs_dir), key=lambda manifest: BUDGETS.index(manifest.budget)):
        folder = results_dir / manifest.name / (manifest.budget if manifest.name in seen else "")
        found.append((folder, Content(Results(manifest, archive))))
        seen.add(manifest.name)
    return found


def texts(root: Path, found: list[tuple[Path, Content]]) -> dict[Path, str]:
    files = {}
    for folder, content in found:
        manifest = content.results.manifest
        figures = {f"{spec.name}.png": caption(spec, content.results) for spec in manifest.study.figures}
        written = {
            name: text for name, text in formats.files(content, figures).items() if name[-4:] != ".tex"
        }
        files |= {folder / _plain(name, manifest.name): text for name, text in written.items()}
    main = [content for folder, content in found if folder.parent == root / "results"]
    files[root / "results" / "verdicts.md"] = verdicts.page(main)
    readme = (root / "README.md").read_text("utf-8")
    files[root / "README.md"] = _VERDICTS.sub(lambda _: verdicts.summary(main), readme)
    return files


def _figures(results: Results, folder: Path) -> dict[Path, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        figures = pictures(results, Path(scratch))
        if figures.problems:
            raise InputError(figures.problems[0])
        name = results.manifest.name
        return {folder / _plain(p.file, name): _small(Path(scratch, p.file)) for p in figures.drawn}


def _plain(file: str, study: str) -> str:
    """A file's name in its study's folder."""
    ending = file.removeprefix(study)
    return {".md": "README.md", ".csv": "table.csv"}.get(ending, ending.removeprefix("-"))


def _small(path: Path) -> bytes:
    """With a palette, a figure takes a third of the space."""
    with Image.open(path) as image, io.BytesIO() as file:
        image.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
        return file.getvalue()

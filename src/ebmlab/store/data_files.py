"""Keep the data files that a user's own code opened during a run listed in its data_files.json."""

from pathlib import Path

from pydantic import BaseModel

from ebmlab.files.arrays import file_digest
from ebmlab.store.records import RunFolder, Stored

Stamp = tuple[int, int, int]  # a file's size, and the times at which its content and its inode changed


class DataFile(BaseModel):
    digest: str  # empty if the file changed while the run was reading it
    stamp: Stamp  # While this is the same, the file need not be read again.


class DataFiles(Stored):
    working_folder: str
    files: dict[str, DataFile]  # by absolute path


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def add_data_files(folder: RunFolder, opened: dict[Path, Stamp]) -> None:
    """Add files to the run's list. Each comes with the stamp that it had when it was first opened."""
    files = DataFiles.read(folder.data_files).files if folder.data_files.exists() else {}
    for path, stamp in opened.items():
        if str(path) not in files and path.is_file():
            digest = file_digest(path)[:12] if stamp_of(path) == stamp else ""
            files[str(path)] = DataFile(digest=digest, stamp=stamp)
    if files:
        DataFiles(working_folder=str(Path.cwd()), files=files).write(folder.data_files)


def changed_data_files(folder: RunFolder) -> list[str]:
    """Return the listed files whose content has changed.

    A file in the working folder moves with the project. One that is gone does not count, because the code
    must then read other files or fewer examples, and that changes the hash of the data.
    """
    if not folder.data_files.exists():
        return []
    listed = DataFiles.read(folder.data_files)
    changed = []
    for name, file in listed.files.items():
        path = Path(name)
        if path.is_relative_to(listed.working_folder) and path.relative_to(listed.working_folder).exists():
            path = path.relative_to(listed.working_folder)
        if path.is_file() and stamp_of(path) != file.stamp and file_digest(path)[:12] != file.digest:
            changed.append(str(path))
    return changed

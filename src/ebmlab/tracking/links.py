"""Link every run's wandb log from the folder `runs/wandb`, so that `wandb leet` shows them together."""

import os
from contextlib import suppress
from pathlib import Path

LATEST = "latest-run"  # wandb's name for the link to the run that its viewer opens first


def link_log(log_folder: Path, runs_dir: Path) -> None:
    """Link to a wandb log from `runs_dir/wandb`, and remove the links to logs that have been deleted.

    The links are relative, so they still work after the runs folder is moved. They are only a convenience,
    and a file system that refuses them causes no error.
    """
    links = runs_dir / "wandb"
    name = log_folder.name.removeprefix("offline-")  # The viewer lists these names in a narrow column.
    with suppress(OSError):
        links.mkdir(exist_ok=True)
        (links / name).symlink_to(os.path.relpath(log_folder, links), target_is_directory=True)
        (links / LATEST).unlink(missing_ok=True)
        (links / LATEST).symlink_to(name, target_is_directory=True)
    remove_dangling_links(runs_dir)


def remove_dangling_links(runs_dir: Path) -> None:
    """Remove the links to logs that have been deleted, which the viewer would list as empty runs."""
    with suppress(OSError):
        for link in (runs_dir / "wandb").glob("*run*"):
            if link.is_symlink() and not link.exists():
                link.unlink(missing_ok=True)

"""`ebmlab.load` opens a finished run and returns its trained model."""

from os import PathLike
from pathlib import Path
from typing import Any

from ebmlab.runs import stored
from ebmlab.runs.devices import isolated_randomness
from ebmlab.runs.runners import runner_for


def load(run: str | PathLike[str], *overrides: str) -> Any:
    """Load the trained model of a finished run.

    Args:
        run: The run's folder.
        overrides: Settings such as `device=cpu` and `data.path=...`, as `ebmlab evaluate` takes them.

    Returns:
        A model that takes and gives values in your data's own units. docs/models.md lists each
        experiment's methods. For a LightningModule of your own, it is that module, in evaluation mode.

    Raises:
        InputError: The folder holds no finished run, or the model cannot be restored as it was trained.
    """
    path = Path(run)
    folder, record, config = stored.open_run(path)
    if overrides:
        config = stored.with_changes(config, {}, stored.parse_changes(config, overrides))
    with stored.explained(path), isolated_randomness():
        return runner_for(config).load(folder, record)

"""Train the pilot runs that a command's runs await. `runs/calibration.py` explains what they are for."""

from collections.abc import Sequence

from rich.console import Console

from ebmlab.launch.engines import Engine
from ebmlab.runs.calibration import awaited_pilots
from ebmlab.runs.run import Run


def train_pilots(runs: Sequence[Run], engine: Engine, console: Console) -> bool:
    """Train the pilots that the runs await. Return whether there were any: then check the runs again."""
    awaited = awaited_pilots(runs)
    if not awaited:
        return False
    count = sum("pilot" in run.config for run in awaited)
    console.print(f"{count} pilot {'run' if count == 1 else 'runs'}, to choose β from the gradient ratio")
    engine.run(awaited, console, counted=False)
    return True

import os
from pathlib import Path

import pytest

os.environ["EBMLAB_OFFLINE"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(scope="session")
def real_data():
    """Return a function that gives the data folder, or skips the test if it lacks a path."""
    folder = Path(os.environ.get("EBMLAB_DATA", "/nonexistent")).expanduser()

    def require(relative):
        if not (folder / relative).exists():
            pytest.skip(f"real data: $EBMLAB_DATA has no {relative}")
        return folder

    return require

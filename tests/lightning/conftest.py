import importlib
import sys
from pathlib import Path

import pytest

STYLES = Path(__file__).with_name("styles.py").read_text("utf-8")


@pytest.fixture
def styles(user_module):
    """Write styles.py into the user's folder as `mine`, with any further source, and import it."""

    def write(more="", package="pytorch_lightning"):
        if package != "pytorch_lightning":
            pytest.importorskip(package, reason="needs the lightning package")
        user_module(STYLES.replace("import pytorch_lightning as", f"import {package} as") + "\n\n" + more)
        return importlib.import_module("mine")

    yield write
    sys.modules.pop("mine", None)


@pytest.fixture
def own(plan):
    """Check a run of `mine.MODULE` on `mine.DATA`."""

    def check(module, data="Data", *overrides):
        base = ["experiment=lightning", f"experiment._target_=mine.{module}", "trainer.max_epochs=3"]
        return plan(*overrides, base=[*base, f"data._target_=mine.{data}"] if data else base)

    return check

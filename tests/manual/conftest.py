import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def _samples(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("samples"), np.random.default_rng(0)
    x = random.normal(size=(120, 8))
    header = ",".join([*(f"x{i}" for i in range(8)), *"abcde"])
    np.savetxt(folder / "tags.csv", np.c_[x, x[:, :5] > 0], "%g", ",", header=header, comments="")
    np.savetxt(folder / "new_rows.csv", x[:10], "%g", ",", header=header[:23], comments="")
    homes = [
        f"{80 + 20 * size:.0f},{('Ayr', 'Ely')[i % 2]},{300 + 60 * size + 9 * noise:.0f}"
        for i, (size, noise) in enumerate(x[:, :2])
    ]
    (folder / "homes.csv").write_text("\n".join(["size,town,price", *homes]))
    np.savetxt(folder / "points.csv", random.normal(size=(400, 2)), "%g", ",", header="x,y", comments="")
    np.savez(
        folder / "walks.npz",  # Hopper's sizes
        observations=random.normal(size=(100, 11)),
        actions=random.uniform(-1, 1, (100, 3)),
        episode_ends=np.arange(20, 101, 20),
    )
    for i in range(160):
        image = Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8))
        for path in (folder / f"birds/kind{i % 8}/{i}.png", folder / f"my_images/{i}.png"):
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)
    Image.fromarray(np.tri(16, dtype=bool)).save(folder / "mask.png")
    for name in "67":
        shutil.copytree(folder / f"birds/kind{name}", folder / f"more_birds/new{name}")
    page = (Path(__file__).parents[2] / "docs/tuning.md").read_text("utf-8")
    for name, text in re.findall(r"In `(\S+)`[^\n]*\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def own_files(_samples, workspace):
    """The working folder, with each file of a user's that the manual names."""
    shutil.copytree(_samples, workspace, dirs_exist_ok=True)
    return workspace

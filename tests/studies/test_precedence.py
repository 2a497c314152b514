"""Which setting wins among config files, a study's base, columns, rows and cells, and the command line."""

import json
from pathlib import Path

import pytest

from ebmlab.errors import InputError
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.studies.definition import load_study


def cell_config(base=(), column=(), row=(), cell=(), command=(), ratio=None):
    """Return the config of the only cell of a study with these overrides."""
    study = {
        "title": "Own",
        "base": ["experiment=toy", *base],
        "seeds": {"quick": 1},
        "rows": [{"name": "r", "overrides": list(row), "by_column": {"c": list(cell)}}],
        "columns": [{"name": "c", "overrides": list(column), "gradient_ratio": ratio}],
    }
    Path("study").mkdir(exist_ok=True)
    Path("study/own.yaml").write_text(json.dumps(study))
    with search_path("."):
        return load_study("own", command).first_config


@pytest.mark.parametrize(
    ("levels", "beta", "ratio"),
    [
        ({"ratio": 0.01}, 0, 0.01),
        ({"ratio": 0.01, "base": ["beta=1"]}, 0, 0.01),
        ({"ratio": 0.01, "row": ["beta=0"]}, 0, None),
        ({"ratio": 0.01, "row": ["gradient_ratio=0.5"]}, 0, 0.5),
        ({"ratio": 0.01, "cell": ["beta=2"]}, 2, None),
        ({"column": ["beta=1"], "row": ["gradient_ratio=0.5"]}, 0, 0.5),
        ({"row": ["gradient_ratio=0.5"], "cell": ["beta=2"]}, 2, None),
        ({"base": ["gradient_ratio=0.5"], "command": ["beta=3"]}, 3, None),
        ({"base": ["beta=3"], "command": ["gradient_ratio=0.5"]}, 0, 0.5),
    ],
)
def test_the_most_specific_level_decides_beta(workspace, levels, beta, ratio):
    config = cell_config(**levels)
    assert (config["beta"], config["gradient_ratio"]) == (beta, ratio)


@pytest.mark.parametrize(
    ("levels", "cause"),
    [
        ({"ratio": 0.01, "column": ["beta=0"]}, "the column 'c' gives both beta and gradient_ratio"),
        ({"row": ["beta=0", "gradient_ratio=1"]}, "the row 'r' gives both beta and gradient_ratio"),
        ({"command": ["beta=0", "gradient_ratio=1"]}, "both beta and gradient_ratio"),
        ({"ratio": 0.01, "command": ["beta=1"]}, "sets gradient_ratio in its rows or columns"),
        ({"row": ["beta=1"], "command": ["gradient_ratio=1"]}, "sets beta in its rows or columns"),
        ({"base": ["seed=3"]}, "the base sets seed=3"),
        ({"cell": ["seed=3"]}, "a study chooses its seeds"),
        ({"row": ["runs_dir=other"]}, "move it to base"),
        ({"column": ["hydra/launcher=basic"]}, "move it to base"),
        ({"row": ["beta=1,2"]}, "give each value a row"),
        ({"row": ["beta=1", "++beta=2"]}, "both beta=1 and ..beta=2"),
        ({"base": ["sampler=mala", "sampler=hmc"]}, "both sampler=mala and sampler=hmc"),
        ({"row": ["sampler.steps=3"], "command": ["sampler={steps:4}"]}, "sets sampler.steps in its rows"),
        ({"row": ["sampler.steps=3"], "command": ["~sampler"]}, "sets sampler.steps in its rows"),
        (
            {"base": ["regulariser.reading=batch_mean"], "row": ["regulariser=repelling"]},
            "regulariser.reading",
        ),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(workspace, levels, cause):
    with pytest.raises(InputError, match=cause):
        cell_config(**levels)


def test_choosing_an_option_keeps_the_arguments_of_earlier_levels(workspace):
    config = cell_config(base=["sampler.steps=3"], row=["sampler=mala"])
    assert (config["choices"]["sampler"], config["sampler"]["steps"]) == ("mala", 3)


def test_among_config_files_the_later_decides_beta_and_an_override_beats_both(workspace):
    files = {
        "ratio": "defaults: [toy]\ngradient_ratio: 0.5",
        "off": "defaults: [ratio]\nbeta: 0",
        "weight": "defaults: [toy]\nbeta: 2",
        "over": "defaults: [weight]\ngradient_ratio: 0.25",
        "both": "defaults: [toy]\nbeta: 2\ngradient_ratio: 0.5",
    }
    Path("experiment").mkdir()
    for name, text in files.items():
        Path(f"experiment/{name}.yaml").write_text(f"# @package _global_\n{text}")

    def strength(*overrides):
        with search_path("."):
            config = plain(compose(overrides))
        return config["beta"], config["gradient_ratio"]

    assert strength("experiment=ratio") == (0, 0.5)
    assert strength("experiment=off") == (0, None)
    assert strength("experiment=over") == (0, 0.25)
    assert strength("experiment=ratio", "beta=3") == (3, None)
    assert strength("experiment=weight", "gradient_ratio=1") == (0, 1)
    with pytest.raises(InputError, match="experiment/both gives both"):
        strength("experiment=both")

"""A result belongs to the settings, data, files and code that made it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ebmlab
from ebmlab.errors import InputError
from ebmlab.runs.execute import cache_dir, execute

TOY = ("experiment=toy", "evaluation.samples=100")
MINE = (*TOY, "energy=mine")
ENERGY = """
    from pathlib import Path
    from torch import nn
    {}

    class Net(nn.Sequential):
        def __init__(self, weights: Path | None = None, more=None):
            super().__init__(nn.Linear(2, 4), {}, nn.Linear(4, 1))
"""


@pytest.fixture
def write(user_module, workspace):
    """Write a user's files, and forget their modules, as a new command would."""
    (workspace / "energy").mkdir()
    (workspace / "energy/mine.yaml").write_text("_target_: mine.Net")

    def files(**sources):
        for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "blocks", "pack")]:
            del sys.modules[name]
        for name, source in sources.items():
            (workspace / name.replace("_", "/")).parent.mkdir(exist_ok=True)
            user_module(source, name.replace("_", "/"))

    files(mine=ENERGY.format("from blocks import act", "act()"), blocks="from torch.nn import ReLU as act")
    yield files
    files()


@pytest.mark.parametrize(
    "overrides",
    [
        ["beta=0", "sampler.step_size=30.0", "sampler.bounds=[-1.0,1]", "reuse=any_code"],
        ["beta=-0.0", "runs_dir=elsewhere", "data_dir=/nowhere", "logger=wandb", "sampler.backend=torch"],
    ],
)
def test_spelling_and_provenance_are_not_identity(plan, overrides):
    assert plan(*overrides).id == plan().id


@pytest.mark.slow
def test_every_training_setting_is_identity_and_scoring_is_apart(plan):
    changes = ["beta=1e-13", "seed=1", "tag=again", "experiment.steps=13", "loss.alpha=0.2", "energy.width=8"]
    first, rescored = plan(), plan("evaluation.samples=99")
    ids = [first.id, *(plan(change).id for change in [*changes, "regulariser.reading=dataset_sum"])]
    assert len(set(ids)) == len(ids)
    assert (rescored.id, rescored.evaluation != first.evaluation) == (first.id, True)


def test_the_stand_in_is_another_run_than_mnist(plan, real_data):
    assert plan(f"data_dir='{real_data('MNIST')}'", base=()).id != plan(base=()).id


def test_a_folder_name_is_safe_whatever_the_tag(plan):
    run = plan("tag='../a=b, c'", "beta=1e20", base=TOY)
    assert run.name == f"toy_smoke_.._a_b_c_beta1e_20_seed0_swiss_roll_small_mlp_{run.id}"


@pytest.mark.parametrize(
    ("imports", "layer", "file"),
    [
        ("from blocks import act", "act()", "blocks"),
        ("import pack.inner", "pack.inner.act()", "pack_inner"),
        ("from pack import outer", "outer.act()", "pack_inner"),
        ("def late():\n        from pack.inner import act\n        return act()", "late()", "pack_inner"),
        ("def never():\n        import pack.outer", "nn.ReLU()", "pack_inner"),
        ("import importlib", "importlib.import_module('blocks').act()", "blocks"),
        ("import importlib", "importlib.import_module('blo' + 'cks').act()", "blocks"),
        ("from hydra.utils import get_class", "get_class('pack.inner.act')()", "pack_inner"),
    ],
)
def test_an_edit_of_anything_imported_trains_again_and_is_named(plan, write, imports, layer, file):
    relu, outer = "from torch.nn import ReLU as act", "from .inner import act"
    write(mine=ENERGY.format(imports, layer), pack_inner=relu, pack_outer=outer)
    execute(first := plan(base=MINE))
    write(**{file: '"""Said."""\n# why\nfrom torch.nn import (\n    ReLU as act,\n)\n'})
    assert (plan(base=MINE).id, plan(base=MINE).reason) == (first.id, "")
    write(**{file: relu.replace("ReLU", "Tanh")})
    second = plan(base=MINE)
    assert (second.id != first.id, second.is_done(), first.is_done()) == (True, False, True)
    assert f"{file.replace('_', '/')}.py changed" in second.reason


@pytest.mark.parametrize(
    ("installer", "is_direct", "counts"), [("pip", 1, 1), ("pip", 0, 0), ("conda", 1, 0)]
)
def test_an_installed_package_is_the_users_only_if_pip_took_it_from_a_path(
    plan, write, workspace, installer, is_direct, counts
):
    (info := workspace / "site-packages/pack-1.dist-info").mkdir(parents=True)
    for name, text in {"INSTALLER": installer, "RECORD": "pack.py,,", "direct_url.json": "{}"}.items():
        (info / (name if is_direct else name.replace("direct", "other"))).write_text(text)
    (info.parent / "pack.py").write_text("from torch.nn import ReLU as act")
    sys.path.append(str(info.parent))
    write(mine=ENERGY.format("from pack import act", "act()"))
    assert ("pack.py" in plan(base=MINE).code) == counts


def test_cached_features_belong_to_the_extractors_code(plan):
    run = plan()
    edited = replace(run, scoring_code=run.scoring_code | {"ebmlab/metrics/extractors.py": "other"})
    assert "ebmlab/metrics/extractors.py" in run.scoring_code
    assert cache_dir(run) == cache_dir(plan("seed=1", "energy.width=2")) != cache_dir(edited)


def test_a_file_that_nothing_imports_is_free(plan, write):
    first = plan(base=MINE)
    write(pack_inner="x = 1")
    assert plan(base=MINE).id == first.id


@pytest.mark.parametrize(
    ("setting", "file"),
    [("weights={}", "w.npy"), ("weights={}", "w/deep/w.npy"), ("more=[{{a:{}}}]", "w.npy")],
)
def test_a_named_file_counts_by_its_content(plan, write, setting, file):
    def run(folder, values):
        Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
        np.save(Path(folder, file), values)
        return plan("+energy." + setting.format(Path(folder, Path(file).parts[0])), base=MINE)

    execute(first := run("here", [1]))
    assert run("there", [1]).id == first.id
    second = run("here", [2])
    assert (second.id != first.id, "energy." in second.reason) == (True, True)
    assert not plan(
        "+energy." + setting.format(f"here/{Path(file).parts[0]}"), "reuse=any_code", base=MINE
    ).is_done()


def test_a_folder_that_holds_the_runs_cannot_be_an_input(plan, write):
    with pytest.raises(InputError, match="holds runs_dir"):
        plan("+energy.weights=../" + Path.cwd().name, base=MINE)


def test_an_edit_after_the_check_is_not_trained_under_the_old_id(plan, write):
    run = plan(base=MINE)
    write(blocks="from torch.nn import Tanh as act")
    assert "blocks.py changed" in execute(run).message
    assert not run.folder.model.exists()


def test_a_process_that_has_loaded_the_old_code_goes_on_with_it(plan, write, workspace):
    run = plan(base=MINE)
    (workspace / "blocks.py").write_text("from torch.nn import Tanh as act")
    assert execute(run).status == "finished"


def test_any_code_takes_a_finished_run_but_not_one_with_other_settings(plan, write):
    execute(first := plan(base=MINE))
    write(blocks="from torch.nn import Tanh as act")
    taken = plan("reuse=any_code", base=MINE)
    assert (taken.key, taken.is_done(), taken.other_code) == (first.key, True, True)
    for other in ("experiment.steps=7", "data.train=999"):
        assert not plan("reuse=any_code", other, base=MINE).other_code
    rescored = plan("reuse=any_code", "evaluation.grid=30", base=MINE)
    assert "changed since training" in execute(rescored).evaluations[rescored.evaluation].caveats[0]
    write(blocks="from torch.nn import ReLU as act")
    assert not plan("evaluation.grid=30", base=MINE).is_done()


def test_only_any_code_resumes_under_other_code_and_the_mixture_is_neither(
    plan, write, hook, every_step_saved
):
    hook.actions[5] = lambda: 1 / 0
    execute(first := plan(hook.option, base=MINE))
    write(blocks="from torch.nn import Tanh as act")
    assert plan(hook.option, base=MINE).folder != first.folder
    hook.steps.clear()
    assert execute(plan(hook.option, "reuse=any_code", base=MINE)).status == "finished"
    assert (hook.steps, first.folder.read().status) == ([5, 6, 7], "finished")
    for layer in ("Tanh", "ReLU"):
        write(blocks=f"from torch.nn import {layer} as act")
        assert not plan(hook.option, base=MINE).is_done()
        assert plan(hook.option, "reuse=any_code", base=MINE).is_done()


@pytest.mark.slow
def test_edits_of_ebmlabs_own_source(workspace):
    package = shutil.copytree(Path(ebmlab.__file__).parent, workspace / "copy/ebmlab")

    def train(*edits):
        for file, text in edits:
            (package / file).write_text((package / file).read_text("utf-8") + text, "utf-8")
        words = [sys.executable, "-m", "ebmlab", "train", "budget=smoke", "logger=csv", *TOY]
        result = subprocess.run(
            words, env=os.environ | {"PYTHONPATH": "copy"}, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        records = [json.loads(path.read_text()) for path in workspace.glob("runs/*/record.json")]
        return sorted(len(record["evaluations"]) for record in records), result.stderr

    train()
    free = [
        (file, "\nEDITED = 1\n")
        for file in ("reports/report.py", "experiments/continual.py", "cli/__init__.py")
    ]
    header = "sampling/native/csrc/chain.h"
    assert train(*free, ("energies.py", "# why\n"), (header, "/* why */\n// and why\n"))[0] == [1]
    scorings, said = train(("metrics/plane.py", "\nEDITED = 1\n"))
    assert (scorings, "metrics/plane.py" in said) == ([2], True)
    scorings, said = train((header, "#define EDITED 1\n"))
    assert (scorings, header in said) == ([1, 2], True)
    assert "make install" in said or not list(package.rglob("*.so"))

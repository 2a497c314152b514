import itertools
import re
import shutil
from pathlib import Path

import pytest

from ebmlab.runs.config import compose, plain, search_path, shipped_targets
from ebmlab.runs.execute import execute
from ebmlab.store.format2 import upgraded_config
from ebmlab.store.names import group_name, option_name, sweep_group_names

TAGS = ("experiment=multilabel", "data=file", "energy=constant")


@pytest.mark.slow
@pytest.mark.parametrize("group", ["data", "energy"])
def test_each_option_is_known_again_from_its_settings(group):
    with search_path(None):
        configs = {name: plain(compose([f"{group}={name}"])) for name in shipped_targets(group)}
    for name, config in configs.items():
        assert option_name(config, group) == name
        assert option_name(upgraded_config({group: config[group]}), group) == name


def test_a_stand_in_and_a_users_class_go_by_their_own_names(plan, user_module):
    user_module("from ebmlab.energies import MnistEnergy\nclass Deep(MnistEnergy): ...")
    run = plan("energy._target_=mine.Deep", "seed=3", base=())
    assert run.name == f"mnist_smoke_beta0_seed3_scikit-learn_digits_Deep_{run.id}"
    assert re.fullmatch(r"mnist_smoke_beta0_scikit-learn_digits_Deep_\w{6}", run.group)


def toy_config(*overrides):
    with search_path(None):
        return plain(compose(["experiment=toy", "budget=smoke", *overrides]))


def test_only_the_seeds_of_one_setting_share_a_group():
    base = toy_config("beta=1e-9", "regulariser=spread") | {"choices": {"regulariser": "spread"}}

    def group(node=None, **values):
        return group_name(base | ({node: base[node] | values} if node else values), "roll")

    same = [group(seed=1), group(device="cuda:1"), group(runs_dir="other"), group("data", split_seed=1)]
    assert set(same) == {group()}
    different = [
        group(),
        group(beta=1.0000001e-9),
        group(budget="quick"),
        group(pilot=True),
        group(gradient_ratio=0.01),
        group("regulariser", reading="batch_mean"),
        group("experiment", learning_rate=0.5),
        group("evaluation", split="validation"),
        group(tag="x" * 200 + "a"),
        group(tag="x" * 200 + "b"),
    ]
    assert len(set(different)) == len(different)
    assert max(map(len, different)) <= 128
    assert group(gradient_ratio=0.01, beta=3.0) == group(gradient_ratio=0.01)
    assert re.fullmatch(r"toy_smoke_ratio0.01_.*_spread_\w{6}", group(gradient_ratio=0.01))


def test_a_sweeps_groups_allow_for_settings_that_follow_the_seed():
    base = toy_config()

    def job(seed, path, steps):
        nodes = {"data": base["data"] | {"path": path}, "sampler": base["sampler"] | {"steps": steps}}
        return base | nodes | {"seed": seed}, path

    settings = list(itertools.product(["fold{}.csv", "other1.csv", "other2.csv"], [1, 2]))
    jobs = [job(seed, path.format(seed), steps) for seed in (1, 2, 3) for path, steps in settings]
    groups = sweep_group_names(jobs)
    assert len(set(groups)) == len(settings)
    assert groups == groups[: len(settings)] * 3


def test_a_run_keeps_its_folder_when_its_file_is_renamed(plan, small_files):
    Path("tags.npz").rename("a_seed7_$(b).npz")
    execute(first := plan("data.path='a_seed7_$(b).npz'", base=TAGS))
    assert re.fullmatch(r"multilabel_smoke_beta0_seed0_a_seed7_b_.npz_constant_\w{12}", first.name)
    Path("a_seed7_$(b).npz").rename("other.npz")
    again = plan("data.path=other.npz", base=TAGS)
    assert (again.folder, again.is_done()) == (first.folder, True)

    older = shutil.move(first.folder.path, f"runs/multilabel_smoke_beta0_seed0_{first.id}")
    assert plan("data.path=other.npz", base=TAGS).name == Path(older).name

import re
import shutil
from pathlib import Path

import pytest

from ebmlab.runs.config import compose, plain, search_path, shipped_targets
from ebmlab.runs.execute import execute
from ebmlab.store.format2 import upgraded_config
from ebmlab.store.names import option_name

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
    assert run.group == "mnist_smoke_beta0_scikit-learn_digits_Deep"


def test_a_run_keeps_its_folder_when_its_file_is_renamed(plan, small_files):
    Path("tags.npz").rename("a_seed7_$(b).npz")
    execute(first := plan("data.path='a_seed7_$(b).npz'", base=TAGS))
    assert re.fullmatch(r"multilabel_smoke_beta0_seed0_a_seed7_b_.npz_constant_\w{12}", first.name)
    Path("a_seed7_$(b).npz").rename("other.npz")
    again = plan("data.path=other.npz", base=TAGS)
    assert (again.folder, again.is_done()) == (first.folder, True)

    older = shutil.move(first.folder.path, f"runs/multilabel_smoke_beta0_seed0_{first.id}")
    assert plan("data.path=other.npz", base=TAGS).name == Path(older).name

import hashlib
import io
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

from ebmlab.continual import MaskedEnergy, published_trunk
from ebmlab.runs.config import compose, plain, search_path
from ebmlab.runs.execute import execute
from ebmlab.training import checkpoints

OWN = ("experiment=continual", "data=file", "data.path=tints.npz", "experiment.tasks=3")
PUBLISHED = ("experiment.pretraining=published", "energy.channels=16")
pytestmark = pytest.mark.usefixtures("small_files")


@pytest.fixture
def their_trunk(server, monkeypatch):
    """A network with the layer names of Li et al.'s file and random weights, served in place of that file."""
    torch.manual_seed(0)
    blocks = OrderedDict()
    for number, (inputs, outputs) in enumerate([(3, 16), (16, 32), (32, 64), (64, 128), (128, 256)], 1):
        layers = OrderedDict(conv=nn.Conv2d(inputs, outputs, 3, stride=min(number, 2), padding=1))
        if number < 5:
            layers |= {"bn": nn.BatchNorm2d(outputs), "nl": nn.ReLU()}
            for tensor in (layers["bn"].weight, layers["bn"].running_mean, layers["bn"].running_var):
                nn.init.uniform_(tensor, 0.1, 1)
        blocks[f"convLayer{number}"] = nn.Sequential(layers)
    network = nn.Sequential(blocks).eval()
    file = io.BytesIO()
    torch.save({"state": network.state_dict()}, file, _use_new_zipfile_serialization=False)
    server.pages["/trunk"] = file.getvalue()
    monkeypatch.setattr(published_trunk, "URL", f"{server.url}/trunk")
    monkeypatch.setattr(published_trunk, "CHECKSUM", f"sha256:{hashlib.sha256(file.getvalue()).hexdigest()}")
    return network


def test_the_loaded_trunk_computes_what_the_files_network_does(their_trunk):
    energy = MaskedEnergy((3, 32, 32), classes=4, width=32)
    energy.load_trunk(published_trunk.published_trunk(16))
    images = torch.rand(5, 3, 32, 32)
    standardise = energy.trunk.layers[0]
    torch.testing.assert_close(energy.trunk(images), their_trunk(standardise(images)).flatten(1))


@pytest.mark.parametrize("energy", ["masked", "softmax_pretrained"])
def test_a_run_downloads_it_and_needs_no_pretraining(plan, their_trunk, server, energy):
    run = plan(f"energy={energy}", *PUBLISHED, base=OWN)
    assert not run.needs

    server.pages.clear()  # The check has downloaded it, so training must not ask again.
    assert execute(run).status == "finished"
    model = checkpoints.load(run.folder.model)
    assert torch.equal(model["energy"]["trunk.layers.13.weight"], their_trunk.convLayer5.conv.weight)
    assert "the one that Li et al. publish" in model["notes"][0]


def test_a_stored_model_opens_and_goes_on_without_the_file(plan, their_trunk, server):
    first = plan("energy=masked", *PUBLISHED, base=OWN)
    execute(first)
    server.pages.clear()
    Path(torch.hub.get_dir(), "checkpoints", published_trunk.FILE_NAME).unlink()
    second = plan("energy=masked", *PUBLISHED, f"init_from={first.folder.path}", base=OWN)
    assert execute(second).status == "finished"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("energy.channels=16", "EBMLAB_OFFLINE is set"),
        ("energy.channels=8", "has 16 channels, and this energy has 8"),
    ],
)
def test_a_trunk_that_cannot_be_had_is_refused_with_the_alternative(command, workspace, overrides, cause):
    result = command("train budget=smoke energy=masked experiment.pretraining=published", *OWN, overrides)
    assert result.code == 2
    assert cause in result.err
    assert "experiment.pretraining=[]" in result.err
    assert not (workspace / "runs").exists()


def test_another_file_in_its_place_is_refused_and_kept(command):
    path = Path(torch.hub.get_dir(), "checkpoints", published_trunk.FILE_NAME)
    path.parent.mkdir(parents=True)
    path.write_text("<!DOCTYPE html>")  # This is what saving the file's page on GitHub gives.
    result = command("train budget=smoke energy=masked", *OWN, *PUBLISHED)
    assert result.code == 2
    assert "checksum differs" in result.err
    assert path.exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("data=cifar100 budget=paper", "published"),
        ("data=cifar100 budget=paper experiment.pretraining=[]", []),
        ("data=cifar100 budget=paper experiment.pretraining=['seed=1']", ["seed=1"]),
        ("data=cifar100 budget=standard", []),
        ("data=file data.path=tints.npz budget=paper", []),
    ],
)
def test_it_is_the_default_only_for_cifar100_at_the_papers_budget(overrides, expected):
    with search_path(None):
        config = plain(compose(["experiment=continual", "energy=masked", *overrides.split()]))
    assert config["experiment"]["pretraining"] == expected

import gzip
import hashlib
import io
import json
import struct
import zlib

import numpy as np
import pytest
import torch

from ebmlab.data import mnist
from ebmlab.metrics import extractors

STUDY = """
title: Fetched
base: [data.validation=8, evaluation.extractor=inception_softmax, evaluation.samples=8, energy.width=2]
seeds: {smoke: 1}
rows: [{name: plain}]
columns: [{name: FID}]
"""


@pytest.fixture
def words(workspace, server, monkeypatch):
    """A study whose MNIST and Inception are small files on the loopback server."""
    for name, (shape, *_) in dict(mnist.FILES).items():
        array = np.random.default_rng(0).integers(0, 256, (32, *shape[1:]), np.uint8)
        content = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
        server.pages[f"/{name}.gz"] = archive = gzip.compress(content)
        facts = array.shape, hashlib.md5(archive).hexdigest(), zlib.crc32(content)
        monkeypatch.setitem(mnist.FILES, name, facts)
    torch.save({}, weights := io.BytesIO())
    page = f"/net-{hashlib.sha256(weights.getvalue()).hexdigest()[:8]}.pth"
    server.pages[page] = weights.getvalue()
    monkeypatch.setitem(extractors.WEIGHT_URLS, "inception_softmax", server.url + page)
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    monkeypatch.setattr(extractors, "_imagenet_inception", lambda _: network)
    (workspace / "study").mkdir()
    (workspace / "study/own.yaml").write_text(STUDY)
    return f"own -cd . budget=smoke logger=csv data.mirrors=['{server.url}']"


def test_after_a_fetch_the_study_runs_offline(command, workspace, server, words, monkeypatch):
    result = command("fetch", words, "device=cuda:99 hydra/launcher=submitit_slurm")
    assert result.code == 0
    files = [path for path in (workspace / "absent").rglob("*") if path.is_file()]
    assert len(files) == 5
    for path in files:
        assert any(f"In {path.parent}," in line and path.name in line for line in result.out.splitlines())
    assert not (workspace / "runs").exists()

    server.requests.clear()
    monkeypatch.setenv("EBMLAB_OFFLINE", "1")
    assert command("reproduce", words, "hydra/launcher=basic").code == 0
    (record,) = workspace.glob("runs/*/record.json")
    assert (json.loads(record.read_text())["data"]["name"], server.requests) == ("MNIST", [])


@pytest.mark.parametrize(("lost", "cause"), [("/t10k-images", "MNIST needs"), ("/net", "has no weights")])
def test_what_cannot_be_had_is_named_and_no_stand_in_counts(command, server, words, lost, cause):
    server.pages |= {page: 403 for page in server.pages if page.startswith(lost)}
    result = command("fetch", words)
    assert (result.code, cause in result.out, "403" in result.out) == (2, True, True)
    assert "it now runs" not in result.out
    optional = command("fetch", words, "+study.columns.0.optional=true")
    assert (optional.code, "Missing, but optional" in optional.out) == (0, True)

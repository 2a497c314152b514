import gc
import importlib
import os
import shutil
import signal
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ["EBMLAB_OFFLINE"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"
if "EBMLAB_TEST_DEVICE" not in os.environ:  # so that device=auto means the same on every machine
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # as a worker does, or the collection after each run would walk through all of torch


@pytest.fixture(scope="session")
def real_data():
    """Return a function that gives the data folder, or skips the test if it lacks a path."""
    folder = Path(os.environ.get("EBMLAB_DATA", "/nonexistent")).expanduser()

    def require(relative):
        if not (folder / relative).exists():
            pytest.skip(f"real data: $EBMLAB_DATA has no {relative}")
        return folder

    return require


@pytest.fixture
def device():
    """For a test marked `device`."""
    import torch

    chosen = torch.device(os.environ.get("EBMLAB_TEST_DEVICE", "cuda"))
    if not getattr(torch, chosen.type).device_count():
        pytest.skip(f"no {chosen} device")
    return chosen


@pytest.fixture
def online(monkeypatch):
    """Allow downloads, for a test that names only its own loopback server."""
    monkeypatch.setenv("EBMLAB_OFFLINE", "0")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server(online):
    """A loopback server. Put `path -> bytes` or `path -> status` in its `pages`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.server.requests.append(self.path)
            page = self.server.pages.get(self.path, 404)
            self.send_response(page if isinstance(page, int) else 200)
            self.end_headers()
            return page

        def do_GET(self):
            if isinstance(page := self.do_HEAD(), bytes):
                self.wfile.write(page)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as instance:
        instance.pages, instance.requests, instance.url = {}, [], f"http://127.0.0.1:{instance.server_port}"
        threading.Thread(target=instance.serve_forever, args=(0.01,), daemon=True).start()
        yield instance
        instance.shutdown()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty working folder, with no data, no cached weights and no wandb login."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in (
        "EBMLAB_DATA",
        "TORCH_HOME",
        "NETRC",
        "WANDB_CACHE_DIR",
        "WANDB_CONFIG_DIR",
        "WANDB_DATA_DIR",
    ):
        monkeypatch.setenv(name, str(tmp_path / "absent" / name.lower()))
    return tmp_path


@pytest.fixture
def command(workspace, capfd):
    """Run `ebmlab WORDS` in this process, and return its exit code and output."""
    from ebmlab.cli import main

    def run(*words):
        handler = signal.getsignal(signal.SIGTERM)
        try:
            code = main([word for text in words for word in text.split()])
        finally:
            signal.signal(signal.SIGTERM, handler)
        return SimpleNamespace(code=code, **capfd.readouterr()._asdict())

    return run


@pytest.fixture
def plan(workspace):
    """Run a smoke run, by default of mnist on the bundled digits."""
    from ebmlab.runs.checks import Checker
    from ebmlab.runs.config import compose, plain, search_path

    def make(*overrides, base=("data=digits",)):
        with search_path(str(workspace)):
            return Checker().check(plain(compose(["budget=smoke", "logger=csv", *base, *overrides])))

    return make


@pytest.fixture
def user_module(workspace):
    """Write a user's module into the working folder, where `_target_` finds it."""
    sys.path.append(str(workspace))

    def write(source, name="mine"):
        (workspace / f"{name}.py").write_text(textwrap.dedent(source))
        shutil.rmtree(workspace / "__pycache__", ignore_errors=True)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("mine", None)


@pytest.fixture
def hook(user_module):
    """A user's callback. Select it with `hook.option`; it lists `steps`, and does `actions[step]` once."""
    user_module(
        """
        from pytorch_lightning import Callback

        steps, actions, option = [], {}, "+callbacks.hook._target_=hooks.Hook"

        class Hook(Callback):
            def on_train_batch_start(self, trainer, *_):
                steps.append(trainer.fit_loop.total_batch_idx)

            def on_train_batch_end(self, *_):
                actions.pop(steps[-1], lambda: None)()
        """,
        "hooks",
    )
    return importlib.import_module("hooks")


@pytest.fixture
def every_step_saved(monkeypatch):
    monkeypatch.setattr("ebmlab.training.resume.CHECKPOINT_SECONDS", 0)


@pytest.fixture
def small_files(workspace):
    """tints.npz has six classes of images, tags.npz three labels, and walks.npz ten episodes."""
    import numpy as np

    random, labels = np.random.default_rng(0), np.arange(240) % 6
    images = random.integers(200, size=(6, 16, 16, 3))[labels] + random.integers(50, size=(240, 16, 16, 3))
    x_train, x_test = np.split(images.astype("u1"), [180])
    np.savez("tints.npz", x_train=x_train, y_train=labels[:180], x_test=x_test, y_test=labels[180:])
    x = np.random.default_rng(0).normal(size=(300, 12))
    np.savez("tags.npz", X=x, Y=(x[:, :3] > 0).astype(int))
    np.savez("walks.npz", observations=x, actions=np.tanh(x[:, :2]), episode_ends=np.arange(30, 301, 30))


@pytest.fixture
def built(plan):
    """A checked run's config, its data and its untrained module."""
    from ebmlab.runs.ours.fit import load_data, make_experiment

    def build(*overrides, **options):
        config = plan(*overrides, **options).config
        dataset = load_data(config)
        return config, dataset, make_experiment(config, dataset)

    return build


@pytest.fixture
def assert_same_result():
    import torch

    def check(first, second):
        models = [torch.load(run.folder.model, weights_only=True) for run in (first, second)]
        assert exact(models[0]) == exact(models[1])
        assert first.folder.curves.read_text() == second.folder.curves.read_text()
        assert first.folder.read().evaluations == second.folder.read().evaluations

    def exact(value):
        if isinstance(value, dict):
            return {name: exact(item) for name, item in value.items() if name != "loops"}
        return (value.shape, value.numpy().tobytes()) if isinstance(value, torch.Tensor) else repr(value)

    return check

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
    from ebmlab.runs.config import compose, plain, search_path
    from ebmlab.runs.planning import Planner

    def make(*overrides, base=("data=digits",)):
        with search_path(str(workspace)):
            return Planner().plan(plain(compose(["budget=smoke", "logger=csv", *base, *overrides])))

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

"""These tests check the calls around a capture, with the real `torch.cuda.graph` on a mock driver."""

import contextlib
import gc
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from ebmlab.accel.graphs import record_on_cuda


@pytest.fixture
def driver(monkeypatch):
    state = SimpleNamespace(mode=0, capturing=False, spoilt=False, generator_usable=True, replays=0)

    class Stream:
        def wait_stream(self, other):
            self.waited_for = other

    class Switch:
        def __init__(self, stream):
            self.stream = stream

        def __enter__(self):
            self.before, state.stream = state.stream, self.stream

        def __exit__(self, *_):
            state.stream = self.before

    class Graph:
        def capture_begin(self, *_, **__):
            state.capturing, state.spoilt, state.generator_usable = True, False, False

        def capture_end(self):
            state.capturing = False
            if state.spoilt:
                raise RuntimeError("operation failed due to a previous error during capture")
            state.generator_usable = True

        def replay(self):
            state.replays += 1

    state.stream = state.caller = Stream()
    pretend = {
        "CUDAGraph": Graph,
        "Stream": Stream,
        "stream": Switch,
        "device": nullcontext,
        "current_stream": lambda: state.stream,
        "synchronize": lambda: None,
        "get_sync_debug_mode": lambda: state.mode,
        "set_sync_debug_mode": lambda mode: setattr(state, "mode", mode),
    }
    for name, value in pretend.items():
        monkeypatch.setattr(torch.cuda, name, value)
    for name in ("_cuda_clearCublasWorkspaces", "_host_emptyCache"):
        monkeypatch.setattr(torch._C, name, lambda: None, raising=False)
    with contextlib.suppress(ImportError):  # older releases have none
        monkeypatch.setattr("torch.cuda._graph_annotations.maybe_stamp_capture_root", id, raising=False)
    yield state
    assert (state.stream, state.mode, state.generator_usable, gc.isenabled()) == (state.caller, 0, True, True)
    assert state.caller.waited_for is not state.caller


def test_it_warms_up_with_waits_forbidden_and_then_captures_on_the_same_side_stream(driver):
    seen = []

    def work():
        seen.append((driver.stream, driver.mode, driver.capturing, gc.isenabled()))
        return [len(seen)]

    replay = record_on_cuda(work, torch.device("cpu"))
    side = driver.caller.waited_for
    assert seen == [(side, "error", False, True), (side, 0, True, False)]
    assert (side.waited_for, replay(), driver.replays) == (driver.caller, [2], 1)


@pytest.mark.parametrize("in_capture", [False, True])
def test_a_failure_leaves_the_stream_the_generator_and_the_settings_as_they_were(driver, in_capture):
    def work():
        if driver.capturing == in_capture:
            driver.spoilt = True
            raise RuntimeError("a wait")

    with pytest.raises(RuntimeError):
        record_on_cuda(work, torch.device("cpu"))

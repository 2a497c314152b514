"""`ebmlab clean`. It is here for the `store` fixture."""

import os
import shutil

import pytest
from filelock import FileLock

from ebmlab.reports.report import report_all
from ebmlab.store import cleaning


def left(store):
    return {path.parent.name for path in store.path.glob("*/record.json")}


def names(*runs):
    return {run.folder for run in runs}


def age(folder):
    for path in (folder, *folder.iterdir()):
        os.utime(path, (0, 0))


def test_it_lists_sizes_and_deletes_only_when_told_and_the_report_stays_the_same(store, command):
    replaced, laptop = store.runs([1.0, 2.0], beta=9.0), store.runs([3.0, 4.0, 5.0])
    store.study({("r", "c"): replaced})
    store.study({("r", "c"): laptop})
    pilot = store.run(0, 1.0, beta=1e-18)
    store.study({("r", "c"): laptop[:2]}, manifest={"pilots": [pilot]})  # the third seed still counts
    loose = store.run(7, 1.0)
    (store.path / loose.folder / "model.pt").write_bytes(bytes(2_000_000))
    report_all(store.path)
    table, before = store.text("s.csv"), sorted(store.path.rglob("*"))

    out = command("clean").out
    assert sorted(store.path.rglob("*")) == before
    assert f"2.0 MB finished no study {loose.folder} " in " ".join(out.split())
    assert (out.count("an earlier version of s"), "Kept: 4 in a study" in out) == (2, True)
    assert "Deleted 3 runs, 2.0 MB." in command("clean --delete").out
    assert left(store) == names(*laptop, pilot)
    report_all(store.path)
    assert store.text("s.csv") == table
    assert "Nothing to clean" in command("clean").out


def test_what_stays_keeps_all_that_it_builds_on(store, command, workspace):
    needed, first, weights, linked, asked, alone = (store.run(seed, 1.0, beta=1.0) for seed in range(6))
    (workspace / "best").symlink_to(store.path / linked.folder)
    second = store.run(0, 1.0, init_from=f"/moved/{first.folder}/", record={"needs": {"p": needed.folder}})
    kept = [
        store.run(0, 1.0, init_from=f"runs/{second.folder}"),
        store.run(1, 1.0, energy={"files": [f"runs/{weights.folder}/model.pt"]}),
        store.run(2, 1.0, init_from=str(workspace / "best")),
    ]
    store.run(9, 1.0, init_from=f"runs/{alone.folder}")
    store.study({("r", "c"): kept}, base=[f"init_from=runs/{asked.folder}"])
    (store.path / first.folder).rename(store.path / "renamed")
    assert command("clean --delete").code == 0
    assert left(store) == names(*kept, second, needed, weights, linked, asked) | {"renamed"}


def test_a_filter_narrows_it_and_the_rest_keep_their_needs(store, command):
    start, _ = store.runs([1.0, 2.0], beta=1.0)
    tuned = store.run(0, 1.0, init_from=start.folder)
    assert command("clean bta=1 --delete").code == 2
    assert "ebmlab clean runs beta=1 --delete" in command("clean runs beta=1").out
    command("clean beta=1 --delete")
    assert left(store) == names(start, tuned)


def test_a_run_that_is_or_may_be_running_stays(store, command):
    live, elsewhere, dead = (store.run(seed, status="running") for seed in range(3))
    rescored = store.run(3, 1.0)
    with FileLock(store.path / live.folder / "lock"), FileLock(store.path / rescored.folder / "lock"):
        for run in (live, dead, rescored):
            age(store.path / run.folder)
        command("clean --delete")
    assert left(store) == names(live, elsewhere, rescored)


def test_a_run_that_starts_after_the_look_stays(store, command, monkeypatch):
    run = store.run(0, 1.0)
    lock = FileLock(store.path / run.folder / "lock")
    monkeypatch.setattr(cleaning, "_size", lambda _: lock.acquire() and 0)
    assert "Deleted 0 runs" in command("clean --delete").out
    assert left(store) == names(run)
    lock.release()


def test_nothing_outside_the_folder_goes_and_nothing_that_is_no_run(store, other_store, command):
    far, loose, outer, shared = other_store.run(5, 1.0), *store.runs([1.0, 2.0, 3.0])
    other_store.study({("r", "c"): [shared]})
    for folder in ("laptop/runs", f"{outer.folder}/tuned"):
        shutil.copytree(other_store.path, store.path / folder)
    (store.path / far.folder).symlink_to(other_store.path / far.folder)
    (store.path / loose.folder / "link").symlink_to(other_store.path)
    (store.path / "notes").mkdir()
    before = {*other_store.path.rglob("*"), *store.path.rglob("*")}
    command("clean --delete")
    gone = {path for path in before if not os.path.lexists(path)}
    assert gone == {store.path / loose.folder / name for name in ("", "record.json", "link")}


@pytest.mark.parametrize("pattern", ["studies/*.json", "studies/versions/*.json", "*seed0*/record.json"])
@pytest.mark.parametrize("text", ['{"cells": [', '{"format": 99}'])
def test_a_file_that_cannot_be_read_stops_it(store, command, pattern, text):
    runs = store.runs([1.0, 2.0])
    store.study({("r", "c"): runs[:1]})
    (path := next(store.path.glob(pattern))).write_text(text)
    result = command("clean --delete")
    assert (result.code, path.name in result.err, left(store)) == (2, True, names(*runs))

"""Test `ebmlab clean`. This file is here for the `store` fixture."""

import os
import shutil

import pytest
from filelock import FileLock

from ebmlab.reports.report import report_all
from ebmlab.store import cleaning
from ebmlab.store.reservations import Reservations

OUTSIDE_STUDIES = "study="  # This filter selects single runs and plain sweeps.


def left(store):
    return {path.parent.name for path in store.path.glob("*/record.json")}


def names(*runs):
    return {run.folder for run in runs}


def age(folder):
    for path in (folder, *folder.iterdir()):
        os.utime(path, (0, 0))


def decision_on(run, output):
    (line,) = [line for line in output.splitlines() if line.split()[3:4] == [run.folder]]
    return line.partition(run.folder)[2].strip()


def test_without_a_filter_all_that_a_study_or_a_report_shows_stays(store, command):
    replaced = store.runs([1.0, 2.0], beta=9.0)
    store.study({("r", "c"): replaced})
    asked_for = store.runs([3.0, 4.0])
    store.study({("r", "c"): asked_for})
    trial = store.runs([5.0, 6.0], beta=8.0)
    store.study({("r", "c"): trial}, manifest={"command": "ebmlab reproduce s beta=8"})
    finished, diverged = store.runs([1.0, None], beta=7.0)
    failed = store.run(2, status="failed", beta=7.0)
    (store.path / finished.folder / "model.pt").write_bytes(bytes(2_000_000))
    before = sorted(store.path.rglob("*"))

    out = command("clean --delete").out
    assert sorted(store.path.rglob("*")) == before
    assert f"2.0 MB finished {finished.folder}" in " ".join(out.split())
    assert decision_on(replaced[0], out) == "keep: it is in a replaced version of the study s"
    assert decision_on(asked_for[0], out) == decision_on(trial[0], out) == "keep: it is in the study s"
    assert decision_on(finished, out) == decision_on(diverged, out) == "keep: ebmlab report shows its result"
    assert decision_on(failed, out) == "keep: ebmlab report shows that it has no result"


def test_without_a_filter_an_empty_attempt_goes_once_a_later_run_has_its_result(store, command):
    buggy = {"code": {"core.py": "0"}}
    empty, resumable, not_repeated = (store.run(seed, status="failed", record=buggy) for seed in range(3))
    (store.path / resumable.folder / "checkpoints").mkdir()
    (store.path / resumable.folder / "checkpoints/train.pt").touch()
    lost_seed = store.run(0, status="failed", record=buggy, beta=1.0)
    store.run(1, 1.0, record=buggy, beta=1.0)  # Without the lost seed, this row would look better than it is.
    store.runs([1.0, 2.0])
    store.runs([1.0, 2.0], beta=1.0)
    before = left(store)

    out = command("clean").out
    assert left(store) == before
    assert decision_on(empty, out).startswith("may go: it saved nothing")
    assert decision_on(resumable, out) == "keep: the same command would resume it"
    assert decision_on(not_repeated, out) == decision_on(lost_seed, out)
    assert "Deleted 1 run," in command("clean --delete").out
    assert before - left(store) == names(empty)


def test_replaced_runs_go_when_selected_and_the_table_stays_the_same(store, command):
    replaced = store.runs([1.0, 2.0], beta=9.0)
    store.study({("r", "c"): replaced})
    trial = store.runs([1.0, 2.0], beta=8.0)
    store.study({("r", "c"): trial}, manifest={"command": "ebmlab reproduce s beta=8"})
    laptop = store.runs([3.0, 4.0, 5.0])
    store.study({("r", "c"): laptop})
    pilot = store.run(0, 1.0, beta=1e-18)
    store.study({("r", "c"): laptop[:2]}, manifest={"pilots": [pilot]})  # The third seed still counts.
    loose = store.run(7, 1.0)
    report_all(store.path)
    table = store.text("s.csv")

    assert "ebmlab clean --replaced --delete" in command("clean --replaced").out
    assert "Deleted 2 runs" in command("clean --replaced --delete").out
    assert left(store) == names(*laptop, *trial, pilot, loose)
    report_all(store.path)
    assert store.text("s.csv") == table


def test_a_filter_reaches_a_studys_runs_only_if_told_to(store, command):
    asked_for, trial = store.runs([1.0, 2.0]), store.runs([1.0, 2.0], beta=8.0)
    store.study({("r", "c"): asked_for})
    store.study({("r", "c"): trial}, manifest={"command": "ebmlab reproduce s beta=8"})
    command("clean status=finished --delete")
    assert command("clean --in-studies --delete").code == 2
    assert left(store) == names(*asked_for, *trial)
    command("clean beta=8 --in-studies --delete")
    assert left(store) == names(*asked_for)


def test_pilots_stay_as_long_as_a_run_with_a_gradient_ratio_does(store, command):
    pilot = store.run(0, 1.0, beta=1e-100, pilot=True)
    calibrated = store.run(0, 1.0, beta=1e-6, gradient_ratio=0.1)
    plain = store.run(0, 1.0)
    assert decision_on(pilot, command("clean --delete").out) == f"keep: {calibrated.folder} may need it"
    command("clean gradient_ratio=0.1 --delete")
    assert left(store) == names(pilot, plain)
    command("clean --delete")
    assert left(store) == names(plain)


def test_what_a_running_command_has_reserved_stays_even_if_selected(store, command):
    reserved, of_a_killed_command = store.runs([1.0, 2.0])
    (store.path / ".in-use-killed").write_text(f'"{of_a_killed_command.folder}"\n')
    reservations = Reservations()
    reservations.add(store.path, [store.path / reserved.folder])
    out = command("clean status=finished --delete").out
    reservations.close()
    assert decision_on(reserved, out) == "keep: a running command uses it"
    assert {path.name for path in store.path.iterdir()} == names(reserved)


def test_wandbs_links_go_with_their_runs(store, command):
    links = store.path / "wandb"
    for seed, run in enumerate(store.runs([1.0, 2.0])):
        (store.path / run.folder / f"wandb/run-{seed}").mkdir(parents=True)
        links.mkdir(exist_ok=True)
        (links / f"run-{seed}").symlink_to(f"../{run.folder}/wandb/run-{seed}")
    (links / "latest-run").symlink_to("run-1")
    assert "Deleted 1 run," in command("clean seed=1 --delete").out
    assert [link.name for link in links.iterdir()] == ["run-0"]
    assert (links / "run-0").is_dir()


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
    assert command("clean", OUTSIDE_STUDIES, "--delete").code == 0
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
        command("clean", OUTSIDE_STUDIES, "--delete")
    assert left(store) == names(live, elsewhere, rescored)


def test_a_run_that_starts_after_the_look_stays(store, command, monkeypatch):
    run = store.run(0, 1.0)
    lock = FileLock(store.path / run.folder / "lock")
    monkeypatch.setattr(cleaning, "_size", lambda _: lock.acquire() and 0)
    assert "Deleted 0 runs" in command("clean", OUTSIDE_STUDIES, "--delete").out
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
    command("clean", OUTSIDE_STUDIES, "--delete")
    gone = {path for path in before if not os.path.lexists(path)}
    assert gone == {store.path / loose.folder / name for name in ("", "record.json", "link")}


@pytest.mark.parametrize("pattern", ["studies/*.json", "studies/versions/*.json", "*seed0*/record.json"])
@pytest.mark.parametrize("text", ['{"cells": [', '{"format": 99}'])
def test_a_file_that_cannot_be_read_stops_it(store, command, pattern, text):
    runs = store.runs([1.0, 2.0])
    store.study({("r", "c"): runs[:1]})
    (path := next(store.path.glob(pattern))).write_text(text)
    result = command("clean", OUTSIDE_STUDIES, "--delete")
    assert (result.code, path.name in result.err, left(store)) == (2, True, names(*runs))

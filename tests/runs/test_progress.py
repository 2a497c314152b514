"""The time left, against studies that a simulated clock plays through."""

import heapq
import random
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from ebmlab.launch.progress import Pace
from ebmlab.store.records import RunFolder


class Kind(NamedTuple):
    """Seconds. The second half of the steps takes `slowing` times as long as the first."""

    start_up: float
    fitting: float
    scoring: float
    scorer: str = "shared"
    slowing: float = 1
    needs: int | None = None  # the place of another kind
    resumed_at: float = 0  # of its first seed


def study(folder, kinds, seeds, workers, handover=0.1, told=True):
    """Each second's estimate, with the true time left and whether every kind has taken steps for a while."""
    chance, runs, free = random.Random(0), {}, [0.0] * workers
    for seed, (place, kind) in ((seed, entry) for seed in range(seeds) for entry in enumerate(kinds)):
        run = SimpleNamespace(key=(place, seed), kind=kind, folder=RunFolder(folder / f"{place}_{seed}"))
        run.config = {"seed": seed, "beta": 1e-9 * seed + 1, "energy": place, "evaluation": kind.scorer}
        run.needs = {} if kind.needs is None else {"pretraining": runs[kind.needs, 0]}
        run.done = kind.resumed_at * (seed == 0)
        (run.folder.checkpoints if run.done else run.folder.path).mkdir(parents=True)
        run.start, luck = heapq.heappop(free) + handover, chance.uniform(0.93, 1.07)
        run.began = max([run.start, *(need.end for need in run.needs.values())]) + kind.start_up
        run.fitted = run.began + kind.fitting * luck * (1 - run.done)
        run.end = run.fitted + kind.scoring * luck
        heapq.heappush(free, run.end)
        runs[run.key] = run

    now, left = 0, list(runs.values())
    pace = Pace(left, workers if told else None, clock=lambda: now)
    stepping = max(min(runs[place, 0].began + 8, runs[place, 0].end) for place in range(len(kinds)))
    for now in range(1, int(max(free))):
        for run in [run for run in left if run.start <= now]:
            if run.end <= now:
                left.remove(run)
                pace.end(run)
            elif run.began < now < run.fitted:
                spent, turn = (now - run.began) / (run.fitted - run.began), 1 / (1 + run.kind.slowing)
                share = spent / turn / 2 if spent < turn else 1 - (1 - spent) / (1 - turn) / 2
                run.folder.progress.unlink(missing_ok=True)  # or ext4 would flush each write
                run.folder.progress.write_text(str(0.9 * (run.done + (1 - run.done) * share)))
            else:
                run.folder.progress.touch()
        pace.poll()
        yield SimpleNamespace(now=now, said=pace.estimate(), truth=max(free) - now, stepping=now >= stepping)


CHEAP, DEAR = Kind(0.5, 2, 0.5), Kind(2, 300, 1)
STUDIES = {
    "one run": ([Kind(5, 200, 3)], 1, 1),
    "kinds 100 times apart": ([CHEAP, DEAR, CHEAP._replace(fitting=20)], 3, 2),
    "the dear kind first, in one process": ([DEAR, CHEAP], 2, 1),
    "a tail with idle workers": ([CHEAP, CHEAP, DEAR], 5, 4),
    "more workers than runs": ([CHEAP, DEAR], 2, 16),
    "long start-ups": ([Kind(40, 10, 1), Kind(40, 60, 1)], 4, 2),
    "scoring that takes most of the time": ([Kind(1, 10, 90), Kind(1, 120, 90)], 3, 2),
    "baselines that take no steps": ([Kind(30, 0, 0, "own"), Kind(0.3, 0, 0, "own"), Kind(1, 100, 3)], 4, 2),
    "resumed runs": ([DEAR._replace(resumed_at=0.8), Kind(2, 100, 1, resumed_at=0.5)], 2, 2),
    "runs that wait for another": ([Kind(2, 200, 1), Kind(2, 30, 1, needs=0)], 3, 2),
    "very short runs": ([Kind(0.1, 0.2, 0.1), Kind(0.2, 3, 0.3)], 40, 2),
}


def errors(moments):
    """Shares of the true time, but for the last seconds, when a poll's delay is as long as what is left."""
    found = [abs(m.said.seconds / m.truth - 1) for m in moments if m.truth > 15]
    assert len(found) > 30
    return found


@pytest.mark.parametrize("name", STUDIES)
def test_it_is_within_30_percent_once_each_kind_has_taken_steps(tmp_path, name):
    moments = [moment for moment in study(tmp_path, *STUDIES[name]) if moment.stepping]
    if name == "scoring that takes most of the time":  # which nothing foretells
        assert all("not yet measured: scoring" in str(m.said) for m in moments if m.now < 90)
        moments = [moment for moment in moments if moment.now > 110]
    assert max(errors(moments)) < 0.3


def test_on_a_cluster_it_finds_the_workers_and_the_wait_for_each_job(tmp_path):
    moments = study(tmp_path, [Kind(2, 20, 1), Kind(2, 40, 1)], 10, workers=3, handover=30, told=False)
    assert max(errors([moment for moment in moments if moment.now > 90])) < 0.3


def test_a_finished_run_shows_how_the_pace_of_its_kind_changes(tmp_path):
    moments = study(tmp_path, [Kind(1, 100, 1, slowing=9)], 3, workers=1)
    assert max(errors([moment for moment in moments if moment.now > 110])) < 0.3


def test_it_says_how_many_runs_are_of_a_kind_that_it_has_not_measured(tmp_path):
    moments = list(study(tmp_path, [Kind(1, 30, 1), Kind(1, 60, 1)], 3, workers=1))
    assert moments[0].said is None
    assert "not yet measured: 3 of the runs" in str(moments[20].said)
    assert "not yet" not in str(moments[50].said)

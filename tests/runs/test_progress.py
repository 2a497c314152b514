from types import SimpleNamespace

import pytest

from ebmlab.records import RunFolder
from ebmlab.runs import progress

RUN_SECONDS = 1000


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def stopped_at(share, path):
    folder = RunFolder(path)
    (folder.checkpoints if share else path).mkdir(parents=True)
    return SimpleNamespace(key=path.name, folder=folder)


@pytest.mark.parametrize("shares", [(0, 0), (0.5, 0.5), (0, 0.8), (0.8, 0)])
def test_the_estimate_counts_only_the_work_done_since_the_start(shares, clock, tmp_path):
    """Two workers, of which the second starts two seconds after the first."""
    plans = [stopped_at(share, tmp_path / str(i)) for i, share in enumerate(shares)]
    pace = progress.Pace(plans)
    for clock.now in range(1, 60):
        for plan, share, start in zip(plans, shares, (0, 2), strict=True):
            if clock.now > start:
                plan.folder.progress.write_text(str(share + (clock.now - start) / RUN_SECONDS))
        left = len(plans) - pace.poll()
    assert pace.seconds_left() == pytest.approx(left * RUN_SECONDS / 2, rel=0.05)


@pytest.mark.parametrize(("share", "seconds"), [(0, 20), (0.999, None)])
def test_a_run_that_ends_between_two_polls_is_work_unless_it_was_resumed(share, seconds, clock, tmp_path):
    plans = [stopped_at(at, tmp_path / str(i)) for i, at in enumerate((0, share, 0))]
    pace = progress.Pace(plans)
    for clock.now, plan in ((20, plans[0]), (40, plans[1])):
        pace.end(plan)
        pace.poll()
    assert pace.seconds_left() == seconds

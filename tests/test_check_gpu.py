"""How scripts/check_gpu.py stops, resumes and reports, with made-up stages."""

import re

import pytest

from scripts import check_gpu
from scripts.check_gpu import Stage, run_stages


@pytest.fixture
def check(tmp_path):
    def stage(name, code, study=""):
        return Stage(name, ["-c", f"open(r'{tmp_path}/calls', 'a').write('{name}'); {code}"], study)

    def run(*stages, minutes=10):
        plan = [stage(*given) for given in stages]
        code = run_stages(plan, "cpu", "smoke", tmp_path / "out", tmp_path / "work", minutes)
        return code, (tmp_path / "calls").read_text(), (tmp_path / "out/report.md").read_text()

    return run


def test_it_stops_cleanly_in_time_and_the_next_call_goes_on(check, tmp_path):
    slow = f"import os, time; os.path.exists(r'{tmp_path}/quick') or time.sleep(600)"
    stages = ("a", "print('first')"), ("b", slow), ("c", "")
    code, calls, report = check(*stages, minutes=(check_gpu.GRACE_SECONDS + 3) / 60)
    assert (code, calls, "| b | stopped" in report, "| c | not begun" in report) == (0, "ab", True, True)
    (tmp_path / "quick").touch()
    code, calls, report = check(*stages)
    assert (code, calls, report.count("passed"), "first" in report) == (0, "abbc", 3, True)


def test_a_failure_is_shown_and_tried_again_and_no_table_follows_it(check):
    stages = ("a", "raise SystemExit('the cause')"), ("b", ""), ("c", "", "table1")
    assert check(*stages)[:2] == (1, "ab")
    code, calls, report = check(*stages)
    assert (code, calls, "the cause" in report) == (1, "aba", True)


def test_a_failure_is_kept_whole_until_the_next_call(check, tmp_path):
    check(("a", "print('the cause' + 100 * '\\nmore'); raise SystemExit(1)"), ("b", ""))
    assert "the cause" in (tmp_path / "out/failures.log").read_text()
    check(("a", ""))
    assert not (tmp_path / "out/failures.log").exists()


def test_every_test_that_needs_the_device_is_in_a_stage():
    words = [word for stage in check_gpu.stages("cuda", "paper", check_gpu.ROOT, []) for word in stage.words]
    tests = check_gpu.ROOT / "tests"
    marked = [path for path in tests.rglob("*.py") if re.search(r"mark\.device\b", path.read_text("utf-8"))]
    assert marked
    for path in marked:
        assert any(path.is_relative_to(check_gpu.ROOT / word) for word in words if word.startswith("tests/"))

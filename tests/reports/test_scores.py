"""Test `ebmlab.verdict` and `ebmlab verdict`, on anyone's numbers."""

import doctest
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import ebmlab
from ebmlab.errors import InputError
from ebmlab.reports.directions import direction_from_name

A, B = [0.81, 0.83, 0.80, 0.82], [0.85, 0.88, 0.83, 0.865]
LINES = [
    ("method", "seed", "score"),
    *((m, str(s), str(x)) for m, xs in (("A", A), ("B", B)) for s, x in enumerate(xs)),
]
CLEAN = "".join(",".join(line) + "\n" for line in LINES)


@pytest.fixture
def judged(command, workspace):
    def run(text, words=""):
        (workspace / "scores.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        result = command("verdict scores.csv --baseline A --candidate B --planned 4", words)
        return result.code, " ".join((result.out + result.err).split())

    return run


@pytest.mark.parametrize("kind", [list, np.array, iter])
def test_the_planned_interval_is_the_paired_t_interval_at_most_of_the_error(kind):
    found = ebmlab.verdict(kind(A), kind(B), planned=4)
    assert (found.verdict, found.effect) == ("supported", pytest.approx(np.mean(B) - np.mean(A)))
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(B, A).confidence_interval(0.965))


def test_the_manuals_example():
    page = Path(__file__).parents[2] / "docs/reports.md"
    assert doctest.testfile(str(page), module_relative=False, encoding="utf-8") == (0, 3)


def test_the_claim_and_the_direction_decide_the_word():
    assert ebmlab.verdict(A, B, claimed=0.5).verdict == "smaller than claimed"
    assert ebmlab.verdict(A, B, better="lower").verdict == "contradicted"
    assert ebmlab.verdict(A, [0.9, 0.7, 0.8, 0.85]).verdict == "inconclusive"
    assert ebmlab.verdict(A, [*B[:3], math.nan]).verdict == "diverged"
    assert ebmlab.verdict(A, [*B[:3], None]).verdict == "failed"
    assert ebmlab.verdict(A[:1], B[:1]).verdict == "not tested"


@pytest.mark.parametrize("kind", [np.float64, np.float32])
@pytest.mark.parametrize("gain", [0, 0.001, 0.1])
def test_equal_differences_give_no_verdict_however_they_were_rounded(kind, gain):
    found = ebmlab.verdict(kind(A), kind(np.add(A, gain)), planned=4)
    assert (found.verdict, found.low, found.high) == ("not tested", -math.inf, math.inf)


@pytest.mark.parametrize(("scale", "shift"), [(1e-20, 0), (1e20, 0), (1, 1e9)])
def test_a_verdict_does_not_depend_on_the_unit(scale, shift):
    found = ebmlab.verdict(*(scale * np.array(scores) + shift for scores in (A, B)))
    assert found.low / scale == pytest.approx(ebmlab.verdict(A, B).low, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"candidate": B[:3]}, "4 and candidate has 3"),
        ({"candidate": "1234"}, "sequence of numbers"),
        ({"candidate": [B, B, B, B]}, "sequence of numbers"),
        ({"candidate": dict(enumerate(B))}, "sequence of numbers"),
        ({"better": "max"}, "better"),
        ({"claimed": -1}, "claimed"),
        ({"claimed": math.nan}, "claimed"),
        ({"claimed": "1"}, "claimed"),
        ({"margin": -1}, "margin"),
        ({"margin": math.inf}, "margin"),
        ({"claimed": 1, "margin": 1}, "margin must be less than claimed"),
        ({"planned": 1}, "planned"),
        ({"planned": 3.5}, "planned"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        ebmlab.verdict(**{"baseline": A, "candidate": B} | arguments)


def test_the_command_gives_the_functions_verdict(judged):
    found, (code, text) = ebmlab.verdict(A, B, planned=4), judged(CLEAN)
    assert code == 0
    assert "Supported" in text
    low, high = map(float, re.search(r"interval (\S+) to (\S+); 4 pairs", text).groups())
    assert (low, high) == pytest.approx((found.low, found.high), abs=(found.high - found.low) / 40)
    assert "Contradicted" in judged(CLEAN, "--better lower")[1]
    assert "Smaller than claimed" in judged(CLEAN, "--claimed 0.5 --margin 0")[1]
    assert "provisional, as 4 pairs could miss a failure in up to 53% of seeds" in text
    assert "Negligible: the whole interval is within ±0.5, the given" in judged(CLEAN, "--margin 0.5")[1]
    assert "Negligible: the whole interval is within ±0.5, a tenth" in judged(CLEAN, "--claimed 5")[1]
    assert judged(CLEAN, "--claimed 1 --margin 2")[0] == 2


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "sep=:\n" + CLEAN.replace(",", ":"),
        "Lab 1; Lab 2\n" * 30 + CLEAN,
        CLEAN.replace(",", " , ").replace("method", "Method"),
        "My results\n\n" + CLEAN.replace("\nB", "\n,,\nB") + "C,0,1\n\n",
        CLEAN.replace("B,1,", "B,1.0,"),
        "".join(",".join(line) + "\n" for line in (LINES[0], *LINES[:4:-1], *LINES[1:5])),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_verdict(judged, text):
    assert judged(text) == judged(CLEAN)


@pytest.mark.parametrize("scores", [("1,081.5", "1,200"), ("1.081,5", "1.200"), ("1\xa0081,5", "1 200")])
def test_thousands_are_read_where_the_column_shows_how(judged, scores):
    table = "method;seed;score\nA;0;0\nA;1;0\nB;0;{}\nB;1;{}\n"
    assert judged(table.format(*scores)) == judged(table.format(1081.5, 1200))
    assert judged(table.format("1,081", "1,200"))[0] == 2


def test_decimal_settles_scores_that_have_two_readings(judged):
    table = "method;seed;score\nA;0;0\nA;1;0\nB;0;{}\nB;1;{}\n"
    ambiguous = table.format("1.081", "1.200")
    assert "--decimal" in judged(ambiguous)[1]
    assert judged(ambiguous, "--decimal ,") == judged(table.format(1081, 1200))
    assert judged(ambiguous, "--decimal .") == judged(table.format("1.0810", "1.2"))
    assert judged(ambiguous + "C;0;0,5\n") == judged(table.format(1081, 1200))


@pytest.mark.parametrize(
    ("cell", "word"), [("NaN", "Diverged"), ("inf", "Diverged"), ("?", "Failed"), ("None", "Failed")]
)
def test_a_missing_score_is_a_failed_seed_and_nan_a_diverged_one(judged, cell, word):
    assert f"{word}: no finite score for B, seed 1" in judged(CLEAN.replace("0.88", cell))[1]


def test_the_direction_comes_from_the_name_or_is_asked_for(judged):
    def with_name(name, words=""):
        return judged(CLEAN.replace("score", name), f"--score {name} {words}")

    assert "lower is better? Contradicted" in with_name("val/loss")[1]
    assert "higher is better? Supported" in with_name("val/loss", "--better higher")[1]
    assert "higher is better? Supported" in with_name("Score")[1]
    code, message = with_name("energy")
    assert (code, "--better" in message) == (2, True)
    assert "Contradicted" in with_name("energy", "--better lower")[1]


@pytest.mark.parametrize(
    ("better", "names"),
    [
        ("lower", "loss val/loss Loss/val val_loss_epoch valLoss FID fid50k fid_score top1_err error_rate"),
        ("lower", "dice_loss test_rmse test/loss_mean loss2 WER(%)"),
        (
            "higher",
            "acc top1_acc acc_top5 acc@1 val/acc_step F1 f1_macro mAP@0.5 mIoU testAccuracy R2 best_acc",
        ),
        (None, "energy score anomaly_score loss_weight loss/dice neg_loss -loss 1-acc acc_std std_acc val 7"),
        (None, "delta_loss acc_drop best_acc_epoch learning_rate glossary best error_reduction_rate"),
    ],
)
def test_which_names_have_a_clear_direction(better, names):
    found = {name: direction_from_name(name) for name in names.split()}
    assert found == dict.fromkeys(names.split(), better)


def test_a_wandb_export_names_its_columns_and_a_crashed_run_counts(judged):
    header = '"Name","State","model","config.seed","test/acc"\n'
    export = header + "".join(f'"r","finished","{m}","{s}","{x}"\n' for m, s, x in LINES[1:])
    words = "--method model --seed config.seed --score test/acc"
    assert judged(export, words)[1] == judged(CLEAN)[1].replace("score", "test/acc")
    for lost in (export.replace('"finished","B","2"', '"crashed","B","2"'), export.replace('"0.88"', '""')):
        assert "Failed: no finite score for B, seed" in judged(lost, words)[1]
    assert judged(export.replace('"finished","B","2"', '"running","B","2"'), words)[0] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("B,2,0.83\n", ""), "B lacks seed 2"),
        (CLEAN.replace("A,0,0.81\n", ""), "A lacks seed 0"),
        (CLEAN + "B,2,0.9\n", "line 10: B has seed 2 again, after line 8"),
        (CLEAN.replace("B,2", "B,"), "line 8: B has no seed"),
        (CLEAN.replace("B", "C"), "The methods: A, C"),
        (CLEAN.replace("score", "acc"), "no column 'score'"),
        (CLEAN.replace("score", "score,score"), "two columns"),
        (CLEAN.replace("0.88", "0,88"), "line 7 has more cells"),
        (CLEAN.replace("0.88", "88%"), "line 7"),
        (CLEAN.replace("0.88", '"0,88"'), "line 7"),
        (CLEAN.replace("0.88", "0_88"), "line 7"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("", "is empty"),
    ],
)
def test_what_is_missing_repeated_or_ambiguous_is_named(judged, text, cause):
    code, message = judged(text)
    assert (code, cause in message) == (2, True), message


def test_a_verdict_imports_no_torch_and_the_help_not_even_numpy(tmp_path):
    (tmp_path / "scores.csv").write_text(CLEAN)
    program = (
        "import sys, ebmlab, ebmlab.cli; assert 'numpy' not in sys.modules; ebmlab.verdict([1, 2], [2, 4]);"
        "assert ebmlab.cli.main('verdict scores.csv --baseline A --candidate B'.split()) == 0;"
        "assert not {'torch', 'hydra', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)

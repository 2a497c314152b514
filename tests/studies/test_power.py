"""Power is checked against SciPy's noncentral t, and against studies simulated from their raw scores."""

import math
import statistics
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import ebmlab
from ebmlab.reports.statistics import Effect, decide
from ebmlab.store.archive import Archive
from ebmlab.store.manifests import Manifest, RunReference
from ebmlab.store.records import RunFolder
from ebmlab.studies import spreads
from ebmlab.studies.power import Design, detectable_effect, out_of_reach, power, seeds_needed
from ebmlab.studies.spreads import Spread, best_spread
from scripts.spreads import RECORDS, current_table

STUDIES = 2000
TOLERANCE = 0.035  # four standard errors of a share of 0.8 in that many studies


def supported_share(effect, sd, seeds, planned):
    """Judge simulated scores, whose differences have this SD, with the public function."""
    random = np.random.default_rng(1)
    supported = 0
    for _ in range(STUDIES):
        baseline = random.normal(40, 5, seeds)
        candidate = baseline + random.normal(effect, sd, seeds)
        supported += ebmlab.verdict(baseline, candidate, effect, planned).verdict.startswith("supported")
    return supported / STUDIES


@pytest.mark.parametrize(("seeds", "planned"), [(3, 3), (10, 10), (6, 3), (4, 10), (8, None)])
def test_the_detectable_effect_is_supported_in_four_studies_of_five(seeds, planned):
    effect = detectable_effect(Spread(pairs=6, sd=3.93), Design(seeds, planned))
    assert supported_share(effect, 3.93, seeds, planned) == pytest.approx(0.8, abs=TOLERANCE)


@pytest.mark.parametrize("keep_plan", [False, True])
def test_the_needed_seeds_support_a_true_claim_in_four_studies_of_five(keep_plan):
    seeds = seeds_needed(1.49, Spread(pairs=12, sd=3.93), Design(3, 3), keep_plan)
    assert seeds > 57  # which a plain t test needs
    share = supported_share(1.49, 3.93, seeds, 3 if keep_plan else seeds)
    assert share == pytest.approx(0.8, abs=TOLERANCE)


@pytest.mark.parametrize(("seeds", "family"), [(3, 1), (10, 1), (57, 1), (10, 4)])
def test_a_sweep_has_the_power_of_a_t_test_with_bonferronis_correction(seeds, family):
    critical = stats.t.isf(0.025 / family, seeds - 1)
    expected = stats.nct.sf(critical, seeds - 1, 1.49 / 3.93 * math.sqrt(seeds))
    assert power(1.49, Spread(12, 3.93), Design(seeds, family=family)) == pytest.approx(expected, abs=0.01)


def test_a_placebo_lowers_the_power_as_it_does_in_simulated_studies():
    spread = Spread(pairs=3, sd=math.sqrt(2))
    effect = detectable_effect(spread, Design(4, 4, placebo=True))
    assert effect > 1.1 * detectable_effect(spread, Design(4, 4))
    supported = 0
    for ours, baseline, placebo in np.random.default_rng(2).normal(size=(STUDIES, 3, 4)):
        gain, over_placebo = (Effect.of(ours + effect - other, other) for other in (baseline, placebo))
        supported += decide(gain, effect, 4, over_placebo).verdict.startswith("supported")
    assert supported / STUDIES == pytest.approx(0.8, abs=TOLERANCE)


def test_the_test_sets_luck_counts_as_it_does_in_simulated_studies():
    seeds, rows = 8, 100
    spread = Spread(pairs=3, sd=0.2, row_error=1 / math.sqrt(rows), rows=rows)
    effect = detectable_effect(spread, Design(seeds, seeds))
    random, supported = np.random.default_rng(3), 0
    for _ in range(STUDIES):
        table = effect + random.normal(0, 0.2, (seeds, 1)) + random.normal(0, 1, rows)
        gain = Effect.of(table.mean(1), np.ones(seeds), by_row=(table, np.ones_like(table)))
        supported += decide(gain, effect, seeds).verdict.startswith("supported")
    assert supported / STUDIES == pytest.approx(0.8, abs=TOLERANCE)
    assert seeds_needed(0.15, spread, Design(seeds, seeds)) is None


def test_cross_validation_counts_as_it_does_in_simulated_studies():
    spread = Spread(pairs=3, sd=1.0, folds=5)
    effect = detectable_effect(spread, Design(3, 3))
    random, supported = np.random.default_rng(4), 0
    for _ in range(STUDIES):
        # Nadeau and Bengio's model: all folds share the data set's luck, whose variance is 1 / (folds - 1).
        table = effect + random.normal(0, 0.5) + random.normal(0, 1, (3, 5))
        supported += decide(Effect.of_folds(table, np.ones((3, 5))), effect, 3).verdict.startswith(
            "supported"
        )
    assert supported / STUDIES == pytest.approx(0.8, abs=TOLERANCE)


def test_one_seed_detects_nothing():
    assert detectable_effect(Spread(3, 1.0), Design(1)) == math.inf
    assert power(100, Spread(3, 1.0), Design(1)) == 0


def test_the_shipped_spreads_are_those_of_the_published_records():
    assert spreads.PUBLISHED.read_text("utf-8") == current_table(), "run `python -m scripts.spreads`"


@pytest.fixture
def cifar():
    """The published study of the CIFAR-10 claim, with six seeds under a plan of three."""
    return Manifest.read(RECORDS / "studies" / "table2-cell-paper.json")


def test_a_published_spread_is_the_sd_of_the_published_differences(cifar, tmp_path):
    def accuracies(row):
        (cell,) = (cell for cell in cifar.cells if (cell.row, cell.column) == (row, "Aware CIFAR-10"))
        return [RunFolder(RECORDS / run.folder).read().metrics["accuracy"] for run in cell.runs]

    (claim,) = cifar.study.claims
    spread = best_spread(cifar, claim, Archive(tmp_path))
    assert (spread.pairs, spread.source) == (6, spreads.PUBLISHED_RUNS)
    differences = np.subtract(accuracies(claim.row), accuracies(claim.baseline))
    assert spread.sd == pytest.approx(statistics.stdev(differences), rel=1e-3)


@pytest.mark.parametrize(
    "change", [{"name": "mine"}, {"budget": "quick"}, {"changes": ["experiment.tasks=2 (5)"]}]
)
def test_a_published_spread_applies_to_no_other_settings(cifar, tmp_path, change):
    other = cifar.model_copy(update=change)
    assert best_spread(other, other.study.claims[0], Archive(tmp_path)) is None
    assert out_of_reach(other, tmp_path) == []


def test_only_a_claim_that_is_out_of_reach_and_still_to_be_run_gets_a_warning(cifar, tmp_path):
    (line,) = out_of_reach(cifar, tmp_path / "absent")
    assert "6 seeds have a" in line
    assert "a gain of 1.49 for β = 1e-12 against EBM" in line
    assert "6 pairs of ebmlab's published runs" in line
    assert not (tmp_path / "absent").exists()
    assert out_of_reach(cifar, RECORDS) == []
    cifar.study.claims[0].by = 20
    assert out_of_reach(cifar, tmp_path) == []


def test_an_earlier_version_of_a_study_gives_its_spread_under_other_names_and_seeds(cifar):
    renamed = Manifest.model_validate_json(cifar.model_dump_json().replace('"EBM"', '"Baseline"'))
    for cell in renamed.cells:
        cell.runs = [RunReference(seed=seed, folder=f"new_{seed}", evaluation="") for seed in (50, 51)]
    spread = best_spread(renamed, renamed.study.claims[0], Archive(RECORDS))
    assert (spread.pairs, spread.source) == (6, spreads.OWN_RUNS)


def test_a_beta_that_cannot_act_is_out_of_reach_although_its_rows_hardly_differ(tmp_path):
    (line,) = out_of_reach(Manifest.read(RECORDS / "studies" / "table1-standard.json"), tmp_path)
    assert "β cannot act for β = 1e-13 against EBM" in line


def test_power_imports_no_torch():
    script = "import sys, ebmlab.studies.power; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0

import numpy as np
import pytest
import torch

from ebmlab.experiments.structured.search import SearchLearner
from ebmlab.records import read_curve
from ebmlab.runs import checkpoints, driver
from ebmlab.runs.execute import execute
from ebmlab.runs.planning import load_data, make_setup
from ebmlab.runs.settings import Settings

TAGS = ("experiment=multilabel", "data=file", "data.path=tags.npz")
WALKS = ("experiment=imitation", "data=file", "data.path=walks.npz")


@pytest.fixture(autouse=True)
def own_files(workspace):
    x = np.random.default_rng(0).normal(size=(300, 12))
    np.savez("tags.npz", X=x, Y=(x[:, :3] > 0).astype(int))
    np.savez("walks.npz", observations=x, actions=np.tanh(x[:, :2]), episode_ends=np.arange(30, 301, 30))


@pytest.mark.parametrize("energy", ["linear", "unary", "pairwise", "spen", "concave_spen"])
@pytest.mark.parametrize("loss", ["fenchel_young", "perceptron", "energy", "cross_entropy"])
def test_every_energy_trains_with_every_loss(plan, energy, loss):
    run = plan(f"energy={energy}", f"loss={loss}", base=TAGS)
    record = execute(run)
    assert record.metrics.keys() == run.metrics.keys()
    rows = np.load(run.folder.example_scores(run.evaluation, "accuracy"))
    assert (len(rows), rows.mean()) == (60, pytest.approx(record.metrics["accuracy"]))


@pytest.mark.parametrize(
    ("energy", "low", "high"), [("constant", 30, 65), ("logistic_regression", 90, 100), ("pairwise", 90, 100)]
)
def test_learners_learn_and_the_constant_does_not(plan, energy, low, high):
    run = plan(f"energy={energy}", "experiment.steps=100", "experiment.learning_rates=[0.05]", base=TAGS)
    assert low <= execute(run).metrics["accuracy"] <= high


def test_the_driver_resumes_across_the_selection_and_equals_the_plain_loop(plan, monkeypatch):
    # The second rate blows its copies up, which must cost neither the run nor its checkpoints.
    run = plan("experiment.learning_rates=[0.01,1e30]", "beta=1e-6", base=TAGS)
    settings = Settings.of(run.config)
    expected = settings.experiment.build_search(make_setup(settings, load_data(settings))).fit().state_dict()
    crashes = [13, 10, 6]

    def crash(_, step):
        if crashes and step == crashes[-1]:
            raise RuntimeError(crashes.pop())

    monkeypatch.setattr(driver, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(SearchLearner, "after_step", crash)
    assert [execute(run).status for _ in range(4)] == ["failed"] * 3 + ["finished"]
    torch.testing.assert_close(checkpoints.load(run.folder.model)["energy"], expected, rtol=0, atol=0)
    assert min(read_curve(run.folder.curves, "gradient_ratio").values()) > 0


def test_test_labels_play_no_part_in_fitting(plan):
    run = plan(base=TAGS)
    settings = Settings.of(run.config)
    data = load_data(settings)
    data.x_test[:] = data.y_test[:] = np.nan
    blind = settings.experiment.build_search(make_setup(settings, data)).fit().state_dict()
    execute(run)
    torch.testing.assert_close(checkpoints.load(run.folder.model)["energy"], blind, rtol=0, atol=0)


def test_an_edited_file_is_a_new_run_and_a_moved_one_is_not(plan, workspace):
    first = plan(base=TAGS).id
    (workspace / "tags.npz").rename("moved.npz")
    np.savez("tags.npz", X=np.eye(20), Y=np.eye(20, 2))
    assert plan("data.path=moved.npz", base=TAGS).id == first != plan(base=TAGS).id


def test_cloning_beats_the_mean_action_and_chooses_on_the_validation_episodes(plan):
    run = plan("experiment.steps=100", "experiment.l2_penalties=[10,1e-4]", base=WALKS)
    metrics = execute(run).metrics
    assert metrics["l2"] == 1e-4
    assert metrics["action_error"] < 0.1  # the mean action's is about 0.3

    settings = Settings.of(run.config)
    setup = make_setup(settings, load_data(settings))
    setup.data.y_validation[:] = 0.5  # now the crushed model is the better one
    search = settings.experiment.build_search(setup)
    search.fit()
    assert search.best[1] == 10


def test_rollouts_score_a_trained_run_again(plan):
    pytest.importorskip("mujoco")
    sizes = ("data.demonstrations=2", "data.validation_episodes=1", "data.test_episodes=1")
    reacher = ("experiment=imitation", "data=reacher_scripted", *sizes)
    offline, rolled = plan(base=reacher), plan("evaluation.rollouts=true", base=reacher)
    assert offline.id == rolled.id
    assert "return" not in execute(offline).metrics
    assert -60 < execute(rolled).metrics["return"] < 0


@pytest.mark.parametrize(
    ("base", "overrides", "cause"),
    [
        (TAGS, "energy=constant beta=1", "would be ignored"),
        (TAGS, "energy=extra_trees loss=perceptron", "would be ignored"),
        (TAGS, "sampler=langevin", "uses no sampler"),
        (TAGS, "energy=mnist_cnn", "Choose one of: concave_spen, constant"),
        (TAGS, "energy=linear beta=1", "no learnt features"),
        (TAGS, "data.path=absent.csv", "absent.csv"),
        (TAGS[:2], "", "data.path"),
        (WALKS, "evaluation.rollouts=true", "data.environment"),
        (("data=digits",), "energy=pairwise", "'structured energy'; mnist needs 'energy'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(command, base, overrides, cause):
    result = command("train budget=smoke", *base, overrides)
    assert result.code == 2
    assert cause in result.err


def test_a_runaway_of_the_regulariser_is_recorded_as_diverged(plan):
    run = plan("beta=1", "experiment.learning_rates=[10]", "experiment.steps=200", base=TAGS)
    assert "root mean square of the features" in execute(run).message

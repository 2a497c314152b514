import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from ebmlab.fenchel_young import PairwiseEnergy
from ebmlab.runs.execute import execute
from ebmlab.runs.ours.fit import load_data
from ebmlab.store.records import read_curve
from ebmlab.training import checkpoints

TAGS = ("experiment=multilabel", "data=file", "data.path=tags.npz")
WALKS = ("experiment=imitation", "data=file", "data.path=walks.npz")
pytestmark = pytest.mark.usefixtures("small_files")


@pytest.mark.parametrize("energy", ["linear", "unary", "pairwise", "spen", "concave_spen"])
@pytest.mark.parametrize("loss", ["fenchel_young", "perceptron", "energy", "cross_entropy"])
@pytest.mark.slow
def test_every_energy_trains_with_every_loss(plan, energy, loss):
    run = plan(f"energy={energy}", f"loss={loss}", base=TAGS)
    record = execute(run)
    assert record.metrics.keys() == run.metrics.keys()
    rows = np.load(run.folder.example_scores(run.evaluation, "accuracy"))
    assert len(rows) == len(load_data(run.config).x_test)
    assert rows.mean() == pytest.approx(record.metrics["accuracy"])


@pytest.mark.parametrize(
    ("energy", "low", "high"), [("constant", 30, 65), ("logistic_regression", 90, 100), ("pairwise", 90, 100)]
)
def test_learners_learn_and_the_constant_does_not(plan, energy, low, high):
    run = plan(f"energy={energy}", "experiment.steps=100", "experiment.learning_rates=[0.05]", base=TAGS)
    assert low <= execute(run).metrics["accuracy"] <= high


@pytest.mark.parametrize("energy", ["pairwise", "logistic_regression"])
def test_a_file_gets_its_own_width_scaling_and_scores_for_each_label(plan, energy):
    random = np.random.default_rng(0)
    x = np.column_stack([random.normal(size=100), random.random(100) < 0.2])
    table = np.column_stack([x, x[:, 0] > 0, random.random(100) < 0.3, np.zeros(100)])
    np.savetxt("pets.csv", table, delimiter=",", header="size,barks,cat,dog,yeti", comments="")
    run = plan(f"energy={energy}", "data.path=pets.csv", "data.labels=3", base=TAGS)
    record, data = execute(run), load_data(run.config)
    assert data.preprocessing["scale"][1] == 1
    model, p = checkpoints.load(run.folder.model), None
    if energy == "pairwise":
        network = PairwiseEnergy(2, 3, hidden=128)
        network.load_state_dict(model["energy"])
        p = network.predict(torch.from_numpy(data.x_test))
        assert record.metrics["validation_error"] == pytest.approx(
            100 * model["validation_errors"].min().item()
        )
    p = model.get("test_probabilities", p)
    expected = 100 * average_precision_score(data.y_test[:, :2], p[:, :2], average=None)
    labels = record.evaluations[run.evaluation].details
    assert [labels[name]["average_precision"] for name in ("cat", "dog")] == pytest.approx(expected, abs=0.01)
    assert labels["yeti"] == {"positives": 0, "accuracy": 100}
    assert record.metrics["mAP"] == pytest.approx(expected.mean())


def test_an_edited_file_is_a_new_run_and_a_moved_one_is_not(plan, workspace):
    first = plan(base=TAGS).id
    (workspace / "tags.npz").rename("moved.npz")
    np.savez("tags.npz", X=np.eye(20), Y=np.eye(20, 2))
    assert plan("data.path=moved.npz", base=TAGS).id == first != plan(base=TAGS).id


def test_cloning_beats_the_mean_action_and_chooses_on_the_validation_episodes(plan, built):
    run = plan("experiment.steps=100", "experiment.l2_penalties=[10,1e-4]", base=WALKS)
    metrics = execute(run).metrics
    assert metrics["l2"] == 1e-4
    assert metrics["action_error"] < 0.1  # the mean action's is about 0.3

    _, data, module = built("experiment.steps=100", "experiment.l2_penalties=[10,1e-4]", base=WALKS)
    data.y_validation[:] = 0.5  # now the crushed model is the better one
    module.datamodule(data, {})
    module.search.fit()
    assert module.search.best[1] == 10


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


def test_it_equals_the_librarys_own_loop_which_never_sees_the_test_rows(plan, built):
    _, data, module = built("beta=1e-6", base=TAGS)
    data.x_test[:] = data.y_test[:] = np.nan
    module.datamodule(data, {})
    execute(run := plan("beta=1e-6", base=TAGS))
    expected = module.search.fit().state_dict()
    torch.testing.assert_close(checkpoints.load(run.folder.model)["energy"], expected, rtol=0, atol=0)
    assert min(read_curve(run.folder.curves, "gradient_ratio").values()) > 0

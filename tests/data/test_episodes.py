import hashlib
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neural_network import MLPRegressor

from ebmlab import control
from ebmlab.control import Reacher
from ebmlab.data import door
from ebmlab.data.door import DoorDemonstrations
from ebmlab.data.episodes_file import EpisodesFile
from ebmlab.data.reacher import ScriptedReacher
from ebmlab.errors import InputError, MissingDataError

needs_simulator = pytest.mark.skipif(not Reacher().available, reason="needs the control extra")
LENGTHS = np.arange(2, 12)
EPISODE = np.repeat(np.arange(10), LENGTHS)
ARRAYS = {
    "observations": np.column_stack([EPISODE, np.ones(65), np.arange(65)]),
    "actions": EPISODE[:, None] / 5 - 1,
    "rewards": np.ones(65),
    "episode_ends": LENGTHS.cumsum(),
}


@pytest.fixture
def load(tmp_path):
    def write_and_load(changes=None, **options):
        np.savez(tmp_path / "own.npz", **ARRAYS | (changes or {}))
        return EpisodesFile(str(tmp_path / "own.npz"), **options).load(tmp_path)

    return write_and_load


def episodes_in(actions):
    return set(np.rint(actions[:, 0] * 10).astype(int))


def test_parts_are_whole_episodes_scaled_by_the_training_ones(load):
    data = load(split_by="position")
    parts = data.y_train, data.y_validation, data.y_test
    assert sorted(episode for part in parts for episode in episodes_in(part)) == list(range(10))
    assert tuple(len(episodes_in(part)) for part in parts) == data.episodes == (6, 2, 2)
    assert sum(map(len, parts)) == 65
    assert_allclose(data.x_train.mean(axis=0), 0, atol=1e-6)
    assert_allclose(data.x_train.std(axis=0), [1, 0, 1], atol=1e-6)
    raw = data.x_test * data.observation_scale + data.observation_mean
    assert_allclose(data.action_range.from_unit(data.y_test)[:, 0], raw[:, 0] / 5 - 1, atol=1e-6)
    assert (data.expert_return, data.task) == (6.5, None)


def test_fewer_demonstrations_are_a_subset_with_the_same_test(load):
    few, more = load(demonstrations=2), load(demonstrations=4)
    assert episodes_in(few.y_train) < episodes_in(more.y_train)
    assert_array_equal(few.y_test, more.y_test)
    assert len({few.digest, more.digest, load(demonstrations=2, split_seed=1).digest}) == 3


def test_action_bounds(load):
    wide = {"actions": ARRAYS["actions"] * 2 + 2}
    assert_allclose(load(wide | {"action_low": [0], "action_high": 4}).y_train, load().y_train, atol=1e-7)
    assert load(wide, clip_actions=True).y_train.max() == 1


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"actions": np.full((65, 1), 3)}, {}, r"actions\[0, 0\] is 3"),
        ({"actions": np.zeros((64, 1))}, {}, "actions has shape"),
        ({"actions": np.zeros(65)}, {}, "must be .steps, size."),
        ({"rewards": np.full(65, np.nan)}, {}, r"rewards\[0\] is not a finite"),
        ({"episode_ends": LENGTHS}, {}, "rise to the number of steps, 65"),
        ({"episode_ends": np.array([9, 5, 65], np.uint8)}, {}, "rise to"),
        ({"episode_ends": [5, 65]}, {"split_by": "position"}, "leaves 0 for training"),
        ({"episode_ends": [5, 65]}, {}, "needs 3 different ones, but has 2"),
        ({"action_low": 0}, {}, "both action_low and action_high"),
        ({"action_low": 1, "action_high": 1}, {}, "low below high"),
        ({}, {"demonstrations": 7, "split_by": "position"}, "leaves 6 for training, fewer than 7"),
        ({}, {"demonstrations": 0}, "at least 1"),
        ({}, {"test_share": 0.9}, "sum below 1"),
        ({}, {"horizon": 5}, "needs environment"),
    ],
)
def test_refusals(load, changes, options, cause):
    with pytest.raises(InputError, match=cause):
        load(changes, **options)


@needs_simulator
def test_own_episodes_roll_out_in_their_environment(load):
    data = load(environment="Pendulum-v1", horizon=7)
    assert [len(actions) for actions in data.random_rollouts(2, seed=0).actions] == [7, 7]
    with pytest.raises(InputError, match="but Reacher-v5 has 10 and 2"):
        load(environment="Reacher-v5")


def test_real_door(real_data):
    data = DoorDemonstrations().load(real_data("adroit/door.npz"))
    assert data.episodes == (15, 5, 5)
    assert len(data.x_train) + len(data.x_validation) + len(data.x_test) == 6729
    assert (data.y_train.min(), data.y_train.max()) == (0, 1)
    assert data.expert_return == pytest.approx(794.1, abs=0.05)


def test_door_pickle_is_opened_only_with_the_right_checksum(tmp_path, monkeypatch):
    with pytest.raises(MissingDataError, match=r"door-v0_demos\.pickle.*door\.npz"):
        DoorDemonstrations().load(tmp_path)
    generator = np.random.default_rng(0)
    arrays = {key: generator.random(shape) for key, shape in door.SHAPES.items()}
    arrays["episode_ends"] = ends = np.linspace(200, 6729, 25).astype(int)
    keys = "observations", "actions", "rewards"
    recorded = [{key: np.split(arrays[key], ends)[index] for key in keys} for index in range(25)]
    (tmp_path / "adroit").mkdir()
    (tmp_path / "adroit/door-v0_demos.pickle").write_bytes(content := pickle.dumps(recorded))
    with pytest.raises(InputError, match="wrong checksum and was not opened"):
        DoorDemonstrations().load(tmp_path)
    monkeypatch.setattr(door, "CHECKSUM", f"sha256:{hashlib.sha256(content).hexdigest()}")
    from_pickle = DoorDemonstrations().load(tmp_path)
    np.savez(tmp_path / "adroit/door.npz", **{key: array.astype(np.float32) for key, array in arrays.items()})
    assert DoorDemonstrations().load(tmp_path).digest == from_pickle.digest
    np.savez(tmp_path / "adroit/door.npz", **ARRAYS)
    with pytest.raises(InputError, match="not the Adroit door data"):
        DoorDemonstrations().load(tmp_path)


def test_scripted_data_name_the_extra_when_it_is_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "find_spec", lambda name: None)
    with pytest.raises(MissingDataError, match=r"control extra"):
        ScriptedReacher().load(tmp_path)


@needs_simulator
def test_scripted_demonstrations_are_repeatable_and_nested(tmp_path):
    few, again, more = (ScriptedReacher(count, 2, 2).load(tmp_path) for count in (2, 2, 3))
    assert few.digest == again.digest != more.digest
    assert_array_equal(few.y_train, more.y_train[:100])
    assert_array_equal(few.y_test, more.y_test)
    assert not np.array_equal(few.y_train, few.y_test)


@needs_simulator
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_cloning_the_scripted_controller_beats_standing_still(tmp_path):
    data = ScriptedReacher(100, 1, 1).load(tmp_path)
    model = MLPRegressor(hidden_layer_sizes=(64, 64), max_iter=60, n_iter_no_change=60, random_state=0)
    model.fit(data.x_train, (data.y_train - 0.5) * 20)
    cloned = data.rollouts(lambda x: model.predict(x) / 20 + 0.5, 20, seed=0)
    still = data.rollouts(lambda x: np.full((len(x), 2), 0.5), 20, seed=0)
    assert cloned.returns.mean() > still.returns.mean() / 1.5 > data.random_rollouts(20, 0).returns.mean()

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ebmlab.control import ActionRange, Door, Reacher, Task, rollout
from ebmlab.errors import DivergenceError, InputError
from ebmlab.randomness import stream_seed

gymnasium = pytest.importorskip("gymnasium", reason="needs the control extra")
pytestmark = pytest.mark.skipif(not Door().available, reason="needs the control extra")


def test_action_range_round_trip():
    box = ActionRange([-2, 0], [2, 10])
    assert box.to_unit([[1, 11]]).tolist() == [[0.75, 1]]
    assert box.from_unit([[0.75, -1]]).tolist() == [[1, 0]]


def test_batched_episodes_of_unequal_length_match_a_plain_loop():
    batches = []

    def policy(observations):
        batches.append(len(observations))
        return 0.5 - observations[:, 1:2]

    result = rollout(Task("InvertedPendulum-v5", 100), policy, 6, seed=3)
    lengths = [len(actions) for actions in result.actions]
    assert len(set(lengths)) > 1
    assert (len(batches), sum(batches), result.successes) == (max(lengths), sum(lengths), None)
    env = gymnasium.make("InvertedPendulum-v5", max_episode_steps=100)
    for episode in range(6):
        observation, total, over = env.reset(seed=stream_seed(3, "rollouts", episode))[0], 0, False
        for seen in result.observations[episode]:
            assert not over
            assert_allclose(seen, observation, atol=1e-3)
            observation, reward, terminated, truncated, _ = env.step(-6 * observation[1:2])
            total, over = total + reward, terminated or truncated
        assert over
        assert total == result.returns[episode]


def test_the_scripted_controller_reaches_and_seeds_fix_the_episodes():
    task = Reacher()
    many, few, other = (rollout(task, task.scripted_policy, n, seed) for n, seed in ((20, 0), (3, 0), (3, 1)))
    assert many.successes.mean() >= 0.95
    assert_array_equal(few.returns, many.returns[:3])
    assert not np.isin(other.returns, many.returns).any()
    assert not rollout(task, lambda x: np.full((len(x), 2), 0.5), 5, 0).successes.any()


def test_replaying_a_door_demonstration_earns_its_recorded_rewards(real_data):
    recorded = np.load(real_data("adroit/door.npz") / "adroit/door.npz")
    steps, task = slice(*recorded["episode_ends"][22:24]), Door()
    env = task.make()
    observation, _ = env.reset(seed=0)
    state = env.unwrapped.get_env_state()
    state["door_body_pos"] += recorded["observations"][steps][0, 32:35] - observation[32:35]
    env.unwrapped.set_env_state(state)
    outcomes = [(step[0], task.reward(env, *step[:2])) for step in map(env.step, recorded["actions"][steps])]
    observations, rewards = map(np.array, zip(*outcomes, strict=True))
    assert_allclose(rewards[:50], recorded["rewards"][steps][:50], atol=0.01)
    assert rewards.sum() == pytest.approx(recorded["rewards"][steps].sum(), rel=0.05)
    assert task.success(observations, [])
    assert not task.success(observations[:100], [])


def test_door_episodes_are_seeded():
    first, again = (rollout(Door(horizon=5), lambda x: np.full((len(x), 28), 0.5), 2, 0) for _ in range(2))
    assert_array_equal(first.observations, again.observations)
    assert first.returns[0] != first.returns[1]


@pytest.mark.parametrize(
    ("task", "output", "episodes", "error", "cause"),
    [
        (Reacher(), np.zeros((1, 3)), 1, InputError, r"needs \(1, 2\)"),
        (Reacher(), np.full((1, 2), np.nan), 1, DivergenceError, "not finite"),
        (Reacher(), None, 501, InputError, "from 1 to 500"),
        (Task("Nowhere-v0"), None, 1, InputError, "cannot make 'Nowhere-v0'"),
        (Task("CartPole-v1"), None, 1, InputError, "continuous vectors"),
    ],
)
def test_refusals(task, output, episodes, error, cause):
    with pytest.raises(error, match=cause):
        rollout(task, lambda observations: output, episodes, 0)

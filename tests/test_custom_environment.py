import numpy as np
import pytest

import mbpo
from tests.helpers import StubEnv, make_tiny_args, read_eval_returns, read_scalars
from tests.reactor import Reactor


def test_dict_observation_env_trains_and_loads(script, register_stub_env):
    """The best constant action has a mean reward of -1.5."""
    settings = dict(hidden_size=32, model_hidden_size=32, batch_size=64, model_batch_size=64, gamma=0.0)
    settings |= dict(rollout_batch_size=1000) if hasattr(script.Args, "real_ratio") else dict(plan_horizon=1)
    settings |= dict(learning_starts=1500, total_timesteps=1580, model_train_frequency=99, model_max_epochs=25)
    settings |= dict(updates_per_step=5, policy_lr=3e-3, q_lr=1e-2, model_lr=1e-2, alpha=0.1, eval_frequency=9999)
    settings |= dict(model_patience=100)  # the holdout error is mostly noise, which a smaller data set would overfit
    script.train(make_tiny_args(script, register_stub_env(30, Reactor), run_dir="run", **settings))
    assert read_eval_returns("run")[-1] / 30 > -0.5
    trained = script.Trained("run", Reactor())
    for demand in 4.0, 8.0:
        obs = {"demand": np.array([demand * 1e-8]), "pressure": np.array([1e5]), "serial": np.array([0.1, 7])}
        assert trained.act(obs) in Reactor().action_space
        assert trained.act(obs) == pytest.approx([demand], abs=0.8)
        next_obs, reward = trained.predict(obs, np.array([6.0]))
        assert reward == pytest.approx(-2, abs=0.3)
        assert trained.predict(next_obs, trained.act(next_obs))[1] > -1
        assert next_obs[2:].tolist() == np.float32([0.1, 7]).tolist()


def test_missing_time_limit_defaults_with_one_notice(register_stub_env, capsys):
    settings = dict(learning_starts=1001, total_timesteps=1001, eval_frequency=600)
    mbpo.train(make_tiny_args(mbpo, register_stub_env(None), run_dir="run", **settings))
    assert read_eval_returns("run") == [1000, 1000]
    assert read_scalars("run")["charts/episodic_length"] == {1000: 1000}
    assert capsys.readouterr().err.count("--max-episode-steps 1000") == 1


def test_randomized_task_is_identical_across_instances(register_stub_env):
    class RandomizedEnv(StubEnv):
        def __init__(self):
            super().__init__()
            self.reward = np.random.rand(1)  # an array, as -action**2 would be

        def step(self, action):
            return self.state, self.reward, False, False, {}

    env_id = register_stub_env(1, RandomizedEnv)
    for run_dir in "first", "second":
        mbpo.train(make_tiny_args(mbpo, env_id, run_dir=run_dir, total_timesteps=1))
    training_return = read_scalars("first")["charts/episodic_return"][1]
    assert read_eval_returns("first") == read_eval_returns("second") == pytest.approx([training_return])


@pytest.mark.parametrize(
    ("fault", "message"),
    [("nan_reward_step", "the reward must be one finite"), ("nan_obs_step", "the observation has NaN")],
)
def test_nan_from_environment_raises(register_stub_env, fault, message):
    with pytest.raises(mbpo.RunError, match=f"at step 7: {message}"):
        mbpo.train(make_tiny_args(mbpo, register_stub_env(**{fault: 7})))

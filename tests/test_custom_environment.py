import gymnasium as gym
import numpy as np
import pytest
import torch

import mbpo
from tests.fault_envs import IntegerSpaceEnv, PointEnv
from tests.helpers import StubEnv, collect_transitions, make_tiny_args, make_tiny_flags, read_eval_returns, read_scalars
from tests.reactor import Reactor


@pytest.mark.slow(except_for=["mbpo"])
def test_dict_observation_env_trains_and_loads(script, register_stub_env):
    """The best constant action has a mean reward of -1.5."""
    settings = dict(hidden_size=32, model_hidden_size=32, batch_size=64, model_batch_size=64, gamma=0.0)
    settings |= dict(rollout_batch_size=1000) if hasattr(script.Args, "real_ratio") else dict(plan_horizon=1)
    settings |= dict(learning_starts=1500, total_timesteps=1580, model_train_frequency=99, model_max_updates=500)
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


def test_unresolvable_offset_is_reported():
    with pytest.raises(mbpo.RunError, match=r"float32 .* dimensions \[0\]"):
        mbpo.train(make_tiny_args(mbpo, "Offset-v0", learning_starts=200, total_timesteps=200))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_integer_space_keeps_float_values():
    assert torch.equal(collect_transitions("IntegerSpace-v0", 50).obs, collect_transitions("Point-v0", 50).obs)


def test_integer_subspace_dtype_is_reported(register_stub_env):
    class IntegerDictEnv(PointEnv):
        observation_space = gym.spaces.Dict(position=IntegerSpaceEnv.observation_space)

        def get_observation(self):
            return {"position": super().get_observation()}

    with pytest.warns(UserWarning) as records:
        collect_transitions(register_stub_env(env=IntegerDictEnv), 1)
    assert any("int32" in str(record.message) for record in records)


def test_normalization_wrapper_is_reported():
    with pytest.raises(mbpo.RunError, match="NormalizeObservation"):
        mbpo.train(make_tiny_args(mbpo, "Normalized-v0"))


def test_constructor_error_keeps_traceback(run_cli, register_stub_env):
    def make_invalid_env():
        raise ValueError("mass must be positive")

    with pytest.raises(ValueError, match="mass must be positive") as error_info:
        run_cli(mbpo, "--env-id", register_stub_env(env=make_invalid_env))
    assert error_info.traceback[-1].name == "make_invalid_env"


@pytest.mark.filterwarnings("ignore:.*The reward returned by")
@pytest.mark.parametrize("action_repeat", [1, 2])
def test_tensor_reward_equals_float_reward(action_repeat):
    for env_id in "TensorReward-v0", "Point-v0":
        mbpo.train(make_tiny_args(mbpo, env_id, run_dir=env_id, total_timesteps=43, action_repeat=action_repeat))
    assert read_eval_returns("TensorReward-v0") == pytest.approx(read_eval_returns("Point-v0"), rel=1e-4)


class OldResetSignatureEnv(PointEnv):
    def reset(self):
        return super().reset()[0]


class OldResetResultEnv(PointEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class OldStepEnv(PointEnv):
    def step(self, action):
        return *super().step(action)[:3], {}


OldBaseClass = type("Env", (), {"__module__": "gym.core"})


class OldBaseClassEnv(OldBaseClass):
    observation_space = PointEnv.observation_space
    action_space = PointEnv.action_space


@pytest.mark.parametrize("env", [OldResetSignatureEnv, OldResetResultEnv, OldStepEnv, OldBaseClassEnv])
def test_old_gym_api_is_reported(run_cli, register_stub_env, env):
    with pytest.raises(SystemExit, match=r"^error: .*(old Gym API|Gym is incompatible with Gymnasium)"):
        run_cli(mbpo, *make_tiny_flags(mbpo, env_id=register_stub_env(env=env)))


@pytest.mark.filterwarnings("ignore:.*WARN")  # from Gymnasium's environment checker
@pytest.mark.parametrize("env_id", ["Int32Seed-v0", "KeywordReset-v0", "DictSuccess-v0"])
def test_unusual_interface_trains_as_plain_one(run_cli, env_id):
    for name in env_id, "Point-v0":
        run_cli(mbpo, *make_tiny_flags(mbpo, env_id=name, run_dir=name, seed=2**32 - 1))
    assert read_eval_returns(env_id) == read_eval_returns("Point-v0")

"""The patches in recipes/, applied with the command in docs/extending.md.

Compiled runs use the sizes of test_compilation.py, so that with --slow they share most of the compiler's cache.
"""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from gymnasium.envs.mujoco.hopper_v4 import HopperEnv
from minari.data_collector import EpisodeBuffer

import mbpo
from tests.helpers import (
    POLICY_SETTINGS,
    ROOT,
    collect_transitions,
    get_tiny_settings,
    have_equal_weights,
    make_random_transitions,
    read_eval_returns,
    read_real_rows,
    read_scalars,
)

PAGE = (ROOT / "docs/extending.md").read_text()
PATCHES = {path.stem: path.read_text() for path in sorted(ROOT.glob("recipes/*.diff"))}
APPLY_COMMAND = shlex.split(re.search(r"^git apply .*", PAGE, re.MULTILINE)[0])[:-1]
ENV_KWARGS = re.search(r"--env-kwargs '(.*healthy.*?)'", PAGE)[1]
DATASET_ID = "hopper/random-v0"
ACTION_LOW = np.array([0, -8, 2], np.float32)
ACTION_HIGH = np.array([4, 8, 3], np.float32)


@pytest.fixture
def import_patched_script(monkeypatch):
    """Return a function that applies patches to mine.py, a copy of `filename`, and imports it."""

    def import_script(*patches, filename="mbpo.py"):
        shutil.copy(ROOT / filename, "mine.py")
        for patch in patches:
            subprocess.run(APPLY_COMMAND, input=patch, text=True, check=True)
        spec = importlib.util.spec_from_file_location("mine", Path("mine.py").resolve())
        script = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "mine", script)
        spec.loader.exec_module(script)
        return script

    return import_script


@pytest.fixture(autouse=True)
def isolate_datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def make_rescaled_hopper(**kwargs):
    """Hopper's own action bounds are [-1, 1], which would hide a missing conversion."""
    return gym.wrappers.RescaleAction(HopperEnv(**kwargs), ACTION_LOW, ACTION_HIGH)


def write_dataset(env_id):
    """Write the data set DATASET_ID, and return its transitions with actions in [-1, 1]."""
    env = gym.make(env_id)
    rng = np.random.default_rng(0)
    episodes = []
    rows = []
    for seed in range(20):
        observations = [env.reset(seed=seed)[0]]
        steps = []
        terminated = truncated = False
        while not (terminated or truncated):
            unit_action = rng.uniform(-1.1, 1.1, 3).clip(-1, 1)  # some are at a bound
            action = (ACTION_LOW + (unit_action + 1) / 2 * (ACTION_HIGH - ACTION_LOW)).astype(np.float32)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((observations[-1], unit_action, reward, next_obs, terminated))
            steps.append((action, reward, terminated, truncated))
            observations.append(next_obs)
        columns = zip(("actions", "rewards", "terminations", "truncations"), zip(*steps, strict=True), strict=True)
        columns = {name: np.array(column) for name, column in columns}
        episodes.append(EpisodeBuffer(observations=np.array(observations), infos={}, **columns))
    assert {episode.terminations[-1] for episode in episodes} == {False, True}
    spaces = dict(observation_space=env.observation_space, action_space=env.action_space)
    with warnings.catch_warnings(action="ignore"):  # about the author and other optional metadata
        minari.create_dataset_from_buffers(DATASET_ID, episodes, data_format="arrow", **spaces)
    return mbpo.Transitions(*(torch.tensor(np.array(column)) for column in zip(*rows, strict=True)))


def make_args(script, env_id="Hopper-v4", **overrides):
    return script.preset(env_id, **get_tiny_settings(mbpo) | dict(run_dir="run") | overrides)


def train_compiled(script, inspect_round, **overrides):
    """After each round, call `inspect_round(generator, stored_rows, steps)`. A step is (rng_state, rows, truncated)."""
    generate_rollouts = script.RolloutGenerator.generate_rollouts

    def generate_and_inspect(generator, length):
        compiled_step = generator.compiled_step
        steps = []

        def record_step(obs):
            steps.append((torch.get_rng_state(), *compiled_step(obs)))
            return steps[-1][1:]

        generator.compiled_step = record_step
        metrics = generate_rollouts(generator, length)
        generator.compiled_step = compiled_step
        buffer = generator.buffer
        indices = torch.arange(generator.round_starts[-1], buffer.added_count) % buffer.capacity
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            inspect_round(generator, buffer.storage.select(indices), steps)
        return metrics

    script.RolloutGenerator.generate_rollouts = generate_and_inspect
    with torch._dynamo.config.patch(error_on_recompile=True):
        script.train(make_args(script, compile=True, **overrides))
    assert json.loads(Path("run/args.json").read_text())["compile"]
    assert read_scalars("run")["model/rollout_length"] == {41: 1, 61: 2, 81: 3}


def predict_elites(model, rows):
    """Return the elites' scaled means and unscaled standard deviations, as NumPy arrays [elites, rows, 12]."""
    mean, log_var = model(model.input_scaler(torch.cat([rows.obs, rows.action], 1)))
    elite_indices = model.elite_indices.tolist()
    std = np.sqrt(np.exp(log_var.numpy())) * model.outcome_scaler.std.numpy()
    return mean.numpy()[elite_indices], std[elite_indices]


def compute_disagreement(model, rows):
    means, _ = predict_elites(model, rows)
    return np.sqrt(means.var(0).sum(1))


def test_truncation_drops_rows_above_threshold(import_patched_script):
    thresholds = []

    def inspect_round(generator, stored_rows, steps):
        threshold = generator.threshold.item()
        thresholds.append(threshold)
        assert compute_disagreement(generator.model, stored_rows).max() < threshold * 1.0001
        for _, rows, truncated in steps:
            disagreement = compute_disagreement(generator.model, rows)
            is_correct = truncated.numpy() == (disagreement > threshold)
            assert (is_correct | np.isclose(disagreement, threshold, rtol=1e-4)).all()
        _, first_rows, truncated = steps[0]
        assert truncated.float().mean() == pytest.approx(0.3, abs=0.15)
        kept_rows = first_rows.select(~truncated)
        torch.testing.assert_close(stored_rows.select(slice(len(kept_rows.obs))), kept_rows)
        assert torch.equal(stored_rows.terminated, mbpo.TERMINATION_FUNCTIONS["Hopper"](stored_rows.next_obs))

    train_compiled(import_patched_script(PATCHES["truncate_rollouts"]), inspect_round, truncation_quantile=0.7)
    assert len(set(thresholds)) == 3


def test_truncation_by_predicted_error(import_patched_script):
    """The page's two edits for a copy of p2p_mpc.py."""
    assignment = re.search(r"`(rollouts\.error_predictor = .*?)`", PAGE)[1]
    expression = re.search(r"`(self\.error_predictor\(.*?)`", PAGE)[1]
    patch = re.sub(r"\+ +mean, _ = .*\n.*\n", f"+        return {expression}\n", PATCHES["truncate_rollouts"])
    patch += f"@@ -1 +1 @@\n+    {assignment}\n \n     with collector.env, Run(args, components).open() as run:\n"
    script = import_patched_script(patch, filename="p2p_mpc.py")
    assert f"return {expression}" in Path("mine.py").read_text()
    script.train(make_args(script, predictor_updates=5, truncation_quantile=0.5))
    assert read_scalars("run")["model/realised_length"][41] == pytest.approx(0.5, abs=0.2)


def test_penalty_is_proportional_to_uncertainty(import_patched_script):
    def inspect_round(generator, stored_rows, steps):
        rng_state, first_rows, _ = steps[0]
        torch.set_rng_state(rng_state)
        original_rows, _ = mbpo.RolloutGenerator.step_model(generator, first_rows.obs)
        _, stds = predict_elites(generator.model, original_rows)
        uncertainty = torch.tensor(np.linalg.norm(stds, axis=2).max(0))
        assert uncertainty.min() > 0.01
        expected_rows = original_rows._replace(reward=original_rows.reward - 2.5 * uncertainty)
        torch.testing.assert_close([*stored_rows.select(slice(101))], [*expected_rows], atol=1e-4, rtol=1e-4)

    train_compiled(import_patched_script(PATCHES["penalize_rewards"]), inspect_round, penalty_coefficient=2.5)


def test_known_functions_match_simulator(import_patched_script):
    script = import_patched_script(PATCHES["known_functions"])
    real_rows = collect_transitions("Hopper-v4", 1000, env_kwargs=ENV_KWARGS)
    errors = (script.compute_reward(real_rows.obs, real_rows.action, real_rows.next_obs) - real_rows.reward).abs()
    assert errors.median() < 4e-4  # the control cost averages 1e-3
    assert errors.max() < 0.05
    assert torch.equal(script.TERMINATION_FUNCTIONS["Hopper"](real_rows.next_obs), real_rows.terminated)
    simulator = gym.make("Hopper-v4", **json.loads(ENV_KWARGS)).unwrapped
    differs_from_default = []

    def inspect_round(generator, rows, steps):
        torch.testing.assert_close(rows.reward, script.compute_reward(rows.obs, rows.action, rows.next_obs))
        for next_obs, terminated in zip(rows.next_obs.numpy(), rows.terminated.tolist(), strict=True):
            simulator.set_state(np.r_[0, next_obs[:5]], next_obs[5:])
            assert terminated == simulator.terminated
        differs_from_default.extend(rows.terminated != mbpo.TERMINATION_FUNCTIONS["Hopper"](rows.next_obs))

    train_compiled(script, inspect_round, env_kwargs=ENV_KWARGS)
    assert any(differs_from_default)


def test_minari_dataset_is_preloaded(import_patched_script, register_stub_env):
    env_id = register_stub_env(env=make_rescaled_hopper)
    expected_rows = write_dataset(env_id)
    row_count = len(expected_rows.obs)
    real_buffers = []
    settings = dict(env_id=env_id, preset="Hopper", dataset_id=DATASET_ID, buffer_size=53)
    script = import_patched_script(PATCHES["preload_minari"])
    train_compiled(script, lambda generator, rows, steps: real_buffers.append(generator.real_buffer), **settings)
    buffer = real_buffers[0]
    assert row_count > 2 * 85  # total_timesteps
    assert buffer.size == row_count + 85
    torch.testing.assert_close([*buffer.storage.select(slice(row_count))], [*expected_rows], check_dtype=False)
    assert buffer.storage.action.abs().max() == 1


def test_minari_actions_are_finite_with_equal_bounds(import_patched_script, register_stub_env):
    write_dataset(register_stub_env(env=make_rescaled_hopper))
    script = import_patched_script(PATCHES["preload_minari"])
    env = script.make_env(make_args(script))
    env.action_scale[0] = 0
    env.action_bias[0] = 0  # the data set has actions at this value
    assert script.load_dataset(DATASET_ID, env).action.isfinite().all()


def test_added_column_reaches_critics_and_checkpoint(import_patched_script):
    def inspect_round(generator, rows, steps):
        _, stds = predict_elites(generator.model, rows)
        variances = (stds / generator.model.outcome_scaler.std.numpy()) ** 2
        assert rows.error.numpy() == pytest.approx(np.sqrt(variances.mean(0).sum(1)), rel=1e-4)

    script = import_patched_script(PATCHES["weight_critics"])
    train_compiled(script, inspect_round)
    [real_segment, _] = script.read_checkpoint("run")[1]["real_buffer"]["segments"]
    assert script.Transitions(*real_segment).error.tolist() == [0] * 85

    agent = script.SAC(11, 3, make_args(script))
    rows = make_random_transitions(script, 2, terminated=torch.ones(2, dtype=torch.bool), error=torch.tensor([0, 1.0]))
    squares = (agent.args.q_scale * agent.critics.net(torch.cat([rows.obs, rows.action], 1))[..., 0] - rows.reward) ** 2
    expected_loss = (squares[:, 0] + squares[:, 1] / np.e).sum() / (1 + 1 / np.e)
    torch.testing.assert_close(agent.update_critics(*rows)["losses/qf_loss"], expected_loss)


def test_added_column_works_in_p2p_mpc(import_patched_script):
    script = import_patched_script(PATCHES["weight_critics"], filename="p2p_mpc.py")
    script.train(make_args(script, predictor_updates=5, total_timesteps=41))
    [segment, _] = script.read_checkpoint("run")[1]["rollouts"]["buffer"]["segments"]
    assert script.Transitions(*segment).error.min() > 0


def test_fine_tuning_starts_from_trained_policy(import_patched_script, point_run_dir):
    """The task variant repeats each action. On it, an untrained policy has a return of about -20."""
    script = import_patched_script(PATCHES["fine_tune"])
    settings = POLICY_SETTINGS | dict(learning_starts=100, total_timesteps=110, action_repeat=2, max_episode_steps=40)
    agent = script.train(make_args(script, "Point-v0", initial_run=point_run_dir, **settings | dict(eval_frequency=99)))
    assert min(read_eval_returns("run")) > -6
    assert read_real_rows(script, "run").next_obs.abs().mean() < 0.3  # the loaded policy collects the warm-up
    assert agent.scaler.std == mbpo.read_checkpoint(point_run_dir)[1]["agent"]["scaler.std"]


def test_combined_recipes_resume_exactly(import_patched_script, register_stub_env):
    env_id = register_stub_env(12, make_rescaled_hopper, **json.loads(ENV_KWARGS))
    write_dataset(env_id)
    script = import_patched_script(*PATCHES.values())
    settings = dict(env_id=env_id, preset="Hopper", dataset_id=DATASET_ID, learning_starts=2)
    expected_agent = script.train(make_args(script, run_dir="uninterrupted", **settings))
    script.train(make_args(script, total_timesteps=50, **settings))
    assert have_equal_weights(script.train(make_args(script, resume=True, **settings)), expected_agent)


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_hunk_context_is_unique(patch):
    """The hunks have no line numbers, so Git would apply an ambiguous hunk at its first match."""
    source = (ROOT / "mbpo.py").read_text()
    for hunk in re.split(r"^@@.*\n", patch, flags=re.MULTILINE)[1:]:
        context = "".join(line[1:] for line in hunk.splitlines(keepends=True) if not line.startswith("+"))
        assert source.count("\n" + context) == 1, context

"""The precedence of defaults, presets, the paper's settings, a resumed run's flags and explicit flags."""

import inspect
import re
import sys
from ast import literal_eval
from dataclasses import asdict

import pytest

import mbpo
from tests.helpers import make_tiny_args


@pytest.fixture
def parse_flags(monkeypatch):
    def parse_argv(script, flags):
        monkeypatch.setattr(sys, "argv", [script.__name__, *flags.split()])
        monkeypatch.setattr(sys, "path", sys.path.copy())  # a MODULE:ID changes these two
        monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
        return script.parse_args()

    return parse_argv


@pytest.mark.parametrize(
    "flags",
    [
        "--env-id Hopper-v5",
        "--env-id my_envs:Hopper-v9",
        '--env-id Hopper-v5 --env-kwargs {"ctrl_cost_weight":0.5} --action-repeat 2',
        "--env-id my_envs:HeavyHopper-v0 --preset Hopper",
        "--env-id Walker2d-v5 --preset Hopper-v4",
    ],
)
def test_task_variant_keeps_preset(parse_flags, flags):
    args = parse_flags(mbpo, flags)
    assert (args.total_timesteps, args.target_entropy, args.scale_rewards) == (100_000, -1, False)


def test_task_without_preset_scales_rewards(parse_flags):
    args = parse_flags(mbpo, "--env-id my_envs:HeavyHopper-v0")
    assert (args.total_timesteps, args.target_entropy, args.scale_rewards) == (20_000, None, True)


def test_paper_flag_applies_paper_settings(parse_flags, any_script):
    flags = asdict(parse_flags(any_script, "--paper"))
    assert {name: flags[name] for name in any_script.PAPER_SETTINGS} == any_script.PAPER_SETTINGS


def test_paper_settings_match_help(any_script):
    """Under --paper, "(paper: VALUE" in a flag's help holds, as does "(MBPO: VALUE" outside DHMBPO."""
    flags = asdict(any_script.preset("Pendulum-v1", paper=True))
    source_names = "paper" if any_script.__name__ == "dhmbpo" else "paper|MBPO"
    pattern = rf'^ +(\w+): .*\n +""".*\((?:{source_names}): (off|None|[\d,]*\d)'
    documented_values = re.findall(pattern, inspect.getsource(any_script.Args), re.MULTILINE)
    expected = {name: literal_eval(text.replace("off", "False").replace(",", "")) for name, text in documented_values}
    assert "model_nll_beta" in expected or source_names == "paper"
    assert {name: flags[name] for name in expected} == expected


def test_explicit_flags_override_paper_settings(parse_flags):
    args = parse_flags(mbpo, "--critic-layer-norm --model-max-updates 1000 --paper --env-id Hopper-v4")
    assert (args.critic_layer_norm, args.model_max_updates) == (True, 1000)
    assert (args.scale_targets, args.total_timesteps) == (False, 125_000)


def test_resumed_run_keeps_saved_flags(parse_flags):
    mbpo.train(make_tiny_args(mbpo, run_dir="run", total_timesteps=5, target_entropy=-7.0, scale_targets=False))
    args = parse_flags(mbpo, "--env-id Hopper-v4 --run-dir run --resume --eval-episodes 3")
    assert (args.target_entropy, args.scale_targets, args.batch_size) == (-7, False, 31)
    assert (args.total_timesteps, args.eval_episodes) == (5, 3)


@pytest.mark.parametrize("task", ["Hopper-v4", "InvertedPendulum-v5"])
def test_module_prefix_keeps_preset_and_termination_function(script, task):
    args = script.preset(f"gymnasium.envs:{task}", compile=False)
    assert vars(args) | dict(env_id=task) == vars(script.preset(task, compile=False))
    assert script.TerminationModel(11, 3, args).function is script.TERMINATION_FUNCTIONS[task[:-3]]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("InvertedPendulum", (20_000, 500, 10, (1, 1), 200, 250, 250)),
        ("InvertedDoublePendulum", (20_000, 500, 20, (1, 1), 200, 250, 250)),
        ("Hopper", (125_000, 5000, 20, (1, 12), 200, 250, 1000)),
        ("Walker2d", (300_000, 5000, 20, (1, 1), 200, 250, 1000)),
        ("HalfCheetah", (400_000, 5000, 40, (1, 1), 200, 250, 1000)),
        ("Ant", (300_000, 5000, 20, (1, 25), 200, 250, 1000)),
        ("Humanoid", (300_000, 5000, 20, (1, 25), 400, 1000, 5000)),
    ],
)
def test_paper_flag_restores_published_configuration(task, expected):
    args = mbpo.preset(f"{task}-v4", paper=True)
    lengths = tuple(mbpo.get_rollout_length(step, args) for step in (0, args.total_timesteps))
    schedule = args.total_timesteps, args.learning_starts, args.updates_per_step, lengths
    assert (*schedule, args.model_hidden_size, args.model_train_frequency, args.rollout_retain_steps) == expected
    assert (args.hidden_size, args.tau, args.policy_lr, args.q_lr, args.alpha) == (256, 0.005, 3e-4, 3e-4, 1)
    assert (args.policy_frequency, args.q_scale, args.model_lr, args.bootstrap) == (1, 1, 1e-3, True)
    assert (args.ensemble_size, args.num_elites, args.rollout_batch_size) == (7, 5, 100_000)

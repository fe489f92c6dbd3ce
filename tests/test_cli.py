import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence

import cem_planner
import maze_uncertainty
import mbpo
import p2p_mpc
from tests.helpers import ROOT, make_tiny_flags, read_progress, read_scalars


@pytest.mark.slow(except_for=["p2p_mpc"])
def test_standalone_copy_trains_without_compiler(script):
    filename = Path(shutil.copy(ROOT / f"{script.__name__}.py", ".")).name
    flags = make_tiny_flags(script, env_id="HalfCheetah-v4", compile=True, max_episode_steps=50)
    argv = [sys.executable, filename, *flags]
    result = subprocess.run(argv, env=os.environ | {"CXX": "absent"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    [notice] = [
        line for line in result.stderr.splitlines() if not re.match(r"(\x1b\[A| )*$|starting|.*(%\||it/s)", line)
    ]
    assert notice.startswith("Running uncompiled")
    assert "C++ compiler" in notice
    assert sorted(os.listdir()) == sorted([filename, "runs"])
    [run_dir] = Path("runs").glob(f"HalfCheetah-v4__{script.__name__}__1__*")
    rows = read_progress(run_dir)
    assert ",".join(rows[0]).startswith("step,eval_return,wall_seconds,model_seconds,rollout_seconds,policy_seconds")
    assert [row["step"] for row in rows] == [43, 85]
    assert 0 < rows[0]["policy_seconds"] < rows[1]["policy_seconds"] < rows[1]["wall_seconds"]
    assert f"return {rows[1]['eval_return']:.1f}" in result.stderr
    expected_tags = {"charts/SPS", "losses/qf_loss", "losses/actor_loss", "losses/alpha", "eval/return"}
    assert expected_tags <= read_scalars(run_dir).keys()


@pytest.mark.parametrize("value", [None, "-1.5", "inf"])
def test_flag_added_to_copy_accepts_any_value(run_cli, import_script_copy, value):
    copied_script = import_script_copy("class Args:\n", "class Args:\n    penalty: float = 0.0\n")
    flags = make_tiny_flags(mbpo, total_timesteps=43, run_dir="run") + (["--penalty", value] if value else [])
    run_cli(copied_script, *flags)
    saved_args, _ = copied_script.read_checkpoint("run")
    assert saved_args.penalty == float(value or 0)
    assert [row["step"] for row in read_progress("run")] == [43]


def test_flags_override_preset(run_cli):
    """--obs-dims None is the default of Args, but not of Humanoid's preset."""
    run_cli(mbpo, "--obs-dims", None, "--env-id", "humanoid-V5", "--total-timesteps", 50, "--run-dir", "run")
    config = json.loads(Path("run/args.json").read_text())
    assert (config["env_id"], config["obs_dims"], config["total_timesteps"]) == ("Humanoid-v5", None, 50)
    assert config["versions"]["gymnasium"] == gym.__version__
    assert "charts/episodic_return" in read_scalars("run")


def test_help_shows_preset_values(script, run_cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli(script, "--help", "--env-id", "Humanoid-v4")
    assert "(default: auto)" in capsys.readouterr().out


INVALID_FLAGS = {
    mbpo: [
        ("--env-id Hoper-v4", "Did you mean: `Hopper`"),
        ("--env-id Hopper-v2", "cannot create Hopper-v2"),
        ("--env-id absent:Env-v0", "No module named 'absent'"),
        ("--env-id CartPole-v1", "must have bounded continuous actions"),
        ("--num-elites 8", "--num-elites must be at most --ensemble-size"),
        ("--tau 1.5", "--tau is 1.5: .* less than or equal to 1"),
        ("--real-ratio 1.5", "--real-ratio is 1.5: .* less than or equal to 1"),
        ("--batch-size 0", "--batch-size is 0: .* greater than 0"),
        ("--gamma nan", "--gamma is nan: "),
        ("--seed -1", "--seed is -1: .* greater than or equal to 0"),
        ("--learning-starts 1", "--learning-starts is 1: .* greater than or equal to 2"),
        ("--rollout-schedule 10 5 1 2", "--rollout-schedule needs START < END"),
        ("--rollout-schedule 0 5 3 2", "--rollout-schedule needs .* MIN <= MAX"),
        ("--obs-dims 4", "has 3 values, expected 4"),
        ("--env-id Absent-v0", "MODULE:ID"),
        ("--preset Hoper", "--preset must be one of .*Hopper"),
        ("--env-kwargs {g:1}", "--env-kwargs must be a JSON object"),
        ("--env-kwargs [1]", "--env-kwargs must be a JSON object"),
        ('--env-kwargs {"gravity":1}', "unexpected keyword argument 'gravity'"),
        ("--action-repeat 0", "--action-repeat is 0: .* greater than 0"),
        ("--rollout-batch-size 10000000000000000", "out of memory: lower --rollout-batch-size"),
        ("--buffer-size 10000000000000 --total-timesteps 10000000000000", "out of memory: .* --buffer-size"),
        ("--hidden-size 1000000", "can't allocate memory"),
        ("--ensemble-size 10000000000", "can't allocate memory"),
        ("--resume", "--resume requires --run-dir"),
        ("--evaluate absent", "cannot load absent/checkpoint.pt"),
        ("--run-dir /dev/null/run", "cannot create --run-dir: .* '/dev/null/run'"),
    ],
    p2p_mpc: [
        ("--plan-horizon 0", "--plan-horizon is 0: .* greater than 0"),
        ("--num-candidates 1000000000", "--num-candidates is 1000000000: .* less than or equal to 10000"),
    ],
    cem_planner: [
        ("--elite-fraction 0.01", "--elite-fraction 0.01 selects none of 64"),
        ("--plan-horizon 0", "--plan-horizon is 0: .* greater than 0"),
        ("--smoothing 1", "--smoothing is 1.0: .* less than 1"),
        ("--population-decay 0.5", "--population-decay is 0.5: .* greater than or equal to 1"),
        ("--population-size 1000000", "--num-particles exceeds"),
        ("--max-horizon 200", "at least twice --max-horizon"),
    ],
    maze_uncertainty: [
        ("--layout ####/#.#/####", "ragged"),
        ("--layout ####/#.x#/####", r"rows of # \(wall\)"),
        ("--layout ####/#.../####", "border of walls"),
        ("--goal 0 0", "is in a wall"),
        ("--goal -1 3", "outside the maze"),
        ("--layout #####/#.#.#/##### --goal 1 1", r"cannot be reached from cell \(1, 3\)"),
        ("--region 0 0 0 7", "must contain some open cells, not all"),
        ("--region 0 0 7 7", "must contain some open cells, not all"),
        ("--discard-fraction 75", "--discard-fraction is 75.0: .* less than or equal to 1"),
    ],
}


@pytest.mark.parametrize(
    ("module", "flags", "message"),
    [
        pytest.param(module, flags, message, id=f"{module.__name__} {flags}")
        for module, cases in INVALID_FLAGS.items()
        for flags, message in cases
    ],
)
def test_invalid_flags_are_rejected(run_cli, module, flags, message):
    with pytest.raises(SystemExit, match=rf"^error: .*{message}.*\Z"):  # one line
        run_cli(module, *flags.split())
    assert not os.listdir()


def test_gpu_without_kernels_is_reported(run_cli, monkeypatch):
    def fail_to_launch(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore details")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail_to_launch)
    with pytest.raises(SystemExit, match=r"^error: .*add --no-cuda: CUDA error: no kernel image .*device\Z"):
        run_cli(mbpo)


def test_flag_of_another_script_is_usage_error(run_cli):
    with pytest.raises(SystemExit, match=r"^2$"):
        run_cli(mbpo, "--num-candidates", 4)
    assert not os.listdir()


@pytest.mark.filterwarnings("ignore:.*WARN")  # from Gymnasium's environment checker
@pytest.mark.parametrize(
    ("spaces", "message"),
    [
        (dict(action_space=Box(0, float("inf"), (1,))), "must have bounded continuous actions"),
        (dict(action_space=Box(-3e38, 3e38, (1,))), "must have bounded continuous actions"),
        (dict(observation_space=Box(0, 255, (8, 8, 3))), "must have vector observations"),
        (dict(observation_space=Dict(camera=Box(0, 255, (64, 64), "uint8"))), "must have vector observations"),
        (dict(observation_space=Box(0, 1, (64, 64))), "must have vector observations"),
        (dict(observation_space=Box(0, 1, (1,))), "has 2 values, expected 1"),
        (dict(observation_space=Sequence(Discrete(2))), "must have vector observations"),
    ],
)
def test_unsupported_spaces_are_rejected(run_cli, register_stub_env, spaces, message):
    with pytest.raises(SystemExit, match=message):
        run_cli(mbpo, "--env-id", register_stub_env(**spaces))
    assert not os.listdir()

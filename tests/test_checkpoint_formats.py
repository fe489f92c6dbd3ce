"""The checkpoints of released versions. Never regenerate the files: they represent what users have stored.

Those of format 2 were written by commit 0825714.
"""

import json
import math
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import mbpo
import p2p_mpc
import p2p_rl
from tests.helpers import ROOT, read_progress, read_scalars


def copy_run(script, format_number):
    """Create the run directory, and return its checkpoint."""
    Path("run").mkdir()
    return torch.load(shutil.copy(ROOT / f"tests/format{format_number}/{script.__name__}.pt", "run/checkpoint.pt"))


@pytest.mark.filterwarnings("ignore:the environment did not repeat")  # the stored episode's seed can exceed 2^31
@pytest.mark.parametrize("format_number", [1, 2])
@pytest.mark.parametrize("any_script", [path.stem for path in sorted(ROOT.glob("tests/format1/*.pt"))], indirect=True)
def test_stored_run_evaluates_and_resumes_with_its_own_flags(any_script, format_number, run_cli, capsys):
    checkpoint = copy_run(any_script, format_number)
    assert checkpoint["format"] == format_number
    expected_return = checkpoint["state"]["run"]["tables"]["progress.csv"][-1][1]
    run_cli(any_script, "--evaluate", "run", "--no-cuda", "--precision", "float32")
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected_return, rel=1e-3, abs=0.005)

    for step_count in 62, 64:
        run_cli(any_script, "--run-dir", "run", "--resume", "--total-timesteps", step_count, "--no-cuda")
    assert [row["step"] for row in read_progress("run")] == [43, 50, 62, 64]
    assert read_scalars("run")["model/epochs"] == {61: 2}
    flags = json.loads(Path("run/args.json").read_text())
    expected = dict(scale_rewards=False, model_max_updates=None, model_nll_beta=0, policy_frequency=1, q_scale=1)
    expected |= dict(discard_visits=False) | json.loads(checkpoint["args"]) | dict(total_timesteps=64)
    names = (expected.keys() & flags.keys()) - any_script.RUNTIME_FLAGS
    assert {name: flags[name] for name in names} == {name: expected[name] for name in names}


@pytest.mark.parametrize("format_number", [1, 2])
def test_stored_critics_keep_their_values(format_number):
    """The default --q-scale must not multiply the output of critics that were trained without it."""
    saved_flags = json.loads(copy_run(mbpo, format_number)["args"])
    trained = mbpo.Trained("run", gym.make(saved_flags["env_id"]), cuda=False)
    obs = torch.randn(5, trained.env.obs_dim)
    action = torch.rand(5, trained.env.action_dim)
    expected = trained.agent.critics.net(torch.cat([obs, action], 1)).amin(0)[:, 0]
    torch.testing.assert_close(trained.agent.critics(obs, action), expected)


def test_run_from_before_interpolated_labels_has_none():
    copy_run(p2p_mpc, 1)
    assert p2p_mpc.read_checkpoint("run")[0].disagreement_scale == 0


@pytest.mark.filterwarnings("ignore:the environment did not repeat")
def test_diverged_model_temperature_is_capped(run_cli):
    checkpoint = copy_run(p2p_rl, 1)
    checkpoint["state"]["model_sac"]["temperature.log_alpha"].fill_(math.log(200))
    torch.save(checkpoint, "run/checkpoint.pt")
    run_cli(p2p_rl, "--run-dir", "run", "--resume", "--total-timesteps", 61, "--no-cuda")
    assert read_scalars("run")["model/alpha"][61] <= 0.2 + 1e-6

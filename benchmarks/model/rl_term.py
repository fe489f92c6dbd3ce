"""What P2P-RL's RL loss does to the error of multi-step rollouts, with each cloning term, on one checkpoint's model.

python -m benchmarks.model.rl_term runs/hopper
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import tyro

import p2p_rl
from benchmarks.common import get_dims
from benchmarks.model.rollout_error import SavedRun, Simulator, measure_errors

# Beside the likelihood, the RL loss needs a --bc-alpha far above the paper's 2 to have a comparable gradient.
SETTINGS = [("likelihood", 0), ("likelihood", 2), ("likelihood", 40), ("error", 0), ("error", 2)]


def main(run_dir: Path, /, length: int = 8, rollouts: int = 600, critic_updates: int = 2000) -> None:
    """Print a CSV row per setting. Each makes one round's RL updates, from the same model and critics, with zeta = 1.

    Args:
        run_dir: a run of mbpo.py
        length: steps per rollout
        rollouts: number of start states
        critic_updates: updates of the model's critics, before any of the model
    """
    run = SavedRun(run_dir)
    simulator = Simulator(run.args)
    args = p2p_rl.preset(run.args.env_id, compile=False, cuda=False, ensemble_size=run.args.ensemble_size)
    args = replace(args, autotune=False, model_alpha=0.03)  # tuning lowers the temperature from 0.2 within a run
    data, holdout = p2p_rl.split_holdout(run.real_buffer, args)  # type: ignore[arg-type]
    initial_sac = p2p_rl.ModelSAC(p2p_rl.ModelMDP(run.model, run.agent), args)
    for _ in range(critic_updates):
        initial_sac.update_critics(*p2p_rl.sample_rows(data, args.model_batch_size))
    start_obs = run.real_buffer.sample(rollouts).obs

    print("env_id,seed,cloning_loss,bc_alpha,gradient_ratio,holdout_error,rollout_error")
    for cloning_loss, bc_alpha in SETTINGS:
        torch.manual_seed(run.args.seed)
        model = p2p_rl.EnsembleDynamics(*get_dims(run.real_buffer), run.model.args)
        model.load_state_dict(run.model.state_dict())
        flags: dict[str, Any] = dict(cloning_loss=cloning_loss, bc_alpha=bc_alpha)
        model_sac = p2p_rl.ModelSAC(p2p_rl.ModelMDP(model, run.agent), replace(args, **flags))
        model_sac.load_state_dict(initial_sac.state_dict())
        metrics = model_sac.fit(data, holdout, torch.ones_like(data.reward))
        gradient_ratio = metrics["model/rl_gradient_norm"] / metrics["model/bc_gradient_norm"]
        generator = run.make_generator(model.sample_outcome)
        rollout_error = torch.cat(measure_errors(generator, start_obs, length, simulator)).nanmean()
        values = (f"{value:.4g}" for value in (gradient_ratio, metrics["model/holdout_error"], rollout_error))
        print(args.env_id, run.args.seed, cloning_loss, bc_alpha, *values, sep=",", flush=True)


if __name__ == "__main__":
    tyro.cli(main)

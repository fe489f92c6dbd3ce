"""Measure one finished run of the maze: the error that its predictors foresee, and the rollouts of several samplers."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import maze_uncertainty as script
from p2p_utils.model_quality import predict_ensemble_mean

TRUE_ERROR = "True error"
LITERAL_PREDICTOR = "Algorithm 1's predictor"
DEFAULT_PREDICTOR = "The default predictor"


class SavedMazeRun:
    """A run's networks on the CPU, and a second error predictor with the same training on real transitions only."""

    def __init__(self, run_dir: Path) -> None:
        args, state = script.read_checkpoint(run_dir)
        self.maze = script.Maze(args.layout, args.goal)
        self.region = script.get_uncertain_region(self.maze, args)
        self.trained = script.Trained(run_dir, self.maze, cuda=False, precision="float32")
        self.args = self.trained.args
        env = self.trained.env
        self.real_buffer = script.ReplayBuffer(args.buffer_size, env.obs_dim, env.action_dim, torch.device("cpu"))
        self.real_buffer.load_state_dict(state["real_buffer"])
        with np.load(run_dir / "rollouts.npz") as arrays:
            self.start_obs = torch.from_numpy(arrays["states"][0])

        torch.manual_seed(args.seed)
        round_count = (self.trained.step - args.learning_starts) // args.model_train_frequency + 1
        literal_args = replace(self.args, disagreement_scale=0)
        literal_args.predictor_updates *= round_count
        self.literal_predictor = script.ErrorPredictor(self.trained.model, literal_args)
        self.literal_predictor.fit(*script.split_holdout(self.real_buffer, args))

    @torch.no_grad()
    def probe_errors(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Return observations that are uniform over the open cells, and the true and predicted errors at each."""
        obs, action = script.sample_probes(self.maze, self.real_buffer.sample(self.real_buffer.size))
        outcome = self.trained.model.sample_outcome(obs, action)
        return obs, {
            TRUE_ERROR: script.compute_true_errors(self.maze, obs, action, outcome),
            LITERAL_PREDICTOR: self.literal_predictor(obs, action)[1],
            DEFAULT_PREDICTOR: self.trained.error_predictor(obs, action)[1],
        }

    def measure_rollouts(self) -> dict[str, tuple[float, float]]:
        """Return the share of rollouts that enter the region, and their mean true error. Only the sampler differs."""
        model = self.trained.model
        agent = self.trained.agent
        planner = script.Planner(self.trained.error_predictor, script.predict_no_termination, agent, self.args)
        short_planner = replace(planner, args=replace(self.args, num_candidates=4, plan_horizon=3))
        samplers = {
            "MBPO": model.sample_outcome,
            "P2P-MPC": planner.sample_outcome,
            "P2P-MPC, L = 4, H = 3": short_planner.sample_outcome,
            f"P2P-MPC, {LITERAL_PREDICTOR}": replace(planner, predictor=self.literal_predictor).sample_outcome,
            "An elite's mean": lambda obs, action: model.predict_outcome(obs, action)[0],
            "The mean of all elites": partial(predict_ensemble_mean, model),
        }
        length = script.get_rollout_length(self.trained.step, self.args)
        metrics = {}
        for name, sample_outcome in samplers.items():
            torch.manual_seed(self.args.seed)
            rollouts = script.RolloutGenerator(
                model, sample_outcome, script.predict_no_termination, agent, self.real_buffer, self.args
            )
            states, errors = script.trace_rollouts(rollouts, self.start_obs, length, self.maze)
            metrics[name] = float(self.region.contains_states(states).any(0).float().mean()), float(errors.mean())
        return metrics

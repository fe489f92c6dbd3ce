# /// script
# requires-python = ">=3.15"
# dependencies = [
#   "torch>=2.16", "numpy", "gymnasium>=1.4", "mujoco>=4.2,<4.3", "imageio", "tyro>=1", "tensorboard", "tqdm",
#   "filelock", "psutil", "pydantic>=2",
# ]
# ///
"""CEM planner: model-predictive control with a learned model, as in PETS.

Fit an ensemble of Gaussian dynamics models to the real transitions. At every step, search for the action sequence with
the highest predicted return, execute its first action, and plan again. The horizon is limited by the model's measured
open-loop error, and a learned value function estimates the return beyond it.

Chua, Calandra, McAllister and Levine, "Deep Reinforcement Learning in a Handful of Trials using Probabilistic Dynamics
Models", NeurIPS 2018. https://arxiv.org/abs/1805.12114
Pinneri et al., "Sample-efficient Cross-Entropy Method for Real-time Planning", CoRL 2020. https://arxiv.org/abs/2008.06389

    python cem_planner.py --env-id Pendulum-v1
"""

import gc
import json
import logging
import math
import os
import random
import re
import signal
import sys
import time
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import count, pairwise, takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, Self

import gymnasium as gym
import imageio
import mujoco
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock
from psutil import virtual_memory
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]
NonNegativeFloat = Annotated[FiniteFloat, Field(ge=0)]


@dataclass
class Args:
    env_id: str = "Pendulum-v1"
    """Gymnasium id, or MODULE:ID for a custom environment; also selects the preset"""
    env_kwargs: str = "{}"
    """keyword arguments of the environment, as JSON"""
    preset: str | None = None
    """task whose preset and termination function to use, such as Hopper (None: from --env-id)"""
    paper: bool = False
    """use the source paper's settings as the defaults"""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1
    """seed of the networks, the sampling and the environments"""
    exp_name: str = Path(__file__).stem
    """experiment name, used in the default run directory"""
    run_dir: Path | None = None
    """run directory (None: runs/{env_id}__{exp_name}__{seed}__{time})"""
    resume: bool = False
    """resume from the checkpoint in --run-dir, or start if there is none"""
    checkpoint_seconds: PositiveFloat = 300.0
    """seconds between checkpoints"""
    evaluate: Path | None = None
    """instead of training, print the return of the agent in this run directory"""
    capture_video: bool = False
    """record a video of the first episode of each evaluation"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "plan-to-predict"
    """W&B project"""
    wandb_entity: str | None = None
    """W&B team (None: the account's default)"""
    cuda: bool = True
    """use a GPU if one is available"""
    compile: bool = True
    """compile the updates and the scoring of plans, and replay them as CUDA graphs on a GPU"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """dtype of the hidden layers' matrix multiplications (auto: bfloat16 if the hardware supports it)"""
    num_threads: PositiveInt | None = None
    """CPU threads (None: torch's default)"""
    total_timesteps: PositiveInt = 10_000
    """length of the run, in environment steps"""
    learning_starts: Annotated[int, Field(ge=2)] = 250
    """environment steps of random actions before learning starts"""
    buffer_size: Annotated[int, Field(ge=2)] = 1_000_000
    """capacity of the buffer of real transitions"""
    obs_dims: PositiveInt | Literal["auto"] | None = None
    """number of leading observation dimensions to keep (None: all; auto: all but Ant's and Humanoid's forces)"""
    obs_noise_std: NonNegativeFloat = 0.0
    """standard deviation of Gaussian noise added to every observation, in the environment's units"""
    learn_termination: bool = False
    """train a termination classifier even if TERMINATION_FUNCTIONS has the task"""
    max_episode_steps: PositiveInt | None = None
    """episode time limit (None: the registered limit, or 1,000 if there is none)"""
    action_repeat: PositiveInt = 1
    """simulator steps per environment step, with the same action; --max-episode-steps counts simulator steps"""
    eval_frequency: PositiveInt = 1000
    """environment steps between evaluations"""
    eval_episodes: PositiveInt = 5
    """episodes per evaluation"""
    single_env: bool = False
    """evaluate in the training instance, which ends its episode: for a simulator that allows only one instance"""

    planner: Literal["cem", "random-shooting"] = "cem"
    """random shooting is one iteration of --population-size uniform samples"""
    population_size: PositiveInt = 64
    """N: action sequences scored in the first iteration"""
    elite_fraction: Annotated[float, Field(gt=0, le=1)] = 0.125
    """K / N: fraction of the sequences to which the Gaussian is fitted, rounded down"""
    cem_iterations: Annotated[int, Field(gt=0, le=100)] = 3
    """J: iterations of sampling and fitting per plan"""
    initial_std: PositiveFloat = 0.5
    """standard deviation at the start of each plan, for actions in [-1, 1]"""
    smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """weight of the previous mean and variance in each iteration"""
    noise_beta: Annotated[float, Field(ge=0, le=10)] = 2.0
    """the noise's power along a sequence is proportional to frequency^-beta (plain CEM: 0, white noise)"""
    keep_fraction: Fraction = 0.3
    """fraction of the best K that is reused in the next iteration, and shifted into the next plan (plain CEM: 0)"""
    population_decay: Annotated[FiniteFloat, Field(ge=1)] = 1.25
    """factor by which the population shrinks per iteration, down to 2K (plain CEM: 1)"""
    num_particles: PositiveInt = 5
    """trajectories simulated per sequence, each with one elite member throughout"""
    plan_horizon: PositiveInt | None = None
    """H: model steps per plan (None: chosen after each fit, from the model's open-loop error)"""
    max_horizon: PositiveInt = 30
    """longest horizon that can be chosen, and the length of each holdout trajectory"""
    max_relative_error: PositiveFloat = 0.3
    """limit on the open-loop error at the chosen horizon, relative to the true state delta"""

    terminal_value: bool = True
    """add the learned value of a plan's last state to its score"""
    updates_per_step: PositiveInt = 4
    """updates per environment step of the SAC agent that learns that value from the real transitions"""
    policy_frequency: PositiveInt = 1
    """critic updates per actor update; each environment step has at least one actor update"""
    batch_size: PositiveInt = 256
    """transitions per SAC batch"""
    hidden_size: PositiveInt = 128
    """width of the two hidden layers of the actor and the critics"""
    gamma: Fraction = 0.99
    """discount factor"""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.01
    """Polyak averaging coefficient of the target critics"""
    policy_lr: PositiveFloat = 1e-3
    """learning rate of the actor and the temperature"""
    q_lr: PositiveFloat = 1e-3
    """learning rate of the critics"""
    q_scale: PositiveFloat = 1.0
    """multiplier of the critics' output, which speeds up the growth of the Q-values"""
    alpha: PositiveFloat = 1.0
    """initial SAC temperature"""
    autotune: bool = True
    """tune the temperature towards the target entropy"""
    target_entropy: FiniteFloat | None = None
    """in nats, for actions in [-1, 1] (None: -action_dim / 2)"""
    critic_layer_norm: bool = True
    """LayerNorm in the critics"""
    scale_observations: bool = True
    """standardise the observations of the actor and the critics"""
    scale_rewards: bool = True
    """divide SAC's rewards by their root mean square"""

    ensemble_size: PositiveInt = 7
    """number of ensemble members"""
    num_elites: PositiveInt = 5
    """number of members, those with the lowest holdout error, used in plans"""
    model_hidden_size: PositiveInt = 200
    """width of a member's hidden layers"""
    model_weight_decay: Annotated[tuple[Fraction, ...], Field(min_length=2)] = (2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4)
    """weight decay per layer; the number of values sets the depth"""
    model_lr: PositiveFloat = 1e-3
    """learning rate of the ensemble"""
    model_peak_lr_ratio: PositiveFloat | None = 5.0
    """a budgeted fit warms up, and decays to 0 from this multiple of --model-lr, or less if its error is low"""
    model_nll_beta: Fraction = 0.5
    """weight each term of the likelihood by its variance to this power and, unless 0, limit outliers (paper: 0)"""
    model_batch_size: PositiveInt = 256
    """transitions per batch, for each member"""
    bootstrap: bool = False
    """train each member on its own bootstrap sample of the transitions"""
    model_train_frequency: PositiveInt = 250
    """environment steps between model fits"""
    model_max_updates: PositiveInt | None = 600
    """maximum updates per fit, with a validation every 50 (paper: None, with a validation every epoch)"""
    model_max_epochs: PositiveInt | None = None
    """maximum epochs per fit"""
    model_patience: NonNegativeInt = 5
    """early stopping: a fit ends after more than this many validations in which no member improves"""
    model_min_improvement: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """relative decrease in holdout error that counts as an improvement"""
    holdout_ratio: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    """fraction of the recent transitions in the holdout set"""
    max_holdout: PositiveInt = 1000
    """approximate maximum size of the holdout set (paper: 5,000)"""
    stable_holdout: bool = True
    """hold out only recent transitions that no fit has trained on"""
    scale_targets: bool = True
    """standardise the ensemble's targets, and preserve its predictions when the scales change"""


# A preset applies to every version of its task. Small tasks get a smaller model, as its size sets a plan's cost.
NARROW: dict[str, Any] = dict(total_timesteps=3000, model_hidden_size=64, model_batch_size=64, scale_rewards=False)
SMALL = dict(NARROW, ensemble_size=4, num_elites=4, num_particles=4, model_max_updates=250, policy_frequency=2)
PRESETS: dict[str, dict[str, Any]] = {
    "Pendulum": dict(SMALL, total_timesteps=2000, initial_std=1.0, max_horizon=20),
    # Most long or high-variance sequences terminate, and only the value accounts for the cart's drift to the rail.
    "InvertedPendulum": dict(NARROW, eval_episodes=2, initial_std=0.2, max_horizon=10, updates_per_step=8),
    # Actions have a quadratic cost, and good ones are small, so the search must be narrow.
    "Reacher": dict(SMALL, total_timesteps=5000, initial_std=0.1),
    # A slow gait is predictable for 30 steps, but the search is worse at that horizon.
    "HalfCheetah": dict(
        learning_starts=1000, eval_frequency=2500, eval_episodes=1, noise_beta=0.25, scale_rewards=False, max_horizon=10
    ),
    "Ant": dict(obs_dims="auto"),
    "Humanoid": dict(obs_dims="auto"),
}
PAPER_SETTINGS: dict[str, Any] = dict(
    precision="float32", scale_targets=False, model_hidden_size=200, ensemble_size=5, model_nll_beta=0.0,
    model_max_updates=None, max_holdout=5000, stable_holdout=False, terminal_value=False, plan_horizon=30,
    num_particles=20, population_size=400, elite_fraction=0.1, cem_iterations=5, noise_beta=0.0, keep_fraction=0.0,
    population_decay=1.0, scale_rewards=False, model_peak_lr_ratio=None, bootstrap=True, num_elites=5,
)  # fmt: skip
PAPER_PRESETS: dict[str, dict[str, Any]] = {}  # --paper is the same for every task


class Transitions(NamedTuple):
    obs: Tensor  # [rows, obs_dim]
    action: Tensor  # [rows, action_dim]
    reward: Tensor  # [rows]
    next_obs: Tensor  # [rows, obs_dim]
    terminated: Tensor  # [rows], bool; false at a truncation

    @property
    def outcome(self) -> Tensor:
        """The model's target (r, s' - s), [rows, 1 + obs_dim]."""
        return torch.cat([self.reward[..., None], self.next_obs - self.obs], -1)

    def select(self, index: Tensor | slice) -> Self:
        return type(self)(*(column[index] for column in self))


class ReplayBuffer:
    """A ring buffer on the device. The newest `size` transitions are valid."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        is_too_large = device.type == "cpu" and 4 * capacity * (2 * obs_dim + action_dim + 2) > virtual_memory().total
        require(not is_too_large, "out of memory: lower --rollout-batch-size, --rollout-schedule or --buffer-size")
        self.capacity = capacity
        self.device = device
        self.size = 0
        self.added_count = 0
        self.counts = torch.zeros(2, dtype=torch.long, device=device)  # size and added_count, for CUDA graphs
        empty = partial(torch.empty, capacity, device=device)
        columns = empty(obs_dim), empty(action_dim), empty(), empty(obs_dim), empty(dtype=torch.bool)
        self.storage = Transitions(*columns, *(empty() for _ in Transitions._field_defaults))  # an added float column

    def add(self, transitions: Transitions) -> None:
        row_count = len(transitions.obs)
        indices = (self.added_count + torch.arange(row_count, device=self.device)) % self.capacity
        for column, values in zip(self.storage, transitions, strict=True):
            column[indices] = values.to(column)
        self.added_count += row_count
        self.keep_newest(min(self.size + row_count, self.capacity))

    def keep_newest(self, size: int) -> None:
        self.size = size
        self.counts.copy_(torch.tensor([size, self.added_count]))

    def sample(self, *shape: int) -> Transitions:
        size, added_count = self.counts
        ages = torch.randint(2**62, shape, device=self.device) % size
        return self.storage.select((added_count - 1 - ages) % self.capacity)

    def state_dict(self) -> dict[str, Any]:
        """Return the valid rows, oldest first. Without the NumPy view, torch.save writes a slice's whole storage."""
        start = (self.added_count - self.size) % self.capacity
        spans = slice(start, start + self.size), slice(max(start + self.size - self.capacity, 0))
        segments = [[torch.from_numpy(column.cpu().numpy()) for column in self.storage.select(span)] for span in spans]
        return {"evicted_count": self.added_count - self.size, "segments": segments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = 0
        self.added_count = state["evicted_count"]
        for segment in state["segments"]:
            for chunk in zip(*(column.split(100_000) for column in segment), strict=True):  # bounds GPU memory
                self.add(Transitions(*chunk))


# --- Networks ---
# A function given to `compile_function`, such as an update or `step_model`, becomes one graph. It, and all it calls:
# - must take tensors whose shapes never change;
# - must keep changing values in tensors (`nn.Buffer`), and update them in place (`copy_`). A Python counter causes a
#   compilation per value, then FailOnRecompileLimitHit; a CUDA graph keeps its first value. Or use --no-compile;
# - must not wait for the device: no `.item()`, boolean indexing, `if` on a tensor, or torch.distributions;
# - has its outputs overwritten by its next call on a GPU.


class EnsembleMLP(nn.Module):
    """Independent MLPs in batched multiplications: [rows, in] or [members, rows, in] -> [members, rows, out]."""

    def __init__(self, member_count: int, sizes: list[int], activation: Callable[[Tensor], Tensor], args: Args) -> None:
        super().__init__()
        self.activation = activation
        self.hidden_dtype = torch.bfloat16 if args.precision == "bfloat16" else torch.float32
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        for fan_in, fan_out in pairwise(sizes):  # nn.Linear's initialisation
            self.weights.append(torch.empty(member_count, fan_in, fan_out).uniform_(-1, 1) / fan_in**0.5)
            self.biases.append(torch.empty(member_count, 1, fan_out).uniform_(-1, 1) / fan_in**0.5)

    def forward(self, x: Tensor, members: Tensor | slice = slice(None)) -> Tensor:
        weights = [weight[members] for weight in self.weights]
        biases = [bias[members] for bias in self.biases]
        x = self.activation(x.expand(len(weights[0]), -1, -1) @ weights[0] + biases[0])
        for weight, bias in zip(weights[1:-1], biases[1:-1], strict=True):
            x = self.activation(x.to(self.hidden_dtype) @ weight.to(self.hidden_dtype) + bias)
        if weights[-1].shape[-1] == 1:  # the compiler fuses a sum, but not a matrix multiplication
            return (x * weights[-1].mT).sum(-1, keepdim=True) + biases[-1]
        return x @ weights[-1] + biases[-1]


class Adam(nn.Module):
    """Adam without graph breaks: torch.optim.Adam.step cannot compile into one graph with the loss and its gradient."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__()
        self.params = list(parameters)
        self.lr = nn.Buffer(torch.tensor(lr), persistent=False)
        self.betas = nn.Buffer(torch.tensor([0.9, 0.999]))
        self.moment_rates = nn.Buffer(torch.ones(2))  # (1 - beta) / (1 - beta^t), which includes the bias correction
        self.exp_avgs = nn.ParameterList(map(torch.zeros_like, self.params)).requires_grad_(False)
        self.exp_avg_sqs = deepcopy(self.exp_avgs)

    def minimize(self, loss: Tensor) -> Tensor:
        grads = torch.autograd.grad(loss, self.params)
        states = zip(self.params, grads, self.exp_avgs, self.exp_avg_sqs, strict=True)
        with torch.no_grad():
            for param, grad, exp_avg, exp_avg_sq in states:
                exp_avg += self.moment_rates[0] * (grad - exp_avg)
                exp_avg_sq += self.moment_rates[1] * (grad**2 - exp_avg_sq)
                param -= self.lr * exp_avg / (exp_avg_sq.sqrt() + 1e-8)
            self.moment_rates.div_(self.moment_rates + self.betas)
        return loss.detach()


class StandardScaler(nn.Module):
    """Standardises each dimension, and clips it to `limit`. A constant dimension is only centred."""

    def __init__(self, dim: int, limit: float = 10.0) -> None:
        super().__init__()
        self.limit = limit
        self.mean = nn.Buffer(torch.zeros(dim))
        self.std = nn.Buffer(torch.ones(dim))

    def fit(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `gain` and `shift`: the old output is gain * new output + shift, in each dimension that was fitted."""
        std, mean = torch.std_mean(x, 0, correction=0)
        gain = std / self.std
        shift = (mean - self.mean) / self.std
        was_fitted = (self.std != 1) & (self.std > 1e-6 * mean.abs()) & (gain.log().abs() < 2)
        self.mean.copy_(mean)
        self.std.copy_(std)
        return gain.where(was_fitted, 1), shift.where(was_fitted, 0)

    def forward(self, x: Tensor) -> Tensor:
        std = torch.where(self.std > 1e-12 + 1e-6 * self.mean.abs(), self.std, 1)
        return ((x - self.mean) / std).clamp(-self.limit, self.limit)

    def inverse_transform(self, x: Tensor) -> Tensor:
        return self.mean + self.std * x


class SoftQNetworks(nn.Module):
    """Twin critics and their target networks."""

    def __init__(self, input_dim: int, lr: float, args: Args) -> None:
        super().__init__()
        self.args = args
        activation = (lambda x: F.relu(F.layer_norm(x, x.shape[-1:]))) if args.critic_layer_norm else F.relu
        self.net = EnsembleMLP(2, [input_dim, args.hidden_size, args.hidden_size, 1], activation, args)
        self.target_net = deepcopy(self.net).requires_grad_(False)
        self.optimizer = Adam(self.net.parameters(), lr)

    def forward(self, obs: Tensor, action: Tensor, use_target: bool = False) -> Tensor:
        net = self.target_net if use_target else self.net
        return self.args.q_scale * torch.minimum(*net(torch.cat([obs, action], -1))[..., 0])

    def update(self, obs: Tensor, action: Tensor, td_target: Tensor) -> tuple[Tensor, Tensor]:
        q_values = self.args.q_scale * self.net(torch.cat([obs, action], -1))[..., 0]  # [2, rows]
        loss = self.optimizer.minimize(((q_values - td_target) ** 2).mean(1).sum())
        for target_param, param in zip(self.target_net.parameters(), self.net.parameters(), strict=True):
            target_param.lerp_(param.detach(), self.args.tau)
        return loss, q_values.detach().mean()


class Temperature(nn.Module):
    def __init__(self, initial_alpha: float, target_entropy: float, args: Args) -> None:
        super().__init__()
        self.target_entropy = target_entropy
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial_alpha)))
        self.optimizer = Adam([self.log_alpha], args.policy_lr if args.autotune else 0.0)

    def forward(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def update(self, entropy: Tensor) -> None:
        self.optimizer.minimize(self.log_alpha * (entropy - self.target_entropy))


class SAC(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.scaler = StandardScaler(obs_dim, 10 if args.scale_observations else math.inf)
        self.reward_scale = nn.Buffer(torch.tensor(1.0))
        self.actor = EnsembleMLP(1, [obs_dim, args.hidden_size, args.hidden_size, 2 * action_dim], F.relu, args)
        self.actor_optimizer = Adam(self.actor.parameters(), args.policy_lr)
        self.critics = SoftQNetworks(obs_dim + action_dim, args.q_lr, args)
        target_entropy = -action_dim / 2 if args.target_entropy is None else args.target_entropy
        self.temperature = Temperature(args.alpha, target_entropy, args)
        self.compiled_update_critics = compile_function(self.update_critics, args)
        self.compiled_update_actor = compile_function(self.update_actor, args)

    def fit_scalers(self, data: Transitions) -> None:
        if self.args.scale_observations:
            self.scaler.fit(data.obs)
        reward_scale = data.reward.square().mean().sqrt()
        if self.args.scale_rewards and reward_scale > 1e-8:  # smaller rewards count as 0
            self.reward_scale.copy_(reward_scale)

    def get_action(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor]:
        """Return a tanh-squashed Gaussian action and its log-probability."""
        mean, log_std = self.actor(self.scaler(obs))[0].chunk(2, -1)  # each [rows, action_dim]
        log_std = log_std.clamp(-20, 2)
        noise = torch.zeros_like(mean) if deterministic else torch.randn_like(mean)
        pre_tanh = mean + log_std.exp() * noise
        log_jacobian = 2 * (math.log(2) - pre_tanh - F.softplus(-2 * pre_tanh))  # log(1 - tanh^2), numerically stable
        log_prob = -0.5 * (noise**2 + math.log(2 * math.pi)) - log_std - log_jacobian
        return pre_tanh.tanh(), log_prob.sum(-1)

    def update_critics(self, *batch: Tensor) -> dict[str, Tensor]:
        data = Transitions(*batch)
        reward_limit = 1000 if self.args.scale_rewards else math.inf  # a new reward can far exceed the fitted scale
        reward = (data.reward / self.reward_scale).clamp(-reward_limit, reward_limit)
        with torch.no_grad():
            next_action, next_log_prob = self.get_action(data.next_obs)
            next_q = self.critics(self.scaler(data.next_obs), next_action, use_target=True)
            td_target = reward + self.args.gamma * ~data.terminated * (next_q - self.temperature() * next_log_prob)
        qf_loss, qf_values = self.critics.update(self.scaler(data.obs), data.action, td_target)
        return {"losses/qf_loss": qf_loss, "losses/qf_values": qf_values}

    def update_actor(self, obs: Tensor) -> dict[str, Tensor]:
        alpha = self.temperature()
        action, log_prob = self.get_action(obs)
        actor_loss = self.actor_optimizer.minimize((alpha * log_prob - self.critics(self.scaler(obs), action)).mean())
        entropy = -log_prob.detach().mean()
        self.temperature.update(entropy)
        return {"losses/actor_loss": actor_loss, "losses/alpha": alpha, "losses/entropy": entropy}

    def update(self, real_buffer: ReplayBuffer, model_buffer: ReplayBuffer, real_ratio: float) -> dict[str, Tensor]:
        """Make the updates of one environment step. On a GPU, they and their sampling are one CUDA graph."""
        real_count = round(real_ratio * self.args.batch_size)
        real_data = real_buffer.sample(self.args.updates_per_step, real_count)
        model_data = model_buffer.sample(self.args.updates_per_step, self.args.batch_size - real_count)
        batches = [torch.cat(pair, 1) for pair in zip(real_data, model_data, strict=True)]  # each [updates, rows, ...]
        for index, batch in enumerate(zip(*batches, strict=True)):
            critic_metrics = self.compiled_update_critics(*batch)
            if index % self.args.policy_frequency == 0:
                actor_metrics = self.compiled_update_actor(batch[0])
        return critic_metrics | actor_metrics


def split_holdout(buffer: ReplayBuffer, args: Args, block_size: int = 1) -> tuple[Transitions, Transitions]:
    """Return the training and holdout sets. A stable holdout has only recent rows, which then move to training."""
    indices = torch.arange(buffer.size, device=buffer.device)
    if args.stable_holdout:
        # Multiples of an irrational number, modulo 1, give each block a fixed rank. They cover [0, 1) evenly.
        ranks = (indices // block_size).double() * (1 + 5**0.5) / 2 % 1
        # A row's age grows faster than max_age, so a training row never returns to the holdout.
        max_age = max(min(buffer.size / 2, args.max_holdout / args.holdout_ratio), 2 * block_size / args.holdout_ratio)
        is_holdout = (ranks < args.holdout_ratio) & ((buffer.added_count - 1 - indices) % buffer.capacity < max_age)
    else:
        ranks = torch.rand(buffer.size, dtype=torch.double, device=buffer.device)[indices // block_size]
        is_holdout = ranks <= ranks.kthvalue(min(math.ceil(args.holdout_ratio * buffer.size), args.max_holdout)).values
    return buffer.storage.select(indices[~is_holdout]), buffer.storage.select(indices[is_holdout])


class EnsembleDynamics(nn.Module):
    """An ensemble of Gaussian models from (s, a) to the outcome (r, s' - s)."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.input_scaler = StandardScaler(obs_dim + action_dim)
        self.outcome_scaler = StandardScaler(1 + obs_dim, 1000 if args.scale_targets else math.inf)
        hidden_sizes = [args.model_hidden_size] * (len(args.model_weight_decay) - 1)
        sizes = [obs_dim + action_dim, *hidden_sizes, 2 * (1 + obs_dim)]
        self.net = EnsembleMLP(args.ensemble_size, sizes, F.silu, args)
        self.max_log_var = nn.Parameter(torch.full((args.ensemble_size, 1, 1 + obs_dim), 0.5))
        self.min_log_var = nn.Parameter(torch.full((args.ensemble_size, 1, 1 + obs_dim), -10.0))
        self.elite_indices = nn.Buffer(torch.arange(args.num_elites))
        self.optimizer = Adam(self.parameters(), args.model_lr)
        self.compiled_update = compile_function(self.update, args)

    def make_inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.input_scaler(torch.cat([obs, action], -1))

    def forward(self, inputs: Tensor, members: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return the mean and the soft-clamped log-variance of the scaled outcome, [members, rows, 1 + obs_dim]."""
        mean, log_var = self.net(inputs, members).chunk(2, -1)
        log_var = self.max_log_var[members] - F.softplus(self.max_log_var[members] - log_var)
        log_var = self.min_log_var[members] + F.softplus(log_var - self.min_log_var[members])
        return mean, log_var

    def compute_loss(self, mean: Tensor, log_var: Tensor, targets: Tensor) -> Tensor:
        """Return twice the Gaussian negative log-likelihood per dimension, summed over members, plus regularisers."""
        squares = (mean - targets) ** 2 * (-log_var).exp()
        weights = (self.args.model_nll_beta * log_var.detach()).exp()  # beta-NLL (Seitzer et al., 2022)
        # Beyond 20 standard deviations, a residual acts as in Huber's loss, so no outlier dominates Adam's moments.
        outlier_weights = (20 / squares.detach().sqrt()).clamp(max=1) if self.args.model_nll_beta else 1
        nll = (outlier_weights * weights / weights.mean() * (squares + log_var)).mean((1, 2)).sum()
        layers = zip(self.args.model_weight_decay, self.net.weights, strict=True)
        weight_penalty = sum(decay / 2 * (weight**2).sum() for decay, weight in layers)
        return nll + weight_penalty + 0.01 * (self.max_log_var - self.min_log_var).relu().mean(0).sum()

    def update(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.optimizer.minimize(self.compute_loss(*self.forward(inputs), targets))

    @torch.no_grad()
    def compute_errors(self, data: Transitions) -> Tensor:
        mean, _ = self(self.make_inputs(data.obs, data.action))
        return ((mean - self.outcome_scaler(data.outcome)) ** 2).mean(2)  # [members, rows]

    @torch.no_grad()
    def fit_scalers(self, data: Transitions) -> None:
        gain, shift = self.input_scaler.fit(torch.cat([data.obs, data.action], -1))
        if self.args.scale_targets:  # the outer layers absorb the scalers' changes, so the predicted mean is preserved
            self.net.biases[0].add_(shift[None] @ self.net.weights[0][:, : len(gain)])
            self.net.weights[0][:, : len(gain)].mul_(gain[:, None])
            gain, shift = self.outcome_scaler.fit(data.outcome)
            self.net.biases[-1][..., : len(gain)].sub_(shift).div_(gain)
            self.net.weights[-1][..., : len(gain)].div_(gain)

    def select_elites(self, holdout: Transitions) -> dict[str, Tensor]:
        errors, indices = self.compute_errors(holdout).mean(1).topk(self.args.num_elites, largest=False)
        self.elite_indices.copy_(indices)
        metrics = dict(holdout_error=errors.mean(), max_log_var=self.max_log_var, min_log_var=self.min_log_var)
        return {f"model/{name}": value.detach().mean() for name, value in metrics.items()}

    def fit(self, data: Transitions, holdout: Transitions) -> dict[str, Any]:
        """Train with early stopping, restore each member's best parameters, and select the elites."""
        args = self.args
        self.fit_scalers(data)
        inputs = self.make_inputs(data.obs, data.action)
        targets = self.outcome_scaler(data.outcome)
        all_rows = torch.arange(len(inputs), device=inputs.device).expand(args.ensemble_size, -1)
        member_rows = torch.randint_like(all_rows, len(inputs)) if args.bootstrap else all_rows
        epoch_size = math.ceil(len(inputs) / args.model_batch_size)  # in updates
        max_updates = min(args.model_max_updates or math.inf, (args.model_max_epochs or math.inf) * epoch_size)
        validation_interval = 50 if args.model_max_updates else epoch_size
        # Large steps raise the error of a converged model, so the rate falls once the median error is under 1 / 20.
        base_lr = args.model_lr * min(20 * self.compute_errors(holdout).mean(0).median().sqrt().item(), 1)
        params = [param.detach() for param in self.optimizer.params]  # each [members, ...]
        best_params = deepcopy(params)
        best_errors = torch.full((args.ensemble_size,), math.inf, device=inputs.device)
        best_update = 0  # the last at which any member improved
        for update in (progress := show_progress(count(1), "fitting the model")):
            if args.model_max_updates and args.model_peak_lr_ratio:  # a linear warm-up, and a linear decay
                fraction = (update - 0.5) / max_updates
                self.optimizer.lr.fill_(base_lr * args.model_peak_lr_ratio * min(fraction / 0.15, 1) * (1 - fraction))
            indices = torch.randint(len(inputs), (args.ensemble_size, args.model_batch_size), device=inputs.device)
            rows = member_rows.gather(1, indices)
            loss = self.compiled_update(inputs[rows], targets[rows])
            if update % validation_interval == 0 or update == max_updates:
                errors = self.compute_errors(holdout).mean(1)
                improved = errors < best_errors * (1 - args.model_min_improvement)
                best_errors = errors.where(improved, best_errors)
                for best_param, param in zip(best_params, params, strict=True):
                    best_param[improved] = param[improved]
                best_update = update if improved.any() else best_update
            progress.total = min(best_update + (args.model_patience + 1) * validation_interval, max_updates)
            if update >= progress.total:
                break
        torch._foreach_copy_(params, best_params)
        return {"model/loss": loss, "model/epochs": update / epoch_size} | self.select_elites(holdout)


# --- Search. It needs only torch, and a function from sequences [N, H, action_dim] to scores [N] ---


class Plan(NamedTuple):
    mean: Tensor  # [H, action_dim]
    std: Tensor  # [H, action_dim]
    best: Tensor  # [K, H, action_dim]: CEM's elites, in descending order of score


def fit_elite_gaussian(samples: Tensor, scores: Tensor, elite_count: int) -> Plan:
    """Fit a Gaussian to the best samples. It has the population variance, so one elite gives 0 and not NaN."""
    best = samples[scores.nan_to_num(-math.inf, posinf=-math.inf).topk(elite_count).indices]
    return Plan(best.mean(0), best.std(0, correction=0), best)


def sample_colored_noise(count: int, like: Tensor, beta: float) -> Tensor:
    """Sample Gaussian noise [count, H, action_dim] of variance 1, with power along H proportional to 1 / f^beta."""
    frequency = torch.fft.fftfreq(len(like), device=like.device).abs().clamp(min=1 / len(like))
    gain = frequency[:, None] ** (-beta / 2)
    white = torch.randn(count, *like.shape, dtype=like.dtype, device=like.device)
    return torch.fft.ifft(torch.fft.fft(white, dim=1) * gain / gain.square().mean().sqrt(), dim=1).real


def cem(
    score: Callable[[Tensor], Tensor],
    start: Plan,
    low: Tensor,
    high: Tensor,
    population_size: int = 400,
    elite_fraction: float = 0.1,
    iterations: int = 5,
    smoothing: float = 0.0,
    noise_beta: float = 0.0,
    keep_fraction: float = 0.0,
    population_decay: float = 1.0,
) -> Plan:
    """The cross-entropy method: sample, clip, score, and fit the elites. The last three arguments make it iCEM."""
    plan = start
    elite_count = int(elite_fraction * population_size + 1e-9)  # 0.29 * 100 is 28.999...
    for iteration in range(iterations):
        size = max(round(population_size * population_decay**-iteration), min(2 * elite_count, population_size))
        reused_elites = plan.best[: round(keep_fraction * elite_count)]
        new_samples = plan.mean + plan.std * sample_colored_noise(size, plan.mean, noise_beta)
        samples = torch.cat([reused_elites, new_samples[len(reused_elites) :]]).clamp(low, high)
        mean, std, best = fit_elite_gaussian(samples, score(samples), elite_count)
        plan = Plan(mean.lerp(plan.mean, smoothing), (std**2).lerp(plan.std**2, smoothing).sqrt(), best)
    return plan


def random_shooting(
    score: Callable[[Tensor], Tensor], horizon: int, low: Tensor, high: Tensor, population_size: int = 1000
) -> Plan:
    """Return the best of `population_size` uniform samples."""
    samples = low.lerp(high, torch.rand(population_size, horizon, len(low), dtype=low.dtype, device=low.device))
    return fit_elite_gaussian(samples, score(samples), 1)


# --- Model-predictive control ---


def get_continuation_mask(data: Transitions) -> Tensor:
    """Return whether each row is followed by the next step of the same episode."""
    return F.pad((data.next_obs[:-1] == data.obs[1:]).all(1) & ~data.terminated[:-1], (0, 1))


@torch.no_grad()
def compute_open_loop_errors(dynamics: Callable[..., Tensor], data: Transitions, args: Args) -> list[float]:
    """For H = 1, 2, ..., return the error after H real actions over the true state delta, both standardised."""
    scaler = StandardScaler(data.obs.shape[1], math.inf).to(data.obs.device)
    scaler.fit(data.next_obs)
    has_successor = get_continuation_mask(data)
    indices = torch.arange(0, len(data.obs), math.ceil(len(data.obs) / 1000), device=data.obs.device)
    start_obs = scaler(data.obs[indices])
    obs = data.obs[indices].expand(args.num_particles, -1, -1)  # [particles, rows, obs_dim]
    errors: list[float] = []
    while len(indices) and len(errors) < args.max_horizon:
        obs = obs + dynamics(obs, data.action[indices].expand(len(obs), -1, -1))[..., 1:]
        true_obs = scaler(data.next_obs[indices])
        true_delta = (true_obs - start_obs).norm(dim=1).mean()
        error = (scaler(obs.mean(0)) - true_obs).norm(dim=1).mean() / (true_delta + 1e-8)
        errors.append(float(error.nan_to_num(100).clamp(max=100)))  # divergence at a long horizon must not stop the run
        is_active = has_successor[indices]
        indices = indices[is_active] + 1
        start_obs = start_obs[is_active]
        obs = obs[:, is_active]
    return errors


def choose_horizon(errors: dict[int, float], max_error: float) -> int:
    """Return the longest horizon up to which the error stays under `max_error`, and at least 1."""
    return max(takewhile(lambda horizon: errors[horizon] < max_error, sorted(errors)), default=1)


class StateValue(SAC):
    """V(s) = Q(s, pi(s)) of a SAC agent that never acts. It is off-policy, so early poor plans do not bias it."""

    def forward(self, obs: Tensor) -> Tensor:
        return self.reward_scale * self.critics(self.scaler(obs), self.get_action(obs, deterministic=True)[0])


class ParticleDynamics(nn.Module):
    """One network per particle, copied from the elites cyclically, so that a particle uses one member throughout."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.ensemble = EnsembleDynamics(obs_dim, action_dim, replace(args, ensemble_size=args.num_particles))

    @torch.no_grad()
    def load_elites(self, model: EnsembleDynamics) -> None:
        members = model.elite_indices[torch.arange(self.ensemble.args.ensemble_size) % len(model.elite_indices)]
        torch._foreach_copy_(self.ensemble.optimizer.params, [param[members] for param in model.optimizer.params])
        self.ensemble.input_scaler.load_state_dict(model.input_scaler.state_dict())
        self.ensemble.outcome_scaler.load_state_dict(model.outcome_scaler.state_dict())

    def forward(self, obs: Tensor, action: Tensor, share_noise: bool = True) -> Tensor:
        """Sample outcomes (r, s' - s), [particles, N, 1 + obs_dim]."""
        mean, log_var = self.ensemble(self.ensemble.make_inputs(obs, action))
        # Common random numbers: the sequences share each particle's noise, so their scores differ by their actions.
        noise = torch.randn(len(mean), 1 if share_noise else mean.shape[1], mean.shape[2], device=obs.device)
        return self.ensemble.outcome_scaler.inverse_transform(mean + (log_var / 2).exp() * noise)


class TrajectoryScorer(nn.Module):
    """Computes the mean over particles of sum gamma^t r_t + gamma^H V(s_H), with no reward after termination."""

    def __init__(
        self, dynamics: ParticleDynamics, termination: "TerminationModel", value: StateValue, args: Args
    ) -> None:
        super().__init__()
        self.dynamics = dynamics
        self.termination = termination
        self.value = value
        self.args = args
        # One model step is compiled per population size, so a new horizon compiles nothing.
        self.get_compiled_step = cache(lambda population_size: compile_function(self.step_model, args))

    def step_model(self, obs: Tensor, total: Tensor, discount: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Advance [particles, N] trajectories. Compiled: see the rules under "Networks"."""
        action = action.expand(len(obs), -1, -1)
        outcome = self.dynamics(obs, action)
        next_obs = obs + outcome[..., 1:]
        total = total + discount * outcome[..., 0]
        survival_probability = 1 - self.termination.compute_probability(obs, action, outcome)
        discount = self.args.gamma * discount * survival_probability
        next_obs = torch.where(discount[..., None] == 0, obs, next_obs)  # a terminated particle must not overflow
        return next_obs, total, discount

    @torch.no_grad()
    def forward(self, obs: Tensor, sequences: Tensor) -> Tensor:
        compiled_step = self.get_compiled_step(len(sequences))
        shape = self.args.num_particles, len(sequences)
        obs = obs.repeat(*shape, 1)
        total = obs.new_zeros(shape)
        discount = obs.new_ones(shape)
        with torch._dynamo.config.patch(recompile_limit=100):
            for action in sequences.transpose(0, 1).contiguous():
                obs, total, discount = compiled_step(obs, total, discount, action)
        if self.args.terminal_value:
            total = total + discount * self.value(obs.flatten(0, 1)).view(shape)
        return total.mean(0)


class Controller(nn.Module):
    """Plans from the real state, executes the first action, and starts the next search from the remaining plan."""

    def __init__(self, scorer: TrajectoryScorer, action_dim: int, horizon: int, args: Args) -> None:
        super().__init__()
        self.scorer = scorer
        self.horizon = horizon
        self.args = args
        self.high = torch.ones(action_dim, device=get_device(args))
        self.reset()

    def reset(self) -> None:
        zeros = self.high.new_zeros(1, len(self.high))
        self.plan = Plan(mean=zeros, std=zeros, best=zeros.expand(0, -1, -1))

    def shift_plan(self) -> Plan:
        """Drop the executed action, zero-pad or truncate the plan to the horizon, and reset its standard deviation."""
        mean, _, best = (F.pad(x[..., 1:, :], (0, 0, 0, self.horizon + 1 - x.shape[-2])) for x in self.plan)
        return Plan(mean, torch.full_like(mean, self.args.initial_std), best)

    def act(self, obs: np.ndarray) -> np.ndarray:
        if obs.ndim > 1:  # a batch has no previous plans
            return np.stack([self.make_eval_policy()(row) for row in obs])
        args = self.args
        score = partial(self.scorer, torch.as_tensor(obs).to(self.high))
        if args.planner == "random-shooting":
            self.plan = random_shooting(score, self.horizon, -self.high, self.high, args.population_size)
        else:
            cem_settings = args.population_size, args.elite_fraction, args.cem_iterations, args.smoothing
            icem_settings = args.noise_beta, args.keep_fraction, args.population_decay
            self.plan = cem(score, self.shift_plan(), -self.high, self.high, *cem_settings, *icem_settings)
        return self.plan.mean[0].cpu().numpy()  # the mean has less sampling noise than the best sample

    def make_eval_policy(self) -> Callable[[np.ndarray], np.ndarray]:
        """Return the policy of a copy with its own plan, because the training episode is still in progress."""
        eval_controller = copy(self)
        eval_controller.reset()
        return eval_controller.act

    def get_extra_state(self) -> dict[str, Any]:
        return {"horizon": self.horizon, "plan": list(self.plan)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.horizon = self.args.plan_horizon or state["horizon"]
        self.plan = Plan(*(x.to(self.high, copy=True) for x in state["plan"]))


# --- Training ---


def build_networks(obs_dim: int, action_dim: int, args: Args) -> dict[str, Any]:
    has_elite = args.elite_fraction * args.population_size >= 1 or args.planner != "cem"
    require(has_elite, f"--elite-fraction {args.elite_fraction} selects none of {args.population_size} sequences")
    require(args.population_size * args.num_particles <= 10**6, "--population-size x --num-particles exceeds 1,000,000")
    model = EnsembleDynamics(obs_dim, action_dim, args).to(get_device(args))
    termination = TerminationModel(obs_dim, action_dim, args)
    particles = ParticleDynamics(obs_dim, action_dim, args)
    scorer = TrajectoryScorer(particles, termination, StateValue(obs_dim, action_dim, args), args)
    agent = Controller(scorer, action_dim, args.plan_horizon or 1, args).to(get_device(args))
    return dict(agent=agent, model=model, termination=termination)


def train(args: Args) -> Controller:
    args = configure_runtime(args)
    has_holdout = min(args.learning_starts, args.buffer_size) >= 2 * args.max_horizon
    require(has_holdout, "--learning-starts and --buffer-size must be at least twice --max-horizon")
    collector = Collector(args)
    dims = collector.env.obs_dim, collector.env.action_dim
    real_buffer = ReplayBuffer(min(args.buffer_size, args.total_timesteps), *dims, get_device(args))
    networks = build_networks(*dims, args)
    agent, model, termination = networks.values()
    value = agent.scorer.value
    run_value_updates = capture_cuda_graph(partial(value.update, real_buffer, real_buffer, 1.0), args)
    components = dict(networks, collector=collector, real_buffer=real_buffer)

    with collector.env, Run(args, components).open() as run:
        for global_step in run.iterate_steps():
            # Plan, and collect one real transition.
            if not collector.episode_actions:  # a new episode has started
                agent.reset()
            with run.time_phase("rollout"):
                is_warmup = global_step <= args.learning_starts
                action = collector.env.action_space.sample() if is_warmup else agent.act(collector.obs)
            transition, episode_metrics = collector.step(action)
            real_buffer.add(transition)
            run.log_metrics(episode_metrics)

            # Fit the model to the real transitions, and choose the horizon from its error on holdout trajectories.
            learning_step = global_step - args.learning_starts
            if learning_step >= 0 and learning_step % args.model_train_frequency == 0:
                with run.time_phase("model"):
                    data, holdout = split_holdout(real_buffer, args, block_size=args.max_horizon)
                    value.fit_scalers(data)
                    run.log_metrics(termination.fit(data, holdout))
                    run.log_metrics(model.fit(data, holdout))
                    agent.scorer.dynamics.load_elites(model)
                    dynamics = partial(agent.scorer.dynamics, share_noise=False)  # so that the rows average the noise
                    errors = dict(enumerate(compute_open_loop_errors(dynamics, holdout, args), start=1))
                    agent.horizon = args.plan_horizon or choose_horizon(errors, args.max_relative_error)
                    run.log_metrics({f"open_loop_error/{horizon:02}": error for horizon, error in errors.items()})
                    run.log_metrics({"model/plan_horizon": agent.horizon})

            # Update the terminal value on batches of real transitions.
            if learning_step >= 0 and args.terminal_value:
                with run.time_phase("policy"):
                    run.log_metrics(run_value_updates(), interval=50)

            if global_step % args.eval_frequency == 0 or global_step == args.total_timesteps:
                run.log_evaluation(agent.make_eval_policy)
    return agent


# --- Termination, the environment and compilation. The algorithm ends above ---

# Map next observations [rows, obs_dim] to `terminated` [rows]. Any other task uses a classifier.
TERMINATION_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "InvertedPendulum": lambda obs: obs[:, 1].abs() > 0.2,
    "InvertedDoublePendulum": lambda obs: 0.6 * (obs[:, 3] + obs[:, 3] * obs[:, 4] - obs[:, 1] * obs[:, 2]) <= 1,
    "Hopper": lambda obs: (obs[:, 0] <= 0.7) | (obs[:, 1].abs() >= 0.2) | (obs[:, 1:].abs() >= 100).any(1),
    "Walker2d": lambda obs: (obs[:, 0] <= 0.8) | (obs[:, 0] >= 2) | (obs[:, 1].abs() >= 1),
    "Ant": lambda obs: (obs[:, 0] < 0.2) | (obs[:, 0] > 1),
    "Humanoid": lambda obs: (obs[:, 0] <= 1) | (obs[:, 0] >= 2),
    "MountainCarContinuous": lambda obs: (obs[:, 0] >= 0.45) & (obs[:, 1] >= 0),
    **dict.fromkeys(("HalfCheetah", "Swimmer", "Reacher", "Pusher", "Pendulum"), lambda obs: obs[:, 0].isnan()),
}


class TerminationModel(nn.Module):
    """Predicts `terminated`: by the task's function of the next observation, or by a classifier of the transition."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        has_state = not args.obs_noise_std and args.obs_dims not in range(5)  # the functions read up to obs[:, 4]
        function = TERMINATION_FUNCTIONS.get(get_task_name(args.preset or args.env_id))
        self.function = function if has_state and not args.learn_termination else None
        self.net = EnsembleMLP(1, [2 * obs_dim + action_dim + 1, 64, 64, 1], F.silu, args)
        self.scaler = StandardScaler(2 * obs_dim + action_dim + 1)
        self.bounds = nn.Buffer(torch.tensor([[-math.inf], [math.inf]]).repeat(1, len(self.scaler.mean)))
        self.is_fitted = nn.Buffer(torch.tensor(False))
        self.optimizer = Adam(self.net.parameters(), 1e-2)
        self.compiled_update = compile_function(self.update, args)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Most rules are thresholds. A large offset on each input outside `bounds` separates them by a wide margin."""
        offsets = 20 * (inputs - inputs.clamp(*self.bounds)).sign()
        return self.net(self.scaler(inputs) + offsets)[0, :, 0]

    def compute_probability(self, obs: Tensor, action: Tensor, outcome: Tensor) -> Tensor:
        next_obs = (obs + outcome[..., 1:]).flatten(0, -2)
        if self.function:
            return (self.function(next_obs) | ~next_obs.isfinite().all(1)).float().view(outcome.shape[:-1])
        logits = self.compute_logits(torch.cat([next_obs, action.flatten(0, -2), outcome.flatten(0, -2)], -1))
        return (self.is_fitted * logits.sigmoid()).nan_to_num(1).view(outcome.shape[:-1])

    def forward(self, obs: Tensor, action: Tensor, outcome: Tensor) -> Tensor:
        """Sample `terminated`, so that stochastic terminations occur at their true rate."""
        probability = self.compute_probability(obs, action, outcome)
        return probability > (0.5 if self.function else torch.rand(probability.shape, device=obs.device))

    def update(self, positives: Tensor, negatives: Tensor, positive_rate: Tensor) -> Tensor:
        """Minimise the cross-entropy. The classes are sampled separately, and reweighted by `positive_rate`."""
        logits = self.compute_logits(torch.cat([positives, negatives]))
        positive_loss = F.softplus(-logits[: len(positives)]).mean()
        negative_loss = (1 - positive_rate) / positive_rate * F.softplus(logits[len(positives) :]).mean()
        # Termination depends on few dimensions. A group lasso on the input layer selects them and limits overfitting.
        input_weight, *other_weights = self.net.weights
        penalty = input_weight.norm(dim=-1).sum() + 5e-4 * sum((weight**2).sum() for weight in other_weights)
        return self.optimizer.minimize(positive_loss + negative_loss + 0.05 * penalty)

    def fit(self, data: Transitions, holdout: Transitions) -> dict[str, Tensor]:
        """Train the classifier, or validate the task's function."""
        if not self.function and data.terminated.any():
            inputs = torch.cat([data.next_obs, data.action, data.outcome], -1)
            self.scaler.fit(inputs)
            positive_rate = data.terminated.float().mean()
            positives = inputs[data.terminated]
            negatives = positives if positive_rate == 1 else inputs[~data.terminated]
            low, high = negatives.aminmax(dim=0)  # each bound is halfway to the nearest terminal row beyond these
            self.bounds[0] = (low + positives.where(positives < low, -math.inf).amax(0)) / 2
            self.bounds[1] = (high + positives.where(positives > high, math.inf).amin(0)) / 2
            for lr in show_progress(np.linspace(1e-2, 0, 500 if self.is_fitted else 3000), "fitting the classifier"):
                self.optimizer.lr.fill_(lr)
                indices = torch.randint(2**62, (640,), device=inputs.device)  # of 128 terminal rows and 512 others
                batches = positives[indices[:128] % len(positives)], negatives[indices[128:] % len(negatives)]
                self.compiled_update(*batches, positive_rate)
            self.is_fitted.fill_(True)
        test_data = data if self.function else holdout
        probability = self.compute_probability(test_data.obs, test_data.action, test_data.outcome).detach()
        error_count = (probability - test_data.terminated.float()).abs().sum()
        is_consistent = not self.function or error_count <= 1 + 0.05 * data.terminated.sum()
        require(is_consistent, f"TERMINATION_FUNCTIONS is wrong on {error_count:.0f} rows: add --learn-termination")
        return {"model/mistakes_per_termination": error_count / test_data.terminated.sum().clamp(min=1)}


class NormalizedEnv(gym.ObservationWrapper):
    """Exposes flat float32 observations, and flat actions in [-1, 1]."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        actions: Any = env.action_space
        is_continuous = isinstance(actions, gym.spaces.Box) and actions.dtype.kind == "f"
        is_bounded = is_continuous and np.abs([actions.low, actions.high]).max() < 1e30  # float32's max means unbounded
        require(is_bounded, f"{args.env_id} must have bounded continuous actions, but has {actions}")
        space = env.observation_space
        is_vector = space.is_np_flattenable and len(space.shape or ()) < 3 and gym.spaces.flatdim(space) < 4096
        require(is_vector, f"{args.env_id} must have vector observations of under 4,096 values, but has {space}")
        if args.obs_dims == "auto":  # by the observation's size in Gymnasium's Ant and Humanoid, v4 and v5
            args.obs_dims = {111: 27, 105: 27, 376: 45, 348: 45}.get(gym.spaces.flatdim(space))
        self.action_bias = (actions.high + actions.low) / 2
        self.action_scale = (actions.high - actions.low) / 2
        self.action_dim = actions.low.size
        self.obs_dim = args.obs_dims or gym.spaces.flatdim(space)
        self.action_space = gym.spaces.Box(-1, 1, (self.action_dim,))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (self.obs_dim,))
        self.spaces = f"{self.obs_dim} observations and actions from {actions.low.tolist()} to {actions.high.tolist()}"
        self.first_observations: list[np.ndarray] | None = None  # a list only in the training instance

    def flatten_obs(self, obs: Any) -> np.ndarray:
        """Return [..., obs_dim] in float64, from an element of the observation space or from flat rows."""
        space = self.env.observation_space
        if not isinstance(obs, np.ndarray) or obs.shape == space.shape:
            obs = np.ravel(obs) if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs)
        obs = np.array(obs, float)[..., : self.args.obs_dims]
        require(obs.shape[-1] == self.obs_dim, f"the observation has {obs.shape[-1]} values, expected {self.obs_dim}")
        require(np.isfinite(obs).all(), "the observation has NaN or infinite values")
        return obs

    def observation(self, obs: Any) -> np.ndarray:
        obs = self.flatten_obs(obs)
        if self.first_observations is not None and len(self.first_observations) < 100:
            self.first_observations.append(obs)
            ranges = np.ptp(self.first_observations, axis=0)
            dims = np.flatnonzero((ranges > 1e-5) & (ranges < 1e-6 * abs(obs)) & (len(self.first_observations) == 100))
            require(not len(dims), f"float32 cannot resolve observation dimensions {dims}: remove their offset")
        std = self.args.obs_noise_std
        return (obs + (self.np_random.normal(0, std, self.obs_dim) if std else 0)).astype(np.float32)

    def rescale_action(self, action: np.ndarray) -> np.ndarray:
        require(np.isfinite(action).all(), "the agent's action is NaN: training has diverged")
        space: Any = self.env.action_space
        action = action.reshape(action.shape[:-1] + space.shape)
        return (self.action_bias + self.action_scale * action).clip(space.low, space.high)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, terminated, truncated, info = super().step(self.rescale_action(action))
        reward = np.asarray(reward).astype(float)
        require(reward.size == 1 and np.isfinite(reward), "the reward must be one finite number")
        success = np.ravel(info.get("is_success", info.get("success", ())))
        info = {"success": float(success[0])} if success.tolist() in ([0], [1]) else {}
        return obs, reward.item(), bool(terminated), bool(truncated), info


def make_env(args: Args) -> NormalizedEnv:
    # MuJoCo's default handler writes a log file to the working directory, and warns about HalfCheetah's XML file.
    mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print(f"MuJoCo: {text}", file=sys.stderr))
    warnings.filterwarnings("ignore", ".*is out of date")
    warnings.filterwarnings("error", ".*(old step API|not a tuple of the form)")
    with explain_errors("--env-kwargs must be a JSON object", ValueError, TypeError):
        kwargs: dict[str, Any] = {**json.loads(args.env_kwargs)}
    if args.capture_video:
        kwargs["render_mode"] = "rgb_array"
        if re.match("(Ant|HalfCheetah|Hopper|Humanoid|Swimmer|Walker2d)-", args.env_id) and "camera" not in str(kwargs):
            kwargs["camera_name"] = "track"  # the default camera does not follow the agent
    context = f"cannot create {args.env_id} (another package's id needs its module, as in MODULE:ID)"
    error_types = gym.error.Error, ImportError, *([TypeError] if kwargs else [])
    with explain_errors(context, *error_types), isolate_rng(args, ENV_STREAM):  # a randomised task follows the seed
        env = gym.make(args.env_id, args.max_episode_steps, **kwargs)
    wrappers = re.findall("NormalizeObservation|NormalizeReward", str(env))
    require(not wrappers, f"remove {wrappers}: checkpoints cannot save their statistics, and the agent has its own")
    if not (env.spec and env.spec.max_episode_steps):
        print(f"{args.env_id} has no time limit: using --max-episode-steps 1000.", file=sys.stderr)
        args.max_episode_steps = 1000
        env = gym.wrappers.TimeLimit(env, args.max_episode_steps)
    return NormalizedEnv(gym.wrappers.RepeatAction(env, args.action_repeat) if args.action_repeat > 1 else env, args)


def are_instances_independent(args: Args) -> bool:
    """Return whether two instances with one seed take equal steps. They differ if they share a simulator or a robot."""
    make_second_env = explain_errors("if only one instance can be open, add --single-env", Exception)(make_env)
    with make_env(args) as first, make_second_env(args) as second:
        for env in first, second:
            env.reset(seed=seed_global_rngs(args.seed) % 2**31)
        steps = [isolate_rng(args, ENV_STREAM)(env.step)(np.ones(env.action_dim, "float32")) for env in (first, second)]
    return np.array_equal(steps[0][0], steps[1][0])


class Collector:
    def __init__(self, args: Args) -> None:
        self.is_isolated = not args.single_env and are_instances_independent(args)  # from evaluation
        self.env = make_env(args)
        self.env.first_observations = []
        self.env.action_space.seed(args.seed)
        self.start_episode(0)

    def start_episode(self, episode_index: int) -> None:
        self.episode_index = episode_index
        self.episode_actions: list[list[float]] = []
        self.episode_return = 0.0
        self.obs, _ = self.env.reset(seed=seed_global_rngs(self.env.args.seed, 0, episode_index) % 2**31)

    def step(self, action: np.ndarray) -> tuple[Transitions, dict[str, float]]:
        next_obs, reward, terminated, truncated, info = self.env.step(action)
        columns = self.obs, action, reward, next_obs, terminated
        transition = Transitions(*(torch.tensor(column)[None] for column in columns))
        self.obs = next_obs
        self.episode_return += reward
        self.episode_actions.append(action.tolist())
        if not (terminated or truncated):
            return transition, {}
        metrics = dict(info, episodic_return=self.episode_return, episodic_length=len(self.episode_actions))
        self.start_episode(self.episode_index + 1)
        return transition, {f"charts/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        rng = self.env.action_space.np_random.bit_generator.state
        return {"episode": self.episode_index, "actions": self.episode_actions, "obs": self.obs.tolist(), "rng": rng}

    def restore(self, state: dict[str, Any], buffer: ReplayBuffer) -> None:
        """Replay the current episode or, if that differs, the whole run. An action is sent only to its own state."""
        self.env.action_space.np_random.bit_generator.state = state["rng"]
        for episode_index, row_count in (state["episode"], len(state["actions"])), (0, buffer.size):
            self.env.close()
            self.env.env = make_env(self.env.args).env
            self.start_episode(episode_index)
            for index in show_progress(range(buffer.added_count - row_count, buffer.added_count), "replaying"):
                if self.obs.tolist() != buffer.storage.obs[index % buffer.capacity].tolist():
                    break
                self.step(buffer.storage.action[index % buffer.capacity].cpu().numpy())
            else:
                if self.obs.tolist() == state["obs"]:
                    return
        warnings.warn("the environment did not repeat its episode, so a new one starts", stacklevel=1)
        self.start_episode(state["episode"] + 1)


def evaluate_policy(make_policy: Callable, env: NormalizedEnv, run_dir: Path, global_step: int) -> dict[str, float]:
    """Return the mean return, and the success rate if the task reports it, with the same seeds at every call."""
    args = env.args
    totals: Any = Counter()
    with isolate_rng(args, EVAL_STREAM), ExitStack() as stack:
        if args.capture_video:
            path = run_dir.resolve() / "videos" / f"step{global_step}-seed{args.seed}.mp4"
            path.parent.mkdir(exist_ok=True)
            fps = env.metadata.get("render_fps", 30) / args.action_repeat
            video = stack.enter_context(imageio.get_writer(path, fps=fps, macro_block_size=2))
            tqdm.write(f"Recording {path}")
        progress = stack.enter_context(show_progress(desc="evaluating", total=args.eval_episodes, miniters=0))
        for episode in range(args.eval_episodes):
            policy = make_policy()
            seed_global_rngs(args.seed, EVAL_STREAM, episode)
            obs, _ = env.reset(seed=(args.seed + 1_000_000 * (episode + 1)) % 2**31)
            is_done = False
            while not is_done:
                obs, reward, terminated, truncated, info = env.step(policy(obs))
                totals["return"] += reward
                is_done = terminated or truncated
                progress.update(is_done)
                if args.capture_video and episode == 0:
                    with explain_errors('--capture-video needs render_mode="rgb_array", and pygame or EGL', Exception):
                        video.append_data(np.asarray(env.render()))
            totals.update(info)
    return {f"eval/{name}": total / args.eval_episodes for name, total in totals.items()}


show_progress = partial(tqdm, leave=False, delay=2)  # a second bar, for a phase that lasts over 2 seconds
# Keys of the random streams that are isolated from training. A variant can use a step number as a key.
EVAL_STREAM = -1
ENV_STREAM = -4


class RunError(Exception):
    """An error that the user can correct. `main` prints it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


@contextmanager
def explain_errors(context: str, *error_types: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_types as error:
        raise RunError(f"{context}: {str(error).strip().partition('\n')[0]}") from error


def get_device(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


def compile_function(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """Compile `function`, with its gradients and Adam steps, into one graph. It must obey the rules in "Networks"."""
    is_cpu = get_device(args).type == "cpu"
    if args.compile:
        # Preserve eager mode's random numbers and their order. On a CPU, build one C++ file instead of one per kernel.
        options: dict[str, Any] = {"fallback_random": True, "reorder_for_locality": False, "cpp_wrapper": is_cpu}
        options["cpp.vec_isa_ok"] = True  # skips a test build and a subprocess for each of the CPU's instruction sets
        function = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        function = torch._dynamo.config.patch(trace_autograd_ops=True)(function)
    if is_cpu and torch.cpu.get_capabilities().get("avx512_bf16") and not torch.cpu.get_capabilities().get("amx_bf16"):
        # This selects oneDNN, which is twice as fast as MKL on AMD Zen 4 and later. Only AMX would round to bfloat16.
        return torch.backends.mkldnn.flags(enabled=True, allow_tf32=None, fp32_precision="bf16")(function)
    return capture_cuda_graph(function, args)


def capture_cuda_graph(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """On a GPU, capture the kernels of `function` after three warm-up calls, then replay them."""
    call_indices = count()
    static = SimpleNamespace(graph=None)

    def replay_graph(*inputs: Tensor) -> Any:
        if next(call_indices) < 3 or torch.cuda.is_current_stream_capturing():  # a graph can contain another function
            return function(*inputs)
        if static.graph is None:
            gc.collect()  # freeing an earlier graph during capture would invalidate the capture
            static.graph = torch.cuda.CUDAGraph()
            static.inputs = [tensor.clone() for tensor in inputs]
            with torch.cuda.graph(static.graph):
                static.outputs = function(*static.inputs)
        for static_input, tensor in zip(static.inputs, inputs, strict=True):
            static_input.copy_(tensor)
        static.graph.replay()
        return static.outputs

    return replay_graph if args.compile and get_device(args).type == "cuda" else function


def seed_global_rngs(*keys: int) -> int:
    """Seed the global generators of Python and NumPy, which many environments use. Return the seed."""
    seed = (hash(keys) + keys.count(-2)) % 2**32  # hash(-2) equals hash(-1)
    random.seed(seed)
    np.random.seed(seed)
    return seed


@contextmanager
def isolate_rng(args: Args, stream: int) -> Iterator[None]:
    """Seed all global generators from `args.seed` and `stream`, and restore their states on exit."""
    devices = [torch.cuda.current_device()] if get_device(args).type == "cuda" else []
    with torch.random.fork_rng(devices), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        torch.manual_seed(seed_global_rngs(args.seed, stream))
        yield


def validate_args(flags: dict[str, Any]) -> Args:
    try:
        return TypeAdapter(Args).validate_python(flags)
    except ValidationError as error:
        detail: Any = error.errors()[0]
        raise RunError(f"--{detail['loc'][0].replace('_', '-')} is {detail['input']}: {detail['msg']}") from error


def configure_runtime(args: Args) -> Args:
    """Validate `args`, configure and seed torch, and return a copy with `cuda`, `precision` and `compile` resolved."""
    args = validate_args(asdict(args))
    require(args.num_elites <= args.ensemble_size, "--num-elites must be at most --ensemble-size")
    require(args.run_dir or not args.resume, "--resume requires --run-dir")
    require(not args.track or find_spec("wandb"), "--track requires: pip install wandb")
    require(not args.capture_video or find_spec("imageio_ffmpeg"), "--capture-video needs pip install imageio-ffmpeg")
    args.cuda = get_device(args).type == "cuda"
    if args.capture_video and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # headless rendering
    # Earlier runs' graphs count towards the recompile limit. This also loads Triton, which segfaults after Mesa.
    torch.compiler.reset()
    with explain_errors("torch cannot use this GPU, so add --no-cuda", RuntimeError):
        torch.ones(1, device=get_device(args))  # launches a kernel
    if args.precision == "auto":
        has_bfloat16 = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
        if args.cuda:
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        args.precision = "bfloat16" if has_bfloat16 else "float32"
    if args.compile:
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # warns of missing CUDA on CPU runs
        try:
            with tqdm(desc="starting the compiler", bar_format="{desc}", leave=False):
                compile_function(lambda x: -x, args)(torch.ones(1, device=get_device(args)))
        except RuntimeError as error:  # no C++ compiler, Python headers or Triton
            print(f"Running uncompiled, which is slower: {str(error).splitlines()[0]}", file=sys.stderr)
            args.compile = False
    torch.empty(32_000_000, dtype=torch.uint8)  # raises glibc's mmap threshold, avoiding page faults in each update
    torch.set_num_threads(args.num_threads or torch.get_num_threads())
    torch.manual_seed(args.seed)
    return args


# --- Checkpoints, the run directory and the command line ---

# A resumed run takes these from its new command, except --paper's precision. Of the others, MUTABLE_FLAGS may change.
RUNTIME_FLAGS = {
    "cuda", "compile", "precision", "num_threads", "run_dir", "resume", "checkpoint_seconds", "evaluate",
    "capture_video", "track", "wandb_project_name", "wandb_entity",
}  # fmt: skip
MUTABLE_FLAGS = {"total_timesteps", "exp_name", "eval_episodes", "eval_frequency", "learn_termination", "single_env"}
# The values that a run had if its checkpoint is older than the flag. A deleted flag stays here, and is ignored.
IMPLICIT_FLAGS: dict[str, Any] = dict(scale_rewards=False, model_nll_beta=0, model_max_updates=None)
IMPLICIT_FLAGS.update(model_peak_lr_ratio=None, policy_frequency=1, q_scale=1)
FORMAT_1_NAMES = dict(
    real="real_buffer", ends="termination", forgotten="evicted_count", parts="segments", warm_up="rng", copy="ensemble",
    steps_done="completed_steps", means="exp_avgs", squares="exp_avg_sqs", rates="moment_rates", target="target_net",
    elites="elite_indices", ever_ended="is_fitted", updates="update_count", score="scorer",
)  # fmt: skip


def migrate_format_1(value: Any, new_input_count: int, path: str = "") -> Any:
    """Rename the keys, and give the termination classifier's new inputs zero weights."""
    if isinstance(value, dict):
        rename = partial(re.sub, r"\w+", lambda match: FORMAT_1_NAMES.get(match[0], match[0]))
        return {rename(key): migrate_format_1(x, new_input_count, f"{path}.{key}") for key, x in value.items()}
    is_input = re.search(r"\.ends\.(scaler|.*(weights|means|squares)\.0$)", path)
    return F.pad(value, (0, 0, 0, new_input_count)[-2 if value.ndim == 1 else 0 :]) if is_input else value


def read_checkpoint(run_dir: Path) -> tuple[Args, dict[str, Any]]:
    """Return the run's arguments, with defaults for RUNTIME_FLAGS, and the state of each component."""
    path = Path(run_dir, "checkpoint.pt")
    with explain_errors(f"cannot load {path}", Exception), zipfile.ZipFile(path) as archive:
        require(archive.testzip() is None, "checksum mismatch")  # torch.load does not verify checksums
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
        require(checkpoint["format"] <= 2, f"format {checkpoint['format']} requires a newer script")
        flags = IMPLICIT_FLAGS | json.loads(checkpoint["args"])
        omitted_names = RUNTIME_FLAGS - PAPER_SETTINGS.keys() if flags.get("paper") else RUNTIME_FLAGS
        flags = {name: value for name, value in flags.items() if name not in omitted_names}
        active_flags = {name for name, value in flags.items() if value}  # an unknown flag is harmless if it is off
        require(active_flags <= {*asdict(Args()), *IMPLICIT_FLAGS}, f"it was written by {checkpoint['script']}")
        state = checkpoint["state"]
    if checkpoint["format"] == 1:
        state = migrate_format_1(state, len(state["model"]["input_scaler.mean"]) + 1)
    return validate_args(flags), state


def load_components(state: dict[str, Any], components: dict[str, Any], env: NormalizedEnv) -> None:
    saved_spaces = state["run"].get("spaces", env.spaces)
    require(saved_spaces == env.spaces, f"the run's spaces had {saved_spaces}, but the environment's have {env.spaces}")
    for name in sorted(components.keys() - {"collector"}):  # the collector replays the loaded transitions instead
        with explain_errors(f"the checkpoint's `{name}` does not match the script", RuntimeError, KeyError):
            components[name].load_state_dict(components[name].state_dict() | state[name])  # new entries keep defaults


class Run:
    """Owns the run directory: logs, timers, and checkpoints of `components`, which implement `state_dict`."""

    def __init__(self, args: Args, components: dict[str, Any]) -> None:
        self.args = args
        self.components: dict[str, Any] = components | {"run": self}
        self.collector = components["collector"]
        self.name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 10**6}")
        self.directory = args.run_dir or Path("runs", self.name)
        self.global_step = 0
        self.completed_steps = 0
        self.stop_signal = 0
        self.is_in_phase = False
        self.start_time = self.last_save_time = time.perf_counter()
        self.seconds = {"model": 0.0, "rollout": 0.0, "policy": 0.0}
        header = ["step", "eval_return", "wall_seconds", *(f"{phase}_seconds" for phase in self.seconds)]
        self.tables: dict[str, list[list]] = {"progress.csv": [header]}

    @contextmanager
    def open(self) -> Iterator[Self]:
        args = self.args
        is_resuming = args.resume and (self.directory / "checkpoint.pt").exists()
        filenames = "checkpoint.pt", "progress.csv", "args.json", "script.py"
        has_run = any((self.directory / filename).exists() for filename in filenames)
        require(is_resuming or not has_run, f"{self.directory} contains a run: --resume it, or change --run-dir")
        with explain_errors("cannot create --run-dir", OSError):
            self.directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            with explain_errors("another process is using the run; if none is, remove its lock file", TimeoutError):
                stack.enter_context(FileLock(self.directory / "run.lock", timeout=0))
            if is_resuming:
                self.restore()
            if args.track:
                import wandb

                settings: Any = dict(id=self.name[-64:], name=self.name, config=asdict(args), resume="allow")
                with explain_errors("--track failed", wandb.Error):
                    self.wandb_run = wandb.init(args.wandb_entity, args.wandb_project_name, self.directory, **settings)
                stack.callback(self.wandb_run.finish)
                self.wandb_run.define_metric("*", step_metric="global_step")
            for signal_number in signal.SIGTERM, signal.SIGINT:
                with suppress(ValueError):  # only the main thread can handle signals
                    stack.callback(signal.signal, signal_number, signal.signal(signal_number, self.request_stop))
            self.writer = SummaryWriter(self.directory, purge_step=self.completed_steps + 1)
            stack.callback(explain_errors("cannot write the logs; the disk may be full", OSError)(self.writer.close))
            if not is_resuming:
                self.save()
            self.write_tables()  # this and `purge_step` discard what was logged after the checkpoint
            self.write_configuration(is_resuming)
            stack.callback(torch._dynamo.callback_handler.clear)  # `iterate_steps` adds callbacks
            try:
                yield self
            except Exception as error:
                with explain_errors(f"at step {self.global_step}", RunError):
                    if not self.is_in_phase:  # the environment failed, so the networks and buffers are consistent
                        self.save()
                    raise error

    def restore(self) -> None:
        saved_args, state = read_checkpoint(self.directory)
        require(self.components.keys() <= state.keys(), f"{self.directory} was written by another script")
        for name in vars(saved_args).keys() - RUNTIME_FLAGS - MUTABLE_FLAGS:
            value = getattr(self.args, name)
            saved_value = getattr(saved_args, name)
            require(value == saved_value, f"--{name.replace('_', '-')} is {value}, but the run has {saved_value}")
        completed_steps = state["run"]["completed_steps"]
        require(completed_steps <= self.args.total_timesteps, f"--total-timesteps must be at least {completed_steps}")
        load_components(state, self.components, self.collector.env)
        self.collector.restore(state["collector"], self.components["real_buffer"])
        time.sleep(1 - time.time() % 1)  # TensorBoard orders event files by a timestamp in whole seconds

    def write_configuration(self, is_resuming: bool) -> None:
        args = self.args
        runtime = dict(device=torch.cuda.get_device_name() if args.cuda else "cpu", precision=args.precision)
        runtime["preset"] = name if (name := get_task_name(args.preset or args.env_id)) in PRESETS else "none"
        runtime["evaluation"] = "independent" if self.collector.is_isolated else "ends the training episode"
        if termination := self.components.get("termination"):
            runtime["termination"] = "function" if termination.function else "classifier"
        print(*(f"{name}: {value}," for name, value in runtime.items()), f"run directory: {self.directory}")
        if args.total_timesteps < args.learning_starts:
            print("--total-timesteps is below --learning-starts, so nothing is learned.", file=sys.stderr)
        versions = {module.__name__: module.__version__ for module in (torch, np, gym, mujoco)}
        configuration = json.dumps(asdict(args) | dict(versions=versions, runtime=runtime), indent=2, default=str)
        (self.directory / "args.json").write_text(configuration)
        self.writer.add_text("hyperparameters", f"```\n{configuration}\n```", self.global_step)
        source = Path(__file__).read_bytes()
        if source not in map(Path.read_bytes, self.directory.glob("script*.py")):
            (self.directory / (f"script-step{self.global_step}.py" if is_resuming else "script.py")).write_bytes(source)
            if is_resuming:
                print("The script has changed since this run was saved.", file=sys.stderr)

    def iterate_steps(self) -> Iterator[int]:
        """The estimate of the remaining time omits compilation, and the warm-up, which has its own bar."""
        torch._dynamo.on_compile_start(lambda _: self.progress_bar.display("compiling"))
        torch._dynamo.on_compile_end(lambda _: self.progress_bar.unpause() or self.progress_bar.refresh())
        total = self.args.total_timesteps
        for description, last_step in ("warm-up", min(self.args.learning_starts, total)), ("training", total):
            steps = range(self.global_step + 1, last_step + 1)
            options: Any = dict(initial=self.global_step, smoothing=0, miniters=1) if steps else dict(disable=True)
            self.progress_bar = tqdm(steps, description, last_step, **options)
            for step in self.progress_bar:
                self.save_if_due()
                self.global_step = step
                yield step
                self.completed_steps = step
        self.save()

    def request_stop(self, signal_number: int, frame: object) -> None:
        self.stop_signal = signal_number
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(2, b"\nSaving a checkpoint after this step. Ctrl-C exits immediately.\n")  # print is not reentrant

    def save_if_due(self) -> None:
        """Call this only before the current step has changed any state, because a resumed run repeats the step."""
        if self.stop_signal or time.perf_counter() - self.last_save_time > self.args.checkpoint_seconds:
            self.save()
        if self.stop_signal:
            tqdm.write(f"Stopped. To continue, add: --run-dir {self.directory} --resume", sys.stderr)
            sys.exit(128 + self.stop_signal)

    def save(self) -> None:
        """Replace checkpoint.pt atomically, unless a parameter is not finite."""
        for name, component in self.components.items():
            params = component.parameters() if isinstance(component, nn.Module) else []
            require(all(param.isfinite().all() for param in params), f"a parameter of `{name}` is NaN or infinite")
        state = {name: component.state_dict() for name, component in self.components.items()}
        flags = json.dumps(asdict(self.args), default=str)
        temporary_path = self.directory / "checkpoint.partial"
        with explain_errors("cannot save; the disk may be full", OSError, RuntimeError), ExitStack() as stack:
            self.writer.flush()
            stack.callback(temporary_path.unlink, missing_ok=True)
            torch.save(dict(format=2, script=Path(__file__).name, args=flags, state=state), temporary_path)
            with open(temporary_path, "r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(self.directory / "checkpoint.pt")
        self.last_save_time = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        cuda_rng = [torch.cuda.get_rng_state()] if self.args.cuda else []
        state = dict(name=self.name, completed_steps=self.completed_steps, seconds=self.seconds, tables=self.tables)
        state |= dict(wall_seconds=time.perf_counter() - self.start_time, rng=[torch.get_rng_state(), *cuda_rng])
        return state | dict(spaces=self.collector.env.spaces)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in ("name", "completed_steps", "seconds", "tables")})
        self.global_step = self.completed_steps
        self.start_time -= state["wall_seconds"]
        torch.set_rng_state(state["rng"][0])
        if self.args.cuda and state["rng"][1:]:
            torch.cuda.set_rng_state(state["rng"][1])

    @contextmanager
    def time_phase(self, phase: str) -> Iterator[None]:
        start_time = time.perf_counter()
        self.is_in_phase = True
        yield
        torch.get_device_module(get_device(self.args)).synchronize()
        self.is_in_phase = False
        self.seconds[phase] += time.perf_counter() - start_time

    def log_metrics(self, metrics: dict[str, Any], interval: int = 1) -> None:
        """Every `interval` steps, write the values, and raise RunError if one is not finite."""
        if self.global_step % interval:
            return
        for tag, metric in metrics.items():
            value = float(metric)
            require(math.isfinite(value), f"{tag} is {value}")
            self.writer.add_scalar(tag, value, self.global_step)
            if self.args.track:
                self.wandb_run.log({tag: value, "global_step": self.global_step})

    def log_evaluation(self, make_policy: Callable[[], Callable]) -> None:
        """Unless --single-env is set, evaluate in a new instance, which leaves the training instance unchanged."""
        # If the environment fails now, this step is saved as complete, unless it would leave no final evaluation.
        self.completed_steps = min(self.global_step, self.args.total_timesteps - 1)
        with nullcontext(self.collector.env) if self.args.single_env else make_env(self.args) as env:
            metrics = evaluate_policy(make_policy, env, self.directory, self.global_step)
        if not self.collector.is_isolated:
            self.collector.start_episode(self.collector.episode_index + 1)
        wall_seconds = time.perf_counter() - self.start_time
        self.log_metrics(metrics | {"charts/SPS": self.global_step / wall_seconds})
        timings = [round(seconds, 2) for seconds in (wall_seconds, *self.seconds.values())]
        self.tables["progress.csv"].append([self.global_step, metrics["eval/return"], *timings])
        self.write_tables()
        self.progress_bar.set_postfix_str(f"return {metrics['eval/return']:.1f}")

    def write_tables(self) -> None:
        for filename, rows in self.tables.items():
            (self.directory / filename).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


class Trained(SimpleNamespace):
    """Loads the networks of `build_networks` from `run_dir`. `act` and `predict` take rows or batches, in env units."""

    def __init__(self, run_dir: Path, env: gym.Env, /, **overrides: Any) -> None:
        saved_args, state = read_checkpoint(run_dir)
        self.args = replace(replace(saved_args, compile=False), **overrides)
        self.env = NormalizedEnv(env, self.args)
        with isolate_rng(self.args, EVAL_STREAM):
            networks = build_networks(self.env.obs_dim, self.env.action_dim, self.args)
        load_components(state, networks, self.env)
        super().__init__(step=state["run"]["completed_steps"], **networks)
        self.reset()

    def reset(self) -> None:
        self.policy = self.agent.make_eval_policy()

    def act(self, obs: Any) -> np.ndarray:
        return self.env.rescale_action(self.policy(self.env.flatten_obs(obs)))

    @torch.no_grad()
    def predict(self, obs: Any, action: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the flattened next observation and the reward, averaged over the elites."""
        obs = self.env.flatten_obs(obs).astype(np.float32)
        action = (action - self.env.action_bias) / np.where(self.env.action_scale, self.env.action_scale, 1)
        rows = (torch.tensor(x).to(self.model.max_log_var).reshape(obs[..., 0].size, -1) for x in (obs, action))
        mean, _ = self.model(self.model.make_inputs(*rows), self.model.elite_indices)
        outcome = self.model.outcome_scaler.inverse_transform(mean.mean(0)).cpu().numpy().reshape(*obs.shape[:-1], -1)
        return obs + outcome[..., 1:], outcome.astype(float).take(0, axis=-1)


def evaluate_checkpoint(args: Args) -> None:
    args = configure_runtime(args)
    run_dir = Path(args.evaluate or "")
    with make_env(args) as env:
        trained = Trained(run_dir, env.env, **asdict(args))
        mean_return = evaluate_policy(trained.agent.make_eval_policy, env, run_dir, trained.step)["eval/return"]
    print(f"Mean return of {args.eval_episodes} episodes, after {trained.step} steps of training: {mean_return:.2f}")


def get_task_name(env_id: str) -> str:
    return re.sub(r"^.*:|-v\d+$", "", env_id)


def read_saved_args(args: Args) -> Args | None:
    """Return the arguments of the run that `args` evaluates or resumes, if there is one."""
    is_resuming = args.resume and args.run_dir and Path(args.run_dir, "checkpoint.pt").exists()
    return read_checkpoint(args.evaluate or args.run_dir or Path())[0] if args.evaluate or is_resuming else None


def preset(env_id: str, **overrides: Any) -> Args:
    """Return the defaults, replaced in turn by the task's preset, the paper's, a resumed run's, and `overrides`."""
    args = Args(env_id=env_id, **overrides)
    task_name = get_task_name(args.preset or env_id)
    require(not args.preset or task_name in PRESETS, f"--preset must be one of {[*PRESETS]}")
    flags = PRESETS.get(task_name, {}) | (PAPER_SETTINGS | PAPER_PRESETS.get(task_name, {}) if args.paper else {})
    return replace(read_saved_args(args) or Args(**flags), env_id=env_id, **overrides)


def parse_args() -> Args:
    """Parse twice: the first pass selects the defaults, from a checkpoint or from the preset."""
    registered_ids = {env_id.lower(): env_id for env_id in gym.registry}
    first_pass, _ = tyro.cli(Args, add_help=False, return_unknown_args=True)
    env_id = registered_ids.get(first_pass.env_id.lower(), first_pass.env_id)
    defaults = read_saved_args(first_pass) or preset(env_id, preset=first_pass.preset, paper=first_pass.paper)
    args = tyro.cli(Args, default=defaults, description=__doc__)
    args.env_id = registered_ids.get(args.env_id.lower(), args.env_id)
    if ":" in args.env_id:
        require(args.env_id == env_id, f"to import the checkpoint's module, add --env-id {args.env_id}")
        sys.path.append(os.getcwd())
        sys.dont_write_bytecode = True
    return args


def main() -> None:
    try:
        args = parse_args()
        (evaluate_checkpoint if args.evaluate else train)(args)
    except (RunError, Warning, RuntimeError, TypeError) as error:  # the filter in `make_env` raises the warnings
        if isinstance(error, Warning) or re.search("Gym is incompatible|reset.. got an unexpected", str(error)):
            sys.exit(f"error: the environment uses the old Gym API: {str(error).splitlines()[0]}")
        if not isinstance(error, RunError) and not re.search("can't allocate memory|out of memory", str(error)):
            raise
        sys.exit(f"error: {str(error).splitlines()[0]}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

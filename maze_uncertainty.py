# /// script
# requires-python = ">=3.15"
# dependencies = [
#   "torch>=2.16", "numpy", "gymnasium>=1.4", "mujoco>=4.2,<4.3", "imageio", "tyro>=1", "tensorboard", "tqdm",
#   "filelock", "psutil", "pydantic>=2", "matplotlib",
# ]
# ///
"""The maze of Plan To Predict's Appendix D: what MBPO and P2P-MPC do where data is missing.

A waypoint controller moves a ball through a maze to collect an offline data set. A fraction of the transitions in one
region is discarded, which makes the model uncertain there. The model is pretrained on the rest, and either method then
trains, online or offline. Figures show the data, the model's true and predicted errors, its rollouts and real paths.

Wu, Yu, Chen, Hao and Zhuo, "Plan To Predict: Learning an Uncertainty-Foreseeing Model for Model-Based Reinforcement
Learning", NeurIPS 2022. https://arxiv.org/abs/2301.08502

    python maze_uncertainty.py --method p2p_mpc --discard-fraction 0.75
    python maze_uncertainty.py --method mbpo --scenario on-the-way --offline --real-ratio 0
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
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from itertools import count, pairwise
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
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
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
    method: Literal["mbpo", "p2p_mpc"] = "p2p_mpc"
    """the algorithm that generates the rollouts"""
    scenario: Literal["goal-inside", "on-the-way"] = "goal-inside"
    """position of the uncertain region, unless --region is given: around the goal, or halfway to it"""
    discard_fraction: Fraction = 0.75
    """fraction of the offline transitions in the region that is discarded"""
    discard_visits: bool = True
    """discard whole visits to the region, not independent transitions, whose neighbours are nearly duplicates"""
    layout: str = "########/#..##..#/#..#...#/##...###/#..#...#/#.#..#.#/#...#..#/########"
    """rows of # (wall) and . (open), separated by / or white space; the default is D4RL's maze2d-medium"""
    goal: tuple[int, int] = (6, 6)
    """ROW COLUMN of the goal's cell, from 0"""
    region: tuple[int, int, int, int] | None = None
    """TOP LEFT BOTTOM RIGHT: the uncertain region's cells, inclusive (None: from --scenario)"""
    offline_steps: Annotated[int, Field(gt=0, le=10_000_000)] = 30_000
    """transitions in the offline data set, before any are discarded"""
    stray_fraction: Fraction = 0.6
    """fraction of the offline steps that repeat a random action, which produces wall collisions"""
    pretrain_epochs: PositiveInt = 80
    """maximum epochs of the model's pretraining on the offline data"""
    offline: bool = False
    """collect no online data, and keep the pretrained model: the steps then only count rounds and SAC updates"""
    paper: bool = False
    """use the source paper's settings as the defaults"""

    env_id: tyro.conf.Suppress[str] = "Maze-v0"
    preset: tyro.conf.Suppress[None] = None
    action_repeat: tyro.conf.Suppress[int] = 1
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
    """compile the updates and rollouts, and replay them as CUDA graphs on a GPU"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """dtype of the hidden layers' matrix multiplications (auto: bfloat16 if the hardware supports it)"""
    num_threads: PositiveInt | None = None
    """CPU threads (None: torch's default)"""
    total_timesteps: PositiveInt = 5000
    """length of the online training, in environment steps"""
    learning_starts: Annotated[int, Field(ge=2)] = 2
    """online steps of random actions before learning starts"""
    buffer_size: Annotated[int, Field(ge=2)] = 1_000_000
    """capacity of the buffer of real transitions"""
    single_env: tyro.conf.Suppress[bool] = False
    max_episode_steps: PositiveInt | None = 600
    """episode time limit"""
    eval_frequency: PositiveInt = 1000
    """environment steps between evaluations"""
    eval_episodes: PositiveInt = 20
    """episodes of the deterministic policy per evaluation"""

    updates_per_step: PositiveInt = 10
    """SAC updates per environment step"""
    policy_frequency: PositiveInt = 1
    """critic updates per actor update; each environment step has at least one actor update"""
    batch_size: PositiveInt = 256
    """transitions per SAC batch"""
    real_ratio: Fraction = 0.05
    """fraction of each SAC batch sampled from real transitions"""
    hidden_size: PositiveInt = 128
    """width of the two hidden layers of the actor and the critics"""
    gamma: Fraction = 0.99
    """discount factor"""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.02
    """Polyak averaging coefficient of the target critics"""
    policy_lr: PositiveFloat = 1e-3
    """learning rate of the actor and the temperature"""
    q_lr: PositiveFloat = 1e-3
    """learning rate of the critics"""
    q_scale: PositiveFloat = 1.0
    """multiplier of the critics' output, which speeds up the growth of the Q-values"""
    alpha: PositiveFloat = 0.1
    """initial SAC temperature"""
    autotune: bool = True
    """tune the temperature towards the target entropy"""
    target_entropy: FiniteFloat | None = -2.0
    """in nats, for actions in [-1, 1] (None: -action_dim / 2)"""
    critic_layer_norm: bool = True
    """LayerNorm in the critics (MBPO: off)"""
    scale_observations: bool = True
    """standardise the observations of the actor and the critics (MBPO: off)"""
    scale_rewards: bool = False
    """divide SAC's rewards by their root mean square (MBPO: off)"""

    ensemble_size: PositiveInt = 7
    """number of ensemble members"""
    num_elites: PositiveInt = 5
    """number of members, those with the lowest holdout error, used in rollouts"""
    model_hidden_size: PositiveInt = 64
    """width of a member's hidden layers"""
    model_weight_decay: Annotated[tuple[Fraction, ...], Field(min_length=2)] = (2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4)
    """weight decay per layer; the number of values sets the depth"""
    model_lr: PositiveFloat = 3e-3
    """learning rate of the ensemble"""
    model_peak_lr_ratio: PositiveFloat | None = 5.0
    """a budgeted fit warms up, and decays to 0 from this multiple of --model-lr, or less if its error is low"""
    model_nll_beta: Fraction = 0.0
    """weight each term of the likelihood by its variance to this power and, unless 0, limit outliers (MBPO: 0)"""
    model_batch_size: PositiveInt = 256
    """transitions per batch, for each member"""
    bootstrap: bool = False
    """train each member on its own bootstrap sample of the transitions"""
    model_train_frequency: PositiveInt = 500
    """environment steps between rounds of model fitting and rollouts"""
    model_max_updates: PositiveInt | None = None
    """maximum updates per fit, with a validation every 50 (MBPO: None, with a validation every epoch)"""
    model_max_epochs: PositiveInt | None = 3
    """maximum epochs per fit"""
    model_patience: NonNegativeInt = 5
    """early stopping: a fit ends after more than this many validations in which no member improves"""
    model_min_improvement: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """relative decrease in holdout error that counts as an improvement"""
    holdout_ratio: Annotated[float, Field(gt=0, le=0.5)] = 0.2
    """fraction of the recent transitions in the holdout set"""
    max_holdout: PositiveInt = 1000
    """approximate maximum size of the holdout set (MBPO: 5,000)"""
    stable_holdout: bool = True
    """hold out only recent transitions that no fit has trained on (MBPO: off)"""
    scale_targets: bool = True
    """standardise the ensemble's targets, and preserve its predictions when the scales change (MBPO: off)"""

    rollout_batch_size: PositiveInt = 2000
    """rollouts per round"""
    rollout_schedule: tuple[NonNegativeInt, PositiveInt, PositiveInt, PositiveInt] = (0, 1, 30, 30)
    """START_STEP END_STEP MIN_LENGTH MAX_LENGTH: the rollout length increases linearly between the two steps"""
    rollout_retain_steps: PositiveInt = 2000
    """environment steps for which a round's rollouts are retained"""

    num_candidates: Annotated[int, Field(gt=0, le=10_000)] = 4
    """L: candidate futures per state and rollout step (1: MBPO)"""
    plan_horizon: PositiveInt = 10
    """H: model steps per candidate future"""
    disagreement_scale: NonNegativeFloat = 3.0
    """true error per unit of the elites' disagreement, to label inputs that have no data (paper: 0, no such labels)"""
    predictor_hidden_size: PositiveInt = 128
    """width of the error predictor's hidden layers (authors' code: 256)"""
    predictor_layers: PositiveInt = 2
    """number of hidden layers of the error predictor (authors' code: 3)"""
    predictor_lr: PositiveFloat = 5e-4
    """learning rate of the error predictor"""
    predictor_updates: PositiveInt = 1000
    """updates of the error predictor after each model fit, on batches of --model-batch-size"""
    predictor_sees_noise: bool = True
    """add the norms of the model's standard deviation and of the sampled noise to its inputs (paper: off)"""


PRESETS: dict[str, dict[str, Any]] = {}  # there is one task, and `Args` has its settings
PAPER_SETTINGS: dict[str, Any] = dict(
    precision="float32", critic_layer_norm=False, scale_observations=False, scale_targets=False, bootstrap=True,
    max_holdout=5000, stable_holdout=False, disagreement_scale=0.0, predictor_sees_noise=False, predictor_layers=3,
    predictor_hidden_size=256,
)  # fmt: skip
PAPER_PRESETS: dict[str, dict[str, Any]] = {}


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
        self.policies = [capture_cuda_graph(partial(self.get_action, deterministic=x), args) for x in (False, True)]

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

    @torch.no_grad()
    def act(self, obs: np.ndarray, deterministic: bool = False) -> np.ndarray:
        policy = self.policies[deterministic] if obs.ndim == 1 else lambda rows: self.get_action(rows, deterministic)
        action, _ = policy(torch.as_tensor(np.atleast_2d(obs)).to(self.reward_scale))
        return action.cpu().numpy().reshape(*obs.shape[:-1], -1)

    def make_eval_policy(self) -> Callable[[np.ndarray], np.ndarray]:
        return partial(self.act, deterministic=True)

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

    def forward_random_elite(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Evaluate each row with one random elite: shuffle, split into equal groups, evaluate, unshuffle."""
        padded_count = math.ceil(len(inputs) / self.args.num_elites) * self.args.num_elites
        permutation = torch.rand(padded_count, device=inputs.device).argsort()
        groups = inputs[permutation % len(inputs)].view(self.args.num_elites, -1, inputs.shape[-1])
        mean, log_var = self(groups, self.elite_indices)
        inverse = permutation.scatter(0, permutation, torch.arange(padded_count, device=inputs.device))[: len(inputs)]
        return mean.flatten(0, 1)[inverse], log_var.flatten(0, 1)[inverse]

    def predict_outcome(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of each row's outcome, unscaled."""
        mean, log_var = self.forward_random_elite(self.make_inputs(obs, action))
        return self.outcome_scaler.inverse_transform(mean), self.outcome_scaler.std * (log_var / 2).exp()

    def sample_outcome(self, obs: Tensor, action: Tensor) -> Tensor:
        mean, std = self.predict_outcome(obs, action)
        return mean + std * torch.randn_like(mean)


# --- Plan To Predict: the model plans its own predictions ---


def sample_rows(data: Transitions, row_count: int) -> Transitions:
    return data.select(torch.randint(len(data.obs), (row_count,), device=data.obs.device))


def compute_error_norm(difference: Tensor) -> Tensor:
    """Return |r1 - r2| + ||s1' - s2'||. Between a predicted outcome and the true one, it is -r^m."""
    return difference[..., 0].abs() + difference[..., 1:].norm(dim=-1)


class ErrorPredictor(nn.Module):
    """Predicts the error -r^m of an outcome a^m that the model samples at s^m = (s, a)."""

    def __init__(self, model: EnsembleDynamics, args: Args) -> None:
        super().__init__()
        self.model = model
        self.args = args
        input_dim = model.net.weights[0].shape[1] + len(model.outcome_scaler.mean) + 2 * args.predictor_sees_noise
        hidden_sizes = [args.predictor_hidden_size] * args.predictor_layers
        with isolate_rng(args, 0):
            self.net = EnsembleMLP(1, [input_dim, *hidden_sizes, 1], F.relu, args)
        self.optimizer = Adam(self.net.parameters(), args.predictor_lr)
        self.compiled_update = compile_function(self.update, args)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return an outcome sampled from the model, as MBPO samples it, and its predicted error."""
        with torch.no_grad():
            mean, std = self.model.predict_outcome(obs, action)
        noise = std * torch.randn_like(mean)
        features = [self.model.make_inputs(obs, action), self.model.outcome_scaler(mean + noise)]
        error_scale = compute_error_norm(self.model.outcome_scaler.std) + 1e-8
        if self.args.predictor_sees_noise:
            noise_norms = torch.stack([compute_error_norm(std), compute_error_norm(noise)], -1) + 1e-8
            features.append((noise_norms / error_scale).log())
            error_scale = noise_norms.norm(dim=-1)
        log_factor = self.net(torch.cat(features, -1))[0, :, 0]
        return mean + noise, error_scale * log_factor.exp()

    def update(self, obs: Tensor, action: Tensor, true_outcome: Tensor) -> Tensor:
        """Gamma regression: minimal at the mean error, as a squared loss is, but it penalises relative differences."""
        outcome, predicted_error = self(obs, action)
        true_error = compute_error_norm(outcome - true_outcome)
        return self.optimizer.minimize((true_error / predicted_error + predicted_error.log()).mean())

    @torch.no_grad()
    def interpolate_transitions(self, first: Transitions, second: Transitions) -> Transitions:
        """Return transitions between pairs of real ones. Their unknown outcome is sampled from the elites' spread."""
        weight = torch.rand_like(first.obs[:, :1])
        obs = first.obs.lerp(second.obs, weight)
        action = first.action.lerp(second.action, weight)
        means, _ = self.model(self.model.make_inputs(obs, action), self.model.elite_indices)
        spread = self.args.disagreement_scale * means.std(0, correction=0)
        outcome = self.model.outcome_scaler.inverse_transform(means.mean(0) + spread * torch.randn_like(spread))
        return first._replace(obs=obs, action=action, reward=outcome[:, 0], next_obs=obs + outcome[:, 1:])

    def fit(self, data: Transitions, holdout: Transitions) -> dict[str, Tensor]:
        """Algorithm 1, line 4: regress on the true errors of new samples of the model, at real (s, a)."""
        if self.args.disagreement_scale:  # real transitions alone cannot show the error where there are none
            real_data = sample_rows(data, 10_000)
            interpolated_data = self.interpolate_transitions(real_data, sample_rows(data, 10_000))
            data = Transitions(*map(torch.cat, zip(real_data, interpolated_data, strict=True)))
        for _ in show_progress(range(self.args.predictor_updates), "fitting the error predictor"):
            batch = sample_rows(data, self.args.model_batch_size)
            loss = self.compiled_update(batch.obs, batch.action, batch.outcome)
        with torch.no_grad():
            outcome, predicted_error = self(holdout.obs, holdout.action)
        true_error = compute_error_norm(outcome - holdout.outcome)
        ranks = torch.stack([predicted_error, true_error]).argsort().argsort().float()
        spearman = ranks.corrcoef()[0, 1] if len(true_error) > 1 else torch.zeros(())
        return {"model/predictor_loss": loss, "model/predictor_rank_correlation": spearman}


@dataclass
class Planner:
    """Algorithm 1, lines 11 and 12: sample L futures per state, and keep the first transition of the best."""

    predictor: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # (s, a) -> a sampled outcome, its predicted error
    termination: Callable[[Tensor, Tensor, Tensor], Tensor]
    agent: SAC
    args: Args

    def sample_outcome(self, obs: Tensor, action: Tensor) -> Tensor:
        first_outcomes, _, best_indices = self.score_candidates(obs, action)
        return first_outcomes[torch.arange(len(obs), device=obs.device), best_indices]

    def score_candidates(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the first outcomes [rows, L, 1 + obs_dim], the total errors [rows, L] and the best indices [rows]."""
        first_outcomes, step_errors, step_terminated = self.sample_futures(obs, action)
        step_errors, is_eliminated = apply_terminations(step_errors, step_terminated)
        total_errors = step_errors.sum(0)
        return first_outcomes, total_errors, total_errors.masked_fill(is_eliminated, math.inf).argmin(1)

    def sample_futures(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the first outcomes, the predicted errors [H, rows, L], and `terminated` after each earlier step."""
        shape = len(obs), self.args.num_candidates
        obs = obs.repeat_interleave(self.args.num_candidates, 0)  # [rows * L, obs_dim]
        action = action.repeat_interleave(self.args.num_candidates, 0)
        outcome, error = self.predictor(obs, action)
        first_outcomes = outcome.view(*shape, -1)
        errors = [error.view(shape)]
        step_terminated = []
        for _ in range(self.args.plan_horizon - 1 if self.args.num_candidates > 1 else 0):
            step_terminated.append(self.termination(obs, action, outcome).view(shape))
            obs = obs + outcome[:, 1:]
            action, _ = self.agent.get_action(obs)
            outcome, error = self.predictor(obs, action)
            errors.append(error.view(shape))
        return first_outcomes, torch.stack(errors), step_terminated

    @torch.no_grad()
    def compute_holdout_metrics(self, holdout: Transitions) -> dict[str, Tensor]:
        """Return the errors of the chosen candidates and of all: predicted over H steps, and true over the first."""
        holdout = holdout.select(slice(math.ceil(8000 / self.args.num_candidates)))
        first_outcomes, total_errors, best_indices = self.score_candidates(holdout.obs, holdout.action)
        true_errors = compute_error_norm(first_outcomes - holdout.outcome[:, None])
        metrics = {}
        for kind, errors in ("predicted", total_errors), ("true", true_errors):
            for group, values in ("chosen", errors.gather(1, best_indices[:, None])), ("all", errors):
                metrics[f"model/{kind}_error_{group}"] = values[values.isfinite()].mean()
        return metrics


def apply_terminations(step_errors: Tensor, step_terminated: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The maze has no termination, so only a candidate with a NaN error is eliminated."""
    return step_errors, step_errors.isnan().any(0)


# --- The maze ---

type Cell = tuple[int, int]  # row, column


def compute_distances(target: Cell, walls: np.ndarray) -> dict[Cell, int]:
    """Return the length of the shortest path to `target` from each reachable cell, by breadth-first search."""
    distances = {target: 0}
    queue = [target]
    for row, column in queue:
        for cell in (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1):
            if not walls[cell] and cell not in distances:
                distances[cell] = distances[row, column] + 1
                queue.append(cell)
    return distances


def get_next_cell(cell: Cell, distances: dict[Cell, int]) -> Cell:
    """Return the next cell on a shortest path, or the target itself."""
    return min((other for other in distances if math.dist(other, cell) <= 1), key=distances.__getitem__)


class Maze(gym.Env):
    """A ball with D4RL's dynamics. The observation is (x, y, vx, vy), and a cell's centre is x = row, y = column."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}  # noqa: RUF012

    def __init__(self, layout: str, goal: Cell, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self.goal = goal
        rows = layout.replace("/", " ").split()
        require(rows and set("".join(rows)) <= set("#."), "--layout must be rows of # (wall) and . (open)")
        require(len(set(map(len, rows))) == 1, f"--layout is ragged: its rows have lengths {[*map(len, rows)]}")
        require(max(len(rows), len(rows[0])) <= 32, "--layout must have at most 32 rows and 32 columns")
        self.walls = np.array([[cell == "#" for cell in row] for row in rows])
        require(self.walls[[0, -1]].all() and self.walls[:, [0, -1]].all(), "--layout must have a border of walls")
        require(goal in np.ndindex(self.walls.shape), f"--goal {goal} is outside the maze")
        require(not self.walls[goal], f"--goal {goal} is in a wall")
        self.cells = [(row, column) for row, column in np.argwhere(~self.walls).tolist()]
        self.goal_distances = compute_distances(goal, self.walls)
        for cell in self.cells:
            require(cell in self.goal_distances, f"--goal {goal} cannot be reached from cell {cell}")
        boxes = "".join(f'<geom type="box" size=".5 .5 .2" pos="{x} {y} 0"/>' for x, y in np.argwhere(self.walls))
        # Contacts are soft and start 0.15 before a wall, so that they are smooth enough to learn.
        self.model = mujoco.MjModel.from_xml_string(f"""
            <mujoco>
              <option timestep="0.01" gravity="0 0 0"/>
              <default>
                <geom condim="1" solref="0.04 1" solimp="0.001 0.95 0.2 0.5 2"/>
                <joint type="slide" damping="1"/>
                <motor gear="100"/>
              </default>
              <worldbody>
                {boxes}
                <body>
                  <geom size="0.1" margin="0.15"/><joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/>
                </body>
              </worldbody>
              <actuator><motor joint="x"/><motor joint="y"/></actuator>
            </mujoco>""")
        self.data = mujoco.MjData(self.model)
        self.observation_space = gym.spaces.Box(-50, 50, (4,))
        self.action_space = gym.spaces.Box(-1, 1, (2,))

    def simulate(self, obs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the next observation and the reward from any `obs`, which is the full state."""
        data = self.data
        data.qpos = obs[:2]
        data.qvel = obs[2:].clip(-5, 5)
        data.ctrl = action.clip(-1, 1)
        data.qacc_warmstart = 0
        mujoco.mj_step(self.model, data)
        return np.concatenate([data.qpos, data.qvel], dtype=np.float32), math.exp(-math.dist(data.qpos, self.goal))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        position = self.np_random.choice(self.cells) + self.np_random.uniform(-0.1, 0.1, 2)
        self.obs = np.array([*position, 0, 0], np.float32)
        return self.obs, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.obs, reward = self.simulate(self.obs, action)
        return self.obs, reward, False, False, {}

    def render(self) -> Any:
        """Return a top view, at 40 pixels per cell."""
        frame = np.where(self.walls, 64, 255).astype(np.uint8).repeat(40, 0).repeat(40, 1)[..., None].repeat(3, 2)
        rows, columns = np.indices(frame.shape[:2]) / 40 - 0.5
        for (row, column), color in (self.goal, (255, 200, 0)), (self.obs[:2], (0, 90, 200)):
            frame[np.hypot(rows - row, columns - column) < 0.15] = color
        return frame


def get_waypoint_action(obs: np.ndarray, distances: dict[Cell, int]) -> np.ndarray:
    """Return a PD controller's action towards the next cell on the path to the target of `distances`."""
    waypoint = get_next_cell((round(obs[0]), round(obs[1])), distances)
    return (10 * (waypoint - obs[:2]) - obs[2:]).clip(-1, 1).astype(np.float32)


def collect_offline_data(maze: Maze, args: Args) -> Transitions:
    """Return one noisy trajectory between random targets. It depends on the seed, and not on the method."""
    obs, _ = maze.reset(seed=args.seed + 1_000_000_007)
    target = round(obs[0]), round(obs[1])
    rows = []
    for step in show_progress(range(args.offline_steps), "collecting offline data"):
        if step % 25 == 0:  # the controller alone never touches a wall, so the model would not learn collisions
            random_action = maze.np_random.uniform(-1, 1, 2) if maze.np_random.random() < args.stray_fraction else None
        if math.dist(obs[:2], target) < 0.5:
            target = maze.cells[maze.np_random.integers(len(maze.cells))]
            distances = compute_distances(target, maze.walls)
        action = get_waypoint_action(obs, distances) if random_action is None else random_action
        action = (action + maze.np_random.normal(0, 0.5, 2)).clip(-1, 1).astype(np.float32)
        next_obs, reward = maze.simulate(obs, action)
        rows.append((obs, action, np.float32(reward), next_obs, False))
        obs = next_obs
    return Transitions(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)))


class Region(NamedTuple):
    """The uncertain cells, inclusive."""

    top: int
    left: int
    bottom: int
    right: int

    def contains_states(self, obs: Tensor) -> Tensor:
        row, column = obs[..., :2].round().unbind(-1)
        return (self.top <= row) & (row <= self.bottom) & (self.left <= column) & (column <= self.right)

    def contains_transitions(self, data: Transitions) -> Tensor:
        return self.contains_states(data.obs) | self.contains_states(data.next_obs)


def get_uncertain_region(maze: Maze, args: Args) -> Region:
    row, column = maze.goal
    radius = 2
    if args.scenario == "on-the-way":  # halfway along the path from the farthest cell
        row, column = max(maze.cells, key=maze.goal_distances.__getitem__)
        radius = 1
        for _ in range(maze.goal_distances[row, column] // 2):
            row, column = get_next_cell((row, column), maze.goal_distances)
    region = Region(*args.region or (row - radius, column - radius, row + radius, column + radius))
    is_inside = region.contains_states(torch.tensor(maze.cells))
    require(is_inside.any() and not is_inside.all(), f"--region {tuple(region)} must contain some open cells, not all")
    return region


def discard_region_transitions(data: Transitions, region: Region, args: Args) -> Transitions:
    """Drop a fraction of the rows that start or end in `region`. A larger fraction drops a superset."""
    indices = region.contains_transitions(data).nonzero()[:, 0]
    order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(args.seed))
    if args.discard_visits:  # a visit is a sequence of consecutive rows
        _, visit_ids = (indices - torch.arange(len(indices))).unique(return_inverse=True)
        order = order[visit_ids].argsort(stable=True)
    discarded_indices = indices[order[: round(args.discard_fraction * len(indices))]]
    return data.select(torch.ones_like(data.terminated).index_fill(0, discarded_indices, False))


def predict_no_termination(obs: Tensor, action: Tensor, outcome: Tensor) -> Tensor:
    return torch.zeros_like(obs[:, 0], dtype=torch.bool)


class MazeEnsemble(EnsembleDynamics):
    """The model of both methods. Without both of its changes it does not learn the walls, and rollouts cross them."""

    FOURIER_FEATURE_COUNT = 12  # the sine and cosine of x and of y, with periods of 1, 2 and 4 cells

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__(obs_dim, action_dim + self.FOURIER_FEATURE_COUNT, args)
        self.input_scaler = StandardScaler(obs_dim + action_dim)

    def make_inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        phases = torch.cat([2 * math.pi / period * obs[..., :2] for period in (1, 2, 4)], -1)
        return torch.cat([super().make_inputs(obs, action), phases.sin(), phases.cos()], -1)

    def compute_loss(self, mean: Tensor, log_var: Tensor, targets: Tensor) -> Tensor:
        """Train the mean on the squared error, because the likelihood would attribute collisions to noise."""
        return super().compute_loss(mean.detach(), log_var, targets) + 50 * ((mean - targets) ** 2).mean((1, 2)).sum()


# --- Rollouts and training ---


def get_rollout_length(global_step: int, args: Args) -> int:
    start_step, end_step, min_length, max_length = args.rollout_schedule
    require(start_step < end_step and min_length <= max_length, "--rollout-schedule needs START < END and MIN <= MAX")
    return int(np.interp(global_step, (start_step, end_step), (min_length, max_length)) + 1e-9)


@dataclass
class RolloutGenerator:
    """Fills `buffer` with model rollouts that start from real states."""

    model: EnsembleDynamics
    sample_outcome: Callable[[Tensor, Tensor], Tensor]  # (s, a) -> (r, s' - s)
    termination: Callable[[Tensor, Tensor, Tensor], Tensor]  # (s, a, outcome) -> terminated
    agent: SAC
    real_buffer: ReplayBuffer
    args: Args
    fan_out: int = 1  # rows that `sample_outcome` evaluates per input row

    def __post_init__(self) -> None:
        args = self.args
        max_rows = 65_536 if self.real_buffer.device.type == "cuda" else 5000
        self.chunk_size = min(math.ceil(max_rows / self.fan_out), args.rollout_batch_size)  # fixed, to compile once
        round_count = math.ceil(args.rollout_retain_steps / args.model_train_frequency)
        self.round_starts: deque[int] = deque(maxlen=round_count)
        capacity = round_count * args.rollout_batch_size * get_rollout_length(args.total_timesteps, args)
        obs, action, *_ = self.real_buffer.storage
        self.buffer = ReplayBuffer(capacity, obs.shape[1], action.shape[1], obs.device)
        self.compiled_step = compile_function(self.step_model, args)

    def step_model(self, obs: Tensor) -> tuple[Transitions, Tensor]:
        """Advance each rollout by one step. Compiled: see the rules under "Networks"."""
        action, _ = self.agent.get_action(obs)
        outcome = self.sample_outcome(obs, action)
        terminated = self.termination(obs, action, outcome)
        truncated = ~outcome.isfinite().all(1)  # a truncated row is not stored, and its rollout ends
        return Transitions(obs, action, outcome[:, 0], obs + outcome[:, 1:], terminated), truncated

    @torch.no_grad()
    def generate_rollouts(self, length: int) -> dict[str, float]:
        self.round_starts.append(self.buffer.added_count)
        obs = self.real_buffer.sample(self.args.rollout_batch_size).obs
        for _ in show_progress(range(length), "generating rollouts"):
            active_obs = []
            for chunk in show_progress(obs.split(self.chunk_size), "advancing rollouts"):
                padded_chunk = chunk[torch.arange(self.chunk_size, device=obs.device) % len(chunk)]
                transitions, truncated = self.compiled_step(padded_chunk)
                transitions = transitions.select((~truncated[: len(chunk)]).nonzero()[:, 0])
                self.buffer.add(transitions)
                active_obs.append(transitions.next_obs[~transitions.terminated])
            obs = torch.cat(active_obs)
            if len(obs) == 0:
                break
        self.buffer.keep_newest(self.buffer.added_count - self.round_starts[0])
        require(self.buffer.size > 0, "every rollout was truncated at its first step: the model may predict NaN")
        mean_length = (self.buffer.added_count - self.round_starts[-1]) / self.args.rollout_batch_size
        metrics = dict(rollout_length=length, realised_length=mean_length, buffer_rows=self.buffer.size)
        return {f"model/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer.state_dict(), "round_starts": list(self.round_starts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state["buffer"])
        self.round_starts.extend(state["round_starts"])


def build_networks(obs_dim: int, action_dim: int, args: Args) -> dict[str, Any]:
    agent = SAC(obs_dim, action_dim, args).to(get_device(args))
    model = MazeEnsemble(obs_dim, action_dim, args).to(get_device(args))
    return dict(agent=agent, model=model, error_predictor=ErrorPredictor(model, args).to(get_device(args)))


def train(args: Args) -> SAC:
    args = configure_runtime(args)
    require(args.offline_steps < args.buffer_size, "--buffer-size must exceed --offline-steps")
    maze = Maze(args.layout, args.goal)
    region = get_uncertain_region(maze, args)
    collector = Collector(args)

    # Collect the offline data. The discarded transitions are stored nowhere.
    start_time = time.perf_counter()
    offline_data = discard_region_transitions(collect_offline_data(maze, args), region, args)
    data_seconds = time.perf_counter() - start_time
    require(not region.contains_transitions(offline_data).all(), "no data is outside --region: raise --offline-steps")
    dims = collector.env.obs_dim, collector.env.action_dim
    capacity = min(args.buffer_size, len(offline_data.obs) + args.total_timesteps)
    real_buffer = ReplayBuffer(capacity, *dims, get_device(args))
    real_buffer.add(offline_data)

    networks = build_networks(*dims, args)
    agent, model, error_predictor = networks.values()
    planner = Planner(error_predictor, predict_no_termination, agent, args)
    sample_outcome = planner.sample_outcome if args.method == "p2p_mpc" else model.sample_outcome
    fan_out = args.num_candidates if args.method == "p2p_mpc" else 1
    rollouts = RolloutGenerator(model, sample_outcome, predict_no_termination, agent, real_buffer, args, fan_out)
    diagnostics = MazeDiagnostics(maze, region, offline_data, error_predictor, rollouts)
    run_agent_updates = capture_cuda_graph(partial(agent.update, real_buffer, rollouts.buffer, args.real_ratio), args)
    components = dict(networks, collector=collector, real_buffer=real_buffer, rollouts=rollouts)

    with collector.env, Run(args, components).open() as run:
        run.log_metrics({"maze/data_seconds": data_seconds})
        for global_step in run.iterate_steps():
            # Collect one real transition.
            if not args.offline:
                is_warmup = global_step <= args.learning_starts
                action = collector.env.action_space.sample() if is_warmup else agent.act(collector.obs)
                transition, episode_metrics = collector.step(action)
                real_buffer.add(transition)
                run.log_metrics(episode_metrics)

            # Start a round: fit the model to the real transitions, and generate rollouts from real states.
            learning_step = global_step - args.learning_starts
            is_round_start = learning_step >= 0 and learning_step % args.model_train_frequency == 0
            if is_round_start:
                data, holdout = split_holdout(real_buffer, args)
                agent.fit_scalers(data)
            if is_round_start and args.real_ratio < 1:
                with run.time_phase("model"):
                    is_pretraining = learning_step == 0
                    model.args = replace(args, model_max_epochs=args.pretrain_epochs) if is_pretraining else args
                    if is_pretraining or not args.offline:
                        run.log_metrics(model.fit(data, holdout))
                    with isolate_rng(args, global_step):  # MBPO uses the predictor only in the figures
                        run.log_metrics(error_predictor.fit(data, holdout) | planner.compute_holdout_metrics(holdout))
                with run.time_phase("rollout"):
                    run.log_metrics(rollouts.generate_rollouts(get_rollout_length(global_step, args)))

            # Update SAC on batches of real and model transitions.
            if learning_step >= 0:
                with run.time_phase("policy"):
                    run.log_metrics(run_agent_updates(), interval=50)

            if global_step % args.eval_frequency == 0 or global_step == args.total_timesteps:
                run.log_evaluation(diagnostics.make_recording_policy)
                with isolate_rng(args, DIAGNOSTICS_STREAM):
                    diagnostics.write_diagnostics(run)
    return agent


# --- Measurements and figures. The algorithm ends above ---


def compute_true_errors(maze: Maze, obs: Tensor, action: Tensor, outcome: Tensor) -> Tensor:
    """Return the distance of each predicted outcome from the simulator's outcome at the same (s, a)."""
    pairs = zip(obs.cpu().numpy(), action.cpu().numpy(), strict=True)
    next_obs, reward = zip(*(maze.simulate(*pair) for pair in pairs), strict=True)
    true_outcome = torch.cat([torch.tensor(reward)[:, None], torch.from_numpy(np.array(next_obs)) - obs.cpu()], 1)
    return compute_error_norm(outcome.cpu() - true_outcome)


@torch.no_grad()
def trace_rollouts(rollouts: RolloutGenerator, start_obs: Tensor, length: int, maze: Maze) -> tuple[Tensor, Tensor]:
    """Return the states [length + 1, rows, 4] of the rollouts, and their true errors [length, rows]."""
    states = [start_obs]
    errors = []
    for _ in range(length):
        transitions, _ = rollouts.step_model(states[-1])
        states.append(transitions.next_obs)
        errors.append(compute_true_errors(maze, transitions.obs, transitions.action, transitions.outcome))
    return torch.stack(states).cpu(), torch.stack(errors)


def sample_probes(maze: Maze, data: Transitions) -> tuple[Tensor, Tensor]:
    """Return 10,000 observations and actions: positions uniform over the open cells, and the rest from `data`."""
    samples = sample_rows(data, 10_000)
    cells = torch.tensor(maze.cells)[torch.randint(len(maze.cells), (10_000,))]
    return torch.cat([cells + torch.rand(10_000, 2) - 0.5, samples.obs[:, 2:]], 1), samples.action


def draw_maze(axes: Axes, maze: Maze, region: Region, title: str) -> None:
    """Draw rows from top to bottom and columns from left to right, as in --layout."""
    axes.imshow(np.ma.masked_equal(maze.walls, False), cmap="gray", vmin=0, vmax=4, zorder=1)
    corner = region.left - 0.5, region.top - 0.5
    size = region.right - region.left + 1, region.bottom - region.top + 1
    axes.add_patch(Rectangle(corner, *size, color="0.85", zorder=0))
    axes.add_patch(Rectangle(corner, *size, fill=False, edgecolor="0.6", linestyle="--", linewidth=2, zorder=4))
    axes.plot(*maze.goal[::-1], "*", color="gold", markersize=16, markeredgecolor="black", zorder=5)
    rows, columns = maze.walls.shape
    axes.set(title=title, xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xticks=[], yticks=[])


def draw_rollouts(axes: Axes, states: Tensor, errors: Tensor) -> None:
    points = axes.scatter(states[1:, :, 1], states[1:, :, 0], 1, errors, cmap="plasma", norm=LogNorm(1e-3, 1), zorder=3)
    axes.figure.colorbar(points, shrink=0.8, label="True error")


@dataclass
class MazeDiagnostics:
    """Measures and draws the behaviour of the model and the policy, without affecting their training."""

    maze: Maze
    region: Region
    offline_data: Transitions
    predictor: ErrorPredictor
    rollouts: RolloutGenerator
    trajectories: list[list[np.ndarray]] = field(default_factory=list)  # of the latest evaluation

    def make_recording_policy(self) -> Callable[[np.ndarray], np.ndarray]:
        trajectory: list[np.ndarray] = []
        self.trajectories.append(trajectory)

        def act(obs: np.ndarray) -> np.ndarray:
            trajectory.append(obs)
            return self.rollouts.agent.act(obs, deterministic=True)

        return act

    @torch.no_grad()
    def write_diagnostics(self, run: "Run") -> None:
        """After an evaluation, append a row to rollouts.csv and write the figure of this step."""
        start_time = time.perf_counter()
        device = get_device(run.args)
        outside_data = self.offline_data.select(~self.region.contains_transitions(self.offline_data))
        start_obs = sample_rows(outside_data, 1000).obs.to(device)  # identical for both methods and every fraction
        length = get_rollout_length(run.global_step, run.args)
        states, errors = trace_rollouts(self.rollouts, start_obs, length, self.maze)
        row = {"entering_share": self.region.contains_states(states).any(0).float().mean(), "true_error": errors.mean()}
        run.log_metrics({f"maze/{name}": value for name, value in row.items()})
        run.tables.setdefault("rollouts.csv", [["step", *row]]).append([run.global_step, *map(float, row.values())])
        run.write_tables()
        np.savez(run.directory / "rollouts.npz", states=states, errors=errors)

        obs, action = sample_probes(self.maze, outside_data)
        outcome, predicted_errors = self.predictor(obs.to(device), action.to(device))
        heatmaps = {
            "Offline data": (self.offline_data.obs, None),
            "True model error": (obs, compute_true_errors(self.maze, obs, action, outcome)),
            "Predicted model error": (obs, predicted_errors.cpu()),
        }
        figure = Figure(figsize=(12, 7), layout="constrained")
        titles = ["Maze, goal and uncertain region", "Model rollouts", "The policy's real paths", *heatmaps]
        panels = dict(zip(titles, figure.subplots(2, 3).flat, strict=True))
        for title, (positions, values) in heatmaps.items():
            norm = LogNorm() if values is None else LogNorm(1e-3, 1)
            style: dict[str, Any] = dict(gridsize=30, mincnt=1, norm=norm, cmap="plasma", zorder=0.5)
            bins = panels[title].hexbin(positions[:, 1], positions[:, 0], values, **style)
            figure.colorbar(bins, shrink=0.8, label="Samples" if values is None else "Mean error")
        draw_rollouts(panels["Model rollouts"], states[:, :300], errors[:, :300])
        trajectories = np.array(self.trajectories).T  # [4, steps, episodes]
        self.trajectories.clear()
        panels["The policy's real paths"].plot(trajectories[1], trajectories[0], linewidth=1)
        for title, axes in panels.items():
            draw_maze(axes, self.maze, self.region, title)
        figure.suptitle(f"{run.args.method}, {run.args.discard_fraction:.0%} discarded, step {run.global_step:,}")
        figure.savefig(run.directory / f"step{run.global_step}.png", dpi=90)
        run.log_metrics({"maze/drawing_seconds": time.perf_counter() - start_time})


# --- The environment and compilation ---


class NormalizedEnv(gym.Wrapper):
    """The maze's observations are already flat and its actions in [-1, 1], so this only describes them."""

    obs_dim = 4
    action_dim = 2
    action_bias = 0
    action_scale = 1
    spaces = "4 observations and actions from [-1.0, -1.0] to [1.0, 1.0]"
    flatten_obs = rescale_action = staticmethod(np.asarray)
    first_observations: list[np.ndarray]
    step: Any  # the reward is a float

    def __init__(self, env: gym.Env, args: Args) -> None:
        super().__init__(env)
        self.args = args
        self.action_space = env.action_space  # with its generator, it outlives an instance that a resume replaces


def make_env(args: Args) -> NormalizedEnv:
    maze = Maze(args.layout, args.goal, "rgb_array" if args.capture_video else None)
    return NormalizedEnv(gym.wrappers.TimeLimit(maze, args.max_episode_steps or 1000), args)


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
DIAGNOSTICS_STREAM = -2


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
IMPLICIT_FLAGS.update(disagreement_scale=0, share_noise=False, pool_elites=False, vary_noise_scale=False)
IMPLICIT_FLAGS.update(discard_visits=False)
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

# /// script
# requires-python = ">=3.14"
# dependencies = [
#   "torch>=2.16", "numpy", "gymnasium>=1.4", "mujoco>=4.2,<4.3", "imageio", "tyro>=1", "tensorboard", "tqdm",
#   "filelock", "psutil",
# ]
# ///
"""MBPO: Model-Based Policy Optimization.

Fit an ensemble of Gaussian dynamics models to the real transitions. Branch short rollouts off real states, so that the
model's errors have little time to compound. Train SAC mostly on those rollouts, many updates for each real step.

Janner, Fu, Zhang and Levine, "When to Trust Your Model", NeurIPS 2019. https://arxiv.org/abs/1906.08253

    python mbpo.py --env-id Hopper-v4
    python mbpo.py --env-id Hopper-v4 --help
"""

import csv
import gc
import json
import logging
import math
import os
import random
import re
import signal
import sys
import threading
import time
import warnings
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import distributions, version
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import imageio
import mujoco
import numpy as np
import psutil
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclass
class Args:
    env_id: str = "Pendulum-v1"
    """Gymnasium id, or MODULE:ID for your own; it also selects the task's preset"""
    seed: int = 1
    """seed of the networks, the sampling and the environments"""
    exp_name: str = Path(__file__).stem
    """the experiment's name, used in the default run folder"""
    run_dir: Path | None = None
    """run folder (None: runs/{env_id}__{exp_name}__{seed}__{time})"""
    resume: bool = False
    """continue from the checkpoint in --run-dir, or start if there is none"""
    checkpoint_seconds: float = 300.0
    """seconds between checkpoints"""
    evaluate: Path | None = None
    """instead of training, print the return of the agent in this run folder"""
    capture_video: bool = False
    """film the first episode of each evaluation"""
    track: bool = False
    """log to Weights & Biases as well"""
    wandb_project_name: str = "plan-to-predict"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team (None: your default)"""
    cuda: bool = True
    """use a GPU if there is one"""
    compile: bool = True
    """compile the updates and rollouts, and replay them as CUDA graphs on a GPU"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """of the products between hidden layers (auto: bfloat16 where the hardware has it)"""
    num_threads: int | None = None
    """CPU threads (None: torch's choice)"""
    total_timesteps: int = 20_000
    """length of the run, in environment steps"""
    learning_starts: int = 500
    """environment steps of random actions before learning starts"""
    buffer_size: int = 1_000_000
    """real transitions kept"""
    obs_dims: int | None = None
    """keep only this many leading observation dimensions (None: all)"""
    obs_noise_std: float = 0.0
    """standard deviation of Gaussian noise added to every observation, in its own units"""
    learn_termination: bool = False
    """learn where episodes end even if ALIVE has the task's rule"""
    max_episode_steps: int | None = None
    """time limit of an episode (None: the registered one, or else 1,000)"""
    eval_frequency: int = 1000
    """environment steps between evaluations"""
    eval_episodes: int = 5
    """episodes of the deterministic policy in an evaluation"""

    updates_per_step: int = 10
    """SAC updates per environment step"""
    batch_size: int = 256
    """transitions in a SAC batch"""
    real_ratio: float = 0.05
    """fraction of a SAC batch that is real"""
    hidden_size: int = 256
    """width of the actor's and the critics' two hidden layers"""
    gamma: float = 0.99
    """discount per step"""
    tau: float = 0.005
    """fraction of the way that the target critics move per update"""
    policy_lr: float = 3e-4
    """learning rate of the actor and the temperature"""
    q_lr: float = 3e-4
    """learning rate of the critics"""
    alpha: float = 1.0
    """SAC's temperature at the start"""
    autotune: bool = True
    """tune the temperature towards the target entropy"""
    target_entropy: float | None = None
    """in nats, of actions in [-1, 1] (None: minus half the number of action dimensions)"""
    critic_layer_norm: bool = True
    """LayerNorm in the critics (paper: off)"""
    scale_observations: bool = True
    """standardise the observations that the actor and the critics see (paper: off)"""

    ensemble_size: int = 7
    """members of the ensemble"""
    num_elites: int = 5
    """members with the lowest holdout error, which make the rollouts"""
    model_hidden_size: int = 200
    """width of a member's hidden layers"""
    model_weight_decay: tuple[float, ...] = (2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4)
    """weight decay of each of a member's layers; the number of values sets the depth"""
    model_lr: float = 1e-3
    """learning rate of the ensemble"""
    model_batch_size: int = 256
    """transitions in each member's batch"""
    model_train_frequency: int = 250
    """environment steps between rounds of fitting and rollouts"""
    model_max_epochs: int | None = 20
    """most passes over the data in one fit (paper: None)"""
    model_patience: int = 5
    """a fit stops after more passes than this in which no member improves"""
    model_min_improvement: float = 0.01
    """relative fall in holdout error that counts as an improvement"""
    holdout_ratio: float = 0.2
    """fraction of the real transitions held out of a fit"""
    max_holdout: int = 5000
    """most transitions held out"""
    stable_holdout: bool = True
    """never hold out a transition that an earlier fit trained on (paper: off)"""
    scale_targets: bool = True
    """standardise the rewards and changes of state that the ensemble predicts (paper: off)"""

    rollout_batch_size: int = 100_000
    """rollouts per round"""
    rollout_schedule: tuple[int, int, int, int] = (0, 1, 1, 1)
    """START_STEP END_STEP MIN_LENGTH MAX_LENGTH: the rollout length rises linearly between two environment steps"""
    rollout_retain_steps: int = 1000
    """environment steps for which a round's rollouts are kept"""

    def environment(self, **options: Any) -> gym.Env:
        return gym.make(self.env_id, **options)

    def check(self) -> None:
        """Refuse impossible settings before any work starts."""
        may_be_zero = {"real_ratio"}
        check_flags(self, may_be_zero, at_most_one={"real_ratio", "tau"})
        start, end, shortest, longest = self.rollout_schedule
        require(0 <= start < end, "--rollout-schedule needs 0 <= START_STEP < END_STEP")
        require(1 <= shortest <= longest, "--rollout-schedule needs 1 <= MIN_LENGTH <= MAX_LENGTH")


# From MBPO's released configuration. A task's preset serves all its versions.
INVERTED: dict[str, Any] = dict(eval_frequency=250, rollout_retain_steps=250)
WALKER: dict[str, Any] = dict(total_timesteps=300_000, learning_starts=5000, updates_per_step=20)
LARGE: dict[str, Any] = dict(WALKER, model_hidden_size=400, model_train_frequency=1000, rollout_retain_steps=5000)
PRESETS: dict[str, dict[str, Any]] = {
    "InvertedPendulum": dict(INVERTED, target_entropy=-0.05),
    "InvertedDoublePendulum": dict(INVERTED, target_entropy=-0.5, updates_per_step=20),
    "Hopper": dict(WALKER, target_entropy=-1.0, total_timesteps=125_000, rollout_schedule=(20_000, 150_000, 1, 15)),
    "Walker2d": dict(WALKER, target_entropy=-3.0),
    "HalfCheetah": dict(WALKER, target_entropy=-3.0, total_timesteps=400_000, updates_per_step=40),
    "Ant": dict(WALKER, target_entropy=-4.0, obs_dims=27, rollout_schedule=(20_000, 100_000, 1, 25)),
    "Humanoid": dict(LARGE, target_entropy=-2.0, obs_dims=45, rollout_schedule=(20_000, 300_000, 1, 25)),
}

# Whether an episode goes on from each of the observations o, [rows, obs]. Any other task's rule is learned.
ALIVE: dict[str, Callable[[Tensor], Tensor]] = {
    "InvertedPendulum": lambda o: o[:, 1].abs() <= 0.2,
    "InvertedDoublePendulum": lambda o: 0.6 * (o[:, 3] + o[:, 3] * o[:, 4] - o[:, 1] * o[:, 2]) > 1,  # the tip's height
    "Hopper": lambda o: (o[:, 0] > 0.7) & (o[:, 1].abs() < 0.2) & (o[:, 1:].abs() < 100).all(1),
    "Walker2d": lambda o: (o[:, 0] > 0.8) & (o[:, 0] < 2) & (o[:, 1].abs() < 1),
    "Ant": lambda o: (o[:, 0] >= 0.2) & (o[:, 0] <= 1),
    "Humanoid": lambda o: (o[:, 0] > 1) & (o[:, 0] < 2),
    "MountainCarContinuous": lambda o: (o[:, 0] < 0.45) | (o[:, 1] < 0),
    **dict.fromkeys(("HalfCheetah", "Swimmer", "Reacher", "Pusher", "Pendulum", "Maze"), lambda o: o[:, 0].isfinite()),
}


def task_name(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)


def preset(env_id: str, **overrides: Any) -> Args:
    """The arguments for a task: the defaults, then its preset, then the overrides."""
    return Args(env_id=env_id, **PRESETS.get(task_name(env_id), {}) | overrides)


class RunError(Exception):
    """A reason to stop that the user can act on. The command prints it with no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_memory(floats: int, device: torch.device, purpose: str) -> None:
    """Ask first: the system grants more memory than it has, and kills the run hours later when it is used."""
    total = torch.cuda.mem_get_info()[1] if device.type == "cuda" else psutil.virtual_memory().total
    require(4 * floats < total, f"no memory for {purpose} ({4e-9 * floats:,.0f} GB of {1e-9 * total:,.0f})")


# By the end of a flag's name; the first match counts. Buffers and networks are checked against the memory itself.
LIMITS = {"rollout_batch_size": math.inf, "batch_size": 100_000, "candidates": 10_000, "updates_per_step": 1000}


def check_flags(args: Args, may_be_zero: set[str], at_most_one: set[str]) -> None:
    """Every number must be finite, and positive unless it is listed. The ensemble's settings must agree."""
    for name, value in vars(args).items():
        if type(value) in (int, float):
            flag = flag_of(name)
            require(math.isfinite(value), f"{flag} must be finite, not {value}")
            if name in may_be_zero | {"seed", "obs_noise_std", "gamma", "model_patience", "model_min_improvement"}:
                require(value >= 0, f"{flag} must not be negative, but is {value}")
            elif not name.endswith("target_entropy"):
                require(value > 0, f"{flag} must be positive, not {value}")
            if name in at_most_one | {"gamma", "model_min_improvement"}:
                require(value <= 1, f"{flag} must be at most 1, not {value}")
            limit = next((limit for ending, limit in LIMITS.items() if name.endswith(ending)), math.inf)
            require(value <= limit, f"{flag} must be at most {limit:,} to fit in memory, not {value:,}")
    require(args.run_dir or not args.resume, "--resume needs --run-dir")
    require(args.seed < 2**32, "--seed must be less than 2**32")
    require(args.num_elites <= args.ensemble_size, "--num-elites must be at most --ensemble-size")
    require(args.holdout_ratio <= 0.5, "--holdout-ratio must be at most 0.5")
    require(args.learning_starts >= 2, "--learning-starts must be at least 2: one row to fit and one to hold out")
    require(args.buffer_size >= 2, "--buffer-size must be at least 2: one row to fit and one to hold out")
    require(len(args.model_weight_decay) >= 2, "--model-weight-decay needs a value for each of at least 2 layers")
    require(all(0 <= d <= 1 for d in args.model_weight_decay), "--model-weight-decay must be between 0 and 1")


# --- Environment and data ---


class Units:
    """Converts between an environment's own units and the agent's: flat float32 observations, actions in [-1, 1]."""

    def __init__(self, env: gym.Env, args: Args) -> None:
        actions, self.observations, self.env_id = env.action_space, env.observation_space, args.env_id
        self.low, self.high = getattr(actions, "low", np.array(np.inf)), getattr(actions, "high", np.array(np.inf))
        # The largest float often stands for no bound.
        bounded = self.low.dtype.kind == "f" and np.abs([self.low, self.high]).max() < 1e30
        require(bounded, f"{args.env_id} needs bounded continuous actions, but has {actions}")
        self.middle, self.radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        spaces = [self.observations]
        for space in spaces:
            if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
                spaces += space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
            shape = space.shape or ()
            image = len(shape) > 2 or (len(shape) == 2 and (space.dtype == np.uint8 or min(shape) >= 32))
            require(not image, f"{args.env_id} needs vector observations, but has images of shape {shape}")
            require(space.is_np_flattenable, f"{args.env_id} needs vector observations, but has {space}")
        self.size = gym.spaces.flatdim(self.observations)
        self.obs_dim, self.action_dim = args.obs_dims or self.size, self.low.size
        require(self.obs_dim <= self.size, f"--obs-dims is {args.obs_dims}, but {args.env_id} has only {self.size}")

    def to_agent(self, obs: Any) -> np.ndarray:
        flat = np.array(gym.spaces.flatten(self.observations, obs), np.float32)  # a copy: the array may be reused
        require(len(flat) == self.size, f"{self.env_id} declares {self.size} observations, but returned {len(flat)}")
        require(np.isfinite(flat[: self.obs_dim]).all(), f"{self.env_id} returned NaN or infinity in an observation")
        return flat[: self.obs_dim]

    def to_float(self, reward: Any) -> float:
        require(np.size(reward) == 1, f"{self.env_id} returned {np.size(reward)} rewards for one step")
        require(np.isfinite(reward), f"{self.env_id} returned NaN or infinity as a reward")
        return float(np.sum(reward))

    def to_env(self, action: np.ndarray) -> np.ndarray:
        return (self.middle + self.radius * action.reshape(self.low.shape)).clip(self.low, self.high)


def make_env(args: Args, **options: Any) -> gym.Env:
    """The task in the agent's units, always with a time limit."""
    # MuJoCo's own handler writes a log into the working directory, and warns about HalfCheetah's XML file.
    mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print(f"MuJoCo: {text}", file=sys.stderr))
    warnings.filterwarnings("ignore", ".*is out of date")
    try:
        with separate_rng(args, step=-4):  # a task that is drawn at random must be the same in every instance
            env = args.environment(max_episode_steps=args.max_episode_steps, disable_env_checker=True, **options)
    except (gym.error.Error, ImportError, ValueError) as error:
        raise RunError(f"cannot make {args.env_id}: {error}") from error
    units = Units(env, args)
    if not (env.spec and env.spec.max_episode_steps):
        print(f"{args.env_id} has no time limit: using --max-episode-steps 1000.", file=sys.stderr)
        env, args.max_episode_steps = gym.wrappers.TimeLimit(env, 1000), 1000  # settled, so it is said once
    env = gym.wrappers.TransformReward(env, units.to_float)
    env = gym.wrappers.TransformAction(env, units.to_env, gym.spaces.Box(-1, 1, (units.action_dim,)))

    def observe(obs: Any) -> np.ndarray:
        noise = env.np_random.normal(0, args.obs_noise_std, units.obs_dim) if args.obs_noise_std else 0
        return units.to_agent(obs) + np.float32(noise)

    return gym.wrappers.TransformObservation(env, observe, gym.spaces.Box(-np.inf, np.inf, (units.obs_dim,)))


class Transitions(NamedTuple):
    obs: Tensor  # [rows, obs]
    action: Tensor  # [rows, action]
    reward: Tensor  # [rows]
    next_obs: Tensor  # [rows, obs]
    terminated: Tensor  # [rows], bool; a time limit is not a termination

    def take(self, index: Tensor | slice) -> Self:
        return type(self)(*(column[index] for column in self))

    def sample(self, *shape: int) -> Self:
        return self.take(torch.randint(len(self.obs), shape, device=self.obs.device))


def outcome_of(data: Transitions) -> Tensor:
    """What the model predicts: the reward and the change of state, [rows, 1 + obs]."""
    return torch.cat([data.reward[..., None], data.next_obs - data.obs], -1)


def concat(parts: Iterable[Transitions], dim: int = 0) -> Transitions:
    return Transitions(*(torch.cat(columns, dim) for columns in zip(*parts, strict=True)))


class Buffer:
    """A ring on the device that holds the newest `size` of the transitions added."""

    def __init__(self, capacity: int, obs_dim: int, action_dim: int, device: torch.device) -> None:
        advice = f"{capacity:,} rows: lower --rollout-batch-size, --rollout-schedule or --buffer-size"
        require_memory(capacity * (2 * obs_dim + action_dim + 2), device, advice)
        columns = (torch.empty(capacity, *size, device=device) for size in ([obs_dim], [action_dim], [], [obs_dim]))
        self.rows = Transitions._make([*columns, torch.empty(capacity, dtype=torch.bool, device=device)])
        self.capacity, self.device, self.size, self.added = capacity, device, 0, 0

    def add(self, new: Transitions) -> None:
        count = len(new.obs)
        slots = torch.arange(self.added, self.added + count, device=self.device) % self.capacity
        for column, values in zip(self.rows, new, strict=True):
            column[slots] = values.to(column)
        self.size, self.added = min(self.size + count, self.capacity), self.added + count

    def sample(self, *shape: int) -> Transitions:
        age = torch.randint(self.size, shape, device=self.device)
        return self.rows.take((self.added - 1 - age) % self.capacity)

    def state_dict(self) -> dict[str, Any]:
        """The rows held, oldest first. Through NumPy, because torch.save would write all of a sliced tensor."""
        start = (self.added - self.size) % self.capacity
        spans = slice(start, start + self.size), slice(max(start + self.size - self.capacity, 0))
        parts = [[torch.from_numpy(column.cpu().numpy()) for column in self.rows.take(span)] for span in spans]
        return {"forgotten": self.added - self.size, "parts": parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size, self.added = 0, state["forgotten"]
        for part in state["parts"]:
            for piece in zip(*(column.split(100_000) for column in part), strict=True):  # a GPU has no room for two
                self.add(Transitions(*piece))


def seed_libraries(*keys: int) -> int:
    """Seed Python's and NumPy's global generators, which many environments draw from. Returns the seed."""
    seed = hash(keys) % 2**32
    random.seed(seed)
    np.random.seed(seed)
    return seed


class Collector:
    """Steps the real environment, and resets it when an episode ends."""

    def __init__(self, args: Args) -> None:
        self.env, self.args = make_env(args), args
        self.obs_dim, self.action_dim = map(gym.spaces.flatdim, (self.env.observation_space, self.env.action_space))
        self.env.action_space.seed(args.seed)
        self.start_episode(0)

    def start_episode(self, episode: int) -> None:
        self.obs, _ = self.env.reset(seed=seed_libraries(self.args.seed, 0, episode))
        self.episode, self.episode_return = episode, 0.0
        self.actions: list[list[float]] = []  # this episode's

    def step(self, action: np.ndarray) -> tuple[Transitions, dict[str, float]]:
        next_obs, reward, terminated, truncated, _ = self.env.step(action)
        row = Transitions(*(torch.tensor(x)[None] for x in (self.obs, action, reward, next_obs, bool(terminated))))
        self.obs, self.episode_return = next_obs, self.episode_return + float(reward)
        self.actions.append(action.tolist())
        if not (terminated or truncated):
            return row, {}
        logs = {"charts/episodic_return": self.episode_return, "charts/episodic_length": len(self.actions)}
        self.start_episode(self.episode + 1)
        return row, logs

    def state_dict(self) -> dict[str, Any]:
        warm_up = self.env.action_space.np_random.bit_generator.state
        return {"episode": self.episode, "actions": self.actions, "obs": self.obs.tolist(), "warm_up": warm_up}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A simulator cannot be saved, but its episode can be played again from the same seed."""
        self.env.action_space.np_random.bit_generator.state = state["warm_up"]
        self.start_episode(state["episode"])
        for action in state["actions"]:
            self.step(np.array(action, np.float32))
        if self.obs.tolist() != state["obs"]:
            print(
                "The environment did not repeat its episode, so this will differ from an unbroken run.", file=sys.stderr
            )


# --- Networks and the fast path ---


def device_of(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")


@contextmanager
def onednn_products() -> Iterator[None]:
    """Move float32 products from MKL to oneDNN, which is twice as fast on recent AMD CPUs."""
    matmul, cpu = torch.backends.mkldnn.matmul, torch.cpu.get_capabilities()  # type: ignore[attr-defined]
    usual = matmul.fp32_precision
    if cpu.get("avx512_bf16") and not cpu.get("amx_bf16"):
        matmul.fp32_precision = "bf16"  # a permission to round, which only AMX would use
    try:
        yield
    finally:
        matmul.fp32_precision = usual


def accelerate(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    """Compile a function of fixed-shape tensors into one graph. It may change other tensors, but only in place."""
    if not args.compile:
        return onednn_products()(function)
    on_gpu = device_of(args).type == "cuda"
    # Draw the uncompiled function's random numbers, in its order. On a CPU, build one C++ file and not one per kernel.
    options: dict[str, Any] = {"fallback_random": True, "reorder_for_locality": False, "cpp_wrapper": not on_gpu}
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    compiled = torch._dynamo.config.patch(trace_autograd_ops=True)(compiled)  # gradients join the graph
    return CudaGraph(compiled) if on_gpu else onednn_products()(compiled)


class CudaGraph:
    """Calls a function three times, then records its kernels and replays them. A replay overwrites the last outputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.graph, self.calls = function, torch.cuda.CUDAGraph(), 0

    def __call__(self, *inputs: Tensor) -> Any:
        self.calls += 1
        if self.calls <= 3:  # compilation and tuning cannot be recorded
            return self.function(*inputs)
        if self.calls == 4:
            gc.collect()  # freeing an earlier run's graph would break the recording
            self.inputs = [x.clone() for x in inputs]
            with torch.cuda.graph(self.graph):
                self.outputs = self.function(*self.inputs)
        torch._foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return self.outputs


class MLP(nn.Module):
    """Independent networks in batched products: [rows, in] or [members, rows, in] -> [members, rows, out]."""

    def __init__(self, members: int, sizes: list[int], activation: Callable[[Tensor], Tensor], args: Args) -> None:
        super().__init__()
        count = members * sum(fan_in * fan_out for fan_in, fan_out in pairwise(sizes))
        require_memory(6 * count, device_of(args), f"networks of {count:,} weights: make them narrower or fewer")
        self.activation = activation
        self.dtype = torch.bfloat16 if args.precision == "bfloat16" else torch.float32
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for fan_in, fan_out in pairwise(sizes):  # initialised as nn.Linear is
            self.weights.append(torch.empty(members, fan_in, fan_out).uniform_(-1, 1) / fan_in**0.5)
            self.biases.append(torch.empty(members, 1, fan_out).uniform_(-1, 1) / fan_in**0.5)

    def forward(self, x: Tensor, members: Tensor | slice = slice(None)) -> Tensor:
        first, *hidden, last = [(w[members], b[members]) for w, b in zip(self.weights, self.biases, strict=True)]
        x = self.activation(x.expand(len(first[0]), -1, -1) @ first[0] + first[1])
        for weight, bias in hidden:  # inputs, outputs and weights stay float32 whatever the precision
            x = self.activation(x.to(self.dtype) @ weight.to(self.dtype) + bias)
        weight, bias = last
        # For one output, a sum fuses with its neighbours and beats a matrix product.
        return ((x * weight.mT).sum(-1, keepdim=True) if weight.shape[-1] == 1 else x @ weight) + bias


def normed_relu(x: Tensor) -> Tensor:
    return F.relu(F.layer_norm(x, x.shape[-1:]))


def row_noise(like: Tensor) -> Tensor:
    """Standard normal noise for [rows, size], or for [rows, copies, size], where the copies of a row share it."""
    return torch.randn(len(like), *[1] * (like.ndim - 2), like.shape[-1], device=like.device)


class Adam(nn.Module):
    """Adam in plain tensor operations, so that it compiles into one graph with the loss and its gradient."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__()
        self.trained, self.lr = list(parameters), lr
        # The moments are kept bias-corrected: step t enters them with weight (1 - beta) / (1 - beta^t).
        self.betas, self.rates = nn.Buffer(torch.tensor([0.9, 0.999])), nn.Buffer(torch.ones(2))
        self.means = nn.ParameterList(torch.zeros_like(p) for p in self.trained).requires_grad_(False)
        self.squares = deepcopy(self.means)

    def minimize(self, loss: Tensor) -> Tensor:
        gradients = torch.autograd.grad(loss, self.trained)
        with torch.no_grad():
            for parameter, gradient, mean, square in zip(
                self.trained, gradients, self.means, self.squares, strict=True
            ):
                mean += self.rates[0] * (gradient - mean)
                square += self.rates[1] * (gradient**2 - square)
                parameter -= self.lr * mean / (square.sqrt() + 1e-8)
            self.rates.div_(self.rates + self.betas)  # the next step's weights, with no power in the inner loops
        return loss.detach()


class Scaler(nn.Module):
    """Standardises each dimension, once fitted. A dimension that was constant is only centred."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))

    def fit(self, x: Tensor) -> None:
        self.mean.copy_(x.mean(0))
        self.std.copy_(x.std(0, correction=0))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / torch.where(self.std > 1e-12 + 1e-6 * self.mean.abs(), self.std, 1)

    def inverse(self, x: Tensor) -> Tensor:
        return self.mean + self.std * x


# --- SAC ---


class Critics(nn.Module):
    """Twin action-value functions, their slow targets and their optimiser."""

    def __init__(self, input_dim: int, lr: float, args: Args) -> None:
        super().__init__()
        activation = normed_relu if args.critic_layer_norm else F.relu
        self.net = MLP(2, [input_dim, args.hidden_size, args.hidden_size, 1], activation, args)
        self.target = deepcopy(self.net).requires_grad_(False)
        self.optimizer, self.tau = Adam(self.net.parameters(), lr), args.tau

    def forward(self, state: Tensor, action: Tensor, target: bool = False) -> Tensor:
        q1, q2 = (self.target if target else self.net)(torch.cat([state, action], -1))[..., 0]
        return torch.minimum(q1, q2)

    def update(self, state: Tensor, action: Tensor, td_target: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the loss and the mean value."""
        q = self.net(torch.cat([state, action], -1))[..., 0]  # [2, rows]
        loss = self.optimizer.minimize(((q - td_target) ** 2).mean(1).sum())
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast, self.tau)
        return loss, q.detach().mean()


class Temperature(nn.Module):
    def __init__(self, initial: float, target_entropy: float, args: Args) -> None:
        super().__init__()
        self.log_alpha = nn.Parameter(torch.tensor(math.log(initial)))
        self.optimizer = Adam([self.log_alpha], args.policy_lr)
        self.target_entropy, self.autotune = target_entropy, args.autotune

    def forward(self) -> Tensor:
        return self.log_alpha.detach().exp()

    def update(self, entropy: Tensor) -> None:
        if self.autotune:
            self.optimizer.minimize(self.log_alpha * (entropy - self.target_entropy))


class SAC(nn.Module):
    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.gamma, self.scaler = args.gamma, Scaler(obs_dim)
        self.actor = MLP(1, [obs_dim, args.hidden_size, args.hidden_size, 2 * action_dim], F.relu, args)
        self.actor_optimizer = Adam(self.actor.parameters(), args.policy_lr)
        self.critics = Critics(obs_dim + action_dim, args.q_lr, args)
        target_entropy = -action_dim / 2 if args.target_entropy is None else args.target_entropy
        self.temperature = Temperature(args.alpha, target_entropy, args)
        self.update = accelerate(self.gradient_step, args)
        self.choose: list[Callable[..., Any]] = [partial(self.policy, deterministic=flag) for flag in (False, True)]
        if args.compile and device_of(args).type == "cuda":  # for one row, launching the kernels is all of the cost
            self.choose = [CudaGraph(function) for function in self.choose]

    def policy(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor]:
        """A tanh-squashed Gaussian action and its log-density."""
        mean, log_std = self.actor(self.scaler(obs).flatten(0, -2)).view(*obs.shape[:-1], -1).chunk(2, -1)
        log_std = log_std.clamp(-20, 2)
        noise = torch.zeros_like(mean) if deterministic else row_noise(mean)
        u = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), finite for large u
        return u.tanh(), (-0.5 * (noise**2 + math.log(2 * math.pi)) - log_std - log_slope).sum(-1)

    @torch.no_grad()
    def act(self, obs: np.ndarray, deterministic: bool = False) -> np.ndarray:
        return self.choose[deterministic](torch.as_tensor(obs[None]).to(self.scaler.mean))[0][0].cpu().numpy()

    def test_policy(self) -> Callable[[np.ndarray], np.ndarray]:
        """What acts in one episode of an evaluation."""
        return partial(self.act, deterministic=True)

    def gradient_step(self, *batch: Tensor) -> dict[str, Tensor]:
        obs, action, reward, next_obs, terminated = batch
        alpha = self.temperature()
        with torch.no_grad():
            next_action, next_log_prob = self.policy(next_obs)
            next_value = self.critics(self.scaler(next_obs), next_action, target=True) - alpha * next_log_prob
            td_target = reward + self.gamma * ~terminated * next_value
        qf_loss, qf_values = self.critics.update(self.scaler(obs), action, td_target)

        action, log_prob = self.policy(obs)
        actor_loss = self.actor_optimizer.minimize((alpha * log_prob - self.critics(self.scaler(obs), action)).mean())
        entropy = -log_prob.detach().mean()
        self.temperature.update(entropy)
        logs = dict(qf_loss=qf_loss, qf_values=qf_values, actor_loss=actor_loss, alpha=alpha, entropy=entropy)
        return {f"losses/{name}": value for name, value in logs.items()}


def mixed_batches(real: Buffer, imagined: Buffer, args: Args) -> Iterator[tuple[Tensor, ...]]:
    """One environment step's SAC batches, gathered at once."""
    count, real_rows = args.updates_per_step, round(args.real_ratio * args.batch_size)
    parts = real.sample(count, real_rows), imagined.sample(count, args.batch_size - real_rows)
    return zip(*concat(parts, dim=1), strict=True)


# --- The probabilistic ensemble ---


def split_holdout(real: Buffer, args: Args, span: int = 1) -> tuple[Transitions, Transitions]:
    """Hold out the blocks of `span` slots that rank lowest. Ranks are fixed, so no row joins the holdout late."""
    block = torch.arange(real.size, device=real.device) // span
    rank = block.double() * (1 + 5**0.5) / 2 % 1  # even on [0, 1)
    count = min(int((rank < args.holdout_ratio).sum()), args.max_holdout)
    order = (rank if args.stable_holdout else torch.rand_like(rank)[block]).argsort(stable=True)
    return real.rows.take(order[count:]), real.rows.take(order[:count])


class Ensemble(nn.Module):
    """Gaussian networks from (s, a) to the outcome (r, s' - s)."""

    def __init__(self, obs_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.input_scaler, self.outcome_scaler = Scaler(obs_dim + action_dim), Scaler(1 + obs_dim)
        hidden = [args.model_hidden_size] * (len(args.model_weight_decay) - 1)
        self.net = MLP(args.ensemble_size, [obs_dim + action_dim, *hidden, 2 * (1 + obs_dim)], F.silu, args)
        self.max_log_var = nn.Parameter(torch.full((args.ensemble_size, 1, 1 + obs_dim), 0.5))
        self.min_log_var = nn.Parameter(torch.full((args.ensemble_size, 1, 1 + obs_dim), -10.0))
        self.elites = nn.Buffer(torch.arange(args.num_elites))
        self.optimizer = Adam(self.parameters(), args.model_lr)
        self.update = accelerate(self.gradient_step, args)

    def inputs(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.input_scaler(torch.cat([obs, action], -1))

    def forward(self, inputs: Tensor, members: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The mean and softly bounded log-variance of the scaled outcome, [members, rows, 1 + obs]."""
        mean, log_var = self.net(inputs, members).chunk(2, -1)
        log_var = self.max_log_var[members] - F.softplus(self.max_log_var[members] - log_var)
        return mean, self.min_log_var[members] + F.softplus(log_var - self.min_log_var[members])

    def loss(self, mean: Tensor, log_var: Tensor, targets: Tensor) -> Tensor:
        """Twice the negative log-likelihood per dimension less a constant, summed over members, plus regularisers."""
        likelihood = ((mean - targets) ** 2 * (-log_var).exp() + log_var).mean((1, 2)).sum()
        decay = sum(d / 2 * (w**2).sum() for d, w in zip(self.args.model_weight_decay, self.net.weights, strict=True))
        return likelihood + decay + 0.01 * (self.max_log_var - self.min_log_var).mean(0).sum()

    def gradient_step(self, inputs: Tensor, targets: Tensor) -> Tensor:
        mean, log_var = self(inputs)
        return self.optimizer.minimize(self.loss(mean, log_var, targets))

    @torch.no_grad()
    def errors(self, data: Transitions) -> Tensor:
        """Each member's mean squared error on the scaled outcomes."""
        mean, _ = self(self.inputs(data.obs, data.action))
        return ((mean - self.outcome_scaler(outcome_of(data))) ** 2).mean((1, 2))

    def rescale(self, data: Transitions) -> None:
        self.input_scaler.fit(torch.cat([data.obs, data.action], -1))
        if self.args.scale_targets:
            self.outcome_scaler.fit(outcome_of(data))

    def choose_elites(self, holdout: Transitions) -> dict[str, Tensor]:
        errors, elites = self.errors(holdout).topk(len(self.elites), largest=False)
        self.elites.copy_(elites)
        return {"model/holdout_error": errors.mean()}

    def fit(self, data: Transitions, holdout: Transitions) -> dict[str, Any]:
        """Train until no member improves on the holdout, put each back to its best pass, and choose the elites."""
        args = self.args
        self.rescale(data)
        inputs, targets = self.inputs(data.obs, data.action), self.outcome_scaler(outcome_of(data))
        shape = math.ceil(len(inputs) / args.model_batch_size), args.ensemble_size, args.model_batch_size
        weights = [parameter.detach() for parameter in self.optimizer.trained]  # all [members, ...]
        best_weights = [weight.clone() for weight in weights]
        best_errors = torch.full((args.ensemble_size,), math.inf, device=inputs.device)
        epochs = stale = 0
        while stale <= args.model_patience and epochs != args.model_max_epochs:
            for rows in torch.randint(len(inputs), shape, device=inputs.device):
                loss = self.update(inputs[rows], targets[rows])
            errors = self.errors(holdout)
            improved = errors < best_errors * (1 - args.model_min_improvement)
            best_errors[improved] = errors[improved]
            for best, weight in zip(best_weights, weights, strict=True):
                best[improved] = weight[improved]
            epochs, stale = epochs + 1, 0 if improved.any() else stale + 1
        torch._foreach_copy_(weights, best_weights)
        return {"model/loss": loss, "model/epochs": epochs, **self.choose_elites(holdout)}

    def random_elite(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-variance that a random elite gives each row, [rows, ..., 1 + obs]."""
        # Deal the rows out among the elites, so that a row costs one network. Some go twice, to make equal hands.
        rows, elites = len(inputs), len(self.elites)
        seat = torch.rand(math.ceil(rows / elites) * elites, device=inputs.device).argsort()
        row_at = torch.empty_like(seat).scatter(0, seat, torch.arange(len(seat), device=inputs.device) % rows)
        hands = self(inputs[row_at].view(elites, -1, inputs.shape[-1]), self.elites)
        mean, log_var = (x.reshape(len(seat), *inputs.shape[1:-1], -1)[seat[:rows]] for x in hands)
        return mean, log_var

    def predict(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each row's outcome, in the environment's units. Constants stay exact."""
        mean, log_var = self.random_elite(self.inputs(obs, action))
        return self.outcome_scaler.inverse(mean), self.outcome_scaler.std * (log_var / 2).exp()

    def sample(self, obs: Tensor, action: Tensor) -> Tensor:
        mean, std = self.predict(obs, action)
        return mean + std * row_noise(mean)


class Termination(nn.Module):
    """Whether an episode ends on reaching each state: by the task's rule in ALIVE, or else by a learned classifier."""

    def __init__(self, obs_dim: int, args: Args) -> None:
        super().__init__()
        # A rule speaks of true states, not of noisy ones.
        self.alive = None if args.learn_termination or args.obs_noise_std else ALIVE.get(task_name(args.env_id))
        with separate_rng(args, step=-3):
            self.net = MLP(1, [obs_dim, 64, 64, 1], F.silu, args)
        self.scaler, self.ever_ended = Scaler(obs_dim), nn.Buffer(torch.tensor(False))
        self.optimizer = Adam(self.net.parameters(), 1e-2)
        self.update = accelerate(self.gradient_step, args)
        try:
            self.probability(torch.zeros(1, obs_dim))
        except IndexError as error:
            raise RunError("the termination rule needs more observations: add --learn-termination") from error

    def probability(self, obs: Tensor) -> Tensor:
        ends = (~self.alive(obs)).float() if self.alive else self.ever_ended * self.log_odds(obs).sigmoid()
        return torch.where(obs.isfinite().all(1), ends, 1)

    def log_odds(self, obs: Tensor) -> Tensor:
        return self.net(self.scaler(obs))[0, :, 0]

    def forward(self, obs: Tensor) -> Tensor:
        """A draw, so that rollouts end at the right rate even where the state does not settle it."""
        return self.probability(obs) > (0.5 if self.alive else torch.rand(len(obs), device=obs.device))

    def gradient_step(self, ended: Tensor, went_on: Tensor, rate: Tensor) -> Tensor:
        """Cross-entropy. Terminal states are rare, so they are drawn apart and weighted by their `rate`."""
        of_ended, of_went_on = self.log_odds(torch.cat([ended, went_on])).split([len(ended), len(went_on)])
        loss = F.softplus(-of_ended).mean() + (1 - rate) / rate * F.softplus(of_went_on).mean()
        # Rules read few dimensions. A group lasso finds those, where a few dozen examples would be learned by heart.
        first, *others = self.net.weights
        penalty = first.norm(dim=-1).sum() + 5e-4 * sum((weight**2).sum() for weight in others)
        return self.optimizer.minimize(loss + 0.05 * penalty)

    def fit(self, real: Buffer) -> dict[str, Tensor]:
        """Learn from every real transition, or check the rule against them."""
        data = real.rows.take(slice(real.size))
        if not self.alive and data.terminated.any():
            self.scaler.fit(data.next_obs)
            ended, rate = data.take(data.terminated), data.terminated.float().mean()
            went_on = ended if rate == 1 else data.take(~data.terminated)
            for _ in range(500 if self.ever_ended else 3000):
                self.update(ended.sample(128).next_obs, went_on.sample(512).next_obs, rate)
            self.ever_ended.fill_(True)
        with torch.no_grad():
            mistakes = (self.probability(data.next_obs) - data.terminated.float()).abs().sum()
        tolerable = not self.alive or mistakes <= 1 + 0.05 * data.terminated.sum()
        require(tolerable, "the environment does not follow its rule in ALIVE: add --learn-termination")
        return {"model/mistakes_per_termination": mistakes / data.terminated.sum().clamp(min=1)}


# --- Rollouts ---


def rollout_length(step: int, args: Args) -> int:
    start, end, shortest, longest = args.rollout_schedule
    return shortest + (longest - shortest) * (min(max(step, start), end) - start) // (end - start)


class Rollouts:
    """Branches rollouts off real states into `buffer`. `sample(obs, action)` gives each step's outcome (r, s' - s)."""

    def __init__(
        self, sample: Callable[..., Tensor], ends: Termination, agent: SAC, real: Buffer, args: Args, fan_out: int = 1
    ) -> None:
        self.sample, self.ends, self.agent, self.real, self.args = sample, ends, agent, real, args
        # Chunks have one shape, to compile once, and bound the memory even if `sample` makes `fan_out` rows of each.
        rows = 65_536 if real.device.type == "cuda" else 5000
        self.chunk_size = min(math.ceil(rows / fan_out), args.rollout_batch_size)
        rounds = math.ceil(args.rollout_retain_steps / args.model_train_frequency)
        self.round_starts: deque[int] = deque(maxlen=rounds)
        capacity = rounds * args.rollout_batch_size * rollout_length(args.total_timesteps, args)
        self.buffer = Buffer(capacity, real.rows.obs.shape[1], real.rows.action.shape[1], real.device)
        self.advance = accelerate(self.model_step, args)

    def model_step(self, obs: Tensor) -> Transitions:
        action, _ = self.agent.policy(obs)
        outcome = self.sample(obs, action)
        next_obs = obs + outcome[:, 1:]
        return Transitions(obs, action, outcome[:, 0], next_obs, self.ends(next_obs))

    @torch.no_grad()
    def generate(self, length: int) -> dict[str, float]:
        self.round_starts.append(self.buffer.added)
        obs = self.real.sample(self.args.rollout_batch_size).obs
        for _ in range(length):
            survivors = []
            for chunk in obs.split(self.chunk_size):
                padded = F.pad(chunk, (0, 0, 0, self.chunk_size - len(chunk)))
                new = self.advance(padded).take(slice(len(chunk)))
                self.buffer.add(new.take(outcome_of(new).isfinite().all(1)))  # a diverged rollout ends unrecorded
                survivors.append(new.next_obs[~new.terminated])
            obs = torch.cat(survivors)
            if not len(obs):
                break
        self.buffer.size = self.buffer.added - self.round_starts[0]  # forget the rounds that are too old
        realised = (self.buffer.added - self.round_starts[-1]) / self.args.rollout_batch_size
        require(realised, "every prediction of the model is NaN or infinite")
        return {
            "model/rollout_length": length,
            "model/realised_length": realised,
            "model/buffer_rows": self.buffer.size,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer.state_dict(), "round_starts": list(self.round_starts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer.load_state_dict(state["buffer"])
        self.round_starts.extend(state["round_starts"])


# --- Training ---


def build(obs_dim: int, action_dim: int, args: Args) -> tuple[SAC, Ensemble, Termination]:
    device = device_of(args)
    agent, model = SAC(obs_dim, action_dim, args).to(device), Ensemble(obs_dim, action_dim, args).to(device)
    return agent, model, Termination(obs_dim, args).to(device)


def train(args: Args) -> SAC:
    device = set_up(args)
    collector = Collector(args)
    dims = collector.obs_dim, collector.action_dim
    real = Buffer(min(args.buffer_size, args.total_timesteps), *dims, device)
    agent, model, ends = build(*dims, args)
    rollouts = Rollouts(model.sample, ends, agent, real, args)
    state = dict(collector=collector, real=real, agent=agent, model=model, ends=ends, rollouts=rollouts)

    with Run(args, **state).opened() as run, closing(collector.env):
        for step in run.steps():
            action = agent.act(collector.obs) if step > args.learning_starts else collector.env.action_space.sample()
            transition, episode_logs = collector.step(action)
            real.add(transition)
            run.log(episode_logs)

            if step >= args.learning_starts:
                if (step - args.learning_starts) % args.model_train_frequency == 0:
                    with run.timing("model"):
                        data, holdout = split_holdout(real, args)
                        if args.scale_observations:
                            agent.scaler.fit(data.obs)
                        run.log(ends.fit(real))
                        run.log(model.fit(data, holdout))
                    with run.timing("rollout"):
                        run.log(rollouts.generate(rollout_length(step, args)))
                with run.timing("policy"):
                    for batch in mixed_batches(real, rollouts.buffer, args):
                        losses = agent.update(*batch)
                    run.log(losses, every=50)

            if step % args.eval_frequency == 0 or step == args.total_timesteps:
                run.evaluate(agent.test_policy)
    return agent


# --- Run support: the algorithm ends above ---


def check_extras(args: Args) -> None:
    """Find out now, and not at the first evaluation, whether the run can be tracked and filmed."""
    require(not args.track or any(distributions(name="wandb")), "--track needs an extra: pip install wandb")
    if not args.capture_video:
        return
    install = "--capture-video needs an extra: pip install imageio-ffmpeg pygame-ce"
    require(any(distributions(name="imageio-ffmpeg")), install)
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # needs no display
    with make_env(args) as env:
        renders = "rgb_array" in env.metadata.get("render_modes", [])
        require(renders, f'--capture-video needs "rgb_array" among the render_modes of {args.env_id}')
    try:
        with make_env(args, render_mode="rgb_array") as env:
            env.reset()
            env.render()
    except gym.error.DependencyNotInstalled as error:
        raise RunError(install) from error
    except (AttributeError, ImportError, RuntimeError, mujoco.FatalError) as error:
        advice = "A MuJoCo task needs EGL: apt install libegl1 libgl1-mesa-dri"
        raise RunError(f"--capture-video cannot render {args.env_id}: {error!r}. {advice}") from error


def set_up(args: Args) -> torch.device:
    """Check the arguments, settle those that depend on the machine, and seed torch."""
    args.check()
    check_extras(args)
    device = device_of(args)
    if args.precision == "auto":
        cpu = torch.cpu.get_capabilities()
        has_bfloat16 = cpu.get("avx512_bf16") or cpu.get("amx_bf16")
        if device.type == "cuda":
            has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        args.precision = "bfloat16" if has_bfloat16 else "float32"
    if args.total_timesteps < args.learning_starts and not args.evaluate:
        print(f"Nothing will be learned: the run ends before step {args.learning_starts}.", file=sys.stderr)
    if args.compile:
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it warns of no CUDA, on a CPU run
        torch.compiler.reset()  # graphs from earlier runs in this process count towards torch's limit
        try:
            accelerate(lambda x: -x, args)(torch.ones(1, device=device))
        except RuntimeError as error:  # no C++ compiler, Python headers or Triton
            print(f"Running uncompiled, which is slower: {str(error).splitlines()[0]}", file=sys.stderr)
            args.compile = False
    # Freeing one large block teaches glibc to keep freed memory, and not to fault it in again at every update.
    torch.empty(32_000_000, dtype=torch.uint8)
    torch.set_num_threads(args.num_threads or torch.get_num_threads())
    torch.manual_seed(args.seed)
    return device


@contextmanager
def separate_rng(args: Args, step: int) -> Iterator[None]:
    """Draw random numbers that depend only on the seed and the step, and leave the run's own sequences as they were."""
    with torch.random.fork_rng(devices=[torch.cuda.current_device()] if device_of(args).type == "cuda" else []):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        torch.manual_seed(seed_libraries(args.seed, step))
        yield
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def evaluate(test_policy: Callable[[], Callable], args: Args, folder: Path = Path(), step: int = 0) -> float:
    """The mean return in a separate environment, from the same start states every time."""
    total, options = 0.0, {"render_mode": "rgb_array"} if args.capture_video else {}
    with separate_rng(args, step=-1), make_env(args, **options) as env, ExitStack() as stack:
        if args.capture_video:
            (folder / "videos").mkdir(exist_ok=True)
            path, fps = folder / f"videos/step{step}-seed{args.seed}.mp4", env.metadata.get("render_fps", 30)
            video = stack.enter_context(imageio.get_writer(path.resolve(), fps=fps, macro_block_size=2))
        for episode in range(args.eval_episodes):
            act, (obs, _), done = test_policy(), env.reset(seed=args.seed + 1_000_000 * (episode + 1)), False
            while not done:
                obs, reward, terminated, truncated, _ = env.step(act(obs))
                total, done = total + float(reward), terminated or truncated
                if args.capture_video and episode == 0:
                    video.append_data(np.asarray(env.render()))
    return total / args.eval_episodes


# --- Checkpoints and the run folder ---


# The flags that say how long, where and how visibly a run goes, and not what it learns.
MAY_CHANGE = {
    "total_timesteps", "cuda", "compile", "precision", "num_threads", "run_dir", "exp_name", "resume",
    "checkpoint_seconds", "evaluate", "capture_video", "track", "wandb_project_name", "wandb_entity",
}  # fmt: skip


def save_checkpoint(folder: Path, args: Args, state: dict[str, Any]) -> None:
    """Replace the checkpoint in one move, and only by one that is whole, on the disk and finite."""
    for name, part in state.items():
        weights = part.parameters() if isinstance(part, nn.Module) else []
        require(all(weight.isfinite().all() for weight in weights), f"a weight of the {name} is NaN or infinite")
    saved = {"format": 1, "script": Path(__file__).name, "args": json.dumps(asdict(args), default=str)}
    unfinished = folder / "checkpoint.partial"
    try:
        with open(unfinished, "wb") as file:
            torch.save(saved | {"state": {name: part.state_dict() for name, part in state.items()}}, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(folder / "checkpoint.pt")
    except (OSError, RuntimeError) as error:  # torch's writer may hide the system's error behind its own
        raise RunError(f"cannot save a checkpoint in {folder}. Is the disk full? ({error})") from error
    finally:
        unfinished.unlink(missing_ok=True)


def read_checkpoint(folder: Path) -> tuple[Args, dict[str, Any]]:
    """The arguments that shaped a run, with defaults for the rest, and its checkpoint."""
    path = Path(folder, "checkpoint.pt")
    require(path.is_file(), f"{folder} is not a run folder with a checkpoint.pt")
    try:
        with zipfile.ZipFile(path) as archive:
            require(archive.testzip() is None, "wrong checksum")  # torch.load does not look
        saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        script, number, flags = saved["script"], saved["format"], json.loads(saved["args"])
    except PermissionError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:
        raise RunError(f"{path} is damaged, or is not a checkpoint of these scripts") from error
    require(number == 1, f"{path} has format {number}, and needs a newer {script}")
    require(flags.keys() <= vars(Args()).keys(), f"{path} is of another script, {script}")
    flags = {name: tuple(value) if isinstance(value, list) else value for name, value in flags.items()}
    return Args(**{name: flags[name] for name in flags.keys() - MAY_CHANGE}), saved


def restore(folder: Path, args: Args, state: dict[str, Any]) -> None:
    """Load a checkpoint into `state`, if it continues this very run."""
    earlier, saved = read_checkpoint(folder)
    require(saved["state"].keys() == state.keys(), f"its checkpoint is of another script, {saved['script']}")
    for name, was in vars(earlier).items():
        flag, now = flag_of(name), getattr(args, name)
        require(name in MAY_CHANGE or np.array_equal(was, now), f"{flag} is {now}, but its checkpoint has {was}")
    done = saved["state"]["run"]["steps_done"]
    require(done <= args.total_timesteps, f"--total-timesteps is less than the {done} steps that it has done")
    for name, part in state.items():
        part.load_state_dict(saved["state"][name])


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Collect SIGTERM and SIGINT in a list, so that the run can stop between two steps."""
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.write(2, b"\nSaving when this step ends. Ctrl-C stops at once.\n")  # print may be in use

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other receives signals
            for number in signal.SIGTERM, signal.SIGINT:
                stack.callback(signal.signal, number, signal.signal(number, catch))
        yield caught


def start_tracking(name: str, folder: Path, args: Args) -> Any:
    import wandb

    project, entity = args.wandb_project_name, args.wandb_entity
    try:
        tracker = wandb.init(entity, project, folder, id=name[-64:], name=name, config=vars(args), resume="allow")
    except wandb.Error as error:
        raise RunError(f"--track failed: {error}") from error
    tracker.define_metric("*", step_metric="global_step")
    return tracker


class Run:
    """The run folder, the timers and the progress bar. `state` is every object that a checkpoint must hold."""

    def __init__(self, args: Args, **state: Any) -> None:
        self.name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 10**6}")
        self.args, self.state, self.folder = args, state | {"run": self}, Path(args.run_dir or Path("runs", self.name))
        self.step = self.steps_done = 0
        self.signals: list[int] = []
        self.started, self.seconds = time.perf_counter(), {"model": 0.0, "rollout": 0.0, "policy": 0.0}
        header = ["step", "eval_return", "wall_seconds", *(f"{phase}_seconds" for phase in self.seconds)]
        self.tables: dict[str, list[list]] = {"progress.csv": [header]}

    def open(self, stack: ExitStack) -> None:
        """Start or resume. Whatever is refused is refused before a file changes."""
        args, folder = self.args, self.folder
        resuming = args.resume and (folder / "checkpoint.pt").exists()
        taken = any((folder / name).exists() for name in ("checkpoint.pt", "progress.csv", "args.json"))
        advice = ", as it has no checkpoint" if args.resume else ", or add --resume"
        require(resuming or not taken, f"it holds a run: choose another --run-dir{advice}")
        folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(FileLock(folder / "run.lock", timeout=0))
        if resuming:
            restore(folder, args, self.state)
            time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the whole second in their names
        self.signals = stack.enter_context(catching_signals())
        self.tracker = stack.enter_context(start_tracking(self.name, folder, args)) if args.track else None
        if not resuming:  # first, so that a run killed at any moment can be resumed
            save_checkpoint(folder, args, self.state)
        versions = {library: version(library) for library in ("torch", "numpy", "gymnasium", "mujoco")}
        (folder / "args.json").write_text(json.dumps(asdict(args) | {"versions": versions}, indent=2, default=str))
        # Drop what a killed run logged after its checkpoint.
        for name, rows in self.tables.items():
            self.write_rows(name, rows, "w")
        # On a full disk TensorBoard's thread would print a traceback. Its next call raises the same error here.
        stack.callback(setattr, threading, "excepthook", usual := threading.excepthook)
        threading.excepthook = lambda failure: isinstance(failure.exc_value, OSError) or usual(failure)
        self.writer = stack.enter_context(SummaryWriter(folder, purge_step=self.step + 1))
        print(f"Run folder: {folder}" + (f", resumed after step {self.step}" if resuming else ""))
        if args.compile:
            print("A first run at these sizes pauses to compile, for a minute or two. --no-compile skips that.")
        self.bar = tqdm(total=args.total_timesteps, initial=self.step, smoothing=0, mininterval=1, dynamic_ncols=True)
        stack.enter_context(self.bar)

    @contextmanager
    def opened(self) -> Iterator[Self]:
        """Hold the folder, and say where a failure happened."""
        where = f"cannot start a run in {self.folder}: "
        try:
            with ExitStack() as stack:
                self.open(stack)
                where = ""
                yield self
        except Timeout as error:
            raise RunError(f"{where}another process is using it") from error
        except (RunError, OSError) as error:
            where = where or f"at step {self.step}, "
            raise RunError(f"{where}{error}") from error
        except Exception:
            if self.signals:  # the signal also reached a compiler at work
                print("Stopped before saving. The run can be resumed from its last checkpoint.", file=sys.stderr)
                sys.exit(128 + self.signals[0])
            raise

    def steps(self) -> Iterator[int]:
        self.saved_at = time.perf_counter()
        while self.step < self.args.total_timesteps:
            self.save_if_due()
            self.step += 1
            yield self.step
            self.steps_done = self.step
            self.bar.update()
            if self.step == self.args.learning_starts:  # the time left follows the pace of learning, not of warm-up
                self.bar.initial, self.bar.start_t = self.step, time.time()
        self.save()

    def save_if_due(self) -> None:
        """Call this only where a resumed run would come back to: before a step has changed anything."""
        if self.signals or time.perf_counter() - self.saved_at > self.args.checkpoint_seconds:
            self.save()
        if self.signals:
            self.bar.write(f"Stopped. To continue, add: --run-dir {self.folder} --resume", sys.stderr)
            sys.exit(128 + self.signals[0])

    def save(self) -> None:
        self.writer.flush()
        save_checkpoint(self.folder, self.args, self.state)
        self.saved_at = time.perf_counter()

    def state_dict(self) -> dict[str, Any]:
        cuda = [torch.cuda.get_rng_state()] if device_of(self.args).type == "cuda" else []
        kept = {name: getattr(self, name) for name in ("name", "steps_done", "seconds", "tables")}
        return kept | {"wall_seconds": time.perf_counter() - self.started, "rng": [torch.get_rng_state(), *cuda]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.name, self.seconds, self.tables = state["name"], state["seconds"], state["tables"]
        self.step = self.steps_done = state["steps_done"]
        self.started -= state["wall_seconds"]
        torch.set_rng_state(state["rng"][0])
        if device_of(self.args).type == "cuda" and state["rng"][1:]:
            torch.cuda.set_rng_state(state["rng"][1])

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started

    def log(self, values: dict[str, Any], every: int = 1) -> None:
        """Stop if any value is not finite. Write them to TensorBoard every so many steps."""
        for tag, value in values.items():
            require(math.isfinite(value := float(value)), f"{tag} is {value}")
            if self.step % every == 0:
                self.writer.add_scalar(tag, value, self.step)
                if self.tracker:
                    self.tracker.log({tag: value, "global_step": self.step})

    def evaluate(self, test_policy: Callable[[], Callable]) -> None:
        _, *earlier = self.tables["progress.csv"]
        unchanged = earlier and self.step < self.args.learning_starts and not self.args.capture_video
        eval_return = earlier[-1][1] if unchanged else evaluate(test_policy, self.args, self.folder, self.step)
        wall = time.perf_counter() - self.started
        self.log({"eval/return": eval_return, "charts/SPS": self.step / wall})
        self.add_row("progress.csv", [self.step, eval_return, *(round(x, 2) for x in (wall, *self.seconds.values()))])
        self.bar.set_postfix_str(f"return {eval_return:.1f}")

    def add_row(self, name: str, row: list) -> None:
        self.write_rows(name, [row], "a" if name in self.tables else "w")
        self.tables.setdefault(name, []).append(row)

    def write_rows(self, name: str, rows: list[list], mode: Literal["w", "a"]) -> None:
        with open(self.folder / name, mode, newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


# --- A saved agent, and the command line ---


class Trained:
    """The agent and the model in a run folder. `act` and `predict` take and give `env`'s own units."""

    def __init__(self, run_dir: Path, env: gym.Env, /, **overrides: Any) -> None:
        args, saved = read_checkpoint(run_dir)
        self.args, self.step = replace(replace(args, compile=False), **overrides), saved["state"]["run"]["steps_done"]
        self.units = Units(env, self.args)
        with separate_rng(self.args, step=0):
            self.agent, self.model, self.ends = build(self.units.obs_dim, self.units.action_dim, self.args)
        try:
            for name in "agent", "model", "ends":
                getattr(self, name).load_state_dict(saved["state"][name])
        except RuntimeError as error:
            raise RunError(f"the networks in {run_dir} do not fit this environment and these flags") from error
        self.reset()

    def reset(self) -> None:
        """Call this before each episode."""
        self.policy = self.agent.test_policy()

    def flatten(self, obs: Any) -> np.ndarray:
        """An observation of the environment's, or one that `predict` gave."""
        return obs if getattr(obs, "shape", None) == (self.units.obs_dim,) else self.units.to_agent(obs)

    def act(self, obs: Any) -> np.ndarray:
        return self.units.to_env(self.policy(self.flatten(obs)))

    @torch.no_grad()
    def predict(self, obs: Any, action: np.ndarray) -> tuple[np.ndarray, float]:
        """The next observation, flattened, and the reward: the mean of the elites."""
        model, units, obs = self.model, self.units, self.flatten(obs)
        action = ((action - units.middle) / np.where(units.radius, units.radius, 1)).ravel()
        inputs = model.inputs(*(torch.tensor(x[None]).to(model.max_log_var) for x in (obs, action)))
        mean, _ = model(inputs, model.elites)
        outcome = model.outcome_scaler.inverse(mean.mean(0)[0]).cpu().numpy()
        return obs + outcome[1:], float(outcome[0])


def parse_args() -> Args:
    """The first pass finds the defaults of the second: the task's preset, or the flags of the run to evaluate."""
    spellings = {known.lower(): known for known in gym.registry}
    first = tyro.cli(Args, add_help=False, return_unknown_args=True)[0]
    env_id = spellings.get(first.env_id.lower(), first.env_id)
    default = read_checkpoint(first.evaluate)[0] if first.evaluate else preset(env_id)
    args = tyro.cli(Args, default=default, description=__doc__)
    args.env_id = spellings.get(args.env_id.lower(), args.env_id)
    if ":" in args.env_id:
        require(args.env_id == env_id, f"a checkpoint may not import code unasked: add --env-id {args.env_id}")
        sys.path.append(os.getcwd())  # where the module is, for an installed command too
        sys.dont_write_bytecode = True
    return args


def report(args: Args) -> None:
    """--evaluate: print the return of a saved agent."""
    set_up(args)
    folder = Path(args.evaluate or "")
    with make_env(args) as env:
        trained = Trained(folder, env, **vars(args))
    mean = evaluate(trained.agent.test_policy, args, folder, trained.step)
    print(f"Mean return of {args.eval_episodes} episodes, after {trained.step} steps of training: {mean:.2f}")


def main() -> None:
    try:
        args = parse_args()
        (report if args.evaluate else train)(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except RuntimeError as error:
        if not re.search("can't allocate memory|out of memory", str(error)):
            raise
        sys.exit(f"error: these sizes do not fit in memory: {str(error).splitlines()[0]}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

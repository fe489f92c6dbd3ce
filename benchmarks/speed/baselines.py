"""mbrl-lib 0.2.0 and SBX 0.28, configured for the same work as this project's scripts. `make speed` installs them."""

from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import mbrl.algorithms.mbpo
import mbrl.models
import mbrl.planning
import mbrl.util.common
import numpy as np
import torch
from mbrl.algorithms.mbpo import rollout_model_and_populate_sac_buffer
from mbrl.planning.sac_wrapper import SACAgent
from mbrl.third_party.pytorch_sac_pranz24.sac import SAC
from mbrl.util.replay_buffer import BootstrapIterator, ReplayBuffer, TransitionIterator
from omegaconf import DictConfig, OmegaConf

import mbpo
from benchmarks.common import get_dims
from benchmarks.speed.config import VALIDATION_INTERVAL
from benchmarks.speed.probe import Probe, count_rows
from benchmarks.speed.timing import Workload

MODEL_WEIGHT_DECAY = 5e-5  # mbrl-lib has one value for all layers


class IntervalIterator(BootstrapIterator):
    """Its epoch is VALIDATION_INTERVAL full batches, so that mbrl-lib's trainer updates and validates like mbpo.py."""

    _current_batch: int

    def _get_indices_next_batch(self) -> np.ndarray:
        if self._current_batch == VALIDATION_INTERVAL:
            raise StopIteration
        self._current_batch += 1
        return self._rng.integers(self.num_stored, size=self.batch_size)

    def __len__(self) -> int:
        return VALIDATION_INTERVAL


def count_holdout_rows(buffer_size: int, args: Any) -> int:
    """Return the size of mbpo.py's holdout set."""
    buffer = mbpo.ReplayBuffer(buffer_size, 0, 0, torch.device("cpu"))
    buffer.added_count = buffer_size
    buffer.keep_newest(buffer_size)
    _, holdout = mbpo.split_holdout(buffer, args)
    return count_rows(holdout)


def make_fit_iterators(mbrl_buffer: ReplayBuffer, args: Any) -> tuple[IntervalIterator, TransitionIterator]:
    """Return the training and holdout sets, with the same sizes as in mbpo.py."""
    data = mbrl_buffer.get_all(shuffle=True)
    holdout_count = count_holdout_rows(len(data), args)
    training_set = IntervalIterator(data[holdout_count:], args.model_batch_size, args.ensemble_size)
    return training_set, TransitionIterator(data[:holdout_count], args.model_batch_size)


def convert_buffer(buffer: Any) -> ReplayBuffer:
    obs, action, reward, next_obs, terminated = (column.cpu().numpy() for column in buffer.storage)
    mbrl_buffer = ReplayBuffer(len(obs), obs.shape[1:], action.shape[1:])
    mbrl_buffer.add_batch(obs, action, next_obs, reward, terminated, np.zeros_like(terminated))
    return mbrl_buffer


def build_agent(obs_dim: int, action_dim: int, args: Any) -> SAC:
    settings = SimpleNamespace(
        **vars(args),
        lr=args.q_lr,
        device=mbpo.get_device(args),
        policy="Gaussian",
        target_update_interval=1,
        automatic_entropy_tuning=args.autotune,
    )
    return SAC(obs_dim, gym.spaces.Box(-1, 1, (action_dim,)), settings)


def build_model_env(args: Any, propagation_method: str = "random_model") -> mbrl.models.ModelEnv:
    """Its rollouts never terminate, so that the work does not depend on the model's predictions."""
    env = mbpo.make_env(args)
    net = mbrl.models.GaussianMLP(
        env.obs_dim + env.action_dim,
        env.obs_dim + 1,
        mbpo.get_device(args),
        ensemble_size=args.ensemble_size,
        hid_size=args.model_hidden_size,
        propagation_method=propagation_method,
        activation_fn_cfg={"_target_": "torch.nn.SiLU"},
    )
    model = mbrl.models.OneDTransitionRewardModel(net, normalize=True, num_elites=args.num_elites)
    model.set_elite(range(args.num_elites))
    return mbrl.models.ModelEnv(env, model, lambda action, next_obs: next_obs[:, :1].isnan())


def make_sac_workload(args: Any, buffer: Any) -> Workload:
    agent = build_agent(*get_dims(buffer), args)
    mbrl_buffer = convert_buffer(buffer)

    def update_agent() -> None:
        for update_index in range(args.updates_per_step):
            agent.update_parameters(mbrl_buffer, args.batch_size, update_index, reverse_mask=True)

    return Workload(update_agent, args.updates_per_step)


def make_sbx_workload(args: Any) -> Workload:
    import sbx  # imported here, so that a whole run of mbrl-lib does not include the import of JAX

    agent = sbx.SAC(
        "MlpPolicy",
        mbpo.make_env(args),
        learning_starts=args.learning_starts,
        batch_size=args.batch_size,
        policy_kwargs=dict(net_arch=[args.hidden_size] * 2),
    )
    agent.learn(args.learning_starts)  # fills its buffer
    update_agent = partial(agent.train, args.updates_per_step, args.batch_size)
    for _ in range(2):  # the first two calls compile
        update_agent()
    return Workload(update_agent, args.updates_per_step)


def make_fit_workload(args: Any, buffer: Any) -> Workload:
    model = build_model_env(args).dynamics_model
    trainer = mbrl.models.ModelTrainer(model, optim_lr=args.model_lr, weight_decay=MODEL_WEIGHT_DECAY)
    data, holdout = make_fit_iterators(convert_buffer(buffer), args)
    interval_count = args.model_max_updates // VALIDATION_INTERVAL
    fit_model = partial(trainer.train, data, holdout, num_epochs=interval_count, silent=True)
    return Workload(fit_model, interval_count * VALIDATION_INTERVAL)


def make_rollout_workload(args: Any, buffer: Any, length: int) -> Workload:
    obs_dim, action_dim = get_dims(buffer)
    generate_rollouts = partial(
        rollout_model_and_populate_sac_buffer,
        model_env=build_model_env(args),
        replay_buffer=convert_buffer(buffer),
        agent=SACAgent(build_agent(obs_dim, action_dim, args)),
        sac_buffer=ReplayBuffer(args.rollout_batch_size * length, (obs_dim,), (action_dim,)),
        sac_samples_action=True,
        rollout_horizon=length,
        batch_size=args.rollout_batch_size,
    )
    return Workload(generate_rollouts)


def make_plan_workload(args: Any, buffer: Any) -> Workload:
    model_env = build_model_env(args, "fixed_model")
    obs = buffer.storage.obs[0].cpu().numpy()
    _, action_dim = get_dims(buffer)
    high = torch.ones(args.plan_horizon, action_dim, device=buffer.device)
    optimizer = mbrl.planning.CEMOptimizer(
        num_iterations=args.cem_iterations,
        elite_ratio=args.elite_fraction,
        population_size=args.population_size,
        lower_bound=(-high).tolist(),
        upper_bound=high.tolist(),
        alpha=args.smoothing,
        device=buffer.device,
        return_mean_elites=True,
    )
    score = partial(model_env.evaluate_action_sequences, initial_state=obs, num_particles=args.num_particles)
    return Workload(partial(optimizer.optimize, score, torch.zeros_like(high)))


def make_mbpo_config(args: Any) -> DictConfig:
    """Configure mbrl-lib's MBPO to fit and update at the same steps as mbpo.py, with rollouts of length 1."""
    round_steps = args.model_train_frequency
    exploration_steps = args.learning_starts - round_steps  # its first fit is one round after the exploration
    algorithm = dict(
        agent={},
        dataset_size=args.total_timesteps,
        random_initial_explore=True,
        initial_exploration_steps=exploration_steps,
        freq_train_model=round_steps,
        sac_samples_action=True,
        real_data_ratio=args.real_ratio,
        num_eval_episodes=1,  # per round, which is fewer in total than mbpo.py's
    )
    overrides = dict(
        num_steps=args.total_timesteps - exploration_steps,
        epoch_length=round_steps,
        freq_train_model=round_steps,
        effective_model_rollouts_per_step=args.rollout_batch_size // round_steps,
        rollout_schedule=[0, 1, 1, 1],
        num_epochs_to_retain_sac_buffer=args.rollout_retain_steps // round_steps,
        num_sac_updates_per_step=args.updates_per_step,
        sac_updates_every_steps=1,
        sac_batch_size=args.batch_size,
        model_lr=args.model_lr,
        model_wd=MODEL_WEIGHT_DECAY,
        model_batch_size=args.model_batch_size,
        validation_ratio=args.holdout_ratio,
        num_epochs_train_model=args.model_max_updates // VALIDATION_INTERVAL,
        patience=None,
    )
    settings = dict(seed=args.seed, device=mbpo.get_device(args).type, log_frequency_agent=1000)
    return OmegaConf.create(dict(settings, algorithm=algorithm, overrides=overrides))


def train_mbpo(args: Any, probe: Probe) -> None:
    """Run mbrl-lib's own MBPO loop, and report its phases and its work to `probe`."""
    env = mbpo.make_env(args)
    agent = build_agent(env.obs_dim, env.action_dim, args)
    model_env = build_model_env(args)
    model = model_env.dynamics_model
    model.update = probe.count_work(model.update, "ensemble_updates")
    model.eval_score = probe.count_work(model.eval_score, "validation_rows", count_rows)
    eval_env: Any = mbpo.make_env(args)
    eval_env.step = probe.count_work(eval_env.step, "evaluation_steps")
    update_agent = agent.update_parameters
    fit_model = mbrl.util.common.train_model_and_save_model_and_data

    def fit_and_report(*inputs: Any, **options: Any) -> None:
        probe.start_round()
        fit_model(*inputs, **options)

    def generate_and_report(*inputs: Any) -> None:
        rollout_model_and_populate_sac_buffer(*inputs)
        *_, length, batch_size = inputs
        probe.end_round(length * batch_size)

    def update_and_report(*inputs: Any, **options: Any) -> None:
        if probe.round_count:  # before its first fit it would make a few updates on real data, unlike mbpo.py
            update_agent(*inputs, **options)
            probe.add_sac_updates(1)

    agent.update_parameters = update_and_report
    with (
        # Its factories need a version of Hydra that no longer installs.
        patch("hydra.utils.instantiate", return_value=agent),
        patch("mbrl.util.common.create_one_dim_tr_model", return_value=model),
        patch("mbrl.util.common.get_basic_buffer_iterators", lambda buffer, *_, **__: make_fit_iterators(buffer, args)),
        patch("mbrl.util.common.train_model_and_save_model_and_data", fit_and_report),
        patch("mbrl.algorithms.mbpo.rollout_model_and_populate_sac_buffer", generate_and_report),
    ):
        mbrl.algorithms.mbpo.train(env, eval_env, model_env.termination_fn, make_mbpo_config(args), True, args.run_dir)

"""The budgeted fit against the fit of version 0.4.0: on a warm-up's data, and on a growing buffer.

python -m benchmarks.model.fit first-fit --env-id Hopper-v4
python -m benchmarks.model.fit replay runs/sac --fit budget
"""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

import mbpo
from benchmarks.common import collect_random_transitions, get_dims, load_real_transitions

FITS: dict[str, dict[str, Any]] = {
    "budget": {},
    "epochs": dict(model_max_updates=None, model_max_epochs=20, model_nll_beta=0.0),
    "budget, constant learning rate": dict(model_peak_lr_ratio=None),
    "budget, no beta-NLL": dict(model_nll_beta=0.0),
    "budget, unscaled targets": dict(scale_targets=False),
}


@torch.no_grad()
def compute_errors(model: mbpo.EnsembleDynamics, data: mbpo.Transitions, outcome_std: torch.Tensor) -> list[str]:
    """Return the median and the mean, over rows, of the elites' mean squared error in units of `outcome_std`."""
    mean, _ = model(model.make_inputs(data.obs, data.action), model.elite_indices)
    row_errors = ((model.outcome_scaler.inverse_transform(mean) - data.outcome) / outcome_std).square().mean((0, 2))
    return [f"{row_errors.median():.4g}", f"{row_errors.mean():.4g}"]


def split_by_rank(buffer: mbpo.ReplayBuffer) -> tuple[mbpo.Transitions, mbpo.Transitions]:
    """The split of version 0.4.0: a fixed 20% of all rows, and at most 5,000, is held out."""
    ranks = torch.arange(buffer.size, device=buffer.device).double() * (1 + 5**0.5) / 2 % 1
    holdout_count = min(int((ranks < 0.2).sum()), 5000)
    order = ranks.argsort()
    return buffer.storage.select(order[holdout_count:]), buffer.storage.select(order[:holdout_count])


def fit_model(model: mbpo.EnsembleDynamics, buffer: mbpo.ReplayBuffer, fit: str) -> int:
    """Return the number of updates."""
    data, holdout = split_by_rank(buffer) if fit == "epochs" else mbpo.split_holdout(buffer, model.args)
    return round(model.fit(data, holdout)["model/epochs"] * -(-len(data.obs) // model.args.model_batch_size))


def measure_first_fit(env_id: str = "Hopper-v4", seeds: int = 3, num_threads: int | None = None) -> None:
    """Print CSV rows. Every fit has the preset's warm-up, and is tested on 1,000 other random transitions."""
    print("env_id,fit,seed,updates,median_error,mean_error")
    for seed in range(100, 100 + seeds):
        for fit, flags in FITS.items():
            args = mbpo.configure_runtime(mbpo.preset(env_id, seed=seed, num_threads=num_threads, **flags))
            buffer = collect_random_transitions(args)
            test_data = collect_random_transitions(replace(args, seed=seed + 1000, learning_starts=1000)).storage
            model = mbpo.EnsembleDynamics(*get_dims(buffer), args).to(buffer.device)
            update_count = fit_model(model, buffer, fit)
            errors = compute_errors(model, test_data, buffer.storage.outcome.std(0))
            print(env_id, f'"{fit}"', seed, update_count, *errors, sep=",", flush=True)


def replay_buffer(
    run_dir: Path, /, fit: Literal["budget", "epochs"] = "budget", seed: int = 100, ensemble_size: int = 7
) -> None:
    """Print a CSV row per round. A run's transitions arrive in order, and each fit is tested on the next round's."""
    saved_args, transitions = load_real_transitions(run_dir)
    flags = dict(FITS[fit], ensemble_size=ensemble_size, num_elites=min(ensemble_size, mbpo.Args.num_elites))
    args = mbpo.configure_runtime(mbpo.preset(saved_args.env_id, seed=seed, num_threads=1, **flags))
    transitions = mbpo.Transitions(*(column.to(mbpo.get_device(args)) for column in transitions))
    dims = transitions.obs.shape[1], transitions.action.shape[1]
    buffer = mbpo.ReplayBuffer(len(transitions.obs), *dims, mbpo.get_device(args))
    model = mbpo.EnsembleDynamics(*dims, args).to(buffer.device)
    print("env_id,fit,rows,updates,seconds,median_error,mean_error")
    for size in range(args.learning_starts, buffer.capacity, args.model_train_frequency):
        buffer.add(transitions.select(slice(buffer.size, size)))
        start_time = time.perf_counter()
        update_count = fit_model(model, buffer, fit)
        seconds = time.perf_counter() - start_time
        new_data = transitions.select(slice(size, size + args.model_train_frequency))
        errors = compute_errors(model, new_data, transitions.outcome.std(0))
        print(args.env_id, fit, size, update_count, f"{seconds:.2f}", *errors, sep=",", flush=True)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"first-fit": measure_first_fit, "replay": replay_buffer}, description=__doc__)

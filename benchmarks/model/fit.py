"""The error of the ensemble on unseen transitions: after a first fit with each setting, and after each of many fits.

python -m benchmarks.model.fit first-fit --env-id Hopper-v4
python -m benchmarks.model.fit refits --env-id Hopper-v4
"""

from dataclasses import replace
from typing import Any

import torch
import tyro

import mbpo
from benchmarks.common import collect_random_transitions, get_dims

FITS: dict[str, dict[str, Any]] = {
    "default": {},
    "constant learning rate": dict(model_peak_lr_ratio=None),
    "no beta-NLL": dict(model_nll_beta=0.0),
    "unscaled targets": dict(scale_targets=False),
}


@torch.no_grad()
def compute_row_errors(model: mbpo.EnsembleDynamics, data: mbpo.Transitions, outcome_std: torch.Tensor) -> torch.Tensor:
    """Return the mean squared errors [members, rows], in units of `outcome_std`."""
    mean, _ = model(model.make_inputs(data.obs, data.action))
    return ((model.outcome_scaler.inverse_transform(mean) - data.outcome) / outcome_std).square().mean(2)


def print_fit_errors(args: mbpo.Args, round_count: int, fit: str) -> None:
    """Add random transitions round by round, and test each fit on the same 5,000 others."""
    sizes = [args.learning_starts + index * args.model_train_frequency for index in range(round_count)]
    source = collect_random_transitions(replace(args, learning_starts=sizes[-1]))
    test_data = collect_random_transitions(replace(args, seed=args.seed + 1000, learning_starts=5000)).storage
    buffer = mbpo.ReplayBuffer(sizes[-1], *get_dims(source), source.device)
    torch.manual_seed(args.seed)
    model = mbpo.EnsembleDynamics(*get_dims(buffer), args).to(buffer.device)
    for size in sizes:
        buffer.add(source.storage.select(slice(buffer.size, size)))
        model.fit(*mbpo.split_holdout(buffer, args))
        errors = compute_row_errors(model, test_data, test_data.outcome.std(0))[model.elite_indices].mean(0)
        print(args.env_id, fit, args.seed, size, f"{errors.median():.4g}", f"{errors.mean():.4g}", sep=",", flush=True)


def measure_fits(
    env_id: str, seeds: tuple[int, ...], num_threads: int | None, fits: list[str], round_count: int
) -> None:
    print("env_id,fit,seed,rows,median_error,mean_error")
    for fit in fits:
        args = mbpo.configure_runtime(mbpo.preset(env_id, num_threads=num_threads, **FITS[fit]))
        for seed in seeds:
            print_fit_errors(replace(args, seed=seed), round_count, fit)


def measure_first_fit(env_id: str = "Hopper-v4", seeds: tuple[int, ...] = (1,), num_threads: int | None = None) -> None:
    """Print a CSV row for each of FITS, on the preset's warm-up."""
    measure_fits(env_id, seeds, num_threads, list(FITS), 1)


def measure_refits(
    env_id: str = "Hopper-v4", seeds: tuple[int, ...] = (1, 2, 3), num_threads: int | None = None
) -> None:
    """Print a CSV row for each of 20 rounds of the default fit."""
    measure_fits(env_id, seeds, num_threads, ["default"], 20)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {"first-fit": measure_first_fit, "refits": measure_refits}, description=__doc__
    )

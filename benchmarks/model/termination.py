"""The termination classifier on transitions that it has not seen: each round's fit predicts the next round's rows.

python -m benchmarks.model.termination runs/hopper
"""

from pathlib import Path

import torch
import tyro

import mbpo
from benchmarks.common import load_real_transitions


def main(run_dir: Path, /, steps: int = 20_000, num_threads: int | None = None) -> None:
    """Print a CSV row for the first `steps` transitions of a run of mbpo.py, with the task's function hidden.

    Recall and precision are expectations over the sampled predictions. "Within one step" also accepts a prediction
    at the step before the true termination.
    """
    saved_args, transitions = load_real_transitions(run_dir)
    args = mbpo.preset(saved_args.env_id, learn_termination=True, cuda=False, num_threads=num_threads)
    args = mbpo.configure_runtime(args)
    dims = transitions.obs.shape[1], transitions.action.shape[1]
    steps = min(steps, len(transitions.obs))
    buffer = mbpo.ReplayBuffer(steps, *dims, torch.device("cpu"))
    classifier = mbpo.TerminationModel(*dims, args)
    probabilities = []
    for size in range(args.learning_starts, steps, args.model_train_frequency):
        buffer.add(transitions.select(slice(buffer.size, size)))
        classifier.fit(*mbpo.split_holdout(buffer, args))
        new_data = transitions.select(slice(size, min(size + args.model_train_frequency, steps)))
        probabilities.append(classifier.compute_probability(new_data.obs, new_data.action, new_data.outcome).detach())

    probability = torch.cat(probabilities)
    terminated = transitions.terminated[args.learning_starts : steps]
    recall = probability[terminated].mean()
    precision = probability[terminated].sum() / probability.sum()
    near_recall = (1 - (1 - probability) * (1 - probability.roll(1)))[terminated].mean()
    near_precision = probability[terminated | terminated.roll(-1)].sum() / probability.sum()
    print("env_id,steps,terminations,recall,precision,recall_within_one_step,precision_within_one_step")
    scores = (f"{score:.3f}" for score in (recall, precision, near_recall, near_precision))
    print(args.env_id, steps, int(terminated.sum()), *scores, sep=",")


if __name__ == "__main__":
    tyro.cli(main)

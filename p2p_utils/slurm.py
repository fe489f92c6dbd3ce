"""Run jobs as a Slurm array through submitit. Only a sweep with --slurm imports this module."""

import io
import json
import math
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import DelayedSubmission
from submitit.slurm.slurm import SlurmInfoWatcher

from p2p_utils.errors import UsageError, print_notice
from p2p_utils.jobs import POLL_SECONDS, Job, count_available_cpus, select_pending_jobs
from p2p_utils.signals import exit_with_signal, handle_stop_signals

DEFAULT_PARAMETERS = {"time": "240", "signal_delay_s": "90"}
MAX_REQUEUE_COUNT = 100
SACCT_POLL_SECONDS = 20.0
# submitit's own list waits indefinitely for PREEMPTED, and takes SUSPENDED for a final state.
FINAL_STATES = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip


@dataclass
class SlurmTask:
    """Slurm signals every process of a job: SIGUSR2 shortly before its time limit, and SIGTERM to preempt it."""

    job: Job
    save_timeout_seconds: float
    process: subprocess.Popen | None = None

    def __call__(self) -> None:
        self.process = self.job.start_process(
            count_available_cpus(), {}, preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        )
        while self.process.poll() is None:  # Popen.wait would hold a lock that `checkpoint` needs.
            time.sleep(POLL_SECONDS)
        self.job.record_exit_status(self.process.returncode)
        if self.process.returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            sys.exit(128 + signal.SIGTERM)  # Write no result, or the sweep would not wait for the requeued job.

    def checkpoint(self) -> DelayedSubmission:
        """submitit calls this on SIGUSR2 and then requeues the job, which must happen before the time limit."""
        if self.process is not None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):  # The run then resumes from its last periodic checkpoint.
                self.process.wait(self.save_timeout_seconds)
        return DelayedSubmission(SlurmTask(self.job, self.save_timeout_seconds))


def parse_minutes(text: str) -> int:
    """Convert any of sbatch's time formats to minutes, the only one that submitit accepts."""
    if match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", text):
        days, hours, minutes, seconds = map(int, match.groups("0"))
    elif match := re.fullmatch(r"(?:(\d+):(?=\d+:))?(\d+)(?::(\d+))?", text):
        days = 0
        hours, minutes, seconds = map(int, match.groups("0"))
    else:
        raise UsageError(f"--slurm time must be MINUTES, HH:MM:SS or DAYS-HH:MM:SS, not {text!r}")
    return (days * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)


def parse_parameter(name: str, text: str) -> Any:
    """Convert `text` to the type that submitit expects for the parameter `name`."""
    match name:
        case "time":
            return parse_minutes(text)
        case "setup" | "teardown":
            return [text]
        case "srun_args":
            return shlex.split(text)
        case "additional_parameters":
            with suppress(ValueError, TypeError):
                return dict(json.loads(text))
            raise UsageError(f"--slurm additional_parameters must be a JSON object, not {text!r}")
    if text.lower() in ("true", "false"):
        return text.lower() == "true" or None  # submitit would pass False to sbatch, but omits None.
    return int(text) if text.isdecimal() else text


def query_states(job_ids: list[str]) -> dict[str, str]:
    watcher = SlurmInfoWatcher()  # A new one, because a watcher stops querying the jobs that it considers finished.
    for job_id in job_ids:
        watcher.register_job(job_id)
    watcher.update()
    return {job_id: watcher.get_state(job_id, mode="cache").split()[0] for job_id in job_ids}


def wait_for_submissions(active: dict[str, tuple[Job, submitit.Job]]) -> None:
    """Remove each entry from `active` when its Slurm job has ended."""
    total_count = len(active)
    previous_states: dict[str, str] = {}
    while active:
        time.sleep(SACCT_POLL_SECONDS)
        states = query_states(list(active))
        for job_id, state in states.items():
            job, submission = active[job_id]
            job.print_progress()
            has_result = submission.paths.result_pickle.exists()
            # A job that is being requeued passes through a final state, so that state must persist for two queries.
            if has_result or (state in FINAL_STATES and state == previous_states.get(job_id)):
                del active[job_id]
                detail = "" if has_result else f" {state}"
                job.print_outcome(f"[{total_count - len(active)}/{total_count}] Slurm job {job_id}{detail}")
        previous_states = states


def run_jobs_on_slurm(jobs: list[Job], max_running: int, settings: dict[str, str], log_directory: Path) -> list[Job]:
    """Submit the unfinished `jobs`, wait for them, and return those that failed."""
    settings = DEFAULT_PARAMETERS | {name.replace("-", "_"): value for name, value in settings.items()}
    if shutil.which("srun") is None:
        raise UsageError("--slurm needs Slurm's commands, but srun is not on PATH")
    pending_jobs = select_pending_jobs(jobs)
    if not pending_jobs:
        return []
    executor = submitit.SlurmExecutor(log_directory, max_num_timeout=MAX_REQUEUE_COUNT)
    try:
        parameters = {name: parse_parameter(name, text) for name, text in settings.items()}
        executor.update_parameters(**{"array_parallelism": max_running} | parameters)
        save_timeout_seconds = int(settings["signal_delay_s"]) * 2 / 3
        with redirect_stderr(io.StringIO()):  # submitit prints sbatch's error, which its exception repeats.
            submissions = executor.submit_array([SlurmTask(job, save_timeout_seconds) for job in pending_jobs])
    except (ValueError, FailedJobError, FailedSubmissionError) as error:
        raise UsageError(f"cannot submit to Slurm: {error}") from error
    active = {submission.job_id: (job, submission) for job, submission in zip(pending_jobs, submissions, strict=True)}

    def cancel_and_exit(signal_number: int) -> None:
        if signal_number != signal.SIGHUP:  # A lost connection to the login node must not cancel the jobs.
            subprocess.run(["scancel", *active])
        exit_with_signal(signal_number)

    with handle_stop_signals(cancel_and_exit):
        print_notice(f"Submitted to Slurm. Its logs are in {log_directory}.")
        wait_for_submissions(active)
    return [job for job in pending_jobs if not job.is_finished]

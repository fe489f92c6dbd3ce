"""One run of a script, and a local scheduler for many."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from p2p_utils.curves import read_curve
from p2p_utils.errors import UsageError, print_notice
from p2p_utils.gpus import find_gpus, share_gpus
from p2p_utils.runs import MACHINE_KEYS
from p2p_utils.scripts import find_script, group_flags, join_flags, read_flag_names
from p2p_utils.signals import exit_with_signal, handle_stop_signals

POLL_SECONDS = 0.05
PROGRESS_SECONDS = 10.0
# These reach every compiled function within a few steps, and change none of their shapes. Without the low
# --rollout-retain-steps, the model buffer would be allocated for hundreds of rounds.
WARMUP_FLAGS = group_flags(
    shlex.split(
        "--learning-starts 250 --total-timesteps 255 --eval-episodes 1 --max-episode-steps 50 --dice-start-step 250 "
        "--dice-warmup-updates 5 --model-train-frequency 2 --model-max-epochs 1 --pretrain-epochs 1 "
        "--rollout-retain-steps 2 --no-track --no-capture-video"
    )
)


@dataclass
class Job:
    """One run. Its started.txt and finished.txt record the commands that created it and that last finished it."""

    script: str | Path
    """a path, or the name of an installed script"""
    run_directory: Path
    flags: list[str]
    last_progress: str = field(default="", init=False, repr=False, compare=False)
    gpu_start_time: float | None = field(default=None, init=False, repr=False, compare=False)
    """when the run was started on a GPU slot; None on other slots, and once a fallback to the CPU is reported"""

    @property
    def script_path(self) -> Path:
        return find_script(self.script)

    @property
    def command(self) -> str:
        return shlex.join([self.script_path.name, *self.flags])

    @property
    def has_run(self) -> bool:
        """Whether the script has accepted a command for `run_directory`."""
        return (self.run_directory / "args.json").exists()

    @property
    def is_finished(self) -> bool:
        marker = self.run_directory / "finished.txt"
        return marker.exists() and marker.read_text("utf-8") == self.command

    @property
    def allows_cuda(self) -> bool:
        return group_flags(self.flags).get("cuda") != ["--no-cuda"]

    def check_omitted_flags(self) -> None:
        """Raise UsageError if `flags` lacks a recorded flag, whose value a resumed run would silently keep."""
        recorded_flags: dict[str, list[str]] = {}
        for path in self.run_directory / "started.txt", self.run_directory / "finished.txt":
            if path.exists():
                recorded_flags |= group_flags(shlex.split(path.read_text("utf-8"))[1:])
        omitted_flags = {
            name: recorded_flags[name]
            for name in sorted(recorded_flags.keys() - group_flags(self.flags).keys())
            if name.replace("-", "_") not in MACHINE_KEYS and name in read_flag_names(self.script_path)
        }
        if omitted_flags and self.has_run:
            raise UsageError(
                f"{self.run_directory} was run with {shlex.join(join_flags(omitted_flags))}, which a resumed run "
                "keeps: give each flag a value in --flags, or change --output-directory"
            )

    def start_process(self, thread_count: int, variables: dict[str, str], **popen_options: Any) -> subprocess.Popen:
        """Start or resume the run, with `variables` added to its environment."""
        command = [sys.executable, str(self.script_path), *self.flags, "--run-dir", str(self.run_directory), "--resume"]
        if "num-threads" not in group_flags(self.flags):
            command += ["--num-threads", str(thread_count)]
        # By default, every run would start one compiler process per CPU of the machine.
        variables = {"TORCHINDUCTOR_COMPILE_THREADS": str(thread_count)} | variables
        self.run_directory.mkdir(parents=True, exist_ok=True)
        if not self.has_run:
            (self.run_directory / "started.txt").write_text(self.command, "utf-8")
        if "CUDA_VISIBLE_DEVICES" in variables and self.allows_cuda:
            self.gpu_start_time = time.time()
        with open(self.run_directory / "output.txt", "ab") as output_file:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=output_file,
                env=os.environ | variables | {"PYTHONIOENCODING": "utf-8"},
                **popen_options,
            )

    def record_exit_status(self, exit_status: int) -> None:
        if exit_status == 0:
            (self.run_directory / "finished.txt").write_text(self.command, "utf-8")
        elif exit_status < 0:  # The script could not write a message of its own.
            with open(self.run_directory / "output.txt", "a") as output_file:
                output_file.write(f"\nkilled by signal {-exit_status} ({signal.strsignal(-exit_status)})\n")

    def read_last_message(self) -> str:
        """The last line of output.txt, or the text of the box in which tyro reports an error."""
        path = self.run_directory / "output.txt"
        output = path.read_text("utf-8", "replace") if path.exists() else ""
        output = re.sub(r"\x1b\[[\d;]*m", "", output).strip()
        if output.endswith("╯"):
            return " ".join(re.sub("[─│╮╰╯]", " ", output.rpartition("╭")[2]).split())
        return output.splitlines()[-1] if output else "no output"

    def report_cpu_fallback(self, args: dict[str, Any]) -> None:
        if self.gpu_start_time is None or (self.run_directory / "args.json").stat().st_mtime < self.gpu_start_time:
            return  # An older args.json describes the previous process.
        if args.get("cuda") is False:
            print_notice(
                f"warning: {self.run_directory} was assigned a GPU, but runs on the CPU: check torch's CUDA support"
            )
            self.gpu_start_time = None

    def print_progress(self) -> None:
        """Print the latest evaluation and a fallback to the CPU, unless they were printed before."""
        try:
            args = json.loads((self.run_directory / "args.json").read_bytes())
            self.report_cpu_fallback(args)
            step, eval_return = max(read_curve(self.run_directory / "progress.csv").items())
            total_timesteps = args["total_timesteps"]
        except (OSError, ValueError, KeyError, UsageError):
            return  # The run has no evaluation yet, or is rewriting these files.
        progress = f"step {step:,} of {total_timesteps:,}, return {eval_return:.5g}"
        if progress != self.last_progress:
            print_notice(f"{self.run_directory}: {progress}")
            self.last_progress = progress

    def print_outcome(self, prefix: str) -> None:
        if self.is_finished:
            self.print_progress()
            print_notice(f"{prefix} finished: {self.run_directory}")
        else:
            print_notice(f"{prefix} failed: {self.run_directory}: {self.read_last_message()}")


def select_pending_jobs(jobs: list[Job]) -> list[Job]:
    """Return the unfinished jobs, and report the others."""
    pending_jobs = []
    for job in jobs:
        script_copy = job.run_directory / "script.py"
        if not job.is_finished:
            job.check_omitted_flags()
            pending_jobs.append(job)
        elif script_copy.exists() and script_copy.read_bytes() != job.script_path.read_bytes():
            print_notice(
                f"warning: skipping {job.run_directory}, made by another version of {job.script_path.name}. "
                "To run it again, delete that directory or change --output-directory."
            )
    print_notice(f"Runs: {len(jobs) - len(pending_jobs)} finished, {len(pending_jobs)} pending.")
    return pending_jobs


def check_concurrency(job_count: int) -> None:
    if job_count < 1:
        raise UsageError(f"--jobs must be positive, not {job_count}")


def count_available_cpus() -> int:
    """The size of the CPU affinity mask, where the system has one. `os.process_cpu_count` needs Python 3.13."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class Slots:
    """The resources of the runs that execute concurrently."""

    variables: list[dict[str, str]]
    """each slot's environment variables"""
    thread_count: int
    uses_mps: bool


@contextmanager
def allocate_slots(jobs: list[Job], jobs_per_device: int, use_mps: bool = True) -> Iterator[Slots]:
    """`jobs_per_device` slots on each visible GPU, or on the CPU if there is none or all `jobs` have --no-cuda."""
    check_concurrency(jobs_per_device)
    gpus = find_gpus() if any(job.allows_cuda for job in jobs) else []
    devices = [{"CUDA_VISIBLE_DEVICES": gpu} for gpu in gpus] or [{}]
    slot_devices = (devices * jobs_per_device)[: max(len(jobs), 1)]
    with ExitStack() as stack:
        mps_variables = {}
        if use_mps and 0 < len(gpus) < len(slot_devices):
            mps_variables = stack.enter_context(share_gpus(gpus))
        yield Slots(
            variables=[device | mps_variables for device in slot_devices],
            thread_count=max(count_available_cpus() // len(slot_devices), 1),
            uses_mps=bool(mps_variables),
        )


def execute_jobs(jobs: list[Job], slots: Slots, verbose: bool = True) -> list[Job]:
    """Run `jobs` and return those that failed. On a stop signal, the runs save and stop, and SystemExit is raised."""
    queue = deque(jobs)
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    signal_numbers: list[int] = []
    progress_time = time.monotonic()

    def request_stop(signal_number: int) -> None:
        if signal_numbers and signal_number == signal.SIGINT:  # A second Ctrl-C stops the runs without saving.
            for _, process in running.values():
                process.send_signal(signal.SIGINT)
        signal_numbers.append(signal_number)

    with handle_stop_signals(request_stop):
        try:
            while (queue or running) and not signal_numbers:
                for slot_index, variables in enumerate(slots.variables):
                    if queue and slot_index not in running:
                        job = queue.popleft()
                        # In the sweep's process group, a closed terminal's SIGHUP would kill the run before it saves.
                        running[slot_index] = (job, job.start_process(slots.thread_count, variables, process_group=0))
                time.sleep(POLL_SECONDS)
                for slot_index, (job, process) in list(running.items()):
                    if process.poll() is not None and not signal_numbers:
                        del running[slot_index]
                        job.record_exit_status(process.returncode)
                        if verbose:
                            job.print_outcome(f"[{len(jobs) - len(queue) - len(running)}/{len(jobs)}]")
                if verbose and time.monotonic() - progress_time >= PROGRESS_SECONDS:
                    progress_time = time.monotonic()
                    for job, _ in running.values():
                        job.print_progress()
        finally:
            for _, process in running.values():
                process.terminate()
            for job, process in running.values():
                job.record_exit_status(process.wait())
    if signal_numbers:
        print_notice("The runs have stopped. Repeat the command to resume them.")
        exit_with_signal(signal_numbers[0])
    return [job for job in jobs if not job.is_finished]


def warm_compile_cache(jobs: list[Job], slots: Slots) -> None:
    """Make one short temporary run of each configuration that several `jobs` would otherwise compile concurrently."""
    job_counts: Counter[tuple[Path, tuple[str, ...]]] = Counter()
    for job in jobs:
        flag_names = read_flag_names(job.script_path)
        groups = group_flags(job.flags)
        groups.pop("seed", None)
        if "compile" in flag_names and groups.get("compile") != ["--no-compile"]:
            groups |= {name: tokens for name, tokens in WARMUP_FLAGS.items() if name in flag_names}
            job_counts[job.script_path, tuple(join_flags(groups))] += 1
    configurations = [configuration for configuration, job_count in job_counts.items() if job_count > 1]
    if not configurations or len(slots.variables) == 1:
        return
    print_notice(f"Compiling before the runs start (configurations: {len(configurations)}).")
    with tempfile.TemporaryDirectory(prefix="p2p-warmup-") as directory:
        warmup_jobs = [
            Job(script, Path(directory, str(index)), list(flags))
            for index, (script, flags) in enumerate(configurations)
        ]
        for job in execute_jobs(warmup_jobs, slots, verbose=False):
            print_notice(f"warning: could not compile {job.script_path.name} in advance: {job.read_last_message()}")


def run_jobs(jobs: list[Job], jobs_per_device: int, use_mps: bool = True) -> list[Job]:
    """Run the unfinished `jobs` on this machine, and return those that failed. Call it from the main thread."""
    pending_jobs = select_pending_jobs(jobs)
    if not pending_jobs:
        return []
    # Finished jobs count too, so that a resumed run keeps its thread count and with it its exact results.
    with allocate_slots(jobs, jobs_per_device, use_mps) as slots:
        warm_compile_cache(pending_jobs, slots)
        return execute_jobs(pending_jobs, slots)

"""Stand-ins for the scripts and for external commands, shared by the tests of p2p-sweep."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
SCRIPT_SOURCE = """
import json, os, signal, sys, time
from dataclasses import asdict, dataclass
from pathlib import Path
import tyro

@dataclass
class Args:
    run_dir: str
    env_id: {env_id_type} = "Maze-v0"
    exp_name: str = Path(__file__).stem
    seed: int = 1
    resume: bool = False
    num_threads: int | None = None
    total_timesteps: int = 10
    cuda: bool = True
    behavior: str = "finish"
    {extra_fields}

def save_and_exit(signal_number, frame):
    time.sleep(0.2)
    (directory / "checkpoint.pt").touch()
    sys.exit(128 + signal_number)

args = tyro.cli(Args)
args.cuda = args.cuda and "NO_CUDA_DRIVER" not in os.environ
directory = Path(args.run_dir)
signal.signal(signal.SIGTERM, signal.SIG_IGN if args.behavior == "block" else save_and_exit)
(directory / "args.json").write_text(json.dumps(asdict(args)))
(directory / "script.py").write_text(Path(__file__).read_text())
(directory / "progress.csv").write_text(f"step,eval_return\\n5,{{args.seed}}\\n")
variables = {{name: value for name, value in os.environ.items() if name.startswith("CUDA_")}}
with open("calls.jsonl", "a") as file:
    file.write(json.dumps(asdict(args) | variables | {{"pid": os.getpid(), "parent_pid": os.getppid()}}) + "\\n")
if args.behavior == "fail" or (args.behavior == "fail-warmup" and args.total_timesteps == 255):
    sys.exit("error: the stand-in failed")
if args.behavior == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
if args.behavior in ("wait", "block") and not (directory / "checkpoint.pt").exists():
    time.sleep(30)
with open(directory / "progress.csv", "a") as file:
    file.write(f"{{args.total_timesteps}},{{args.seed + 0.5}}\\n")
"""


def write_script(name, *extra_fields, env_id_type="str"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(SCRIPT_SOURCE.format(extra_fields="\n    ".join(extra_fields), env_id_type=env_id_type))


def install_command(monkeypatch, name, source, interpreter="/bin/sh"):
    """Put an executable first on PATH."""
    path = Path("bin", name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!{interpreter}\n{source}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(path.parent), prepend=os.pathsep)


def read_lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def read_calls():
    """The arguments and CUDA variables of each start of a stand-in script."""
    return [json.loads(line) for line in read_lines("calls.jsonl")]


def wait_until(condition, timeout_seconds=20):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} seconds"
        time.sleep(0.02)


@contextmanager
def start_sweep(*arguments, setup="pass"):
    """Run p2p-sweep in a process group of its own, after the statement `setup`."""
    source = f"import signal; signal.signal(2, signal.default_int_handler); signal.signal(1, signal.SIG_DFL); {setup}"
    with subprocess.Popen(
        [sys.executable, "-c", f"{source}; from p2p_utils.sweep import main; main()", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

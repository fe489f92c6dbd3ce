"""Find the visible GPUs, and share them through NVIDIA's Multi-Process Service (MPS). No GPU setting is changed."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from p2p_utils.errors import print_notice
from p2p_utils.signals import exit_with_signal, handle_stop_signals

MPS_CONTROL = "nvidia-cuda-mps-control"
MPS_TIMEOUT_SECONDS = 60
# A minimal client. The daemon starts a server only when a client creates a context, and that can fail on its own.
MPS_CLIENT_SOURCE = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
status = cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
sys.exit(f"CUDA error {status}" if status else 0)
"""


class MpsError(Exception):
    """The reason why MPS cannot be used."""


def find_gpus() -> list[str]:
    """The UUIDs of the GPUs in CUDA_VISIBLE_DEVICES, or of all GPUs. MPS renumbers indices, but not UUIDs.

    A GPU that is partitioned with MIG is replaced by its instances.
    """
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    uuids_by_index = {
        index: re.findall(r"UUID: (\S+)\)", mig_lines) or [uuid]
        for index, uuid, mig_lines in re.findall(
            r"^GPU (\d+): .*\(UUID: (\S+)\)((?:\n +MIG .*)*)", listing, re.MULTILINE
        )
    }
    gpus = []
    for entry in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(uuids_by_index)).replace(" ", "").split(","):
        if entry not in uuids_by_index and not entry.startswith(("GPU-", "MIG-")):
            break  # CUDA also ignores everything from the first invalid entry on.
        gpus += uuids_by_index.get(entry, [entry])
    return gpus


def run_mps_command(description: str, command: list[str], variables: dict[str, str], stdin_text: str = "") -> str:
    # The output goes to a file, because the daemon would inherit a pipe and keep it open.
    with tempfile.TemporaryFile("w+", errors="replace") as output_file:
        try:
            process = subprocess.run(
                command,
                input=stdin_text,
                text=True,
                env=os.environ | variables,
                stdout=output_file,
                stderr=output_file,
                timeout=MPS_TIMEOUT_SECONDS,
                start_new_session=True,  # Ctrl-C must not stop the daemon while its clients save their checkpoints.
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MpsError(f"{description} failed: {error}") from error
        output_file.seek(0)
        output = output_file.read().strip()
    if process.returncode != 0:
        reason = output.splitlines()[-1] if output else f"exit status {process.returncode}"
        raise MpsError(f"{description} failed: {reason}")
    return output


def stop_mps_daemon(variables: dict[str, str]) -> None:
    with handle_stop_signals(lambda _: None):
        try:
            run_mps_command("stopping the MPS daemon", [MPS_CONTROL], variables, "quit\n")
        except MpsError as error:
            print_notice(f"warning: {error}")


@contextmanager
def start_mps_daemon(gpus: list[str]) -> Iterator[dict[str, str]]:
    """Yield the environment variables of a private daemon that has served a test client, or raise MpsError."""
    if any(gpu.startswith("MIG-") for gpu in gpus):  # Each instance would need its own daemon.
        raise MpsError("a device is a MIG instance")
    if shutil.which(MPS_CONTROL) is None:
        raise MpsError(f"{MPS_CONTROL} is not on PATH")
    with ExitStack() as stack:
        # Not in TMPDIR, which can be long: the path of a Unix socket is limited to 108 bytes.
        directory = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="mps-", dir="/tmp", ignore_cleanup_errors=True)
        )
        variables = {"CUDA_MPS_PIPE_DIRECTORY": f"{directory}/pipe", "CUDA_MPS_LOG_DIRECTORY": f"{directory}/log"}
        for path in variables.values():
            Path(path).mkdir()
        daemon_variables = variables | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        signal_numbers: list[int] = []
        with handle_stop_signals(signal_numbers.append):  # deferred until the daemon's cleanup is registered
            run_mps_command("starting the daemon", [MPS_CONTROL, "-d"], daemon_variables)
            stack.callback(stop_mps_daemon, variables)
        if signal_numbers:
            exit_with_signal(signal_numbers[0])
        run_mps_command("a test client", [sys.executable, "-c", MPS_CLIENT_SOURCE], daemon_variables)
        if not run_mps_command("listing the servers", [MPS_CONTROL], variables, "get_server_list\n"):
            raise MpsError("the daemon started no server for a test client")
        yield variables


@contextmanager
def share_gpus(gpus: list[str]) -> Iterator[dict[str, str]]:
    """Yield the environment variables that make a process a client of a private MPS daemon: none if MPS is unavailable.

    The daemon is stopped on exit, on an exception, and on SIGINT, SIGTERM or SIGHUP.
    """
    with handle_stop_signals(exit_with_signal), ExitStack() as stack:
        try:
            variables = stack.enter_context(start_mps_daemon(gpus))
            print_notice("Runs share each GPU through a private MPS daemon.")
        except MpsError as error:
            variables = {}
            print_notice(f"Runs share each GPU without MPS: {error}.")
        yield variables

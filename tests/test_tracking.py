"""Logging to Weights & Biases, offline."""

import os
import re
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import pytest

import mbpo
from tests.helpers import ROOT, make_tiny_args, make_tiny_flags, read_eval_returns, read_progress


def test_tracking_logs_each_return_once(monkeypatch, tmp_path):
    """A resumed run also keeps its W&B id."""
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    for step_count in 43, 85:
        mbpo.train(make_tiny_args(mbpo, run_dir="run", track=True, resume=True, total_timesteps=step_count))
    wandb.teardown()
    paths = list(Path("run/wandb").glob("offline-run-*/*.wandb"))
    records = b"".join(path.read_bytes() for path in paths)
    assert len({path.name for path in paths}) == 1
    assert b"Hopper-v4" in records
    for eval_return in read_eval_returns("run"):
        digits = str(eval_return)[:6].encode()  # at most float32's precision
        assert 1 <= len(re.findall(b"eval/return.{1,9}" + re.escape(digits), records, re.DOTALL)) <= 2  # and a summary


@pytest.mark.slow
def test_tracked_run_stops_cleanly_on_sigterm(tmp_path):
    environment = os.environ | dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    environment |= {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
    flags = make_tiny_flags(mbpo, run_dir="run", track=True, total_timesteps=100_000, eval_frequency=5)
    argv = [sys.executable, ROOT / "mbpo.py", *flags]
    with subprocess.Popen(argv, env=environment, stderr=subprocess.PIPE, text=True) as process:
        while not (Path("run/progress.csv").exists() and read_progress("run")):
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 143
    assert mbpo.read_checkpoint("run")[1]["run"]["completed_steps"] >= 5
    exit_codes = [record.exit.exit_code for record in read_wandb_records("run") if record.HasField("exit")]
    assert exit_codes == [0]


def read_wandb_records(run_dir):
    """Parse the offline log. After a header of 7 bytes, each record has a checksum, a length, a type and its data."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = Path(run_dir).glob("wandb/offline-run-*/*.wandb")
    data = path.read_bytes()
    offset = 7
    fragments = b""
    while offset < len(data):
        if -offset % 32768 < 7:  # the rest of a block is padding if it cannot hold a header
            offset += -offset % 32768
        length, record_type = struct.unpack_from("<4xHB", data, offset)
        fragments += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if record_type in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(fragments)
            fragments = b""

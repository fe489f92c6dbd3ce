"""submitit itself runs here, against stand-ins for Slurm's commands."""

import os
import re
import shlex
import signal
from pathlib import Path

import pytest

from p2p_utils import slurm, sweep
from tests.sweep_stubs import (
    ROOT,
    install_command,
    read_calls,
    read_lines,
    start_sweep,
    wait_until,
    write_script,
)

SBATCH_SOURCE = """
cp "$1" batch.sh
[ -z "$PENDING" ] && (sleep 0.1; SLURM_JOB_ID=7 bash batch.sh) >> worker.log 2>&1 &
echo Submitted batch job 7
"""
SRUN_SOURCE = 'shift 5; exec "$@"'
# Each query consumes one line of states.txt, except the last line.
SACCT_SOURCE = """
echo 'JobID|State|NodeList'
echo "7|$(head -n 1 states.txt)|node"
[ "$(wc -l < states.txt)" -le 1 ] || { tail -n +2 states.txt > remaining.txt; mv remaining.txt states.txt; }
"""
ARGUMENTS = shlex.split("--scripts mine.py --env-ids Task-v0 --seeds 1 --slurm partition gpu")
SETUP = "from p2p_utils import slurm; slurm.SACCT_POLL_SECONDS = 0.2"


@pytest.fixture(autouse=True)
def install_stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(slurm, "SACCT_POLL_SECONDS", 0.02)
    install_command(monkeypatch, "sbatch", SBATCH_SOURCE)
    install_command(monkeypatch, "srun", SRUN_SOURCE)
    install_command(monkeypatch, "sacct", SACCT_SOURCE)
    install_command(monkeypatch, "scontrol", 'echo "$@" >> scontrol.log')
    install_command(monkeypatch, "scancel", 'echo "$@" >> scancel.log')
    Path("states.txt").write_text("RUNNING\n")
    write_script("mine.py")


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("240", 240), ("4:00:00", 240), ("30:01", 31), ("1-12", 2160), ("1-0:30", 1470), ("2-01:02:00", 2942)],
)
def test_time_takes_the_formats_of_sbatch(text, minutes):
    assert slurm.parse_minutes(text) == minutes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["time", "4h"], "time must be MINUTES"),
        (["partitio", "x"], "Unavailable parameter"),
        (["srun_args", "'x"], "No closing quotation"),
        (["additional_parameters", "x"], "must be a JSON object"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        sweep.main([*ARGUMENTS, *settings])


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        (["setup", "module load cuda"], "^module load cuda$"),
        (["teardown", "echo done"], "^echo done$"),
        (["srun_args", "--cpu-bind=none"], r"^srun .*\.err --cpu-bind=none \S*python"),
        (["srun-args", "-v --mpi pmix"], r"^srun .*\.err -v --mpi pmix \S*python"),
        (["use_srun", "false"], r"^\S*python\S* -u -m submitit"),
        (["exclusive", "True"], "^#SBATCH --exclusive$"),
        (["additional_parameters", '{"nice": 5}'], "^#SBATCH --nice=5$"),
    ],
)
def test_settings_have_the_types_that_submitit_expects(monkeypatch, settings, pattern):
    monkeypatch.setenv("PENDING", "1")
    monkeypatch.setattr(slurm, "wait_for_submissions", lambda _: None)
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):
        sweep.main([*ARGUMENTS, *settings])
    assert re.search(pattern, Path("batch.sh").read_text(), re.MULTILINE)


@pytest.mark.parametrize("sbatch_source", ["echo invalid partition >&2; exit 1", "echo invalid partition"])
def test_a_rejected_submission_gives_one_message(monkeypatch, capsys, sbatch_source):
    install_command(monkeypatch, "sbatch", sbatch_source)
    with pytest.raises(SystemExit, match=r"^error: cannot submit to Slurm: .*invalid partition"):
        sweep.main(ARGUMENTS)
    assert "invalid partition" not in capsys.readouterr().err


def test_a_job_without_a_time_gets_four_hours_and_finishes():
    sweep.main(ARGUMENTS)
    assert {"#SBATCH --time=240", "#SBATCH --partition=gpu"} <= set(read_lines("batch.sh"))
    assert Path("runs/sweep/Task-v0/mine/seed1/finished.txt").exists()


@pytest.mark.parametrize(("behavior", "has_saved"), [("wait", True), ("block", False)])
@pytest.mark.slow(except_for=["wait-True"])
def test_a_job_is_requeued_at_its_time_limit_even_if_a_step_outlasts_the_notice(behavior, has_saved):
    arguments = [*ARGUMENTS, "time", "4:00:00", "signal_delay_s", "2", "--flags", f"--behavior {behavior}"]
    with start_sweep(*arguments, setup=SETUP) as process:
        wait_until(read_calls)
        [call] = read_calls()
        os.kill(call["pid"], signal.SIGUSR2)
        os.kill(call["parent_pid"], signal.SIGUSR2)
        wait_until(lambda: read_lines("scontrol.log"), timeout_seconds=10)
        assert read_lines("scontrol.log") == ["requeue 7"]
        assert Path(call["run_dir"], "checkpoint.pt").exists() == has_saved
        assert process.poll() is None
        Path(call["run_dir"], "checkpoint.pt").touch()
        assert os.system("SLURM_JOB_ID=7 bash batch.sh >> worker.log 2>&1") == 0
        assert process.wait(10) == 0


@pytest.mark.parametrize(
    "states",
    [
        ["PREEMPTED"],
        ["SUSPENDED", "SUSPENDED", "SUSPENDED", "RUNNING", "CANCELLED by 5"],
        ["PREEMPTED", "PENDING", "RUNNING", "RUNNING", "OUT_OF_MEMORY"],
    ],
)
def test_the_sweep_waits_until_a_final_state_persists_and_reports_it(monkeypatch, capsys, states):
    monkeypatch.setenv("PENDING", "1")
    Path("states.txt").write_text("\n".join(states) + "\n")
    with pytest.raises(SystemExit, match="1 of 1 runs failed"):
        sweep.main(ARGUMENTS)
    assert f"Slurm job 7 {states[-1].split()[0]} failed" in capsys.readouterr().err


@pytest.mark.parametrize(("signal_number", "expected"), [(signal.SIGTERM, ["7_0 7_1"]), (signal.SIGHUP, [])])
def test_sigterm_cancels_the_array_and_a_lost_terminal_does_not(monkeypatch, signal_number, expected):
    monkeypatch.setenv("PENDING", "1")
    with start_sweep(*ARGUMENTS, "--env-ids", "A-v0", "B-v0", "--jobs", "2") as process:
        assert any(line.startswith("Submitted to Slurm") for line in process.stderr)
        process.send_signal(signal_number)
        assert process.wait(10) == 128 + signal_number
    assert "#SBATCH --array=0-1%2" in read_lines("batch.sh")
    assert read_lines("scancel.log") == expected

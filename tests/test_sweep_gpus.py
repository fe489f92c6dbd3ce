import os
import shlex
import signal
from pathlib import Path

import pytest

from p2p_utils import gpus, jobs, sweep
from tests.sweep_stubs import install_command, read_calls, read_lines, start_sweep, wait_until, write_script

NVIDIA_SMI_SOURCE = """
echo "$@" >> nvidia-smi.log
echo 'GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aaa)'
echo 'GPU 1: NVIDIA H100 80GB HBM3 (UUID: GPU-bbb)'
"""
MIG_NVIDIA_SMI_SOURCE = """
echo 'GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aaa)'
echo '  MIG 3g.40gb     Device  0: (UUID: MIG-a)'
echo '  MIG 3g.40gb     Device  1: (UUID: MIG-b)'
"""
MPS_CONTROL_SOURCE = """
command=$1
[ -n "$command" ] || read command
echo "$command $CUDA_MPS_PIPE_DIRECTORY" >> mps.log
[ "$command" = "$FAILING_COMMAND" ] && echo 'not permitted' && exit 1
[ "$command" = get_server_list ] && echo $SERVER_PID
[ "$command" = quit ] && find . -name checkpoint.pt > checkpoints-at-quit.log
[ -d "$CUDA_MPS_PIPE_DIRECTORY" ] && [ -d "$CUDA_MPS_LOG_DIRECTORY" ]
"""
ARGUMENTS = shlex.split("--scripts mine.py --env-ids Task-v0 --seeds 1 2 3 4 --jobs 2")


@pytest.fixture(autouse=True)
def install_stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_MPS_PIPE_DIRECTORY", raising=False)
    monkeypatch.setenv("SERVER_PID", "123")
    monkeypatch.setattr(gpus, "MPS_CLIENT_SOURCE", "pass")
    install_command(monkeypatch, "nvidia-smi", NVIDIA_SMI_SOURCE)
    install_command(monkeypatch, "nvidia-cuda-mps-control", MPS_CONTROL_SOURCE)
    write_script("mine.py")


def read_mps_commands():
    return [line.split()[0] for line in read_lines("mps.log")]


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [("1", ["GPU-bbb"]), ("1, 0", ["GPU-bbb", "GPU-aaa"]), ("MIG-x", ["MIG-x"]), ("", []), ("0,-1,1", ["GPU-aaa"])],
)
def test_cuda_visible_devices_selects_the_gpus(monkeypatch, visible_devices, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert gpus.find_gpus() == expected


def test_runs_are_packed_on_each_gpu_through_a_private_daemon_and_no_setting_changes():
    sweep.main(ARGUMENTS)
    calls = sorted(read_calls(), key=lambda call: call["seed"])
    assert [call["CUDA_VISIBLE_DEVICES"] for call in calls] == ["GPU-aaa", "GPU-bbb", "GPU-aaa", "GPU-bbb"]
    [pipe_directory] = {call["CUDA_MPS_PIPE_DIRECTORY"] for call in calls}
    assert read_lines("mps.log") == [f"{command} {pipe_directory}" for command in ("-d", "get_server_list", "quit")]
    assert not Path(pipe_directory).exists()
    assert "CUDA_MPS_PIPE_DIRECTORY" not in os.environ
    assert read_lines("nvidia-smi.log") == ["-L"]


@pytest.mark.parametrize(
    ("flags", "jobs_per_device", "use_mps", "expected_variables"),
    [
        ([], 1, True, [{"CUDA_VISIBLE_DEVICES": "GPU-aaa"}, {"CUDA_VISIBLE_DEVICES": "GPU-bbb"}]),
        ([], 2, False, [{"CUDA_VISIBLE_DEVICES": "GPU-aaa"}, {"CUDA_VISIBLE_DEVICES": "GPU-bbb"}] * 2),
        (["--no-cuda"], 3, True, [{}] * 3),
    ],
)
def test_no_daemon_starts_unless_it_is_needed(flags, jobs_per_device, use_mps, expected_variables):
    with jobs.allocate_slots([jobs.Job("mine.py", Path("run"), flags)] * 9, jobs_per_device, use_mps) as slots:
        assert (slots.variables, slots.uses_mps) == (expected_variables, False)
    assert read_mps_commands() == []


@pytest.mark.parametrize(
    ("failure", "reason", "expected_commands"),
    [
        ("absent", "absent-command is not on PATH", []),
        ("start", "starting the daemon failed: not permitted", ["-d"]),
        ("client", "a test client failed: CUDA error 805", ["-d", "quit"]),
        ("server", "the daemon started no server for a test client", ["-d", "get_server_list", "quit"]),
    ],
)
def test_runs_share_the_gpu_plainly_if_mps_fails(monkeypatch, capsys, failure, reason, expected_commands):
    if failure == "absent":
        monkeypatch.setattr(gpus, "MPS_CONTROL", "absent-command")
    elif failure == "start":
        monkeypatch.setenv("FAILING_COMMAND", "-d")
    elif failure == "client":
        monkeypatch.setattr(gpus, "MPS_CLIENT_SOURCE", "raise SystemExit('CUDA error 805')")
    else:
        monkeypatch.setenv("SERVER_PID", "")
    with jobs.allocate_slots([jobs.Job("mine.py", Path("run"), [])] * 4, 2) as slots:
        assert not slots.uses_mps
        assert [list(variables) for variables in slots.variables] == [["CUDA_VISIBLE_DEVICES"]] * 4
        assert read_mps_commands() == expected_commands
    assert capsys.readouterr().err == f"Runs share each GPU without MPS: {reason}.\n"


@pytest.mark.parametrize("visible_devices", [None, "0", "MIG-a,MIG-b"])
def test_mig_instances_are_shared_without_mps(monkeypatch, capsys, visible_devices):
    install_command(monkeypatch, "nvidia-smi", MIG_NVIDIA_SMI_SOURCE)
    if visible_devices:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with jobs.allocate_slots([jobs.Job("mine.py", Path("run"), [])] * 4, 2) as slots:
        assert slots.variables == [{"CUDA_VISIBLE_DEVICES": "MIG-a"}, {"CUDA_VISIBLE_DEVICES": "MIG-b"}] * 2
    assert read_mps_commands() == []
    assert "without MPS: a device is a MIG instance" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("visible_devices", "flags", "warning_count"), [("0", "", 1), ("0", "--no-cuda", 0), ("", "", 0)]
)
def test_a_run_that_falls_back_to_the_cpu_is_reported_once(monkeypatch, capsys, visible_devices, flags, warning_count):
    monkeypatch.setattr(jobs, "PROGRESS_SECONDS", 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setenv("NO_CUDA_DRIVER", "1")
    sweep.main([*ARGUMENTS, "--seeds", "1", "--flags", flags])
    assert capsys.readouterr().err.count("seed1 was assigned a GPU, but runs on the CPU") == warning_count


def test_a_cpu_run_that_resumes_on_a_gpu_is_not_reported(monkeypatch, capsys):
    monkeypatch.setattr(jobs, "PROGRESS_SECONDS", 0)
    sweep.main([*ARGUMENTS, "--seeds", "1", "--flags", "--no-cuda"])
    sweep.main([*ARGUMENTS, "--seeds", "1"])
    assert "warning" not in capsys.readouterr().err


def test_the_daemon_stops_after_an_exception():
    with pytest.raises(KeyError), jobs.allocate_slots([jobs.Job("mine.py", Path("run"), [])] * 4, 2) as slots:
        raise KeyError
    assert slots.uses_mps
    assert read_mps_commands()[-1] == "quit"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_after_a_signal_the_daemon_stops_once_the_runs_have_saved(monkeypatch, signal_number):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    setup = "from p2p_utils import gpus; gpus.MPS_CLIENT_SOURCE = 'pass'"
    with start_sweep(*ARGUMENTS, "--flags", "--behavior wait", setup=setup) as process:
        wait_until(lambda: len(read_calls()) == 2)
        process.send_signal(signal_number)
        assert process.wait(10) == 128 + signal_number
    assert read_mps_commands()[-1] == "quit"
    assert len(read_lines("checkpoints-at-quit.log")) == 2

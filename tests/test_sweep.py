import ast
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from p2p_utils import jobs, sweep
from p2p_utils.curves import read_curve
from p2p_utils.grid import build_jobs
from p2p_utils.scripts import find_script
from tests.sweep_stubs import ROOT, read_calls, start_sweep, wait_until, write_script

ONE_RUN = "--scripts mine.py --env-ids Task-v0 --seeds 1"
RUN_DIRECTORY = Path("runs/sweep/Task-v0/mine/seed1")


@pytest.fixture(autouse=True)
def prepare_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    write_script("mine.py", "num_candidates: int = 4")


def run_sweep(command_line):
    sweep.main(shlex.split(command_line))


def test_flags_and_grid_apply_to_the_scripts_that_have_them():
    write_script("other.py", "gamma: float = 0.99")
    run_sweep("--scripts mine.py other.py --env-ids Task-v0 --seeds 3 --grid num-candidates=2,8 --flags '--gamma 0.5'")
    assert [
        (call["run_dir"], call["seed"], call.get("num_candidates"), call.get("gamma")) for call in read_calls()
    ] == [
        ("runs/sweep/Task-v0/mine__num-candidates=2/seed3", 3, 2, None),
        ("runs/sweep/Task-v0/mine__num-candidates=8/seed3", 3, 8, None),
        ("runs/sweep/Task-v0/other/seed3", 3, None, 0.5),
    ]


def test_grid_takes_booleans_tuples_and_json_and_repeated_options_accumulate():
    write_script("mine.py", "schedule: tuple[int, int] = (0, 1)", "env_kwargs: str = ''")
    run_sweep(
        f"""{ONE_RUN} --grid cuda=false 'schedule=3 -4' --grid 'env_kwargs={{"a": [1, 2], "b": "}},"}},{{}}' """
        "--flags '--total_timesteps 7' --flags --exp-name=x"
    )
    calls = read_calls()
    assert [call["env_kwargs"] for call in calls] == ['{"a": [1, 2], "b": "},"}', "{}"]
    for call in calls:
        assert (call["cuda"], call["schedule"], call["total_timesteps"], call["exp_name"]) == (False, [3, -4], 7, "x")


def test_grid_values_and_task_ids_give_distinct_directories_inside_the_output_directory():
    grid = ["behavior=../../x,.._.._x,.. .. x," + "y" * 300]
    run_directories = [job.run_directory for job in build_jobs(["mine.py"], ["../A-v0"], [1], "", grid, Path("out"))]
    assert len(set(run_directories)) == 4
    assert {directory.parents[1] for directory in run_directories} == {Path("out/___A-v0")}
    assert max(len(directory.parent.name) for directory in run_directories) < 255


def test_a_script_with_a_fixed_task_runs_once_per_seed():
    write_script("maze.py", env_id_type="tyro.conf.Suppress[str]")
    run_sweep("--scripts maze.py --seeds 1 1")
    assert [call["run_dir"] for call in read_calls()] == ["runs/sweep/Maze-v0/maze/seed1"]
    with pytest.raises(SystemExit, match="no script has the flag --env-id"):
        run_sweep("--scripts maze.py --env-ids Task-v0")


def test_an_installed_script_is_found_without_being_imported(monkeypatch):
    Path("site").mkdir()
    Path("site/my_script.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(Path("site").absolute())
    assert find_script("my-script") == Path("site/my_script.py").absolute()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--flags '--seed 7'", "--seed is not allowed in --flags or --grid: use --seeds"),
        ("--flags=--seed=7", "use --seeds"),
        ("--grid seed=1,2", "use --seeds"),
        ("--flags '--run_dir x'", "use --output-directory"),
        ("--flags '--gama 0.9'", r"no script has the flag --gama \(scripts: mine.py\)"),
        ("--grid gama=1,2", "no script has the flag --gama"),
        ("--flags '--num-candidates 2' --grid num-candidates=4", "in both --flags and --grid"),
        ("--flags 'total-timesteps 5'", "expected a flag that starts with --, but got 'total-timesteps'"),
        ("--flags '--behavior \"x'", "No closing quotation"),
        ("--grid num-candidates=2 4", "expects NAME=VALUE,VALUE,... but got '4'"),
        ("--grid num-candidates=2 num_candidates=4", "names num-candidates twice"),
        ("--grid cuda=maybe", "takes true or false"),
        ("--jobs 0", "--jobs must be positive"),
        ("--seeds", "need at least one value"),
        ("--env-ids a:B-v0 a/B-v0", "two runs would use runs/sweep/a_B-v0/mine/seed1"),
        ("--scripts mine.py copy/mine.py", "two runs would use"),
        ("--scripts absent.py", "absent.py does not exist"),
        ("--scripts absent", "no script named absent is installed"),
        ("--scripts broken.py", "broken.py, line 1"),
        ("--scripts empty.py", "dataclass named Args"),
    ],
)
def test_invalid_input_is_rejected_before_any_run_starts(arguments, message):
    write_script("copy/mine.py")
    Path("broken.py").write_text("def")
    Path("empty.py").touch()
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run_sweep(f"--scripts mine.py {arguments}")
    assert not Path("runs").exists()


def test_a_directory_of_version_0_4_is_skipped_and_is_resumed_with_more_steps(capsys):
    run_directory = Path("old/Task-v0/mine/seed1")
    run_directory.mkdir(parents=True)
    (run_directory / "finished.txt").write_text("mine.py --env-id Task-v0 --seed 1 --total-timesteps 15000")
    run_sweep(f'{ONE_RUN} --folder old --flags "--total-timesteps 15000"')
    assert read_calls() == []
    run_sweep(f'{ONE_RUN} --folder old --flags "--total-timesteps 20000"')
    [call] = read_calls()
    assert (call["run_dir"], call["resume"], call["total_timesteps"]) == (str(run_directory), True, 20000)
    assert f"step 20,000 of 20,000, return 1.5\n[1/1] finished: {run_directory}" in capsys.readouterr().err


def test_a_finished_run_of_an_edited_script_is_skipped_with_a_warning(capsys):
    run_sweep(ONE_RUN)
    run_sweep(ONE_RUN)
    assert "warning" not in capsys.readouterr().err
    write_script("mine.py", "num_candidates: int = 5")
    run_sweep(ONE_RUN)
    notices = capsys.readouterr().err
    assert "made by another version of mine.py" in notices
    assert "To run it again, delete that directory or change --output-directory." in notices
    assert len(read_calls()) == 1


@pytest.mark.parametrize("flag", ["--num-candidates 2", "--total-timesteps 7", "--exp-name x"])
@pytest.mark.parametrize("deleted_file", [None, "finished.txt", "started.txt"], ids=["finished", "stopped", "v0.7"])
def test_omitting_a_flag_that_a_resumed_run_would_keep_is_an_error(flag, deleted_file):
    run_sweep(f"{ONE_RUN} --flags '{flag}'")
    if deleted_file:
        (RUN_DIRECTORY / deleted_file).unlink(missing_ok=True)
    with pytest.raises(SystemExit, match=f"^error: {RUN_DIRECTORY} was run with {flag}, .*--output-directory"):
        run_sweep(ONE_RUN)
    assert len(read_calls()) == 1


def test_omitting_a_machine_flag_or_a_flag_that_the_script_has_lost_resumes_the_run():
    run_sweep(f"{ONE_RUN} --flags '--no-cuda --num-threads 1 --num-candidates 2'")
    write_script("mine.py")
    run_sweep(ONE_RUN)
    assert len(read_calls()) == 2


def test_an_unfinished_run_of_version_0_7_resumes_after_a_default_has_changed():
    RUN_DIRECTORY.mkdir(parents=True)
    (RUN_DIRECTORY / "args.json").write_text('{"num_candidates": 8, "total_timesteps": 10}')
    run_sweep(ONE_RUN)
    assert (RUN_DIRECTORY / "finished.txt").exists()


def test_a_flag_that_the_script_rejected_can_be_omitted():
    for _ in "new run", "resumed run":
        with pytest.raises(SystemExit, match="1 of 1 runs failed"):
            run_sweep(f"{ONE_RUN} --flags '--num-candidates many'")
        run_sweep(ONE_RUN)
        (RUN_DIRECTORY / "finished.txt").unlink()


def test_a_changed_flag_that_cannot_resume_suggests_the_grid():
    write_script("mine.py", "real_ratio: float = 0.05")
    with open("mine.py", "a") as file:
        file.write('sys.exit("error: --real-ratio is 1.0, but the run has 0.05")')
    with pytest.raises(SystemExit, match="move the changed flag to --grid"):
        run_sweep(f'{ONE_RUN} --flags "--real-ratio 1"')
    with pytest.raises(SystemExit, match=r"output\.txt$"):
        run_sweep(f'{ONE_RUN} --flags "--real-ratio 1 --behavior fail"')


def test_failures_are_reported_and_do_not_stop_the_other_runs(capsys):
    with pytest.raises(SystemExit, match="2 of 3 runs failed"):
        run_sweep(f"{ONE_RUN} --grid behavior=fail,kill,finish")
    output = capsys.readouterr().err
    assert "behavior=fail/seed1: error: the stand-in failed" in output
    assert "behavior=kill/seed1: killed by signal 9" in output
    assert [path.parts[-3] for path in Path("runs").rglob("finished.txt")] == ["mine__behavior=finish"]


def test_a_flag_that_the_script_rejects_is_reported_with_the_text_of_its_message():
    job = jobs.Job("mine.py", Path("run"), ["--gama", "0.9"])
    assert jobs.run_jobs([job], 1) == [job]
    assert "Unrecognized options: --gama" in job.read_last_message()
    assert "─" not in job.read_last_message()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_makes_the_runs_save_and_stop_and_starts_no_more(signal_number):
    arguments = shlex.split(f"{ONE_RUN} 2 3 --jobs 2 --flags '--behavior wait'")
    with start_sweep(*arguments) as process:
        wait_until(lambda: len(read_calls()) == 2)
        os.killpg(process.pid, signal_number)  # as a terminal does
        assert process.wait(10) == 128 + signal_number
    assert sorted(path.parent.name for path in Path("runs").rglob("checkpoint.pt")) == ["seed1", "seed2"]
    assert len(read_calls()) == 2
    assert list(Path("runs").rglob("finished.txt")) == []


def test_a_second_ctrl_c_interrupts_a_run_that_does_not_stop():
    with start_sweep(*shlex.split(f"{ONE_RUN} --flags '--behavior block'")) as process:
        wait_until(read_calls)
        os.killpg(process.pid, signal.SIGINT)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(10) == 128 + signal.SIGINT


def test_progress_is_printed_while_a_run_is_active():
    setup = "from p2p_utils import jobs; jobs.PROGRESS_SECONDS = 0"
    with start_sweep(*shlex.split(f"{ONE_RUN} --flags '--behavior wait'"), setup=setup) as process:
        assert process.stderr.readline() == "Runs: 0 finished, 1 pending.\n"
        assert process.stderr.readline() == f"{RUN_DIRECTORY}: step 5 of 10, return 1\n"
        assert not (RUN_DIRECTORY / "finished.txt").exists()


def test_threads_follow_the_cpu_affinity_unless_a_flag_sets_them(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    run_sweep(f"{ONE_RUN} 2 --jobs 5")
    run_sweep(f"{ONE_RUN} --flags '--num-threads 7'")
    assert [call["num_threads"] for call in read_calls()] == [3, 3, 7]


def test_each_configuration_compiles_once_before_its_runs_and_a_failure_there_is_only_a_warning(capsys):
    write_script("mine.py", "compile: bool = True", "track: bool = False")
    run_sweep(f"{ONE_RUN} 2 --jobs 2 --grid behavior=finish,fail-warmup --flags '--track --total-timesteps 9'")
    calls = read_calls()
    assert [(call["total_timesteps"], call["track"]) for call in calls] == [(255, False)] * 2 + [(9, True)] * 4
    assert {call["behavior"] for call in calls[:2]} == {"finish", "fail-warmup"}
    assert not any(Path(call["run_dir"]).exists() for call in calls[:2])
    assert "warning: could not compile mine.py in advance: error: the stand-in failed" in capsys.readouterr().err


@pytest.mark.parametrize(("seeds", "flags", "slot_count"), [([1, 2], "--no-compile", 2), ([1], "", 2), ([1, 2], "", 1)])
def test_no_warmup_runs_where_it_cannot_help(seeds, flags, slot_count):
    write_script("mine.py", "compile: bool = True")
    slots = jobs.Slots([{}] * slot_count, thread_count=1, uses_mps=False)
    jobs.warm_compile_cache(build_jobs(["mine.py"], None, seeds, flags, [], Path("out")), slots)
    assert read_calls() == []


def test_the_sweep_imports_neither_torch_nor_submitit():
    source = "import sys, p2p_utils.sweep; print({'torch', 'submitit', 'mbpo'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True) == "set()\n"


@pytest.mark.slow
def test_the_module_runs_mbpo_from_an_uninstalled_checkout(tmp_path):
    flags = "--no-compile --no-cuda --total-timesteps 5 --eval-episodes 1 --max-episode-steps 3 --rollout-batch-size 9"
    arguments = ["--scripts", "mbpo", "--env-ids", "Pendulum-v1", "--seeds", "4", "--output-directory", tmp_path]
    subprocess.run([sys.executable, "-m", "p2p_utils.sweep", *arguments, "--flags", flags], cwd=ROOT, check=True)
    assert list(read_curve(Path("Pendulum-v1/mbpo/seed4/progress.csv"))) == [5]


def test_the_package_parses_as_python_3_12():
    modules = [ast.parse(path.read_bytes(), path, feature_version=(3, 12)) for path in ROOT.glob("p2p_utils/*.py")]
    assert len(modules) > 1

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from matplotlib.figure import Figure
from torch.utils.tensorboard import SummaryWriter

import mbpo
from p2p_utils import plot
from p2p_utils.curves import read_curve
from p2p_utils.intervals import format_confidence_interval
from p2p_utils.table import format_estimate
from tests.helpers import make_tiny_args, write_curve

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(seed, returns, source="original", **flags):
    directory = Path("runs", f"run{len(list(Path().glob('runs/*')))}")
    args = dict(env_id="Hopper-v4", exp_name="mbpo", seed=seed, total_timesteps=2000, eval_frequency=1000) | flags
    write_curve(directory / "progress.csv", returns, args["eval_frequency"])
    (directory / "args.json").write_text(json.dumps(args))
    if source is not None:
        (directory / "script.py").write_text(source)
    return directory


@pytest.fixture
def run_plot(capsys, monkeypatch):
    """Returns the table's rows and the notices. The figure, which is slow to draw, is left empty."""
    monkeypatch.setattr(plot, "draw_figure", lambda *_: Figure())

    def run(*arguments):
        plot.main(list(arguments))
        output = capsys.readouterr()
        return [line[2:-2].split(" | ") for line in output.out.splitlines()[2:]], output.err

    return run


@pytest.fixture
def draw_plot(monkeypatch):
    """Returns the figure that the command would save."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))

    def draw(*arguments):
        plot.main(list(arguments))
        return figures.pop()

    return draw


def write_scalars(directory, values, tag="model/holdout_error", **writer_options):
    with SummaryWriter(directory, **writer_options) as writer:
        writer.add_text("hyperparameters", "text")
        for step, value in values.items():
            writer.add_scalar(tag, value, step)


def get_points(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_the_confidence_interval_is_students():
    assert format_confidence_interval([1, 2, 3, 4, 5], "+.3f") == "+3.000 ± 1.963"  # 2.776 * sqrt(2.5 / 5)
    assert format_confidence_interval([7]) == "7"


def test_the_table_gives_final_and_mean_returns_and_welch_intervals_against_the_baseline(run_plot):
    for seed in 1, 2, 3:
        write_run(seed, [0, 100 * seed])
        write_run(seed, [200, 1000 + 100 * seed], exp_name="mine")
    rows, _ = run_plot()
    # 4.303 * 100 / sqrt(3) = 248. With 4 degrees of freedom, 2.776 * 100 * sqrt(2 / 3) = 227.
    assert rows == [
        ["Hopper-v4", "mbpo", "3", "2,000", "200 ± 248", "100 ± 124", "", ""],
        ["Hopper-v4", "mine", "3", "2,000", "1,200 ± 248", "700 ± 124", "+1,000 ± 227", "+600 ± 113"],
    ]
    rows, _ = run_plot("--baseline", "mine")
    assert rows[0][6:] == ["-1,000 ± 227", "-600 ± 113"]
    with pytest.raises(SystemExit, match="--baseline 'sac' is not one of the variants: 'mbpo', 'mine'"):
        run_plot("--baseline", "sac")


def test_the_default_baseline_is_the_only_mbpo_variant_that_is_not_sac(run_plot):
    write_run(1, [0, 100], real_ratio=0.05)
    write_run(1, [0, 40], real_ratio=1.0)
    write_run(1, [0, 300], real_ratio=0.05, exp_name="mine")
    rows, _ = run_plot()
    differences = {row[1]: row[6] for row in rows}
    assert differences == {"mbpo real-ratio=0.05": "", "mbpo real-ratio=1.0": "-60.0", "mine": "+200"}
    write_run(1, [0, 70], real_ratio=0.5)
    rows, notices = run_plot()
    assert {len(row) for row in rows} == {6}
    assert "add --baseline 'mbpo real-ratio=0.05'" in notices


def test_a_plot_without_mbpo_suggests_a_baseline(run_plot):
    write_run(1, [0, 100], exp_name="first")
    assert "--baseline" not in run_plot()[1]
    write_run(1, [0, 100], exp_name="second")
    assert "add --baseline 'first'" in run_plot()[1]


def test_symlinked_runs_are_found_once_despite_a_cycle(run_plot):
    write_run(2, [0, 300]).rename("archived")
    write_run(1, [0, 100])
    write_curve("curves/seed1.csv", [0, 7])
    Path("runs/Ant-v4").mkdir()
    for link, target in {"linked": "../archived", "latest": "run0", "cycle": ".", "broken": "absent"}.items():
        Path("runs", link).symlink_to(target)
    Path("runs/Ant-v4/mine").symlink_to("../../curves")
    rows, notices = run_plot()
    assert [row[:3] for row in rows] == [["Ant-v4", "mine", "1"], ["Hopper-v4", "mbpo", "2"]]
    assert "warning" not in notices


def test_variants_of_different_lengths_are_compared_on_their_common_steps(run_plot):
    write_run(1, [100, 200, 9000], total_timesteps=3000)
    write_run(1, [300, 500], exp_name="mine")
    rows, _ = run_plot()
    assert rows[1][6:] == ["+300 (common steps, to 2,000)", "+250 (common steps, to 2,000)"]


def test_a_return_below_one_keeps_its_digits(run_plot):
    write_run(1, [0.1, 0.44])
    write_run(2, [0.1, 0.46])
    assert run_plot()[0][0][4] == "0.450 ± 0.127"
    assert format_estimate(1000, 0.3) == "1,000.0 ± 0.3"
    assert format_estimate(0, 0) == "0 ± 0"


def test_runs_of_one_seed_are_not_replicates(run_plot):
    write_run(1, [-500])
    write_run(1, [-500, -300])
    write_run(1, [-500, -300])
    rows, notices = run_plot()
    assert rows[0][2:5] == ["1", "2,000", "-300"]
    assert "ignoring runs/run2/progress.csv, which repeats seed 1 of runs/run1/progress.csv" in notices


def test_runs_of_an_edited_script_are_not_replicates(run_plot):
    write_run(1, [0, 100])
    write_run(2, [0, 100])
    write_run(3, [0, 300], source="edited")
    (write_run(4, [0, 500]) / "script-step1000.py").write_text("edited")
    rows, _ = run_plot()
    assert sorted((row[4], row[2]) for row in rows) == [("100 ± 0", "2"), ("300", "1"), ("500", "1")]
    assert all(row[1].startswith("mbpo script=") for row in rows)


def test_only_flags_that_affect_learning_split_a_variant(run_plot):
    write_run(1, [0, 1], num_candidates=2, cuda=True, runtime={"device": "cuda"})
    write_run(2, [0, 1], num_candidates=2, cuda=False, runtime={"device": "cpu"})
    write_run(1, [0, 1], num_candidates=10)
    rows, _ = run_plot()
    assert [row[1:3] for row in rows] == [["mbpo num-candidates=2", "2"], ["mbpo num-candidates=10", "1"]]


def test_an_older_run_without_newer_flags_is_pooled_with_a_notice(run_plot):
    write_run(1, [0, 1], source=None)
    write_run(2, [0, 1], paper=False, action_repeat=1, env_kwargs="{}")
    rows, notices = run_plot()
    assert [row[1:3] for row in rows] == [["mbpo", "2"]]
    assert "does not record paper, script" in notices


def test_a_label_omits_the_flags_that_follow_from_paper(run_plot):
    write_run(1, [0, 1], paper=False, critic_layer_norm=True)
    write_run(1, [0, 1], paper=True, critic_layer_norm=False)
    assert [row[1] for row in run_plot()[0]] == ["mbpo paper=false", "mbpo paper=true"]


def test_a_modified_task_is_a_separate_task(run_plot):
    write_run(1, [0, 1])
    write_run(2, [0, 1], action_repeat=2, env_kwargs='{"a": 0.5, "b": 1}')
    write_run(3, [0, 1], action_repeat=2, env_kwargs='{"b":1,"a":0.5}')
    assert [(row[0], row[2]) for row in run_plot()[0]] == [
        ("Hopper-v4", "1"),
        ('Hopper-v4 env-kwargs={"a": 0.5, "b": 1} action-repeat=2', "2"),
    ]


def test_a_real_sac_run_is_labelled_as_sac_on_the_unmodified_task(run_plot):
    mbpo.train(make_tiny_args(mbpo, run_dir="runs/sac", real_ratio=1.0, total_timesteps=43))
    assert run_plot()[0][-1][:2] == ["Hopper-v4", "mbpo real-ratio=1.0"]


def test_committed_curves_are_separate_from_local_runs(run_plot):
    write_curve("results/Hopper-v4/mbpo/seed1.csv", [0, 100])
    write_curve("results/Hopper-v4/mbpo/seed2.csv", [0, 100])
    write_run(3, [0, 900], gamma=0.5)
    rows, _ = run_plot("results", "runs", "results/Hopper-v4")
    assert [(row[1], row[2], row[4]) for row in rows] == [
        ("mbpo", "1", "900"),
        ("mbpo (results/Hopper-v4/mbpo)", "2", "100 ± 0"),
    ]


def test_an_interrupted_run_does_not_shorten_the_finished_ones(run_plot):
    write_run(1, [0, 100])
    write_run(2, [0, 100])
    write_run(3, [7])
    write_run(4, [])
    rows, notices = run_plot()
    assert rows[0][2:5] == ["2", "2,000", "100 ± 0"]
    assert "the mean excludes runs/run2/progress.csv, which ends at step 1,000 of 2,000" in notices
    assert "ignoring runs/run3/progress.csv, which has no evaluation" in notices


@pytest.mark.parametrize(("total_timesteps", "notice"), [(9000, "no run is finished"), (2000, "ends at step 2,000")])
def test_unfinished_or_extended_runs_are_averaged_as_far_as_all_go(run_plot, total_timesteps, notice):
    write_run(1, [0, 100], total_timesteps=total_timesteps)
    write_run(2, [0, 100], total_timesteps=total_timesteps)
    write_run(3, [0, 100, 900], total_timesteps=total_timesteps + 1000)
    rows, notices = run_plot()
    assert rows[0][2:5] == ["3", "2,000", "100 ± 0"]
    assert notice in notices


def test_a_partial_last_row_is_dropped_with_a_notice(run_plot):
    path = write_run(1, [0, 100]) / "progress.csv"
    path.write_text(path.read_text() + "3000,12")
    rows, notices = run_plot()
    assert rows[0][3:5] == ["2,000", "100"]
    assert f"{path}, line 4: ignoring the incomplete last row" in notices


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfstep,eval_return\r\n1000,-1.5\r\n2000,250",
        b'"eval_return","step",,\n"2.5E+02","2000.0",,\n,,,\n-1.5, 1000,,\n\n',
        b"step,eval_return\r1000,-1.5\r2000,250\r",
    ],
)
def test_a_csv_saved_by_a_spreadsheet_gives_the_same_curve(content):
    Path("progress.csv").write_bytes(content)
    assert list(read_curve(Path("progress.csv")).items()) == [(1000, -1.5), (2000, 250)]


@pytest.mark.parametrize(
    ("file_name", "content", "cause"),
    [
        ("progress.csv", b"step;eval_return\n1000;1,5\n", "must be comma-separated.*'step;eval_return'"),
        ("progress.csv", "step,eval_return\n".encode("utf-16"), "not a CSV file in UTF-8"),
        ("progress.csv", b'step,eval_return\n1000,"1,5"\n', "line 2: eval_return must be a finite number.*'1,5'"),
        ("progress.csv", b"step,eval_return\n1000,nan\n", "line 2: eval_return must be a finite number"),
        ("progress.csv", b"step,eval_return\n1000,1,5\n", "line 2: expected 2 fields"),
        ("progress.csv", b"step,eval_return\n1.000,1\n", "line 2: step must be an integer"),
        ("progress.csv", b"step,eval_return\n1,1\n1,2\n", "line 3: step 1 occurs twice"),
        ("args.json", b'{"env_id"', "not valid JSON"),
        ("args.json", b"[]", "needs the key env_id"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(run_plot, file_name, content, cause):
    (write_run(1, [0, 1]) / file_name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: runs/run0/{file_name}.*{cause}"):
        run_plot()


def test_invalid_paths_are_named(run_plot):
    with pytest.raises(SystemExit, match="absent is not a directory"):
        run_plot("absent")
    with pytest.raises(SystemExit, match="found no run with an evaluation"):
        run_plot(".")
    with pytest.raises(SystemExit, match=r"curves\.csv needs one of the extensions"):
        run_plot("--output", "curves.csv")
    (write_run(1, [0, 1]) / "args.json").unlink()
    with pytest.raises(SystemExit, match=r"progress\.csv has no args\.json beside it"):
        run_plot()


def test_the_figure_shows_each_run_the_mean_and_the_published_points(draw_plot):
    write_run(1, [0, 100], eval_frequency=3000)
    write_run(2, [10, 300], eval_frequency=3000)
    [axes] = draw_plot().axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[0, 100], [10, 300], [5, 200], [167]]
    assert len(axes.collections) == 0


def test_published_points_extend_to_the_longest_run(draw_plot):
    for seed, returns in enumerate([[0, 1], [0], [0]], start=1):
        write_run(seed, returns, eval_frequency=6000)
    [axes] = draw_plot().axes
    assert get_points(axes)[-1] == [[6000, 167], [10_000, 328]]


def test_a_panel_with_dhmbpo_adds_the_strongest_published_agents(draw_plot):
    write_run(1, [0, 100], eval_frequency=25_000, exp_name="dhmbpo")
    [axes] = draw_plot().axes
    assert get_points(axes)[-2:] == [[[20_000, 2101], [50_000, 3470]], [[50_000, 3231]]]


def test_a_tag_is_drawn_against_steps_or_interpolated_time(draw_plot):
    write_scalars(write_run(1, [0, 1], eval_frequency=3000), {1500: 8, 6000: 2})
    slow_run = write_run(2, [])
    write_curve(slow_run / "progress.csv", [0, 1], eval_frequency=3000, seconds_per_row=3 * 3600)
    write_scalars(slow_run, {1500: 4, 6000: 4})
    [axes] = draw_plot("--metric", "model/holdout_error").axes
    assert get_points(axes) == [[[1500, 8], [6000, 2]], [[1500, 4], [6000, 4]], [[1500, 6], [6000, 3]]]
    [axes] = draw_plot("--metric", "model/holdout_error", "--x-axis", "time").axes
    assert get_points(axes) == [[[0.5, 8], [2, 2]], [[1.5, 4], [6, 4]], [[1, 6], [4, 3]]]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Wall-clock hours", "model/holdout_error")


def test_runs_that_log_at_different_steps_are_averaged_where_they_overlap(draw_plot):
    write_scalars(write_run(1, [0, 1]), {100: 0, 500: 40})
    write_scalars(write_run(2, [0, 1]), {200: 10, 800: 70})
    [axes] = draw_plot("--metric", "model/holdout_error").axes
    assert get_points(axes)[-1] == [[200, 10], [500, 40]]


def test_a_committed_curve_has_only_its_columns(draw_plot, capsys):
    write_curve("runs/Ant-v4/mbpo/seed1.csv", [5, 7], eval_frequency=3000)
    assert get_points(draw_plot("--x-axis", "time").axes[0]) == [[[1, 5], [2, 7]]] * 2
    assert get_points(draw_plot("--metric", "wall_seconds").axes[0])[-1] == [[3000, 3600], [6000, 7200]]
    write_scalars(write_run(1, [0, 1]), {1000: 3})
    assert [axes.get_title() for axes in draw_plot("--metric", "model/holdout_error").axes] == ["Hopper-v4"]
    assert "1 of 2 runs have no model/holdout_error, such as runs/Ant-v4/mbpo/seed1.csv" in capsys.readouterr().err


def test_an_unknown_metric_gets_one_message_with_the_available_ones(run_plot, capsys):
    write_scalars(write_run(1, [0, 1]), {1000: 3})
    write_scalars(write_run(2, [0, 1]), {2500: 3}, tag="dice/loss")
    expected = "error: no run has --metric loss. Available: dice/loss, eval_return, model/holdout_error, wall_seconds"
    with pytest.raises(SystemExit, match=f"^{expected}$"):
        run_plot("--metric", "loss")
    assert capsys.readouterr() == ("", "")
    with pytest.raises(SystemExit, match="dice/loss has no value before a run's last evaluation"):
        run_plot("--metric", "dice/loss")


def test_values_that_a_resume_discarded_are_not_drawn(draw_plot, caplog):
    directory = write_run(1, [0, 1])
    write_scalars(directory, {1: 1, 3: 3, 5: 5}, purge_step=1)
    [path] = directory.glob("events*")
    path.rename(directory / "events.out.tfevents.0")
    write_scalars(directory, {4: 40}, purge_step=3)
    assert get_points(draw_plot("--metric", "model/holdout_error").axes[0])[-1] == [[1, 1], [4, 40]]
    assert caplog.messages == []


@pytest.mark.parametrize(("task_count", "variant_count"), [(1, 1), (1, 30), (4, 6)])
def test_each_legend_is_inside_the_figure_and_outside_all_axes(draw_plot, task_count, variant_count):
    for task_index, variant_index in product(range(task_count), range(variant_count)):
        write_run(1, [0, 1], env_id=f"Task{task_index}-v0", exp_name=f"{'long name ' * 6}{variant_index}")
    figure = draw_plot()
    figure.draw_without_rendering()
    for axes in figure.axes:
        legend_box = axes.get_legend().get_window_extent()
        assert figure.bbox.count_contains(legend_box.corners()) == 4
        assert not legend_box.overlaps(axes.xaxis.label.get_window_extent())
        assert not any(legend_box.overlaps(other_axes.bbox) for other_axes in figure.axes)
        assert axes.bbox.height > 2 * figure.dpi


def test_the_module_creates_the_output_directory_and_keeps_a_label_as_text(tmp_path):
    write_run(1, [0, 1], exp_name=r"_a|$\b$")
    command = [sys.executable, "-m", "p2p_utils.plot", tmp_path / "runs", "--picture", tmp_path / "new/curves.svg"]
    assert r"| _a\|$\b$ | 1 |" in subprocess.check_output(command, cwd=ROOT, text=True)
    assert r"_a|$\b$ (n=1)" in Path("new/curves.svg").read_text()

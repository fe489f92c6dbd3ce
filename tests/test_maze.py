import math
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from matplotlib.image import imread

import maze_uncertainty
from maze_uncertainty import Args, Maze, Region, Transitions, collect_offline_data, get_uncertain_region
from tests.helpers import have_equal_weights, make_tiny_args, read_eval_returns


@pytest.fixture
def maze():
    return Maze(Args.layout, Args.goal)


def train_agent(run_dir, **settings):
    settings = dict(total_timesteps=62, eval_frequency=99) | settings
    return maze_uncertainty.train(make_tiny_args(maze_uncertainty, run_dir=run_dir, **settings))


def test_gymnasium_api(maze):
    check_env(maze, skip_render_check=True)


def test_free_motion_matches_d4rl(maze):
    for velocity, action in np.random.default_rng(0).uniform(-1, 1, (50, 2, 2)) * [[6], [1.5]]:
        obs, reward = maze.simulate(np.array([1.5, 1.5, *velocity]), action)
        expected_velocity = 0.997618 * velocity.clip(-5, 5) + 0.238164 * action.clip(-1, 1)
        assert obs == pytest.approx([*(1.5 + 0.01 * expected_velocity), *expected_velocity], abs=1e-5)
        assert reward == pytest.approx(math.exp(-math.dist(obs[:2], (6, 6))))


def test_walls_block_at_maximum_speed(maze):
    for cell, direction in product(maze.cells, product([-1.0, 0, 1], repeat=2)):
        obs = np.array([*cell, *(5 * np.array(direction))])
        for _ in range(50):
            obs, _ = maze.simulate(obs, np.array(direction))
            assert not maze.walls[round(obs[0]), round(obs[1])]


def test_controller_reaches_every_cell(maze):
    for target in maze.cells:
        obs = np.float32([1, 1, 0, 0])
        distances = maze_uncertainty.compute_distances(target, maze.walls)
        for _ in range(450):
            obs, _ = maze.simulate(obs, maze_uncertainty.get_waypoint_action(obs, distances))
        assert math.dist(obs[:2], target) < 0.5


@pytest.mark.parametrize("layout", ["####/#..#/####", "####\r\n#..#\r\n\r\n####\r\n", " #### #..# ####/"])
def test_layout_separators(layout):
    assert Maze(layout, (1, 2)).goal_distances == {(1, 2): 0, (1, 1): 1}


def test_scenario_regions(maze):
    assert get_uncertain_region(maze, Args()).contains_states(torch.tensor([6.0, 6]))
    assert get_uncertain_region(maze, Args(scenario="on-the-way")) == (2, 3, 4, 5)


@pytest.mark.parametrize("fraction", [0, 0.25, 0.75, 1])
def test_fraction_is_discarded_only_in_region(maze, fraction):
    def is_inside(data):
        positions = torch.stack([data.obs, data.next_obs])[..., :2]
        return ((positions - torch.tensor([3, 4])).abs() < 1.5).all(-1).any(0)

    data = collect_offline_data(maze, Args(offline_steps=3000))
    kept_data = maze_uncertainty.discard_region_transitions(data, Region(2, 3, 4, 5), Args(discard_fraction=fraction))
    assert torch.equal(data.next_obs[:-1], data.obs[1:])
    assert is_inside(data).sum() > 300
    assert is_inside(kept_data).sum() == pytest.approx((1 - fraction) * is_inside(data).sum(), abs=0.5)
    assert torch.equal(kept_data.obs[~is_inside(kept_data)], data.obs[~is_inside(data)])


def test_whole_visits_are_discarded_in_seeded_order():
    steps = torch.arange(200.0)
    states = torch.stack([steps // 5 % 2, torch.zeros(200), steps, steps], 1)  # 20 visits of 6 rows to cell (1, 0)
    data = Transitions(states, states[:, 2:], steps, states.roll(-1, 0), steps < 0)

    def get_discarded_steps(**settings):
        kept_data = maze_uncertainty.discard_region_transitions(data, Region(1, 0, 1, 0), Args(**settings))
        return set(range(200)) - set(kept_data.reward.tolist())

    discarded_steps = get_discarded_steps(discard_fraction=0.5)
    assert list(Counter(step // 10 for step in discarded_steps).values()) == [6] * 10
    assert discarded_steps < get_discarded_steps(discard_fraction=0.75)
    assert discarded_steps != get_discarded_steps(discard_fraction=0.5, seed=2)
    assert len({step // 10 for step in get_discarded_steps(discard_fraction=0.5, discard_visits=False)}) > 15


def test_true_errors_use_simulator(maze):
    data = collect_offline_data(maze, Args(offline_steps=1000))
    outcome = data.outcome + torch.tensor([-1.0, 0, 3, 0, 4])
    errors = maze_uncertainty.compute_true_errors(maze, data.obs, data.action, outcome)
    torch.testing.assert_close(errors, torch.full([1000], 6.0))


def test_discarded_transitions_are_unused(monkeypatch):
    def collect_corrupted_data(maze, args):
        data = collect_offline_data(maze, args)
        is_inside = Region(2, 3, 4, 5).contains_states(data.obs)
        assert is_inside.any()
        for column in data.obs[:, 2:], data.action, data.reward:
            column[is_inside] = math.nan
        return data

    clean_agent = train_agent("clean", scenario="on-the-way", discard_fraction=1)
    monkeypatch.setattr(maze_uncertainty, "collect_offline_data", collect_corrupted_data)
    assert have_equal_weights(clean_agent, train_agent("corrupted", scenario="on-the-way", discard_fraction=1))
    assert Path("clean/rollouts.csv").read_text() == Path("corrupted/rollouts.csv").read_text()


@pytest.mark.maze_figure
def test_evaluation_writes_figure():
    train_agent("run", total_timesteps=41)
    assert imread("run/step41.png").std() > 0


@pytest.mark.slow
def test_methods_differ_only_in_planning():
    baseline = train_agent("mbpo", method="mbpo")
    agent = train_agent("one_candidate", num_candidates=1, eval_frequency=50)  # an additional figure has no effect
    assert have_equal_weights(baseline, agent)
    train_agent("three_candidates", num_candidates=3)
    assert read_eval_returns("mbpo") != read_eval_returns("three_candidates")


def test_offline_run_keeps_data_and_model():
    settings = dict(offline=True, real_ratio=0)
    agents = [train_agent(f"steps{step_count}", total_timesteps=step_count, **settings) for step_count in (41, 62)]
    states = [maze_uncertainty.read_checkpoint(f"steps{step_count}")[1] for step_count in (41, 62)]
    assert not have_equal_weights(*agents)
    for name in "real_buffer", "model":
        torch.testing.assert_close(states[0][name], states[1][name], atol=0, rtol=0)
    assert states[1]["collector"]["actions"] == []

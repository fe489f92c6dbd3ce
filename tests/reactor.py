"""A custom environment with unusual spaces, scales and array handling. Tests also load it as reactor:Reactor-v0."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict


class Reactor(gym.Env):
    """Match a valve in [2, 10] to a demand, which is observed in units of 1e-8 with a pressure in pascals."""

    def __init__(self):
        self.action_space = Box(2.0, 10.0, (1,), np.float64)
        self.obs = {"demand": np.zeros(1), "pressure": np.zeros(1), "serial": np.array([0.1, 7.0])}
        self.observation_space = Dict({name: Box(0, np.inf, x.shape, np.float64) for name, x in self.obs.items()})

    def sample_obs(self):
        self.obs["demand"][:] = np.random.uniform(3, 9) * 1e-8
        self.obs["pressure"][:] = np.random.normal(1e5, 2e4)
        return self.obs

    def reset(self, seed=None, options=None):
        return self.sample_obs(), {}

    def step(self, action):
        assert action in self.action_space
        reward = -abs(action[0] - 1e8 * self.obs["demand"][0])
        return self.sample_obs(), reward, False, False, {}


if __name__ == "reactor":
    gym.register("Reactor-v0", Reactor)

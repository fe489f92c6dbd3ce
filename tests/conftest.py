import importlib.util
import sys

import gymnasium as gym
import pytest
import torch

from tests.helpers import AGENTS, ROOT, SCRIPTS, VARIANTS, StubEnv


@pytest.fixture(params=AGENTS)
def script(request):
    """Each script that accepts any environment."""
    return importlib.import_module(request.param)


@pytest.fixture(params=SCRIPTS)
def any_script(request):
    return importlib.import_module(request.param)


@pytest.fixture(params=VARIANTS)
def variant(request):
    """MBPO and each of its variants."""
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def run_cli(monkeypatch):
    """Return a function that runs a script's command line in this process, uncompiled."""

    def run_main(script, *flags):
        monkeypatch.setattr(sys, "argv", [script.__name__, "--no-compile", *map(str, flags)])
        script.main()

    return run_main


@pytest.fixture
def register_stub_env():
    """Return a function that registers `env` with these constructor arguments, and returns its id."""

    def register_env(max_episode_steps=20, env=StubEnv, **kwargs):
        gym.register("Stub-v0", env, max_episode_steps=max_episode_steps, kwargs=kwargs)
        return "Stub-v0"

    yield register_env
    gym.registry.pop("Stub-v0", None)


@pytest.fixture
def import_script_copy(tmp_path, monkeypatch):
    """Return a function that imports mine.py, a copy of mbpo.py in which `old_text` is replaced."""

    def import_copy(old_text, new_text):
        source = (ROOT / "mbpo.py").read_text()
        assert source.count(old_text) == 1
        (tmp_path / "mine.py").write_text(source.replace(old_text, new_text))
        spec = importlib.util.spec_from_file_location("mine", tmp_path / "mine.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "mine", module)
        spec.loader.exec_module(module)
        return module

    return import_copy

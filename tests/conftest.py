import gc
import importlib.util
import sys
from unittest.mock import MagicMock

import gymnasium as gym
import pytest
import torch

import maze_uncertainty
import mbpo
import tests.fault_envs  # noqa: F401
from tests.helpers import AGENTS, POLICY_SETTINGS, ROOT, SCRIPTS, VARIANTS, StubEnv, make_tiny_args


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow cases, and build all compiled code")


def pytest_collection_modifyitems(config, items):
    """Without --slow, a test with the marker `slow` runs only the cases whose ids are in its `except_for`."""

    def is_quick(item):
        marker = item.get_closest_marker("slow")
        return not marker or any(item.name.endswith(f"[{case}]") for case in marker.kwargs.get("except_for", ()))

    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    gc.freeze()  # later collections skip the imported modules


def pytest_unconfigure():
    gc.unfreeze()  # otherwise Triton reports leaks at exit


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


@pytest.fixture(autouse=True)
def select_compiler_backend(request, monkeypatch):
    """Tracing detects graph breaks and recompilations. Inductor's code generation, ten times slower, is optional."""
    compile_with_options = torch.compile

    def compile_without_codegen(function, options=None, **settings):
        return compile_with_options(function, **settings | dict(backend="eager"))

    has_marker = request.node.get_closest_marker("inductor")
    if not (has_marker or request.config.getoption("--slow") or torch.cuda.is_available()):
        monkeypatch.setattr(torch, "compile", compile_without_codegen)


@pytest.fixture(autouse=True)
def skip_maze_figures(request, monkeypatch):
    """A figure takes longer than the tiny run that it shows, so only tests with the marker draw one."""
    if not request.node.get_closest_marker("maze_figure"):
        figure = MagicMock(**{"subplots.return_value.flat": [MagicMock()] * 6})
        monkeypatch.setattr(maze_uncertainty, "Figure", lambda **settings: figure)
        sample_probes = maze_uncertainty.sample_probes
        monkeypatch.setattr(maze_uncertainty, "sample_probes", lambda *inputs: [x[:50] for x in sample_probes(*inputs)])


@pytest.fixture(scope="session")
def point_run_dir(tmp_path_factory):
    """A run of mbpo.py that has learned Point-v0. Tests must not change it."""
    run_dir = tmp_path_factory.mktemp("point")
    mbpo.train(make_tiny_args(mbpo, "Point-v0", run_dir=run_dir, **POLICY_SETTINGS))
    return run_dir


@pytest.fixture
def shorten_classifier_fit(monkeypatch):
    """For tests of anything but the classifier's accuracy: make a hundredth of its updates."""
    show_progress = mbpo.show_progress

    def skip_updates(iterable=None, desc=None, **settings):
        return show_progress(iterable[::100] if desc == "fitting the classifier" else iterable, desc, **settings)

    monkeypatch.setattr(mbpo, "show_progress", skip_updates)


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

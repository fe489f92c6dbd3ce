import os
import shutil
import subprocess
import sys

import mbpo
from tests.helpers import ROOT, SCRIPTS, make_tiny_flags, read_progress


def test_installed_commands(tmp_path):
    """Every command is installed, and finds an environment's module in the working directory."""
    source_directory = tmp_path / "source"
    site_directory = tmp_path / "site"
    working_directory = tmp_path / "work"
    source_directory.mkdir()
    working_directory.mkdir()
    for filename in [*(f"{name}.py" for name in SCRIPTS), "pyproject.toml", "README.md", "LICENSE"]:
        shutil.copy(ROOT / filename, source_directory)
    shutil.copytree(ROOT / "p2p_utils", source_directory / "p2p_utils")
    pip_install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip_install, "--target", site_directory, source_directory], check=True)
    expected_commands = [*(name.replace("_", "-") for name in SCRIPTS), "p2p-diagnose", "p2p-plot", "p2p-sweep"]
    assert sorted(os.listdir(site_directory / "bin")) == sorted(expected_commands)
    for name in SCRIPTS:
        assert f"from {name} import main" in (site_directory / "bin" / name.replace("_", "-")).read_text()

    shutil.copy(ROOT / "tests/reactor.py", working_directory)
    environment = os.environ | {"PYTHONPATH": str(site_directory)}

    def run_command(name, *flags):
        argv = [site_directory / "bin" / name, *flags]
        result = subprocess.run(argv, cwd=working_directory, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run_command("mbpo", "--env-id", "reactor:Reactor-v0", *make_tiny_flags(mbpo, max_episode_steps=9))
    assert sorted(os.listdir(working_directory)) == ["reactor.py", "runs"]
    assert len(read_progress(*working_directory.glob("runs/reactor_Reactor-v0__mbpo__*"))) == 2
    assert "reactor:Reactor-v0" in run_command("p2p-plot", "runs")
    assert "Open-loop error" in run_command("p2p-diagnose", "runs", "--env-id", "reactor:Reactor-v0", "--steps", "20")
    assert "--grid" in run_command("p2p-sweep", "--help")

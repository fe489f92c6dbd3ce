"""Each script is self-contained, and its common definitions are identical to their sources."""

import ast
import difflib
import shutil
import sys
import tomllib
from dataclasses import asdict, fields
from itertools import product
from pathlib import Path

import pytest

import mbpo
from tests.helpers import ROOT, SCRIPTS, read_files
from tools import sync


def read_source(script):
    return (ROOT / f"{script.__name__}.py").read_text()


def test_common_definitions_are_identical(any_script):
    source = read_source(any_script)
    expected = sync.sync_definitions(source, sync.read_sources(), any_script.__name__)
    diff = "\n".join(difflib.unified_diff(source.splitlines(), expected.splitlines(), lineterm=""))
    assert not diff, f"{any_script.__name__}.py differs from its sources. Run `make sync`.\n{diff}"


def test_sync_copies_only_common_definitions():
    source = "# new\nA: int = 1\n\n@new\ndef f():\n    a\n    b\n\ndef train(): new\ndef unused(): pass\n"
    script = "import x\n\n# old\nA = 2\n\nB = 3\n\ndef f(): old\n\ndef train(): own\n"
    expected = "import x\n\n# new\nA: int = 1\n\nB = 3\n\n@new\ndef f():\n    a\n    b\n\ndef train(): own\n"
    assert sync.sync_definitions(script, source, "mbpo") == expected


def test_sync_omits_listed_members():
    expected = "class SAC:\n    def __init__(self):\n        self.x = 2\n"
    source = expected + "        self.policies = 1\n\n    @decorator\n    def act(self):\n        pass\n"
    assert sync.sync_definitions("class SAC: pass\n", source, "cem_planner") == expected


def test_mbpo_stays_short():
    source = read_source(mbpo)
    spans = sync.find_definitions(source)
    assert spans["EnsembleMLP"].start < 310
    assert spans["train"].stop <= 800
    assert len(source.splitlines()) <= 1450


def test_definitions_have_the_order_of_mbpo(any_script):
    names, expected = (list(sync.find_definitions(read_source(script))) for script in (any_script, mbpo))
    assert [name for name in names if name in expected] == [name for name in expected if name in names]


def test_sync_ignores_user_copy(tmp_path):
    for filename in ["pyproject.toml", *(f"{name}.py" for name in SCRIPTS)]:
        shutil.copy(ROOT / filename, tmp_path)
    source = Path("p2p_rl.py").read_text()
    edited_source = source.replace("clamp(-20, 2)", "clamp(-5, 2)")
    assert edited_source != source
    Path("mine.py").write_text(edited_source)
    expected_files = read_files(tmp_path)
    Path("p2p_rl.py").write_text(edited_source)
    sync.main(tmp_path)
    assert read_files(tmp_path) == expected_files  # p2p_rl.py is restored, and mine.py keeps the same edit


@pytest.mark.parametrize("variant", ["p2p_mpc", "p2p_rl"], indirect=True)
def test_variant_keeps_mbpo_defaults_and_presets(variant):
    for env_id, paper in product(["Pendulum-v1", *(f"{task}-v5" for task in mbpo.PRESETS)], (False, True)):
        flags = asdict(variant.preset(env_id, exp_name="", paper=paper))
        expected = asdict(mbpo.preset(env_id, exp_name="", paper=paper))
        assert {name: flags[name] for name in expected} == expected


def test_common_flags_have_identical_bounds(script):
    """Args is not synchronised, and the bounds of the common flags are tested only on mbpo.py."""
    annotations = {field.name: repr(field.type) for field in fields(script.Args)}
    expected = {field.name: repr(field.type) for field in fields(mbpo.Args) if field.name in annotations}
    assert {name: annotations[name] for name in expected} == expected


def test_no_unused_definitions(any_script):
    source = read_source(any_script)
    nodes = ast.walk(ast.parse(source))
    used_names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    assert sync.find_definitions(source).keys() - used_names == set()


def test_imports_are_declared(any_script):
    source = read_source(any_script)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    header = tomllib.loads(source.split("# ///")[1].removeprefix(" script").replace("\n# ", "\n"))
    assert set(header["dependencies"]) <= set(project["dependencies"])
    assert header["requires-python"] == project["requires-python"]
    requirements = header["dependencies"] + project["optional-dependencies"]["track"]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", node.names[0].name).split(".")[0]
            is_declared = any(requirement.startswith(package) for requirement in requirements)
            assert is_declared or package in sys.stdlib_module_names, package

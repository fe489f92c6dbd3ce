"""Copy the definitions that the project's scripts have in common from mbpo.py to the others.

python tools/sync.py
"""

import ast
import tomllib
from collections.abc import Collection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PER_SCRIPT_NAMES = {"Args", "PRESETS", "PAPER_SETTINGS", "PAPER_PRESETS", "build_networks", "train"}
# The maze has one environment, which never terminates, so it has shorter versions of these.
OWN_NAMES = {"maze_uncertainty": {"NormalizedEnv", "make_env", "apply_terminations"}}
# The methods and attributes of a common class that a script does not use, and so omits.
OMITTED_MEMBERS = {
    "cem_planner": {
        "SAC": {"policies", "act", "make_eval_policy"},
        "EnsembleDynamics": {"forward_random_elite", "predict_outcome", "sample_outcome"},
    },
    "dhmbpo": {"SAC": {"compiled_update_critics", "compiled_update_actor", "update_critics", "update_actor", "update"}},
}
SOURCE_SCRIPTS = ("mbpo.py", "p2p_mpc.py")  # the second defines what only the Plan To Predict scripts share


def list_scripts(root: Path = ROOT) -> list[str]:
    """Return the module names in pyproject.toml. Any other file in `root`, such as a user's copy, is not a script."""
    return tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["py-modules"]


def find_definitions(source: str) -> dict[str, slice]:
    """Return the lines of each top-level function, class and constant, with the decorators and comments above it."""
    lines = source.splitlines()
    spans = {}
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                start = min(part.lineno for part in (node, *node.decorator_list)) - 1
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                start = node.lineno - 1
            case _:
                continue
        while start and lines[start - 1].startswith("#"):
            start -= 1
        spans[name] = slice(start, node.end_lineno)
    return spans


def remove_members(definition: str, names: Collection[str]) -> str:
    """Return the class `definition` without these methods, and without the assignments to these attributes."""
    omitted_lines: set[int] = set()
    for node in ast.walk(ast.parse(definition)):
        match node:
            case ast.FunctionDef(name=name, end_lineno=int(end)) if name in names:
                start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                omitted_lines.update(range(start - 1, end + 1))  # with the blank line above
            case ast.Assign(targets=[ast.Attribute(attr=name)], end_lineno=int(end)) if name in names:
                omitted_lines.update(range(node.lineno, end + 1))
    lines = enumerate(definition.splitlines(keepends=True), start=1)
    return "".join(line for number, line in lines if number not in omitted_lines)


def sync_definitions(script: str, source: str, script_name: str) -> str:
    """Return `script` with the text of `source` for each name that both define."""
    lines = script.splitlines(keepends=True)
    source_lines = source.splitlines(keepends=True)
    source_spans = find_definitions(source)
    common_names = source_spans.keys() - PER_SCRIPT_NAMES - OWN_NAMES.get(script_name, set())
    for name, span in reversed(find_definitions(script).items()):  # last first, so that earlier spans remain valid
        if name in common_names:
            omitted_members = OMITTED_MEMBERS.get(script_name, {}).get(name, ())
            lines[span] = [remove_members("".join(source_lines[source_spans[name]]), omitted_members)]
    return "".join(lines)


def read_sources(root: Path = ROOT) -> str:
    """Concatenate SOURCE_SCRIPTS with mbpo.py last, as the last definition of a name takes precedence."""
    return "".join((root / name).read_text(encoding="utf-8") for name in reversed(SOURCE_SCRIPTS))


def main(root: Path = ROOT) -> None:
    source = read_sources(root)
    for name in list_scripts(root):
        path = root / f"{name}.py"
        script = path.read_text(encoding="utf-8")
        if (updated := sync_definitions(script, source, name)) != script:
            path.write_text(updated, encoding="utf-8")
            print(f"updated {path.name}")


if __name__ == "__main__":
    main()

"""Locate a script and read its flags from its source, because importing it takes seconds."""

import ast
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from p2p_utils.errors import UsageError


def find_script(name: str | Path) -> Path:
    """`name` is a path, or the name of an installed module or of its command (`p2p_mpc`, `p2p-mpc`)."""
    module_name = str(name).replace("-", "_")
    if module_name.isidentifier():
        spec = find_spec(module_name)
        if spec is None or spec.origin is None or not spec.origin.endswith(".py"):
            raise UsageError(f"no script named {name} is installed: for a file, give its path, such as {name}.py")
        return Path(spec.origin)
    if not Path(name).is_file():
        raise UsageError(f"the script {name} does not exist")
    return Path(name).absolute()


@dataclass(frozen=True)
class ArgsField:
    annotation: str
    default: object
    """None unless the default is a literal constant"""

    @property
    def is_flag(self) -> bool:
        return "Suppress[" not in self.annotation


def read_args_fields(script: Path) -> dict[str, ArgsField]:
    """The fields of the script's `Args` dataclass, by flag name without the leading dashes."""
    try:
        module = ast.parse(script.read_bytes(), script)
    except SyntaxError as error:
        raise UsageError(f"{script}, line {error.lineno}: {error.msg}") from error
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == "Args":
            return {
                ast.unparse(statement.target).replace("_", "-"): ArgsField(
                    annotation=ast.unparse(statement.annotation),
                    default=statement.value.value if isinstance(statement.value, ast.Constant) else None,
                )
                for statement in node.body
                if isinstance(statement, ast.AnnAssign)
            }
    raise UsageError(f"{script} does not define its flags in a module-level dataclass named Args")


def read_flag_names(script: Path) -> set[str]:
    return {name for name, field in read_args_fields(script).items() if field.is_flag}


def get_flag_name(token: str) -> str:
    """`--no-cuda` gives `cuda`, and `--batch_size=64` gives `batch-size`."""
    return token.partition("=")[0].replace("_", "-").removeprefix("--").removeprefix("no-")


def group_flags(tokens: list[str]) -> dict[str, list[str]]:
    """Each flag's tokens, its values included, by flag name. Of a repeated flag, the last occurrence counts."""
    groups: dict[str, list[str]] = {}
    group = None
    for token in tokens:
        if token.startswith("--"):
            group = [token]
            groups[get_flag_name(token)] = group
        elif group is None:
            raise UsageError(f"expected a flag that starts with --, but got {token!r}")
        else:
            group.append(token)
    return groups


def join_flags(groups: dict[str, list[str]]) -> list[str]:
    return [token for group in groups.values() for token in group]

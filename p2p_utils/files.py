"""Find the commands' input files, and write their figures."""

from collections.abc import Iterator, Sequence
from fnmatch import filter as filter_names
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from p2p_utils.errors import UsageError, print_notice


def walk_files(directory: Path, pattern: str) -> Iterator[Path]:
    """Search recursively and follow symlinks. Each directory is visited once, so that a cycle ends."""
    visited_directories = set()
    for parent, directory_names, filenames in directory.walk(follow_symlinks=True):
        if parent.resolve() in visited_directories:
            directory_names.clear()
            continue
        visited_directories.add(parent.resolve())
        directory_names.sort()
        yield from (parent / filename for filename in filter_names(filenames, pattern))


def find_files(directories: Sequence[Path], pattern: str) -> list[Path]:
    """Return each file under `directories` whose name matches `pattern`, once."""
    paths: dict[Path, Path] = {}
    for directory in directories:
        if not directory.is_dir():
            raise UsageError(f"{directory} is not a directory")
        for path in sorted(walk_files(directory, pattern)):
            paths.setdefault(path.resolve(), path)
    return list(paths.values())


def check_figure_path(path: Path) -> None:
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise UsageError(f"--output {path} needs one of the extensions {', '.join(formats)}")


def save_figure(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
    print_notice(f"Saved {path}.")

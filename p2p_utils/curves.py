"""Read a learning curve from a progress.csv, as a script writes it or as a spreadsheet saves it."""

import csv
import io
import math
import re
from pathlib import Path

from p2p_utils.errors import UsageError, print_notice

type Curve = dict[int, float]
"""a value, by default the evaluation return, at each environment step, in increasing order of step"""

RETURN_COLUMN = "eval_return"


def read_rows(path: Path, warn: bool = False) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """Return the header, and the other rows with their line numbers.

    A last row that a killed run wrote only in part is dropped, with a notice if `warn` is set.
    """
    try:
        text = path.read_text("utf-8-sig")
        reader = csv.reader(io.StringIO(text), strict=True)
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UsageError(f"{path} is not a CSV file in UTF-8: {error}") from error
    if not rows:
        return [], []
    _, header = rows.pop(0)
    if rows and not text.endswith("\n") and len(rows[-1][1]) < len(header):
        line_number, _ = rows.pop()
        if warn:
            print_notice(f"warning: {path}, line {line_number}: ignoring the incomplete last row")
    return header, rows


def read_curve(path: Path, warn: bool = False, column: str = RETURN_COLUMN) -> Curve:
    header, rows = read_rows(path, warn)
    if header and (header.count("step") != 1 or header.count(column) != 1):
        raise UsageError(
            f"{path}: the first row must be comma-separated and name the columns step and {column} once each, "
            f"but is {','.join(header)!r}"
        )
    curve: Curve = {}
    for line_number, row in rows:
        location = f"{path}, line {line_number}"
        if len(row) != len(header):
            raise UsageError(f"{location}: expected {len(header)} fields, as in the header, but found {len(row)}")
        step = parse_step(row[header.index("step")], location)
        if step in curve:
            raise UsageError(f"{location}: step {step} occurs twice")
        curve[step] = parse_value(row[header.index(column)], column, location)
    return dict(sorted(curve.items()))


def parse_step(text: str, location: str) -> int:
    # 1.000 is rejected: it is 1 or 1000, depending on the locale.
    if not re.fullmatch(r"\d+(\.00?)?", text):
        raise UsageError(f"{location}: step must be an integer without separators, but is {text!r}")
    return int(float(text))


def parse_value(text: str, column: str, location: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UsageError(f"{location}: {column} must be a finite number, such as -1234.5, but is {text!r}")
    return value

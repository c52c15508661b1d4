"""Tables as CSV, Markdown and LaTeX. Whatever a name holds, it stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # which a row's \\ would take as its own
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "−": "$-$",
    "\N{EN DASH}": "--",
}


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int = 1  # columns of words; the others hold numbers


def as_markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(cell)) for cell in cells)
        return f"| {' | '.join(escaped)} |\n"

    rule = "|" + "---|" * table.left + "--:|" * (len(table.headers) - table.left) + "\n"
    return line(table.headers) + rule + "".join(map(line, table.rows))


def as_latex(table: Table) -> str:
    """Format a table for LaTeX with the package booktabs."""

    def line(cells: Sequence[str]) -> str:
        return " & ".join(_one_line(cell).translate(str.maketrans(LATEX)) for cell in cells) + r" \\"

    columns = "l" * table.left + "r" * (len(table.headers) - table.left)
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(table.headers), r"\midrule", *map(line, table.rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format rows as CSV. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it."""

    def cell(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value

    headers, text = list(dict.fromkeys(key for row in rows for key in row)), io.StringIO()
    lines: list[list[Any]] = [headers, *([row.get(key) for key in headers] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(cell, line) for line in lines)
    return text.getvalue()


def _one_line(text: str) -> str:
    return " ".join(text.split())

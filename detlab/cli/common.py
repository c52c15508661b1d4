"""What every command shares: plug-ins, and a result as tables or as JSON."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cyclopts import Parameter
from rich import box
from rich.console import Console
from rich.table import Column, Table

from detlab.utils.files import to_json

Result = TypeVar("Result")
output = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)


@Parameter(name="*", group="Every command")
@dataclass(frozen=True)
class Common:
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""
    plugin: tuple[Path, ...] = ()
    """A Python file that registers activations or blocks. May be repeated."""

    def run(self, work: Callable[[], Result], show: Callable[[Result], None] | None) -> Result:
        """Do a command's work, and print its result unless `show` is None."""
        with redirect_stdout(sys.stderr):
            if self.plugin:
                from detlab.models.plugins import load_plugins

                load_plugins(self.plugin)
            result = work()
        if show and self.json:
            print(json.dumps(json.loads(to_json(result)), indent=2))  # in ASCII, which any encoding carries
        elif show:
            show(result)
        return result


COMMON = Common()


def table(*headers: str, left: int = 1) -> Table:
    """A table whose columns after the first `left` hold numbers."""
    columns = (Column(header, justify="left" if index < left else "right") for index, header in enumerate(headers))
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def points(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"

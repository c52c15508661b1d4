"""What every command shares: options from a function's signature, plug-ins, and a result as tables or as JSON."""

import inspect
import json
import sys
from collections.abc import Callable, Collection
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args

from cyclopts import Parameter
from rich import box
from rich.console import Console
from rich.table import Column, Table

from detlab.utils.files import to_json

Result = TypeVar("Result")
ALIASES = {
    "model": "--cfg",
    "imgsz": ("--img", "--img-size"),
    "batch": "--batch-size",
    "conf": "--conf-thres",
    "iou": "--iou-thres",
    "max_detections": "--max-det",
    "int8": "--int8",  # which would otherwise be spelt --int-8
}
output = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)


@Parameter(name="*", group="Every command")
@dataclass(frozen=True)
class Common:
    json: bool = False
    """Print one JSON object on standard output, and nothing else there."""
    plugin: tuple[Path, ...] = ()
    """A Python file that registers activations, blocks, losses, optimizers or targets. May be repeated."""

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


def command(
    function: Callable[..., Result],
    show: Callable[[Result], None],
    positional: str = "",
    omit: Collection[str] = (),
    options: Any = None,
) -> Callable[..., None]:
    """Make a command of a public function, whose signature and docstring declare its options.

    Of a union, an option takes Path or else the first type, and `**options` stands for the dataclass `options`.
    """

    def run(*values: Any, common: Common = COMMON, options: Any = options, **keywords: Any) -> None:
        common.run(lambda: function(*values, **keywords, **(options.given() if options else {})), show)

    def option(declared: inspect.Parameter) -> inspect.Parameter:
        if declared.kind is declared.VAR_KEYWORD:
            return shared["options"].replace(annotation=type(options))
        types = get_args(declared.annotation) if isinstance(declared.annotation, UnionType) else [declared.annotation]
        hint = Path if Path in types else types[0]
        if declared.default is None:
            hint |= None
        return declared.replace(
            kind=declared.POSITIONAL_ONLY if declared.name == positional else declared.KEYWORD_ONLY,
            annotation=Annotated[hint, Parameter(alias=ALIASES.get(declared.name), consume_multiple=True)],
        )

    shared = inspect.signature(run).parameters
    own = [option(each) for each in inspect.signature(function).parameters.values() if each.name not in omit]
    run.__signature__ = inspect.Signature([*own, shared["common"]])  # type: ignore[attr-defined]
    run.__annotations__, run.__doc__ = (
        {each.name: each.annotation for each in (*own, shared["common"])},
        function.__doc__,
    )
    return run


def table(*headers: str, left: int = 1) -> Table:
    """Make a table whose columns after the first `left` hold numbers."""
    columns = (Column(header, justify="left" if index < left else "right") for index, header in enumerate(headers))
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def points(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"

"""`detlab predict`."""

import inspect
import sys
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from detlab.api import prediction
from detlab.cli.common import COMMON, Common, command, output, table

MOST_CLASSES = 20


def predict(
    *,
    source: Annotated[list[Path], Parameter(consume_multiple=True)],
    classes: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    no_pictures: Annotated[bool, Parameter(help="Write no annotated pictures or videos.")] = False,
    common: Common = COMMON,
    **options: Any,
) -> int:
    def work() -> dict[str, Any]:
        out = options.pop("out", None) or True
        options.update(source=source, classes=classes, pictures=not no_pictures, keep=common.json)
        result = prediction.predict(out=out, **options)
        return vars(result) | {"predictions": [each.record() for each in result.predictions]}

    if unreadable := common.run(work, print_result)["unreadable"]:
        print(f"Error: {len(unreadable):,} of the files could not be read; each is named above.", file=sys.stderr)
    return 2 if unreadable else 0


def print_result(result: dict[str, Any]) -> None:
    objects, counts = table("Class", "Objects"), list(result["objects"].items())
    for name, count in counts[:MOST_CLASSES]:
        objects.add_row(name, f"{count:,}")
    if others := counts[MOST_CLASSES:]:
        objects.add_row(f"{len(others):,} more", f"{sum(count for _, count in others):,}")
    output.print("", objects if counts else "Nothing was found. A lower --conf finds more.", "")
    output.print(
        f"Images: {result['images']:,} in {result['seconds']:,.1f} s. Results: {result['out']}", soft_wrap=True
    )


# The options are those of `detlab.predict`, apart from the ones that the function above declares.
_options = dict(inspect.signature(command(prediction.predict, print, omit=("pictures", "keep"))).parameters)
_options |= {name: each for name, each in inspect.signature(predict).parameters.items() if name != "options"}
predict.__signature__ = inspect.Signature(list(_options.values()))  # type: ignore[attr-defined]
predict.__annotations__ = {name: each.annotation for name, each in _options.items()}
predict.__doc__ = prediction.predict.__doc__

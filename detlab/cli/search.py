"""`detlab search`."""

from functools import wraps
from typing import TYPE_CHECKING, Any

import psutil

from detlab.api import searching
from detlab.cli.common import command, output, table
from detlab.cli.options import TRAIN_OPTIONS
from detlab.cli.train import print_deployed

if TYPE_CHECKING:
    from detlab.mixes.records import SearchResult


def print_search(result: "SearchResult") -> None:
    from detlab.mixes.report import mix_rows

    headers, *rows = mix_rows(result)
    mixes = table(*headers, left=2)
    for row in rows:
        mixes.add_row(*row)
    output.print(f"\nOn {result.choosing_images} training images, which the final figures do not use:", mixes, "")
    print_deployed(result.deployed)
    output.print(result.conclusion, style="bold", soft_wrap=True)
    output.print(
        f"--act {result.act}", f"Weights: {result.weights}", f"Report: {result.report}", sep="\n", soft_wrap=True
    )


@wraps(searching.search)
def _timed_from_launch(**options: Any) -> "SearchResult":
    return searching.search(started=psutil.Process().create_time(), **options)


search = command(_timed_from_launch, print_search, omit=("config", "set", "started"), options=TRAIN_OPTIONS)

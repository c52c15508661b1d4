"""`detlab activations`."""

from pathlib import Path
from typing import TYPE_CHECKING

from detlab.cli.common import COMMON, Common, output, table

if TYPE_CHECKING:
    from detlab.models.curves import ActivationList


def activations(*names: str, plot: Path | None = None, common: Common = COMMON) -> None:
    """List the activations, and plot each with its derivative.

    Args:
        names: Only these, as in silu 'leaky_relu(0.2)'.
        plot: A .png, .svg or .pdf file for the curves.
    """
    from detlab.models.curves import list_activations

    common.run(lambda: list_activations(names, plot=plot), _print_listing)


def _print_listing(listing: "ActivationList") -> None:
    rows = table("Name", "Arguments", "Definition", left=3)
    for entry in listing.activations:
        arguments = (name if value is None else f"{name}={value}" for name, value in entry.arguments.items())
        rows.add_row(entry.name, ", ".join(arguments), entry.definition)
    output.print(rows)
    if listing.plot:
        output.print(f"\nThe curves are in {listing.plot}.")

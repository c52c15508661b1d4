"""`detlab model`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from detlab.cli.common import ALIASES, COMMON, Common, output, table

if TYPE_CHECKING:
    from detlab.models.summary import Summary


def model(
    name_or_file: Annotated[str, Parameter(alias=("--model", "--cfg"))],
    *,
    scale: str | None = None,
    act: str | None = None,
    nc: int | None = None,
    imgsz: Annotated[int, Parameter(alias=ALIASES["imgsz"])] = 640,
    sites: bool = False,
    save: Path | None = None,
    common: Common = COMMON,
) -> None:
    """Show a model's layers, shapes, parameters, GFLOPs and activations.

    Args:
        name_or_file: A shipped name (yolov8n), a model YAML in any of the three dialects, or a weights file.
        scale: The model's scale, where its name does not say.
        act: The activation: hardswish, 'leaky_relu(0.2)', or a list such as silu,backbone=relu.
        nc: The number of classes.
        imgsz: The side of the image that shapes and GFLOPs are given for.
        sites: List every activation site by name.
        save: Write the network, as it was resolved, to this YAML file in detlab's format.
    """
    from detlab.models.summary import inspect_model

    common.run(
        lambda: inspect_model(name_or_file, scale=scale, act=act, nc=nc, imgsz=imgsz, save=save),
        lambda summary: _print_summary(summary, sites),
    )


def _print_summary(summary: "Summary", sites: bool) -> None:
    layers = table("Layer", "Region", "Name", "Block", "From", "Activations", "Output", "Parameters", left=6)
    for layer in summary.layers:
        inputs = "" if layer.inputs == (layer.index - 1,) else ", ".join(map(str, layer.inputs))
        place = str(layer.index), layer.region, layer.name, layer.block, inputs
        shape = " × ".join(map(str, layer.shape or ()))
        layers.add_row(*place, _counts(Counter(layer.activations.values())), shape, f"{layer.parameters:,}")
    output.print(layers, "")
    if sites:
        names = table("Site", "Activation", left=2)
        for site in (site for layer in summary.layers for site in layer.activations.items()):
            names.add_row(*site)
        output.print(names, "")
    output.print(
        f"{summary.model} with {summary.classes} classes: {summary.parameters:,} parameters, "
        f"{summary.gflops:.1f} GFLOPs at {summary.imgsz} px. Sites: {_counts(summary.sites) or 'none'}."
    )


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())

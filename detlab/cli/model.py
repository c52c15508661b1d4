"""`detlab model`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from detlab.cli.common import ALIASES, COMMON, Common, output, table

if TYPE_CHECKING:
    from detlab.api.inspecting import ModelReport
    from detlab.deploy.pricing import TargetCost


def model(
    name_or_file: Annotated[str, Parameter(alias=("--model", "--cfg"))],
    *,
    scale: str | None = None,
    act: str | None = None,
    nc: int | None = None,
    imgsz: Annotated[int | None, Parameter(alias=ALIASES["imgsz"])] = None,
    target: str | None = None,
    int8: Annotated[bool, Parameter(alias=ALIASES["int8"])] = False,
    sites: bool = False,
    save: Path | None = None,
    common: Common = COMMON,
) -> None:
    """Show a model's layers, shapes, parameters, GFLOPs and activations, and its cost on a target.

    Args:
        name_or_file: A shipped name (yolov8n), a model YAML in any of the three dialects, or a weights file.
        scale: The model's scale, where its name does not say.
        act: The activation: hardswish, 'leaky_relu(0.2)', or a list such as silu,backbone=relu.
        nc: The number of classes.
        imgsz: The side of the image that shapes, GFLOPs and the cost are given for (640, or on a target the weights').
        target: Give the cost on onnxruntime, openvino, litert, ncnn, an NPU such as ethos-u55-256, or your own board.
        int8: Price it in INT8 on onnxruntime or openvino. LiteRT and the NPUs always are.
        sites: List every activation site by name.
        save: Write the network, as it was resolved, to this YAML file in detlab's format.
    """
    from detlab.api.inspecting import describe_model

    common.run(
        lambda: describe_model(
            name_or_file, scale=scale, act=act, nc=nc, imgsz=imgsz, target=target, int8=int8, save=save
        ),
        lambda summary: _print_summary(summary, sites),
    )


def _print_summary(summary: "ModelReport", sites: bool) -> None:
    cycles = summary.cost.cycles_by_layer if summary.cost else {}
    titles = "Layer", "Region", "Name", "Block", "From", "Activations", "Output", "Parameters"
    layers = table(*titles, *(["Estimated cycles"] if cycles else []), left=6)
    for layer in summary.layers:
        inputs = "" if layer.inputs == (layer.index - 1,) else ", ".join(map(str, layer.inputs))
        place = str(layer.index), layer.region, layer.name, layer.block, inputs
        shape = " × ".join(map(str, layer.shape or ()))
        figures = [layer.parameters, cycles.get(layer.index, 0)] if cycles else [layer.parameters]
        layers.add_row(*place, _counts(Counter(layer.activations.values())), shape, *(f"{n:,}" for n in figures))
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
    if summary.cost:
        _print_cost(summary.cost)


def _print_cost(cost: "TargetCost") -> None:
    time = f"{cost.cycles:,} cycles, by Vela's estimate" if cost.estimated else f"{cost.latency_ms:.2f} ms, measured"
    output.print(
        f"On {cost.target} in {'INT8' if cost.int8 else 'fp32'}, an image needs {time}. The model takes "
        f"{cost.weight_bytes / 1e6:.2f} MB, and its feature maps about {cost.working_bytes / 1e6:.2f} MB."
    )
    left_out = " The estimate leaves their time out." if cost.estimated and cost.fallbacks else ""
    output.print(f"Operators that fall back: {_counts(cost.fallbacks) or 'none'}.{left_out}")


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())

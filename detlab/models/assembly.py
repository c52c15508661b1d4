"""From a spec's layers to modules, with the checks that refuse a network before it costs time or memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from detlab.models.blocks.registry import BLOCKS, Feature
from detlab.models.heads.base import Head
from detlab.models.registry import call
from detlab.models.sites import FUNCTIONS, Site
from detlab.models.spec import IMAGE, Layer, ModelSpec
from detlab.utils.console import log
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import torch_seeded

LIMITS = {"parameters": 500_000_000, "modules": 20_000, "values in the layers' outputs at 640 px": 1_000_000_000}
MAX_STRIDE = 256


def build_layers(spec: ModelSpec, seed: int) -> tuple[nn.ModuleList, list[Feature]]:
    """Build a module for each layer, with its sites still empty, and describe each one's output."""
    with torch.device("meta"):
        _build(spec, seed)
    return _build(spec, seed)


@torch.no_grad()
def check_shapes(spec: ModelSpec, modules: nn.ModuleList, features: list[Feature], side: int) -> None:
    """Run a blank image of `side` pixels through the layers, to see that each gives what the next was built for.

    The sites are still empty, so an activation that runs is one that no rule can reach, and gets a warning.
    """
    if side > 4 * MAX_STRIDE:
        raise DetlabError(f"{spec.source}: its strides only fit images in steps of {side:,} px. Use powers of two.")
    outputs = {IMAGE: torch.zeros(1, spec.channels, side, side)}
    modules.eval()
    for layer, module, feature in zip(spec.layers, modules, features, strict=True):
        with blaming(spec, layer):
            inputs = [outputs[source] for source in layer.inputs]
            with _FixedActivations() as fixed:
                outputs[layer.index] = output = module(inputs if layer.takes_list else inputs[0])
            if fixed.names:
                log.warning(
                    f"{spec.source}, {layer}: its code runs {', '.join(sorted(fixed.names))}, which --act cannot "
                    "change. Make each a site with `activation(channels)`."
                )
            if not (isinstance(output, Tensor) or feature.levels or layer.region == "head"):
                raise ValueError(f"it gives a {type(output).__name__}, not a tensor")
            if isinstance(output, Tensor) and output.shape[1] != feature.channels:
                raise ValueError(f"it gives {output.shape[1]} channels, where its arguments say {feature.channels}")
            if layer.region == "head":
                for x, level in zip(inputs, (features[source] for source in layer.inputs), strict=True):
                    if x.shape[2:] != (side / level.stride,) * 2:
                        raise ValueError(
                            f"{level.source} gives {list(x.shape[2:])} cells for {side} px, which is not the stride "
                            f"{level.stride:g}; check the kernels and the padding up to there"
                        )
    modules.train()


class _FixedActivations(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := function.__name__.rstrip("_")) in FUNCTIONS:
            self.names.add(name)
        return function(*args, **(kwargs or {}))


@contextmanager
def blaming(spec: ModelSpec, layer: Layer) -> Iterator[None]:
    """Turn whatever a block refuses or fails at into a message that names the layer."""
    try:
        yield
    except Exception as error:  # a user's own block can raise anything
        message = str(error) if isinstance(error, DetlabError | ValueError) else f"{type(error).__name__}: {error}"
        raise DetlabError(f"{spec.source}, {layer}: {message}{'' if message.endswith(('.', '?')) else '.'}") from error


def _build(spec: ModelSpec, seed: int) -> tuple[nn.ModuleList, list[Feature]]:
    modules = nn.ModuleList()
    features = {IMAGE: Feature(spec.channels, 1, "the image")}
    totals = dict.fromkeys(LIMITS, 0.0)
    for layer in spec.layers:
        inputs, stack = [features[source] for source in layer.inputs], []
        with blaming(spec, layer), torch_seeded(seed, layer.index):
            for _ in range(layer.stacked):
                module, output = _build_block(layer, inputs, spec.classes)
                _count(module, output, totals)
                stack.append(module)
                inputs = [output]
        modules.append(nn.Sequential(*stack) if layer.stacked > 1 else module)
        features[layer.index] = output
    return modules, [features[layer.index] for layer in spec.layers]


def _build_block(layer: Layer, inputs: list[Feature], classes: int) -> tuple[nn.Module, Feature]:
    last, arguments = inputs[-1], layer.arguments
    if layer.block != "Level" and (backbone := next((feature for feature in inputs if feature.levels), None)):
        raise ValueError(f"{backbone.source} gives several feature maps; pick one with a Level layer")
    module = call(
        BLOCKS[layer.block], arguments, channels=last.channels, inputs=inputs, classes=classes, activation=Site
    )
    if not isinstance(module, nn.Module):
        raise ValueError(f"it must give an nn.Module, not {type(module).__name__}")
    if isinstance(module, Head) != (layer.region == "head") or (layer.region == "head" and IMAGE in layer.inputs):
        raise ValueError("`head` must be a detection head that reads other layers, and no other layer may be one")

    output = getattr(module, "output", (arguments.get("out", last.channels), arguments.get("stride", 1)))
    several = isinstance(output, list)
    levels = [Feature(out, last.stride * stride, str(layer)) for out, stride in (output if several else [output])]
    if not 1 <= levels[-1].stride <= MAX_STRIDE:
        raise ValueError(f"its stride is {levels[-1].stride:g}, outside the limits of 1 and {MAX_STRIDE}")
    return module, replace(levels[-1], levels=tuple(levels) if several else ())


def _count(module: nn.Module, output: Feature, totals: dict[str, float]) -> None:
    parameters = sum(parameter.numel() for parameter in module.parameters())
    amounts = parameters, len(list(module.modules())), output.channels * (640 / output.stride) ** 2
    for (what, limit), amount in zip(LIMITS.items(), amounts, strict=True):
        totals[what] += amount
        if totals[what] > limit:
            raise ValueError(
                f"the network is too large: {totals[what]:,.0f} {what} up to here, over the limit of {limit:,}. "
                "Make it narrower or shallower"
            )

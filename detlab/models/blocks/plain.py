"""Layers that are one plain module: an activation site, a BatchNorm, or another layer of torch.nn."""

from itertools import takewhile
from typing import Any, Literal

import torch
from torch import nn

from detlab.models.blocks.conv import batch_norm
from detlab.models.blocks.registry import fallback_block
from detlab.models.registry import parameters_of
from detlab.models.sites import ActivationFactory

TorchLayer = Literal[
    "Conv2d", "GroupNorm", "InstanceNorm2d", "LocalResponseNorm", "AvgPool2d", "LPPool2d", "MaxPool2d",
    "Dropout", "Dropout2d", "AlphaDropout", "FeatureAlphaDropout", "ChannelShuffle", "PixelShuffle", "PixelUnshuffle",
    "CircularPad2d", "ConstantPad2d", "ReflectionPad2d", "ReplicationPad2d", "ZeroPad2d",
    "Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d",
]  # fmt: skip
SIDE = 384  # cells of the map that a layer is tried on, which the usual strides divide
MAX_GROWTH = 128  # cells that padding may add to a side


@fallback_block("Activation")
def site(channels: int, *, activation: ActivationFactory) -> nn.Module:
    return activation(channels)


fallback_block("BatchNorm")(batch_norm)


@fallback_block("Torch")
def torch_layer(channels: int, module: TorchLayer, arguments: tuple[Any, ...] = ()) -> nn.Module:
    """Build a layer of torch.nn from its positional `arguments`. Its width and stride are found by trying it."""
    kind = getattr(nn, module)
    names = list(takewhile(lambda name: name != "device", parameters_of(kind)))
    if len(arguments) > len(names):
        raise ValueError(f"nn.{module} takes only {', '.join(names)}")
    with torch.device("meta"):
        trial = kind(*arguments).eval()
        try:
            small, large = (trial(torch.empty(1, channels, side, side)).shape for side in (SIDE, 2 * SIDE))
        except RuntimeError as error:
            raise ValueError(f"{trial} does not run on its input, which has {channels} channels: {error}") from error
    cells = large[2] - small[2]
    if not cells or cells != large[3] - small[3] or max(small[2:]) > cells + MAX_GROWTH:
        raise ValueError(f"nn.{module} must scale the height and the width of its input by one factor")
    layer = kind(*arguments)
    layer.output = small[1], SIDE / cells
    if hasattr(layer, "inplace"):  # since another layer may read the same input
        layer.inplace = False
    return layer

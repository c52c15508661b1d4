"""Blocks that carry features between layers."""

from collections.abc import Sequence

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from detlab.models.blocks.registry import Channels, Feature, register_block
from detlab.models.blocks.resampling import resize


@register_block("Identity")
def identity() -> nn.Module:
    return nn.Identity()


@register_block("Concat")
class Concat(nn.Module):
    """Join inputs of one stride along the channels."""

    def __init__(self, inputs: Sequence[Feature]) -> None:
        super().__init__()
        first = inputs[0]
        for other in inputs:
            if other.stride != first.stride:
                raise ValueError(
                    f"{first.source} has stride {first.stride:g} but {other.source} has stride {other.stride:g}; "
                    "join layers of one stride, or resample one of them"
                )
        self.output = sum(feature.channels for feature in inputs), 1

    def forward(self, features: list[Tensor]) -> Tensor:
        return torch.cat(features, dim=1)


@register_block("Level")
class Level(nn.Module):
    """Pick the feature map at `stride` from a backbone that gives several."""

    def __init__(self, inputs: Sequence[Feature], stride: Channels) -> None:
        super().__init__()
        backbone = inputs[-1]
        indices = {level.stride: index for index, level in enumerate(backbone.levels)}
        if stride not in indices:
            choices = ", ".join(f"{choice:g}" for choice in indices) or "none: `from` must name a Timm layer"
            raise ValueError(f"{backbone.source} has no level of stride {stride}. Its strides are {choices}")
        self.index = indices[stride]
        self.output = backbone.levels[self.index].channels, stride / backbone.stride

    def forward(self, features: list[list[Tensor]]) -> Tensor:
        return features[-1][self.index]


@register_block("CBLinear")
class CBLinear(nn.Module):
    """A linear projection into pieces of the given `widths`, one after another, for CBFuse to pick from (YOLOv9)."""

    def __init__(self, channels: int, widths: list[Channels]) -> None:
        super().__init__()
        if not widths:
            raise ValueError("`widths` is empty")
        self.conv = nn.Conv2d(channels, sum(widths), 1)
        self.output = sum(widths), 1

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


@register_block("CBFuse")
class CBFuse(nn.Module):
    """Add to the last input a piece of each other one, resized. The pieces begin at the channels `starts`."""

    def __init__(self, inputs: Sequence[Feature], starts: list[NonNegativeInt]) -> None:
        super().__init__()
        if len(starts) != len(inputs) - 1:
            raise ValueError(f"`starts` needs a number for each input but the last: {len(inputs) - 1} in all")
        self.starts = starts

    def forward(self, features: list[Tensor]) -> Tensor:
        total = features[-1]
        for x, start in zip(features, self.starts, strict=False):
            total = total + resize(x.narrow(1, start, total.shape[1]), size=total.shape[2:])
        return total

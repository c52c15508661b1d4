"""Blocks without weights, which move features between levels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detlab.models.blocks.registry import Feature, Stride, register_block


@register_block("Upsample")
class Upsample(nn.Upsample):
    def __init__(self, channels: int, factor: Stride = 2) -> None:
        super().__init__(scale_factor=factor, mode="nearest")
        self.output = channels, 1 / factor


@register_block("Concat")
class Concat(nn.Module):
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

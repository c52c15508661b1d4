"""Spatial pyramid pooling."""

import torch
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv
from detlab.models.blocks.registry import Channels, Kernel, Repeats, register_block
from detlab.models.sites import ActivationFactory


@register_block("SPPF")
class SPPF(nn.Module):
    """Chained max pools, each widening the view of the last, merged with their input."""

    def __init__(
        self, channels: int, out: Channels, kernel: Kernel = 5, pools: Repeats = 3, *, activation: ActivationFactory
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, channels // 2, activation=activation)
        self.pool = nn.MaxPool2d(kernel, stride=1, padding=kernel // 2)
        self.cv2 = Conv(channels // 2 * (pools + 1), out, activation=activation)
        self.pools = pools

    def forward(self, x: Tensor) -> Tensor:
        pieces = [self.cv1(x)]
        for _ in range(self.pools):
            pieces.append(self.pool(pieces[-1]))
        return self.cv2(torch.cat(pieces, dim=1))

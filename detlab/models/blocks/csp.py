"""Bottlenecks, and the cross-stage partial blocks that chain them."""

import torch
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv
from detlab.models.blocks.registry import Channels, Kernel, Ratio, Repeats, register_block
from detlab.models.sites import ActivationFactory


@register_block("Bottleneck")
class Bottleneck(nn.Module):
    """Two convolutions, added to their input where `shortcut` is on and the channels allow."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        shortcut: bool = True,
        first_kernel: Kernel = 3,
        expansion: Ratio = 0.5,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = int(out * expansion)
        self.cv1 = Conv(channels, hidden, first_kernel, activation=activation)
        self.cv2 = Conv(hidden, out, 3, activation=activation)
        self.shortcut = shortcut and channels == out

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.shortcut else y


@register_block("C2f")
class C2f(nn.Module):
    """Split in two, pass one half down a chain of bottlenecks, and merge both halves with every link's output."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        repeats: Repeats = 1,
        shortcut: bool = False,
        expansion: Ratio = 0.5,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = int(out * expansion)
        self.cv1 = Conv(channels, 2 * hidden, activation=activation)
        self.m = nn.ModuleList(
            Bottleneck(hidden, hidden, shortcut, expansion=1, activation=activation) for _ in range(repeats)
        )
        self.cv2 = Conv((2 + repeats) * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        pieces = [self.cv1(x)]
        latest = pieces[0].chunk(2, dim=1)[1]
        for link in self.m:
            latest = link(latest)
            pieces.append(latest)
        return self.cv2(torch.cat(pieces, dim=1))

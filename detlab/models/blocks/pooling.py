"""Spatial pyramid pooling (He et al., arXiv 1406.4729)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv
from detlab.models.blocks.registry import Channels, Kernel, Repeats, register_block
from detlab.models.sites import ActivationFactory


def _pool(x: Tensor, kernel: int) -> Tensor:
    if (
        x.is_cuda and x.requires_grad and torch.compiler.is_compiling()
    ):  # rows and then columns compile to far faster kernels
        return F.max_pool2d(F.max_pool2d(x, (1, kernel), 1, (0, kernel // 2)), (kernel, 1), 1, (kernel // 2, 0))
    return F.max_pool2d(x, kernel, stride=1, padding=kernel // 2)


def _pyramid(x: Tensor, kernel: int, pools: int) -> Tensor:
    """Concatenate `x` with a chain of max pools, each of which widens the receptive field of the last."""
    pieces = [x]
    for _ in range(pools):
        pieces.append(_pool(pieces[-1], kernel))
    return torch.cat(pieces, dim=1)


@register_block("SPP")
class SPP(nn.Module):
    """Run max pools of several sizes side by side, and merge them with their input."""

    def __init__(
        self, channels: int, out: Channels, kernels: tuple[Kernel, ...] = (5, 9, 13), *, activation: ActivationFactory
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, channels // 2, activation=activation)
        self.cv2 = Conv(channels // 2 * (len(kernels) + 1), out, activation=activation)
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(_pool(x, kernel) for kernel in self.kernels)], dim=1))


@register_block("SPPF")
class SPPF(nn.Module):
    """A faster SPP, made of chained max pools. `linear` leaves out the first Conv's activation."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        kernel: Kernel = 5,
        pools: Repeats = 3,
        shortcut: bool = False,
        linear: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, channels // 2, linear=linear, activation=activation)
        self.cv2 = Conv(channels // 2 * (pools + 1), out, activation=activation)
        self.kernel, self.pools, self.shortcut = kernel, pools, shortcut and channels == out

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(_pyramid(self.cv1(x), self.kernel, self.pools))
        return x + y if self.shortcut else y


@register_block("SPPELAN")
class SPPELAN(nn.Module):
    """SPPF with a `hidden` width of its own (YOLOv9)."""

    def __init__(
        self, channels: int, out: Channels, hidden: Channels, kernel: Kernel = 5, *, activation: ActivationFactory
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, hidden, activation=activation)
        self.cv5 = Conv(4 * hidden, out, activation=activation)
        self.kernel = kernel

    def forward(self, x: Tensor) -> Tensor:
        return self.cv5(_pyramid(self.cv1(x), self.kernel, pools=3))

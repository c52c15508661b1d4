"""Blocks that change the resolution."""

import math
from contextlib import nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from detlab.models.blocks.conv import Conv, depthwise
from detlab.models.blocks.registry import Channels, Kernel, Padding, Stride, fallback_block, register_block
from detlab.models.sites import ActivationFactory


def resize(x: Tensor, **options: Any) -> Tensor:
    """Interpolate in the type of `x`. CUDA's autocast would give fp32, and with it an fp32 concatenation."""
    with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
        return F.interpolate(x, **options)


@register_block("Upsample")
class Upsample(nn.Upsample):
    """Enlarge a feature map by `factor`."""

    def __init__(self, channels: int, factor: Stride = 2, mode: Literal["nearest", "bilinear"] = "nearest") -> None:
        super().__init__(scale_factor=factor, mode=mode)
        self.factor, self.output = factor, (channels, 1 / factor)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.mode == "nearest" and torch.compiler.is_compiling():
            # Written as a broadcast, its gradient compiles to a sum that fuses, and not to a scatter with atomics.
            cells = x[:, :, :, None, :, None].expand(-1, -1, -1, self.factor, -1, self.factor)
            return cells.permute(0, 2, 3, 4, 5, 1).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        return resize(x, scale_factor=self.scale_factor, mode=self.mode)


@register_block("ConvTranspose")
class ConvTranspose(nn.ConvTranspose2d):
    """Enlarge a feature map by `factor` with a transposed convolution, which has no activation."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        factor: Stride = 2,
        kernel: Kernel | None = None,
        padding: Padding | None = None,
        output_padding: Padding | None = None,
        depthwise: bool | None = None,
    ) -> None:
        groups = math.gcd(channels, out) if depthwise else 1
        super().__init__(channels, out, kernel or factor, factor, padding or 0, output_padding or 0, groups)
        self.output = out, 1 / factor


@fallback_block("UpConv")
class UpConv(Conv):
    """A Conv whose convolution is transposed, and enlarges the map by `factor`. Without `norm`, it has a bias."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        kernel: Kernel = 2,
        factor: Stride = 2,
        padding: Padding = 0,
        norm: bool = True,
        linear: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__(channels, out, linear=linear, activation=activation)
        self.conv: Any = nn.ConvTranspose2d(channels, out, kernel, factor, padding, bias=not norm)
        self.bn = self.bn if norm else nn.Identity()
        self.output = out, 1 / factor

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def fuse(self) -> None:
        if isinstance(self.bn, nn.BatchNorm2d):
            self.conv, self.bn = fuse_conv_bn_eval(self.conv, self.bn, transpose=True), nn.Identity()


@register_block("MaxPool")
def max_pool(kernel: Kernel = 2, stride: Stride = 2, padding: Padding = 0) -> nn.Module:
    return nn.MaxPool2d(kernel, stride, padding)


@register_block("Pad")
def pad(sides: tuple[Padding, Padding, Padding, Padding]) -> nn.Module:
    """Pad a feature map with zeros on the left, right, top and bottom."""
    return nn.ZeroPad2d(sides)


@register_block("Focus")
class Focus(nn.Module):
    """Halve the resolution by stacking each 2×2 square of pixels as channels, then a Conv."""

    def __init__(self, channels: int, out: Channels, kernel: Kernel = 1, *, activation: ActivationFactory) -> None:
        super().__init__()
        self.conv = Conv(4 * channels, out, kernel, activation=activation)
        self.output = out, 2

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=1))


@register_block("SCDown")
class SCDown(nn.Module):
    """Change the channels with a 1×1 Conv, and only then the resolution, with a linear depthwise one (YOLOv10)."""

    def __init__(
        self, channels: int, out: Channels, kernel: Kernel = 3, stride: Stride = 2, *, activation: ActivationFactory
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, out, activation=activation)
        self.cv2 = depthwise(out, out, kernel, stride, linear=True, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv2(self.cv1(x))


@register_block("AConv")
class AConv(nn.Module):
    """Blur, then halve the resolution with a Conv (YOLOv9)."""

    def __init__(self, channels: int, out: Channels, *, activation: ActivationFactory) -> None:
        super().__init__()
        self.cv1 = Conv(channels, out, 3, 2, activation=activation)
        self.output = out, 2

    def forward(self, x: Tensor) -> Tensor:
        return self.cv1(F.avg_pool2d(x, 2, stride=1))


@register_block("ADown")
class ADown(nn.Module):
    """Blur, then halve the resolution: half of the channels with a Conv, and half with a max pool (YOLOv9)."""

    def __init__(self, channels: int, out: Channels, *, activation: ActivationFactory) -> None:
        super().__init__()
        self.cv1 = Conv(channels // 2, out // 2, 3, 2, activation=activation)
        self.cv2 = Conv(channels // 2, out // 2, activation=activation)
        self.output = out, 2

    def forward(self, x: Tensor) -> Tensor:
        first, second = F.avg_pool2d(x, 2, stride=1).chunk(2, dim=1)
        return torch.cat([self.cv1(first), self.cv2(F.max_pool2d(second, 3, stride=2, padding=1))], dim=1)

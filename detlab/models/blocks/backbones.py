"""Stages of two classification backbones: ResNet (He et al., arXiv 1512.03385) and PaddlePaddle's HGNetV2."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detlab.models.blocks.aggregation import aggregate
from detlab.models.blocks.conv import Conv, depthwise
from detlab.models.blocks.registry import Channels, Kernel, Repeats, Stride, fallback_block
from detlab.models.sites import Activation, ActivationFactory, Site


def _relu_unless_chosen(activation: ActivationFactory) -> ActivationFactory:
    """Return a factory of sites that run ReLU where no rule chooses."""

    def factory(channels: int) -> nn.Module:
        if isinstance(site := activation(channels), Site):
            site.native = Activation("relu", {})
        return site

    return factory


class ResNetUnit(nn.Module):
    """ResNet's bottleneck, whose output is four times as wide as its `hidden` Convs."""

    def __init__(self, channels: int, hidden: int, stride: int, activation: ActivationFactory) -> None:
        super().__init__()
        out = 4 * hidden
        self.cv1 = Conv(channels, hidden, activation=activation)
        self.cv2 = Conv(hidden, hidden, 3, stride, activation=activation)
        self.cv3 = Conv(hidden, out, linear=True, activation=activation)
        self.shortcut = nn.Sequential()
        if (channels, stride) != (out, 1):
            self.shortcut.append(Conv(channels, out, 1, stride, linear=True, activation=activation))
        self.act = _relu_unless_chosen(activation)(out)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.shortcut(x) + self.cv3(self.cv2(self.cv1(x))))


@fallback_block("ResNetLayer")
class ResNetLayer(nn.Module):
    """A stage of `depth` ResNet bottlenecks, or else the `stem`: a 7×7 Conv and a max pool, each of stride 2."""

    def __init__(
        self,
        channels: int,
        hidden: Channels,
        stride: Stride = 1,
        stem: bool = False,
        depth: Repeats = 1,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        if stem:
            self.layer = nn.Sequential(Conv(channels, hidden, 7, 2, activation=activation), nn.MaxPool2d(3, 2, 1))
        else:
            later = (ResNetUnit(4 * hidden, hidden, 1, activation) for _ in range(depth - 1))
            self.layer = nn.Sequential(ResNetUnit(channels, hidden, stride, activation), *later)
        self.output = (hidden, 4) if stem else (4 * hidden, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)


@fallback_block("HGStem")
class HGStem(nn.Module):
    """Two Convs of stride 2. Between them, a max pool runs beside a pair of 2×2 Convs."""

    def __init__(self, channels: int, out: Channels, hidden: Channels, *, activation: ActivationFactory) -> None:
        super().__init__()
        relu = _relu_unless_chosen(activation)
        self.stem1 = Conv(channels, hidden, 3, 2, activation=relu)
        self.stem2a = Conv(hidden, hidden // 2, 2, activation=relu)
        self.stem2b = Conv(hidden // 2, hidden, 2, activation=relu)
        self.stem3 = Conv(2 * hidden, hidden, 3, 2, activation=relu)
        self.stem4 = Conv(hidden, out, activation=relu)
        self.output = out, 4

    def forward(self, x: Tensor) -> Tensor:
        right_and_bottom = 0, 1, 0, 1  # which a 2×2 kernel takes off again
        x = F.pad(self.stem1(x), right_and_bottom)
        paths = F.max_pool2d(x, 2, stride=1), self.stem2b(F.pad(self.stem2a(x), right_and_bottom))
        return self.stem4(self.stem3(torch.cat(paths, dim=1)))


@fallback_block("HGBlock")
class HGBlock(nn.Module):
    """A chain of Convs whose outputs are merged with the input. A `light` link is a linear 1×1 and a depthwise Conv."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        hidden: Channels,
        repeats: Repeats = 1,
        kernel: Kernel = 3,
        light: bool = False,
        shortcut: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        relu = _relu_unless_chosen(activation)

        def link(inputs: int) -> nn.Module:
            if not light:
                return Conv(inputs, hidden, kernel, activation=relu)
            mix = Conv(inputs, hidden, linear=True, activation=relu)
            return nn.Sequential(OrderedDict(conv1=mix, conv2=depthwise(hidden, hidden, kernel, activation=relu)))

        self.m = nn.ModuleList(link(hidden if index else channels) for index in range(repeats))
        self.sc = Conv(channels + repeats * hidden, out // 2, activation=relu)
        self.ec = Conv(out // 2, out, activation=relu)
        self.shortcut = shortcut and channels == out

    def forward(self, x: Tensor) -> Tensor:
        y = self.ec(self.sc(aggregate(x, x, self.m)))
        return x + y if self.shortcut else y

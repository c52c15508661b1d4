"""Convolution, BatchNorm, activation: the unit that the other blocks are made of, and its close relatives."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from detlab.models.blocks.registry import (
    Channels,
    Fusable,
    Kernel,
    Kernels,
    Padding,
    Stride,
    fallback_block,
    register_block,
)
from detlab.models.sites import ActivationFactory

TENSOR_CORE_WIDTH = 64  # output channels


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=0.001, momentum=0.03)


def folded_conv(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Compute `conv(x)` with neighbouring pixels of a row taken as channels, if it has too few to fill tensor cores.

    In channels-last memory that is only a view. The kernel gains zeros, so there is more arithmetic, but a GPU has
    that to spare in these layers.
    """
    (out, _, _, kernel), stride, (pad_rows, pad) = conv.weight.shape, conv.stride[1], map(int, conv.padding)
    outputs = TENSOR_CORE_WIDTH // out  # pixels in a folded one,
    inputs = outputs * stride  # and the pixels that they span
    plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.bias is None
    if not (plain and outputs > 1 and 0 < pad <= inputs and 0 < kernel - 2 * pad <= stride) or x.shape[3] % inputs:
        return conv(x)
    starts = [inputs + place * stride - pad for place in range(outputs)]
    weight = torch.cat([F.pad(conv.weight, (start, 3 * inputs - kernel - start)) for start in starts])
    weight = weight.unflatten(3, (3, inputs)).permute(0, 2, 3, 4, 1).flatten(3).permute(0, 3, 1, 2)
    x = x.permute(0, 2, 3, 1).unflatten(2, (-1, inputs)).flatten(3).permute(0, 3, 1, 2)
    y = F.conv2d(x, weight, None, (conv.stride[0], 1), (pad_rows, 1))
    return y.permute(0, 2, 3, 1).unflatten(3, (outputs, out)).flatten(2, 3).permute(0, 3, 1, 2)


def _without_gaps(gradient: Tensor | None) -> Tensor | None:
    """Copy a gradient that is some channels of a concatenation's, on which a CPU's bf16 kernels are far slower."""
    return gradient.clone() if gradient is not None and gradient.stride(3) > gradient.shape[1] else gradient


@register_block("Conv")
class Conv(Fusable):
    """Convolution, BatchNorm and, unless it is `linear`, the activation."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        kernel: Kernels = 1,
        stride: Stride = 1,
        groups: Channels = 1,
        dilation: Stride = 1,
        padding: Padding | tuple[Padding, Padding] | None = None,
        linear: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        if not (channels and out):
            raise ValueError("a convolution inside it has no channels; raise `out` or `expansion`")
        if padding is None:
            height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
            padding = dilation * (height - 1) // 2, dilation * (width - 1) // 2
        self.conv = nn.Conv2d(channels, out, kernel, stride, padding, dilation, groups, bias=False)
        self.bn: nn.Module = batch_norm(out)
        self.act = nn.Identity() if linear else activation(out)

    def forward(self, x: Tensor) -> Tensor:
        y = self.act(self._normalised(x))
        in_bf16 = y.is_cpu and y.dtype == torch.bfloat16 and not torch.compiler.is_compiling()
        if in_bf16 and y.requires_grad and not isinstance(self.act, nn.Identity):
            y.register_hook(_without_gaps)
        return y

    def _normalised(self, x: Tensor) -> Tensor:
        norm = self.bn
        if x.is_cpu and self.training and not norm.training and isinstance(norm, nn.BatchNorm2d):
            # Fixed statistics fold into the weights, which saves a tenth of a step.
            gain = norm.weight * (norm.get_buffer("running_var") + norm.eps).rsqrt()
            weight, bias = self.conv.weight * gain.view(-1, 1, 1, 1), norm.bias - gain * norm.get_buffer("running_mean")
            return self.conv._conv_forward(x, weight, bias)
        compiled_for_training = x.is_cuda and self.training and torch.compiler.is_compiling()
        return self.bn(folded_conv(self.conv, x) if compiled_for_training else self.conv(x))

    def fuse(self) -> None:
        """Fold the BatchNorm into the convolution, for inference."""
        if isinstance(self.bn, nn.BatchNorm2d):
            self.conv, self.bn = fuse_conv_bn_eval(self.conv, self.bn), nn.Identity()


@fallback_block("Conv2")
class Conv2(Conv):
    """A Conv with a 1×1 convolution beside its own. The two share the BatchNorm, and fuse into one."""

    def __init__(
        self, channels: int, out: Channels, kernel: Kernel = 3, stride: Stride = 1, *, activation: ActivationFactory
    ) -> None:
        super().__init__(channels, out, kernel, stride, activation=activation)
        self.cv2: nn.Conv2d | None = nn.Conv2d(channels, out, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.cv2 is None else self.act(self.bn(self.conv(x) + self.cv2(x)))

    @torch.no_grad()
    def fuse(self) -> None:
        if self.cv2 is not None:
            self.conv.weight += F.pad(self.cv2.weight, [self.conv.kernel_size[0] // 2] * 4)
            self.cv2 = None
        super().fuse()


@register_block("DWConv")
def depthwise(
    channels: int,
    out: Channels,
    kernel: Kernels = 1,
    stride: Stride = 1,
    linear: bool = False,
    dilation: Stride | None = None,
    *,
    activation: ActivationFactory,
) -> Conv:
    """Build a Conv with as many groups as its channels allow."""
    groups = math.gcd(channels, out)
    return Conv(channels, out, kernel, stride, groups, dilation or 1, linear=linear, activation=activation)


@register_block("GhostConv")
class GhostConv(nn.Module):
    """Make half of the channels by a convolution, and the rest cheaply from those (Han et al., arXiv 1911.11907)."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        kernel: Kernels = 1,
        stride: Stride = 1,
        linear: bool = False,
        groups: Channels | None = None,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, out // 2, kernel, stride, groups or 1, linear=linear, activation=activation)
        self.cv2 = depthwise(out // 2, out // 2, 5, linear=linear, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv1(x)
        return torch.cat([y, self.cv2(y)], dim=1)


class ParallelConvs(Fusable):
    """Activate a sum of linear Convs, largest first, which fuse into one (RepVGG; Ding et al., arXiv 2101.03697)."""

    def __init__(self, act: nn.Module, **branches: Conv) -> None:
        super().__init__()
        for name, branch in branches.items():
            self.add_module(name, branch)
        self.branch_names, self.act = list(branches), act

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (getattr(self, name)(x) for name in self.branch_names)
        return self.act(sum(others, first))

    @torch.no_grad()
    def fuse(self) -> None:
        large = getattr(self, self.branch_names[0])
        large.fuse()
        while len(self.branch_names) > 1:
            small = getattr(self, name := self.branch_names.pop())
            small.fuse()
            margin = (large.conv.kernel_size[0] - small.conv.kernel_size[0]) // 2
            large.conv.weight += F.pad(small.conv.weight, [margin] * 4)
            large.conv.bias += small.conv.bias
            delattr(self, name)


@fallback_block("RepConv")
def rep_conv(
    channels: int, out: Channels, stride: Stride = 1, groups: Channels = 1, *, activation: ActivationFactory
) -> ParallelConvs:
    """Build a 3×3 and a 1×1 convolution side by side."""
    large, small = (Conv(channels, out, k, stride, groups, linear=True, activation=activation) for k in (3, 1))
    return ParallelConvs(activation(out), conv1=large, conv2=small)


@fallback_block("RepVGGDW")
def large_depthwise(channels: int, activation: ActivationFactory) -> ParallelConvs:
    """Build a 7×7 and a 3×3 depthwise convolution side by side."""
    large, small = (depthwise(channels, channels, kernel, linear=True, activation=activation) for kernel in (7, 3))
    return ParallelConvs(activation(channels), conv=large, conv1=small)

"""The residual units (He et al., arXiv 1512.03385) that larger blocks repeat."""

from torch import Tensor, nn

from detlab.models.blocks.conv import Conv, GhostConv, depthwise, large_depthwise, rep_conv
from detlab.models.blocks.registry import (
    Channels,
    Kernel,
    Kernels,
    Ratio,
    Repeats,
    Stride,
    fallback_block,
    register_block,
)
from detlab.models.sites import ActivationFactory


class Residual(nn.Module):
    """Run the named steps in order, and add the input to the result if `shortcut` is on."""

    def __init__(self, shortcut: bool, **steps: nn.Module) -> None:
        super().__init__()
        self.shortcut = shortcut
        for name, step in steps.items():
            self.add_module(name, step)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for step in self.children():
            y = step(y)
        return x + y if self.shortcut else y


class Branches(nn.ModuleDict):
    """Add up what each branch makes of the same input."""

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self.values())
        return sum(others, first)


@register_block("Bottleneck")
def bottleneck(
    channels: int,
    out: Channels,
    shortcut: bool = True,
    first_kernel: Kernels = 3,
    expansion: Ratio = 0.5,
    groups: Channels | None = None,
    second_kernel: Kernels | None = None,
    *,
    activation: ActivationFactory,
) -> Residual:
    """Build two Convs, which are added to their input where `shortcut` is on and the channels allow."""
    hidden = int(out * expansion)
    first = Conv(channels, hidden, first_kernel, activation=activation)
    second = Conv(hidden, out, second_kernel or 3, groups=groups or 1, activation=activation)
    return Residual(shortcut and channels == out, cv1=first, cv2=second)


def rep_bottleneck(channels: int, activation: ActivationFactory) -> Residual:
    first = rep_conv(channels, channels, activation=activation)
    return Residual(True, cv1=first, cv2=Conv(channels, channels, 3, activation=activation))


@fallback_block("GhostBottleneck")
def ghost_bottleneck(
    channels: int, out: Channels, kernel: Kernel = 3, stride: Stride = 1, *, activation: ActivationFactory
) -> nn.Module:
    """Build two GhostConvs with a shortcut. With a stride, a depthwise Conv of size `kernel` shrinks each path."""
    if stride == 1 and channels != out:
        raise ValueError(f"it adds its input, so `out` must be {channels} unless it has a stride")

    def shrink(width: int) -> nn.Module:
        return depthwise(width, width, kernel, stride, linear=True, activation=activation)

    narrow = GhostConv(channels, out // 2, activation=activation)
    widen = GhostConv(out // 2, out, linear=True, activation=activation)
    if stride == 1:  # the gap keeps the published weight names
        return Residual(True, conv=nn.Sequential(narrow, nn.Identity(), widen))
    shortcut = nn.Sequential(shrink(channels), Conv(channels, out, linear=True, activation=activation))
    return Branches({"conv": nn.Sequential(narrow, shrink(out // 2), widen), "shortcut": shortcut})


@fallback_block("C1")
class C1(nn.Module):
    """A 1×1 Conv, and then a run of 3×3 Convs with a shortcut around it."""

    def __init__(self, channels: int, out: Channels, repeats: Repeats = 1, *, activation: ActivationFactory) -> None:
        super().__init__()
        self.cv1 = Conv(channels, out, activation=activation)
        self.m = nn.Sequential(*(Conv(out, out, 3, activation=activation) for _ in range(repeats)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return x + self.m(x)


def compact_inverted(channels: int, shortcut: bool, large_kernel: bool, activation: ActivationFactory) -> Residual:
    """Build YOLOv10's CIB: depthwise Convs around and between two 1×1 Convs that double and halve the width."""
    wide = 2 * channels
    steps = nn.Sequential(
        depthwise(channels, channels, 3, activation=activation),
        Conv(channels, wide, activation=activation),
        large_depthwise(wide, activation) if large_kernel else depthwise(wide, wide, 3, activation=activation),
        Conv(wide, channels, activation=activation),
        depthwise(channels, channels, 3, activation=activation),
    )
    return Residual(shortcut, cv1=steps)

"""The residual units (He et al., arXiv 1512.03385) that larger blocks repeat."""

from torch import Tensor, nn

from detlab.models.blocks.conv import Conv, GhostConv, depthwise, large_depthwise, rep_conv
from detlab.models.blocks.registry import Channels, Kernel, Ratio, register_block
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


@register_block("Bottleneck")
def bottleneck(
    channels: int,
    out: Channels,
    shortcut: bool = True,
    first_kernel: Kernel = 3,
    expansion: Ratio = 0.5,
    *,
    activation: ActivationFactory,
) -> Residual:
    """Build two Convs, which are added to their input where `shortcut` is on and the channels allow."""
    hidden = int(out * expansion)
    first = Conv(channels, hidden, first_kernel, activation=activation)
    return Residual(shortcut and channels == out, cv1=first, cv2=Conv(hidden, out, 3, activation=activation))


def rep_bottleneck(channels: int, activation: ActivationFactory) -> Residual:
    return Residual(True, cv1=rep_conv(channels, activation), cv2=Conv(channels, channels, 3, activation=activation))


def ghost_bottleneck(channels: int, activation: ActivationFactory) -> Residual:
    narrow = GhostConv(channels, channels // 2, activation=activation)
    widen = GhostConv(channels // 2, channels, linear=True, activation=activation)
    return Residual(True, conv=nn.Sequential(narrow, nn.Identity(), widen))  # the gap keeps the published weight names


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

"""Cross-stage partial blocks (Wang et al., arXiv 1911.11929), in which half of the channels bypass a run of units."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from detlab.models.blocks.bottlenecks import bottleneck, ghost_bottleneck
from detlab.models.blocks.conv import Conv, batch_norm, rep_conv
from detlab.models.blocks.registry import Channels, Kernel, Kernels, Ratio, Repeats, fallback_block, register_block
from detlab.models.sites import ActivationFactory


class CrossStage(nn.Module):
    """One Conv leads into the `units`, one leads around them, and a third merges the two paths."""

    def __init__(
        self, channels: int, out: int, hidden: int, units: Iterable[nn.Module], activation: ActivationFactory
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, hidden, activation=activation)
        self.m = nn.Sequential(*units)
        self.cv2 = Conv(channels, hidden, activation=activation)
        self.cv3 = Conv(2 * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], dim=1))


@register_block("C3")
def c3(
    channels: int,
    out: Channels,
    repeats: Repeats = 1,
    shortcut: bool = True,
    first_kernel: Kernels = 1,
    expansion: Ratio = 0.5,
    groups: Channels | None = None,
    second_kernel: Kernels | None = None,
    *,
    activation: ActivationFactory,
) -> CrossStage:
    """Build a cross stage of bottlenecks. With kernels of 3 it is known as C3k, and with 1×3 and 3×1 as C3x."""
    hidden = int(out * expansion)
    units = (
        bottleneck(hidden, hidden, shortcut, first_kernel, 1, groups, second_kernel, activation=activation)
        for _ in range(repeats)
    )
    return CrossStage(channels, out, hidden, units, activation)


@register_block("C3Ghost")
def c3_ghost(
    channels: int, out: Channels, repeats: Repeats = 1, expansion: Ratio | None = None, *, activation: ActivationFactory
) -> CrossStage:
    """Build a cross stage of Ghost bottlenecks."""
    hidden = int(out * (expansion or 0.5))
    units = (ghost_bottleneck(hidden, hidden, activation=activation) for _ in range(repeats))
    return CrossStage(channels, out, hidden, units, activation)


@fallback_block("RepC3")
class RepC3(nn.Module):
    """A cross stage of RepConvs whose two paths are added (RT-DETR; Zhao et al., arXiv 2304.08069)."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        repeats: Repeats = 1,
        expansion: Ratio = 1.0,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = int(out * expansion)
        self.cv1, self.cv2 = (Conv(channels, hidden, activation=activation) for _ in range(2))
        self.m = nn.Sequential(*(rep_conv(hidden, hidden, activation=activation) for _ in range(repeats)))
        self.cv3 = nn.Identity() if hidden == out else Conv(hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(self.cv2(x) + self.m(self.cv1(x)))


@register_block("C2")
class C2(nn.Module):
    """A cross stage whose two paths start from the halves of one Conv's output."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        repeats: Repeats = 1,
        shortcut: bool = True,
        expansion: Ratio | None = None,
        groups: Channels | None = None,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = int(out * (expansion or 0.5))
        self.cv1 = Conv(channels, 2 * hidden, activation=activation)
        self.m = nn.Sequential(
            *(bottleneck(hidden, hidden, shortcut, 3, 1, groups, activation=activation) for _ in range(repeats))
        )
        self.cv2 = Conv(2 * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        through, around = self.cv1(x).chunk(2, dim=1)
        return self.cv2(torch.cat([self.m(through), around], dim=1))


@register_block("BottleneckCSP")
class BottleneckCSP(nn.Module):
    """C3's predecessor. Both paths end in bare convolutions, and share one BatchNorm and activation."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        repeats: Repeats = 1,
        shortcut: bool = True,
        first_kernel: Kernel = 1,
        expansion: Ratio | None = None,
        groups: Channels | None = None,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = int(out * (expansion or 0.5))
        self.cv1 = Conv(channels, hidden, activation=activation)
        self.m = nn.Sequential(
            *(
                bottleneck(hidden, hidden, shortcut, first_kernel, 1, groups, activation=activation)
                for _ in range(repeats)
            )
        )
        self.cv3 = nn.Conv2d(hidden, hidden, 1, bias=False)
        self.cv2 = nn.Conv2d(channels, hidden, 1, bias=False)
        self.bn, self.act = batch_norm(2 * hidden), activation(2 * hidden)
        self.cv4 = Conv(2 * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], dim=1)
        return self.cv4(self.act(self.bn(joined)))

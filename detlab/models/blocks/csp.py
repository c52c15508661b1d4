"""Cross-stage partial blocks (Wang et al., arXiv 1911.11929), in which half of the channels bypass a run of units."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from detlab.models.blocks.bottlenecks import bottleneck, ghost_bottleneck
from detlab.models.blocks.conv import Conv, batch_norm
from detlab.models.blocks.registry import Channels, Kernel, Ratio, Repeats, register_block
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
    first_kernel: Kernel = 1,
    expansion: Ratio = 0.5,
    *,
    activation: ActivationFactory,
) -> CrossStage:
    """Build a cross stage of bottlenecks. With a `first_kernel` of 3 it is known as C3k."""
    hidden = int(out * expansion)
    units = (bottleneck(hidden, hidden, shortcut, first_kernel, 1, activation=activation) for _ in range(repeats))
    return CrossStage(channels, out, hidden, units, activation)


@register_block("C3Ghost")
def c3_ghost(channels: int, out: Channels, repeats: Repeats = 1, *, activation: ActivationFactory) -> CrossStage:
    """Build a cross stage of Ghost bottlenecks."""
    units = (ghost_bottleneck(out // 2, activation) for _ in range(repeats))
    return CrossStage(channels, out, out // 2, units, activation)


@register_block("C2")
class C2(nn.Module):
    """A cross stage whose two paths start from the halves of one Conv's output."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        repeats: Repeats = 1,
        shortcut: bool = True,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = out // 2
        self.cv1 = Conv(channels, 2 * hidden, activation=activation)
        self.m = nn.Sequential(
            *(bottleneck(hidden, hidden, shortcut, 3, 1, activation=activation) for _ in range(repeats))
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
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = out // 2
        self.cv1 = Conv(channels, hidden, activation=activation)
        self.m = nn.Sequential(
            *(bottleneck(hidden, hidden, shortcut, first_kernel, 1, activation=activation) for _ in range(repeats))
        )
        self.cv3 = nn.Conv2d(hidden, hidden, 1, bias=False)
        self.cv2 = nn.Conv2d(channels, hidden, 1, bias=False)
        self.bn, self.act = batch_norm(2 * hidden), activation(2 * hidden)
        self.cv4 = Conv(2 * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], dim=1)
        return self.cv4(self.act(self.bn(joined)))

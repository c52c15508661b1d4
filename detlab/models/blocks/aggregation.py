"""Layer aggregation (ELAN; Wang et al., arXiv 2211.04800): a chain of units whose outputs are all merged at the end."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from detlab.models.blocks.attention import area_attention_unit, psa_unit
from detlab.models.blocks.bottlenecks import bottleneck, compact_inverted, rep_bottleneck
from detlab.models.blocks.conv import Conv
from detlab.models.blocks.csp import CrossStage, c3
from detlab.models.blocks.registry import Channels, Count, Ratio, Repeats, Stride, fallback_block, register_block
from detlab.models.sites import ActivationFactory


def aggregate(first: Tensor, latest: Tensor, links: Iterable[nn.Module]) -> Tensor:
    """Pass `latest` down the `links`, and concatenate `first` with the output of each."""
    pieces = [first]
    for link in links:
        latest = link(latest)
        pieces.append(latest)
    return torch.cat(pieces, dim=1)


class Chain(nn.Module):
    """Split in two, pass one half down a chain of `units`, and merge both halves with every link's output."""

    def __init__(
        self, channels: int, out: int, hidden: int, units: Iterable[nn.Module], activation: ActivationFactory
    ) -> None:
        super().__init__()
        self.cv1 = Conv(channels, 2 * hidden, activation=activation)
        self.m = nn.ModuleList(units)
        self.cv2 = Conv((2 + len(self.m)) * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(aggregate(x, x.chunk(2, dim=1)[1], self.m))


@register_block("C2f")
def c2f(
    channels: int,
    out: Channels,
    repeats: Repeats = 1,
    shortcut: bool = False,
    expansion: Ratio = 0.5,
    groups: Channels | None = None,
    *,
    activation: ActivationFactory,
) -> Chain:
    """Build YOLOv8's C2f, a chain of bottlenecks."""
    hidden = int(out * expansion)
    units = (bottleneck(hidden, hidden, shortcut, 3, 1, groups, activation=activation) for _ in range(repeats))
    return Chain(channels, out, hidden, units, activation)


@register_block("C2fCIB")
def c2f_cib(
    channels: int,
    out: Channels,
    repeats: Repeats = 1,
    shortcut: bool = False,
    large_kernel: bool = False,
    expansion: Ratio | None = None,
    *,
    activation: ActivationFactory,
) -> Chain:
    """Build YOLOv10's chain of compact inverted blocks (Wang et al., arXiv 2405.14458)."""
    hidden = int(out * (expansion or 0.5))
    units = (compact_inverted(hidden, shortcut, large_kernel, activation) for _ in range(repeats))
    return Chain(channels, out, hidden, units, activation)


@fallback_block("C2fPSA")
def c2f_psa(
    channels: int, out: Channels, repeats: Repeats = 1, expansion: Ratio = 0.5, *, activation: ActivationFactory
) -> Chain:
    """Build a chain of attention units."""
    hidden = int(out * expansion)
    return Chain(channels, out, hidden, (psa_unit(hidden, False, activation) for _ in range(repeats)), activation)


@register_block("C3k2")
def c3k2(
    channels: int,
    out: Channels,
    repeats: Repeats = 1,
    c3k: bool = False,
    expansion: Ratio = 0.5,
    attention: bool = False,
    shortcut: bool = True,
    gated: bool = False,
    groups: Channels | None = None,
    *,
    activation: ActivationFactory,
) -> Chain:
    """Build a chain of narrow bottlenecks, of C3k blocks (YOLO11), or of bottlenecks with attention (YOLO26)."""
    if gated and not attention:
        raise ValueError("`gated` needs `attention`")
    hidden = int(out * expansion)

    def unit() -> nn.Module:
        if c3k and not attention:
            return c3(hidden, hidden, 2, shortcut, first_kernel=3, groups=groups, activation=activation)
        plain = bottleneck(hidden, hidden, shortcut, groups=groups, activation=activation)
        return nn.Sequential(plain, psa_unit(hidden, gated, activation)) if attention else plain

    return Chain(channels, out, hidden, (unit() for _ in range(repeats)), activation)


@register_block("A2C2f")
class A2C2f(nn.Module):
    """YOLO12's chain of area attention or C3k blocks (Tian et al., arXiv 2502.12524). `residual` adds the input."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        repeats: Repeats = 1,
        attention: bool = True,
        areas: Stride = 1,
        residual: bool = False,
        mlp_ratio: Ratio = 2.0,
        gated: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        if gated and not attention:
            raise ValueError("`gated` needs `attention`")
        hidden = out // 2

        def unit() -> nn.Module:
            if not attention:
                return c3(hidden, hidden, 2, first_kernel=3, activation=activation)
            return nn.Sequential(*(area_attention_unit(hidden, areas, mlp_ratio, gated, activation) for _ in range(2)))

        self.cv1 = Conv(channels, hidden, activation=activation)
        self.m = nn.ModuleList(unit() for _ in range(repeats))
        self.cv2 = Conv((1 + repeats) * hidden, out, activation=activation)
        self.gamma = nn.Parameter(torch.full((out,), 0.01)) if attention and residual else None
        self.side_multiple = next(side for side in range(1, areas + 1) if side**2 % areas == 0) if attention else 1

    def forward(self, x: Tensor) -> Tensor:
        first = self.cv1(x)
        y = self.cv2(aggregate(first, first, self.m))
        return y if self.gamma is None else x + self.gamma.to(y.dtype)[:, None, None] * y


@register_block("GELAN")
class GELAN(nn.Module):
    """YOLOv9's block splits `hidden` channels in two, and chains two links (Wang et al., arXiv 2402.13616).

    A link is a cross stage of `depth` RepConv bottlenecks and then a Conv; with a depth of 0, the Conv alone.
    """

    def __init__(
        self,
        channels: int,
        out: Channels,
        hidden: Channels,
        width: Channels,
        depth: Count = 1,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()

        def link(inputs: int) -> nn.Module:
            if not depth:
                return Conv(inputs, width, 3, activation=activation)
            units = (rep_bottleneck(width // 2, activation) for _ in range(depth))
            stage = CrossStage(inputs, width, width // 2, units, activation)
            return nn.Sequential(stage, Conv(width, width, 3, activation=activation))

        self.cv1 = Conv(channels, hidden, activation=activation)
        self.cv2, self.cv3 = link(hidden // 2), link(width)
        self.cv4 = Conv(hidden + 2 * width, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv4(aggregate(x, x.chunk(2, dim=1)[1], (self.cv2, self.cv3)))

"""Self-attention over the cells of a feature map, and the feed-forward layers that follow it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv, depthwise
from detlab.models.blocks.registry import Channels, Ratio, Repeats, register_block
from detlab.models.sites import ActivationFactory


class Attention(nn.Module):
    """Multi-head attention within each of `areas` runs of cells. A depthwise Conv on the values encodes position."""

    def __init__(
        self, channels: int, heads: int, key_ratio: float, kernel: int, areas: int, activation: ActivationFactory
    ) -> None:
        super().__init__()
        if channels < 2 or channels % heads:
            raise ValueError(f"its attention cannot share {channels} channels among {heads} heads; change `out`")
        key_size = int(channels // heads * key_ratio)
        self.heads, self.areas, self.sizes = heads, areas, [key_size, key_size, channels // heads]
        self.qkv = Conv(channels, heads * sum(self.sizes), linear=True, activation=activation)
        self.pe = depthwise(channels, channels, kernel, linear=True, activation=activation)
        self.proj = Conv(channels, channels, linear=True, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        cells = self.qkv(x).permute(0, 2, 3, 1).reshape(batch * self.areas, -1, self.heads, sum(self.sizes))
        queries, keys, values = cells.transpose(1, 2).split(self.sizes, dim=-1)  # [B·areas, heads, cells, size]

        def as_map(per_head: Tensor) -> Tensor:
            return per_head.transpose(1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)

        attended = F.scaled_dot_product_attention(queries, keys, values)
        return self.proj(as_map(attended) + self.pe(as_map(values)))


class GatedFeedForward(nn.Module):
    """A gated linear unit (Shazeer, arXiv 2002.05202), which is SwiGLU with SiLU and GEGLU with GELU."""

    def __init__(self, channels: int, hidden: int, activation: ActivationFactory) -> None:
        super().__init__()
        self.gate = Conv(channels, hidden, activation=activation)
        self.value = Conv(channels, hidden, linear=True, activation=activation)
        self.proj = Conv(hidden, channels, linear=True, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.gate(x) * self.value(x))


def feed_forward(channels: int, ratio: float, gated: bool, activation: ActivationFactory) -> nn.Module:
    """Build a feed-forward layer. A gated one has a third matrix, so it gets two thirds of the width."""
    hidden = int(channels * ratio)
    if gated:
        return GatedFeedForward(channels, max(round(hidden * 2 / 3 / 8), 1) * 8, activation)
    widen = Conv(channels, hidden, activation=activation)
    return nn.Sequential(widen, Conv(hidden, channels, linear=True, activation=activation))


class Transformer(nn.Module):
    """Run the named steps in order, and add each to its own input."""

    def __init__(self, **steps: nn.Module) -> None:
        super().__init__()
        for name, step in steps.items():
            self.add_module(name, step)

    def forward(self, x: Tensor) -> Tensor:
        for step in self.children():
            x = x + step(x)
        return x


class SmallStartTransformer(Transformer):
    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.trunc_normal_(module.weight, std=0.02)


def psa_unit(channels: int, gated: bool, activation: ActivationFactory) -> Transformer:
    attention = Attention(channels, max(channels // 64, 1), key_ratio=0.5, kernel=3, areas=1, activation=activation)
    return Transformer(attn=attention, ffn=feed_forward(channels, 2, gated, activation))


def area_attention_unit(
    channels: int, areas: int, mlp_ratio: float, gated: bool, activation: ActivationFactory
) -> Transformer:
    attention = Attention(channels, max(channels // 32, 1), key_ratio=1, kernel=7, areas=areas, activation=activation)
    return SmallStartTransformer(attn=attention, mlp=feed_forward(channels, mlp_ratio, gated, activation))


@register_block("C2PSA")
class C2PSA(nn.Module):
    """Partial self-attention: half of the channels pass through a run of attention units (YOLO11)."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        repeats: Repeats = 1,
        expansion: Ratio = 0.5,
        gated: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = int(out * expansion)
        self.cv1 = Conv(channels, 2 * hidden, activation=activation)
        self.m = nn.Sequential(*(psa_unit(hidden, gated, activation) for _ in range(repeats)))
        self.cv2 = Conv(2 * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        around, through = self.cv1(x).chunk(2, dim=1)
        return self.cv2(torch.cat([around, self.m(through)], dim=1))


@register_block("PSA")
class PSA(nn.Module):
    """Partial self-attention with one unit, under the weight names of YOLOv10 (Wang et al., arXiv 2405.14458)."""

    def __init__(
        self,
        channels: int,
        out: Channels,
        expansion: Ratio = 0.5,
        gated: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        hidden = int(out * expansion)
        self.cv1 = Conv(channels, 2 * hidden, activation=activation)
        self.attn, self.ffn = psa_unit(hidden, gated, activation).children()
        self.cv2 = Conv(2 * hidden, out, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        around, through = self.cv1(x).chunk(2, dim=1)
        through = through + self.attn(through)
        return self.cv2(torch.cat([around, through + self.ffn(through)], dim=1))

"""Convolution, BatchNorm, activation: the unit that the other blocks are made of."""

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from detlab.models.blocks.registry import Channels, Kernel, Stride, register_block
from detlab.models.sites import ActivationFactory


@register_block("Conv")
class Conv(nn.Module):
    def __init__(
        self,
        channels: int,
        out: Channels,
        kernel: Kernel = 1,
        stride: Stride = 1,
        groups: Channels = 1,
        linear: bool = False,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, out, kernel, stride, padding=(kernel - 1) // 2, groups=groups, bias=False)
        self.bn: nn.Module = nn.BatchNorm2d(out, eps=0.001, momentum=0.03)
        self.act = nn.Identity() if linear else activation(out)

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))

    def fuse(self) -> None:
        """Fold the BatchNorm into the convolution, for inference."""
        if isinstance(self.bn, nn.BatchNorm2d):
            self.conv, self.bn = fuse_conv_bn_eval(self.conv, self.bn), nn.Identity()

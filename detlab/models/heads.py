"""The anchor-free detection head, and what it predicts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv
from detlab.models.blocks.registry import Feature, Repeats, register_block
from detlab.models.sites import ActivationFactory


class Predictions(NamedTuple):
    """Raw outputs at A anchors: the cells of every level, finest level first, row by row."""

    box_logits: Tensor  # [B, A, 4, bins] the distances to the left, top, right and bottom sides, in strides
    class_logits: Tensor  # [B, A, C]
    centres: Tensor  # [A, 2] in pixels, fp32
    strides: Tensor  # [A, 1] fp32


def decode_boxes(box_logits: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """Boxes [..., 4] as xyxy pixels in fp32, each side at the mean of its distribution over the bins."""
    bins = torch.arange(box_logits.shape[-1], device=box_logits.device, dtype=torch.float32)
    distances = (box_logits.float().softmax(dim=-1) * bins).sum(dim=-1) * strides
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1)


@register_block("Detect")
class Detect(nn.Module):
    """A box branch (`cv2`) and a class branch (`cv3`) on each level."""

    def __init__(
        self, inputs: Sequence[Feature], classes: int, bins: Repeats = 16, *, activation: ActivationFactory
    ) -> None:
        super().__init__()
        self.strides = tuple(feature.stride for feature in inputs)
        self.classes, self.bins = classes, bins

        def branch(channels: int, width: int, out: int) -> nn.Sequential:
            return nn.Sequential(
                Conv(channels, width, 3, activation=activation),
                Conv(width, width, 3, activation=activation),
                nn.Conv2d(width, out, 1),
            )

        box_width = max(16, inputs[0].channels // 4, 4 * bins)
        class_width = max(inputs[0].channels, min(classes, 100))
        self.cv2 = nn.ModuleList(branch(feature.channels, box_width, 4 * bins) for feature in inputs)
        self.cv3 = nn.ModuleList(branch(feature.channels, class_width, classes) for feature in inputs)

    def reset_parameters(self) -> None:
        """Start from flat distances, and from five objects of any class in a 640-pixel image on each level."""
        for stride, box_branch, class_branch in zip(self.strides, self.cv2, self.cv3, strict=True):
            nn.init.constant_(box_branch.get_parameter("2.bias"), 2.0)
            nn.init.constant_(class_branch.get_parameter("2.bias"), math.log(5 / self.classes / (640 / stride) ** 2))

    def forward(self, features: list[Tensor]) -> Predictions:
        def per_anchor(branches: nn.ModuleList) -> Tensor:
            levels = [branch(x).permute(0, 2, 3, 1).flatten(1, 2) for branch, x in zip(branches, features, strict=True)]
            return torch.cat(levels, dim=1)

        anchors = torch.cat([_anchors(x, stride) for x, stride in zip(features, self.strides, strict=True)])
        box_logits = per_anchor(self.cv2).unflatten(-1, (4, self.bins))
        return Predictions(box_logits, per_anchor(self.cv3), anchors[:, :2], anchors[:, 2:])

    def decode(self, predictions: Predictions) -> tuple[Tensor, Tensor]:
        boxes = decode_boxes(predictions.box_logits, predictions.centres, predictions.strides)
        return boxes, predictions.class_logits.float().sigmoid()


def _anchors(feature: Tensor, stride: float) -> Tensor:
    """[H·W, 3] the x, y and stride of each cell's centre, in fp32 whatever the feature's type."""
    rows, columns = (torch.arange(n, device=feature.device, dtype=torch.float32) + 0.5 for n in feature.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=-1).flatten(0, 1) * stride

"""A batch's boxes as the losses see them, and their overlap with predictions."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from detlab.utils import ranks

EPSILON = 1e-7


class Targets(NamedTuple):
    """The T boxes of a whole batch. A box without width is padding."""

    images: Tensor  # [T] index into the batch
    labels: Tensor  # [T]
    boxes: Tensor  # [T, 4] xyxy pixels

    @classmethod
    def from_rows(cls, rows: Tensor) -> Self:
        """Split the loader's [T, 6] rows of image, label and box."""
        return cls(rows[:, 0].long(), rows[:, 1].long(), rows[:, 2:])


def total_weight(weights: Tensor) -> Tensor:
    """Return what a loss is divided by: this rank's equal part of the whole batch's sum, which is at least 1."""
    return ranks.mean(weights.sum().float()).clamp(min=1 / ranks.count())


def complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the CIoU (Zheng et al., arXiv 1911.08287) of xyxy boxes [4, ...] that broadcast."""
    left1, top1, right1, bottom1 = first
    left2, top2, right2, bottom2 = second
    width1, height1 = right1 - left1, bottom1 - top1 + EPSILON
    width2, height2 = right2 - left2, bottom2 - top2 + EPSILON

    across = (torch.minimum(right1, right2) - torch.maximum(left1, left2)).clamp(min=0)
    down = (torch.minimum(bottom1, bottom2) - torch.maximum(top1, top2)).clamp(min=0)
    shared = across * down
    iou = shared / (width1 * height1 + (width2 * height2 + EPSILON) - shared)

    hull_width = torch.maximum(right1, right2) - torch.minimum(left1, left2)
    hull_height = torch.maximum(bottom1, bottom2) - torch.minimum(top1, top2)
    distance = (left1 + right1 - (left2 + right2)).square() + (top1 + bottom1 - (top2 + bottom2)).square()
    distance = distance / (4 * (hull_width.square() + hull_height.square() + EPSILON))

    shape = 4 / math.pi**2 * (torch.atan(width1 / height1) - torch.atan(width2 / height2)).square()
    return iou - distance - shape * (shape / (shape - iou + (1 + EPSILON))).detach()

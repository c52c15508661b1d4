"""What the heads predict, and how that becomes boxes. Both the heads and their losses use it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Predictions(NamedTuple):
    """Raw outputs at A anchors: the cells of every level, level by level and row by row."""

    box_logits: Tensor  # [B, A, 4, bins] the distances to the left, top, right and bottom sides, in strides
    class_logits: Tensor  # [B, A, C]
    centres: Tensor  # [A, 2] in pixels, fp32
    strides: Tensor  # [A, 1] fp32


class DualPredictions(NamedTuple):
    """The outputs of an end-to-end head."""

    one_to_many: Predictions
    one_to_one: Predictions


def decode_distances(box_logits: Tensor) -> Tensor:
    """Reduce [..., 4, bins] to [..., 4] in fp32: the mean of each side's distribution, or a single bin's output."""
    if box_logits.shape[-1] == 1:
        return box_logits.float().squeeze(-1)
    bins = torch.arange(box_logits.shape[-1], device=box_logits.device, dtype=torch.float32)
    return (box_logits.float().softmax(dim=-1) * bins).sum(dim=-1)


def decode_boxes(box_logits: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """Return boxes [..., 4] as xyxy pixels in fp32."""
    distances = decode_distances(box_logits) * strides
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1)


class AnchorPredictions(NamedTuple):
    """Raw outputs for K anchors in each of A cells: the cells of every level, level by level and row by row."""

    logits: Tensor  # [B, A, K, 5 + C] x, y, width, height, objectness, classes
    centres: Tensor  # [A, 2] in pixels, fp32
    strides: Tensor  # [A, 1] fp32
    grids: tuple[tuple[int, int], ...]  # each level's rows and columns


def decode_offsets(logits: Tensor, anchors: Tensor) -> Tensor:
    """Turn `logits` [..., 4] and `anchors` [..., 2] into xyxy boxes in fp32, in strides from the cell's centre."""
    shift, growth = (2 * logits.float().sigmoid()).chunk(2, dim=-1)
    half = growth.square() * anchors.float() / 2
    return torch.cat([shift - 1 - half, shift - 1 + half], dim=-1)

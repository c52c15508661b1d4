"""The raw layout: each level's box map and class map, straight from the head's last convolutions."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from detlab.models.detector import Detector
from detlab.models.heads.base import cell_centres
from detlab.models.heads.predictions import decode_boxes, decode_offsets


class _Maps(nn.Module):
    def __init__(self, boxes: Iterable[nn.Module], scores: Iterable[nn.Module]) -> None:
        super().__init__()
        self.boxes, self.scores = nn.ModuleList(boxes), nn.ModuleList(scores)

    def forward(self, features: list[Tensor]) -> tuple[Tensor, ...]:
        levels = zip(features, self.boxes, self.scores, strict=True)
        return tuple(branch(x) for x, *branches in levels for branch in branches)


def with_raw_outputs(model: Detector) -> Detector:
    """Return a copy that gives the maps."""
    model = copy.deepcopy(model)
    model.model[-1] = _Maps(*model.head.raw_branches())
    return model


def decode_maps(maps: Sequence[Tensor], strides: Sequence[float], anchors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return boxes [B, A, 4] and scores [B, A, C]. YOLOv5 has `anchors` [L, K, 2], in pixels."""
    centres, cell_strides = cell_centres(maps[::2], strides)
    boxes, scores = (torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps[first::2]], 1) for first in (0, 1))
    if anchors is None:
        return decode_boxes(boxes.unflatten(-1, (4, -1)), centres, cell_strides), scores.sigmoid()
    sizes = anchors.repeat_interleave(torch.tensor([x[0, 0].numel() for x in maps[::2]]), dim=0)
    offsets = decode_offsets(boxes.unflatten(-1, (-1, 4)), sizes / cell_strides[:, None]) * cell_strides[:, None]
    chances = scores.unflatten(-1, (anchors.shape[1], -1)).sigmoid().flatten(1, 2)
    return (offsets + centres.repeat(1, 2)[:, None]).flatten(1, 2), chances[..., :1] * chances[..., 1:]

"""From a batch's candidates to each image's detections. All of it runs on the device that holds the candidates."""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from detlab.cfg.schema import Schema
from detlab.data.tiles import Pyramid
from detlab.models.accelerated import Candidates

MOST_CANDIDATES = 30_000  # that NMS looks at in an image, unless `max_detections` calls for more
# The boxes in one call of NMS. Its work grows with their square, but on a GPU each call also waits for the device.
NMS_CHUNK = {"cpu": 256, "cuda": 8192}
SAME_OBJECT = 0.5  # the IoU above which the boxes of two tiles show one object


class Thresholds(Schema):
    conf: float = Field(default=0.001, ge=0, le=1)
    """The score that a detection must exceed."""
    iou: float = Field(default=0.7, ge=0, le=1)
    """The overlap above which the weaker of two boxes of a class is suppressed."""
    max_detections: int | None = Field(default=300, ge=1)
    """The most detections in one image. None keeps them all."""
    multi_label: bool | Literal["both"] = True
    """Whether one box may be reported for several classes. With "both", what False gives follows, with ~labels."""
    classes: tuple[int, ...] | None = None
    """The only classes that are reported."""
    agnostic_nms: bool = False
    """Whether a box also suppresses those of other classes."""


class Found(NamedTuple):
    """The K detections of one image, best first."""

    boxes: NDArray[np.float64]  # [K, 4] xyxy
    scores: NDArray[np.float64]  # [K]
    labels: NDArray[np.int64]  # [K]


def _both_ways(thresholds: Thresholds) -> list[Thresholds]:
    return [thresholds.model_copy(update={"multi_label": multi_label}) for multi_label in (True, False)]


def _joined(multi: Found, single: Found) -> Found:
    return Found._make(map(np.concatenate, zip(multi, single._replace(labels=~single.labels), strict=True)))


def _parted(both: Found) -> tuple[Found, Found]:
    (boxes, scores, labels), at = both, (both.labels >= 0).sum()
    return Found(boxes[:at], scores[:at], labels[:at]), Found(boxes[at:], scores[at:], ~labels[at:])


def select(candidates: Candidates, images: int, thresholds: Thresholds, *, suppress: bool) -> list[Found]:
    """The best detections in each of a batch's `images`, after greedy NMS within each class if `suppress`.

    Of equal scores, the earlier anchor comes first. Only the detections that are kept go to the host.
    """
    if thresholds.multi_label == "both":
        multi, single = (select(candidates, images, way, suppress=suppress) for way in _both_ways(thresholds))
        return list(map(_joined, multi, single))
    owners, boxes, scores, labels = _ranked(candidates, thresholds)
    classes, most = candidates.scores.shape[1], thresholds.max_detections or len(scores)
    limit = max(MOST_CANDIDATES, 30 * most)
    rank, kept = _rank_within(owners), torch.zeros_like(owners, dtype=torch.bool)

    # A box is only ever suppressed by a better one, so once an image's best few leave enough, the rest cannot matter.
    looked_at, rows = 3 * most, (rank < (3 * most if suppress else most)).nonzero()[:, 0]
    while suppress and len(rows):
        groups = owners[rows] if thresholds.agnostic_nms else owners[rows] * classes + labels[rows]
        kept.index_fill_(0, rows[_survivors(boxes[rows], groups, thresholds.iou)], True)
        counts = owners.new_zeros(images).index_add_(0, owners, kept.long())
        unfinished = torch.zeros_like(counts).index_add_(0, owners, ((rank >= looked_at) & (rank < limit)).long())
        looked_at = min(3 * looked_at, limit)
        rows = (((counts < most) & (unfinished > 0))[owners] & (rank < looked_at)).nonzero()[:, 0]
    if suppress:
        rows = kept.nonzero()[:, 0]
        rows = rows[_rank_within(owners[rows]) < most]

    columns = boxes[rows], scores[rows, None], labels[rows, None], owners[rows, None]
    table = torch.cat([column.double() for column in columns], dim=1).cpu().numpy()
    parts = (table[start:stop] for start, stop in pairwise(np.searchsorted(table[:, 6], np.arange(images + 1))))
    return [Found(part[:, :4].copy(), part[:, 4].copy(), part[:, 5].astype(np.int64)) for part in parts]


def merge_tiles(pyramid: Pyramid, parts: Sequence[Found], thresholds: Thresholds) -> Found:
    """Join the detections of each of an image's windows, which are in that window's pixels.

    A box that its window cuts is left to another window. A box suppresses only those of other windows, so that what
    NMS or an NMS-free head has kept side by side stays.
    """
    if thresholds.multi_label == "both":
        ways = zip(zip(*map(_parted, parts), strict=True), _both_ways(thresholds), strict=True)
        return _joined(*(merge_tiles(pyramid, *way) for way in ways))
    windows = np.repeat(np.arange(len(parts)), [len(part.scores) for part in parts])
    boxes, scores, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
    boxes += np.tile(pyramid.windows[windows, :2], 2)
    left_over = pyramid.answers_for(windows, boxes)
    groups = np.zeros_like(labels) if thresholds.agnostic_nms else labels
    areas, centres = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), boxes[:, ::2].mean(axis=1)
    by_centre = centres.argsort()
    reach = np.searchsorted(centres[by_centre], boxes[:, ::2])  # above an IoU of a half, a box holds the other's centre

    kept: list[int] = []
    for row in np.argsort(-scores, kind="stable"):
        if left_over[row] and len(kept) != thresholds.max_detections:
            kept.append(row)
            near = by_centre[slice(*reach[row])]
            near = near[(groups[near] == groups[row]) & (windows[near] != windows[row])]
            sides = np.minimum(boxes[near, 2:], boxes[row, 2:]) - np.maximum(boxes[near, :2], boxes[row, :2])
            shared = sides.clip(min=0).prod(axis=1)
            left_over[near[shared > SAME_OBJECT * (areas[near] + areas[row] - shared)]] = False
    return Found(boxes[kept], scores[kept], labels[kept])


def _ranked(candidates: Candidates, thresholds: Thresholds) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The image, box, score and class of each finite box and class above `conf`: image by image, best first."""
    owners, boxes, scores = candidates
    finite = boxes.sum(dim=1).isfinite()
    if thresholds.multi_label:
        rows, labels = ((scores > thresholds.conf) & finite[:, None]).nonzero(as_tuple=True)
    else:
        rows = finite.nonzero()[:, 0]
        labels = scores.argmax(dim=1)[rows]
    if thresholds.classes is not None:
        wanted = torch.isin(labels, labels.new_tensor(thresholds.classes))
        rows, labels = rows[wanted], labels[wanted]
    order = scores[rows, labels].argsort(descending=True, stable=True)
    order = order[owners[rows[order]].argsort(stable=True)]
    rows, labels = rows[order], labels[order]
    return owners[rows], boxes[rows], scores[rows, labels], labels


def _rank_within(groups: Tensor) -> Tensor:
    """The place of each element among the equal ones of sorted `groups` [N]."""
    return torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)


def _survivors(boxes: Tensor, groups: Tensor, iou: float) -> Tensor:
    """The rows that NMS keeps within each group, of `boxes` [N, 4] whose groups are each ordered best first."""
    groups, order = groups.sort(stable=True)
    boxes = boxes[order].double()  # in fp32, moving them apart would round their corners
    boxes += groups[:, None] * (boxes.max() - boxes.min() + 1)  # so that boxes of two groups never meet
    priorities = torch.arange(len(boxes), 0, -1, device=boxes.device, dtype=torch.float64)
    cuts = torch.searchsorted(groups, groups[:: NMS_CHUNK[boxes.device.type]].contiguous()).tolist()
    chunks = pairwise(sorted({*cuts, len(boxes)}))  # each holds whole groups
    nms = load_nms()
    return order[torch.cat([start + nms(boxes[start:stop], priorities[start:stop], iou) for start, stop in chunks])]


@functools.cache
def load_nms() -> Callable[[Tensor, Tensor, float], Tensor]:
    """torchvision's NMS. Its compiled library loads in milliseconds, where importing the package takes a second."""
    spec = find_spec("torchvision")
    for library in Path(spec.origin).parent.glob("_C*") if spec and spec.origin else ():
        if library.suffix in EXTENSION_SUFFIXES:
            torch.ops.load_library(library)
    if not hasattr(torch.ops.torchvision, "nms"):
        import_module("torchvision")
    return torch.ops.torchvision.nms

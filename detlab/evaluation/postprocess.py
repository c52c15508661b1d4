"""From a network's dense boxes and scores to each image's detections."""

from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from detlab.cfg.schema import Schema

MOST_CANDIDATES = 30_000  # that NMS looks at, unless `max_detections` calls for more


class Thresholds(Schema):
    conf: float = Field(default=0.001, ge=0, le=1)
    """The score that a detection must exceed."""
    iou: float = Field(default=0.7, ge=0, le=1)
    """The overlap above which the weaker of two boxes of a class is suppressed."""
    max_detections: int = Field(default=300, ge=1)
    multi_label: bool = True
    """Whether one box may be reported for several classes."""


class Found(NamedTuple):
    """The K detections of one image, best first."""

    boxes: NDArray[np.float64]  # [K, 4] xyxy
    scores: NDArray[np.float64]  # [K]
    labels: NDArray[np.int64]  # [K]


def candidates(boxes: Tensor, scores: Tensor, thresholds: Thresholds) -> list[Found]:
    """What is above the confidence threshold in `boxes` [B, A, 4] and `scores` [B, A, C], on the host and unsorted."""
    best = scores.amax(dim=-1)
    images, anchors = ((best > thresholds.conf) & boxes.sum(dim=-1).isfinite()).nonzero(as_tuple=True)
    boxes, scores = boxes[images, anchors], scores[images, anchors]
    passed = scores > thresholds.conf if thresholds.multi_label else scores == best[images, anchors, None]
    rows, labels = passed.nonzero(as_tuple=True)
    columns = [column.cpu().numpy() for column in (boxes[rows], scores[rows, labels], labels)]
    starts = np.searchsorted(images[rows].cpu().numpy(), np.arange(len(best) + 1))
    return [Found(*(column[start:stop] for column in columns)) for start, stop in pairwise(starts)]


def select(found: Found, thresholds: Thresholds, *, suppress: bool) -> Found:
    """The best of an image's candidates, after greedy non-maximum suppression within each class if `suppress`.

    A box is only ever suppressed by a better one, so once the best few leave enough, the rest cannot matter.
    """
    most = thresholds.max_detections
    limit = min(len(found.scores), max(MOST_CANDIDATES, 30 * most))
    looked_at = 3 * most if suppress else most
    while True:
        kept = _best(found.scores, min(looked_at, limit))
        if suppress and len(kept):
            kept = kept[_survivors(found.boxes[kept], found.labels[kept], thresholds.iou)]
        if len(kept) >= most or looked_at >= limit:
            kept = kept[:most]
            return Found(found.boxes[kept].astype(float), found.scores[kept].astype(float), found.labels[kept])
        looked_at *= 3


def _best(scores: NDArray[np.float64], count: int) -> NDArray[np.int64]:
    """The rows of the `count` highest scores, best first. Of equal ones, the earlier comes first."""
    rows = np.flatnonzero(scores >= np.partition(scores, -count)[-count]) if count else np.arange(0)
    return rows[np.argsort(-scores[rows], kind="stable")[:count]]


def _survivors(boxes: NDArray[np.float64], labels: NDArray[np.int64], iou: float) -> NDArray[np.int64]:
    """The rows that NMS keeps, of boxes that are sorted best first."""
    corners = boxes[:, :2] + labels[:, None] * (float(np.ptp(boxes)) + 1)  # classes are moved apart, and never meet
    rectangles = np.hstack([corners, boxes[:, 2:] - boxes[:, :2]]).tolist()
    return np.asarray(cv2.dnn.NMSBoxes(rectangles, list(range(len(boxes), 0, -1)), 0, iou))

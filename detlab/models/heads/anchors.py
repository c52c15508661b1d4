"""How well anchor boxes suit a data set's boxes, and anchors that suit them better."""

import numpy as np

from detlab.models.heads.priors import Floats

MAX_RATIO = 4  # an anchor grows by at most this factor, and is matched within it
MOST_BOXES = 20_000  # that a fit looks at


def mismatch(sizes: Floats, anchors: Floats) -> Floats:
    """[M, N] the larger factor by which the width or height of `sizes` [M, 2] differs from that of N `anchors`."""
    return np.exp(np.abs(np.log(sizes.clip(min=1)[:, None] / anchors.reshape(-1, 2))).max(axis=2))


def recall(sizes: Floats, anchors: Floats) -> float:
    """The share of the boxes that some anchor can match."""
    return float((mismatch(sizes, anchors).min(axis=1) < MAX_RATIO).mean())


def fit_anchors(sizes: Floats, count: int) -> Floats:
    """[count, 2] anchors, smallest first: k-means on the logarithms of `sizes` [M, 2], from evenly ranked boxes."""
    logs = np.log(sizes.clip(min=1))
    logs = logs[logs.sum(axis=1).argsort(kind="stable")][:: -(-len(logs) // MOST_BOXES)]
    centres = logs[((np.arange(count) + 0.5) / count * len(logs)).astype(int)]
    for _ in range(30):
        nearest = np.square(logs[:, None] - centres).sum(axis=2).argmin(axis=1)
        for index in np.unique(nearest):
            centres[index] = logs[nearest == index].mean(axis=0)
    return np.exp(centres[centres.sum(axis=1).argsort()])

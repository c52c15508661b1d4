"""How well anchor boxes suit a data set's boxes, and anchors that suit them better."""

import warnings

import numpy as np

from detlab.models.heads.priors import Floats

MAX_RATIO = 4  # an anchor grows by at most this factor, and is matched within it
MOST_BOXES = 20_000  # that a fit looks at


def mismatch(sizes: Floats, anchors: Floats) -> Floats:
    """Return [M, N]: the larger factor by which a side of `sizes` [M, 2] differs from that of N `anchors`."""
    return np.exp(np.abs(np.log(sizes.clip(min=1)[:, None] / anchors.reshape(-1, 2))).max(axis=2))


def recall(sizes: Floats, anchors: Floats) -> float:
    """Return the share of the boxes that some anchor can match."""
    return float((mismatch(sizes, anchors).min(axis=1) < MAX_RATIO).mean())


def fit_anchors(sizes: Floats, count: int) -> Floats:
    """Fit anchors [count, 2], smallest first, by k-means on the logarithms of `sizes` [M, 2]."""
    from scipy.cluster.vq import kmeans2

    logs = np.log(sizes.clip(min=1))
    logs = logs[logs.sum(axis=1).argsort(kind="stable")][:: -(-len(logs) // MOST_BOXES)]
    centres = logs[((np.arange(count) + 0.5) / count * len(logs)).astype(int)]
    with warnings.catch_warnings(action="ignore"):  # a centre that has no box stays where it is
        centres, _ = kmeans2(logs, centres, iter=30, minit="matrix")
    return np.exp(centres[centres.sum(axis=1).argsort()])

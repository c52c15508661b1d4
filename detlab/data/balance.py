"""Rare classes, whose images are drawn more often than others.

This is repeat factor sampling (Gupta et al., arXiv 1908.03195), with a class's frequency taken from both its images and
its boxes (Yaman et al., arXiv 2305.08069).
"""

import numpy as np
from numpy.typing import NDArray

from detlab.data.dataset import Dataset

RARE = 35  # times fewer boxes, or images, than the commonest class has
MOST_CLASSES = 20  # with more, as in COCO, a long tail is usual, and the published recipes leave it as it is
USUAL_BALANCE = 0.5


def rarities(dataset: Dataset) -> NDArray[np.float64]:
    """Return [C]: how many times rarer each class is than the commonest, or 0 if it has no box to train on."""
    counts = np.sqrt(_counts(dataset).prod(axis=0))
    return counts.max() / np.where(counts, counts, np.inf)


def rare_classes(dataset: Dataset) -> list[str]:
    """Name the classes for which `balance: auto` draws images more often."""
    counts = _counts(dataset)
    present, rare = counts.all(axis=0), (RARE * counts <= counts.max(axis=1, keepdims=True)).any(axis=0)
    return [dataset.classes[label] for label in np.flatnonzero(present & rare) if present.sum() <= MOST_CLASSES]


def _counts(dataset: Dataset) -> NDArray[np.int64]:
    """Return [2, C]: each class's boxes that are trained on, and the images that hold them."""
    labels, classes = dataset.labels[~dataset.crowd], len(dataset.classes)
    in_images = np.unique(dataset.box_images[~dataset.crowd] * classes + labels) % classes
    return np.array([np.bincount(each, minlength=classes) for each in (labels, in_images)])

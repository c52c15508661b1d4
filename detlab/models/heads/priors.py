"""What a data set's boxes say of each level's outputs before any training."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

TYPICAL_SIDE = 6  # strides: the size of box that a level is best at
SPREAD = 1.0  # bins: how far an assigned anchor lies from the centre of its box


def levels_of(sizes: Floats, strides: Sequence[float]) -> NDArray[np.integer]:
    """[M] the level whose typical box is nearest in scale to each of `sizes` [M, 2]."""
    sides = np.sqrt(sizes.clip(min=1).prod(axis=1, keepdims=True))
    return np.abs(np.log(sides / (TYPICAL_SIDE * np.array(strides)))).argmin(axis=1)


def class_rates(
    levels: NDArray[np.integer], labels: NDArray[np.integer], classes: int, cells: Floats, images: int
) -> Floats:
    """[L, C] the boxes of each class for each cell, given the `cells` [L] of an image on each level.

    A tenth of each class is shared among the levels, and no class counts as absent, so that nothing is ruled out.
    """
    counts = np.bincount(levels * classes + labels, minlength=len(cells) * classes).reshape(len(cells), classes)
    shared = counts.sum(axis=0).clip(min=1) / len(cells)
    return (0.9 * counts + 0.1 * shared) / (images * cells[:, None])


def distance_biases(sizes: Floats, bins: int) -> Floats:
    """[4, bins] outputs that decode to the boxes `sizes` [M, 2], in strides, seen from near their centres.

    With one bin they are the mean distances, and with more the logarithms of their distribution.
    """
    halves = np.tile(np.vstack([sizes, (TYPICAL_SIDE, TYPICAL_SIDE)]).T / 2, (2, 1))  # a level may have no boxes
    if bins == 1:
        return halves.mean(axis=1, keepdims=True)
    halves = halves.clip(max=bins - 1)
    shares = np.stack([np.exp(-0.5 * ((halves - step) / SPREAD) ** 2).mean(axis=1) for step in range(bins)], axis=1)
    logits = np.log(shares + 1e-3)
    return logits - logits.mean(axis=1, keepdims=True)


def logit(chances: Floats) -> Floats:
    chances = chances.clip(1e-7, 1 - 1e-5)
    return np.log(chances / (1 - chances))

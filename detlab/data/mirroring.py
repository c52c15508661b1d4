"""Whether flipping the images would turn one class into another, as it turns "no left turn" into "no right turn"."""

import functools
import math
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from detlab.data.dataset import Dataset
from detlab.data.images import read_image
from detlab.utils.seeding import generator
from detlab.utils.threads import in_threads

CROP = 16  # the side of the thumbnails that are compared
MOST_OF_A_CLASS, MOST_IMAGES = 48, 1000
LEAST_LIKENESS = 0.6  # of a mirrored match, against the plain one: a shape that resembles nothing confuses nothing
LEAST_RISE = 0.3  # of the confusion between two classes, both ways
LEAST_EVIDENCE = 3  # boxes of each class that mirroring moves to the other


@functools.lru_cache(2)  # each arm of a study asks
def mirror_pairs(dataset: Dataset) -> list[tuple[str, str]]:
    """Return the pairs of classes whose objects, once mirrored, look like each other's.

    Each box's thumbnail is matched to its nearest neighbour in another image, as it is and mirrored. In a mirror pair,
    mirroring moves many matches to the other class, both ways. Names would not do, since they come in any language.
    """
    rows = _sample(dataset)
    classes, labels = np.unique(dataset.labels[rows], return_inverse=True)
    if len(classes) < 2:
        return []
    images = dataset.box_images[rows]
    parts = in_threads(lambda image: _thumbnails(dataset, image, rows[images == image]), np.unique(images))
    thumbnails = np.concatenate(parts).astype(np.float32)
    thumbnails -= thumbnails.mean(axis=(1, 2, 3), keepdims=True)
    plain, mirrored = thumbnails.reshape(len(rows), -1), thumbnails[:, :, ::-1].reshape(len(rows), -1)
    references = plain / (np.linalg.norm(plain, axis=1, keepdims=True) + 1e-6)

    before, after = (np.where(images[:, None] == images, -np.inf, each @ references.T) for each in (plain, mirrored))
    alike = after.max(axis=1) >= LEAST_LIKENESS * before.max(axis=1)
    moved = np.zeros((len(classes), len(classes)))
    np.add.at(moved, (labels, labels[after.argmax(axis=1)]), alike)
    np.add.at(moved, (labels, labels[before.argmax(axis=1)]), -1)
    rose = (moved >= LEAST_EVIDENCE) & (moved >= LEAST_RISE * np.bincount(labels)[:, None])
    return [(dataset.classes[a], dataset.classes[b]) for a, b in classes[np.argwhere(np.triu(rose & rose.T, 1))]]


def _sample(dataset: Dataset) -> NDArray[np.int64]:
    """Choose about as many boxes of each class, each from another image if there are enough. Return their rows."""
    rows = generator("mirroring").permutation(np.flatnonzero(~dataset.crowd))
    labels = dataset.labels[rows]
    classes = np.unique(labels)
    each = min(max(MOST_IMAGES // max(len(classes), 1), 2 * LEAST_EVIDENCE), MOST_OF_A_CLASS)
    return np.sort(np.concatenate([rows[:0], *(rows[labels == label][:each] for label in classes)]))


def _thumbnails(dataset: Dataset, image: int, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Return [K, CROP, CROP, 3] of these boxes, from the image at no more than the size that they need."""
    boxes, long_side = dataset.boxes[rows], dataset.sizes[image].max()
    scale = min(2 * CROP / (boxes[:, 2:] - boxes[:, :2]).min(), 1)
    pixels = read_image(dataset.path(image), math.ceil(long_side * scale), dataset.pixel_range)
    boxes = boxes * np.tile(pixels.shape[1::-1] / dataset.sizes[image], 2)
    starts = np.minimum(boxes[:, :2].round(), np.subtract(pixels.shape[1::-1], 1)).astype(int)
    stops = np.maximum(boxes[:, 2:].round(), starts + 1).astype(int)
    crops = (pixels[top:bottom, left:right] for (left, top), (right, bottom) in zip(starts, stops, strict=True))
    return cast(
        NDArray[np.uint8], np.stack([cv2.resize(crop, (CROP, CROP), interpolation=cv2.INTER_AREA) for crop in crops])
    )

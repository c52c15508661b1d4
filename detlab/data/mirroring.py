"""Whether flipping the images would make labels wrong, as it turns "no left turn" into "no right turn"."""

import functools
import math
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from detlab.data.dataset import Dataset, spread_sample
from detlab.data.images import read_image
from detlab.utils.seeding import generator
from detlab.utils.threads import in_threads

CROP = 16  # the side of the thumbnails that are compared
MOST_OF_A_CLASS, MOST_IMAGES = 48, 1000
LEAST_LIKENESS = 0.6  # of a mirrored match, against the plain one: a shape that resembles nothing confuses nothing
LEAST_CONFUSION = 0.3  # between two classes, both ways
LEAST_EVIDENCE = 3  # boxes of each class
LEAST_SHARED_IMAGES, LEAST_ORDERED = 10, 0.9  # in which two like classes keep to their sides, and in what share of them
LEAST_CORRELATION = 0.85  # with a mirrored object, of a place that has no label


@functools.lru_cache(2)  # each arm of a study asks
def why_not_to_flip(dataset: Dataset) -> str | None:
    """Say how flipping would make labels wrong, if it would. Names would not tell, since they come in any language.

    Each box's thumbnail is matched to its nearest neighbour in another image, as it is and mirrored.
    """
    rows = _sample(dataset)
    if not len(rows):
        return None
    classes, labels = np.unique(dataset.labels[rows], return_inverse=True)
    names, images = [dataset.classes[label] for label in classes], dataset.box_images[rows]
    parts = in_threads(lambda image: _thumbnails(dataset, image, rows[images == image]), np.unique(images))
    thumbnails = np.concatenate(parts).astype(np.float32)
    thumbnails += generator("ties").normal(0, 0.01, thumbnails.shape)  # so that blank ones match at random
    thumbnails -= thumbnails.mean(axis=(1, 2, 3), keepdims=True)
    plain, mirrored = thumbnails.reshape(len(rows), -1), thumbnails[:, :, ::-1].reshape(len(rows), -1)
    references = plain / (np.linalg.norm(plain, axis=1, keepdims=True) + 1e-6)
    before, after = (np.where(images[:, None] == images, -np.inf, each @ references.T) for each in (plain, mirrored))
    alike = after.max(axis=1) >= LEAST_LIKENESS * before.max(axis=1)

    confused, confused_mirrored = np.zeros((2, len(classes), len(classes)))
    np.add.at(confused, (labels, labels[before.argmax(axis=1)]), 1)
    np.add.at(confused_mirrored, (labels, labels[after.argmax(axis=1)]), alike)
    counts = np.bincount(labels)

    def pairs(matches: NDArray[np.float64]) -> NDArray[np.intp]:
        many = matches >= np.maximum(LEAST_CONFUSION * counts[:, None], LEAST_EVIDENCE)
        return np.argwhere(np.triu(many & many.T, 1))

    for a, b in pairs(confused_mirrored - confused):
        return f"'{names[a]}' and '{names[b]}' look like each other's mirror images"
    for a, b in pairs(np.maximum(confused, confused_mirrored)):
        if _keep_to_their_sides(dataset, classes[a], classes[b]):
            return f"'{names[a]}' and '{names[b]}' look alike, and differ by which is on the left"
    for a in np.flatnonzero(np.bincount(labels, alike) < counts / 2):  # these always face one way
        if _found_unlabelled(dataset, rows[labels == a], thumbnails[labels == a].mean(axis=0)[:, ::-1]):
            return f"the mirror image of '{names[a]}' appears without a label"
    return None


def _keep_to_their_sides(dataset: Dataset, first: int, second: int) -> bool:
    """Tell whether one class is nearly always left of the other, or right of it, in the images that show both."""
    centres, owners = dataset.boxes[:, ::2].mean(axis=1), dataset.box_images
    counts, sums = (
        np.array([np.bincount(owners, weights * (dataset.labels == label), len(dataset)) for label in (first, second)])
        for weights in (1, centres)
    )
    shared = counts.all(axis=0)
    left = np.less(*(sums[:, shared] / counts[:, shared]))
    return len(left) >= LEAST_SHARED_IMAGES and bool(max(left.mean(), 1 - left.mean()) >= LEAST_ORDERED)


def _found_unlabelled(dataset: Dataset, rows: NDArray[np.int64], template: NDArray[np.float32]) -> bool:
    """Search some images for a thumbnail, at the usual size of the boxes in `rows`, outside all labelled boxes."""
    sides = dataset.boxes[rows, 2:] - dataset.boxes[rows, :2]
    scale = CROP / np.median(sides / dataset.sizes[dataset.box_images[rows]].max(axis=1, keepdims=True), axis=0)
    few = spread_sample(dataset, MOST_OF_A_CLASS)

    def shows_it(image: int) -> bool:
        zoom = np.minimum(scale / few.sizes[image].max(), 1)  # so that an object takes a thumbnail's size
        size = np.maximum(few.sizes[image] * zoom, CROP).round().astype(int).tolist()
        pixels = cv2.resize(read_image(few.path(image), max(size), few.pixel_range), size, interpolation=cv2.INTER_AREA)
        match = cv2.matchTemplate(pixels.astype(np.float32), np.ascontiguousarray(template), cv2.TM_CCOEFF_NORMED)
        boxes = few.boxes[few.offsets[image] : few.offsets[image + 1]] * np.tile(zoom, 2) - CROP / 2
        for left, top, right, bottom in boxes.clip(min=0).round().astype(int):
            match[top : bottom + 1, left : right + 1] = 0
        return bool(match.max() >= LEAST_CORRELATION)

    return sum(in_threads(shows_it, range(len(few)))) >= LEAST_EVIDENCE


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

"""COCO's greedy matching, for all images at once: best score first, a detection takes the free object of best IoU.

The same boxes are matched once for each IoU threshold and size range. Each such criterion is one bit of an integer,
so one pass decides them all.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.records import Detections, GroundTruth

Indices = NDArray[np.int64]
Bits = NDArray[np.uint64]

PAIRS_AT_ONCE = 2**15  # bounds the memory, and keeps the work in the processor's cache


@dataclass(frozen=True, eq=False)
class Overlaps:
    """P overlaps of a detection and an object, sorted by turn, then by detection, then by its preference."""

    detections: Indices  # [P]
    objects: Indices  # [P]
    ious: NDArray[np.float64]  # [P]
    crowd: NDArray[np.bool_]  # [P] whether the object is a crowd
    turns: Indices  # [P] detections with the same turn are in different groups, so they never compete


def stable_order(*keys: Indices | Bits) -> Indices:
    """A stable argsort by keys that are not negative, the first key first. NumPy sorts 16-bit digits in linear time."""
    digits = [
        (key >> shift).astype(np.uint16)
        for key in reversed(keys)
        for shift in range(0, int(key.max(initial=1)).bit_length(), 16)
    ]
    return np.lexsort(digits)


def descending_keys(values: NDArray[np.float64]) -> Bits:
    """Keys for `stable_order` that put the largest value first."""
    bits = (values + 0.0).view(np.uint64)  # adding turns -0.0 into 0.0
    return np.where(values < 0, bits, bits ^ np.uint64(2**63 - 1))


def places_in_runs(keys: Indices) -> Indices:
    """[K] for each key, how many equal ones come directly before it."""
    positions = np.arange(len(keys))
    return positions - np.maximum.accumulate(positions * (np.diff(keys, prepend=-1) != 0))


def find_overlaps(
    boxes: NDArray[np.float64], groups: Indices, truth: GroundTruth, object_groups: Indices, *, least_iou: float
) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """Return the box, the object and the IoU of each overlap within a group, by object. `groups` must be sorted."""
    object_boxes, regions = truth.boxes, truth.regions
    firsts = np.searchsorted(groups, object_groups, side="left")
    counts = np.searchsorted(groups, object_groups, side="right") - firsts
    batch_starts = np.flatnonzero(np.diff(counts.cumsum() // PAIRS_AT_ONCE)) + 1
    found = []
    for batch in np.split(np.arange(len(counts)), batch_starts):
        objects, starts = batch.repeat(counts[batch]), counts[batch].cumsum() - counts[batch]
        detections = np.arange(len(objects)) + (firsts[batch] - starts).repeat(counts[batch])
        ious = _iou(boxes.take(detections, axis=0), object_boxes.take(objects, axis=0), regions[objects])
        close = np.flatnonzero(ious >= least_iou)
        found.append((detections[close], objects[close], ious[close]))
    detections, objects, ious = map(np.concatenate, zip(*found, strict=True))
    return detections, objects, ious


def overlaps_in_images(
    truth: GroundTruth, detections: Detections, *, least_iou: float
) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """Return the detection, the object and the IoU of each overlap, whatever their classes. Crowds are left out."""
    order, images = stable_order(detections.images), np.where(truth.crowd, -1, truth.images)
    boxes, groups = detections.boxes.take(order, axis=0), detections.images[order]
    rows, objects, ious = find_overlaps(boxes, groups, truth, images, least_iou=least_iou)
    return order[rows], objects, ious


def largest(
    count: int, owners: Indices, items: Indices, values: NDArray[np.float64]
) -> tuple[NDArray[np.float64], Indices]:
    """For each of `count` owners, return its largest value and the first item that has it, or else 0 and -1."""
    best, chosen = np.zeros(count), np.full(count, -1)
    np.maximum.at(best, owners, values)
    winners = np.flatnonzero(values == best[owners])[::-1]
    chosen[owners[winners]] = items[winners]
    return best, chosen


def find_pairs(
    boxes: NDArray[np.float64], groups: Indices, truth: GroundTruth, object_groups: Indices, *, least_iou: float
) -> Overlaps:
    """Pair detections with the objects of their group. They come sorted by group, and best first within it."""
    detections, objects, ious = find_overlaps(boxes, groups, truth, object_groups, least_iou=least_iou)
    contenders, contender_of_pair = np.unique(detections, return_inverse=True)
    turns = places_in_runs(groups[contenders])[contender_of_pair]
    later_first = len(truth.boxes) - objects  # of two equal overlaps, COCO takes the later object
    order = stable_order(turns, detections, descending_keys(ious), later_first)
    return Overlaps(detections[order], objects[order], ious[order], truth.crowd[objects[order]], turns[order])


def greedy_match(pairs: Overlaps, allowed: Bits) -> Bits:
    """Return [P] the criteria under which each pair is matched, out of those under which it is `allowed` [P]."""
    won = np.zeros_like(allowed)
    taken = np.zeros(pairs.objects.max(initial=0) + 1, allowed.dtype)
    playing = np.flatnonzero(allowed)
    choices = places_in_runs(pairs.detections[playing])
    turn_starts = np.flatnonzero(np.diff(pairs.turns[playing], prepend=-1))
    for start, stop in pairwise([*turn_starts, len(playing)]):
        turn = playing[start:stop]
        objects = pairs.objects[turn]
        free = allowed[turn] & ~taken[objects]
        won[turn] = free & ~_in_earlier_choices(free, choices[start:stop])
        taken[objects] |= won[turn] * ~pairs.crowd[turn]
    return won


def _in_earlier_choices(bits: Bits, choices: Indices) -> Bits:
    """The union of `bits` over the `choices[i]` items before item i, gathered in steps that double."""
    earlier = np.zeros_like(bits)
    earlier[1:] = bits[:-1] * (choices[1:] > 0)
    for power in range(int(choices.max()).bit_length()):
        step = 2**power
        earlier[step:] |= earlier[:-step] * (choices[step:] > step)
    return earlier


def _iou(boxes: NDArray[np.float64], objects: NDArray[np.float64], crowd: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Return the IoU [P] of pairs of xywh boxes, in pycocotools' order of operations so that rounding agrees."""
    x, y, width, height = boxes.T
    object_x, object_y, object_width, object_height = objects.T
    across = np.minimum(x + width, object_x + object_width) - np.maximum(x, object_x)
    down = np.minimum(y + height, object_y + object_height) - np.maximum(y, object_y)
    shared = np.maximum(across, 0) * np.maximum(down, 0)
    area = width * height
    union = np.where(crowd, area, area + object_width * object_height - shared)
    return shared / np.maximum(union, np.finfo(float).tiny)

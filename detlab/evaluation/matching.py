"""The match table: which detection found an object at which IoU threshold. Every figure is a sum over it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.pairing import (
    Bits,
    Indices,
    descending_keys,
    find_pairs,
    greedy_match,
    places_in_runs,
    stable_order,
)
from detlab.evaluation.records import Detections, GroundTruth
from detlab.utils.threads import in_threads

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = {"all": (0, 1e10), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # inclusive areas
COCO_CAP = 100  # COCO scores this many detections of one class in one image
DETECTIONS_AT_ONCE = 2**18  # classes never compete, so threads match them in parts of about this size


@dataclass(frozen=True, eq=False)
class MatchTable:
    """D detections, sorted by class and then from best to worst. K of them overlap an object; S is `len(SIZES)`.

    A detection that is matched but no hit lies on a crowd or an object of another size, and counts neither way.
    One that is not matched is a false positive in the size ranges that it fits.
    """

    truth: GroundTruth
    required: NDArray[np.bool_]  # [M, S] the objects that are to be found in each size range
    cap: int  # the ranks below it are scored

    sources: Indices  # [D] index into the detections that were matched
    images: Indices  # [D]
    labels: Indices  # [D]
    scores: NDArray[np.float64]  # [D]
    ranks: Indices  # [D] place among the detections of the same class and image, from 0
    fits: NDArray[np.bool_]  # [D, S] whether the detection's own area is in the size range

    rows: Indices  # [K] ascending index into D
    matched: NDArray[np.uint16]  # [K, S] bit t: it took an object at IOU_THRESHOLDS[t]
    hits: NDArray[np.uint16]  # [K, S] bit t: it took a required object
    objects: Indices  # [K] the required object that it took at IoU 0.5, or -1

    def at_iou_50(self) -> tuple[Indices, NDArray[np.bool_]]:
        """Return [D] the object that each detection found at IoU 0.5, or -1, and [D] whether it is a false positive."""
        objects, false = np.full(len(self.scores), -1), self.fits[:, 0].copy()
        objects[self.rows] = self.objects
        false[self.rows] &= self.matched[:, 0] & 1 == 0
        return objects, false


def fitting_cap(truth: GroundTruth) -> int:
    """Return COCO's cap, or twice the most objects of a class in an image (in whole hundreds) if those exceed it."""
    most = truth.most_of_one_class()
    return COCO_CAP if most <= COCO_CAP else -(-2 * most // 100) * 100


def match(truth: GroundTruth, detections: Detections, *, uncapped: bool = False) -> MatchTable:
    """Match up to `fitting_cap`, or all. A worse detection never changes a better one's match, so any cap is served."""
    cap = fitting_cap(truth)
    part_of_class = np.bincount(detections.labels).cumsum() // DETECTIONS_AT_ONCE
    parts = part_of_class[detections.labels]

    def match_part(part: int) -> MatchTable:
        sources = np.flatnonzero(parts == part)
        return _match(truth, detections.select(sources), sources, len(detections) if uncapped else cap)

    tables = in_threads(match_part, np.unique(part_of_class).tolist() or [0])
    starts = np.cumsum([0, *(len(table.scores) for table in tables[:-1])])
    rows = np.concatenate([table.rows + start for table, start in zip(tables, starts, strict=True)])
    columns = "sources", "images", "labels", "scores", "ranks", "fits", "matched", "hits", "objects"
    joined = {name: np.concatenate([getattr(table, name) for table in tables]) for name in columns}
    return MatchTable(truth, tables[0].required, cap, rows=rows, **joined)


def _match(truth: GroundTruth, detections: Detections, sources: Indices, cap: int) -> MatchTable:
    class_count = len(truth.classes)
    order = best_first(truth, detections, within=detections.labels)
    images, labels = detections.images[order], detections.labels[order]

    by_group = stable_order(images)
    groups = (images * class_count + labels)[by_group]
    ranks = np.empty_like(order)
    ranks[by_group] = ranks_by_group = places_in_runs(groups)
    scored = ranks_by_group < cap
    by_group, groups = by_group[scored], groups[scored]

    boxes = detections.boxes.take(order[by_group], axis=0)
    object_groups = truth.images * class_count + truth.labels
    pairs = find_pairs(boxes, groups, truth, object_groups, least_iou=IOU_THRESHOLDS[0])
    rows, row_of_pair = np.unique(by_group[pairs.detections], return_inverse=True)

    def by_row(won: Bits) -> Bits:
        unions = np.zeros(len(rows), np.uint64)
        np.add.at(unions, row_of_pair, won)  # each bit is won once, so sums are unions
        return unions

    required = _in_sizes(truth.areas) & ~truth.crowd[:, None]
    thresholds = (1 << np.searchsorted(IOU_THRESHOLDS, pairs.ious, side="right")) - 1
    wanted = required[pairs.objects]
    hits = by_row(won := greedy_match(pairs, _pack(thresholds[:, None] * wanted)))
    ignored = by_row(greedy_match(pairs, _pack(thresholds[:, None] * ~wanted) & ~hits[row_of_pair]))
    objects, taken = np.full(len(rows), -1), np.flatnonzero(_unpack(won)[:, 0] & 1)
    objects[row_of_pair[taken]] = pairs.objects[taken]

    kept = ranks < cap
    order = order[kept]
    return MatchTable(
        truth=truth,
        required=required,
        cap=cap,
        sources=sources[order],
        images=images[kept],
        labels=labels[kept],
        scores=detections.scores[order],
        ranks=ranks[kept],
        fits=_in_sizes((detections.boxes[:, 2] * detections.boxes[:, 3])[order]),
        rows=kept.cumsum()[rows] - 1,
        matched=_unpack(hits | ignored),
        hits=_unpack(hits),
        objects=objects,
    )


def best_first(truth: GroundTruth, detections: Detections, *, within: Indices) -> Indices:
    """Order the detections by `within`, then by falling score. Equal scores go by image id, and then as given."""
    return stable_order(within, descending_keys(detections.scores), truth.image_ranks()[detections.images])


def _in_sizes(areas: NDArray[np.float64]) -> NDArray[np.bool_]:
    """[K, S] whether each area is in each size range."""
    return np.array([(low <= areas) & (areas <= high) for low, high in SIZES.values()]).T


def _pack(thresholds: NDArray[np.int64]) -> Bits:
    """Pack masks [K, S] into integers [K] that hold the four size ranges side by side, 16 bits each."""
    return np.ascontiguousarray(thresholds, np.uint16).view(np.uint64).ravel()


def _unpack(packed: Bits) -> NDArray[np.uint16]:
    return packed.view(np.uint16).reshape(-1, len(SIZES))

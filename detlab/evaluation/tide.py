"""The mAP50 that each kind of error costs (Bolya et al. 2020, TIDE: A General Toolbox for Identifying Object
Detection Errors, arXiv 2008.08115). Each kind is mended alone, so the costs do not add up to all that is lost.
"""

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import IOU_THRESHOLDS, MatchTable
from detlab.evaluation.pairing import Indices, largest, overlaps_in_images, places_in_runs
from detlab.evaluation.records import Detections
from detlab.evaluation.scores import interpolate

FOREGROUND_IOU, BACKGROUND_IOU = IOU_THRESHOLDS[0], 0.1
ERRORS = {
    "class": "The box fits an object of another class.",
    "localisation": "The class is right, but the IoU is only 0.1 to 0.5.",
    "both": "The class is wrong, and the box is loose.",
    "duplicate": "A better detection has already found the object.",
    "background": "The box is on no labelled object.",
    "missed": "No box is on the object, not even a loose or misnamed one.",
}
CLASS, LOCALISATION, BOTH, DUPLICATE, BACKGROUND, MISSED = range(len(ERRORS))


def lost_ap(table: MatchTable, detections: Detections) -> dict[str, float]:
    """Return the gain in mAP50 from mending each kind of error, or nothing if there is no object to find."""
    truth, required, scored = table.truth, table.required[:, 0], table.ranks < table.cap
    if not required.any():
        return {}
    found, false = table.at_iou_50()
    hits, mistakes = np.flatnonzero((found >= 0) & scored), np.flatnonzero(false & scored)
    kinds, aims = _classify(table, detections.select(table.sources[mistakes]))

    # Of the errors that aim at an object that was not found, the best becomes a hit when it is mended. The rest go.
    unfound = required.copy()
    unfound[found[hits]] = False
    aiming = np.flatnonzero((aims >= 0) & unfound[aims])
    aiming = aiming[np.argsort(-table.scores[mistakes[aiming]], kind="stable")]
    mendable = aiming[np.unique(aims[aiming], return_index=True)[1]]
    unfound[aims[mendable]] = False
    objects, missed = (np.bincount(truth.labels[mask], minlength=len(truth.classes)) for mask in (required, unfound))
    ranking = table.labels - 1j * table.scores  # NumPy orders complex numbers as the table is ordered

    def ap_without(kind: int | None) -> NDArray[np.float64]:
        mended = mendable[kinds[mendable] == kind]
        labels, places = truth.labels[aims[mended]], mistakes[mended]
        if kind == CLASS:
            places = np.searchsorted(ranking, labels - 1j * table.scores[places])
        labels, places = np.append(table.labels[hits], labels), np.append(hits, places)
        order = np.lexsort((places, labels))
        labels, places, left = labels[order], places[order], mistakes[kinds != kind]
        before = np.searchsorted(left, places) - np.searchsorted(left, np.searchsorted(table.labels, labels))
        counts = objects - missed if kind == MISSED else objects
        return np.nan_to_num(interpolate(labels, places_in_runs(labels) + 1, before, counts).mean(axis=1))[objects > 0]

    base = ap_without(None)
    return {name: float((ap_without(kind) - base).mean()) for kind, name in enumerate(ERRORS)}


def _classify(table: MatchTable, mistakes: Detections) -> tuple[Indices, Indices]:
    """Return each false positive's kind, and the object that it would find with its class or box mended, or -1."""
    rows, objects, ious = overlaps_in_images(table.truth, mistakes, least_iou=BACKGROUND_IOU)
    same = mistakes.labels[rows] == table.truth.labels[objects]
    (own_iou, own), (other_iou, other) = (largest(len(mistakes), rows[m], objects[m], ious[m]) for m in (same, ~same))
    tests = {
        LOCALISATION: (own >= 0) & (own_iou <= FOREGROUND_IOU),
        CLASS: other_iou >= FOREGROUND_IOU,
        DUPLICATE: own >= 0,
        BOTH: other_iou > BACKGROUND_IOU,
    }
    kinds = np.select(list(tests.values()), list(tests), BACKGROUND)
    return kinds, np.select([kinds == LOCALISATION, kinds == CLASS], [own, other], -1)

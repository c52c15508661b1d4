"""What each object was taken for: COCO's matching at IoU 0.5, with the classes set aside."""

import numpy as np

from detlab.evaluation.matching import IOU_THRESHOLDS, best_first
from detlab.evaluation.pairing import Indices, find_pairs, play
from detlab.evaluation.records import Detections, GroundTruth


def outcomes(truth: GroundTruth, detections: Detections) -> tuple[Indices, Indices]:
    """The true and the predicted class of each match, missed object and false alarm. Class C is the background.

    Detections take objects of their own class first, so that two classes on one spot are not counted as confused.
    Crowds are left out, and so are the detections of their class that lie on them.
    """
    found = detections.select(best_first(truth, detections, within=detections.images))
    pairs = find_pairs(found.boxes, found.images, truth.boxes, truth.images, truth.crowd, least_iou=IOU_THRESHOLDS[0])
    agree = found.labels[pairs.detections] == truth.labels[pairs.objects]

    spare, missed = np.ones(len(found), bool), np.ones(len(truth.labels), bool)
    actual, predicted = [], []
    for allowed in (agree & ~pairs.crowd, agree & pairs.crowd, ~agree & ~pairs.crowd):
        free = spare[pairs.detections] & missed[pairs.objects]
        won = play(pairs, (allowed & free).astype(np.uint64)) > 0
        spare[pairs.detections[won]] = missed[pairs.objects[won]] = False
        actual.append(truth.labels[pairs.objects[won & ~pairs.crowd]])
        predicted.append(found.labels[pairs.detections[won & ~pairs.crowd]])

    misses, false_alarms, background = truth.labels[missed & ~truth.crowd], found.labels[spare], len(truth.classes)
    return (
        np.concatenate([*actual, misses, np.full_like(false_alarms, background)]),
        np.concatenate([*predicted, np.full_like(misses, background), false_alarms]),
    )

"""The labels that are likeliest to be wrong: those that a confident false positive contradicts."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from detlab.evaluation.matching import IOU_THRESHOLDS, MatchTable
from detlab.evaluation.pairing import Indices, largest, overlaps_in_images
from detlab.evaluation.records import Detections, GroundTruth, Id

Kind = Literal["missing_label", "wrong_class", "wrong_box"]
MISSING_LABEL, WRONG_CLASS, WRONG_BOX = range(3)
# Models make up objects more often than they misname one, and misname more often than they misplace a whole box.
WEIGHTS = np.array([0.7, 0.85, 1.0])
PRIOR_AGREEMENTS = 5  # which every class is credited with, so that one disagreement about a rare class is no habit
LEAST_EVIDENCE = 0.75  # as a share of the confidence
NEAR_IOU = 0.1
LISTED_SHARE, LISTED = 0.1, (20, 500)  # of the number of labels, within these bounds


@dataclass(frozen=True)
class Suspect:
    file: str
    image_id: Id
    kind: Kind
    reason: str
    suspicion: float  # it ranks the suspects, and is no probability
    detection: tuple[float, ...]  # xyxy
    label: tuple[float, ...] | None  # xyxy, unless the label is missing


def find_suspects(table: MatchTable, detections: Detections, confidence: float) -> list[Suspect]:
    """Rank the disagreements between the labels and a model whose best F1 is at `confidence`."""
    truth, (found, false), least = table.truth, table.at_iou_50(), max(LEAST_EVIDENCE * confidence, 0)
    support = np.zeros(len(truth.labels))  # the score of the detection that agrees with each label
    support[found[found >= 0]] = table.scores[found >= 0].clip(0)
    witnesses = detections.select(table.sources[false & (table.scores > least)]).one_class_a_box()
    kinds, objects, evidence = _disagreements(truth, witnesses, support)

    # A disagreement that is the model's habit with a class says less about any one label.
    cells, count = witnesses.labels * len(WEIGHTS) + kinds, len(truth.classes)
    agreements = np.bincount(truth.labels, support > confidence, count)[witnesses.labels] + PRIOR_AGREEMENTS
    habits = np.bincount(cells, evidence > confidence, count * len(WEIGHTS))[cells]
    suspicion = evidence * WEIGHTS[kinds] * agreements / (agreements + 2 * habits)

    order = np.argsort(-suspicion, kind="stable")
    order = order[evidence[order] > least]
    subjects = np.where(objects[order] < 0, ~order, objects[order])  # a label is listed once
    most = int(np.clip(LISTED_SHARE * len(truth.labels), *LISTED))
    order = order[np.sort(np.unique(subjects, return_index=True)[1])[:most]]
    names = truth.distinct_names()

    def describe(row: int) -> Suspect:
        image, labelled = witnesses.images[row], objects[row]
        given, seen = names[truth.labels[labelled]], f"'{names[witnesses.labels[row]]}' ({witnesses.scores[row]:.2f})"
        reasons = (
            f"A label may be missing: the model sees {seen} where there is none.",
            f"The class may be wrong: the label says '{given}', and the model sees {seen}.",
            f"The box may be misplaced: the model sees {seen} with an IoU under 0.5 to the label.",
        )
        return Suspect(
            file=truth.files[image] or str(truth.image_ids[image]),
            image_id=truth.image_ids[image],
            kind=get_args(Kind)[kinds[row]],
            reason=reasons[kinds[row]],
            suspicion=round(float(suspicion[row]), 4),
            detection=_corners(witnesses.boxes[row]),
            label=None if labelled < 0 else _corners(truth.boxes[labelled]),
        )

    return list(map(describe, order.tolist()))


def _disagreements(
    truth: GroundTruth, witnesses: Detections, support: NDArray[np.float64]
) -> tuple[Indices, Indices, NDArray[np.float64]]:
    """For each false positive, return the kind of label error that it shows, the label or -1, and the evidence.

    The evidence is its score, less for any support that the label has, and less for a misplaced box of another size,
    which is more likely a part or a group. A box that repeats a better one is no evidence.
    """
    rows, objects, ious = overlaps_in_images(truth, witnesses, least_iou=NEAR_IOU)
    same, fits = witnesses.labels[rows] == truth.labels[objects], ious >= IOU_THRESHOLDS[0]
    doubt = 1 - np.sqrt(support[objects] / witnesses.scores[rows])
    claims = np.flatnonzero((same != fits) & (doubt > 0))
    _, chosen = largest(len(witnesses), rows[claims], claims, (ious * doubt)[claims])
    chosen = chosen[chosen >= 0]

    kinds, aims, evidence = np.full(len(witnesses), MISSING_LABEL), np.full(len(witnesses), -1), witnesses.scores.copy()
    evidence[rows[fits]] = 0
    rows, objects, repeats = rows[chosen], objects[chosen], rows[same & fits]
    sides = np.sort([witnesses.boxes[rows, 2:], truth.boxes[objects, 2:]], axis=0)
    likeness = np.where(same[chosen], (sides[0] / sides[1]).prod(axis=1), 1)
    kinds[rows], aims[rows] = np.where(same[chosen], WRONG_BOX, WRONG_CLASS), objects
    evidence[rows] = witnesses.scores[rows] * doubt[chosen] * likeness
    evidence[repeats] = 0
    return kinds, aims, evidence


def _corners(box: NDArray[np.float64]) -> tuple[float, ...]:
    return tuple(np.append(box[:2], box[:2] + box[2:]).round(2).tolist())

"""Spoil 5% of a set's labels, and count how many of the top suspects are spoilt ones.

python benchmarks/suspects.py ground_truth.json predictions.json [--seeds 10]

A third of the spoilt labels are removed, a third get another class, and a third are shifted in any direction by 30 to
60% of their size. A suspect counts if it names a spoilt label's box, or if its detection lies on a removed label
(IoU 0.5). Each spoilt label counts once, and the set's own label errors count against the suspects.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools.mask import iou

from detlab.evaluation.analysis import Analysis
from detlab.evaluation.coco_files import read_detections, read_ground_truth
from detlab.evaluation.records import GroundTruth
from detlab.evaluation.suspects import Suspect
from detlab.utils.boxes import xyxy_to_xywh

SHARE = 0.05


def spoil(truth: GroundTruth, seed: int) -> tuple[GroundTruth, GroundTruth]:
    """Return the labels with some spoilt, and the spoilt ones alone, which include the removed."""
    random, classes = np.random.default_rng(seed), len(truth.classes)
    spoilt = random.choice(np.flatnonzero(~truth.crowd), round(SHARE * (~truth.crowd).sum()), replace=False)
    removed, shifted, *renamed = np.array_split(spoilt, 3 if classes > 1 else 2)
    boxes, labels = truth.boxes.copy(), truth.labels.copy()
    angles, lengths = random.uniform(0, 2 * np.pi, len(shifted)), random.uniform(0.3, 0.6, (len(shifted), 1))
    boxes[shifted, :2] += np.column_stack([np.cos(angles), np.sin(angles)]) * lengths * boxes[shifted, 2:]
    for rows in renamed:
        labels[rows] = (labels[rows] + random.integers(1, classes, len(rows))) % classes
    columns = vars(replace(truth, boxes=boxes, labels=labels))

    def only(rows: np.ndarray) -> GroundTruth:
        return replace(truth, **{key: columns[key][rows] for key in ("images", "labels", "boxes", "areas", "crowd")})

    return only(np.delete(np.arange(len(labels)), removed)), only(spoilt)


def are_spoilt(suspects: list[Suspect], spoilt: GroundTruth) -> list[bool]:
    places, unseen, answers = {key: at for at, key in enumerate(spoilt.image_ids)}, np.ones(len(spoilt.labels)), []
    for suspect in suspects:
        box = xyxy_to_xywh(np.array([suspect.label or suspect.detection]))
        ious = iou(box, spoilt.boxes, [0] * len(unseen))[0] * (spoilt.images == places[suspect.image_id]) * unseen
        answers.append(bool(ious.max() >= (0.95 if suspect.label else 0.5)))
        unseen[ious.argmax()] *= not answers[-1]
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ground_truth", type=Path)
    parser.add_argument("detections", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    truth = read_ground_truth(options.ground_truth)
    detections, answers = read_detections(options.detections, truth), []
    for seed in range(options.seeds):
        labels, spoilt = spoil(truth, seed)
        answers.append(are_spoilt(Analysis(labels, detections).scores.suspects, spoilt))
    count, clean = len(spoilt.labels), Analysis(truth, detections).scores
    print(f"mAP50 {100 * clean.mAP50:.1f}, {len(clean.suspects)} suspects before {count} labels are spoilt.")
    for top in (10, 20, count):
        shares = [sum(each[:top]) / top for each in answers]
        print(f"Spoilt among the top {top}: {np.mean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})")
    print(f"Spoilt labels among all the suspects: {np.mean([sum(each) for each in answers]) / count:.0%}")


if __name__ == "__main__":
    main()

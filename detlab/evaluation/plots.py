"""The pictures of one evaluation: precision-recall curves, the confusion matrix, and sample detections."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from detlab.data.images import read_image
from detlab.evaluation.matching import IOU_THRESHOLDS, MatchTable
from detlab.evaluation.pairing import Indices, Overlaps, find_pairs, greedy_match, stable_order
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scores import RECALL_LEVELS, Curves
from detlab.utils.boxes import xywh_to_xyxy
from detlab.utils.drawing import TILE_SIDE, Tile, colour, figure, legible, save_sheet, shorten

NAMED_CURVES = 8
MATRIX_CLASSES = 20
SAMPLE_IMAGES = 6


def plot_precision_recall(path: Path, table: MatchTable) -> None:
    """Plot each class's curve at IoU 0.5, and their mean. The most frequent classes are named, and the others grey."""
    truth, curves = table.truth, Curves(table).precision()[0]
    names, labels = _legible_names(truth), most_frequent(truth.labels[~truth.crowd])
    named, others = labels[:NAMED_CURVES], labels[NAMED_CURVES:]
    with figure(path, (7.5, 4.5), names) as drawing:
        axes = drawing.subplots()
        axes.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02), title="At IoU 0.5")
        if not len(labels):
            return
        mean = curves[labels].mean(axis=0)
        lines = axes.plot(RECALL_LEVELS, mean, color="black", linewidth=2.5, zorder=3)
        captions = [f"mAP50  {100 * mean.mean():.1f}"]
        for label in named.tolist():
            lines += axes.plot(RECALL_LEVELS, curves[label], color=colour(label), linewidth=1.2)
            captions.append(f"{shorten(names[label])}  {100 * curves[label].mean():.1f}")
        if len(others):
            lines += axes.plot(RECALL_LEVELS, curves[others].T, color="0.88", linewidth=0.6, zorder=1)[:1]
            captions.append(f"{len(others)} more")
        drawing.legend(lines, captions, loc="outside right upper", title="AP50", alignment="left")


def plot_confusion(path: Path, truth: GroundTruth, detections: Detections, *, confidence: float) -> None:
    """Plot the confusion matrix, shaded by each count's share of its row. Of many classes, the rare share a row."""
    names, counts = _confusion(truth, detections.select(detections.scores >= confidence))
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    side = 3.2 + 0.28 * len(names)
    with figure(path, (side, side), names) as drawing:
        axes = drawing.subplots()
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(names) + 1), [*names, "(missed)"], rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names) + 1), [*names, "(background)"])
        axes.set(xlabel="Predicted", ylabel="True", title=f"At IoU 0.5 and confidence {confidence:.2f}")
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), color=ink, fontsize=8, ha="center", va="center")


def plot_samples(
    path: Path, truth: GroundTruth, detections: Detections, image_path: Callable[[int], Path], *, confidence: float
) -> None:
    """Draw images from all over the split, each twice: with its labels, and with its detections."""
    names, tiles = _legible_names(truth), []
    for index in np.unique(np.linspace(0, len(truth.image_ids) - 1, SAMPLE_IMAGES).astype(int)).tolist():
        image = read_image(image_path(index), TILE_SIDE, truth.pixel_range)
        scale = TILE_SIDE / truth.sizes[index].max()
        objects = (truth.images == index) & ~truth.crowd
        boxes, labels = xywh_to_xyxy(truth.boxes[objects]) * scale, truth.labels[objects]
        tiles.append(Tile(image, boxes, labels, [names[label] for label in labels], image_path(index).name))

        found = detections.select((detections.images == index) & (detections.scores >= confidence))
        found = found.one_class_a_box()
        captions = [f"{names[label]} {score:.2f}" for label, score in zip(found.labels, found.scores, strict=True)]
        title = f"Detections at confidence {confidence:.2f}"
        tiles.append(Tile(image, xywh_to_xyxy(found.boxes) * scale, found.labels, captions, title))
    save_sheet(path, tiles)


def most_frequent(labels: Indices) -> Indices:
    """The classes that occur, the most frequent first."""
    classes, counts = np.unique(labels, return_counts=True)
    return classes[np.argsort(-counts, kind="stable")]


def _confusion(truth: GroundTruth, detections: Detections) -> tuple[list[str], Indices]:
    """K names, and counts [K + 1, K + 1] by true and predicted class, with the background last."""
    all_names, shown = _legible_names(truth), np.arange(len(truth.classes))
    if len(shown) > MATRIX_CLASSES + 1:
        shown = most_frequent(truth.labels[~truth.crowd])[:MATRIX_CLASSES]
    names = [shorten(all_names[label], 20) for label in shown]
    if len(shown) < len(all_names):
        names.append(f"({len(all_names) - len(shown)} more)")
    places = np.full(len(all_names) + 1, len(shown))
    places[shown], places[-1] = np.arange(len(shown)), len(names)
    actual, predicted = confusion_pairs(truth, detections)
    counts = np.zeros((len(names) + 1, len(names) + 1), np.int64)
    np.add.at(counts, (places[actual], places[predicted]), 1)
    return names, counts


def _legible_names(truth: GroundTruth) -> list[str]:
    return [legible(name, label) for label, name in enumerate(truth.distinct_names())]


def confusion_pairs(truth: GroundTruth, detections: Detections) -> tuple[Indices, Indices]:
    """Return the true and the predicted class of each match, miss and false positive. Class C is the background.

    As in `predict`, a box has only its best class. Best score first, each takes a free object at IoU 0.5: one of its
    own class if there is any, and else one of another. Crowds, and the detections of their class on them, are left out.
    """
    found = detections.one_class_a_box()
    pairs = find_pairs(found.boxes, found.images, truth, truth.images, least_iou=IOU_THRESHOLDS[0])
    differ = found.labels[pairs.detections] != truth.labels[pairs.objects]
    order = stable_order(pairs.turns, pairs.detections, 2 * differ + pairs.crowd)
    pairs, differ = Overlaps(*(column[order] for column in vars(pairs).values())), differ[order]
    won = greedy_match(pairs, (~(differ & pairs.crowd)).astype(np.uint64)) > 0

    matches, background = won & ~pairs.crowd, len(truth.classes)
    misses = truth.labels[np.setdiff1d(np.flatnonzero(~truth.crowd), pairs.objects[won])]
    false_positives = np.delete(found.labels, pairs.detections[won])
    return (
        np.concatenate([truth.labels[pairs.objects[matches]], misses, np.full_like(false_positives, background)]),
        np.concatenate([found.labels[pairs.detections[matches]], np.full_like(misses, background), false_positives]),
    )

"""Reads the results files of other programs, whose ids need not be those of the ground truth.

Ultralytics writes a file's stem as `image_id`, its name as `file_name`, and a class's number plus 1 as `category_id`.
YOLOv5 writes the stem and the class's number. `detlab predict` writes paths and the names of classes.
"""

import filecmp
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np

from detlab.data.dataset import Dataset
from detlab.evaluation.coco_files import RESULTS_FORMAT, CocoResult, IdColumn, decode, detections_of, id_text
from detlab.evaluation.matching import match
from detlab.evaluation.pairing import Indices
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scores import Curves, defined_mean
from detlab.utils.console import log
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute

UNKNOWN, AMBIGUOUS = -1, -2
COCO_CATEGORY_IDS = [key for key in range(1, 91) if key not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
IMAGE_IDS, STEMS = "the data's image ids", "file names without their suffix"
CATEGORY_IDS, FROM_ONE, FROM_ZERO = "the data's category ids", "class numbers from 1", "class numbers from 0"
LEAST_OBJECTS, LEAST_GAIN, LEAST_RATIO = 4, 0.1, 3  # at which another reading's mAP50 shows that ids are misread
REMEDY = "Give each item a `file_name` and a `category_name`, which settle it."

Readings = dict[str, Indices]  # what each distinct id would stand for, by the description of the reading


class NamedResult(CocoResult):
    file_name: str | None = None
    category_name: str | int | None = None


class PredictedBox(msgspec.Struct, gc=False):
    box: tuple[float, float, float, float]  # xyxy
    score: float
    label: int
    name: str = msgspec.field(name="class")


class PredictedImage(msgspec.Struct):
    file: str
    detections: list[PredictedBox]


def read_results(path: Path, truth: GroundTruth, *, same_ids: bool = True) -> Detections:
    """Read COCO results, or the `predictions.json` of Ultralytics or of `detlab predict`.

    With `same_ids`, ids are taken to be the ground truth's unless the file shows otherwise. Without it, they must have
    just one reading. Either way, a file whose boxes plainly fit another reading is refused.
    """
    try:
        results = decode(path, list[NamedResult], expected=RESULTS_FORMAT)
    except DetlabError as error:
        try:
            predicted = decode(path, list[PredictedImage], expected=RESULTS_FORMAT)
        except DetlabError:
            raise error from None
        return _from_predict(path, predicted, truth)

    place, first = f"{path}: $", results[0] if results else NamedResult(0, 0, (0, 0, 0, 0), 0)
    by_ultralytics = first.file_name is not None and id_text(first.image_id) in _stems(first.file_name)
    if first.file_name and any(truth.files) and (by_ultralytics or not same_ids):
        images = IdColumn(results, "file_name", place)
        image_readings = {"file names": _find_files(images.texts, truth.files)}
    else:
        images = IdColumn(results, "image_id", place)
        image_readings = {IMAGE_IDS: images.find(truth.image_ids), STEMS: _find_stems(images.texts, truth.files)}
    if first.category_name is not None and _find_classes([str(first.category_name)], truth)[0] >= 0:
        labels = IdColumn(results, "category_name", place)
        label_readings = {"class names": _find_classes(labels.texts, truth)}
    else:
        labels = IdColumn(results, "category_id", place)
        label_readings = _label_readings(labels, truth, by_ultralytics)

    known = {"file_name": truth.files, "image_id": truth.image_ids, "category_name": truth.classes}
    rules = ("first", "any") if by_ultralytics else ("first", "first") if same_ids else ("only", "only")
    image_readings = _plausible(images, image_readings, known[images.field], rules[0])
    label_readings = _plausible(labels, label_readings, known.get(labels.field, truth.category_ids), rules[1])
    found = detections_of(results, np.empty(0, np.int64), np.empty(0, np.int64), place=place)
    candidates = {
        f"{image_text} and {label_text}": replace(found, images=image[images.rows], labels=label[labels.rows])
        for (image_text, image), (label_text, label) in product(image_readings.items(), label_readings.items())
    }
    _refuse_misread(path, truth, candidates)
    return next(iter(candidates.values()))


def read_results_on_data(
    path: Path, data: Path, split: str, skip_bad: bool
) -> tuple[Dataset, dict[str, int], GroundTruth, Detections]:
    """Read a split, its counts, and results on it.

    Data with no val split gives its hold-out if that has all the results' images, and otherwise all its images.
    """
    from detlab.data.readers import read_data  # late, since scoring against --gt needs no image library

    options: list[dict[str, Any]] = [{}, {"version": 1}, {"whole": True}]
    while True:
        read = read_data(data, (split,), skip_bad=skip_bad, **options.pop(0))
        dataset = read.splits[split]
        truth = GroundTruth.from_dataset(dataset)
        paths = tuple(str(absolute(file)) for file in dataset.paths())
        try:
            found = read_results(path, replace(truth, files=paths), same_ids=False)
        except DetlabError:
            if read.made_split and split == "val":
                continue
            raise
        for note in read.notes:
            log.info(note)
        return dataset, read.counts, truth, found


def _label_readings(labels: IdColumn, truth: GroundTruth, by_ultralytics: bool) -> Readings:
    """Return the readings of category ids, the likeliest first."""
    count = len(truth.classes)
    readings = {CATEGORY_IDS: labels.find(truth.category_ids), FROM_ONE: labels.find(range(1, count + 1))}
    if by_ultralytics and truth.category_ids == tuple(range(count)):
        readings = dict(reversed(readings.items()))
    if count == len(COCO_CATEGORY_IDS):
        readings["COCO's category ids"] = labels.find(COCO_CATEGORY_IDS)
    return readings | {FROM_ZERO: labels.find(range(count))}


def _plausible(column: IdColumn, readings: Readings, known: Sequence[object], rule: str) -> Readings:
    """Return the distinct readings that explain every id. By `rule`, the first must, or any may, or only one may."""
    distinct: Readings = {}
    for text, indices in readings.items():
        if UNKNOWN not in indices and not any(np.array_equal(indices, other) for other in distinct.values()):
            distinct[text] = indices
    if rule == "first" or not distinct:
        column.require_known(next(iter(readings.values())), known)
    if rule == "only" and len(distinct) > 1:
        raise DetlabError(
            f"{column.place}[*].{column.field} is ambiguous: it could hold {' or '.join(distinct)}. {REMEDY} "
            "If they are the ids of a COCO annotation file, give that as --gt."
        )
    if AMBIGUOUS in (chosen := next(iter(distinct.values()))):
        name = column.texts[chosen.tolist().index(AMBIGUOUS)]
        raise DetlabError(
            f"{column.place}[*].{column.field} is ambiguous: several images are called {name!r}. "
            "Give the images different names, or give each item a `file_name` that includes its folder."
        )
    return {text: indices for text, indices in distinct.items() if AMBIGUOUS not in indices}


def _refuse_misread(path: Path, truth: GroundTruth, candidates: dict[str, Detections]) -> None:
    """Raise if the boxes fit the objects far better under another reading of the ids than under the first."""
    if len(candidates) == 1 or np.count_nonzero(~truth.crowd) < LEAST_OBJECTS:
        return
    fits = {text: defined_mean(Curves(match(truth, found)).precision()[0]) or 0 for text, found in candidates.items()}
    chosen, best = next(iter(fits)), max(fits, key=fits.__getitem__)
    if fits[best] > max(LEAST_RATIO * fits[chosen], fits[chosen] + LEAST_GAIN):
        raise DetlabError(
            f"{path}: its ids are ambiguous. As {chosen}, they give mAP50 {100 * fits[chosen]:.1f}; "
            f"as {best}, {100 * fits[best]:.1f}. Renumber them. If they are right, give each item a `category_name`."
        )


def _from_predict(path: Path, predicted: Sequence[PredictedImage], truth: GroundTruth) -> Detections:
    """Images and classes that the data lacks are left out, as when `val` runs the weights itself."""
    images = _find_files([image.file for image in predicted], truth.files).tolist()
    records: dict[int, PredictedImage] = {}
    for index, image in zip(images, predicted, strict=True):
        if index == UNKNOWN or (index >= 0 and _differ(Path(image.file), Path(truth.files[index]))):
            continue
        if index == AMBIGUOUS or index in records:
            raise DetlabError(
                f"{path}: {image.file} is ambiguous, as several images have that name. "
                "Run `predict` on the split's own folder, and give the dataset as --data."
            )
        records[index] = image
    if missing := [file for index, file in enumerate(truth.files) if index not in records]:
        raise DetlabError(
            f"{path} lacks {len(missing):,} of the {len(truth.files):,} images to score, such as '{missing[0]}'. "
            "Run `predict` on all of the split's images."
        )

    boxes = [(index, box) for index, image in records.items() for box in image.detections]
    numbers = {box.name: box.label for _, box in boxes}
    labels = dict(zip(numbers, _find_classes(list(numbers), truth).tolist(), strict=True))
    if labels and max(labels.values()) < 0:
        if not (all(map(str.isdecimal, numbers)) or all(map(str.isdecimal, truth.classes))):
            raise DetlabError(
                f"{path}: its classes ({', '.join(list(numbers)[:8])}) share no name with the data's "
                f"({', '.join(truth.classes[:8])}). Use the data that the model was trained for."
            )
        labels = {name: number if 0 <= number < len(truth.classes) else UNKNOWN for name, number in numbers.items()}
    kept = [(index, box) for index, box in boxes if labels[box.name] >= 0]
    if len(kept) < len(boxes) or len(records) < len(predicted):
        log.warning(
            f"{path}: left out {len(predicted) - len(records):,} images that are not in the split, "
            f"and {len(boxes) - len(kept):,} detections of classes that are not in the data."
        )
    corners = np.array([box.box for _, box in kept]).reshape(-1, 4)
    xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()
    results = [CocoResult(0, 0, bbox, box.score) for bbox, (_, box) in zip(xywh, kept, strict=True)]
    owners, classes = np.array([(index, labels[box.name]) for index, box in kept], np.int64).reshape(-1, 2).T
    return detections_of(results, owners, classes, place=f"{path}: the detection ")


def _differ(file: Path, other: Path) -> bool:
    """Whether both files are here, and hold different images."""
    return file.is_file() and other.is_absolute() and other.is_file() and not filecmp.cmp(file, other)


def _find_files(names: Sequence[str], files: Sequence[str]) -> Indices:
    """For each name, find the file with the same last parts. Of several, the one that shares most parts wins."""
    by_ending = defaultdict(list)
    for index, file in enumerate(files):
        for ending in _endings(file):
            by_ending[ending].append(index)
    found = (next((by_ending[ending] for ending in _endings(name) if ending in by_ending), []) for name in names)
    return np.array([_only(indices) for indices in found], np.int64)


def _endings(file: str) -> list[tuple[str, ...]]:
    parts = PureWindowsPath(file).parts  # which splits at either kind of slash
    return [parts[start:] for start in range(len(parts))]


def _find_stems(texts: Sequence[str], files: Sequence[str]) -> Indices:
    by_stem = defaultdict(list)
    for index, file in enumerate(files):
        for stem in _stems(file):
            by_stem[stem].append(index)
    return np.array([_only(by_stem[text]) for text in texts], np.int64)


def _stems(file: str) -> set[str]:
    """Return the ids that YOLO programs give an image: its stem, which loses its leading zeros if it is a number."""
    stem = file.replace("\\", "/").rpartition("/")[2].rsplit(".", 1)[0]
    return {stem, stem.lstrip("0") or "0"} if stem.isdecimal() else {stem}


def _find_classes(names: Sequence[str], truth: GroundTruth) -> Indices:
    """Find each name among the classes, at need without regard to case and underscores."""

    def plain(name: str) -> str:
        return name.casefold().replace("_", " ").strip()

    places = {key(name): label for key in (plain, str) for label, name in enumerate(truth.classes)}
    return np.array([places.get(name, places.get(plain(name), UNKNOWN)) for name in names], np.int64)


def _only(indices: Sequence[int]) -> int:
    return UNKNOWN if not indices else indices[0] if len(indices) == 1 else AMBIGUOUS

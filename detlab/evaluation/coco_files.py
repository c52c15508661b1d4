"""Reads and writes COCO's two JSON files, the ground truth and the results. Only the fields of boxes are read."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from detlab.data.readers.tree import decode_json, parse_file
from detlab.evaluation.pairing import Indices
from detlab.evaluation.records import Detections, GroundTruth, Id, of_one_type
from detlab.utils.errors import DetlabError

SIZE_LIMIT = 2**30

Content = TypeVar("Content")
WrittenId = int | float | str  # an id that passed through a tensor is often written 17.0
Side = Annotated[float, msgspec.Meta(ge=0, le=2**31)]
GROUND_TRUTH_FORMAT = (
    "COCO ground truth is an object with the lists `images` and `categories`, whose items have an `id`, and "
    "`annotations`, whose items have `image_id`, `category_id` and `bbox` (left, top, width, height)."
)
RESULTS_FORMAT = (
    "COCO results are a list whose items have `image_id`, `category_id`, `bbox` (left, top, width, height) and `score`."
)
IMAGE_REMEDY = "Check that the ground truth lists all the images, and is of the same split."
CLASS_REMEDY = "Write the ground truth's category ids, not the numbers of a model's classes."


class CocoBox(msgspec.Struct, gc=False):
    image_id: WrittenId
    category_id: WrittenId
    bbox: tuple[float, float, float, float]  # left, top, width, height


class CocoResult(CocoBox):
    score: float


class CocoAnnotation(CocoBox):
    area: float | None = None
    iscrowd: bool | float | None = None


class CocoImage(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | None = None
    width: Side | None = None
    height: Side | None = None


class CocoCategory(msgspec.Struct, gc=False):
    id: int | str
    name: str | int | None = None


class CocoInstances(msgspec.Struct):
    images: list[CocoImage]
    categories: list[CocoCategory]
    annotations: list[CocoAnnotation]
    crowds_are_difficult: bool = False  # detlab's own key


def decode(path: Path, schema: type[Content], *, expected: str) -> Content:
    """Decode a JSON file. `expected` is the sentence that tells the user what it should hold."""
    return parse_file(str(path), lambda content: decode_json(content, schema, expected), limit=SIZE_LIMIT)


def read_ground_truth(path: Path) -> GroundTruth:
    """Read an annotation file as it is: nothing is clipped or left out. A missing area is the box's."""
    content = decode(path, CocoInstances, expected=GROUND_TRUTH_FORMAT)
    images, categories, objects = content.images, content.categories, content.annotations
    image_ids = _distinct([image.id for image in images], place=f"{path}: $.images")
    category_ids = _distinct([category.id for category in categories], place=f"{path}: $.categories")

    place = f"{path}: $.annotations"
    boxes = _boxes(objects, place=place)
    _require(boxes[:, 2:] >= 0, place, "has a `bbox` of negative width or height. Mend or remove it.")
    areas = np.array([item.bbox[2] * item.bbox[3] if item.area is None else item.area for item in objects])
    _require(np.isfinite(areas) & (areas >= 0), place, "has an impossible `area`. Leave it out to use the box's.")
    return GroundTruth(
        classes=tuple(str(category.id if category.name is None else category.name) for category in categories),
        category_ids=category_ids,
        image_ids=image_ids,
        files=tuple(image.file_name or "" for image in images),
        sizes=np.array([(image.width or 0, image.height or 0) for image in images], np.int64),
        images=_indices(objects, "image_id", image_ids, place=place),
        labels=_indices(objects, "category_id", category_ids, place=place),
        boxes=boxes,
        areas=areas,
        crowd=np.array([bool(item.iscrowd) for item in objects], bool),
        difficult=content.crowds_are_difficult,
    )


def read_detections(path: Path, truth: GroundTruth) -> Detections:
    """Read a results file, which may be an empty list. Each of its ids must be one of the ground truth's."""
    results, place = decode(path, list[CocoResult], expected=RESULTS_FORMAT), f"{path}: $"
    images = _indices(results, "image_id", truth.image_ids, place=place)
    return detections_of(
        results, images, _indices(results, "category_id", truth.category_ids, place=place), place=place
    )


def detections_of(results: Sequence[CocoResult], images: Indices, labels: Indices, *, place: str) -> Detections:
    scores = np.fromiter(map(attrgetter("score"), results), np.float64, len(results))
    _require(np.isfinite(scores), place, "has a `score` that is not finite. Mend or remove it.")
    return Detections(images, labels, _boxes(results, place=place), scores)


def ground_truth_as_coco(truth: GroundTruth) -> dict[str, Any]:
    """An annotation file with the data's own image and category ids. pycocotools never matches annotation id 0."""
    image_ids, category_ids = of_one_type(truth.image_ids), of_one_type(truth.category_ids)
    images = zip(image_ids, truth.files, truth.sizes.tolist(), strict=True)
    columns = truth.images, truth.labels, truth.boxes, truth.areas, truth.crowd
    objects = zip(*(column.tolist() for column in columns), strict=True)
    return {
        "info": {"description": "The ground truth as detlab scored it"},
        **({"crowds_are_difficult": True} if truth.difficult else {}),
        "categories": [{"id": key, "name": name} for key, name in zip(category_ids, truth.classes, strict=True)],
        "images": [{"id": key, "file_name": file, "width": size[0], "height": size[1]} for key, file, size in images],
        "annotations": [
            {
                "id": number,
                "image_id": image_ids[image],
                "category_id": category_ids[label],
                "bbox": box,
                "area": area,
                "iscrowd": int(crowd),
            }
            for number, (image, label, box, area, crowd) in enumerate(objects, start=1)
        ],
    }


def detections_as_coco(truth: GroundTruth, detections: Detections) -> list[dict[str, Any]]:
    image_ids, category_ids = of_one_type(truth.image_ids), of_one_type(truth.category_ids)
    columns = detections.images, detections.labels, detections.boxes, detections.scores
    return [
        {"image_id": image_ids[image], "category_id": category_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _distinct(ids: list[Id], *, place: str) -> tuple[Id, ...]:
    if not ids:
        raise DetlabError(f"{place} is empty, so there is nothing to score. Export the file again with that list.")
    text, uses = Counter(map(str, ids)).most_common(1)[0]
    if uses > 1:
        raise DetlabError(f"{place} has the id {text} {uses} times. Give each item an id of its own.")
    return tuple(ids)


class IdColumn:
    """One field of K items, as its U distinct values. 17, 17.0 and "17" are the same id."""

    def __init__(self, items: Sequence[CocoBox], field: str, place: str) -> None:
        written = list(map(attrgetter(field), items))
        codes = {value: code for code, value in enumerate(dict.fromkeys(written))}
        self.field, self.place, self.values, self.texts = field, place, list(codes), list(map(id_text, codes))
        self.rows = np.fromiter(map(codes.__getitem__, written), np.int64, len(written))  # [K] index into U

    def find(self, ids: Iterable[Id]) -> Indices:
        """Return [U] where each value is in `ids`, or -1."""
        by_text = {str(value): index for index, value in enumerate(ids)}
        return np.array([by_text.get(text, -1) for text in self.texts], np.int64)

    def require_known(self, found: Indices, ids: Sequence[object]) -> None:
        if -1 in found:
            unknown = np.flatnonzero(found[self.rows] == -1)
            examples = ", ".join(map(repr, ids[:3])) + (f" ... {ids[-1]!r}" if len(ids) > 3 else "")
            raise DetlabError(
                f"{self.place}[{unknown[0]}] has the `{self.field}` {self.values[self.rows[unknown[0]]]!r}, which is "
                f"not among the ground truth's ({examples}). Items like it: {len(unknown):,} of {len(self.rows):,}. "
                f"{CLASS_REMEDY if self.field.startswith('category') else IMAGE_REMEDY}"
            )


def id_text(value: WrittenId) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _indices(items: Sequence[CocoBox], field: str, ids: tuple[Id, ...], *, place: str) -> Indices:
    """Return [K] where each item's `field` is in `ids`."""
    column = IdColumn(items, field, place)
    column.require_known(found := column.find(ids), ids)
    return found[column.rows]


def _boxes(items: Sequence[CocoBox], *, place: str) -> NDArray[np.float64]:
    """Return the items' boxes [K, 4], as xywh."""
    numbers = chain.from_iterable(map(attrgetter("bbox"), items))
    boxes = np.fromiter(numbers, np.float64, 4 * len(items)).reshape(-1, 4)
    _require(np.isfinite(boxes), place, "has a `bbox` that is not finite. Mend or remove it.")
    return boxes


def _require(sound: NDArray[np.bool_], place: str, problem: str) -> None:
    """Name the first of K items for which `sound` [K, ...] does not hold."""
    if not sound.all():
        raise DetlabError(f"{place}[{np.argwhere(~sound)[0, 0]}] {problem}")

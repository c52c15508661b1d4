"""COCO JSON: one file for each split, with lists of images, categories and annotations."""

import math
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Sequence
from posixpath import basename, dirname
from typing import Any

import msgspec

from detlab.data.cache import cached
from detlab.data.dataset import Dataset
from detlab.data.problems import NO_IMAGE, Finding, LabelError, Problem
from detlab.data.readers.annotations import Annotations, Collector, Id
from detlab.data.readers.classes import class_name
from detlab.data.readers.formats import Format
from detlab.data.readers.layout import SplitFiles
from detlab.data.readers.naming import split_of
from detlab.data.readers.tree import decode_json, fold, parse_file, read_start, stem
from detlab.utils.boxes import xyxy_to_xywh
from detlab.utils.errors import DetlabError

MAX_BYTES = 2**31
USUAL_NAME = re.compile(r"instances.*|.*\.coco|_?annotations?|result|train|val|valid|test")
OTHER_TASKS = "captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_"
DESCRIPTION = "The data as detlab understood it"
EXPECTED = (
    "COCO JSON is an object with the lists `images` (id, file_name), `categories` (id, name) and `annotations` "
    "(image_id, category_id, and bbox as left, top, width, height)."
)

WrittenId = int | float | str


class _Image(msgspec.Struct, gc=False):
    id: WrittenId
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct, gc=False):
    id: WrittenId
    name: WrittenId | None = None
    supercategory: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: WrittenId | None = None
    category_id: WrittenId | None = None
    bbox: tuple[float | None, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None


class _Instances(msgspec.Struct):
    images: list[_Image]
    annotations: list[msgspec.Raw]  # decoded one by one, which saves memory and finds every bad one
    categories: list[_Category] | None = None
    crowds_are_difficult: bool = False  # detlab's own key


class Coco(Format):
    key, name, suffix, rank = "coco", "COCO JSON", ".json", 3
    description = "a .json file for each split, with `images`, `annotations` and `categories`"

    @staticmethod
    def recognises(file: str) -> bool:
        name = fold(stem(file))
        if name.startswith(OTHER_TASKS) or re.search(rb'"shapes"\s*:\s*\[', read_start(file, 1024)):  # or labelme's
            return False
        start = read_start(file, 2**20)
        if b"\0" in start:  # its keys cannot be read, and a split must not go missing over that
            return bool(USUAL_NAME.fullmatch(name) or split_of(name) or fold(basename(dirname(file))) == "annotations")
        is_list = start.removeprefix(BOM_UTF8).lstrip().startswith(b"[")
        return bool(re.search(rb'"(images|annotations)"\s*:\s*\[', start) or USUAL_NAME.fullmatch(name)) and not is_list

    def read(self, files: SplitFiles) -> Annotations:
        return cached(Annotations, self.key, [files.annotation_file], lambda: _parse(files.annotation_file))


def as_coco(dataset: Dataset) -> dict[str, Any]:
    """The content of an annotation file, in pixels of the upright images and with the data's own ids."""
    images = zip(dataset.image_ids, dataset.files, dataset.sizes.tolist(), strict=True)
    columns = dataset.box_images, dataset.labels, xyxy_to_xywh(dataset.boxes).round(6), dataset.areas, dataset.crowd
    objects = zip(*(column.tolist() for column in columns), strict=True)
    return {
        "info": {"description": DESCRIPTION},
        **({"crowds_are_difficult": True} if dataset.difficult else {}),
        "categories": [
            {"id": key, "name": name} for key, name in zip(dataset.category_ids, dataset.classes, strict=True)
        ],
        "images": [{"id": key, "file_name": file, "width": size[0], "height": size[1]} for key, file, size in images],
        "annotations": [
            {
                "id": number,
                "image_id": dataset.image_ids[image],
                "category_id": dataset.category_ids[label],
                "bbox": box,
                "area": round(area, 6),
                "iscrowd": int(crowd),
            }
            for number, (image, label, box, area, crowd) in enumerate(objects, start=1)
        ],
    }


def is_conversion(file: str) -> bool:
    """Whether `as_coco` gave the file's content."""
    return DESCRIPTION.encode() in read_start(file, 200)


def _parse(file: str) -> Annotations:
    content = parse_file(file, lambda text: decode_json(text, _Instances, EXPECTED), limit=MAX_BYTES)
    if not content.categories:
        raise DetlabError(f"{file}: has no `categories`, so its classes are unknown. Export it again with that list.")
    image_ids = _distinct_ids(content.images, f"{file}: `images`")
    category_ids = _distinct_ids(content.categories, f"{file}: `categories`")
    images = {_key(key): index for index, key in enumerate(image_ids)}
    collector, decoder = Collector(len(images)), msgspec.json.Decoder(_Annotation, strict=False)
    collector.sizes[:] = [(image.width or 0, image.height or 0) for image in content.images] or 0
    content.annotations.reverse()
    for place in range(len(content.annotations)):
        image = NO_IMAGE
        try:
            item = decoder.decode(content.annotations.pop())  # each frees as much memory as the collector takes
            image = images.get(_key(item.image_id), NO_IMAGE)
            if image == NO_IMAGE:
                raise LabelError(f"image_id {item.image_id} is not in `images`. Add the image, or remove this.")
            area = math.nan if item.area is None else item.area
            collector.add(image, place, _key(item.category_id), _box(item.bbox), area, bool(item.iscrowd))
        except LabelError as error:
            collector.faults.append(Finding(image, Problem("bad_labels", file, None, f"annotations[{place}]: {error}")))
        except (msgspec.ValidationError, UnicodeDecodeError) as error:
            raise DetlabError(f"{file}: annotations[{place}]: {error}. {EXPECTED}") from error

    objects = collector.objects()
    categories = [
        (key, class_name(str(key if category.name in (None, "") else category.name)))
        for key, category in zip(category_ids, content.categories, strict=True)
        if not _is_placeholder(category, content.categories, objects.written)
    ]
    categories.sort(key=lambda pair: int(pair[0]) if re.fullmatch(r"-?\d{1,18}", str(pair[0])) else math.inf)
    index = {_key(key): position for position, (key, _) in enumerate(categories)}
    unknown = "category_id {} is not in `categories`. Add it; or ids may count from 0 and from 1."
    return Annotations(
        [image.file_name for image in content.images],
        objects,
        categories,
        [index[key] if key in index else unknown.format(key) for key in objects.written],
        image_ids,
        named=any(category.name not in (None, "") for category in content.categories),
        difficult=content.crowds_are_difficult,
        item="annotations[{}]",
    )


def _key(written: WrittenId | None) -> str:
    """17, 17.0 and "17" are the same id."""
    return str(int(written) if isinstance(written, float) and written.is_integer() else written)


def _distinct_ids(items: Sequence[_Image | _Category], place: str) -> list[Id]:
    for key, uses in Counter(_key(item.id) for item in items).most_common(1):
        if uses > 1:
            raise DetlabError(f"{place} has the id {key} {uses} times, as after a merge. Give each an id of its own.")
    whole = (isinstance(item.id, int | float) and item.id % 1 == 0 and abs(item.id) < 2**63 for item in items)
    return [int(item.id) for item in items] if all(whole) else [_key(item.id) for item in items]


def _box(bbox: tuple[Any, ...] | None) -> tuple[float, float, float, float]:
    if bbox is None or len(bbox) != 4 or None in bbox:
        found = "missing" if bbox is None else list(bbox[:9])
        raise LabelError(f"bbox is {found}. Write four numbers: left, top, width, height.")
    left, top, width, height = bbox
    return left, top, left + width, top + height


def _is_placeholder(category: _Category, categories: list[_Category], used: list[str]) -> bool:
    """Roboflow adds a category 0 that is only the others' supercategory."""
    if _key(category.id) != "0" or "0" in used or len(categories) == 1:
        return False
    return all(other.supercategory == category.name for other in categories if other is not category)


FORMAT = Coco

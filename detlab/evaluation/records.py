"""What the evaluator compares. Boxes are COCO's xywh here, so that a figure is the same from memory and from JSON."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from detlab.data.dataset import Dataset
from detlab.data.pixel_range import PixelRange
from detlab.utils.boxes import xyxy_to_xywh

Id = int | str


@dataclass(frozen=True, eq=False)
class Detections:
    """D detections, in any order."""

    images: NDArray[np.int64]  # [D] index into the ground truth's images
    labels: NDArray[np.int64]  # [D] index into the ground truth's classes
    boxes: NDArray[np.float64]  # [D, 4] xywh, in pixels of the original image
    scores: NDArray[np.float64]  # [D]
    predicted: "Detections | None" = None  # what `predict` gives, if that differs: there a box has only its best class

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, rows: NDArray[np.int64 | np.bool_]) -> Self:
        """The detections that an index or a mask picks."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return type(self)(self.images[rows], self.labels[rows], self.boxes.take(rows, axis=0), self.scores[rows])

    def one_class_a_box(self) -> Self:
        """Keep only the best class of each box. The result is by image, and best first in each."""
        order = np.lexsort((-self.scores, self.images))
        rows = np.column_stack([self.images, self.boxes])[order]
        _, firsts = np.unique(rows.view(f"V{rows.itemsize * 5}"), return_index=True)
        return self.select(order[np.sort(firsts)])


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """N images, C classes and M objects, in any order."""

    classes: tuple[str, ...]
    category_ids: tuple[Id, ...]  # the data's own id of each class

    image_ids: tuple[Id, ...]  # the data's own id of each image
    files: tuple[str, ...]
    sizes: NDArray[np.int64]  # [N, 2] width and height; 0 where unknown

    images: NDArray[np.int64]  # [M] index into `image_ids`
    labels: NDArray[np.int64]  # [M] index into `classes`
    boxes: NDArray[np.float64]  # [M, 4] xywh
    areas: NDArray[np.float64]  # [M] decides small, medium or large
    crowd: NDArray[np.bool_]  # [M] need not be found, and excuses any number of detections
    difficult: bool = False  # whether `crowd` marks Pascal VOC's difficult objects
    pixel_range: PixelRange | None = None  # by which the images are drawn

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        return cls(
            classes=dataset.classes,
            category_ids=dataset.category_ids,
            image_ids=dataset.image_ids,
            files=dataset.files,
            sizes=dataset.sizes,
            images=dataset.box_images,
            labels=dataset.labels,
            boxes=xyxy_to_xywh(dataset.boxes).round(9),  # (x + w) - x is the annotated w only after rounding
            areas=dataset.areas,
            crowd=dataset.crowd,
            difficult=dataset.difficult,
            pixel_range=dataset.pixel_range,
        )

    @property
    def regions(self) -> NDArray[np.bool_]:
        """[M] the objects that excuse any detection inside them. A difficult one excuses only a match by IoU."""
        return self.crowd & (not self.difficult)

    def distinct_names(self) -> list[str]:
        """The class names; one that several classes share is followed by the category id."""
        uses = Counter(self.classes)
        classes = zip(self.classes, self.category_ids, strict=True)
        return [name if uses[name] == 1 else f"{name} (id {category})" for name, category in classes]

    def image_ranks(self) -> NDArray[np.int64]:
        """[N] each image's place when the ids are sorted. COCO breaks ties between scores in that order."""
        ids = of_one_type(self.image_ids)
        return np.argsort(sorted(range(len(ids)), key=ids.__getitem__))

    def fingerprint(self) -> str:
        """A digest of all that decides a figure. File names and image sizes are not in it."""
        digest = hashlib.sha256(repr((self.category_ids, self.image_ids, self.difficult)).encode())
        for array in (self.images, self.labels, self.boxes, self.areas, self.crowd):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def labelled_images(self) -> NDArray[np.int64]:
        """The images that hold an object other than a crowd."""
        return np.unique(self.images[~self.crowd])

    def most_of_one_class(self) -> int:
        """The largest number of objects that one class has in one image, crowds aside."""
        groups = (self.images * len(self.classes) + self.labels)[~self.crowd]
        return int(np.unique(groups, return_counts=True)[1].max(initial=0))


def of_one_type(ids: tuple[Id, ...]) -> tuple[Id, ...]:
    """The ids as they are, or all as text where numbers and text are mixed: pycocotools loses the numbers of a mix."""
    return tuple(map(str, ids)) if any(isinstance(value, str) for value in ids) else ids

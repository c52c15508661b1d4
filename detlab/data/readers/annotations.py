"""What a format gives back: the boxes as they are written. Nothing is checked or clipped at this stage."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from detlab.data.problems import Finding
from detlab.utils.errors import suggest

Id = int | str
NO_BOX = "outlines no object. Draw a box or a polygon, if it should be detected."


class Shape(NamedTuple):
    """An outline as a labelling tool saves it."""

    place: int
    label: str
    points: list[tuple[float, float]]
    group: Id | None = None  # shapes of one group and label are the pieces of one object


@dataclass(frozen=True, eq=False)
class Objects:
    """M objects in N images, as written, and sorted by image."""

    images: NDArray[np.integer]  # [M] which image each is in
    places: NDArray[np.integer]  # [M] line, or position in a list
    labels: NDArray[np.integer]  # [M] index into `written`
    written: list[str]  # the distinct classes, as the files spell them
    boxes: NDArray[np.float64]  # [M, 4] xyxy
    areas: NDArray[np.float64]  # [M] NaN where not given
    crowd: NDArray[np.bool_]  # [M]
    sizes: NDArray[np.float64]  # [N, 2] the image's width and height by the annotation; 0 where not given
    faults: list[Finding]


class Collector:
    """Gathers `Objects` one by one, at a few dozen bytes each."""

    def __init__(self, images: int) -> None:
        self.sizes = np.zeros((images, 2))
        self.faults: list[Finding] = []
        self._whole, self._boxes, self._areas = array("i"), array("d"), array("d")
        self._written: dict[str, int] = {}

    def add(
        self, image: int, place: int, label: str, box: Sequence[float], area: float = math.nan, crowd: bool = False
    ) -> None:
        self._whole.extend((image, place, self._written.setdefault(label, len(self._written)), crowd))
        self._boxes.extend(box)
        self._areas.append(area)

    def add_shapes(self, image: int, shapes: Iterable[Shape]) -> None:
        """Add the box around each object."""
        objects: dict[object, Shape] = {}
        for index, shape in enumerate(shapes):
            key = index if shape.group is None else (shape.label, shape.group)
            objects.setdefault(key, shape._replace(points=[])).points.extend(shape.points)
        for place, label, points, _ in objects.values():
            self.add(image, place, label, [*np.min(points, axis=0), *np.max(points, axis=0)])

    def objects(self) -> Objects:
        order = np.argsort(self._whole[::4], kind="stable")
        images, places, labels, crowd = np.reshape(self._whole, (-1, 4))[order].T
        boxes, areas = np.reshape(self._boxes, (-1, 4))[order], np.take(self._areas, order)
        return Objects(images, places, labels, list(self._written), boxes, areas, crowd > 0, self.sizes, self.faults)


@dataclass(frozen=True, eq=False)
class Annotations:
    """One split of N images."""

    images: list[str]  # their paths, or their names as an annotation file writes them
    objects: Objects
    classes: list[tuple[Id, str]]  # each with the data's own id
    meanings: list[int | str]  # for each of `objects.written`, its index in `classes`, or why it has none
    image_ids: list[Id] | None = None  # where the format has its own
    named: bool = True
    fractions: bool = False  # the boxes are fractions of the image, not pixels
    inclusive: bool = False  # both bounds are pixels of the box, so equal bounds make it one pixel wide
    difficult: bool = False  # as in `Dataset`
    item: str = ""  # how to name an object's place where that is not a line, as in "annotations[{}]"

    @classmethod
    def by_name(cls, images: list[str], objects: Objects, names: Sequence[str], **options: Any) -> Self:
        """The annotations of a format whose objects give their classes by name. The classes' ids count from 1."""
        index = {name: position for position, name in enumerate(names)}
        unknown = "'{}' is not in the dataset's list of classes. {}"
        meanings = [index[n] if n in index else unknown.format(n, suggest(n, names)) for n in objects.written]
        return cls(images, objects, list(enumerate(names, start=1)), meanings, **options)

    @property
    def faults(self) -> list[Finding]:
        return self.objects.faults

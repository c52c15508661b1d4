"""What a format gives back: the boxes as they are written. Nothing is checked or clipped at this stage."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detlab.data.problems import Finding, Problem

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
    """M objects in N images, as written."""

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
        images, places, labels, crowd = np.asarray(self._whole).reshape(-1, 4).T
        boxes, areas = np.asarray(self._boxes).reshape(-1, 4), np.asarray(self._areas)
        return Objects(images, places, labels, list(self._written), boxes, areas, crowd > 0, self.sizes, self.faults)


@dataclass(frozen=True, eq=False)
class Annotations:
    """One split of N images."""

    images: list[str]  # their paths, or their names as an annotation file writes them
    image_ids: Sequence[Id]
    sources: list[str]  # [N] the file that annotates each image; empty where it is missing
    objects: Objects
    classes: Sequence[tuple[Id, str]]  # each with the data's own id
    meanings: Sequence[int | str]  # for each of `objects.written`, its index in `classes`, or why it has none
    named: bool = True
    fractions: bool = False  # the boxes are fractions of the image, not pixels
    inclusive: bool = False  # both bounds are pixels of the box, so equal bounds make it one pixel wide
    difficult: bool = False  # as in `Dataset`
    item: str = ""  # how to name an object's place where that is not a line, as in "annotations[{}]"
    findings: list[Finding] = field(default_factory=list)

    def about(self, row: int, kind: str, cause: str) -> Finding:
        """A finding about one object."""
        image, place = int(self.objects.images[row]), int(self.objects.places[row])
        line, cause = (None, f"{self.item.format(place)}: {cause}") if self.item else (place, cause)
        return Finding(image, Problem(kind, self.sources[image], line, cause))

"""What a format's reader is given, and what it gives back. Nothing is checked or clipped at this stage."""

import importlib
import math
import pkgutil
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from detlab.data.problems import Finding, Problem
from detlab.data.readers import formats
from detlab.data.readers.tree import Tree, fold, join

Id = int | str
UNSPLIT = "train"  # where images of no named split go


@dataclass(frozen=True)
class Site:
    """Where a dataset is, and what its config says."""

    root: str
    tree: Tree
    classes: Mapping[int, str] | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    within: str = ""  # one split's folder, where the user gave that. The root may then hold anything else.

    def folders(self) -> Iterator[str]:
        """Those that may hold the dataset's files."""
        if self.within:
            yield self.root
            names = self.tree.listing(self.root).folders
            yield from (join(self.root, name) for name in names if fold(name) == "annotations")
        yield from self.tree.walk(self.within or self.root)

    def relative(self, path: str) -> str:
        return path.removeprefix(f"{self.root}/") if path != self.root else ""


@dataclass
class Part:
    """The files of one split."""

    split: str
    origin: str  # the folder or file to name in messages
    images: list[str] = field(default_factory=list)
    file: str | None = None  # that annotates the whole split, in formats which have one
    listed: bool = False  # the images were picked by a list, so other label files near them are no surprise
    unfound: dict[int, Problem] = field(default_factory=dict)  # by position in `images`: a list's line that led nowhere
    notes: list[str] = field(default_factory=list)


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

    def objects(self) -> Objects:
        images, places, labels, crowd = np.asarray(self._whole).reshape(-1, 4).T
        boxes, areas = np.asarray(self._boxes).reshape(-1, 4), np.asarray(self._areas)
        return Objects(images, places, labels, list(self._written), boxes, areas, crowd > 0, self.sizes, self.faults)


@dataclass(frozen=True, eq=False)
class Annotations:
    """One split of N images."""

    images: list[str]
    image_ids: Sequence[Id]
    sources: list[str]  # [N] the file that annotates each image; empty where it is missing
    objects: Objects
    classes: Sequence[tuple[Id, str]]  # each with the data's own id
    meanings: Sequence[int | str]  # for each of `objects.written`, its index in `classes`, or why it has none
    named: bool = True
    fractions: bool = False  # the boxes are fractions of the image, not pixels
    item: str = ""  # how to name an object's place where that is not a line, as in "annotations[{}]"
    findings: list[Finding] = field(default_factory=list)

    def about(self, row: int, kind: str, cause: str) -> Finding:
        """A finding about one object."""
        image, place = int(self.objects.images[row]), int(self.objects.places[row])
        line, cause = (None, f"{self.item.format(place)}: {cause}") if self.item else (place, cause)
        return Finding(image, Problem(kind, self.sources[image], line, cause))


class Format(ABC):
    """One annotation format. To add one, put a module in `formats/` that sets `FORMAT` to a subclass."""

    name: ClassVar[str]
    layout: ClassVar[str]  # how to recognise it, for someone whose data was not recognised
    suffix: ClassVar[str]
    rank: ClassVar[int]  # where a dataset is annotated in several formats, the lowest is read

    def __init__(self, site: Site, parts: dict[str, Part] | None = None) -> None:
        """`parts` are the splits that a config names. Without them, the format looks for its own."""
        self.site, self.tree = site, site.tree
        self.notes: list[str] = []
        self.parts = self.find() if parts is None else parts

    @abstractmethod
    def find(self) -> dict[str, Part]:
        """The splits below the site's root. Empty if there is nothing in this format."""

    @abstractmethod
    def coverage(self) -> float:
        """The share of the parts' images that this format annotates, as far as file names tell."""

    @abstractmethod
    def read(self, part: Part) -> Annotations: ...

    def expectation(self) -> str:
        """Where the parts' annotations were looked for, as a sentence, if the format can tell."""
        return ""


def class_name(written: str) -> str:
    """Without the differences that nobody sees: kinds and runs of space, and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", written).split())


def all_formats() -> list[type[Format]]:
    names = [f"{formats.__name__}.{module.name}" for module in pkgutil.iter_modules(formats.__path__)]
    return sorted((importlib.import_module(name).FORMAT for name in names), key=lambda kind: kind.rank)

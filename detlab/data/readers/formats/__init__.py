"""The annotation formats, one in each module. A format only reads the files that a `Layout` gives it."""

import functools
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import ClassVar

from detlab.data.cache import cached
from detlab.data.problems import LabelError
from detlab.data.readers.annotations import Annotations, Collector, Id, Objects
from detlab.data.readers.classes import meanings_by_name
from detlab.data.readers.layout import Layout, SplitFiles
from detlab.data.readers.tree import read_content
from detlab.utils.console import progress_bar

MAX_LABEL_BYTES = 2**23


class Format(ABC):
    """A format with one annotation file for each split. To add one, set `FORMAT` to a subclass in a new module."""

    key: ClassVar[str]  # as `label_format` in a dataset YAML
    name: ClassVar[str]
    description: ClassVar[str]  # for someone whose data was not recognised
    suffix: ClassVar[str]
    rank: ClassVar[int]  # where a dataset is annotated in several formats, the lowest is read

    def __init__(self, layout: Layout) -> None:
        self.layout, self.config = layout, layout.config

    @staticmethod
    def recognises(file: str) -> bool:
        """Whether a file with the format's suffix is in this format, as far as its name and its start tell."""
        return True

    @staticmethod
    def splits_in(file: str) -> set[str]:
        """The splits of an annotation file that holds several, and none for any other."""
        return set()

    @abstractmethod
    def read(self, files: SplitFiles) -> Annotations: ...


class SidecarFormat(Format):
    """A format with a label file for each image. Unless it overrides `read`, its files give classes by name."""

    usual_folder: ClassVar[str] = "labels"
    class_files: ClassVar[tuple[str, ...]] = ()  # patterns for the names of files that list the classes
    numbered: ClassVar[bool] = False  # labels give classes by number, so each folder may have a list of its own
    inclusive: ClassVar[bool] = False  # as in `Annotations`
    difficult: ClassVar[bool] = False  # as in `Annotations`
    item: ClassVar[str] = ""  # as in `Annotations`
    max_bytes: ClassVar[int] = MAX_LABEL_BYTES

    @abstractmethod
    def parse(self, content: bytes, image: int, file: str, into: Collector) -> None:
        """Add one file's objects. Record a bad object as a fault and go on; raise `LabelError` for a bad file."""

    def read(self, files: SplitFiles) -> Annotations:
        objects = self._objects[files.name]
        used = sorted({name for objects in self._objects.values() for name in objects.written})  # in any split
        names = list(self.config.names.values()) or self.order_classes(used)
        images, classes = (files.images, image_ids(files.images), files.label_files), list(enumerate(names, start=1))
        meanings = meanings_by_name(objects.written, names)
        return Annotations(
            *images, objects, classes, meanings, inclusive=self.inclusive, difficult=self.difficult, item=self.item
        )

    def order_classes(self, used: list[str]) -> list[str]:
        """The classes of a dataset whose YAML names none."""
        return used

    def objects(self, files: SplitFiles, variant: str = "") -> Objects:
        """What the label files hold. `variant` must name any setting that changes what `parse` does."""
        return cached(Objects, self.key + variant, files.label_files, lambda: self.collect(files.label_files).objects())

    def collect(self, label_files: Sequence[str]) -> Collector:
        collector = Collector(len(label_files))
        with progress_bar("Reading labels") as advance:
            for image, file in enumerate(label_files):
                try:
                    if file:
                        self.parse(read_content(file, limit=self.max_bytes), image, file, collector)
                except LabelError as error:
                    collector.faults.append(error.finding(image, file))
                if not image % 500:
                    advance(image / len(label_files))
        return collector

    @functools.cached_property
    def _objects(self) -> dict[str, Objects]:
        return {split: self.objects(files) for split, files in self.layout.splits.items()}


def all_formats() -> list[type[Format]]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return sorted((module.FORMAT for module in modules), key=lambda kind: kind.rank)


def image_ids(images: Sequence[str]) -> Sequence[Id]:
    """Ids for images that have none: their names where all are distinct numbers, as COCO's are, or else 1, 2, ..."""
    stems = (image.rpartition("/")[2].rpartition(".")[0] for image in images)
    numbers = [int(name) for name in takewhile(str.isdecimal, stems) if len(name) < 16]
    return numbers if len(set(numbers)) == len(images) else range(1, len(images) + 1)

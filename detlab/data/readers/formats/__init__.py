"""The annotation formats, one in each module. A format only reads the files that a `Layout` gives it."""

import functools
import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from detlab.data.cache import cached
from detlab.data.problems import LabelError
from detlab.data.readers.annotations import Annotations, Collector, Objects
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
    class_file: ClassVar[str] = ""  # a regular expression for the names of files that list the classes
    numbered: ClassVar[bool] = False  # labels give classes by number, so each folder may have a list of its own
    max_bytes: ClassVar[int] = MAX_LABEL_BYTES

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.objects = functools.cache(self._objects)

    @abstractmethod
    def parse(self, content: bytes, image: int, file: str, into: Collector) -> None:
        """Add one file's objects. Record a bad object as a fault and go on; raise `LabelError` for a bad file."""

    def read(self, files: SplitFiles) -> Annotations:
        names = list(self.config.names.values()) or self.classes()
        return Annotations.by_name(files.images, self.objects(files.name), names)

    def classes(self) -> list[str]:
        """The classes of all splits, as their label files write them."""
        return sorted({name for split in self.layout.splits for name in self.objects(split).written})

    def collect(self, label_files: Sequence[str]) -> Objects:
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
        return collector.objects()

    def _objects(self, split: str) -> Objects:
        files, settings = self.layout.splits[split], (self.key, self.config.options, self.layout.tree.trusting)
        return cached(Objects, repr(settings), files.label_files, lambda: self.collect(files.label_files))


def all_formats() -> list[type[Format]]:
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return sorted((module.FORMAT for module in modules), key=lambda kind: kind.rank)

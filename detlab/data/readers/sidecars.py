"""What formats with a label file for each image share: finding the splits, and pairing images with their labels."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice, takewhile
from typing import ClassVar

from detlab.data.cache import cached
from detlab.data.problems import NO_IMAGE, Finding, LabelError, Problem
from detlab.data.readers.base import UNSPLIT, Collector, Format, Id, Objects, Part, Site, all_formats
from detlab.data.readers.label_folders import LabelFinder
from detlab.data.readers.places import IMAGE_FOLDERS, add_listed
from detlab.data.readers.tree import base_name, fold, is_backup, named_split, parent, read_content, split_of, stem
from detlab.utils.console import progress_bar

MAX_LABEL_BYTES = 2**23
NOT_LABELS = "classes", "labels", "labelmap", "predefined_classes", "readme", "license", "notes"


@dataclass
class Pairs:
    sources: list[str] = field(default_factory=list)  # each image's label file; empty where it is missing
    folders: dict[str, None] = field(default_factory=dict)  # where label files are, or were expected
    findings: list[Finding] = field(default_factory=list)


class SidecarFormat(Format):
    usual_folder: ClassVar[str]

    def __init__(self, site: Site, parts: dict[str, Part] | None = None) -> None:
        self._pairs: dict[str, Pairs] = {}
        self._finder = LabelFinder(site, self.suffix, self.usual_folder)
        super().__init__(site, parts)

    @abstractmethod
    def parse(self, content: bytes, image: int, file: str, into: Collector) -> None:
        """Add one file's objects. Record a bad object as a fault and go on; raise `LabelError` for a bad file."""

    def find(self) -> dict[str, Part]:
        """Lists come first. Folders give the splits that have none, unless their images are on a list."""
        parts = self._listed_parts()
        listed = {image for part in parts.values() for image in part.images}
        for folder, count in sorted(Counter(map(parent, listed)).items()):
            if (unlisted := len(self.tree.image_names(folder)) - count) > 0:
                self.notes.append(f"{folder}: {unlisted:,} of its images are on no split's list, and are left out.")
        if {"train", "val"} <= parts.keys():
            return parts
        return {split: part for split, part in self._folder_parts().items() if listed.isdisjoint(part.images)} | parts

    def coverage(self) -> float:
        scored = [part for split, part in self.parts.items() if split != "test"] or self.parts.values()
        sample = [image for part in scored for image in part.images[:: len(part.images) // 1000 + 1]]
        return sum(base_name(image) in self._finder.match(parent(image)).labels for image in sample) / max(
            len(sample), 1
        )

    def expectation(self) -> str:
        images = (image for part in self.parts.values() for image in part.images)
        return "".join(f" {self.name} labels were expected at {self._expected(image)}." for image in islice(images, 1))

    def pairs(self, part: Part) -> Pairs:
        if part.split not in self._pairs:
            self._pairs[part.split] = self._pair(part)
        return self._pairs[part.split]

    def objects(self, part: Part, *, variant: str = "") -> Objects:
        """What the part's label files hold. `variant` must name any setting that changes what `parse` does."""
        sources = self.pairs(part).sources
        return cached(Objects, self.name + variant, sources, lambda: self._parse_all(sources))

    def _parse_all(self, sources: Sequence[str]) -> Objects:
        collector = Collector(len(sources))
        with progress_bar("Reading labels") as advance:
            for image, file in enumerate(sources):
                try:
                    if file:
                        self.parse(read_content(file, limit=MAX_LABEL_BYTES), image, file, collector)
                except LabelError as error:
                    collector.faults.append(error.finding(image, file))
                if not image % 500:
                    advance(image / len(sources))
        return collector.objects()

    def _listed_parts(self) -> dict[str, Part]:
        """Splits that list files name: `train.txt` at the root, or in any `ImageSets/Main`."""
        root, parts = self.site.root, dict[str, Part]()
        for folder in self.tree.walk(root):
            holds_lists = folder == root or fold(folder).endswith(("/imagesets", "/imagesets/main"))
            if holds_lists and not is_backup(folder, root):
                lists = {fold(stem(base_name(file))): file for file in self.tree.files(folder, ".txt")}
                if "trainval" in lists:
                    lists.setdefault("train", lists["trainval"])
                labels = {fold(stem(name)) for name in self.tree.image_names(folder)}
                for name, file in lists.items():
                    if (split := named_split(name)) and name not in labels:
                        add_listed(self.site, parts.setdefault(split, Part(split, file)), file)
        return parts if any(part.images for part in parts.values()) else {}

    def _folder_parts(self) -> dict[str, Part]:
        """Splits that folder names tell. Folders with no labels count only where their names say they hold data."""
        groups: dict[str | None, list[str]] = defaultdict(list)
        for folder in filter(self.tree.image_names, self.tree.walk(self.site.root)):
            relative = self.site.relative(folder)
            if is_backup(folder, self.site.root):
                self.notes.append(f"{folder}: looks like a backup, and is left out.")
            elif (
                self._finder.match(folder).labels
                or named_split(base_name(relative))
                or IMAGE_FOLDERS & {*fold(relative).split("/")}
            ):
                groups[split_of(relative)].append(folder)
            else:
                self.notes.append(f"{folder}: its images have no labels, and are left out.")
        if UNSPLIT in groups:
            self.notes += [
                f"{folder}: its images are in no split, and are left out." for folder in groups.pop(None, [])
            ]
        return {split or UNSPLIT: self._part_of(split or UNSPLIT, folders) for split, folders in groups.items()}

    def _part_of(self, split: str, folders: list[str]) -> Part:
        images = [f"{folder}/{name}" for folder in folders for name in self.tree.image_names(folder)]
        part = Part(split, folders[0], images)
        if len(folders) > 1:
            names = ", ".join(self.site.relative(folder) or "." for folder in folders[:8]) + ", ..." * (
                len(folders) > 8
            )
            part.notes.append(f"{split} is made of {len(folders):,} folders: {names}")
        return part

    def _pair(self, part: Part) -> Pairs:
        pairs = Pairs()
        for folder, images in groupby(part.images, parent):
            (home, labels), start = self._finder.match(folder), len(folder) + 1
            pairs.folders[home] = None
            pairs.sources += [f"{home}/{label}" if (label := labels.get(image[start:])) else "" for image in images]
        if "" in pairs.sources or len(set(pairs.sources)) < len(pairs.sources):
            pairs.findings += self._mispaired(part.images, pairs.sources)
        if not part.listed:
            pairs.findings += self._strays(pairs.folders, used=set(pairs.sources))
        return pairs

    def _mispaired(self, images: Sequence[str], sources: Sequence[str]) -> Iterator[Finding]:
        users: dict[str, str] = {}
        kinds = (kind for kind in all_formats() if issubclass(kind, SidecarFormat) and kind is not type(self))
        others = [LabelFinder(self.site, kind.suffix, kind.usual_folder) for kind in kinds]
        for index, (image, source) in enumerate(zip(images, sources, strict=True)):
            if not source:
                cause = "no such label file. An empty one says that an image shows no objects."
                for home, labels in (other.match(parent(image)) for other in others):
                    if label := labels.get(base_name(image)):
                        cause = f"no such label file, and {home}/{label} is in another format. Save it as {self.name}."
                yield Finding(index, Problem("missing_labels", self._expected(image), None, cause))
            elif source in users:
                cause = f"takes its labels from {source}, as {users[source]} does. Keep one of them."
                yield Finding(index, Problem("repeated_images", image, None, cause))
            users.setdefault(source, image)

    def _expected(self, image: str) -> str:
        return f"{self._finder.match(parent(image)).home}/{stem(base_name(image))}{self.suffix}"

    def _strays(self, homes: Collection[str], used: set[str]) -> Iterator[Finding]:
        """Label files that belong to no image of any split."""
        if sum(len(self.tree.names(home, self.suffix)) for home in homes) == len(used) - ("" in used):
            return
        taken: dict[str, set[str]] = defaultdict(set)
        for folder in {parent(image) for part in self.parts.values() for image in part.images}:
            home, labels = self._finder.match(folder)
            taken[home].update(labels.values())
        for home in homes:
            for name in self.tree.names(home, self.suffix):
                if name not in taken[home] and not _is_other_text(name):
                    cause = "no image has this name. Add the image, in a format that is read, or remove the file."
                    yield Finding(NO_IMAGE, Problem("labels_without_images", f"{home}/{name}", None, cause))


def numbered(images: Sequence[str]) -> Sequence[Id]:
    """Ids for images that have none: their names where all are distinct numbers, as COCO's are, or else 1, 2, ..."""
    stems = (image[image.rfind("/") + 1 : image.rfind(".")] for image in images)
    numbers = [int(name) for name in takewhile(str.isdecimal, stems) if len(name) < 16]
    return numbers if len(set(numbers)) == len(images) else range(1, len(images) + 1)


def _is_other_text(name: str) -> bool:
    return fold(name).partition(".")[0] in NOT_LABELS or bool(named_split(stem(name)))

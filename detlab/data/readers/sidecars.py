"""What formats with a label file for each image share: finding the splits, and pairing images with their labels."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import ClassVar

from detlab.data.cache import cached
from detlab.data.problems import NO_IMAGE, Finding, LabelError, Problem
from detlab.data.readers.base import UNSPLIT, Collector, Format, Id, Objects, Part, Site
from detlab.data.readers.places import IMAGE_FOLDERS, add_listed
from detlab.data.readers.tree import base_name, fold, join, named_split, parent, read_content, split_of, stem
from detlab.utils.console import progress_bar

MAX_LABEL_BYTES = 2**23
LABEL_FOLDERS = "labels", "annotations", "label", "annotation", "xml", "xmls"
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
        self._matches: dict[str, tuple[str, dict[str, str]]] = {}
        super().__init__(site, parts)

    @abstractmethod
    def parse(self, content: bytes, image: int, file: str, into: Collector) -> None:
        """Add one file's objects. Record a bad object as a fault and go on; raise `LabelError` for a bad file."""

    def find(self) -> dict[str, Part]:
        return self._listed_parts() or self._folder_parts()

    def coverage(self) -> float:
        scored = [part for split, part in self.parts.items() if split != "test"] or self.parts.values()
        sample = [image for part in scored for image in part.images[:: len(part.images) // 1000 + 1]]
        return sum(base_name(image) in self._match(parent(image))[1] for image in sample) / max(len(sample), 1)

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
            if folder == root or fold(folder).endswith(("/imagesets", "/imagesets/main")):
                lists = {fold(stem(base_name(file))): file for file in self.tree.files(folder, ".txt")}
                if "trainval" in lists:
                    lists.setdefault("train", lists["trainval"])
                labels = {fold(stem(name)) for name in self.tree.image_names(folder)}
                for name, file in lists.items():
                    if (split := named_split(name)) and name not in labels:
                        add_listed(self.site, parts.setdefault(split, Part(split, file)), file)
        return {split: part for split, part in parts.items() if part.images}

    def _folder_parts(self) -> dict[str, Part]:
        """Splits that folder names tell. Folders with no labels count only where their names say they hold data."""
        groups: dict[str | None, list[str]] = defaultdict(list)
        for folder in filter(self.tree.image_names, self.tree.walk(self.site.root)):
            relative = self.site.relative(folder)
            if (
                self._match(folder)[1]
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
        return {
            split or UNSPLIT: Part(
                split or UNSPLIT,
                folders[0],
                [f"{folder}/{name}" for folder in folders for name in self.tree.image_names(folder)],
            )
            for split, folders in groups.items()
        }

    def _pair(self, part: Part) -> Pairs:
        pairs = Pairs()
        for folder, images in groupby(part.images, parent):
            (home, labels), start = self._match(folder), len(folder) + 1
            pairs.folders[home] = None
            pairs.sources += [f"{home}/{label}" if (label := labels.get(image[start:])) else "" for image in images]
        if "" in pairs.sources or len(set(pairs.sources)) < len(pairs.sources):
            pairs.findings += self._mispaired(part.images, pairs.sources)
        if not part.listed:
            pairs.findings += self._strays(pairs.folders, used=set(pairs.sources))
        return pairs

    def _mispaired(self, images: Sequence[str], sources: Sequence[str]) -> Iterator[Finding]:
        users: dict[str, str] = {}
        for index, (image, source) in enumerate(zip(images, sources, strict=True)):
            if not source:
                expected = f"{self._match(parent(image))[0]}/{stem(base_name(image))}{self.suffix}"
                cause = "no such label file. An empty one says that an image shows no objects."
                yield Finding(index, Problem("missing_labels", expected, None, cause))
            elif source in users:
                cause = f"takes its labels from {source}, as {users[source]} does. Keep one of them."
                yield Finding(index, Problem("repeated_images", image, None, cause))
            users.setdefault(source, image)

    def _strays(self, homes: Collection[str], used: set[str]) -> Iterator[Finding]:
        """Label files that belong to no image of any split."""
        if sum(len(self.tree.names(home, self.suffix)) for home in homes) == len(used) - ("" in used):
            return
        taken = defaultdict(set)
        for folder in {parent(image) for part in self.parts.values() for image in part.images}:
            home, labels = self._match(folder)
            taken[home].update(labels.values())
        for home in homes:
            for name in self.tree.names(home, self.suffix):
                if name not in taken[home] and not _is_other_text(name):
                    cause = "no image has this name. Add the image, in a format that is read, or remove the file."
                    yield Finding(NO_IMAGE, Problem("labels_without_images", f"{home}/{name}", None, cause))

    def _match(self, folder: str) -> tuple[str, dict[str, str]]:
        """The folder that labels most of a folder's images, and the name of each image's label file in it."""
        if folder not in self._matches:
            expected, *others = self._homes(folder)
            homes = dict.fromkeys(filter(None, (self.tree.find(folder, home) for home in (expected, *others))))
            matches = [(expected, {}), *((home, self._labels_in(home, folder)) for home in homes)]
            self._matches[folder] = max(matches, key=lambda match: len(match[1]))
        return self._matches[folder]

    def _homes(self, folder: str) -> list[str]:
        """Where the labels of a folder of images may be, the most usual place first."""
        parts, names = folder.split("/"), (self.usual_folder, *LABEL_FOLDERS)
        homes = [folder, *(join(folder, name) for name in names)]
        swaps = [index for index, part in enumerate(parts) if fold(part) in IMAGE_FOLDERS]
        above, below = (parts[: swaps[-1]], parts[swaps[-1] + 1 :]) if swaps else (parts[:-1], [])
        siblings = self.tree.listing("/".join(above)).folders if swaps or folder != self.site.root else []
        if swaps or not IMAGE_FOLDERS & {*map(fold, siblings)}:  # beside `images`, other pictures are not the data
            actual = [name for name in siblings if fold(name) in LABEL_FOLDERS]
            beside = ["/".join([*above, name, *rest]) for rest in (below, []) for name in actual]
            homes = ["/".join([*above, self.usual_folder, *below]), *beside, *homes] if swaps else homes + beside
        return homes

    def _labels_in(self, home: str, folder: str) -> dict[str, str]:
        files = {name[: -len(self.suffix)]: name for name in self.tree.names(home, self.suffix)}
        if not files:
            return {}
        images = self.tree.image_names(folder)
        labels = {name: label for name in images if (label := files.get(stem(name)))}
        if len(labels) < min(len(images), len(files)):
            taken = set(labels.values())
            rest = {fold(key): label for key, label in files.items() if label not in taken}
            others = (name for name in images if name not in labels)
            labels |= {name: label for name in others if (label := rest.get(fold(stem(name)), rest.get(fold(name))))}
        return labels


def numbered(images: Sequence[str]) -> Sequence[Id]:
    """Ids for images that have none: their names where all are distinct numbers, as COCO's are, or else 1, 2, ..."""
    stems = (image[image.rfind("/") + 1 : image.rfind(".")] for image in images)
    numbers = [int(name) for name in takewhile(str.isdecimal, stems) if len(name) < 16]
    return numbers if len(set(numbers)) == len(images) else range(1, len(images) + 1)


def _is_other_text(name: str) -> bool:
    return fold(name).partition(".")[0] in NOT_LABELS or bool(named_split(stem(name)))

"""Finding the label files of a folder of images, from their names alone."""

import functools
import re
from typing import NamedTuple

from detlab.data.readers.base import Site
from detlab.data.readers.places import IMAGE_FOLDERS, LABEL_FOLDERS
from detlab.data.readers.tree import base_name, fold, join, parent, stem

IMAGE_WORD = re.compile("images?|imgs?", re.IGNORECASE)


class Match(NamedTuple):
    home: str  # the folder of the label files, or where they were expected
    labels: dict[str, str]  # the name of each image's label file, by the image's name


class LabelFinder:
    def __init__(self, site: Site, suffix: str, usual_folder: str) -> None:
        self.root, self.tree, self.suffix, self.usual_folder = site.root, site.tree, suffix, usual_folder
        self.match = functools.cache(self._match)
        self._by_stem = functools.lru_cache(8)(self._index)
        self._inner = functools.cache(self._known_folders)

    def _match(self, folder: str) -> Match:
        """The place that labels most of a folder's images."""
        expected, *others = self._homes(folder)
        found = (self.tree.find(parent(home), base_name(home)) for home in (expected, *others))
        homes = dict.fromkeys(filter(None, found))
        matches = [Match(expected, {}), *(Match(home, self._labels_in(home, folder)) for home in homes)]
        return max(matches, key=lambda match: len(match.labels))

    def _homes(self, folder: str) -> list[str]:
        """Where the labels may be, the most usual place first."""
        parts = folder.split("/")
        within = [folder, *(join(folder, name) for name in self._inner(folder)[1])]
        swaps = [index for index, part in enumerate(parts) if fold(part) in IMAGE_FOLDERS]
        if not swaps:
            return within + self._beside(folder)
        above, below = "/".join(parts[: swaps[-1]]), parts[swaps[-1] + 1 :]
        names = self._inner(above)[1]
        mirrors = ["/".join([above, name, *below]) for name in (self.usual_folder, *names)]
        if self.root.startswith(f"{above}/{parts[swaps[-1]]}/"):  # the whole dataset is kept in some `Images`
            return [*within, *self._beside(folder), *mirrors]
        return [*mirrors, *(f"{above}/{name}" for name in names), *within]

    def _beside(self, folder: str) -> list[str]:
        """For `x`, `labels/x` and `labels`. For `x_images`, also `x_labels`."""
        above, _, name = folder.rpartition("/")
        image_folders, names = self._inner(above)
        twins = [f"{above}/{IMAGE_WORD.sub(word, name)}" for word in LABEL_FOLDERS if IMAGE_WORD.search(name)]
        if image_folders or folder == self.root:  # beside `images`, other pictures are masks or previews
            return twins
        return [*twins, *(f"{above}/{labels}{inner}" for inner in (f"/{name}", "") for labels in names)]

    def _known_folders(self, folder: str) -> tuple[list[str], list[str]]:
        """Its folders that are named for images, and those named for labels."""
        names = self.tree.listing(folder).folders
        return [n for n in names if fold(n) in IMAGE_FOLDERS], [n for n in names if fold(n) in LABEL_FOLDERS]

    def _labels_in(self, home: str, folder: str) -> dict[str, str]:
        """`a.jpg` takes `a.txt`, or failing that `A.txt` or `a.jpg.txt`, unless another image has it."""
        exact, images = self._by_stem(home, False), self.tree.image_names(folder)
        labels = {name: label for name in images if (label := exact.get(stem(name)))} if exact else {}
        if len(labels) < min(len(images), len(exact)):
            folded, taken = self._by_stem(home, True), set(labels.values())
            rest = {name: folded.get(fold(stem(name)), folded.get(fold(name))) for name in images if name not in labels}
            labels |= {name: label for name, label in rest.items() if label and label not in taken}
        return labels

    def _index(self, home: str, folded: bool) -> dict[str, str]:
        names = self.tree.names(home, self.suffix)
        return {fold(stem(name)) if folded else stem(name): name for name in names}

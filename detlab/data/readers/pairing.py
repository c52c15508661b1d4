"""Pairing files by their names: images with their label files, and the names in a list with images."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, repeat
from operator import itemgetter
from posixpath import basename, dirname, isfile
from typing import NamedTuple

from detlab.data.problems import NO_IMAGE, Finding, Problem
from detlab.data.readers.formats import SidecarFormat
from detlab.data.readers.layout import SplitFiles
from detlab.data.readers.naming import home_of, named_split, split_of
from detlab.data.readers.tree import IMAGE_FOLDERS, LABEL_FOLDERS, Tree, as_posix, fold, join, read_lines, stem, suffix
from detlab.utils.errors import DetlabError

LIST_SUFFIXES, MAX_LIST_BYTES = (".txt", ".list"), 2**29
IMAGE_WORD = re.compile("images?|imgs?", re.IGNORECASE)
UNREAD_IMAGES = ".cr2", ".dcm", ".dng", ".exr", ".gif", ".heic", ".heif", ".jp2", ".jxl", ".nef", ".pgm", ".ppm"
NOT_LABELS = "classes", "labels", "labelmap", "predefined_classes", "readme", "license", "notes"


class LabelFolder(NamedTuple):
    path: str  # where the label files are, or were expected
    labels: dict[str, str]  # the name of each image's label file, by the image's name


class LabelFinder:
    """Finds the label files that one format has for the images of a dataset."""

    def __init__(self, tree: Tree, root: str, kind: type[SidecarFormat]) -> None:
        self.tree, self.root, self.kind = tree, root, kind
        self.of = functools.cache(self._label_folder)
        self._by_stem = functools.lru_cache(8)(self._index)

    def expected(self, image: str) -> str:
        return f"{self.of(dirname(image)).path}/{stem(image)}{self.kind.suffix}"

    def pair(self, files: SplitFiles, splits: Collection[SplitFiles], finders: Collection["LabelFinder"]) -> None:
        """Give one of the splits its label and class files, and a finding for each file with no partner or two."""
        folders: dict[str, None] = {}
        for folder, names in _by_folder(files.images):
            path, labels = self.of(folder)
            folders[path] = None
            files.label_files += [f"{path}/{name}" if name else "" for name in map(labels.get, names)]
        files.label_folders = list(folders)
        files.class_files = self._class_files({*folders} if self.kind.numbered else {self.root})
        distinct = set(files.label_files)
        if "" in distinct or len(distinct) < len(files.label_files):
            files.findings += self._mispaired(files, finders)
        present = sum(len(self.tree.names(folder, self.kind.suffix)) for folder in folders)
        if present > len(distinct) - ("" in distinct) and not any(map(isfile, files.entries)):  # a list picks some
            files.findings += self._strays(files, splits)

    def _label_folder(self, folder: str) -> LabelFolder:
        """Of the places where a folder's labels may be, the first that labels most of its images."""
        expected, places = self._places(folder)
        found = dict.fromkeys(filter(None, (self.tree.find(dirname(place), basename(place)) for place in places)))
        options = [LabelFolder(expected, {}), *(LabelFolder(path, self._labels_in(path, folder)) for path in found)]
        return max(options, key=lambda option: len(option.labels))

    def _places(self, folder: str) -> tuple[str, list[str]]:
        """The usual place for a folder's labels, and all the places where they may be."""
        parts = folder.split("/")
        within = [folder, *self.tree.subfolders(folder, LABEL_FOLDERS)]
        swaps = [index for index, part in enumerate(parts) if fold(part) in IMAGE_FOLDERS]
        if not swaps:
            return folder, within + self._beside(folder)
        above, below = "/".join(parts[: swaps[-1]]), parts[swaps[-1] + 1 :]
        usual = f"{above}/{self.kind.usual_folder}"
        tops = sorted(self.tree.subfolders(above, LABEL_FOLDERS), key=lambda top: fold(top) != fold(usual))
        expected, *mirrors = ("/".join([top, *below]) for top in (usual, *tops))
        if self.root.startswith(f"{above}/{parts[swaps[-1]]}/"):  # the whole dataset is kept in some `Images`
            return folder, [*within, *self._beside(folder), *mirrors]
        return expected, [*mirrors, *tops, *within]

    def _beside(self, folder: str) -> list[str]:
        """For `x`, these are `labels/x` and `labels`. For `x_images`, there is also `x_labels`."""
        above, _, name = folder.rpartition("/")
        twins = [f"{above}/{IMAGE_WORD.sub(word, name)}" for word in LABEL_FOLDERS if IMAGE_WORD.search(name)]
        if self.tree.subfolders(above, IMAGE_FOLDERS) or folder == self.root:  # beside `images` lie masks or previews
            return twins
        return twins + [top + inner for inner in (f"/{name}", "") for top in self.tree.subfolders(above, LABEL_FOLDERS)]

    def _labels_in(self, path: str, folder: str) -> dict[str, str]:
        """`a.jpg` takes `a.txt`, or failing that `A.txt` or `a.jpg.txt`, unless another image has it."""
        exact, images = self._by_stem(path, False), self.tree.image_names(folder)
        labels = {name: label for name in images if (label := exact.get(name.rpartition(".")[0]))} if exact else {}
        if len(labels) < min(len(images), len(exact)):
            folded, taken = self._by_stem(path, True), set(labels.values())
            rest = {name: folded.get(fold(stem(name)), folded.get(fold(name))) for name in images if name not in labels}
            labels |= {name: label for name, label in rest.items() if label and label not in taken}
        return labels

    def _index(self, path: str, folded: bool) -> dict[str, str]:
        names, end = self.tree.names(path, self.kind.suffix), -len(self.kind.suffix)
        return {fold(name[:end]) if folded else name[:end]: name for name in names}

    def _class_files(self, folders: set[str]) -> list[str]:
        """The lists of classes that are nearest to the labels. labelImg writes one into each folder."""
        is_list = re.compile(self.kind.class_file, re.IGNORECASE).fullmatch
        while folders := {folder for folder in folders if f"{folder}/".startswith(f"{self.root}/")}:
            names = {folder: self.tree.names(folder, ".txt", ".names", ".labels") for folder in sorted(folders)}
            if files := [f"{folder}/{name}" for folder in names for name in filter(is_list, names[folder])]:
                return files
            folders = {dirname(folder) for folder in folders if folder != dirname(folder)}
        return []

    def _mispaired(self, files: SplitFiles, finders: Collection["LabelFinder"]) -> Iterator[Finding]:
        users: dict[str, str] = {}
        for index, (image, file) in enumerate(zip(files.images, files.label_files, strict=True)):
            if not file:
                cause = "no such label file. An empty one says that an image shows no objects."
                for path, labels in (finder.of(dirname(image)) for finder in finders):
                    if name := labels.get(basename(image)):
                        cause = f"no such label file, and {path}/{name} is in another format. Convert it."
                yield Finding(index, Problem("missing_labels", self.expected(image), None, cause))
            elif file in users:
                cause = f"takes its labels from {file}, as {users[file]} does. Keep one of them."
                yield Finding(index, Problem("repeated_images", image, None, cause))
            users.setdefault(file, image)

    def _strays(self, files: SplitFiles, splits: Collection[SplitFiles]) -> Iterator[Finding]:
        """Label files that belong to no image of any split."""
        used = map(self.of, {folder for split in splits for folder, _ in _by_folder(split.images)})
        taken = {f"{path}/{name}" for path, labels in used for name in labels.values()}
        folders = {*map(dirname, files.images)}
        unread = {stem(file): file for f in folders for file in self.tree.files(f, *UNREAD_IMAGES)}
        for file in (file for path in files.label_folders for file in self.tree.files(path, self.kind.suffix)):
            name = fold(basename(file))
            if file not in taken and (image := unread.get(stem(file))):
                cause = f"has labels, but {suffix(image)} images are not read. Convert it to JPEG or PNG."
                yield Finding(NO_IMAGE, Problem("bad_images", image, None, cause))
            elif file not in taken and name.partition(".")[0] not in NOT_LABELS and not named_split(stem(name)):
                cause = "no image has this name. Add the image, or remove the file."
                yield Finding(NO_IMAGE, Problem("labels_without_images", file, None, cause))


class ImageFinder:
    """Finds the images that a list or an annotation file names, whose folders are seldom where it says."""

    def __init__(self, tree: Tree, root: str, file: str, split: str, images: Sequence[str] = ()) -> None:
        """Where `images` are given, only those are searched."""
        self.tree, self.file, self.split, self.is_list = tree, file, split, file.lower().endswith(LIST_SUFFIXES)
        above, image_sets, _ = file.rpartition("/ImageSets/")
        self.root, self.home = root, above if image_sets else root if file.startswith(f"{root}/") else home_of(file)
        self._given: dict[str, list[str]] = defaultdict(list)
        for folder, names in _by_folder(images):
            self._given[folder] += names
        self._candidates, self._by_name = functools.cache(self._images_for), functools.cache(self._index)

    def find(self, written: str) -> list[str]:
        """The images that fit a written path best."""
        folder, slash, name = written.rpartition("/")
        found = self._candidates(folder + slash).get(fold(name), [])
        if len(found) < 2:
            return found
        ranks = {path: self._rank(path, name) for path in found}
        return [path for path in found if ranks[path] == max(ranks.values())]

    def _rank(self, path: str, name: str) -> tuple[int, ...]:
        """Among namesakes: in no run's folder, in the file's split, in a folder named like it, near it, spelt alike."""
        folder = dirname(path)
        return (
            not self.tree.is_output(folder, self.home),
            self._split_of(folder) == self.split,
            basename(folder) in stem(self.file),
            len(posixpath.commonprefix([self.file.split("/"), folder.split("/")])),
            name in (basename(path), stem(path)),
        )

    def _split_of(self, folder: str) -> str | None:
        return None if self.tree.is_output(folder, self.home) else split_of(folder.removeprefix(self.home))

    def _images_for(self, written: str) -> dict[str, list[str]]:
        """The images in the folder as a list writes it, or else in those that end most like it, or else the split's."""
        if self.is_list:
            inner = self.tree.subfolders(self.home, IMAGE_FOLDERS)
            outer = [dirname(self.file), self.home, self.root]
            for base in outer + inner if written else inner + outer:
                if (folder := self.tree.find(base, written or ".")) and self.tree.image_names(folder):
                    return self._by_name((folder,))
        split = split_of("/".join(written.split("/")[-3:]))
        for ending in _endings(written.rstrip("/")):
            folders = self._by_ending.get(ending, ())
            if fitting := tuple(f for f in folders if not split or self._split_of(f) in (split, None)):
                return self._by_name(fitting)
        # A missing image is never replaced by its namesake in another split.
        split = split if split and self.is_list else self.split
        anywhere = not self.is_list and split not in self._folders.values()
        return self._by_name(tuple(f for f, own in self._folders.items() if anywhere or own in (split, None)))

    @functools.cached_property
    def _folders(self) -> dict[str, str | None]:
        """The folders to search, each with its split."""
        folders = self._given or filter(self.tree.image_names, self.tree.walk(self.home, outputs=True))
        return {folder: self._split_of(folder) for folder in folders}

    @functools.cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        by_ending = defaultdict(list)
        for folder in self._folders:
            for ending in _endings(folder):
                by_ending[ending].append(folder)
        return by_ending

    def _index(self, folders: tuple[str, ...]) -> dict[str, list[str]]:
        index = defaultdict(list)
        for folder in folders:
            for name in self._given.get(folder) or self.tree.image_names(folder):
                index[fold(name)].append(path := f"{folder}/{name}")
                if self.is_list:  # VOC's lists give no suffix
                    index[fold(name.rpartition(".")[0])].append(path)
        return index


def add_listed(tree: Tree, root: str, files: SplitFiles, file: str) -> None:
    """Add the images of a list, whose lines are paths, or bare names as in VOC's ImageSets."""
    finder = ImageFinder(tree, root, file, split_of(stem(file)) or files.name)
    folders = set()
    for number, line in enumerate(map(as_posix, read_lines(file, limit=MAX_LIST_BYTES)), start=1):
        if line[:1] in ("", "#"):
            continue
        found = finder.find(line)
        if len(found) > 1:
            raise DetlabError(f"{file}, line {number}: '{line}' could be {found[0]} or {found[1]}. Write its path.")
        if not found:
            cause = f"no image is found for {line[:200]!r}. Add the image, or remove the line."
            files.unfound[len(files.images)] = Problem("bad_images", file, number, cause)
        elif (folder := line.rpartition("/")[0]) not in folders:
            folders.add(folder)
            move = tree.move(folder, dirname(found[0]), (dirname(file), finder.home, root))
            files.moves.setdefault(move, (f"{file}, line {number}: '{line}'", found[0]))
        files.images += found or [join(finder.home, line)]


def locate_images(tree: Tree, root: str, files: SplitFiles, names: Sequence[str]) -> SplitFiles:
    """The split with the images that its annotation file names. One that is not found is given its expected path."""
    file, names = files.annotation_file, list(map(as_posix, names))
    finder, located = ImageFinder(tree, root, file, files.name, files.images), []
    advice = f"Give the images' folder in a dataset YAML, as `{files.name}: [folder, file]`."
    for name in names:
        found = finder.find(name) or list(filter(isfile, (join(dirname(file), name), join(finder.home, name))))[:1]
        if len(found) > 1:
            raise DetlabError(f"{file}: the image '{name}' could be {found[0]} or {found[1]}. {advice}")
        located.append(found[0] if found else "")
    folder = dirname(example) if (example := next(filter(None, located), "")) else ""
    if names and not example:
        raise DetlabError(f"{file}: none of its images, such as '{names[0]}', is in {finder.home} or below. {advice}")

    findings, seen = [], set()
    for index, name in enumerate(names):
        if not located[index]:  # it is expected beside one that was found, unless that place is another image's
            beside = join(folder, basename(name))
            located[index] = join(folder, name.lstrip("./")) if isfile(beside) else beside
        if located[index] in seen:
            findings.append(Finding(index, Problem("repeated_images", file, None, f"lists '{name}' twice.")))
        seen.add(located[index])
    return replace(files, images=located, findings=findings, unfound={})


def _by_folder(paths: Sequence[str]) -> Iterator[tuple[str, Iterator[str]]]:
    """Each run of paths in one folder, as the folder and the names."""
    for folder, parts in groupby(map(str.rpartition, paths, repeat("/")), itemgetter(0)):
        yield folder, map(itemgetter(2), parts)


def _endings(folder: str) -> list[str]:
    """The longest first: a/b/c, b/c, c."""
    parts = fold(folder).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]

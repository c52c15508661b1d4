"""Following the paths that configs and image lists hold, which were often written on another computer."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from detlab.data.problems import Problem
from detlab.data.readers.base import Part, Site
from detlab.data.readers.tree import Tree, as_posix, base_name, fold, join, parent, read_lines, split_of, stem
from detlab.utils.errors import DetlabError

MAX_LIST_BYTES = 2**29
IMAGE_FOLDERS = frozenset({"images", "image", "imgs", "img", "jpegimages", "pngimages"})
LABEL_FOLDERS = "labels", "annotations", "label", "annotation", "xml", "xmls"


def places(tree: Tree, folder: str, written: str) -> list[str]:
    """Where a path may lead from `folder`: as written, or else by any ending of it that still names its split."""
    exact = tree.find(folder, written)
    if exact and not written.startswith("../"):  # Roboflow writes ../ for folders that are beside the YAML
        return [exact]
    parts = [part for part in written.split("/") if part not in ("", ".", "..")]
    last_start = max(len(parts) - (2 if len(parts) > 1 and not split_of(parts[-1]) and split_of(parts[-2]) else 1), 0)
    endings = [tree.find(folder, "/".join(parts[start:])) for start in range(last_start + 1) if parts]
    if exact:
        endings = endings[:1]
    distinct = {Path(place).resolve(): place for place in (*endings, exact) if place}
    return list(distinct.values())


def home_of(file: str) -> str:
    """The folder of the dataset that an annotation file belongs to."""
    return parent(parent(file)) if fold(base_name(parent(file))) == "annotations" else parent(file)


def add_listed(site: Site, part: Part, file: str) -> None:
    """Add the images of a list file, whose lines are paths, or bare names as in VOC's ImageSets."""
    above, image_sets, _ = file.rpartition("/ImageSets/")
    home = above if image_sets else site.root
    finders: dict[str, dict[str, list[str]]] = {}
    for number, line in enumerate(map(as_posix, read_lines(file, limit=MAX_LIST_BYTES)), start=1):
        if line[:1] in ("", "#"):
            continue
        written, slash, name = line.rpartition("/")
        if written not in finders:
            finders[written] = _by_name(site.tree, _folders_meant(site, file, home, written + slash))
        found = finders[written].get(name) or finders[written].get(fold(name), [])
        if len(found) > 1:
            raise DetlabError(f"{file}, line {number}: '{line}' could be {found[0]} or {found[1]}. Write its path.")
        if not found:
            cause = f"no image is found for {line[:200]!r}. Add the image, or remove the line."
            part.unfound[len(part.images)] = Problem("bad_images", file, number, cause)
        part.images += found or [join(home, line)]
    part.listed = True


def _folders_meant(site: Site, file: str, home: str, written: str) -> list[str]:
    tree = site.tree
    below_images = [join(home, name) for name in tree.listing(home).folders if fold(name) in IMAGE_FOLDERS]
    bases = [parent(file), home, *below_images] if written else [*below_images, parent(file), home]
    for base in bases:
        if found := list(filter(tree.image_names, places(tree, base, written or "."))):
            return found
    folders, split = list(tree.walk(home)), split_of(written) or split_of(stem(base_name(file)))
    return [folder for folder in folders if split_of(posixpath.relpath(folder, home)) in (split, None)]


def _by_name(tree: Tree, folders: Iterable[str]) -> dict[str, list[str]]:
    """The folders' images, by their names with and without suffix, as they are and folded."""
    index = defaultdict(list)
    for folder in folders:
        for name in tree.image_names(folder):
            path, folded = f"{folder}/{name}", fold(name)
            for key in {name, stem(name), folded, stem(folded)}:
                index[key].append(path)
    return index

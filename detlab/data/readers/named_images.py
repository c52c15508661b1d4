"""Finding the images that an annotation file names, whose folders are seldom where it says."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

from detlab.data.problems import Finding, Problem
from detlab.data.readers.base import Part, Site
from detlab.data.readers.places import home_of
from detlab.data.readers.tree import as_posix, base_name, fold, is_file, join, parent, split_of, stem
from detlab.utils.errors import DetlabError


def locate_images(site: Site, part: Part, file: str, names: Sequence[str]) -> tuple[list[str], list[Finding]]:
    """The path of each name in `file`. One that is not found gets the path where it was expected."""
    advice = f"Give the images' folder in a dataset YAML, as `{part.split}: [folder, file]`."
    root = site.root if file.startswith(f"{site.root}/") else home_of(file)
    pool = part.images or site.tree.images(root)
    splits = {folder: split_of(folder.removeprefix(root)) for folder in set(map(parent, pool))}
    has_own_folder = part.split in splits.values()
    by_name, by_ending, paths = defaultdict(list), defaultdict(list), set(pool)
    for path in pool:
        by_name[fold(base_name(path))].append(path)
    for folder in splits:
        for ending in _endings(folder):
            by_ending[ending].append(folder)
    by_ending[""] = [folder for folder, split in splits.items() if not has_own_folder or split in (part.split, None)]

    @functools.cache
    def ending_of(written: str) -> str:
        """The longest ending of a written folder that a real one has too. Empty if there is none."""
        return next(filter(by_ending.__contains__, _endings(written)), "")

    @functools.cache
    def fits(ending: str) -> dict[str, tuple[int, ...]]:
        """The folders that may be meant, each with a score."""
        return {
            folder: (splits[folder] == part.split, base_name(folder) in stem(base_name(file)), _shared(file, folder))
            for folder in by_ending[ending]
        }

    def locate(name: str) -> str | None:
        written, _, base = name.rpartition("/")
        scores = fits(ending_of(written))
        if len(scores) == 1 and (path := f"{next(iter(scores))}/{base}") in paths:
            return path
        found = [path for path in by_name.get(fold(base), ()) if parent(path) in scores]
        if len(found) > 1:
            ranks = {path: (*scores[parent(path)], base_name(path) == base) for path in found}
            best = max(ranks.values())
            found = [path for path in found if ranks[path] == best]
        if len(found) > 1:
            raise DetlabError(f"{file}: the image '{name}' could be {found[0]} or {found[1]}. {advice}")
        if found:
            return found[0]
        return next(filter(is_file, (join(parent(file), name), join(root, name))), None)

    names = list(map(as_posix, names))
    located = list(map(locate, names))
    example = next(filter(None, located), None)
    if names and not example:
        raise DetlabError(f"{file}: none of its images, such as '{names[0]}', is in {root} or below. {advice}")

    images, findings, seen = [], [], set()
    for index, (name, place) in enumerate(zip(names, located, strict=True)):
        images.append(place or _expected(name, example or file))
        if images[-1] in seen:
            findings.append(
                Finding(index, Problem("repeated_images", file, None, f"lists '{name}' twice. Merge them."))
            )
        seen.add(images[-1])
    return images, findings


def _expected(name: str, neighbour: str) -> str:
    """Where a missing image would be: beside one that was found, unless that place is another image's."""
    beside = join(parent(neighbour), base_name(name))
    return join(parent(neighbour), name.lstrip("./")) if is_file(beside) else beside


def _endings(folder: str) -> list[str]:
    """The longest first: a/b/c, b/c, c."""
    parts = fold(folder).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _shared(file: str, folder: str) -> int:
    """How many of their first parts two paths have in common."""
    pairs = zip(file.split("/"), folder.split("/"), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

"""Finding the images that an annotation file names, whose folders are seldom where it says."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from detlab.data.problems import Finding, Problem
from detlab.data.readers.base import Part, Site
from detlab.data.readers.tree import as_posix, base_name, fold, is_file, join, parent, split_of, stem
from detlab.utils.errors import DetlabError


def locate_images(site: Site, part: Part, file: str, names: Sequence[str]) -> tuple[list[str], list[Finding]]:
    """The path of each name in `file`. One that is not found gets the path where it was expected."""
    pool = part.images or site.tree.images(site.root)
    splits = {folder: split_of(site.relative(folder)) for folder in set(map(parent, pool))}
    has_own_folder = part.split in splits.values()
    by_name = defaultdict(list)
    for path in pool:
        by_name[fold(base_name(path))].append(path)

    @functools.cache
    def fits(written: str) -> dict[str, tuple[int, ...]]:
        """The folders that may be meant by a written one, each with a score."""
        depths = {folder: _shared_ending(written, folder) for folder in splits}
        deepest = max(depths.values(), default=0)
        return {
            folder: (split == part.split, base_name(folder) in stem(base_name(file)), _shared_start(file, folder))
            for folder, split in splits.items()
            if depths[folder] == deepest and (deepest or not has_own_folder or split in (part.split, None))
        }

    def locate(name: str) -> str | None:
        written, _, base = name.rpartition("/")
        scores = fits(written)
        found = [path for path in by_name.get(fold(base), ()) if parent(path) in scores]
        if len(found) > 1:
            ranks = {path: (*scores[parent(path)], base_name(path) == base) for path in found}
            best = max(ranks.values())
            found = [path for path in found if ranks[path] == best]
        if len(found) > 1:
            advice = f"Give the folder in a dataset YAML, as `{part.split}: [folder, file]`."
            raise DetlabError(f"{file}: the image '{name}' could be {found[0]} or {found[1]}. {advice}")
        if found:
            return found[0]
        return next(filter(is_file, (join(parent(file), name), join(site.root, name))), None)

    names = list(map(as_posix, names))
    located = list(map(locate, names))
    example = next(filter(None, located), None)
    if names and not example:
        raise DetlabError(f"{file}: none of its images, such as '{names[0]}', is in {site.root} or below. Add them.")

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


def _shared_ending(written: str, folder: str) -> int:
    """How many of their last parts two folders have in common."""
    return _shared(fold(written).split("/")[::-1], fold(folder).split("/")[::-1]) if written else 0


def _shared_start(file: str, folder: str) -> int:
    return _shared(file.split("/"), folder.split("/"))


def _shared(first: list[str], second: list[str]) -> int:
    pairs = list(zip(first, second, strict=False))
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))

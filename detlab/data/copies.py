"""Finds the images that two splits share: equal files, re-encoded, resized or grey copies, and Roboflow's siblings."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from detlab.data.cache import cached, file_digests
from detlab.data.dataset import Dataset
from detlab.data.images import BadImageError, open_image, read_image
from detlab.data.problems import Finding
from detlab.utils.errors import DetlabError
from detlab.utils.threads import in_threads

ROBOFLOW_NAME = re.compile(r"([^/]+)\.rf\.[^/]*$")
CELLS, DETAIL_SIDE = 8, 64  # the sides of the grids on which colours and textures are compared
COLOUR_SLACK = 4, 600  # a cell's colour may be off by 4 + 600 / side levels in each image: small ones resample badly
GREYS = (0.299, 0.587, 0.114), (0.2126, 0.7152, 0.0722), (1 / 3,) * 3  # of RGB: ITU-R BT.601, BT.709 and the mean
MOST_COPIES = 8, 2  # in each split. Pictures with more look-alikes are frames of a scene that does not move.

Floats = NDArray[np.floating]
Keys = Sequence[NDArray[np.integer]]
Pair = tuple[int, int]


@dataclass(frozen=True)
class Shared:
    """What a second split shares with a first."""

    originals: dict[int, int]  # for each shared image of the second, one that is like it in the first
    leaks: NDArray[np.bool_]  # [N] the first's images that are in the second, apart from blank ones
    whole: bool  # whether the second is a mere copy of the first, or of a part of it


@dataclass(frozen=True)
class _Pairs:
    pairs: list[Pair]
    faults: list[Finding] = field(default_factory=list)


def roboflow_original(name: str) -> str:
    """Return the name of the image that Roboflow made this file from, or nothing for any other file."""
    found = ROBOFLOW_NAME.search(name, name.rfind("/") + 1) if ".rf." in name else None
    return found[1] if found else ""


def find_shared(first: Dataset, second: Dataset, keys: Keys) -> Shared:
    """Compare two splits, given for each the `keys` of its images, which are equal for equal files."""
    splits, paths = (first, second), (first.paths(), second.paths())
    leaks, originals, pairs = np.zeros(len(first), bool), {}, 0
    places = {path: image for image, path in enumerate(paths[0])}
    if paths[1] and all(path in places for path in paths[1]):  # no file need be read
        originals = {image: places[path] for image, path in enumerate(paths[1])}
        leaks[list(originals.values())] = True
        return Shared(originals, leaks, whole=True)

    suspects = [np.flatnonzero(np.isin(own, other)).tolist() for own, other in (keys, keys[::-1])]
    digests = [file_digests([paths[side][image] for image in suspects[side]]).tolist() for side in (0, 1)]
    for ones, others in _equal(*(zip(suspects[side], digests[side], strict=True) for side in (0, 1))):
        originals |= dict.fromkeys(others, ones[0])
        leaks[ones] = not _is_blank(first.path(ones[0]))
        pairs += len(ones) == len(others) == 1  # placeholders recur, but a copied split has each image just twice
    whole = len(originals) == len(second) and 2 * pairs > len(second)

    alike = list(_equal(*(enumerate(map(roboflow_original, split.files)) for split in splits)))
    alike += [] if whole else [([one], [other]) for one, other in _look_alike(splits, keys)]
    for ones, others in alike:
        leaks[ones] = True
        for other in others:
            originals.setdefault(other, ones[0])
    return Shared(dict(sorted(originals.items())), leaks, whole)


def _equal(*sides: Iterator[tuple[int, object]]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield, for each value that both sides have, the images that have it on each."""
    groups: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, values in enumerate(sides):
        for image, value in values:
            if value:
                groups[value][side].append(image)
    return filter(all, groups.values())


def _is_blank(path: Path) -> bool:
    with suppress(BadImageError), path.open("rb") as file, open_image(file) as image:
        pixels = np.asarray(image)
        return bool((pixels == pixels[0, 0]).all())
    return False


def _look_alike(splits: Sequence[Dataset], keys: Keys) -> list[Pair]:
    """Pair different files of one picture. Only images whose boxes agree to a pixel are decoded."""
    outlines = [_outlines(split) for split in splits]
    slack = [1.01 / split.sizes.min(axis=1) for split in splits]
    suspected = [np.zeros(len(split), bool) for split in splits]
    for other, ones in _near(outlines, slack):
        suspected[0][ones] = suspected[1][other] = True
    suspects = [np.flatnonzero(mask) for mask in suspected]
    paths = [[split.path(image) for image in images.tolist()] for split, images in zip(splits, suspects, strict=True)]

    def compare() -> _Pairs:
        colours = [np.reshape(in_threads(_colours, side), (len(side), CELLS**2, 3)) for side in paths]
        found = []
        levels = [COLOUR_SLACK[0] + COLOUR_SLACK[1] * slack[side][suspects[side]] for side in (0, 1)]
        for place, places in _alike_in_colour(colours, levels).items():
            ones, other = suspects[0][sorted(places)], int(suspects[1][place])
            close = abs(outlines[0][ones] - outlines[1][other]).max(axis=1) <= slack[0][ones] + slack[1][other]
            ones = ones[close & (keys[0][ones] != keys[1][other])]
            if len(set(keys[0][ones])) <= MOST_COPIES[0]:
                found += [(one, other) for one in ones.tolist()]
        verdicts = in_threads(lambda pair: _same_detail(splits[0].path(pair[0]), splits[1].path(pair[1])), found)
        found = [pair for pair, same in zip(found, verdicts, strict=True) if same]
        uses = Counter(one for one, _ in {(one, keys[1][other]) for one, other in found})
        return _Pairs([pair for pair in found if uses[pair[0]] <= MOST_COPIES[1]])

    labels = hashlib.sha256(b"".join(array.tobytes() for array in (*outlines, *suspects))).hexdigest()
    return cached(_Pairs, f"copies {labels}", [*map(str, paths[0] + paths[1])], compare).pairs if paths[0] else []


def _outlines(dataset: Dataset) -> Floats:
    """Return [N, 10] the range of each coordinate of an image's boxes, as fractions, and of their classes, or NaN."""
    outlines, labelled = np.full((len(dataset), 10), np.nan, np.float32), np.diff(dataset.offsets) > 0
    if labelled.any():
        starts, sides = dataset.offsets[:-1][labelled], np.tile(dataset.sizes[labelled], 2)
        for at, extreme in ((0, np.maximum), (5, np.minimum)):
            outlines[labelled, at : at + 4] = extreme.reduceat(dataset.boxes, starts) / sides
            outlines[labelled, at + 4] = extreme.reduceat(dataset.labels, starts)
    return outlines


def _near(rows: Sequence[Floats], slack: Sequence[Floats]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Yield each row of the second table with those of the first that equal it within the sum of their slacks."""
    order = np.argsort(rows[0][:, 0])
    columns, own_slack = np.ascontiguousarray(rows[0][order].T), slack[0][order]
    reach = slack[1] + slack[0].max(initial=0)
    starts, stops = (np.searchsorted(columns[0], rows[1][:, 0] + sign * reach) for sign in (-1, 1))
    for index in np.flatnonzero(stops > starts).tolist():
        row, window = rows[1][index], slice(starts[index], stops[index])
        found = np.flatnonzero(abs(columns[1, window] - row[1]) <= reach[index]) + window.start
        found = found[abs(columns[:, found].T - row).max(axis=1) <= own_slack[found] + slack[1][index]]
        if len(found):
            yield index, order[found]


def _alike_in_colour(colours: Sequence[Floats], slack: Sequence[Floats]) -> dict[int, set[int]]:
    """Return the first's images that have the colours of each of the second's, or its brightness if one is grey."""
    is_grey = [np.ptp(cells, axis=2).max(axis=1) <= 2 for cells in colours]
    views = [[cells.reshape(len(cells), -1) for cells in colours]]
    for weights, grey_side in product(GREYS, (0, 1)):
        chosen = [is_grey[side] == (side == grey_side) for side in (0, 1)]
        if all(map(np.any, chosen)):
            views.append([np.where(chosen[side][:, None], colours[side] @ weights, np.nan) for side in (0, 1)])
    alike: dict[int, set[int]] = defaultdict(set)
    for view in views:
        for other, ones in _near([np.c_[rows.mean(axis=1), rows] for rows in view], slack):
            alike[other].update(ones.tolist())
    return alike


def _colours(path: Path) -> Floats:
    """Return the mean colours of an image's cells, or NaN if it is blank or damaged."""
    with suppress(DetlabError):
        pixels = _shrunk(read_image(path, 2 * DETAIL_SIDE), CELLS)
        if np.ptp(pixels, axis=(0, 1)).max() > 2:
            return pixels
    return np.full((CELLS, CELLS, 3), np.nan)


def _same_detail(*paths: Path) -> bool:
    """Tell whether one image's fine texture is the other's, or a part of it, which two shots of a scene's is not.

    In each cell, the energy of the textures' difference is set against that of the stronger one. That ratio is 0 for an
    exact copy, 1 where compression wiped the texture out, and 2 for unrelated noise.
    """
    images = [read_image(path) for path in paths]
    side = int(np.clip(min(min(image.shape[:2]) for image in images) // 2, CELLS, DETAIL_SIDE))
    greys = [_shrunk(image, side).mean(axis=2) for image in images]
    one, other = (grey - cv2.blur(grey, (3, 3)) for grey in greys)
    difference, *energies = (_shrunk(texture**2, CELLS) for texture in (one - other, one, other))
    return bool(np.quantile(difference / (np.maximum(*energies) + 1), 0.75) < 1.3)


def _shrunk(image: np.ndarray, side: int) -> Floats:
    return np.asarray(cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA), np.float32)

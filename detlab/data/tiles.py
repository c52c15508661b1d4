"""Tiles: windows on a large image, in which small objects keep their size (as in SAHI, arXiv 2202.06934).

The windows form a pyramid, so that large objects are found too. The finest level has windows of side `tile`, each
further level has larger ones, and the last is the whole image. Every object is whole in a window that suits its size.
"""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

from detlab.data.images import fit_image
from detlab.utils.errors import DetlabError

LEAST_TILE = 32
GROWTH = 4  # of the windows' side, from one level to the next
# These are shares of a window's side.
OVERLAP = 0.2  # the least, between neighbours
EDGE = 0.03  # a box that comes this near to an edge inside the image counts as cut
ALWAYS_WHOLE = OVERLAP - 2 * EDGE  # a box up to this long is whole in some window of the level
LEFT_TO_FINER = 0.1  # a coarser level leaves boxes up to this long to the level below it


def checked_tile(tile: int) -> int:
    if not isinstance(tile, int) or not (tile == 0 or tile >= LEAST_TILE):
        raise DetlabError(f"--tile is {tile!r}. Give a tile's side, of at least {LEAST_TILE} pixels, or 0 for none.")
    return tile


class Pyramid:
    """The W windows on an image of one size."""

    def __init__(self, width: int, height: int, tile: int) -> None:
        sides = [tile]
        while sides[-1] < max(width, height):
            sides.append(GROWTH * sides[-1])
        grids = [
            [(left, top, right, bottom) for (top, bottom), (left, right) in itertools.product(*spans)]
            for spans in ((_spans(height, side), _spans(width, side)) for side in sides)
        ]
        self.windows: NDArray[np.int64] = np.concatenate(grids)  # [W, 4] xyxy
        counts = list(map(len, grids))
        self._shortest = LEFT_TO_FINER * np.repeat([0, *sides[:-1]], counts)
        inset = self.windows + EDGE * np.repeat(sides, counts)[:, None] * (1, 1, -1, -1)
        self._bounds = np.where(self.windows == (0, 0, width, height), (-np.inf, -np.inf, np.inf, np.inf), inset)

    def answers_for(self, windows: NDArray[np.int64], boxes: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Tell whether each of the image's `boxes` [K, 4] is whole in, and large enough for, the window of its index.

        The indices broadcast: [K] gives [K], and [W, 1] gives [W, K].
        """
        bounds = self._bounds[windows]
        whole = (boxes[:, :2] >= bounds[..., :2]).all(axis=-1) & (boxes[:, 2:] <= bounds[..., 2:]).all(axis=-1)
        return whole & ((boxes[:, 2:] - boxes[:, :2]).max(axis=1) > self._shortest[windows])


def count_windows(sizes: NDArray[np.int64], tile: int) -> int:
    """Count the pictures that a network takes for images of these `sizes` [N, 2]."""
    return sum(len(Pyramid(width, height, tile).windows) for width, height in sizes.tolist()) if tile else len(sizes)


def window_sides(lengths: NDArray[np.float64], tile: int) -> NDArray[np.float64]:
    """Return the side of the finest windows that are sure to hold a box of each length whole."""
    levels = np.ceil(np.emath.logn(GROWTH, np.maximum(lengths / (ALWAYS_WHOLE * tile), 1)))
    return tile * GROWTH**levels


def cut(image: NDArray[np.uint8], window: NDArray[np.int64], size: int | None) -> NDArray[np.uint8]:
    """Copy a window out of an image [H, W, 3], with its long side at `size` if that is given."""
    left, top, right, bottom = window
    part = image[top:bottom, left:right]
    return np.ascontiguousarray(fit_image(part, size) if size else part)


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    """Return the starts and ends of the fewest evenly spaced windows that cover `length` and overlap enough."""
    side = min(side, length)
    count = math.ceil((length - side) / math.floor((1 - OVERLAP) * side)) + 1 if side < length else 1
    return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]

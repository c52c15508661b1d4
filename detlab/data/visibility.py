"""Which boxes reach the loss: all but those that are cut to a remnant, or too small to see, which tiles prevent."""

import math

import numpy as np
from numpy.typing import NDArray

from detlab.data.dataset import Dataset
from detlab.data.tiles import ALWAYS_WHOLE, LEAST_TILE, window_sides

LEAST_SIDE = 2  # pixels that a box's longer side must exceed, and so must any side that was cut
LEAST_AREA = 0.1  # the share of a box that must be in the picture

# Objects are small if a quarter of them are shorter than this at the usual size, or at a larger `imgsz`.
SMALL_LENGTH, USUAL_IMGSZ = 10, 640
TILED_LENGTH, MOST_ZOOM = 16, 2  # the pixels that a tile gives that quartile, and how far it may enlarge it
LEAST_GAIN = 1.5  # in the objects' size, for which tiles are worth their cost


def still_visible(whole: NDArray[np.float64], cut: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Tell which xyxy boxes [T, 4] are worth learning from, given each `whole` and as `cut` by the image's border."""
    sides, whole_sides = cut[:, 2:] - cut[:, :2], whole[:, 2:] - whole[:, :2]
    remnant = ((sides < whole_sides) & (sides <= LEAST_SIDE)).any(axis=1)
    return ~remnant & (sides.max(axis=1) > LEAST_SIDE) & (sides.prod(axis=1) > LEAST_AREA * whole_sides.prod(axis=1))


def box_scales(dataset: Dataset, imgsz: float, tile: int = 0) -> NDArray[np.float64]:
    """Return [M]: what each box is scaled by when its image, or the tile that suits it, has a long side of `imgsz`."""
    sides = dataset.sizes.max(axis=1)[dataset.box_images]
    if tile:
        sides = np.minimum(sides, window_sides((dataset.boxes[:, 2:] - dataset.boxes[:, :2]).max(axis=1), tile))
    return imgsz / sides


def box_sides(dataset: Dataset, imgsz: float, tile: int = 0) -> NDArray[np.float64]:
    """Return [M, 2]: the width and height of each box that is trained on, as the network sees it."""
    return ((dataset.boxes[:, 2:] - dataset.boxes[:, :2]) * box_scales(dataset, imgsz, tile)[:, None])[~dataset.crowd]


def lower_quartile(dataset: Dataset, values: NDArray[np.float64]) -> float:
    """Return the lower quartile of a value of each box that is trained on. Each class counts alike, as in mAP."""
    labels = dataset.labels[~dataset.crowd]
    return float(np.quantile(values, 0.25, weights=1 / np.bincount(labels)[labels], method="inverted_cdf"))


def fitting_tile(dataset: Dataset, imgsz: int) -> int:
    """Return the side of the tiles that keep a dataset's small objects, or 0 if whole images do.

    Objects need tiles if they are small, or if `imgsz` would lose most of them.
    """
    lengths = box_sides(dataset, imgsz).max(axis=1)
    if not len(lengths):
        return 0
    quartile = lower_quartile(dataset, lengths)
    if quartile * max(USUAL_IMGSZ / imgsz, 1) >= SMALL_LENGTH and np.median(lengths) > LEAST_SIDE:
        return 0
    own = lower_quartile(dataset, lengths / box_scales(dataset, imgsz)[~dataset.crowd])  # in the images' pixels
    zoom = min(TILED_LENGTH / own, MOST_ZOOM)
    tile = max(round(imgsz / zoom / LEAST_TILE), 1) * LEAST_TILE
    return tile if own * imgsz / tile >= LEAST_GAIN * quartile else 0


def fitting_imgsz(dataset: Dataset) -> int:
    """Return the usual size, or half of it for tiles whose objects are nearly all small.

    A tile of half the side shows such objects just as well, and a step takes a quarter of the time.
    """
    half, lengths = USUAL_IMGSZ // 2, (dataset.boxes[:, 2:] - dataset.boxes[:, :2]).max(axis=1)
    tile = fitting_tile(dataset, USUAL_IMGSZ) and fitting_tile(dataset, half)
    return half if tile and np.quantile(lengths, 0.95) <= ALWAYS_WHOLE * tile else USUAL_IMGSZ


def describe_tiles(tile: int, imgsz: int) -> str:
    return f"Images are cut into tiles of {tile:,} pixels, each seen at {imgsz}. --tile 0 keeps them whole."


class LostBoxes:
    """The boxes that are too small at `imgsz`. `zoom` is how much a crop enlarges them beforehand."""

    def __init__(self, dataset: Dataset, imgsz: int, tile: int = 0, zoom: float = 1) -> None:
        longest = box_sides(dataset, imgsz * zoom, tile).max(axis=1)
        lost = longest[longest <= LEAST_SIDE]
        self.count, self.are_most = len(lost), 2 * len(lost) > len(longest)
        # At twice the least side, a box outlasts the strongest zoom of the augmentation.
        enough = math.ceil(imgsz * 2 * LEAST_SIDE / np.median(lost) / 32) * 32 if self.count else imgsz
        tiles, remedy = (f" and --tile {tile}", "a smaller --tile") if tile else ("", "a --tile, to train on crops")
        self.message = (
            f"At --imgsz {imgsz}{tiles}, {self.count:,} of the {len(longest):,} training boxes are at most "
            f"{LEAST_SIDE} pixels long, and cannot be learnt. Give --imgsz {enough} or more, or {remedy}."
        )

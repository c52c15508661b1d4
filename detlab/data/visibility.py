"""Which boxes reach the loss: all but those that augmentation has cut to a remnant, or that are too small to see."""

import math

import numpy as np
from numpy.typing import NDArray

from detlab.data.dataset import Dataset

LEAST_SIDE = 2  # pixels that a box's longer side must exceed, and so must any side that was cut
LEAST_AREA = 0.1  # the share of a box that must be in the picture


def still_visible(whole: NDArray[np.float64], cut: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Tell which xyxy boxes [T, 4] are worth learning from, given each `whole` and as `cut` by the image's border."""
    sides, whole_sides = cut[:, 2:] - cut[:, :2], whole[:, 2:] - whole[:, :2]
    remnant = ((sides < whole_sides) & (sides <= LEAST_SIDE)).any(axis=1)
    return ~remnant & (sides.max(axis=1) > LEAST_SIDE) & (sides.prod(axis=1) > LEAST_AREA * whole_sides.prod(axis=1))


def box_sides(dataset: Dataset, imgsz: float) -> NDArray[np.float64]:
    """Return [M, 2]: the width and height of each box that is trained on, with its image's long side at `imgsz`."""
    scales = imgsz / dataset.sizes.max(axis=1)[dataset.box_images, None]
    return ((dataset.boxes[:, 2:] - dataset.boxes[:, :2]) * scales)[~dataset.crowd]


class LostBoxes:
    """The boxes that are too small at `imgsz`. `zoom` is how much a crop enlarges them beforehand."""

    def __init__(self, dataset: Dataset, imgsz: int, zoom: float = 1) -> None:
        longest = box_sides(dataset, imgsz * zoom).max(axis=1)
        lost = longest[longest <= LEAST_SIDE]
        self.count, self.are_most = len(lost), 2 * len(lost) > len(longest)
        # At twice the least side, a box outlasts the strongest zoom of the augmentation.
        enough = math.ceil(imgsz * 2 * LEAST_SIDE / np.median(lost) / 32) * 32 if self.count else imgsz
        self.message = (
            f"At --imgsz {imgsz}, {self.count:,} of the {len(longest):,} training boxes are at most {LEAST_SIDE} "
            f"pixels long, and cannot be learnt. Give --imgsz {enough} or more, or cut the images into tiles."
        )

"""What an epoch is made of: whole images or tiles, and how often each is drawn."""

import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from detlab.data.balance import rarities
from detlab.data.dataset import Dataset
from detlab.data.images import read_image
from detlab.data.pool import Sample, boxes_of, read_sample
from detlab.data.tiles import Pyramid, cut
from detlab.data.visibility import still_visible
from detlab.utils.seeding import generator

BACKGROUNDS = 0.5  # tiles without an object in an epoch, for each tile with one
MOST_BACKGROUNDS = 25  # in the whole run, likewise. A hundred epochs draw each twice, and more would only take memory.


class Sampler:
    """The N samples that a run can draw: a dataset's images or, with `tile`, windows on them.

    An epoch has a draw for each image. With tiles, it has one for each tile that answers for an object, and some for
    the other tiles. `balance` shifts the draws towards rare classes, and keeps their number.
    """

    def __init__(self, dataset: Dataset, tile: int = 0, balance: float = 0) -> None:
        self.dataset, self.tile, self.balance = dataset, tile, balance
        repeats = np.where(dataset.crowd, 0, rarities(dataset)[dataset.labels] ** balance if balance else 1.0)
        images, windows, weights = _tiles(dataset, tile, repeats) if tile else _whole(dataset, repeats)
        with_objects, others = np.flatnonzero(weights), np.flatnonzero(weights == 0)
        backgrounds = len(others)  # in an epoch
        if tile and len(with_objects):
            backgrounds = min(round(BACKGROUNDS * len(with_objects)), backgrounds)
            others = generator("backgrounds").permutation(others)[: MOST_BACKGROUNDS * len(with_objects)]
        weights[others] = backgrounds / max(len(others), 1)
        kept = np.union1d(with_objects, others)
        self.images, self.windows, self._weights = images[kept], windows[kept], weights[kept]
        self.per_epoch = len(with_objects) + backgrounds

    def __len__(self) -> int:
        return len(self.images)

    def order(self, random: np.random.Generator, block_starts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Draw an epoch's samples. An image's tiles share a block where they can, so that it is decoded once."""
        order = random.permutation(len(self))
        if not (self.tile or self.balance):
            return order
        # Systematic sampling: each sample is drawn as often as its weight asks, rounded up or down.
        ends = np.cumsum(self._weights[order])
        points = (np.arange(self.per_epoch) + random.random()) * (ends[-1] / self.per_epoch)
        order = random.permutation(order[np.searchsorted(ends[:-1], points, "right")])
        if self.tile:
            order = order[random.permutation(len(self.dataset))[self.images[order]].argsort(kind="stable")]
            order = np.concatenate([random.permutation(block) for block in np.split(order, block_starts)])
        return order

    def read(self, sample: int, size: int | None, decode: Callable[[int], NDArray[np.uint8]] | None = None) -> Sample:
        """Read a sample, with its long side at `size` if that is given. `decode` gives a tile's whole image."""
        if not self.tile:
            return read_sample(self.dataset, sample, size)
        image, window = int(self.images[sample]), self.windows[sample]
        pixels = cut((decode or self.decode)(image), window, size)
        boxes, labels = boxes_of(self.dataset, image)
        sides = np.tile(pixels.shape[1::-1], 2)
        whole = (boxes - np.tile(window[:2], 2)) * sides / np.tile(window[2:] - window[:2], 2)
        visible = still_visible(whole, shown := whole.clip(0, sides))
        return Sample(pixels, shown[visible], labels[visible])

    def decode(self, image: int) -> NDArray[np.uint8]:
        return read_image(self.dataset.path(image), None, self.dataset.pixel_range)


# Each sample's image, its window, and the most repeats of any box that it answers for, or 0
_Samples = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]


def _whole(dataset: Dataset, repeats: NDArray[np.float64]) -> _Samples:
    weights = np.zeros(len(dataset))
    np.maximum.at(weights, dataset.box_images, repeats)
    return np.arange(len(dataset)), np.hstack([np.zeros_like(dataset.sizes), dataset.sizes]), weights


def _tiles(dataset: Dataset, tile: int, repeats: NDArray[np.float64]) -> _Samples:
    pyramid_of, windows, weights = functools.cache(Pyramid), [], []
    for image, (width, height) in enumerate(dataset.sizes.tolist()):
        pyramid, rows = pyramid_of(width, height, tile), slice(*dataset.offsets[image : image + 2])
        answers = pyramid.answers_for(np.arange(len(pyramid.windows))[:, None], dataset.boxes[rows])
        windows.append(pyramid.windows)
        weights.append((answers * repeats[rows]).max(axis=1, initial=0))
    return np.repeat(np.arange(len(dataset)), list(map(len, windows))), np.vstack(windows), np.concatenate(weights)

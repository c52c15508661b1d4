"""Decoded training images, side by side in one uint8 tensor on the device."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlab.data.dataset import Dataset
from detlab.data.images import read_image

GREY = 114
BLANK = 0  # the slot that holds no image
MARGIN = 2  # of grey, so that a window on an image can have a grey border on every side
MOST_PINNED_BYTES = 2**31  # a block's worth. Torch rounds pinned memory up to a power of two, and keeps it.


class Sample(NamedTuple):
    image: NDArray[np.uint8]  # [H, W, 3] RGB
    boxes: NDArray[np.float64]  # [K, 4] xyxy, in its pixels
    labels: NDArray[np.int64]  # [K]


def read_sample(dataset: Dataset, image: int, size: int) -> Sample:
    """An image with its long side at `size`, and the boxes to train on."""
    pixels = read_image(dataset.path(image), size)
    rows = np.arange(dataset.offsets[image], dataset.offsets[image + 1])
    rows = rows[~dataset.crowd[rows]]
    scale = np.array(pixels.shape[1::-1]) / dataset.sizes[image]
    return Sample(pixels, dataset.boxes[rows] * np.tile(scale, 2), dataset.labels[rows])


def pool_bytes(images: int, size: int) -> int:
    return (images + 1) * (size + MARGIN) ** 2 * 3


@dataclass(frozen=True, eq=False)
class Pool:
    """N images, each at the top left of a grey square of side P, after one blank square."""

    images: NDArray[np.int64]  # [N] their indices in the dataset, in rising order
    pixels: Tensor  # [N + 1, P, P, 3]
    sizes: NDArray[np.int64]  # [N + 1, 2] width and height
    offsets: NDArray[np.int64]  # [N + 2] slot i owns the boxes offsets[i]:offsets[i + 1]
    boxes: NDArray[np.float64]  # [M, 4]
    labels: NDArray[np.int64]  # [M]

    @classmethod
    def fill(
        cls, images: NDArray[np.int64], read: Callable[[int], Sample], size: int, device: torch.device, workers: int
    ) -> Self:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a new thread starts on GPU 0, and would take memory there
        side, pinned = size + MARGIN, device.type == "cuda" and pool_bytes(len(images), size) <= MOST_PINNED_BYTES
        pixels = torch.empty((len(images) + 1, side, side, 3), dtype=torch.uint8, pin_memory=pinned)
        squares, sizes = pixels.numpy(), np.zeros((len(images) + 1, 2), np.int64)
        squares[BLANK] = GREY

        def place(slot: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
            image, boxes, labels = read(int(images[slot - 1]))
            sizes[slot] = width, height = image.shape[1::-1]
            squares[slot, :height, :width] = image
            squares[slot, :height, width:] = squares[slot, height:] = GREY
            return boxes, labels

        with ThreadPoolExecutor(max(workers, 1)) as threads:
            boxes, labels = zip(*threads.map(place, range(1, len(images) + 1)), strict=True)
        offsets = np.cumsum([0, 0, *map(len, labels)])
        return cls(images, _send(pixels, device), sizes, offsets, np.concatenate(boxes), np.concatenate(labels))

    @property
    def side(self) -> int:
        return self.pixels.shape[1]

    def slots(self, images: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.images, images) + 1


def _send(pixels: Tensor, device: torch.device) -> Tensor:
    """Copy to a GPU on a stream of its own, so that training goes on meanwhile."""
    if device.type != "cuda":
        return pixels.to(device)
    with torch.cuda.stream(_copying_stream(device)):
        pixels = pixels.to(device)
    pixels.record_stream(torch.cuda.default_stream(device))
    return pixels


@functools.cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """Only one, as memory freed on a stream serves no other. Torch hands out the same 32 streams of each priority
    in turn, so a priority of its own keeps it from being the stream that a graph is captured on."""
    return torch.cuda.Stream(device, priority=-1)

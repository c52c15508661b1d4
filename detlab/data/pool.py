"""Decoded training images, side by side in one uint8 tensor on the device."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from detlab.data.dataset import Dataset
from detlab.data.images import MAX_BYTES, fitted_size, is_upright_jpeg, read_image
from detlab.data.pixel_range import PixelRange
from detlab.utils.files import read_bytes

GREY = 114
BLANK, NO_IMAGE = 0, -1  # the slot that holds no image, and the index in a dataset that stands for it
MARGIN = 2  # of grey, so that a window on an image can have a grey border on every side
MOST_PINNED_BYTES = 2**31  # a block's worth. Torch rounds pinned memory up to a power of two, and keeps it.
PIXELS_AT_ONCE = 2**29  # in a call of the GPU's JPEG decoder: a block of photographs, as each call stalls training


class Sample(NamedTuple):
    image: NDArray[np.uint8]  # [H, W, 3] RGB
    boxes: NDArray[np.float64]  # [K, 4] xyxy, in its pixels
    labels: NDArray[np.int64]  # [K]


def read_sample(dataset: Dataset, image: int, size: int | None) -> Sample:
    """Read an image, with its long side at `size` if that is given, and the boxes to train on."""
    pixels = read_image(dataset.path(image), size, dataset.pixel_range)
    return Sample(pixels, *_boxes_at(dataset, image, pixels.shape[1::-1]))


def boxes_of(dataset: Dataset, image: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the boxes and labels of an image that are trained on."""
    rows = np.arange(dataset.offsets[image], dataset.offsets[image + 1])
    rows = rows[~dataset.crowd[rows]]
    return dataset.boxes[rows], dataset.labels[rows]


def pool_bytes(images: int, size: int) -> int:
    return (images + 1) * (size + MARGIN) ** 2 * 3


@dataclass(frozen=True, eq=False)
class Pool:
    """N images, each at the top left of a grey square of side P, after one blank square."""

    images: NDArray[np.int64]  # [N] their indices in the sampler, in rising order
    pixels: Tensor  # [N + 1, P, P, 3]
    sizes: NDArray[np.int64]  # [N + 1, 2] width and height
    offsets: NDArray[np.int64]  # [N + 2] slot i owns the boxes offsets[i]:offsets[i + 1]
    boxes: NDArray[np.float64]  # [M, 4]
    labels: NDArray[np.int64]  # [M]

    @classmethod
    def from_host(
        cls,
        images: NDArray[np.int64],
        read: Callable[[int], Sample],
        size: int,
        device: torch.device,
        workers: int,
        files: NDArray[np.int64] | None = None,
    ) -> Self:
        """Decode on the host's threads, and start one copy to the device on the current stream.

        `files` [N] tells which images are cut from the same file. One thread reads those in a row.
        """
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

        runs = np.split(np.arange(1, len(images) + 1), np.flatnonzero(np.diff(images if files is None else files)) + 1)
        with ThreadPoolExecutor(max(workers, 1)) as threads:
            annotations = list(chain.from_iterable(threads.map(lambda slots: list(map(place, slots)), runs)))
        return cls._of(images, pixels.to(device, non_blocking=True), sizes, annotations)

    @classmethod
    def from_jpegs(cls, images: NDArray[np.int64], dataset: Dataset, size: int, device: torch.device) -> Self:
        """Decode and resize on the device, on the current stream. Pixels differ from the host's by a few levels."""
        side = size + MARGIN
        pixels = torch.full((len(images) + 1, side, side, 3), GREY, dtype=torch.uint8, device=device)
        sizes = [fitted_size(width, height, size) for width, height in dataset.sizes[images].tolist()]
        at_once = max(PIXELS_AT_ONCE // int(dataset.sizes[images].prod(axis=1).max()), 1)
        decoded = _decode(map(dataset.path, images), at_once, size, dataset.pixel_range, device)
        for square, image, (width, height) in zip(pixels[1:].permute(0, 3, 1, 2), decoded, sizes, strict=True):
            if image.shape[1:] != (height, width):
                skips_pixels = max(image.shape[1:]) > 2 * size
                image = F.interpolate(image[None].float(), (height, width), mode="bilinear", antialias=skips_pixels)
                image = image[0].round_()
            square[:, :height, :width] = image
        annotations = [_boxes_at(dataset, image, fitted) for image, fitted in zip(images, sizes, strict=True)]
        return cls._of(images, pixels, np.array([(0, 0), *sizes]), annotations)

    @classmethod
    def _of(
        cls,
        images: NDArray[np.int64],
        pixels: Tensor,
        sizes: NDArray[np.int64],
        annotations: list[tuple[NDArray[np.float64], NDArray[np.int64]]],
    ) -> Self:
        boxes, labels = zip(*annotations, strict=True)
        offsets = np.cumsum([0, 0, *map(len, labels)])
        return cls(images, pixels, sizes, offsets, np.concatenate(boxes), np.concatenate(labels))

    @property
    def side(self) -> int:
        return self.pixels.shape[1]

    def slots(self, images: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.images, images, side="right")


def _boxes_at(dataset: Dataset, image: int, size: tuple[int, ...]) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return the boxes and labels to train on, for the image resized to this width and height."""
    boxes, labels = boxes_of(dataset, image)
    return boxes * np.tile(size / dataset.sizes[image], 2), labels


def _decode(
    paths: Iterable[Path], at_once: int, size: int, pixel_range: PixelRange | None, device: torch.device
) -> Iterator[Tensor]:
    """Yield each image as [3, H, W] on the device. The host takes other formats, and names a damaged file."""
    from torchvision.io import ImageReadMode, decode_jpeg

    remaining = iter(paths)
    while batch := list(islice(remaining, at_once)):
        contents = {path: read_bytes(path, limit=MAX_BYTES) for path in batch}
        jpegs = {path: bytearray(content) for path, content in contents.items() if is_upright_jpeg(content)}
        encoded = [torch.frombuffer(content, dtype=torch.uint8) for content in jpegs.values()]
        if device.type == "cuda":  # the decoder has its own stream, and may get memory that this one is still reading
            torch.cuda.current_stream().record_event().synchronize()
        try:
            decoded = dict(zip(jpegs, decode_jpeg(encoded, ImageReadMode.RGB, device), strict=True)) if jpegs else {}
        except RuntimeError:
            decoded = {}
        for path in batch:
            if path in decoded:
                yield decoded[path]
            else:
                yield (
                    torch.from_numpy(read_image(path, size, pixel_range)).to(device, non_blocking=True).permute(2, 0, 1)
                )

"""The one record type that every annotation format is read into."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from detlab.data.pixel_range import PixelRange


@dataclass(frozen=True, eq=False)
class Dataset:
    """One split, as flat arrays: N images, and M boxes sorted by image."""

    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]  # the data's own id of each class
    named: bool  # False where the data gives no class names and `classes` are just the numbers

    root: Path
    files: tuple[str, ...]  # relative to `root`, or absolute
    image_ids: tuple[int | str, ...]  # the data's own, or counted from 1
    sizes: NDArray[np.int64]  # [N, 2] width and height of the upright image
    offsets: NDArray[np.int64]  # [N + 1] image i owns the boxes offsets[i]:offsets[i + 1]

    boxes: NDArray[np.float64]  # [M, 4] xyxy, in pixels of the upright image
    labels: NDArray[np.int64]  # [M] index into `classes`
    areas: NDArray[np.float64]  # [M] as annotated, or else the box's; decides small, medium or large
    crowd: NDArray[np.bool_]  # [M] COCO crowds and VOC's difficult objects: not trained on, and scored neither way
    difficult: bool = False  # whether `crowd` marks difficult objects, which excuse only a match by IoU
    pixel_range: PixelRange | None = None  # by which its images of more than 8 bits are read

    def __len__(self) -> int:
        return len(self.files)

    def path(self, image: int) -> Path:
        return self.root / self.files[image]

    def paths(self) -> list[str]:
        return [file if os.path.isabs(file) else f"{self.root}/{file}" for file in self.files]  # noqa: PTH117

    @property
    def box_images(self) -> NDArray[np.int64]:
        """[M] the image that each box belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def fingerprint(self, digests: NDArray[np.uint64] | None = None) -> str:
        """Return a digest of the classes, the labels and the images, which moving the folder keeps.

        The images count by the `digests` of their content, or else by their names and lengths.
        """
        if digests is None:
            images: object = [(path.rpartition("/")[2], os.stat(path).st_size) for path in self.paths()]  # noqa: PTH116
        else:
            images = digests.tolist(), self.difficult
        digest = hashlib.sha256(repr((self.classes, images)).encode())
        for array in (self.sizes, self.offsets, self.boxes, self.labels, self.areas, self.crowd):
            digest.update(array.tobytes())
        return digest.hexdigest()[:16]

    def select(self, images: NDArray[np.integer]) -> Self:
        """Keep the images with these ascending indices."""
        kept = np.isin(self.box_images, images)
        return replace(
            self,
            files=tuple(self.files[image] for image in images),
            image_ids=tuple(self.image_ids[image] for image in images),
            sizes=self.sizes[images],
            offsets=np.cumsum([0, *np.diff(self.offsets)[images]]),
            **{name: getattr(self, name)[kept] for name in ("boxes", "labels", "areas", "crowd")},
        )


def spread_sample(dataset: Dataset, most: int) -> Dataset:
    """At most `most` images, evenly spaced, for measurements that must not decode a whole split."""
    return dataset.select(np.linspace(0, len(dataset), min(most, len(dataset)), endpoint=False).astype(int))

"""What an augmented batch shows, worked out on the host: which images go where, and where their boxes end up.

A scene is a canvas of 2 × 2 tiles (a mosaic) or of one, seen through an affine map. A tile is a window on an image.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from detlab.cfg.settings import Augment
from detlab.data.pool import NO_IMAGE, Pool
from detlab.data.visibility import still_visible

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Scenes:
    """B scenes of n × n tiles, laid out on a pool's images."""

    slots: Integers  # [B, n, n] the pool's slot in each tile
    windows: Integers  # [B, n, n, 2] the image's x and y at the tile's top left corner
    maps: Floats  # [B, 3, 3] from the canvas to the output, in pixels


@dataclass(frozen=True, eq=False)
class SceneDraws:
    """The random choices behind B scenes. They need no pixels, so they tell which images to decode."""

    images: Integers  # [B, n, n] the dataset's index of the image in each tile, or NO_IMAGE
    mosaic: NDArray[np.bool_]  # [B] without it, the last tile holds the only image
    shifts: Floats  # [B, 2] of a mosaic's focus from the canvas's centre
    linear: Floats  # [B, 2, 2] the zoom, turn, shear and flips about the focus
    centres: Floats  # [B, 2] where the focus lands in the output

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def lay_out(self, pool: Pool) -> Scenes:
        slots = pool.slots(self.images)
        if slots.shape[1] == 1:
            windows, origin = np.full((*slots.shape, 2), -1), 1
        else:  # each image touches the canvas's centre
            windows, origin = (pool.sizes[slots] - pool.side) * (1 - _tile_places(2)), pool.side
        focus = origin + np.where(self.mosaic[:, None], self.shifts, pool.sizes[slots[:, -1, -1]] / 2)
        maps = np.tile(np.eye(3), (len(slots), 1, 1))
        maps[:, :2, :2] = self.linear
        maps[:, :2, 2] = self.centres - (self.linear @ focus[..., None])[..., 0]
        return Scenes(slots, windows, maps)


def draw_scenes(
    random: np.random.Generator, images: Integers, partners: Integers, size: int, augment: Augment
) -> SceneDraws:
    """Draw a scene for each of `images`. A mosaic (YOLOv4, arXiv 2004.10934) adds three of `partners`."""
    count = len(images)
    if augment.mosaic:
        mosaic = random.random(count) < augment.mosaic
        tiles = np.where(mosaic[:, None], random.choice(partners, (count, 4)), NO_IMAGE)
        tiles[np.arange(count), np.where(mosaic, random.integers(4, size=count), 3)] = images
        tiles, shifts = tiles.reshape(count, 2, 2), random.uniform(-0.5, 0.5, (count, 2)) * size
    else:
        mosaic, tiles, shifts = np.zeros(count, bool), images.reshape(count, 1, 1), np.zeros((count, 2))

    zoom = 1 + float(augment.scale) * random.uniform(-1, 1, (count, 1, 1))
    angle = np.radians(augment.degrees) * random.uniform(-1, 1, (count, 1, 1))
    turn = np.cos(angle) * np.eye(2) + np.sin(angle) * np.array([[0, -1], [1, 0]])
    shear = np.eye(2) + np.tan(np.radians(augment.shear) * random.uniform(-1, 1, (count, 2, 2))) * (1 - np.eye(2))
    flip = np.where(random.random((count, 2)) < (float(augment.flip_horizontal), augment.flip_vertical), -1, 1)
    centres = size * (0.5 + augment.translate * random.uniform(-1, 1, (count, 2)))
    return SceneDraws(tiles, mosaic, shifts, flip[..., None] * (shear @ turn) * zoom, centres)


def scene_targets(scenes: Scenes, pool: Pool, size: int) -> Floats:
    """Return [T, 6]: the scene, label and xyxy box of each object that is still visible."""
    tiles_a_side, slots = scenes.slots.shape[1], scenes.slots.ravel()
    counts = np.diff(pool.offsets)[slots]
    tiles = np.repeat(np.arange(len(slots)), counts)
    rows = np.arange(len(tiles)) + (pool.offsets[slots] - (np.cumsum(counts) - counts))[tiles]
    owners = tiles // tiles_a_side**2

    shifts = (_tile_places(tiles_a_side) * pool.side - scenes.windows).reshape(-1, 1, 2)[tiles]
    corners = pool.boxes[rows][:, [[0, 1], [2, 1], [0, 3], [2, 3]]] + shifts
    maps = scenes.maps[owners]
    corners = corners @ maps[:, :2, :2].mT + maps[:, None, :2, 2]
    whole = np.hstack([corners.min(axis=1), corners.max(axis=1)])
    boxes = whole.clip(0, size)
    return np.column_stack([owners, pool.labels[rows], boxes])[still_visible(whole, boxes)]


def _tile_places(tiles_a_side: int) -> Integers:
    """Return [n, n, 2]: the column and row of each tile."""
    return np.indices((tiles_a_side, tiles_a_side)).T

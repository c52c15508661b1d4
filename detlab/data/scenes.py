"""What an augmented batch shows, worked out on the host: which images go where, and where their boxes end up.

A scene is a canvas of 2 × 2 tiles (a mosaic) or of one, seen through an affine map. A tile is a window on an image.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from detlab.cfg.settings import Augment
from detlab.data.pool import BLANK, Pool

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

LEAST_SIDE = 2  # a box is kept if it is larger than this many pixels,
LEAST_AREA = 0.1  # shows more than this share of its area,
MOST_ASPECT = 100  # and is not a sliver


@dataclass(frozen=True, eq=False)
class Scenes:
    """B scenes of n × n tiles."""

    slots: Integers  # [B, n, n] the pool's slot in each tile
    windows: Integers  # [B, n, n, 2] the image's x and y at the tile's top left corner
    maps: Floats  # [B, 3, 3] from the canvas to the output, in pixels

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.slots[rows], self.windows[rows], self.maps[rows])


def draw_scenes(
    random: np.random.Generator, pool: Pool, images: Integers, partners: Integers, size: int, augment: Augment
) -> Scenes:
    """A scene for each of `images`. A mosaic adds three of `partners`."""
    count, side, slots = len(images), pool.side, pool.slots(images)
    if not augment.mosaic:
        maps = _draw_maps(random, 1 + pool.sizes[slots] / 2, size, augment)
        return Scenes(slots.reshape(count, 1, 1), np.full((count, 1, 1, 2), -1), maps)

    mosaic = random.random(count) < augment.mosaic
    tiles = np.where(mosaic[:, None], pool.slots(random.choice(partners, (count, 4))), BLANK)
    tiles[np.arange(count), np.where(mosaic, random.integers(4, size=count), 3)] = slots
    tiles = tiles.reshape(count, 2, 2)
    windows = (pool.sizes[tiles] - side) * (1 - _tile_places(2))  # each image touches the canvas's centre
    focus = side + np.where(mosaic[:, None], random.uniform(-0.5, 0.5, (count, 2)) * size, pool.sizes[slots] / 2)
    return Scenes(tiles, windows, _draw_maps(random, focus, size, augment))


def scene_targets(scenes: Scenes, pool: Pool, size: int) -> Floats:
    """[T, 6] the scene, label and xyxy box of each object that is still visible."""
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

    sides, whole_sides = boxes[:, 2:] - boxes[:, :2], whole[:, 2:] - whole[:, :2]
    shortest, longest = sides.min(axis=1), sides.max(axis=1)
    visible = sides.prod(axis=1) > LEAST_AREA * whole_sides.prod(axis=1)
    kept = visible & (shortest > LEAST_SIDE) & (longest < MOST_ASPECT * shortest)
    return np.column_stack([owners, pool.labels[rows], boxes])[kept]


def _tile_places(tiles_a_side: int) -> Integers:
    """[n, n, 2] the column and row of each tile."""
    return np.indices((tiles_a_side, tiles_a_side)).T


def _draw_maps(random: np.random.Generator, focus: Floats, size: int, augment: Augment) -> Floats:
    """[B, 3, 3] maps that zoom, turn, shear and flip about `focus` [B, 2], and put it near the output's centre."""
    count = len(focus)
    zoom = 1 + float(augment.scale) * random.uniform(-1, 1, (count, 1, 1))
    angle = np.radians(augment.degrees) * random.uniform(-1, 1, (count, 1, 1))
    turn = np.cos(angle) * np.eye(2) + np.sin(angle) * np.array([[0, -1], [1, 0]])
    shear = np.eye(2) + np.tan(np.radians(augment.shear) * random.uniform(-1, 1, (count, 2, 2))) * (1 - np.eye(2))
    flip = np.where(random.random((count, 2)) < (augment.flip_horizontal, augment.flip_vertical), -1, 1)
    centre = size * (0.5 + augment.translate * random.uniform(-1, 1, (count, 2)))

    maps = np.tile(np.eye(3), (count, 1, 1))
    maps[:, :2, :2] = linear = flip[..., None] * (shear @ turn) * zoom
    maps[:, :2, 2] = centre - (linear @ focus[..., None])[..., 0]
    return maps

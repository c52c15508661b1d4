"""The pixels of a batch of scenes, made on the device: mosaic, affine map and flips in one resampling, then colour."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from detlab.cfg.settings import Augment
from detlab.data.pool import Pool
from detlab.data.scenes import Scenes
from detlab.utils.devices import upload


def render(scenes: Scenes, pool: Pool, size: int) -> Tensor:
    """[B, 3, S, S] in 0..255."""
    canvases = _paste(scenes, pool).permute(0, 3, 1, 2).float()
    to_canvas = np.linalg.inv(scenes.maps)[:, :2] * (2 / canvases.shape[-1]) - (0, 0, 1)  # its sides are −1 and 1
    across, down, origin = upload(to_canvas.astype(np.float32), canvases.device)[:, None, None].unbind(-1)
    centres = torch.arange(size, device=canvases.device) + 0.5
    grid = (across * centres[:, None] + origin) + down * centres[:, None, None]
    return F.grid_sample(canvases, grid, padding_mode="border", align_corners=False)


def _paste(scenes: Scenes, pool: Pool) -> Tensor:
    """The canvases [B, n·P, n·P, 3], as one gather of pixel rows.

    A row that starts left of its image begins in the grey end of the row above. One above its image is blank.
    """
    side, (count, tiles, _) = pool.side, scenes.slots.shape
    tile_table = np.concatenate([scenes.slots[..., None], scenes.windows], axis=-1)
    slots, left, top = upload(tile_table, pool.pixels.device)[:, :, None].unbind(-1)  # each [B, n, 1, n]
    y = top + torch.arange(side, device=top.device)[:, None]
    starts = torch.where((y >= 0) & (slots > 0), (slots * side + y) * side + left, 0)
    rows = pool.pixels.flatten().unfold(0, 3 * side, 3)
    return rows[starts.flatten()].view(count, tiles * side, tiles * side, 3)


def draw_colours(random: np.random.Generator, count: int, augment: Augment) -> NDArray[np.float32]:
    """[B, 3] a turn of the hue in radians, and gains of the saturation and the value."""
    reach = (2 * np.pi * augment.hue, float(augment.saturation), float(augment.value))
    return (random.uniform(-1, 1, (count, 3)) * reach + (0, 1, 1)).astype(np.float32)


def recolour(images: Tensor, colours: NDArray[np.float32]) -> Tensor:
    """Images [B, 3, H, W] from 0..255 to 0..1, changed in HSV terms. The hue turns about the grey axis."""
    angle = colours[:, 0, None, None]
    cross = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    turn = np.cos(angle) * np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) / 3
    images = (upload((turn / 255).astype(np.float32), images.device) @ images.flatten(2)).view_as(images).clamp_(0, 1)

    saturation_gain, value_gain = upload(colours[:, 1:].copy(), images.device).T[..., None, None, None]
    value, least = images.amax(dim=1, keepdim=True), images.amin(dim=1, keepdim=True)
    stretch = torch.minimum(saturation_gain / value.clamp(min=1e-6), (value - least).clamp_(min=1e-6).reciprocal_())
    new_value = (value * value_gain).clamp_(max=1)
    return torch.addcmul(new_value, images.sub_(value), stretch.mul_(new_value))

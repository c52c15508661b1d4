"""The pixels of a batch of scenes, made on the device: mosaic, affine map and flips in one resampling, then colour.

Compiled, `render` is one gather from the pool of uint8 images: neither the canvases nor the grid are ever stored.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from detlab.cfg.settings import Augment
from detlab.data.pool import Pool
from detlab.data.scenes import Scenes
from detlab.utils.devices import upload


class Sampling(NamedTuple):
    """Where in the pool the pixels of B scenes come from. Each canvas is n × n tiles of side P."""

    row_starts: Tensor  # [B, n·P, n] the pool's pixel at which each row of each tile starts
    to_canvas: Tensor  # [B, 2, 3] from output pixels to the canvas, whose sides are −1 and 1

    @classmethod
    def of(cls, scenes: Scenes, pool: Pool) -> Self:
        """A row that starts left of its image begins in the grey end of the row above. One above its image is blank."""
        side, device = pool.side, pool.pixels.device
        table = np.concatenate([scenes.slots[..., None], scenes.windows], axis=-1)
        slots, left, top = upload(table, device)[:, :, None].unbind(-1)  # each [B, n, 1, n]
        y = top + torch.arange(side, device=device)[:, None]
        starts = torch.where((y >= 0) & (slots > 0), (slots * side + y) * side + left, 0).flatten(1, 2)
        to_canvas = np.linalg.inv(scenes.maps)[:, :2] * (2 / starts.shape[1]) - (0, 0, 1)
        return cls(starts, upload(to_canvas.astype(np.float32), device))


class MixUp(NamedTuple):
    """A second scene for each image (Zhang et al., arXiv 1710.09412)."""

    sampling: Sampling
    shares: Tensor  # [B] of the second scene


def render(
    pixels: Tensor, sampling: Sampling, mixup: MixUp | None, colours: Tensor, size: int, dtype: torch.dtype
) -> Tensor:
    """Return images [B, 3, S, S] in 0..1, channels last, from a pool's `pixels` and the `colour_table` of the batch."""

    def images(scenes: slice) -> Tensor:
        planes = _resample(pixels, sampling, scenes, size)
        if mixup:
            others, shares = _resample(pixels, mixup.sampling, scenes, size), mixup.shares[scenes].view(-1, 1, 1)
            planes = [plane.lerp(other, shares) for plane, other in zip(planes, others, strict=True)]
        return torch.stack([plane.to(dtype) for plane in recolour(planes, colours[:, scenes])], dim=-1)

    if not pixels.is_cpu or torch.compiler.is_compiling():
        return images(slice(None)).permute(0, 3, 1, 2)
    step = torch.get_num_threads()  # with one scene for each thread, the canvases stay in the CPU's cache
    return torch.cat([images(slice(at, at + step)) for at in range(0, colours.shape[1], step)]).permute(0, 3, 1, 2)


def _resample(pixels: Tensor, sampling: Sampling, scenes: slice, size: int) -> list[Tensor]:
    """Return the red, green and blue planes [B, S, S] of some of the scenes, in 0..255."""
    row_starts, to_canvas = (table[scenes] for table in sampling)
    count, canvas_side, _ = row_starts.shape
    rows = pixels.flatten().unfold(0, 3 * pixels.shape[1], 3)
    canvases = rows[row_starts.flatten()].view(count, canvas_side, canvas_side, 3)
    across, down, origin = to_canvas[:, None, None].unbind(-1)
    centres = torch.arange(size, device=pixels.device) + 0.5
    grid = (across * centres[:, None] + origin) + down * centres[:, None, None]
    # Compiled plane by plane, one thread makes a whole pixel, and works out its place only once.
    parts = canvases.permute(0, 3, 1, 2).split(1 if torch.compiler.is_compiling() else 3, dim=1)
    resampled = [F.grid_sample(part.float(), grid, padding_mode="border", align_corners=False) for part in parts]
    return [plane for part in resampled for plane in part.unbind(1)]


def draw_colours(random: np.random.Generator, count: int, augment: Augment) -> NDArray[np.float32]:
    """Return [B, 3]: a turn of the hue in radians, and gains of the saturation and the value."""
    reach = (2 * np.pi * augment.hue, float(augment.saturation), float(augment.value))
    return (random.uniform(-1, 1, (count, 3)) * reach + (0, 1, 1)).astype(np.float32)


def colour_table(colours: NDArray[np.float32], device: torch.device) -> Tensor:
    """Return [11, B, 1, 1]: a matrix that turns the hue about the grey axis and scales to 0..1, and the gains."""
    angle = colours[:, 0, None, None]
    cross = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    turn = np.cos(angle) * np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) / 3
    table = np.hstack([turn.reshape(-1, 9) / 255, colours[:, 1:]])
    return upload(np.ascontiguousarray(table.T, np.float32), device)[..., None, None]


def recolour(planes: list[Tensor], table: Tensor) -> list[Tensor]:
    """Take three planes [B, H, W] from 0..255 to 0..1, and change them in HSV terms."""
    red, green, blue = planes
    turn, saturation_gain, value_gain = table[:9].unflatten(0, (3, 3)), table[9], table[10]
    planes = [(red * r).add_(green * g).add_(blue * b).clamp_(0, 1) for r, g, b in turn]

    value, least = planes[0].maximum(planes[1]).maximum(planes[2]), planes[0].minimum(planes[1]).minimum(planes[2])
    stretch = torch.minimum(saturation_gain / value.clamp(min=1e-6), (value - least).clamp_(min=1e-6).reciprocal_())
    new_value = (value * value_gain).clamp_(max=1)
    stretch.mul_(new_value)
    return [torch.addcmul(new_value, plane.sub_(value), stretch) for plane in planes]

"""How images of more than 8 bits become the 8 bits that a network sees."""

import functools
from collections.abc import Iterable
from typing import Any, Final, Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from detlab.utils.console import log

# The values that become black and white. `FULL` is 0 to 65,535 for integers, and 0 to 1 for floats.
PixelRange = tuple[float, float] | Literal["full"]
FULL: Final = "full"
ODD_IMAGES = 0.1  # the share of the images, at each end, whose extremes do not set the range
HEADROOM = 0.5  # of the scenes' range: how far beyond it a hot pixel or a rare object can move each end


def to_8_bits(values: NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """Map an image [H, W, C] to RGB [H, W, 3]. NaN is black. With no range to go by, the image gives its own."""
    if values.dtype != np.uint8:
        if isinstance(pixel_range, tuple) and _misses(values, *pixel_range):
            _warn_outside(pixel_range)
            pixel_range = None
        pixel_range = pixel_range or range_of([values], prefer_full=True) or FULL
        low, high = (0, _full_scale(values)) if pixel_range == FULL else pixel_range
        floats: Any = np.float64 if values.itemsize > 2 and pixel_range != FULL else np.float32
        with np.errstate(over="ignore"):
            scaled = (values.astype(floats) - low) * (255 / (high - low))
        values = np.fmin(np.fmax(scaled, 0), 255).round().astype(np.uint8)
    return np.repeat(values, 3, axis=2) if values.shape[2] == 1 else values


def range_of(images: Iterable[NDArray[Any]], *, prefer_full: bool = False) -> PixelRange | None:
    """Return the range that shows these images, or None if they hold no number.

    It runs from their least value to their greatest, but only a little beyond what the scenes in most of them span.
    So whatever it clips is still darker or brighter than the rest. `prefer_full` is for weights that have no range of
    their own: images that need 15 bits or more, and keep 32 levels of the full range, stay in that.
    """
    rows = [(*extremes, _full_scale(image)) for image in images if (extremes := _extremes(image))]
    if not rows:
        return None
    least, lows, highs, greatest, full = np.transpose(rows)
    low, high = np.quantile(lows, ODD_IMAGES, method="lower"), np.quantile(highs, 1 - ODD_IMAGES, method="higher")
    room = HEADROOM * (high - low) or np.inf
    low, high, top = max(least.min(), low - room), min(greatest.max(), high + room), full.max()
    fills = low >= -top / 16 and top / 4 < high <= top * 17 / 16 and high - low >= top / 8
    return FULL if low == high or (prefer_full and fills) else (float(low), float(high))


def describe(pixel_range: PixelRange) -> str:
    low, high = ("0", "65535 (1 in floats)") if pixel_range == FULL else (f"{end:.10g}" for end in pixel_range)
    return f"In images of more than 8 bits, {low} is black and {high} is white."


def _extremes(image: NDArray[Any]) -> tuple[float, float, float, float] | None:
    """Return the least value, the least and the greatest of the scene, and the greatest value.

    The scene is what a 3 × 3 median leaves, which is every object of 2 × 3 pixels and no hot pixel or dead column.
    Nor does it hold the fill for "no data", which is taken to be a least value of 0 or less, or a saturated one.
    """
    finite = image[np.isfinite(image)]
    if not finite.size:
        return None
    least, greatest = float(finite.min()), float(finite.max())
    kept = (image > least if least <= 0 else image >= least) & (
        image < greatest if greatest in (2**16 - 1, 2**31 - 1, 2**32 - 1) else image <= greatest
    )
    if kept.any():
        origin = np.float64(image.flat[kept.argmax()])  # float32 cannot tell large integers apart
        scene = cv2.medianBlur(np.where(kept, image - origin, -np.inf).astype(np.float32), 3)
        if (scene := scene[np.isfinite(scene)]).size:
            return least, float(origin + scene.min()), float(origin + scene.max()), greatest
    return least, least, greatest, greatest


def _full_scale(values: NDArray[Any]) -> int:
    return 1 if values.dtype.kind == "f" else 2**16 - 1


def _misses(values: NDArray[Any], low: float, high: float) -> bool:
    """Tell whether an image shows something, and the range would leave it all black or all white."""
    least, greatest = np.fmin.reduce(values, axis=None), np.fmax.reduce(values, axis=None)
    return bool(least < greatest and (greatest <= low or least >= high))


@functools.cache  # so that it is said once
def _warn_outside(pixel_range: PixelRange) -> None:
    log.warning(f"{describe(pixel_range)} Some images lie wholly outside that, so each of those gets its own range.")

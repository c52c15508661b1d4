"""Image files to upright RGB arrays."""

import io
from pathlib import Path
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes

IMAGE_SUFFIXES = frozenset({".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})


def fitted_size(width: int, height: int, size: int) -> tuple[int, int]:
    """The width and height once the long side is `size`."""
    scale = size / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def fit_image(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """[H, W, 3] with the long side at `size`."""
    target = fitted_size(image.shape[1], image.shape[0], size)
    return cast(NDArray[np.uint8], cv2.resize(image, target, interpolation=cv2.INTER_LINEAR))


def read_image(path: Path, size: int | None = None) -> NDArray[np.uint8]:
    try:
        image = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(read_bytes(path, limit=2**29)))).convert("RGB"))
    except OSError as error:
        raise DetlabError(f"{path}: damaged ({error}). Replace or remove it.") from error
    return fit_image(image, size) if size else image

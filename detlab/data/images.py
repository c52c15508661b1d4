"""Image files to upright RGB arrays."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes

IMAGE_SUFFIXES = frozenset({".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})
DECODERS = "JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF"  # chosen by content, whatever the suffix
JPEG_FORMATS = "JPEG", "MPO"
MAX_PIXELS = 160_000_000
MAX_BYTES = 2**30

# By EXIF orientation, what makes stored pixels upright: swap the axes, then mirror left to right, and top to bottom.
TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
# OpenCV's flags for grey are the bare reductions. Those for colour also ask for BGR.
JPEG_REDUCTIONS = {
    8: cv2.IMREAD_REDUCED_GRAYSCALE_8,
    4: cv2.IMREAD_REDUCED_GRAYSCALE_4,
    2: cv2.IMREAD_REDUCED_GRAYSCALE_2,
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is the limit


class BadImageError(Exception):
    """What is wrong with an image, and the remedy. The caller knows the file."""


def read_image(path: Path, size: int | None = None) -> NDArray[np.uint8]:
    """[H, W, 3] RGB, upright. With `size` the result is exactly `fitted_size` of the upright image."""
    content = read_bytes(path, limit=MAX_BYTES)
    try:
        with open_image(io.BytesIO(content)) as image:
            target = fitted_size(*image.size, size) if size else image.size
            swap, mirror, flip = TURNS[orientation(image)]
            if image.format in JPEG_FORMATS and image.mode != "CMYK":
                pixels = _decode_jpeg(content, image.size, target)
            else:
                pixels = _as_rgb(image)
    except BadImageError as error:
        raise DetlabError(f"{path}: {error}") from error
    pixels = _resize(pixels, target)
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if flip else 1, :: -1 if mirror else 1])


def fitted_size(width: int, height: int, size: int) -> tuple[int, int]:
    """The width and height once the long side is `size`."""
    scale = size / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def fit_image(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """[H, W, 3] with the long side at `size`."""
    return _resize(image, fitted_size(image.shape[1], image.shape[0], size))


@contextmanager
def open_image(file: BinaryIO) -> Iterator[Image.Image]:
    """Yield the image with only its header read. Any failure, here or in the block, is a `BadImageError`."""
    try:
        image = Image.open(file, formats=DECODERS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError as error:
        raise BadImageError(f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels. Tile it.") from error
    except UnidentifiedImageError as error:
        state = "damaged, or is not an image" if file.seek(0, io.SEEK_END) else "empty"
        raise BadImageError(f"the file is {state}. Replace it with one of {', '.join(DECODERS)}.") from error
    except MemoryError:
        raise
    except Exception as error:  # decoders raise all kinds
        raise BadImageError(f"the image is damaged or truncated ({error}). Copy it again, or remove it.") from error


def orientation(image: Image.Image) -> int:
    """The key of `TURNS` for an image that is open but not decoded. Viewers ignore damaged EXIF, and so does this."""
    if image.format != "TIFF" and "exif" in image.info:  # Pillow turns a TIFF itself
        with suppress(Exception):
            if (turn := image.getexif().get(ExifTags.Base.Orientation)) in TURNS:
                return int(turn)
    return 1


def is_upright_jpeg(content: bytes) -> bool:
    """Tell whether any JPEG decoder gives this file's pixels as `read_image` does, with no turn or conversion."""
    with suppress(BadImageError), open_image(io.BytesIO(content)) as image:
        return image.format == "JPEG" and image.mode != "CMYK" and orientation(image) == 1
    return False


def _decode_jpeg(content: bytes, stored: tuple[int, int], target: tuple[int, int]) -> NDArray[np.uint8]:
    """At a half, a quarter or an eighth where that still covers `target`. OpenCV frees the GIL throughout."""
    # The decoder rounds a reduced side up, which moves its far edge. That must stay under half a pixel of the result.
    fitting = (
        flag
        for factor, flag in JPEG_REDUCTIONS.items()
        if all(side >= goal * max(factor, 2 * (-side % factor)) for side, goal in zip(stored, target, strict=True))
    )
    flags = next(fitting, 0) | cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if pixels is None:
        raise OSError("its pixels cannot be decoded")
    return cast(NDArray[np.uint8], pixels)


def _as_rgb(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith(("I", "F")):  # 16-bit or floating grey, which Pillow's conversion would clip to white
        grey = np.nan_to_num(np.asarray(image, np.float32)) * (255 if image.mode == "F" else 1 / 257)
        return np.repeat(grey.round().clip(0, 255).astype(np.uint8)[..., None], 3, axis=2)
    image.info.pop("transparency", None)
    return np.array(image.convert("RGB"))


def _resize(image: NDArray[np.uint8], target: tuple[int, int]) -> NDArray[np.uint8]:
    if image.shape[1::-1] == target:
        return image
    skips_pixels = max(image.shape[:2]) > 2 * max(target)  # linear interpolation reads only two along each axis
    method = cv2.INTER_AREA if skips_pixels else cv2.INTER_LINEAR
    return cast(NDArray[np.uint8], cv2.resize(image, target, interpolation=method))

"""Image files to upright RGB arrays."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from detlab.data.pixel_range import FULL, PixelRange, range_of, to_8_bits
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes
from detlab.utils.seeding import generator

IMAGE_SUFFIXES = frozenset({".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})
DECODERS = "JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF"  # chosen by content, whatever the suffix
JPEG_FORMATS = "JPEG", "MPO"
TIFF_STARTS = b"II", b"MM"
DEEP_STARTS = b"\x89P", *TIFF_STARTS  # of PNG and TIFF, the formats whose values may fill only a part of their range
MAX_PIXELS = 160_000_000
MAX_BYTES = 2**30
RANGE_IMAGES, RANGE_PIXELS = 128, 2**28  # the most that are decoded to find a pixel range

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


def read_image(path: Path, size: int | None = None, pixel_range: PixelRange | None = None) -> NDArray[np.uint8]:
    """[H, W, 3] RGB, upright. With `size` the result is exactly `fitted_size` of the upright image."""
    content = read_bytes(path, limit=MAX_BYTES)
    try:
        with open_image(io.BytesIO(content)) as image:
            target = fitted_size(*image.size, size) if size else image.size
            turn = orientation(image)
            if image.format in JPEG_FORMATS and image.mode != "CMYK":
                pixels = _decode_jpeg(content, image.size, target)
            else:
                pixels = to_8_bits(stored_values(image, high_bytes=pixel_range == FULL), pixel_range)
    except BadImageError as error:
        raise DetlabError(f"{path}: {error}") from error
    return upright(_resize(pixels, target), turn)


def upright(pixels: NDArray[Any], turn: int) -> NDArray[Any]:
    swap, mirror, flip = TURNS[turn]
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if flip else 1, :: -1 if mirror else 1])


def find_range(paths: Sequence[str | Path], *, prefer_full: bool = False) -> PixelRange | None:
    """Return the `range_of` evenly spaced files, or None if all those have 8 bits, which their headers tell."""

    def deep_images() -> Iterator[NDArray[Any]]:
        pixels = 0
        places = np.linspace(0, len(paths), min(RANGE_IMAGES, len(paths)), endpoint=False).astype(int)
        for place in generator("pixel range").permutation(places):
            with suppress(BadImageError, OSError), Path(paths[place]).open("rb") as file:
                if file.peek(2).startswith(DEEP_STARTS):
                    with open_image(file) as image:
                        if pixels < RANGE_PIXELS and (_is_deep_grey(image) or _is_deep_colour(image)):
                            pixels += image.width * image.height
                            yield stored_values(image)

    return range_of(deep_images(), prefer_full=prefer_full)


def stored_values(image: Image.Image, *, high_bytes: bool = False) -> NDArray[Any]:
    """Return the grey or RGB values [H, W, 1 or 3] at their own depth, or of 16-bit colour only the `high_bytes`."""
    if _is_deep_grey(image):
        tags, values = getattr(image, "tag_v2", None), np.asarray(image)[..., None]
        unsigned = tags and image.mode == "I" and tags.get(ExifTags.Base.SampleFormat, (1,))[0] == 1
        return values.view(np.uint32) if unsigned and not high_bytes else values  # Pillow has only signed ones
    if _is_deep_colour(image) and not high_bytes and (file := getattr(image, "fp", None)):
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2:  # which OpenCV would scramble
            raise BadImageError("16-bit colour in separate planes is not read. Save it interleaved, or as PNG.")
        file.seek(0)
        content, page = np.frombuffer(file.read(), np.uint8), image.tell()
        _, pages = cv2.imdecodemulti(content, cv2.IMREAD_UNCHANGED, range=(page, page + 1))
        if not pages:
            raise OSError("its pixels cannot be decoded")
        return np.atleast_3d(pages[0])[..., 2::-1]
    if "transparency" in image.info:  # which is dropped, but not from a caller's own image
        image = image.copy()
        del image.info["transparency"]
    return np.array(image.convert("RGB"))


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
        file.seek(0)
        if file.read(2) in TIFF_STARTS:
            kinds = "grey of up to 32 bits, or RGB of up to 16"
            raise BadImageError(f"the TIFF is damaged, or of a kind that is not read. Save it as {kinds}.") from error
        state = "damaged, or is not an image" if file.seek(0, io.SEEK_END) else "empty"
        raise BadImageError(f"the file is {state}. Replace it with one of {', '.join(DECODERS)}.") from error
    except (MemoryError, BadImageError):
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


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Image.Image) -> bool:
    """Tell whether Pillow would keep only the high byte of each value, from an image that is not yet decoded."""
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or not image.mode.startswith("RGB"):
        return False
    if image.format == "PNG":
        return str(image.tile[0].args).endswith(";16B")
    return 16 in getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())


def _resize(image: NDArray[np.uint8], target: tuple[int, int]) -> NDArray[np.uint8]:
    if image.shape[1::-1] == target:
        return image
    skips_pixels = max(image.shape[:2]) > 2 * max(target)  # linear interpolation reads only two along each axis
    method = cv2.INTER_AREA if skips_pixels else cv2.INTER_LINEAR
    return cast(NDArray[np.uint8], cv2.resize(image, target, interpolation=method))

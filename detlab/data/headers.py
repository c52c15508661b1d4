"""What the two ends of each image file tell, without decoding it: its size, its rotation, and whether it is whole."""

import hashlib
import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from detlab.data.cache import cached
from detlab.data.images import JPEG_FORMATS, MAX_BYTES, MAX_PIXELS, TURNS, BadImageError, open_image, orientation
from detlab.data.problems import Finding, Problem
from detlab.utils.console import progress_bar

HEAD_BYTES, TAIL_BYTES = 8192, 1024
JPEG_START, FRAMES, EXIF, SCAN = b"\xff\xd8\xff", (0xFFC0, 0xFFC1, 0xFFC2), 0xFFE1, 0xFFDA
JPEG_END, PNG_END = b"\xff\xd9", b"IEND\xaeB`\x82"


@dataclass(frozen=True, eq=False)
class Headers:
    """Of N images. Those with a fault have zeros."""

    sizes: NDArray[np.int64]  # [N, 2] width and height when upright
    orientations: NDArray[np.int64]  # [N] key of `TURNS`
    marks: NDArray[np.int64]  # [N] a digest of the file's length and end
    keys: NDArray[np.int64]  # [N] the mark of a JPEG or PNG, and a digest of the whole of any other file
    faults: list[Finding]


def read_headers(paths: Sequence[str]) -> Headers:
    return cached(Headers, "headers", paths, lambda: _read_all(paths))


def _read_all(paths: Sequence[str]) -> Headers:
    table, faults = np.zeros((len(paths), 5), np.int64), []
    with progress_bar("Checking images") as advance:
        for image, path in enumerate(paths):
            try:
                table[image] = _read_one(path)
            except BadImageError as error:
                faults.append(Finding(image, Problem("bad_images", path, None, str(error))))
            if not image % 500:
                advance(image / len(paths))
    return Headers(table[:, :2].copy(), table[:, 2], table[:, 3], table[:, 4], faults)


def _read_one(path: str) -> tuple[int, ...]:
    try:
        path.encode()  # results name the images, in JSON
        with open(path, "rb") as file:  # noqa: PTH123
            return _examine(file)
    except FileNotFoundError:
        raise BadImageError("no such image. Add it, or remove it from the file that names it.") from None
    except OSError as error:
        raise BadImageError(f"cannot be read: {error.strerror}.") from error
    except ValueError as error:
        raise BadImageError("the file's name is not UTF-8 text. Rename it.") from error


def _examine(file: BinaryIO) -> tuple[int, ...]:
    length = file.seek(0, io.SEEK_END)
    if length > MAX_BYTES:
        raise BadImageError(f"the file is over the limit of {MAX_BYTES // 2**20:,} MiB. Tile the image.")
    file.seek(max(length - TAIL_BYTES, 0))
    tail = file.read()
    key = mark = int.from_bytes(hashlib.blake2b(b"%d %b" % (length, tail), digest_size=7).digest())
    if tail.endswith(JPEG_END) and (size := _plain_jpeg_size(file)):
        return *size, 1, mark, key
    with open_image(file) as image:
        (width, height), turn = image.size, orientation(image)
        if image.format in JPEG_FORMATS:
            if not tail.endswith(JPEG_END) and JPEG_END not in file.read():  # from the pixels on, past any thumbnail
                raise OSError("the end of the JPEG is missing")
        elif not tail.endswith(PNG_END):
            image.load()
    if not tail.endswith((JPEG_END, PNG_END)):  # uncompressed files often agree in their length and their last rows
        file.seek(0)
        key = int.from_bytes(hashlib.sha256(file.read()).digest()[:7])
    return *((height, width) if TURNS[turn][0] else (width, height)), turn, mark, key


def _plain_jpeg_size(file: BinaryIO) -> tuple[int, int] | None:
    """The size of an ordinary JPEG with no EXIF, or None for any other file.

    Through Pillow, checking such a file takes 2.5 times as long, which adds half to the time of opening a dataset.
    """
    file.seek(0)
    head, at, size = file.read(HEAD_BYTES), 2, None
    while head.startswith(JPEG_START) and at + 9 <= len(head):
        marker, length, bits, height, width = struct.unpack_from(">HHBHH", head, at)
        if marker == SCAN:
            return size
        if marker == EXIF or marker >> 8 != 0xFF:
            break
        if marker in FRAMES and bits == 8 and 0 < width * height <= MAX_PIXELS:
            size = width, height
        at += 2 + length
    return None

"""Users' images and videos, as one stream of frames that are decoded only when they are wanted."""

import glob
import io
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from detlab.data.dataset import Dataset
from detlab.data.images import (
    IMAGE_SUFFIXES,
    JPEG_FORMATS,
    MAX_BYTES,
    TURNS,
    BadImageError,
    fit_image,
    open_image,
    orientation,
    read_image,
    stored_values,
    upright,
)
from detlab.data.pixel_range import FULL, PixelRange, to_8_bits
from detlab.data.readers.tree import Tree
from detlab.data.sampler import Sampler
from detlab.evaluation.inference import Picture
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes
from detlab.utils.seeding import generator

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf"}
    | {".h264", ".h265", ".hevc", ".mjpeg", ".ogv", ".ts", ".vob", ".webm", ".wmv"}
)
MEASURED_SUFFIXES = frozenset(  # of videos that state no length, so that a cut one promises only what is left
    {".m2ts", ".mpeg", ".mpg", ".mts", ".ogv", ".ts", ".vob"}
)
PAGED_SUFFIXES = frozenset({".apng", ".avif", ".gif", ".png", ".tif", ".tiff", ".webp"})  # may hold several frames
OTHER_IMAGE_SUFFIXES = frozenset(  # of formats that are not read; such a file is named, and not passed over
    {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".hdr", ".heic", ".heif", ".j2k", ".jp2", ".jpf", ".jpx", ".jxl"}
    | {".nef", ".orf", ".pbm", ".pcx", ".pfm", ".pgm", ".pnm", ".ppm", ".psd", ".raf", ".rw2", ".tga"}
)
SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | PAGED_SUFFIXES | OTHER_IMAGE_SUFFIXES
WHOLE_VIDEO = 0.9  # of the length that a header promises; in some containers that is only an estimate
MOST_FAILED_FRAMES = 1000  # in a row, before a video counts as ended
NEW_SUBFILE_TYPE = 254  # the TIFF tag whose lowest bit marks a page as a thumbnail of another
DECODE_ALL = """import cv2, os, sys
video = cv2.VideoCapture(os.fsencode(sys.argv[1]), cv2.CAP_FFMPEG)
while video.grab(): pass"""
DEFAULT_RATE = 30.0
ARRAY = ".array"  # ends the name of an image that has no file

Source = str | os.PathLike[str] | NDArray[Any] | torch.Tensor | Image.Image | Iterable[Any]


class Item(NamedTuple):
    """An image file, a video or an animation, or pixels."""

    content: Path | NDArray[Any]
    name: str  # a relative path for its outputs, which no other item has
    frames: int | None = None  # that a video or an animation says it has


@dataclass(frozen=True, eq=False)
class Frame:
    """An image, or one frame of a video."""

    name: str
    file: Path | None = None
    pixels: NDArray[np.uint8] | None = None  # [H, W, 3] RGB, unless `file` is an image
    index: int | None = None  # in a video,
    rate: float = DEFAULT_RATE  # and its frames a second
    pixel_range: PixelRange | None = None  # by which `file` is read

    def picture(self, imgsz: int | None) -> Picture:
        if self.pixels is not None:
            height, width, _ = self.pixels.shape
            return Picture(fit_image(self.pixels, imgsz) if imgsz else self.pixels, (width, height))
        assert self.file
        try:
            return read_picture(self.file, imgsz, self.pixel_range)
        except DetlabError as error:
            if self.file.suffix.lower() in OTHER_IMAGE_SUFFIXES:
                raise DetlabError(f"{self.file}: detlab does not read this format. Convert it to PNG.") from error
            raise

    def image(self) -> NDArray[np.uint8]:
        """Return the RGB pixels [H, W, 3], upright and at its own size."""
        if self.pixels is not None:
            return self.pixels
        assert self.file
        return read_image(self.file, None, self.pixel_range)


def read_picture(path: Path, imgsz: int | None, pixel_range: PixelRange | None = None) -> Picture:
    """Read an image file at the inference size, exactly as `val` does."""
    pixels = read_image(path, imgsz, pixel_range)
    try:
        with path.open("rb") as file, open_image(file) as image:
            turned = TURNS[orientation(image)][0]
            return Picture(pixels, image.size[::-1] if turned else image.size)
    except (BadImageError, OSError) as error:
        raise DetlabError(f"{path}: changed while it was read ({error}). Try again.") from error


def some_files(dataset: Dataset, count: int) -> list[Path]:
    """Choose images from all over a dataset, the same ones every time."""
    return [dataset.path(image) for image in generator("some files").permutation(len(dataset))[:count]]


def some_pictures(dataset: Dataset, count: int, imgsz: int, tile: int | None) -> Iterator[Picture]:
    """Read images or tiles from all over a dataset, as training draws them, and the same ones every time."""
    sampler = Sampler(dataset, tile or 0)
    for sample in sampler.order(generator("some files"), np.zeros(0, int))[:count]:
        window = sampler.windows[sample]
        yield Picture(sampler.read(sample, imgsz).image, tuple(window[2:] - window[:2]))


def find_items(source: Source) -> Iterable[Item]:
    """List and name what a source holds, so that a wrong path is found at once. A stream gives an iterator."""
    taken: set[str] = set()

    def claim(place: Path) -> str:
        """Take the first free name of `a`, `a.png`, `a-2`, `a-3`..."""
        stem = place.with_suffix("").as_posix()
        names = chain([stem, place.as_posix()], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if name.casefold() not in taken and not name.casefold().endswith(ARRAY))
        taken.add(name.casefold())
        return name

    contents = enumerate(_contents(source))
    items = (
        Item(content, claim(place) if place else f"{index}{ARRAY}", _frames_in(content))
        for index, (content, place) in contents
    )
    return items if isinstance(source, Iterable) and not isinstance(source, Collection) else list(items)


def count_frames(items: Iterable[Item]) -> int | None:
    """The number of images and frames that the files promise, or None for a stream."""
    return sum(item.frames or 1 for item in items) if isinstance(items, list) else None


def frames_of(
    items: Iterable[Item], on_error: Callable[[DetlabError], None], pixel_range: PixelRange | None = None
) -> Iterator[Frame]:
    """Every image and frame, in order. A video that cannot be read to its end goes to `on_error`."""
    for content, name, frames in items:
        if not isinstance(content, Path):
            yield Frame(name, pixels=_array_pixels(content, pixel_range))
        elif frames is None:
            yield Frame(name, content, pixel_range=pixel_range)
        else:
            try:
                is_video = content.suffix.lower() in VIDEO_SUFFIXES
                yield from _video_frames(content, name) if is_video else _pages(content, name, pixel_range)
            except DetlabError as error:
                on_error(error)


def _frames_in(content: Path | NDArray[Any]) -> int | None:
    if isinstance(content, Path) and content.suffix.lower() in VIDEO_SUFFIXES:
        return max(int(open_video(content).get(cv2.CAP_PROP_FRAME_COUNT)), 1)
    if isinstance(content, Path) and content.suffix.lower() in PAGED_SUFFIXES:
        with suppress(BadImageError, OSError), content.open("rb") as file, open_image(file) as image:
            count = sum(1 for _ in _full_pages(image)) if image.format == "TIFF" else getattr(image, "n_frames", 1)
            return count if count > 1 and image.format not in JPEG_FORMATS else None
    return None


def _full_pages(image: Image.Image) -> Iterator[Image.Image]:
    pages = ImageSequence.Iterator(image)
    return (page for page in pages if not getattr(page, "tag_v2", {}).get(NEW_SUBFILE_TYPE, 0) & 1)


def _pages(path: Path, name: str, pixel_range: PixelRange | None) -> Iterator[Frame]:
    """The frames of an animated GIF, PNG, WebP or AVIF, or the pages of a TIFF."""
    try:
        with open_image(io.BytesIO(read_bytes(path, limit=MAX_BYTES))) as image:
            for index, page in enumerate(_full_pages(image)):
                pixels = to_8_bits(_values_of(page), pixel_range)
                yield Frame(name, path, pixels, index, 1000 / (page.info.get("duration") or 1000 / DEFAULT_RATE))
    except BadImageError as error:
        raise DetlabError(f"{path}: {error}") from error


def _values_of(image: Image.Image) -> NDArray[Any]:
    return upright(stored_values(image), orientation(image))


def _contents(source: Source) -> Iterator[tuple[Path | NDArray[Any], Path | None]]:
    """Yield each file with its place below the folder that was named or that a glob starts in, or pixels."""
    if isinstance(source, str | os.PathLike):
        yield from _files(Path(source))
    elif isinstance(source, Image.Image):
        try:
            yield _values_of(source), None
        except BadImageError as error:
            raise DetlabError(f"{source!r}: {error}") from error
    elif isinstance(source, np.ndarray | torch.Tensor):
        yield from ((_as_values(image), None) for image in (source if source.ndim == 4 else [source]))
    elif isinstance(source, Iterable):
        for part in source:
            yield from _contents(part)
    else:
        raise DetlabError(
            f"Cannot predict on {source!r:.60}. Give paths, arrays, tensors, PIL images, or a list of them."
        )


def _files(path: Path) -> list[tuple[Path, Path]]:
    """List a file, a folder or a glob. What exists under a name is never taken for a pattern."""
    if not os.path.lexists(path):  # a shell leaves the ~ of a quoted glob
        path = Path(os.path.expanduser(path))  # noqa: PTH111 (this one never raises)
    if os.path.isfile(path):  # noqa: PTH113 (this one is False for a name that the system refuses)
        return [(path, Path(path.name))]
    top = next((folder for folder in (path, *path.parents) if os.path.isdir(folder)), path)  # noqa: PTH112
    pattern = str(path.relative_to(top))
    if top == path and os.path.isdir(top):  # noqa: PTH112
        places = _media_in(top)
    elif glob.escape(pattern) != pattern:
        matches = [Path(match) for match in glob.iglob(pattern, root_dir=top, recursive=True)]  # noqa: PTH207
        places = {match for match in matches if match.suffix.lower() in SUFFIXES and (top / match).is_file()}
        places |= {match / place for match in matches if (top / match).is_dir() for place in _media_in(top / match)}
    else:
        raise DetlabError(f"{path}: no such file or folder. Give an image, a video, a folder of them, or a glob.")
    if not places:
        suffixes = ", ".join(sorted(IMAGE_SUFFIXES | VIDEO_SUFFIXES))
        raise DetlabError(f"{path} {'holds' if top == path else 'matches'} no image or video. Looked for {suffixes}.")
    return [(top / place, place) for place in sorted(places)]


def _media_in(folder: Path) -> set[Path]:
    tree, top = Tree(), folder.resolve()
    inner = tree.walk(top.as_posix())
    return {Path(each).relative_to(top) / name for each in inner for name in tree.names(each, *SUFFIXES)}


def _as_values(image: NDArray[Any] | torch.Tensor) -> NDArray[Any]:
    """Copy an array [H, W, C], a tensor [C, H, W] or a grey [H, W] to [H, W, 1 or 3]. C is 1, 3 or 4."""
    described = f"{type(image).__name__} of shape {list(image.shape)} and type {image.dtype}"
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu().movedim(0, -1) if image.ndim == 3 else image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    image = image[..., None] if image.ndim == 2 else image
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4) or not image.size or image.dtype.kind not in "uif":
        raise DetlabError(f"The {described} is no image. Give an array as [H, W, 3] or a tensor as [3, H, W], in RGB.")
    return np.array(image[..., :3], order="C")


def _array_pixels(values: NDArray[Any], pixel_range: PixelRange | None) -> NDArray[np.uint8]:
    """With no range to go by, only three kinds of colour array are plain. The others may have been normalised."""
    if values.dtype.kind != "u" and not isinstance(pixel_range, tuple):
        if values.dtype.kind == "f" and values.min() >= -0.001 and values.max() <= 1.001:
            return to_8_bits(values, FULL if np.ptp(values) * 255 > 2 else pixel_range)
        if values.shape[2] > 1:
            raise DetlabError(
                f"For these weights, an RGB array of type {values.dtype} must be uint8, uint16, or floats from 0 to 1. "
                "Do not normalise it further."
            )
    return to_8_bits(values, pixel_range)


def open_video(path: Path) -> cv2.VideoCapture:
    """Open a video by its absolute path, which is never taken for a URL, and in bytes, as it need not be UTF-8."""
    capture = cv2.VideoCapture(os.fsencode(path.absolute()), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def _video_frames(path: Path, name: str) -> Iterator[Frame]:
    """Every frame that can be decoded, also after a damaged part, and then an error if any was lost."""
    capture, index, failed, seconds = open_video(path), 0, 0, 0.0
    promised, rate = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
    while failed <= min(max(promised - index, 0), MOST_FAILED_FRAMES):
        if (pixels := capture.read()[1]) is None:
            failed += 1
            continue
        rgb = cast(NDArray[np.uint8], cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
        yield Frame(name, path, rgb, index, rate if rate > 0 else DEFAULT_RATE)
        index, failed, seconds = index + 1, 0, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
    if not index:
        raise DetlabError(f"{path}: no frame can be decoded. Copy it again, or convert it to H.264 in an MP4 file.")
    # A whole video has fewer frames than it promises if its rate varies, or if it was trimmed without encoding.
    counted = promised > 0 and path.suffix.lower() == ".avi"  # in which FFmpeg skips damage without a word
    ends_early = max(index, seconds * rate + 1) < WHOLE_VIDEO * promised
    whole = 0 < promised <= index and path.suffix.lower() not in MEASURED_SUFFIXES
    if not whole and (ends_early or counted or _ffmpeg_complains(path)):
        frames = f"{index:,} of its {promised:,} frames" if promised > index else f"{index:,} frames"
        raise DetlabError(f"{path}: damaged or cut short. Only {frames} were read. Copy it again.")


def _ffmpeg_complains(path: Path) -> bool:
    """Whether decoding a video gives errors. OpenCV only lets FFmpeg print them, so that takes another process."""
    command: list[str | Path] = [sys.executable, "-P", "-c", DECODE_ALL, path.absolute()]
    return b" @ " in subprocess.run(command, capture_output=True, check=False).stderr  # as in "[h264 @ 0x5f3a]"

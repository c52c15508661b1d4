"""What `predict` takes, as one stream of frames that are decoded only when they are wanted."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, cast

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from detlab.data.images import IMAGE_SUFFIXES, fit_image, read_image
from detlab.data.readers.tree import Tree
from detlab.deploy.pictures import read_picture
from detlab.evaluation.inference import Picture
from detlab.utils.errors import DetlabError

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"})
SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".gif", ".heic", ".heif"}  # the last two only to be named as unreadable
WHOLE_VIDEO = 0.9  # of the length that a header promises; in some containers that is only an estimate
DEFAULT_RATE = 30.0
ARRAY = ".array"  # ends the name of an image that has no file

Source = str | os.PathLike[str] | NDArray[Any] | torch.Tensor | Image.Image | Iterable[Any]


class Item(NamedTuple):
    """An image file, a video file, or pixels."""

    content: Path | NDArray[np.uint8]
    name: str  # a relative path for its outputs, which no other item has

    @property
    def is_video(self) -> bool:
        return isinstance(self.content, Path) and self.content.suffix.lower() in VIDEO_SUFFIXES


@dataclass(frozen=True, eq=False)
class Frame:
    """An image, or one frame of a video."""

    name: str
    file: Path | None = None
    pixels: NDArray[np.uint8] | None = None  # [H, W, 3] RGB, unless `file` is an image
    index: int | None = None  # in a video,
    rate: float = DEFAULT_RATE  # and its frames a second

    def picture(self, imgsz: int) -> Picture:
        if self.pixels is not None:
            return Picture(fit_image(self.pixels, imgsz), (self.pixels.shape[1], self.pixels.shape[0]))
        assert self.file
        return read_picture(self.file, imgsz)

    def image(self) -> NDArray[np.uint8]:
        """[H, W, 3] RGB, upright and at its own size."""
        if self.pixels is not None:
            return self.pixels
        assert self.file
        return read_image(self.file)


def find_items(source: Source) -> Iterable[Item]:
    """A list, so that a wrong path is found before any work. From a stream, such as a camera, an iterator."""
    taken: set[str] = set()

    def claim(place: Path) -> str:
        """The first that is free of `a`, `a.png`, `a-2`, `a-3`..."""
        stem = place.with_suffix("").as_posix()
        names = chain([stem, place.as_posix()], (f"{stem}-{number}" for number in count(2)))
        name = next(name for name in names if name.casefold() not in taken and not name.casefold().endswith(ARRAY))
        taken.add(name.casefold())
        return name

    contents = enumerate(_contents(source))
    items = (Item(content, claim(place) if place else f"{index}{ARRAY}") for index, (content, place) in contents)
    return items if isinstance(source, Iterable) and not isinstance(source, Collection) else list(items)


def count_frames(items: Iterable[Item]) -> int | None:
    if not isinstance(items, list):
        return None
    return sum(
        max(int(_capture(item.content).get(cv2.CAP_PROP_FRAME_COUNT)), 1) if item.is_video else 1 for item in items
    )


def frames_of(items: Iterable[Item], on_error: Callable[[DetlabError], None]) -> Iterator[Frame]:
    for item in items:
        if not isinstance(item.content, Path):
            yield Frame(item.name, pixels=item.content)
        elif not item.is_video:
            yield Frame(item.name, item.content)
        else:
            try:
                yield from _video_frames(item.content, item.name)
            except DetlabError as error:
                on_error(error)


def _contents(source: Source) -> Iterator[tuple[Path | NDArray[np.uint8], Path | None]]:
    """Each file with its place below the folder that was named, or pixels."""
    if isinstance(source, str | os.PathLike):
        yield from _files(Path(source))
    elif isinstance(source, Image.Image):
        upright, deep = ImageOps.exif_transpose(source), source.mode.startswith(("I", "F"))  # converting would clip it
        yield _as_pixels(np.asarray(upright if deep else upright.convert("RGB"))), None
    elif isinstance(source, np.ndarray | torch.Tensor):
        yield from ((_as_pixels(image), None) for image in (source if source.ndim == 4 else [source]))
    elif isinstance(source, Iterable):
        for part in source:
            yield from _contents(part)
    else:
        raise DetlabError(
            f"Cannot predict on {source!r:.60}. Give paths, arrays, tensors, PIL images, or a list of them."
        )


def _files(path: Path) -> list[tuple[Path, Path]]:
    if os.path.isfile(path):  # noqa: PTH113 (this one is False for a name that the system refuses)
        return [(path, Path(path.name))]
    if not os.path.isdir(path):  # noqa: PTH112
        raise DetlabError(f"{path}: no such file or folder. Give an image, a video, or a folder of them.")
    tree, top = Tree(), path.resolve()
    places = sorted(
        Path(folder).relative_to(top) / name
        for folder in tree.walk(top.as_posix())
        for name in tree.names(folder, *SUFFIXES)
    )
    if not places:
        raise DetlabError(
            f"{path} holds no image or video. Looked for {', '.join(sorted(IMAGE_SUFFIXES | VIDEO_SUFFIXES))}."
        )
    return [(path / place, place) for place in places]


def _as_pixels(image: NDArray[Any] | torch.Tensor) -> NDArray[np.uint8]:
    """A copy [H, W, 3] of an array [H, W, C] or a tensor [C, H, W], with 1, 3 or 4 channels, or of either as [H, W]."""
    described = f"{type(image).__name__} of shape {list(image.shape)} and type {image.dtype}"
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu().movedim(0, -1) if image.ndim == 3 else image.detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    image = image[..., None] if image.ndim == 2 else image
    if image.ndim != 3 or image.shape[2] not in (1, 3, 4) or not image.size:
        raise DetlabError(f"The {described} is no image. Give an array as [H, W, 3] or a tensor as [3, H, W], in RGB.")
    if image.dtype.kind == "f" and image.min() >= -0.001 and image.max() <= 1.001:
        image = (image * 255).round().astype(np.uint8)
    elif image.dtype.type is np.uint16:
        image = (image / 257).round().astype(np.uint8)
    if image.dtype != np.uint8:
        raise DetlabError(f"The {described} must be uint8, uint16, or floats from 0 to 1. Do not normalise it further.")
    return np.array(np.broadcast_to(image[..., :3], (*image.shape[:2], 3)), order="C")


def _capture(path: Path) -> cv2.VideoCapture:
    """The path is absolute so that it is never taken for a URL, and in bytes as it need not be UTF-8."""
    capture = cv2.VideoCapture(os.fsencode(path.absolute()), cv2.CAP_FFMPEG)  # type: ignore[call-overload]
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    return capture


def _video_frames(path: Path, name: str) -> Iterator[Frame]:
    capture, index, seconds = _capture(path), 0, 0.0
    promised, rate = int(capture.get(cv2.CAP_PROP_FRAME_COUNT)), capture.get(cv2.CAP_PROP_FPS)
    while (pixels := capture.read()[1]) is not None:
        rgb = cast(NDArray[np.uint8], cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
        yield Frame(name, path, rgb, index, rate if rate > 0 else DEFAULT_RATE)
        index, seconds = index + 1, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
    if not index:
        raise DetlabError(f"{path}: no frame can be decoded. Copy it again, or convert it to H.264 in an MP4 file.")
    if max(index, seconds * rate + 1) < WHOLE_VIDEO * promised:  # at a variable rate, only the time tells
        raise DetlabError(f"{path}: ends after {index:,} of its {promised:,} frames. Copy it again.")

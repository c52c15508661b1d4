"""What all pictures share: colours, fonts, figures that are saved atomically, and sheets of labelled images."""

import colorsys
import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from detlab.utils.errors import DetlabError, suggest
from detlab.utils.files import atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names come from users' files, and may hold dollar signs
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "0.92",
    "legend.frameon": False,
}
TILE_SIDE = 400  # the long side of each image on a sheet, in pixels
TITLE_HEIGHT = 20
GAP = 6
MOST_CAPTIONS = 25  # more would hide the image


@dataclass(frozen=True, eq=False)
class Tile:
    """An image with K boxes, the most important first."""

    image: NDArray[np.uint8]  # [H, W, 3] RGB
    boxes: NDArray[np.floating]  # [K, 4] xyxy, in pixels of `image`
    labels: NDArray[np.integer]  # [K] picks the colour
    captions: Sequence[str]  # [K]
    title: str = ""


def colour(index: int) -> str:
    """A colour as #rrggbb, dark enough for white text. Hues step by the golden ratio, so neighbours differ."""
    channels = colorsys.hsv_to_rgb((0.6 + index * 0.618034) % 1, 0.85, (0.8, 0.65)[index // 3 % 2])
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def shorten(text: str, length: int = 28) -> str:
    """The text on one line, with its middle left out if it is longer than `length`."""
    text = " ".join(text.split())
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-((length - 1) // 2) :]}"


def legible(name: str, label: int) -> str:
    """Return a class's name, or its number if no installed font can draw the name."""
    return name if font_file(name) else f"class {label}"


def font_file(text: str) -> str | None:
    """Return a font that has every character of `text`: matplotlib's DejaVu Sans, or else one of the system's."""
    from matplotlib import get_data_path

    default, wanted = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")), set(map(ord, "".join(text.split())))
    if wanted <= _characters(default):
        return default
    return next((file for file in _system_fonts() if wanted <= _characters(file)), None)


@functools.cache
def _system_fonts() -> list[str]:
    """List the system's fonts, the upright and regular first. Apple's LastResort has only placeholders."""
    from matplotlib.font_manager import findSystemFonts

    files = (file for file in findSystemFonts() if "LastResort" not in file)
    return sorted(files, key=lambda file: ("regular" not in file.lower(), len(Path(file).name), file))


@functools.cache
def _characters(file: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # a damaged font has none, and a bitmap font none at our sizes
        if (font := FT2Font(file)).scalable:
            return frozenset(font.get_charmap())
    return frozenset()


@contextmanager
def figure(path: Path, size: tuple[float, float] = (7, 4.5), names: Iterable[str] = ()) -> Iterator["Figure"]:
    """Yield a figure of `size` inches, with fonts for the user's `names`, then save it in the format of its suffix."""
    from matplotlib import font_manager, rc_context
    from matplotlib.figure import Figure

    style: dict[Any, Any] = STYLE | {"font.family": ["sans-serif"]}
    for file in sorted(set(filter(None, map(font_file, names))) - {font_file("")}):
        font_manager.fontManager.addfont(file)  # matplotlib's own list is only as new as its cache
        style["font.family"].append(font_manager.get_font(file).family_name)
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        drawing = Figure(figsize=size, dpi=120, layout="constrained")
        suffixes = [f".{name}" for name in drawing.canvas.get_supported_filetypes()]
        if path.suffix.lower() not in suffixes:
            raise DetlabError(f"{path}: the name must end in a picture format. {suggest(path.suffix, suffixes)}")
        yield drawing
        with atomic(path) as temporary:
            drawing.savefig(temporary)


def save_sheet(path: Path, tiles: Sequence[Tile], *, columns: int = 4) -> None:
    """Save one or more tiles as a grid, row by row, as PNG or JPEG by the suffix."""
    pictures = list(map(_draw_tile, tiles))
    columns = min(columns, len(tiles))
    width = TILE_SIDE + GAP
    height = max(picture.height for picture in pictures) + (TITLE_HEIGHT if any(tile.title for tile in tiles) else GAP)
    sheet = Image.new("RGB", (columns * width + GAP, math.ceil(len(tiles) / columns) * height + GAP), "white")
    pen = ImageDraw.Draw(sheet)
    for index, (tile, picture) in enumerate(zip(tiles, pictures, strict=True)):
        left, top = index % columns * width + GAP, index // columns * height
        margin = TITLE_HEIGHT if tile.title else GAP
        sheet.paste(picture, (left, top + margin))
        title = shorten(tile.title, 56)
        pen.text((left, top + margin - 2), title, fill="black", font=_sheet_font(title), anchor="ld")
    with atomic(path) as temporary:
        sheet.save(temporary, quality=90, subsampling=0, compress_level=1)


@functools.lru_cache(256)
def _sheet_font(text: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(font_file(text) or font_file("")), 11)


def _draw_tile(tile: Tile) -> Image.Image:
    picture = Image.fromarray(tile.image)
    scale = TILE_SIDE / max(picture.size)
    width, height = (max(1, round(side * scale)) for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    pen = ImageDraw.Draw(picture)
    corners = np.sort(np.reshape(tile.boxes, (-1, 2, 2)) * scale, axis=1).clip(0, (width - 1, height - 1))
    boxes = list(zip(corners.reshape(-1, 4).tolist(), tile.labels.tolist(), tile.captions, strict=True))
    for box, label, _ in reversed(boxes):
        pen.rectangle(box, outline=colour(label), width=2 if len(boxes) <= MOST_CAPTIONS else 1)
    for box, label, caption in reversed(boxes[:MOST_CAPTIONS]):
        if text := legible(shorten(caption), label):
            font = _sheet_font(text)
            length = font.getlength(text) + 4
            left, top = max(0, min(box[0], width - length)), max(0, box[1] - 13)
            pen.rectangle((left, top, left + length, top + 13), fill=colour(label))
            pen.text((left + 2, top), text, fill="white", font=font)
    return picture

"""A prediction drawn on its image, at the image's own size."""

import functools
from importlib.metadata import distribution

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from detlab.deploy.prediction import Prediction
from detlab.utils.drawing import MOST_CAPTIONS, colour, font_file, legible, shorten

LINES_TO_A_SIDE, LEAST_LINE = 45, 13  # captions that would fill an image's mean side, and the least one in pixels


def annotate(image: NDArray[np.uint8], prediction: Prediction) -> MatLike:
    """A BGR copy of the RGB `image` [H, W, 3], with every box and with captions on the best.

    OpenCV draws without holding Python's lock, so pictures are drawn on all cores.
    """
    picture = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    line = max(sum(picture.shape[:2]) // 2 // LINES_TO_A_SIDE, LEAST_LINE)
    corners = np.sort(prediction.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4).round().astype(int).tolist()
    inks = map(colour, prediction.labels.tolist())
    names = map(_legible, prediction.classes, prediction.labels.tolist())
    objects = list(zip(corners, inks, names, prediction.scores, strict=True))
    for (left, top, right, bottom), ink, _, _ in reversed(objects):
        for inset in range(line // 6):
            start, end = (left + inset, top + inset), (right - inset, bottom - inset)
            cv2.rectangle(picture, start, end, ImageColor.getrgb(ink)[::-1])
    for (left, top, _, _), ink, name, score in reversed(objects[:MOST_CAPTIONS]):
        caption = np.hstack([_caption(name, ink, line), _caption(f"{score:.2f}", ink, line)])
        place = picture[max(top - line, 0) :, max(min(left, picture.shape[1] - caption.shape[1]), 0) :]
        place[:line, : caption.shape[1]] = caption[: place.shape[0], : place.shape[1]]
    return picture


@functools.lru_cache(4096)
def _legible(name: str, label: int) -> str:
    return shorten(name if name.isascii() else legible(name, label))


@functools.lru_cache(4096)
def _caption(text: str, ink: str, height: int) -> NDArray[np.uint8]:
    font = _font(None if text.isascii() else font_file(text), height)
    caption = Image.new("RGB", (round(font.getlength(text) + height / 3), height), ink)
    ImageDraw.Draw(caption).text((caption.width / 2, height / 2), text, fill="white", font=font, anchor="mm")
    return np.asarray(caption)[..., ::-1]


@functools.lru_cache(32)
def _font(file: str | None, height: int) -> ImageFont.FreeTypeFont:
    """Open a font. The default, matplotlib's DejaVu Sans, is found without the time of importing matplotlib."""
    default = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(file or str(default), 0.82 * height)

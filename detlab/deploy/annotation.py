"""A prediction drawn on its image, at the image's own size."""

import functools
from pathlib import Path

import numpy as np
from matplotlib import get_data_path
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from detlab.deploy.prediction import Prediction
from detlab.utils.drawing import MOST_CAPTIONS, colour, shorten

LINES_TO_A_SIDE, LEAST_LINE = 45, 13  # captions that would fill an image's mean side, and the least one in pixels


def annotate(image: NDArray[np.uint8], prediction: Prediction) -> NDArray[np.uint8]:
    """A copy of `image` [H, W, 3] with every box, and captions on the best."""
    picture = Image.fromarray(image)
    pen, line = ImageDraw.Draw(picture), max(sum(picture.size) // 2 // LINES_TO_A_SIDE, LEAST_LINE)
    corners = np.sort(prediction.boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4).round().astype(int).tolist()
    inks = map(colour, prediction.labels.tolist())
    objects = list(zip(corners, inks, prediction.classes, prediction.scores, strict=True))
    for box, ink, _, _ in reversed(objects):
        pen.rectangle(box, outline=ink, width=line // 6)
    for (left, top, _, _), ink, name, score in reversed(objects[:MOST_CAPTIONS]):
        caption = _caption(f"{shorten(name)} {score:.2f}", ink, line)
        picture.paste(caption, (max(min(left, picture.width - caption.width), 0), max(top - line, 0)))
    return np.asarray(picture)


@functools.lru_cache(1024)
def _caption(text: str, ink: str, height: int) -> Image.Image:
    font = _font(height)
    caption = Image.new("RGB", (round(font.getlength(text) + height / 3), height), ink)
    ImageDraw.Draw(caption).text((caption.width / 2, height / 2), text, fill="white", font=font, anchor="mm")
    return caption


@functools.lru_cache(32)
def _font(height: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), 0.82 * height)

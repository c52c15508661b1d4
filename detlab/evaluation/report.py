"""`report.html` of one evaluation, which needs no other file. The browser draws its charts and boxes."""

import base64
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray
from PIL import Image

from detlab.data.images import read_image
from detlab.evaluation.analysis import Analysis
from detlab.evaluation.plots import NAMED_CURVES, most_frequent
from detlab.evaluation.scores import RECALL_LEVELS
from detlab.evaluation.suspects import Suspect
from detlab.evaluation.tide import ERRORS
from detlab.utils.boxes import xywh_to_xyxy
from detlab.utils.drawing import MOST_CAPTIONS, colour, shorten
from detlab.utils.files import write_bytes
from detlab.utils.threads import in_threads

WORST_IMAGES, IMAGE_SIDE = 6, 512
DRAWN_SUSPECTS, CROP_SIDE, CROP_CONTEXT = 12, 240, 1.8
SWEEP_POINTS = 200


class DrawnBox(NamedTuple):
    place: list[float]  # left, top, width and height, in percent of the picture
    kind: str
    caption: str


class Photo(NamedTuple):
    jpeg: str  # in Base64
    boxes: list[DrawnBox]


def write_report(path: Path, analysis: Analysis, title: str, image_path: Callable[[int], Path] | None) -> None:
    truth, scores, mistakes = analysis.truth, analysis.scores, _Mistakes(analysis)
    worst, worst_photos, suspect_photos = mistakes.worst_images(), [], []
    if image_path:
        places = {key: image for image, key in enumerate(truth.image_ids)}

        def photo(image: int, boxes: list[tuple[Any, str, str]], window: Any = None, side: int = IMAGE_SIDE) -> Photo:
            size = truth.sizes[image]
            window = np.array([[0, 0], size]) if window is None else window.clip(0, size)
            extent = np.maximum(window[1] - window[0], 1)
            pixels = read_image(image_path(image), int(size.max() * min(side / extent.max(), 1)), truth.pixel_range)
            return _photo(pixels, size, window[0], extent, side, boxes)

        worst_photos = in_threads(lambda image: photo(image, mistakes.boxes(image)), worst)
        suspect_photos = in_threads(
            lambda suspect: photo(places[suspect.image_id], *_suspect_view(suspect), CROP_SIDE),
            scores.suspects[:DRAWN_SUSPECTS],
        )

    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"points": lambda share: "-" if share is None else f"{100 * share:.1f}", "shorten": shorten}
    page = templates.get_template("report.html").render(
        title=title,
        analysis=analysis,
        truth=truth,
        scores=scores,
        meanings=ERRORS,
        colour=colour,
        named_curves=NAMED_CURVES,
        most_captions=MOST_CAPTIONS,
        **_curves(analysis),
        mistakes=mistakes,
        worst=worst,
        worst_photos=worst_photos,
        suspect_photos=suspect_photos,
    )
    write_bytes(path, page.encode(errors="replace"))  # the name of a file need not be UTF-8


class _Mistakes:
    """The false positives and the missed objects at the confidence of an analysis."""

    def __init__(self, analysis: Analysis) -> None:
        truth, sweep = analysis.truth, analysis.sweep
        self.truth, self.names = truth, truth.distinct_names()
        rows = np.flatnonzero((sweep.table.scores > analysis.confidence) & (sweep.false | (sweep.objects >= 0)))
        self.found, self.false = sweep.detections.select(sweep.table.sources[rows]), sweep.false[rows]
        self.missed = np.setdiff1d(np.flatnonzero(~truth.crowd), sweep.objects[rows])
        self.false_counts, self.missed_counts = (
            np.bincount(images, minlength=len(truth.files))
            for images in (self.found.images[self.false], truth.images[self.missed])
        )

    def worst_images(self) -> list[int]:
        counts = self.false_counts + self.missed_counts
        return [image for image in np.argsort(-counts, kind="stable")[:WORST_IMAGES].tolist() if counts[image]]

    def boxes(self, image: int) -> list[tuple[Any, str, str]]:
        """Return the xyxy box, the kind and the caption of each detection and missed object."""
        found, false = self.found.select(here := self.found.images == image), self.false[here]
        missed = self.missed[self.truth.images[self.missed] == image]
        detections = zip(xywh_to_xyxy(found.boxes), false, found.labels, found.scores, strict=True)
        objects = zip(xywh_to_xyxy(self.truth.boxes[missed]), self.truth.labels[missed], strict=True)
        return [
            (box, "false" if wrong else "right", f"{self.names[label]} {score:.2f}")
            for box, wrong, label, score in detections
        ] + [(box, "missed", self.names[label]) for box, label in objects]


def _suspect_view(suspect: Suspect) -> tuple[list[tuple[Any, str, str]], NDArray[np.float64]]:
    """Return a suspect's boxes, and the corners [2, 2] of a square around them."""
    sides = (suspect.label, "missed", "label"), (suspect.detection, "false", "model")
    boxes = [side for side in sides if side[0]]
    corners = np.reshape([box for box, _, _ in boxes], (-1, 2))
    low, high = corners.min(axis=0), corners.max(axis=0)
    reach = max(CROP_CONTEXT * (high - low).max(), CROP_SIDE / 3) / 2
    return boxes, (low + high) / 2 + [[-reach], [reach]]


def _photo(
    pixels: NDArray[np.uint8], size: Any, corner: Any, extent: Any, side: int, boxes: list[tuple[Any, str, str]]
) -> Photo:
    """Cut a part out of an image whose original has `size`. `corner`, `extent` and `boxes` are in those pixels."""
    scale, jpeg = pixels.shape[1::-1] / size, io.BytesIO()
    picture = Image.fromarray(pixels).crop((*corner * scale, *np.ceil((corner + extent) * scale)))
    picture.resize(np.ceil(extent * side / extent.max()).astype(int).tolist()).save(jpeg, "JPEG", quality=75)
    drawn = []
    for box, kind, caption in boxes:
        start, end = (100 * (np.sort(np.reshape(box, (2, 2)), axis=0) - corner) / extent).clip(0, 100)
        drawn.append(DrawnBox(np.append(start, end - start).round(2).tolist(), kind, caption))
    return Photo(base64.b64encode(jpeg.getvalue()).decode(), drawn)


def _curves(analysis: Analysis) -> dict[str, Any]:
    """Return the lines of the two charts: precision against recall by class, and the sweep over the confidence."""
    truth, sweep, curves = analysis.truth, analysis.sweep, analysis.curves[0]
    labels = most_frequent(truth.labels[~truth.crowd]).tolist()
    some = np.unique(np.searchsorted(-sweep.stops, -np.linspace(0, 1, SWEEP_POINTS)).clip(max=len(sweep.stops) - 1))
    some = some[some >= 0]
    swept = {"Precision": sweep.precision, "Recall": sweep.recall, "F1": sweep.f1}
    return {
        "class_lines": [(label, _line(RECALL_LEVELS, curves[label])) for label in labels],
        "mean_line": _line(RECALL_LEVELS, curves[labels].mean(axis=0)) if labels else "",
        "sweep_lines": {name: _line(sweep.stops[some], values[some]) for name, values in swept.items()},
    }


def _line(xs: NDArray[np.float64], ys: NDArray[np.float64]) -> str:
    """Return the points of an SVG polyline in a chart of 1,000 by 1,000."""
    return " ".join(map(str, np.rint(1000 * np.column_stack([xs, 1 - ys])).astype(int).ravel().tolist()))

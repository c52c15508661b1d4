"""`report.html` of one evaluation, which needs no other file. The browser draws its charts and boxes."""

import base64
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detlab.data.images import read_image
from detlab.evaluation.analysis import Analysis
from detlab.evaluation.plots import NAMED_CURVES, most_frequent
from detlab.evaluation.records import GroundTruth
from detlab.evaluation.scores import RECALL_LEVELS
from detlab.evaluation.suspects import Suspect
from detlab.evaluation.tide import ERRORS
from detlab.utils.boxes import xywh_to_xyxy
from detlab.utils.drawing import colour
from detlab.utils.pages import write_page

WORST_IMAGES, IMAGE_SIDE = 6, 512
DRAWN_SUSPECTS, CROP_SIDE, CROP_CONTEXT = 12, 240, 1.8
IMAGES_AT_ONCE = 4  # a close-up decodes its image at the full size
WHOLE = np.array([[0, 0], [np.inf, np.inf]])
SWEEP_POINTS = 200


class Mark(NamedTuple):
    box: NDArray[np.float64]  # xyxy
    kind: str  # right, false or missed
    caption: str


class Photo(NamedTuple):
    jpeg: str  # in Base64
    marks: list[Mark]  # in percent of its sides, the largest first, so that each can be pointed at


def write_report(path: Path, analysis: Analysis, title: str, image_path: Callable[[int], Path] | None) -> None:
    truth, scores, mistakes = analysis.truth, analysis.scores, _Mistakes(analysis)
    worst, worst_photos, suspect_photos = mistakes.worst_images(), [], []
    if image_path:
        photo, places = partial(_photo, truth, image_path), {key: image for image, key in enumerate(truth.image_ids)}
        with ThreadPoolExecutor(IMAGES_AT_ONCE) as threads:
            worst_photos = list(threads.map(photo, worst, map(mistakes.marks, worst)))
            suspect_photos = list(
                threads.map(
                    lambda suspect: photo(places[suspect.image_id], *_close_up(suspect), CROP_SIDE),
                    scores.suspects[:DRAWN_SUSPECTS],
                )
            )

    write_page(
        path,
        "evaluation/report.html",
        title=title,
        analysis=analysis,
        truth=truth,
        scores=scores,
        meanings=ERRORS,
        colour=colour,
        named_curves=NAMED_CURVES,
        **_curves(analysis),
        mistakes=mistakes,
        worst=worst,
        worst_photos=worst_photos,
        suspect_photos=suspect_photos,
    )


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

    def marks(self, image: int) -> list[Mark]:
        found, false = self.found.select(here := self.found.images == image), self.false[here]
        missed = self.missed[self.truth.images[self.missed] == image]
        detections = zip(xywh_to_xyxy(found.boxes), false, found.labels, found.scores, strict=True)
        objects = zip(xywh_to_xyxy(self.truth.boxes[missed]), self.truth.labels[missed], strict=True)
        return [
            Mark(box, "false" if wrong else "right", f"{self.names[label]} {score:.2f}")
            for box, wrong, label, score in detections
        ] + [Mark(box, "missed", self.names[label]) for box, label in objects]


def _close_up(suspect: Suspect) -> tuple[list[Mark], NDArray[np.float64]]:
    """Return a suspect's marks, and the corners [2, 2] of a square around them."""
    marks = [Mark(np.array(suspect.detection), "false", "model")]
    if suspect.label:
        marks.append(Mark(np.array(suspect.label), "missed", "label"))
    corners = np.reshape([mark.box for mark in marks], (-1, 2))
    low, high = corners.min(axis=0), corners.max(axis=0)
    reach = max(CROP_CONTEXT * (high - low).max(), CROP_SIDE / 3) / 2
    return marks, (low + high) / 2 + [[-reach], [reach]]


def _photo(
    truth: GroundTruth,
    image_path: Callable[[int], Path],
    image: int,
    marks: list[Mark],
    window: NDArray[np.float64] = WHOLE,
    side: int = IMAGE_SIDE,
) -> Photo:
    """Show the part of an image between the corners `window`, with `side` pixels on its long side."""
    size, jpeg = truth.sizes[image], io.BytesIO()
    start, end = window.clip(0, size)
    extent = np.maximum(end - start, 1)
    zoom = side / extent.max()
    picture = Image.fromarray(read_image(image_path(image), round(size.max() * min(zoom, 1)), truth.pixel_range))
    part = (np.append(start, start + extent) * np.tile(picture.size / size, 2)).tolist()
    shape = np.ceil(extent * zoom).astype(int).tolist()
    picture.transform(shape, Image.Transform.EXTENT, part, Image.Resampling.BICUBIC).save(jpeg, "JPEG", quality=75)
    marks = sorted(marks, key=lambda mark: -(mark.box[2:] - mark.box[:2]).prod())
    shares = (100 * (mark.box.reshape(2, 2) - start) / extent for mark in marks)
    marks = [mark._replace(box=box.clip(0, 100).ravel()) for mark, box in zip(marks, shares, strict=True)]
    return Photo(base64.b64encode(jpeg.getvalue()).decode(), marks)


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

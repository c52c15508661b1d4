"""Frames in, predictions out, in the same order and with only a few frames in memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlab.deploy.sources import Frame
from detlab.evaluation.inference import Network, Picture, detect
from detlab.evaluation.postprocess import Found, Thresholds
from detlab.utils.errors import DetlabError


@dataclass(frozen=True, eq=False)
class Prediction:
    """The K objects found in an image or a video's frame, best first."""

    file: Path | None
    frame: int | None  # in a video, from 0
    name: str  # of its output files
    size: tuple[int, int]  # the width and height of the upright image
    boxes: NDArray[np.float64]  # [K, 4] xyxy, in its pixels
    scores: NDArray[np.float64]  # [K]
    labels: NDArray[np.int64]  # [K]
    classes: tuple[str, ...]  # [K] the labels' names

    def record(self) -> dict[str, Any]:
        """As plain values, for JSON."""
        columns = self.boxes.round(2).tolist(), self.scores.round(5).tolist(), self.labels.tolist(), self.classes
        return {
            "file": self.file and printable(str(self.file)),
            "frame": self.frame,
            "name": printable(self.name),
            "width": self.size[0],
            "height": self.size[1],
            "detections": [
                dict(zip(("box", "score", "label", "class"), row, strict=True)) for row in zip(*columns, strict=True)
            ],
        }


def printable(text: str) -> str:
    """With a question mark for each byte of a file's name that is not UTF-8."""
    return text.encode(errors="replace").decode()


def predictions(
    network: Network,
    frames: Iterator[Frame],
    thresholds: Thresholds,
    *,
    imgsz: int,
    batch: int,
    workers: int,
    on_error: Callable[[DetlabError], None],
) -> Iterator[tuple[Frame, Prediction]]:
    """One batch is decoded while the one before it runs. A frame that cannot be read goes to `on_error`."""
    names = network.class_names or tuple(map(str, range(network.classes)))
    with ThreadPoolExecutor(workers) as threads:

        def start_reading() -> dict[Frame, Future[Picture]]:
            return {frame: threads.submit(frame.picture, imgsz) for frame in islice(frames, batch)}

        coming = start_reading()
        while coming:
            pictures: dict[Frame, Picture] = {}
            for frame, reading in coming.items():
                try:
                    pictures[frame] = reading.result()
                except DetlabError as error:
                    on_error(error)
            coming = start_reading()

            by_size = defaultdict(list)
            for frame, picture in pictures.items():
                by_size[network.padded_size(*picture.pixels.shape[1::-1])].append(frame)
            found: dict[Frame, Found] = {}
            for alike in by_size.values():
                found.update(
                    zip(alike, detect(network, [pictures[f] for f in alike], thresholds, threads), strict=True)
                )

            for frame, picture in pictures.items():
                classes = tuple(names[label] for label in found[frame].labels)
                yield (
                    frame,
                    Prediction(frame.file, frame.index, frame.name, picture.original_size, *found[frame], classes),
                )

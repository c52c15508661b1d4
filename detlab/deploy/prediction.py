"""Frames in, predictions out, in the same order and with only a few frames in memory."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detlab.deploy.sources import Frame, Item, count_frames, frames_of
from detlab.evaluation.inference import Network, detect
from detlab.evaluation.postprocess import Thresholds
from detlab.utils.errors import DetlabError
from detlab.utils.threads import THREADS

MIXED_WINDOW = 16  # the batches within which a GPU gathers images of one shape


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
    items: Iterable[Item],
    thresholds: Thresholds,
    *,
    imgsz: int,
    batch: int,
    on_error: Callable[[DetlabError], None],
) -> Generator[tuple[Frame, Prediction], None, None]:
    """Each frame of `items` with what is found in it. A file that cannot be read goes to `on_error`."""
    names = network.class_names or tuple(map(str, range(network.classes)))
    count = count_frames(items)
    mixed = count and network.device.type == "cuda" and not any(item.is_video for item in items)
    results = detect(
        network,
        frames_of(items, on_error),
        lambda frame: frame.picture(imgsz),
        thresholds,
        count=count,
        batch=batch,
        workers=THREADS,
        window=MIXED_WINDOW if mixed else 1,
        on_error=on_error,
    )
    with closing(results):
        for frame, size, found in results:
            classes = tuple(names[label] for label in found.labels.tolist())
            yield frame, Prediction(frame.file, frame.index, frame.name, size, *found, classes)

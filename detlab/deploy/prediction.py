"""Frames in, predictions out, in the same order and with only a few frames in memory."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from detlab.deploy.sources import Frame, Item, count_frames
from detlab.evaluation.inference import Network, detect, reading_size
from detlab.evaluation.postprocess import Found, Thresholds
from detlab.utils.console import log
from detlab.utils.errors import DetlabError
from detlab.utils.threads import THREADS

RECORD_KEYS = "box", "score", "label", "class"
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

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        boxes, scores, labels, classes = ([each[key] for each in record["detections"]] for key in RECORD_KEYS)
        found = Found(np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, np.int64))
        file, size = record["file"] and Path(record["file"]), (record["width"], record["height"])
        return cls(file, record["frame"], record["name"], size, *found, tuple(classes))

    def record(self) -> dict[str, Any]:
        """The prediction as plain values, for JSON."""
        columns = self.boxes.round(2).tolist(), self.scores.round(5).tolist(), self.labels.tolist(), self.classes
        return {
            "file": self.file and printable(str(self.file)),
            "frame": self.frame,
            "name": printable(self.name),
            "width": self.size[0],
            "height": self.size[1],
            "detections": [dict(zip(RECORD_KEYS, row, strict=True)) for row in zip(*columns, strict=True)],
        }


def printable(text: str) -> str:
    """Put a question mark for each byte of a file's name that is not UTF-8."""
    return text.encode(errors="replace").decode()


def predictions(
    network: Network,
    items: Iterable[Item],
    frames: Iterator[Frame],
    thresholds: Thresholds,
    *,
    imgsz: int,
    batch: int,
    on_error: Callable[[DetlabError], None] | None = None,
) -> Generator[tuple[Frame, Prediction], None, None]:
    """Yield each of the `frames` of `items` with its prediction. An unreadable image goes to `on_error`."""
    names = network.class_names or tuple(map(str, range(network.classes)))
    count, most, warned = count_frames(items), getattr(network, "most_objects", None), None
    mixed = count and network.device.type == "cuda" and not any(item.frames for item in items)
    results = detect(
        network,
        frames,
        lambda frame: frame.picture(reading_size(network, imgsz)),
        thresholds,
        count=count,
        imgsz=imgsz,
        batch=batch,
        workers=THREADS,
        window=MIXED_WINDOW if mixed else 1,
        on_error=on_error,
    )
    with closing(results):
        for frame, size, found in results:
            if len(found.scores) == most and frame.name != warned:
                warned = frame.name
                log.warning(
                    f"{printable(frame.name)} fills the file's {most} rows. Export with --layout detlab for more."
                )
            classes = tuple(names[label] for label in found.labels.tolist())
            yield frame, Prediction(frame.file, frame.index, frame.name, size, *found, classes)

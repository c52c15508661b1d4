"""The folder that `predict` writes: one JSON file, YOLO text for each frame, and annotated pictures and videos."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import cv2
import numpy as np
from cv2.typing import MatLike

from detlab.data.readers.tree import PREDICT_MARK
from detlab.deploy.annotation import annotate
from detlab.deploy.prediction import Prediction
from detlab.deploy.sources import Frame
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic, to_json, write_json
from detlab.utils.folders import locked

RECORDS, LABELS, PICTURES = "predictions.json", "labels", "pictures"
MOST_WAITING = 8  # frames that may wait to be drawn


@contextmanager
def writing(
    folder: Path, settings: dict[str, object], *, pictures: bool, text_scores: bool, workers: int
) -> Iterator[Callable[[Frame, Prediction], None]]:
    """Yield a function that saves a frame's prediction. The JSON file gets its name last, once all else is written."""
    for name in (RECORDS, LABELS, PICTURES, PREDICT_MARK):
        if os.path.lexists(folder / name):
            raise DetlabError(f"{folder} already holds {name}, and is never overwritten. Give another --out.")
    waiting: deque[Future[None]] = deque()
    with (
        locked(folder),
        atomic(folder / RECORDS) as temporary,
        temporary.open("wb") as records,
        closing(_Videos(folder / PICTURES)) as videos,
        ThreadPoolExecutor(workers) as any_order,
        ThreadPoolExecutor(1) as in_order,
    ):

        def save_files(frame: Frame, prediction: Prediction) -> None:
            name = frame.name if frame.index is None else f"{frame.name}.frames/{frame.index:06}"
            _write(folder / LABELS / f"{name}.txt", yolo_text(prediction, text_scores).encode())
            if pictures:
                drawn = cv2.cvtColor(annotate(frame.image(), prediction), cv2.COLOR_RGB2BGR)
                if frame.index is None:
                    _write(folder / PICTURES / f"{name}.jpg", cv2.imencode(".jpg", drawn)[1].tobytes())
                else:
                    videos.add(frame, drawn)

        def save(frame: Frame, prediction: Prediction) -> None:
            records.write((b",\n" if records.tell() > 1 else b"\n") + to_json(prediction.record(), indent=-1))
            waiting.append((any_order if frame.index is None else in_order).submit(save_files, frame, prediction))
            if len(waiting) > MOST_WAITING:
                waiting.popleft().result()

        write_json(folder / PREDICT_MARK, settings)  # first: it keeps these pictures and labels from being read as data
        records.write(b"[")
        yield save
        for saving in waiting:
            saving.result()
        records.write(b"\n]\n")


def yolo_text(prediction: Prediction, scores: bool) -> str:
    """A line for each box: the class, then the centre, width and height as shares of the image."""
    starts, ends = prediction.boxes[:, :2] / prediction.size, prediction.boxes[:, 2:] / prediction.size
    rows = np.column_stack([(starts + ends) / 2, ends - starts, *[prediction.scores] * scores])
    lines = zip(prediction.labels, rows, strict=True)
    return "".join(f"{label} {' '.join(f'{number:.6f}' for number in row)}\n" for label, row in lines)


def _write(path: Path, content: bytes) -> None:
    """Without waiting for the disk, as there may be millions."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise DetlabError(f"{path}: cannot be written: {error.strerror}.") from error


class _Videos:
    """Writes one video after another."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.writer = folder, cv2.VideoWriter()

    def add(self, frame: Frame, pixels: MatLike) -> None:
        if frame.index == 0:
            path = (self.folder / f"{frame.name}.mp4").absolute()
            path.parent.mkdir(parents=True, exist_ok=True)
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), pixels.shape[1::-1]
            if not self.writer.open(os.fsencode(path), cv2.CAP_FFMPEG, codec, round(frame.rate, 2), size):  # type: ignore[call-overload]
                raise DetlabError(f"{path}: cannot be written as MPEG-4 of {size[0]} × {size[1]}. Try --no-pictures.")
        self.writer.write(pixels)

    def close(self) -> None:
        self.writer.release()

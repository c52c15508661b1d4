"""The folder that `predict` writes: one JSON file, YOLO text for each frame, and annotated pictures and videos."""

import os
import shutil
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
from cv2.typing import MatLike

from detlab.data.readers.tree import PREDICT_MARK
from detlab.deploy.annotation import annotate
from detlab.deploy.prediction import Prediction, printable
from detlab.deploy.sources import Frame, open_video
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json, to_json, write_json
from detlab.utils.folders import locked
from detlab.utils.threads import THREADS

RECORDS, LABELS, PICTURES = "predictions.json", "labels", "pictures"
HOW_TO_CONTINUE = "What was done is kept. To continue, run the same command with --resume and this --out."
LIST_END = b"\n]\n"
MOST_WAITING = max(2 * THREADS, 8)  # frames that may wait to be drawn
VIDEO_ROOM, INDEX_BYTES = 2**20, 32  # that finishing a video may take: its buffers, and its index for each frame


class PredictionWriter:
    """Saves predictions so that the folder is usable however the command ends.

    A record is added only once its other files are written, and the JSON list is closed again after each one.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], *, resume: bool) -> None:
        """Check the folder, and write nothing yet. With `resume`, it may hold earlier work with these `settings`."""
        self.folder, self.settings = folder, settings
        self._waiting: deque[tuple[Future[dict[str, int]], Prediction]] = deque()
        self._unrecorded: dict[tuple[str, int | None], list[Path]] = {}  # the files of each frame that has no record
        self._checksums: dict[str, int | None] = {}  # of the files that earlier records are of, by name
        self._end = 0  # of the last whole record
        stored = read_json(folder / PREDICT_MARK, dict[str, Any]) if resume else None
        for name in (RECORDS, LABELS, PICTURES, PREDICT_MARK) if stored is None else ():
            if os.path.lexists(folder / name):
                other = ", or --resume to continue" if (folder / PREDICT_MARK).exists() else ""
                raise DetlabError(
                    f"{folder} already holds {name}, and is never overwritten. Give another --out{other}."
                )
        for key, value in (dict.fromkeys(settings) | stored if stored else {}).items():
            # The weights may have moved, and their checksum tells. A setting that is not stored was off.
            if key != "weights" and (value or None) != (settings.get(key) or None):
                raise DetlabError(f"{folder} was begun with {key} {value}, not {settings.get(key)}. Give the same.")

    def earlier(self) -> Iterator[Prediction]:
        """Read the predictions that the folder already holds. New ones will follow the last that is whole."""
        path, self._end = self.folder / RECORDS, 0
        if not path.exists():
            return
        with path.open("rb") as lines:
            start = len(lines.readline())
            for number, line in enumerate(lines, start=2):
                record = line.rstrip(b",\n")
                try:
                    prediction = Prediction.from_record(fields := msgspec.json.decode(record))
                except (msgspec.DecodeError, LookupError, TypeError):
                    if lines.read(len(LIST_END) + 1).strip(b"]\n"):
                        raise DetlabError(
                            f"{path}, line {number}: not as detlab wrote it. Give another --out."
                        ) from None
                    return
                self._end, start = start + len(record), start + len(line)
                self._checksums.setdefault(prediction.name, fields.get("checksum"))
                yield prediction

    def is_of(self, name: str, file: Path) -> bool:
        """Whether the earlier records of this name were made from this file's content."""
        return self._checksums[name] == _checksum(file)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(locked(self.folder))
            write_json(self.folder / PREDICT_MARK, self.settings)  # first: it keeps the pictures from being data
            with _writing(self.folder / RECORDS):
                self._records = stack.enter_context((self.folder / RECORDS).open("r+b" if self._end else "wb", 0))
            self._append(b"" if self._end else b"[")
            stack.callback(self._remove_unrecorded)
            self._videos = stack.enter_context(closing(_Videos(self.folder / PICTURES)))
            self._any_order = stack.enter_context(ThreadPoolExecutor(THREADS))
            self._in_order = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(self._record_all_but, 0)
            yield

    def save(self, frame: Frame, prediction: Prediction) -> None:
        threads = self._any_order if frame.index is None else self._in_order
        self._waiting.append((threads.submit(self._write_files, frame, prediction), prediction))
        self._record_all_but(MOST_WAITING)

    def draw(self, frame: Frame, prediction: Prediction) -> None:
        if not self.settings["pictures"]:
            return
        drawn = annotate(frame.image(), prediction)
        if frame.index is None:
            self._write(frame, f"{PICTURES}/{frame.name}.jpg", cv2.imencode(".jpg", drawn)[1].tobytes())
        else:
            if frame.index == 0 and printable(frame.name) not in self._checksums:
                self._claim(frame, f"{PICTURES}/{frame.name}.mp4", None)
            self._videos.add(frame, drawn)

    def _write_files(self, frame: Frame, prediction: Prediction) -> dict[str, int]:
        """Write a frame's files, and return what its record gains."""
        name = frame.name if frame.index is None else f"{frame.name}.frames/{frame.index:06}"
        self.draw(frame, prediction)
        self._write(frame, f"{LABELS}/{name}.txt", yolo_text(prediction, self.settings["save_conf"]).encode())
        return {"checksum": _checksum(frame.file)} if frame.file and not frame.index else {}

    def _claim(self, frame: Frame, name: str, content: bytes | None) -> Path:
        """Return the path for a new file. One that is there is the user's, unless a killed command left the same."""
        if os.path.lexists(path := self.folder / name) and not (path.is_file() and path.read_bytes() == content):
            raise DetlabError(f"{path} exists, and is never overwritten. Move it away. {HOW_TO_CONTINUE}")
        self._unrecorded.setdefault((frame.name, frame.index), []).append(path)
        return path

    def _write(self, frame: Frame, name: str, content: bytes) -> None:
        """Write a file without waiting for the disk, as there may be millions."""
        with _writing(path := self._claim(frame, name, content)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def _remove_unrecorded(self) -> None:
        for path in (path for paths in self._unrecorded.values() for path in paths):
            with suppress(OSError):
                path.unlink()

    def _record_all_but(self, count: int) -> None:
        try:
            while len(self._waiting) > count:
                saving, prediction = self._waiting.popleft()
                record = prediction.record() | saving.result()
                self._append((b",\n" if self._end > 1 else b"\n") + to_json(record, indent=-1))
                self._unrecorded.pop((prediction.name, prediction.frame), None)
        except BaseException:
            self._waiting.clear()  # a later record would leave a gap in a video's frames
            raise

    def _append(self, text: bytes) -> None:
        with _writing(self.folder / RECORDS):
            try:
                self._records.seek(self._end)
                rest = text + LIST_END
                while rest:
                    rest = rest[self._records.write(rest) :]
                self._end += len(text)
            finally:  # on a full disk, this needs no new space
                self._records.seek(self._end)
                self._records.write(LIST_END)
                self._records.truncate()


def yolo_text(prediction: Prediction, scores: bool) -> str:
    """A line for each box: the class, then the centre, width and height as shares of the image."""
    starts, ends = prediction.boxes[:, :2] / prediction.size, prediction.boxes[:, 2:] / prediction.size
    rows = np.column_stack([(starts + ends) / 2, ends - starts, prediction.scores])[:, : 5 if scores else 4].tolist()
    lines = zip(prediction.labels, rows, strict=True)
    return "".join(f"{label} {' '.join(f'{number:.6f}' for number in row)}\n" for label, row in lines)


def _checksum(path: Path) -> int:
    checksum = 0
    try:
        with path.open("rb") as file:
            while part := file.read(2**20):
                checksum = zlib.crc32(part, checksum)
    except OSError as error:
        raise DetlabError(f"{path}: cannot be read: {error.strerror}. {HOW_TO_CONTINUE}") from error
    return checksum


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unwritable(path, str(error.strerror)) from error


def _unwritable(path: Path, reason: str) -> DetlabError:
    return DetlabError(f"{path}: cannot be written: {reason}. {HOW_TO_CONTINUE}")


class _Videos:
    """Writes one video after another. OpenCV reports no failed write, and an MP4 without its end does not play."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.writer = folder, cv2.VideoWriter()
        self.path, self.size, self.frames = folder, (0, 0), 0

    def add(self, frame: Frame, pixels: MatLike) -> None:
        if frame.index == 0:
            self.close()
            self.path, self.size = (self.folder / f"{frame.name}.mp4").absolute(), (pixels.shape[1], pixels.shape[0])
        with _writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self.path.parent).free < VIDEO_ROOM + pixels.nbytes + INDEX_BYTES * self.frames:
                raise _unwritable(self.path, "the disk is full")
        arguments = os.fsencode(self.path), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*"mp4v"), round(frame.rate, 2)
        if not (self.frames or self.writer.open(*arguments, self.size)):  # type: ignore[call-overload]
            width, height = self.size
            raise DetlabError(f"{self.path}: cannot be written as MPEG-4 of {width} × {height}. Try --no-pictures.")
        self.writer.write(cv2.resize(pixels, self.size))  # the pages of a TIFF may differ in size
        self.frames += 1

    def close(self) -> None:
        self.writer.release()
        frames, self.frames = self.frames, 0
        if frames and open_video(self.path).get(cv2.CAP_PROP_FRAME_COUNT) != frames:
            self.path.unlink(missing_ok=True)
            raise _unwritable(self.path, "the disk or a quota is full")

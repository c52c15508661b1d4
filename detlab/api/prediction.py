"""`detlab.predict`, and `detlab.Predictor` for a model that is used again and again."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from detlab.api.networks import DEFAULT_IMGSZ, open_network
from detlab.cfg.schema import Schema
from detlab.cfg.settings import BatchSize, ImageSize
from detlab.deploy.prediction import Prediction, predictions, printable
from detlab.deploy.sources import Frame, Item, Source, count_frames, find_items
from detlab.evaluation.inference import default_batch
from detlab.evaluation.postprocess import Thresholds
from detlab.utils.console import log, progress_bar
from detlab.utils.devices import working_on
from detlab.utils.errors import DetlabError
from detlab.utils.folders import new_folder
from detlab.utils.threads import THREADS


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    predictions: list[Prediction]  # in the order of the source; empty without `keep`
    images: int  # with the frames of videos
    objects: dict[str, int]  # by class, the commonest first
    unreadable: list[str]  # a message for each file that was skipped or cut short
    out: Path | None
    seconds: float


class _Sizes(Schema):
    imgsz: ImageSize
    batch: BatchSize | None


class Predictor:
    """Weights that are loaded once: ours, a YOLOv5 or Ultralytics `.pt`, or an exported `.onnx`."""

    def __init__(
        self,
        weights: str | Path,
        *,
        imgsz: int | None = None,
        conf: float = 0.25,
        iou: float = 0.7,
        max_detections: int | None = None,
        batch: int | None = None,
        device: str | int = "auto",
        amp: str = "auto",
    ) -> None:
        limits = {"conf": conf, "iou": iou, "max_detections": max_detections, "multi_label": False}
        self.thresholds = Thresholds.parse(limits)
        self.network = open_network(Path(weights), device, amp=amp)
        sizes = _Sizes.parse(
            {"imgsz": (self.network.imgsz or DEFAULT_IMGSZ) if imgsz is None else imgsz, "batch": batch}
        )
        self.imgsz, self.batch = sizes.imgsz, sizes.batch or default_batch(self.network.device, sizes.imgsz)
        self.network.padded_size(self.imgsz, self.imgsz)  # a file of a fixed size refuses a larger one

    def __call__(self, source: Source) -> list[Prediction]:
        """One for each image or frame. A file that cannot be read is an error."""
        return list(self.stream(source))

    def stream(self, source: Source) -> Iterator[Prediction]:
        """The same one at a time, in flat memory. It reads up to two batches ahead."""
        return (prediction for _, prediction in self._run(find_items(source), _raise))

    def _run(
        self, items: Iterable[Item], on_error: Callable[[DetlabError], None]
    ) -> Iterator[tuple[Frame, Prediction]]:
        return predictions(self.network, items, self.thresholds, imgsz=self.imgsz, batch=self.batch, on_error=on_error)


def predict(
    weights: str | Path,
    source: Source,
    *,
    imgsz: int | None = None,
    conf: float = 0.25,
    iou: float = 0.7,
    max_detections: int | None = None,
    batch: int | None = None,
    device: str | int = "auto",
    amp: str = "auto",
    out: str | Path | Literal[True] | None = None,
    pictures: bool = True,
    save_conf: bool = False,
    keep: bool = True,
) -> PredictResult:
    """Find the objects in `source`: paths of images, videos and folders, RGB arrays [H, W, 3] or tensors [3, H, W].

    With `out`, a folder or True for a new one under `runs/`, it writes JSON, YOLO text and annotated `pictures`.
    Without `keep`, the result holds only counts. A file that cannot be read is named and skipped, unless all are.
    """
    started, items = time.time(), find_items(source)
    predictor = Predictor(
        weights, imgsz=imgsz, conf=conf, iou=iou, max_detections=max_detections, batch=batch, device=device, amp=amp
    )
    folder = new_folder("predict") if out is True else Path(out) if out else None
    kept, unreadable, images, total = [], [], 0, count_frames(items)
    objects: Counter[str] = Counter()

    def skip(error: DetlabError) -> None:
        unreadable.append(printable(str(error)))
        log.warning(unreadable[-1])

    with working_on(torch.device("cpu"), torch.get_num_threads()), ExitStack() as stack:  # which reuses freed memory
        if folder:
            from detlab.deploy.prediction_files import writing

            settings = {"weights": weights, "imgsz": predictor.imgsz, **predictor.thresholds.model_dump()}
            files = writing(folder, settings, pictures=pictures, text_scores=save_conf, workers=THREADS)
            save = stack.enter_context(files)
        show = stack.enter_context(progress_bar("Predicting"))
        for images, (frame, prediction) in enumerate(predictor._run(items, skip), start=1):
            if folder:
                save(frame, prediction)
            kept += [prediction] * keep
            objects.update(prediction.classes)
            show(images / total if total else 0)
        if not images:
            raise DetlabError(f"There is no image to predict on. {unreadable[0] if unreadable else 'Give one.'}")
    return PredictResult(
        predictions=kept,
        images=images,
        objects=dict(objects.most_common()),
        unreadable=unreadable,
        out=folder,
        seconds=time.time() - started,
    )


def _raise(error: DetlabError) -> None:
    raise error

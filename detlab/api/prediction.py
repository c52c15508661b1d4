"""`detlab.predict`, and `detlab.Predictor` for a model that is used again and again.

The command's help imports this module, so all that is heavy is imported late.
"""

import time
import zlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from detlab.api.weights import Weights, weights_file
from detlab.utils.errors import DetlabError, StoppedError

if TYPE_CHECKING:
    from detlab.data.pixel_range import PixelRange
    from detlab.deploy.prediction import Prediction
    from detlab.deploy.prediction_files import PredictionWriter
    from detlab.deploy.sources import Frame, Item, Source

Amp = Literal["auto", "bf16", "fp16", "off"]
Confidence = float | Literal["auto"]
Classes = str | int | Iterable[str | int]


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    predictions: "list[Prediction]"  # in the order of the source; empty without `keep`
    images: int  # with the frames of videos
    objects: dict[str, int]  # by class, the commonest first
    unreadable: list[str]  # a message for each file that was skipped or cut short
    out: Path | None
    seconds: float


class Predictor:
    """Weights that are loaded once: ours, a YOLOv5 or Ultralytics `.pt`, or an exported file."""

    def __init__(
        self,
        weights: Weights,
        *,
        imgsz: int | None = None,
        tile: int | None = None,
        conf: Confidence = 0.25,
        iou: float = 0.7,
        classes: Classes | None = None,
        agnostic_nms: bool = False,
        max_detections: int | None = None,
        batch: int | None = None,
        device: str | int = "auto",
        amp: Amp = "auto",
    ) -> None:
        from detlab.api.networks import checked_sizes, open_network
        from detlab.evaluation.inference import set_tile
        from detlab.evaluation.postprocess import Thresholds
        from detlab.evaluation.validator import chosen_classes

        self.weights = weights = weights_file(weights)
        self.network = open_network(weights, device, amp=amp)
        set_tile(self.network, tile)
        threshold = self.network.confidence if conf == "auto" else conf
        if conf == "auto" and threshold is None:
            raise DetlabError(
                f"{weights} holds no confidence threshold for --conf auto. Give --conf a number: "
                "`detlab val` reports the one with the best F1."
            )
        limits = {"conf": threshold, "iou": iou, "max_detections": max_detections, "agnostic_nms": agnostic_nms}
        labels = None if classes is None else chosen_classes(self.network, classes)
        self.thresholds = Thresholds.parse(limits | {"classes": labels, "multi_label": False})
        self.imgsz, self.batch = checked_sizes(self.network, imgsz, batch)
        self.network.padded_size(self.imgsz, self.imgsz)  # a file of a fixed size refuses a larger one

    def __call__(self, source: "Source") -> "list[Prediction]":
        """Give a prediction for each image or frame. A file that cannot be read is an error."""
        return list(self.stream(source))

    def stream(self, source: "Source") -> "Iterator[Prediction]":
        """Give the predictions one at a time, in flat memory. An iterator is read at most two batches ahead."""
        from detlab.deploy.sources import find_items, frames_of

        items = find_items(source)
        frames = frames_of(items, _raise, self._pixel_range(items))
        return (prediction for _, prediction in self._run(items, frames, _raise))

    def _pixel_range(self, items: "Iterable[Item]") -> "PixelRange | None":
        """Return one range for all of a source. Only files and arrays of more than 8 bits make that cost time."""
        from detlab.training.seen_images import range_for

        contents = [item.content for item in items] if isinstance(items, list) else []
        files = [content for content in contents if isinstance(content, Path)]
        plain = contents and all(isinstance(content, Path) or content.itemsize == 1 for content in contents)
        return range_for(self.weights, self.network.pixel_range if plain else self._trained_range, files)

    @cached_property
    def _trained_range(self) -> "PixelRange | None":
        from detlab.training.seen_images import old_range

        return self.network.pixel_range or old_range(self.weights)

    def _run(
        self, items: "Iterable[Item]", frames: "Iterator[Frame]", on_error: Callable[[DetlabError], None]
    ) -> "Generator[tuple[Frame, Prediction], None, None]":
        from detlab.deploy.prediction import predictions

        network, limits = self.network, self.thresholds
        return predictions(network, items, frames, limits, imgsz=self.imgsz, batch=self.batch, on_error=on_error)


def predict(
    weights: Weights,
    source: "Source",
    *,
    imgsz: int | None = None,
    tile: int | None = None,
    conf: Confidence = 0.25,
    iou: float = 0.7,
    classes: Classes | None = None,
    agnostic_nms: bool = False,
    max_detections: int | None = None,
    batch: int | None = None,
    device: str | int = "auto",
    amp: Amp = "auto",
    out: str | Path | bool | None = None,
    resume: bool = False,
    pictures: bool = True,
    save_conf: bool = False,
    keep: bool = True,
) -> PredictResult:
    """Find objects in images, folders and videos.

    A file that cannot be read is named and skipped, and the command's exit status is then 2.

    Args:
        weights: Ours, a YOLOv5 or Ultralytics .pt, or an exported file.
        source: Images, videos, folders of them, or globs. Python also takes RGB arrays, tensors and PIL images.
        imgsz: The long side of an image (the weights' own).
        tile: Cut images into tiles with this side, in their own pixels, or 0 not to (as the weights were trained).
        conf: The score that a detection must exceed. auto is the one that the weights carry, usually of the best F1.
        iou: The overlap above which NMS suppresses a box.
        classes: The only classes to report, by name or by number.
        agnostic_nms: Let a box suppress those of other classes too.
        max_detections: The most objects in one image (no limit).
        batch: Images in a batch (by the device and the size).
        device: cpu, cuda, or a GPU's number.
        amp: The precision. auto is fp16 on a GPU, and bf16 on a CPU that computes in it. off is fp32.
        out: The folder for predictions.json, labels/ and pictures/ (a new one under runs/; in Python, none).
        resume: Continue in --out, with the images and frames that it does not hold yet.
        pictures: Whether to write annotated pictures and videos.
        save_conf: End each line of YOLO text with the score.
        keep: Whether the result holds the predictions, and not only their counts.
    """
    import torch

    from detlab.data.readers.discovery import dataset_images_around
    from detlab.deploy.prediction import printable
    from detlab.deploy.prediction_files import HOW_TO_CONTINUE, PredictionWriter
    from detlab.deploy.sources import count_frames, find_items, frames_of
    from detlab.training.interrupts import noted_signals
    from detlab.utils.console import log, progress_bar
    from detlab.utils.devices import working_on
    from detlab.utils.folders import new_folder

    if resume and (out is True or not out):
        raise DetlabError("--resume continues in a folder. Name that folder in --out.")
    if out and (place := dataset_images_around(Path("runs" if out is True else out))):
        raise DetlabError(f"{place} holds a dataset's images, which the output would join. Give an --out elsewhere.")
    started, items = time.time(), find_items(source)
    predictor = Predictor(
        weights,
        imgsz=imgsz,
        tile=tile,
        conf=conf,
        iou=iou,
        classes=classes,
        agnostic_nms=agnostic_nms,
        max_detections=max_detections,
        batch=batch,
        device=device,
        amp=amp,
    )
    folder = new_folder("predict") if out is True else Path(out) if out else None
    kept, unreadable, total = [], [], count_frames(items)
    images, objects, pixel_range = 0, Counter[str](), predictor._pixel_range(items)

    def skip(error: DetlabError) -> None:
        unreadable.append(printable(str(error)))
        log.warning(unreadable[-1])

    def count(prediction: "Prediction") -> None:
        nonlocal images
        images += 1
        objects.update(prediction.classes)
        if keep:
            kept.append(prediction)

    with working_on(torch.device("cpu"), torch.get_num_threads()), ExitStack() as stack:
        frames, signals = frames_of(items, skip, pixel_range), []
        if folder:
            settings: dict[str, object] = {
                "weights": predictor.weights,
                "weights_checksum": zlib.crc32(predictor.weights.read_bytes()),
            }
            settings |= {"imgsz": predictor.imgsz, "tile": predictor.network.tile}
            settings |= predictor.thresholds.model_dump(mode="json")
            writer = PredictionWriter(folder, settings | {"pictures": pictures, "save_conf": save_conf}, resume=resume)
            items, last_video = _without_earlier(items, writer, count)
            signals = stack.enter_context(noted_signals())
            stack.enter_context(writer.opened())
            frames = frames_of(items, skip, pixel_range)
            for prediction, frame in zip(last_video, frames, strict=False):  # an MP4 cannot be appended to
                writer.draw(frame, prediction)
        show = stack.enter_context(progress_bar("Predicting"))
        for frame, prediction in stack.enter_context(closing(predictor._run(items, frames, skip))):
            if folder:
                writer.save(frame, prediction)
            count(prediction)
            show(images / total if total else 0)
            if signals:
                raise StoppedError(f"Stopped after {images:,} images, in {folder}. {HOW_TO_CONTINUE}", signals[0])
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


def _without_earlier(
    items: "Iterable[Item]", writer: "PredictionWriter", count: "Callable[[Prediction], None]"
) -> "tuple[Iterable[Item], list[Prediction]]":
    """Count the folder's earlier predictions. Give the items that are left, and what is known of the first's frames."""
    from detlab.deploy.prediction import printable

    done, video = {}, list["Prediction"]()
    for prediction in writer.earlier():
        count(prediction)
        done[prediction.name] = prediction.file and prediction.file.name
        if not prediction.frame:
            video.clear()
        if prediction.frame is not None:
            video.append(prediction)
    if not done:
        return items, []
    named = {printable(item.name): item for item in items} if isinstance(items, list) else {}
    for name, file in done.items():
        if name not in named or file != printable(getattr(named[name].content, "name", "")):
            raise DetlabError(f"{writer.folder} was begun on other files: it holds {name}. Give the same --source.")
        if isinstance(path := named[name].content, Path) and not writer.is_of(name, path):
            raise DetlabError(f"{path} is not the file that {writer.folder} was begun on. Give another --out.")
    unfinished = [named[each.name] for each in islice(video, 1)]
    return unfinished + [item for name, item in named.items() if name not in done], video


def _raise(error: DetlabError) -> None:
    raise error

"""A network's detections on one split of a dataset."""

import functools
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from detlab.data.dataset import Dataset
from detlab.data.images import fitted_size, read_image
from detlab.data.pool import pool_bytes
from detlab.evaluation.inference import Network, Picture, default_batch, detect, reading_size
from detlab.evaluation.postprocess import Found, Thresholds
from detlab.evaluation.records import Detections, GroundTruth
from detlab.utils import ranks
from detlab.utils.boxes import xyxy_to_xywh
from detlab.utils.console import log, progress_bar
from detlab.utils.devices import cache_budget
from detlab.utils.errors import DetlabError, suggest


class Validator:
    """Runs networks over a split. With `keep`, decoded images stay in memory for the next call, if they fit.

    Images that a network takes as tiles are too large to keep.
    """

    def __init__(
        self,
        dataset: Dataset,
        imgsz: int,
        thresholds: Thresholds | None = None,
        *,
        workers: int = 2,
        keep: bool = False,
    ) -> None:
        self.dataset, self.imgsz, self.workers = dataset, imgsz, max(workers, 1)
        self.truth = GroundTruth.from_dataset(dataset)
        thresholds = thresholds or Thresholds()
        room = max(thresholds.max_detections or 0, 2 * int(np.diff(dataset.offsets).max()))
        self.thresholds = thresholds.model_copy(update={"max_detections": room})
        keep = keep and pool_bytes(len(dataset), imgsz) <= cache_budget(torch.device("cpu")) // 2
        read = functools.partial(_read_picture, dataset, imgsz)  # a cached method would outlive the validator
        self._picture = functools.cache(read) if keep else read

    def detections(self, network: Network, batch: int | None = None) -> Detections:
        """Detect the objects in every image. Several ranks share out the batches, and each gets all the results."""
        labels = match_classes(network, self.dataset)
        batch = batch or default_batch(network.device, self.imgsz)
        whole = reading_size(network, self.imgsz)
        batches = self._batches(network, batch if whole else 1)[ranks.mine()]
        images = [image for group in batches for image in group]
        found: dict[int, Found] = {}
        both = self.thresholds.multi_label and network.classes > 1  # the operating point is that of `predict`
        results = detect(
            network,
            images,
            self._picture if whole else functools.partial(_read_picture, self.dataset, None),
            self.thresholds.model_copy(update={"multi_label": "both"}) if both else self.thresholds,
            count=len(images),
            imgsz=self.imgsz,
            batch=batch,
            workers=self.workers,
        )
        with closing(results), progress_bar("Validating") as show:
            for image, _, in_image in results:
                found[image] = in_image
                show(len(found) / len(images))
        found = {image: boxes for part in ranks.gather(found) for image, boxes in part.items()}

        ordered = [found[image] for image in range(len(self.dataset))]
        boxes, scores, classes = (np.concatenate(column) for column in zip(*ordered, strict=True))
        owners = np.repeat(np.arange(len(ordered)), [len(each.scores) for each in ordered])
        every = Detections(owners, labels[np.maximum(classes, ~classes)], xyxy_to_xywh(boxes).round(3), scores.round(7))
        multi, single = (every.select(way & (every.labels >= 0)) for way in (classes >= 0, classes < 0))
        return replace(multi, predicted=single) if both else multi

    def _batches(self, network: Network, batch: int) -> list[list[int]]:
        by_size = defaultdict(list)
        for image, (width, height) in enumerate(self.dataset.sizes.tolist()):
            by_size[network.padded_size(*fitted_size(width, height, self.imgsz))].append(image)
        return [group[start : start + batch] for group in by_size.values() for start in range(0, len(group), batch)]


def match_classes(network: Network, dataset: Dataset) -> NDArray[np.int64]:
    """The data's class for each of the network's, or −1: by name where both have names, else by number."""
    names, wanted = network.class_names, dataset.classes
    if names == wanted or names is None or not dataset.named:
        if network.classes < len(wanted) or (dataset.named and network.classes != len(wanted)):
            raise DetlabError(
                f"The model has {network.classes} classes and the data {len(wanted)}, with no names to match them by."
            )
        return np.where(np.arange(network.classes) < len(wanted), np.arange(network.classes), -1)

    places = {_plain(name): label for label, name in enumerate(wanted)} | {n: i for i, n in enumerate(wanted)}
    labels = np.array([places.get(name, places.get(_plain(name), -1)) for name in names])
    unknown = [wanted[label] for label in np.setdiff1d(dataset.labels, labels)]
    if (labels < 0).all():
        raise DetlabError(
            f"The model's classes ({', '.join(names[:8])}) share no name with the data's ({', '.join(wanted[:8])}). "
            "Use the data that it was trained for, or rename the data's classes."
        )
    if unknown:
        log.warning(f"The model has no class named {', '.join(unknown[:20])}. Such objects count as missed.")
    return labels


def chosen_classes(network: Network, classes: str | int | Iterable[str | int]) -> tuple[int, ...]:
    """Return the network's numbers for classes that are given by name or by number. A text may list several."""
    names = network.class_names or ()

    def numbers(word: str | int) -> list[int]:
        text = str(word)
        for spelt in (str, _plain) if isinstance(word, str) else ():
            if named := [label for label, name in enumerate(names) if spelt(name) == spelt(text)]:
                return named
        if "," in text:
            return [label for part in text.split(",") if part.strip() for label in numbers(part.strip())]
        if text in map(str, range(network.classes)):
            return [int(text)]
        known = f"Its classes are numbered from 0 to {network.classes - 1}. {suggest(text, names)}"
        raise DetlabError(f"--classes: the model has no class '{text}'. {known}".strip())

    words = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    if not (chosen := {label for word in words for label in numbers(word)}):
        raise DetlabError("--classes is empty. Name a class, or leave it out to find them all.")
    return tuple(sorted(chosen))


def _read_picture(dataset: Dataset, imgsz: int | None, image: int) -> Picture:
    width, height = dataset.sizes[image].tolist()
    return Picture(read_image(dataset.path(image), imgsz, dataset.pixel_range), (width, height))


def _plain(name: str) -> str:
    return name.casefold().replace("_", " ").strip()

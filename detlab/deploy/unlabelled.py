"""A plain folder of images as the data of a swap. The original's detections stand in for the missing labels."""

from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from detlab.cfg.settings import Settings
from detlab.data.dataset import Dataset
from detlab.data.headers import read_headers
from detlab.data.images import IMAGE_SUFFIXES
from detlab.data.problems import refusal
from detlab.data.readers import Data
from detlab.data.readers.splitting import hold_out
from detlab.deploy.sources import find_items
from detlab.evaluation.inference import Network
from detlab.evaluation.postprocess import Thresholds
from detlab.evaluation.validator import Validator
from detlab.models.detector import Detector
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute

CONFIDENCE = 0.25  # of the detections that count as objects, unless the weights hold their own
NOTE = "The data has no labels, so each mAP is agreement with the original's detections, and not accuracy."


def has_no_labels(folder: Path) -> bool:
    """Tell whether this is a folder with images, and with nothing that could describe or annotate them."""
    files = list(folder.rglob("*"))
    images = {file.stem for file in files if file.suffix.lower() in IMAGE_SUFFIXES}
    return bool(images) and not any(
        file.suffix.lower() in (".json", ".xml", ".yaml", ".yml")
        or (file.suffix.lower() == ".txt" and file.stem in images)
        for file in files
    )


def read_images(settings: Settings, model: Detector) -> Data:
    """Read the folder as data with the model's classes and no boxes. Some images are held out, as for any data."""
    found = (item.content for item in find_items(absolute(settings.data)) if item.frames is None)
    files = [str(file) for file in found if isinstance(file, Path)]
    headers = read_headers(files)
    problems = [finding.problem for finding in headers.faults]
    if problems and not settings.skip_bad:
        raise refusal(problems)
    sound = headers.sizes[:, 0] > 0
    files, keys = list(compress(files, sound)), headers.keys[sound]
    if len(set(keys)) < 2:
        raise DetlabError(f"{settings.data}: a swap needs images to learn from and others to be judged on. Add more.")
    classes = model.class_names or tuple(map(str, range(model.spec.classes)))
    whole = Dataset(
        classes=classes,
        category_ids=tuple(range(len(classes))),
        named=bool(model.class_names),
        root=absolute(settings.data),
        files=tuple(files),
        image_ids=tuple(range(1, len(files) + 1)),
        sizes=headers.sizes[sound],
        offsets=np.zeros(len(files) + 1, np.int64),
        boxes=np.zeros((0, 4)),
        labels=np.zeros(0, np.int64),
        areas=np.zeros(0),
        crowd=np.zeros(0, bool),
    )
    held = hold_out(files, keys, np.ones(len(files), bool))
    splits = {"train": whole.select(np.flatnonzero(~held)), "val": whole.select(np.flatnonzero(held))}
    made_split = {name: list(split.files) for name, split in splits.items()}
    return Data(splits, problems, {"skipped_images": len(problems)}, [], made_split)


def labelled_by(network: Network, images: Dataset, imgsz: int) -> Dataset:
    """Return the images with the network's confident detections as their labels."""
    found = Validator(images, imgsz, Thresholds(multi_label=False)).detections(network)
    found = found.select(found.scores >= (least := network.confidence or CONFIDENCE))
    if not len(found):
        raise DetlabError(
            f"{images.root}: the weights find nothing in {len(images):,} of these images, at a confidence of "
            f"{least:.2g}. Give images that show their classes."
        )
    corners, sides = found.boxes[:, :2], found.boxes[:, 2:]
    return replace(
        images,
        offsets=np.searchsorted(found.images, np.arange(len(images) + 1)),
        boxes=np.hstack([corners, corners + sides]).astype(float),
        labels=found.labels,
        areas=sides.prod(axis=1).astype(float),
        crowd=np.zeros(len(found), bool),
    )

"""What each `auto` setting comes to, given the data, the model and the machine."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from loky import cpu_count

from detlab.cfg.settings import Augment, ResolvedSettings, Settings
from detlab.cfg.shipped import shipped
from detlab.cfg.units import seconds
from detlab.data.dataset import Dataset
from detlab.data.extra_transforms import ExtraTransforms
from detlab.data.loader import fits_device
from detlab.data.mirroring import mirror_pairs
from detlab.data.readers import Data
from detlab.data.visibility import LostBoxes, box_sides
from detlab.models.detector import Detector
from detlab.training.memory import bytes_per_image, fitting_batch, refuse_too_large
from detlab.training.schedule import Phase, scaled_to_length
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import choose_precision
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute
from detlab.utils.threads import THREADS, free_cores

DEFAULT_MODEL, DEFAULT_EPOCHS = "yolov8n", 100
LEAST_OBJECT_SIDE = 10  # pixels that the smallest quarter of the objects keep in a run's early, smaller images
LEAST_SIZE = 128
STEPS_A_SECOND = {"cpu": 2, "cuda": 20}  # rough is enough under a time budget: each rule of the recipe takes a root

# Measured on an H100. A slower GPU repays compiling sooner, and needs fewer cores to feed it.
COMPILE_SECONDS = 80  # for each image size
SAVED_BY_COMPILING = 0.5  # of the time of the steps
ACTIVATION_BYTES_A_SECOND = 1.4e11  # that an eager step gets through, counted as `bytes_per_image` does
DECODED_A_SECOND = 300  # COCO images, by one core


def resolve(
    settings: Settings, model: Detector, data: Data, device: torch.device, phases: list[Phase], remote: bool
) -> ResolvedSettings:
    """Replace each `auto`, and make paths absolute, so that the settings repeat the run from anywhere."""
    images, imgsz, on_gpu = len(data.splits["train"]), phases[-1].size, device.type == "cuda"
    amp = choose_precision(settings.amp, device)
    image_bytes = bytes_per_image(model, imgsz, amp)
    batch = _choose_batch(settings, image_bytes, images, device, remote)
    batches_per_epoch = math.ceil(images / batch)

    epochs = None if settings.steps or settings.time else settings.epochs or DEFAULT_EPOCHS
    if settings.time:
        total_steps = math.ceil(seconds(settings.time) * STEPS_A_SECOND[device.type])
        gpu_seconds = seconds(settings.time)
    else:
        total_steps = settings.steps or (epochs or 0) * batches_per_epoch
        area = np.diff([0, *(phase.until for phase in phases)]) @ [(phase.size / imgsz) ** 2 for phase in phases]
        gpu_seconds = float(area) * total_steps * batch / ranks.count() * image_bytes / ACTIVATION_BYTES_A_SECOND
    gpu_appetite = ACTIVATION_BYTES_A_SECOND / SAVED_BY_COMPILING / image_bytes * ranks.on_this_machine()
    host_too_slow = not fits_device(images, imgsz, device) and gpu_appetite > DECODED_A_SECOND * cpu_count()

    automatic: dict[str, Any] = scaled_to_length(settings, batch, total_steps, total_steps / batches_per_epoch) | {
        "imgsz": imgsz,
        "batch": batch,
        "amp": amp,
        "device": device.type,
        "compile": on_gpu and SAVED_BY_COMPILING * gpu_seconds > COMPILE_SECONDS * len({p.size for p in phases}),
        "decoder": "gpu" if on_gpu and host_too_slow else "cpu",
        "workers": THREADS,
        "val_every": math.ceil(10 * len(data.splits["val"]) / images),
    }
    if settings.threads == "auto":
        automatic["threads"] = min(torch.get_num_threads(), free_cores())
    model_name = settings.model or (None if settings.weights else DEFAULT_MODEL)
    values: dict[str, Any] = {
        name: automatic[name] if value == "auto" and name in automatic else value for name, value in settings
    }
    values |= {
        "augment": _without_harmful_flips(automatic["augment"], settings, data.splits["train"]),
        "epochs": epochs,
    }
    values |= {"batches_per_epoch": batches_per_epoch, "total_steps": total_steps}
    values |= {"data": absolute(settings.data), "weights": settings.weights and absolute(settings.weights)}
    values |= {"model": model_name and _findable(model_name)}
    if settings.recipe not in shipped("recipes"):
        values["recipe"] = _findable(settings.recipe)
    resolved = ResolvedSettings(**values)
    if (lost := lost_boxes(resolved, data.splits["train"])).are_most:
        raise DetlabError(lost.message)
    return resolved


def lost_boxes(settings: ResolvedSettings, train: Dataset) -> LostBoxes:
    lost = LostBoxes(train, settings.imgsz)
    if lost.count and settings.augment.albumentations:
        return LostBoxes(train, settings.imgsz, ExtraTransforms(settings.augment.albumentations).zoom(train))
    return lost


def _without_harmful_flips(augment: Augment, given: Settings, train: Dataset) -> Augment:
    if given.augment.flip_horizontal != "auto" or not (pairs := mirror_pairs(train)):
        return augment
    log.info(f"Images are not flipped, since '{pairs[0][0]}' and '{pairs[0][1]}' look like each other's mirror images.")
    return augment.model_copy(update={"flip_horizontal": 0.0})


def _choose_batch(settings: Settings, image_bytes: int, images: int, device: torch.device, remote: bool) -> int:
    batch = settings.batch
    if batch == "auto":
        batch = min(ranks.gather(fitting_batch(image_bytes, images, device))) * ranks.count()
    if batch % ranks.count():
        raise DetlabError(
            f"--batch {batch} is the batch of all {ranks.count()} ranks together. Give a multiple of that."
        )
    if not remote:
        refuse_too_large(image_bytes * batch // ranks.count(), device)
    return batch


def least_size(train: Dataset, imgsz: int) -> float:
    """Return the image size below which too many objects get too small to learn from."""
    sides, labels = box_sides(train, imgsz), train.labels[~train.crowd]
    weight = 1 / np.bincount(labels)[labels]  # each class counts alike, as in mAP
    small = np.quantile(np.sqrt(sides.prod(axis=1)), 0.25, weights=weight, method="inverted_cdf")
    return max(LEAST_OBJECT_SIDE / small * imgsz, LEAST_SIZE)


def _findable(name: str) -> str:
    path = Path(name)
    return str(absolute(path)) if path.is_file() or path.parent != Path() else name

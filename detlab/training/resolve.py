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
from detlab.data.balance import USUAL_BALANCE, rare_classes
from detlab.data.dataset import Dataset
from detlab.data.extra_transforms import ExtraTransforms
from detlab.data.loader import fits_device
from detlab.data.mirroring import why_not_to_flip
from detlab.data.readers import Data
from detlab.data.sampler import Sampler
from detlab.data.tiles import checked_tile, count_windows
from detlab.data.visibility import LEAST_GAIN, LostBoxes, box_sides, describe_tiles, fitting_tile, lower_quartile
from detlab.models.detector import Detector
from detlab.training.memory import bytes_per_image, fitting_batch, refuse_too_large
from detlab.training.pretrained import filter_norm, is_fine_tuning
from detlab.training.schedule import Phase, scaled_to_length
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import choose_precision, has_jpeg_engine
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute
from detlab.utils.threads import THREADS, free_cores

DEFAULT_MODEL, DEFAULT_EPOCHS = "yolov8n", 100
LEAST_OBJECT_SIDE = 10  # pixels that the smallest quarter of the objects keep in a run's early, smaller images
LEAST_SIZE = 128
STEPS_A_SECOND = {"cpu": 2, "cuda": 20}  # rough is enough under a time budget: each rule of the recipe takes a root

# Measured on an H200. A slower GPU repays compiling sooner, and needs fewer cores to feed it.
COMPILE_SECONDS = 130  # for each image size
SAVED_BY_COMPILING = 0.6  # of the time of the steps
ACTIVATION_BYTES_A_SECOND = 1.4e11  # that an eager step gets through, counted as `bytes_per_image` does
DECODED_A_SECOND, MOST_DECODING_CORES = 300, 5  # COCO images by one core; more cores wait for Python's lock


def resolve(
    settings: Settings, model: Detector, data: Data, device: torch.device, phases: list[Phase], remote: bool
) -> ResolvedSettings:
    """Replace each `auto`, and make paths absolute, so that the settings repeat the run from anywhere."""
    train, imgsz, amp = data.splits["train"], phases[-1].size, choose_precision(settings.amp, device)
    image_bytes = bytes_per_image(model, imgsz, amp)
    tile = model.tile or 0
    images = Sampler(train, tile).per_epoch
    batch = _choose_batch(settings, image_bytes, images, device, remote)
    batches_per_epoch = math.ceil(images / batch)
    epochs = None if settings.steps or settings.time else settings.epochs or DEFAULT_EPOCHS
    if settings.time:
        total_steps = math.ceil(seconds(settings.time) * STEPS_A_SECOND[device.type])
    else:
        total_steps = settings.steps or (epochs or 0) * batches_per_epoch

    on_gpu = device.type == "cuda"
    gpu_decodes = on_gpu and not tile and _host_decodes_too_slowly(images, imgsz, image_bytes, device)
    pretrained = "auto" in (settings.lr, settings.pretrained_lr, settings.freeze_bn) and is_fine_tuning(model, train)
    norm = filter_norm(model) if pretrained else None
    automatic: dict[str, Any] = {
        **scaled_to_length(settings, batch, total_steps, total_steps / batches_per_epoch, norm),
        "freeze_bn": pretrained,
        "imgsz": imgsz,
        "tile": tile,
        "balance": _balance_for(train) if settings.balance == "auto" else None,
        "batch": batch,
        "amp": amp,
        "device": device.type,
        "compile": False,
        "decoder": "gpu" if gpu_decodes else "cpu",
        "threads": min(torch.get_num_threads(), free_cores()) if settings.threads == "auto" else None,
        "workers": THREADS,
        "val_every": math.ceil(10 * count_windows(data.splits["val"].sizes, tile) / images),
    }
    model_name = settings.model or (None if settings.weights else DEFAULT_MODEL)
    values: dict[str, Any] = {
        name: automatic.get(name, value) if value == "auto" else value for name, value in settings
    }
    values |= {
        "augment": _without_harmful_flips(automatic["augment"], settings, train),
        "epochs": epochs,
        "batches_per_epoch": batches_per_epoch,
        "total_steps": total_steps,
        "data": absolute(settings.data),
        "weights": settings.weights and absolute(settings.weights),
        "model": model_name and _findable(model_name),
        "recipe": settings.recipe if settings.recipe in shipped("recipes") else _findable(settings.recipe),
    }
    resolved = ResolvedSettings(**values)
    if on_gpu and settings.compile == "auto":
        resolved = resolved.model_copy(update={"compile": compiling_repays(resolved, model, phases)})
    if data.version > 1 and (lost := lost_boxes(resolved, train)).are_most:  # a run of version 1 has begun already
        raise DetlabError(lost.message)
    return resolved


def compiling_repays(settings: ResolvedSettings, model: Detector, phases: list[Phase]) -> bool:
    """Tell whether compiling would save a run on a GPU more time than it takes."""
    shares, sizes = np.diff([0, *(phase.until for phase in phases)]), np.array([phase.size for phase in phases])
    images = shares @ (sizes / sizes[-1]) ** 2 * settings.total_steps * settings.batch / ranks.count()  # at full size
    eager_seconds = images * bytes_per_image(model, settings.imgsz, settings.amp) / ACTIVATION_BYTES_A_SECOND
    saved = SAVED_BY_COMPILING * (seconds(settings.time) if settings.time else eager_seconds)
    return bool(saved > COMPILE_SECONDS * len(set(sizes)))


def _host_decodes_too_slowly(images: int, imgsz: int, image_bytes: int, device: torch.device) -> bool:
    """Tell whether the GPU would wait for the host's decoding, and could do better itself."""
    wanted = ACTIVATION_BYTES_A_SECOND / (1 - SAVED_BY_COMPILING) / image_bytes
    decoded = DECODED_A_SECOND * min(cpu_count() / ranks.on_this_machine(), MOST_DECODING_CORES)
    return not fits_device(images, imgsz, device) and wanted > decoded and has_jpeg_engine(device)


def choose_tile(settings: Settings, train: Dataset, imgsz: int, original: Detector | None) -> int:
    """Return the side of the run's tiles, or 0. A swap keeps that of its `original`."""
    if settings.tile != "auto":
        tile = checked_tile(settings.tile)
    elif original:
        tile = original.tile or 0
    elif (tile := fitting_tile(train, imgsz)) and _zoom(settings, train) >= LEAST_GAIN:
        tile = 0  # the user's own transforms crop
    if tile:
        log.info(describe_tiles(tile, imgsz))
    return tile


def lost_boxes(settings: ResolvedSettings, train: Dataset) -> LostBoxes:
    lost = LostBoxes(train, settings.imgsz, settings.tile)
    return LostBoxes(train, settings.imgsz, zoom=_zoom(settings, train)) if lost.count and not settings.tile else lost


def _zoom(settings: Settings, train: Dataset) -> float:
    return ExtraTransforms(settings.augment.albumentations).zoom(train) if settings.augment.albumentations else 1


def _balance_for(train: Dataset) -> float:
    if not (rare := rare_classes(train)):
        return 0.0
    log.info(f"Images of rare classes ({', '.join(rare)}) are drawn more often. --set balance=0 draws all alike.")
    return USUAL_BALANCE


def _without_harmful_flips(augment: Augment, given: Settings, train: Dataset) -> Augment:
    if given.augment.flip_horizontal != "auto" or not (reason := why_not_to_flip(train)):
        return augment
    log.info(f"Images are not flipped, since {reason}.")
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


def least_size(train: Dataset, imgsz: int, tile: int = 0) -> float:
    """Return the image size below which too many objects get too small to learn from."""
    if train.crowd.all():  # as in a swap on unlabelled images
        return LEAST_SIZE
    small = lower_quartile(train, np.sqrt(box_sides(train, imgsz, tile).prod(axis=1)))
    return max(LEAST_OBJECT_SIDE / small * imgsz, LEAST_SIZE)


def _findable(name: str) -> str:
    path = Path(name)
    return str(absolute(path)) if path.is_file() or path.parent != Path() else name

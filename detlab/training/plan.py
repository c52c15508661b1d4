"""From settings to all that a run starts with: checked data, an initialised model, and no `auto` left."""

import hashlib
import math
import os
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detlab.cfg.settings import ResolvedSettings, Settings
from detlab.cfg.shipped import shipped
from detlab.cfg.units import seconds
from detlab.data.dataset import Dataset
from detlab.data.extra_transforms import ExtraTransforms
from detlab.data.loader import fits_device
from detlab.data.readers import Data, read_data
from detlab.models.catalogue import load_spec
from detlab.models.detector import Detector
from detlab.models.weights import load_weights, transfer
from detlab.training.losses.objective import loss_for
from detlab.training.memory import bytes_per_image, fitting_batch, refuse_too_large
from detlab.training.optimizers import OPTIMIZERS
from detlab.training.schedule import Phase, scaled_to_length, size_phases
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import choose_device, choose_precision
from detlab.utils.errors import DetlabError, suggest
from detlab.utils.files import absolute, to_json
from detlab.utils.tensor_files import digest
from detlab.utils.threads import THREADS, free_cores

DEFAULT_MODEL, DEFAULT_IMGSZ, DEFAULT_EPOCHS = "yolov8n", 640, 100
LEAST_OBJECT_SIDE = 10  # pixels that the smallest quarter of the objects keep in a run's early, smaller images
LEAST_SIZE = 128
STEPS_A_SECOND = {"cpu": 2, "cuda": 20}  # rough is enough under a time budget: each rule of the recipe takes a root

# Measured on an H100. A slower GPU repays compiling sooner, and needs fewer cores to feed it.
COMPILE_SECONDS = 80  # for each image size
SAVED_BY_COMPILING = 0.5  # of the time of the steps
ACTIVATION_BYTES_A_SECOND = 1.4e11  # that an eager step gets through, counted as `bytes_per_image` does
DECODED_A_SECOND = 300  # COCO images, by one core


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a run starts from."""

    settings: ResolvedSettings
    data: Data
    model: Detector
    device: torch.device
    phases: list[Phase]
    source: str | None  # a digest of the weights that it starts from

    @property
    def batches(self) -> int:
        return self.settings.batches_per_epoch

    @cached_property
    def identity(self) -> dict[str, str]:
        """Return digests of what the settings only name. That of the weights leaves the activations' own out."""
        network = [self.model.spec.to_document() | {"activation": None}, self.model.site_activations()]
        in_sites = tuple(f"{site}." for site in self.model.sites())
        weights = {name: tensor for name, tensor in self.model.state_dict().items() if not name.startswith(in_sites)}
        return {
            **{f"{name} images or labels": split.fingerprint() for name, split in self.data.splits.items()},
            "network": hashlib.sha256(to_json(network)).hexdigest()[:16],
            "initial weights": digest(weights),
            **({"content of --weights": self.source} if self.source else {}),
        }


def load_data(settings: Settings) -> Data:
    data = read_data(settings.data, ("train", "val"), skip_bad=settings.skip_bad, allow_overlap=settings.allow_overlap)
    for note in data.notes:
        log.info(note)
    return data


def make_plan(settings: Settings, data: Data | None = None, *, swapping: bool = False, remote: bool = False) -> Plan:
    """Plan a run. Every mistake that can be found before the first step is raised here, and nothing is written.

    For `swapping`, the model keeps the classes of its weights, where it would take the data's.
    A `remote` run need not fit this machine's memory.
    """
    device = choose_device(settings.device)
    if settings.optimizer not in OPTIMIZERS:
        raise DetlabError(f"Unknown optimizer '{settings.optimizer}'. {suggest(settings.optimizer, OPTIMIZERS)}")
    if settings.augment.albumentations:
        ExtraTransforms(settings.augment.albumentations)
    if settings.tensorboard and not find_spec("tensorboard"):
        raise DetlabError("TensorBoard is not installed. Run: pip install 'detlab[tensorboard]'")
    data = data or load_data(settings)
    train, source = data.splits["train"], load_weights(settings.weights) if settings.weights else None
    model = _make_model(settings, source, train, swapping)
    loss_for(model.head, settings.loss)
    imgsz = model.imgsz or DEFAULT_IMGSZ
    phases = size_phases(settings, imgsz, model.stride, _least_size(train, imgsz))
    resolved = _resolve(settings, model, data, device, phases, remote)
    return Plan(resolved, data, model, device, phases, digest(source.state_dict()) if source else None)


def _make_model(settings: Settings, source: Detector | None, train: Dataset, swapping: bool) -> Detector:
    if train.crowd.all():
        raise DetlabError(f"{settings.data}: the training split has no box to learn from.")
    if source and not settings.model and settings.scale:
        raise DetlabError("--scale needs --model: the network in --weights has one size only.")
    spec = source.spec if source and not settings.model else load_spec(settings.model or DEFAULT_MODEL, settings.scale)
    model = Detector(spec.changed(act=settings.act, classes=None if swapping else len(train.classes)), settings.seed)
    model.class_names = source.class_names if source and swapping else train.classes if train.named else None

    imgsz = (source and source.imgsz) or DEFAULT_IMGSZ if settings.imgsz == "auto" else settings.imgsz
    if imgsz % model.stride or imgsz < 2 * model.stride:
        fitting = max(math.ceil(imgsz / model.stride), 2) * model.stride
        raise DetlabError(f"--imgsz {imgsz} is not two or more of the model's strides ({model.stride}). Try {fitting}.")
    model.imgsz = imgsz
    if source:
        log.info(f"Starting from {settings.weights}.")
        if reset := transfer(source, model):
            log.info(f"Reset: {', '.join(reset[:6])}" + (f" and {len(reset) - 6} more." if reset[6:] else "."))
        if source.site_activations() != model.site_activations() and not swapping:
            log.warning("These weights were trained with other activations. `detlab swap` recovers accuracy sooner.")
    else:
        model.head.adapt(_box_sides(train, imgsz), train.labels[~train.crowd], len(train), imgsz, settings.priors)

    parameters = dict(model.named_parameters())
    for name in (name for target in settings.freeze for name in model.select(target.strip(), list(parameters))):
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise DetlabError(f"freeze: {', '.join(settings.freeze)} leaves nothing to train.")
    return model


def _resolve(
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
    host_too_slow = not fits_device(images, imgsz, device) and gpu_appetite > DECODED_A_SECOND * (os.cpu_count() or 1)

    automatic = scaled_to_length(settings, batch, total_steps, total_steps / batches_per_epoch) | {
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
    values |= {"augment": automatic["augment"], "epochs": epochs}
    values |= {"batches_per_epoch": batches_per_epoch, "total_steps": total_steps}
    values |= {"data": absolute(settings.data), "weights": settings.weights and absolute(settings.weights)}
    values |= {"model": model_name and _findable(model_name)}
    if settings.recipe not in shipped("recipes"):
        values["recipe"] = _findable(settings.recipe)
    return ResolvedSettings(**values)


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


def _least_size(train: Dataset, imgsz: int) -> float:
    """Return the image size below which too many objects get too small to learn from."""
    sides, labels = _box_sides(train, imgsz), train.labels[~train.crowd]
    weight = 1 / np.bincount(labels)[labels]  # each class counts alike, as in mAP
    small = np.quantile(np.sqrt(sides.prod(axis=1)), 0.25, weights=weight, method="inverted_cdf")
    return max(LEAST_OBJECT_SIDE / small * imgsz, LEAST_SIZE)


def _findable(name: str) -> str:
    path = Path(name)
    return str(absolute(path)) if path.is_file() or path.parent != Path() else name


def _box_sides(dataset: Dataset, imgsz: int) -> NDArray[np.float64]:
    """Return [M, 2]: the width and height of each box that is trained on, at `imgsz`."""
    scales = imgsz / dataset.sizes.max(axis=1)[dataset.box_images, None]
    return ((dataset.boxes[:, 2:] - dataset.boxes[:, :2]) * scales)[~dataset.crowd]

"""From settings to all that a run starts with: checked data, an initialised model, and no `auto` left."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detlab.cfg.settings import Settings
from detlab.cfg.shipped import shipped
from detlab.data.dataset import Dataset
from detlab.data.extra_transforms import ExtraTransforms
from detlab.data.readers import Data, read_data
from detlab.models.catalogue import load_spec
from detlab.models.detector import Detector
from detlab.models.weights import load_weights, transfer
from detlab.training.memory import bytes_per_image, fitting_batch, refuse_too_large
from detlab.training.optimisers import OPTIMISERS
from detlab.training.scaling_rules import scaled
from detlab.training.schedule import Phase, phases
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import choose_device, choose_precision
from detlab.utils.errors import DetlabError, suggest
from detlab.utils.files import absolute, to_json
from detlab.utils.tensor_files import digest
from detlab.utils.threads import THREADS

DEFAULT_MODEL, DEFAULT_IMGSZ, DEFAULT_EPOCHS = "yolov8n", 640, 100
LEAST_OBJECT_SIDE = 10  # pixels that the smallest quarter of the objects keep in a run's early, smaller images
LEAST_SIZE = 128


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    data: Data
    model: Detector
    device: torch.device
    phases: list[Phase]
    source: str | None  # a digest of the weights that it starts from

    @property
    def batches(self) -> int:
        """In an epoch."""
        return math.ceil(len(self.data.splits["train"]) / int(self.settings.batch))

    @cached_property
    def identity(self) -> dict[str, str]:
        """Digests of what the settings only name. That of the weights leaves the activations' own out."""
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
    """Every mistake that can be found before the first step is raised here. Nothing is written.

    For `swapping`, the model keeps the classes of its weights, where it would take the data's.
    A `remote` run need not fit this machine's memory.
    """
    device = choose_device(settings.device)
    if settings.optimizer not in OPTIMISERS:
        raise DetlabError(f"Unknown optimizer '{settings.optimizer}'. {suggest(settings.optimizer, OPTIMISERS)}")
    if settings.augment.albumentations:
        ExtraTransforms(settings.augment.albumentations)
    if settings.tensorboard and not find_spec("tensorboard"):
        raise DetlabError("TensorBoard is not installed. Run: pip install 'detlab[tensorboard]'")
    data = data or load_data(settings)
    train, source = data.splits["train"], load_weights(settings.weights) if settings.weights else None
    model = _make_model(settings, source, train, swapping)
    settings = _resolve(settings, model, data, device, remote)

    sides, labels = _box_sides(train, int(settings.imgsz)), train.labels[~train.crowd]
    weight = 1 / np.bincount(labels)[labels]  # each class counts alike, as in AP
    small = np.quantile(np.sqrt(sides.prod(axis=1)), 0.25, weights=weight, method="inverted_cdf")
    least_size = max(LEAST_OBJECT_SIDE / small * int(settings.imgsz), LEAST_SIZE)
    sizes = phases(settings, model.stride, least_size)
    return Plan(settings, data, model, device, sizes, digest(source.state_dict()) if source else None)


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
        reset = transfer(source, model)
        log.info(
            f"Starting from {settings.weights}." + f" Reset: {', '.join(reset[:6])}" * bool(reset) + _more(reset, 6)
        )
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


def _more(names: list[str], shown: int) -> str:
    return f" and {len(names) - shown} more." if len(names) > shown else "." * bool(names)


def _resolve(settings: Settings, model: Detector, data: Data, device: torch.device, remote: bool) -> Settings:
    """Replace each `auto`, and make paths absolute, so that the settings repeat the run from anywhere."""

    def choose(**values: Any) -> None:
        nonlocal settings
        settings = settings.model_copy(update={k: v for k, v in values.items() if getattr(settings, k) == "auto"})

    images, imgsz = len(data.splits["train"]), model.imgsz or DEFAULT_IMGSZ
    choose(imgsz=imgsz, amp=choose_precision(settings.amp, device), threads=torch.get_num_threads())
    choose(device=device.type, workers=THREADS)
    image_bytes = bytes_per_image(model, imgsz, settings.amp)
    choose(batch=min(ranks.gather(fitting_batch(image_bytes, images, device))) * ranks.count())
    batch = int(settings.batch)
    if batch % ranks.count():
        raise DetlabError(
            f"--batch {batch} is the batch of all {ranks.count()} ranks together. Give a multiple of that."
        )
    if not remote:
        refuse_too_large(image_bytes * batch // ranks.count(), device)

    epochs = None if settings.steps or settings.time else settings.epochs or DEFAULT_EPOCHS
    settings = settings.model_copy(update={"epochs": epochs})
    by_length = scaled(settings, images, device.type)
    choose(**by_length)
    choose(val_every=math.ceil(10 * len(data.splits["val"]) / images))

    paths = {"data": absolute(settings.data), "weights": settings.weights and absolute(settings.weights)}
    model_name = settings.model or (None if settings.weights else DEFAULT_MODEL)
    names = {"model": model_name and _findable(model_name), "recipe": settings.recipe}
    if settings.recipe not in shipped("recipes"):
        names["recipe"] = _findable(settings.recipe)
    return settings.model_copy(update={**paths, **names, "augment": by_length["augment"]})


def _findable(name: str) -> str:
    path = Path(name)
    return str(absolute(path)) if path.is_file() or path.parent != Path() else name


def _box_sides(dataset: Dataset, imgsz: int) -> NDArray[np.float64]:
    """[M, 2] the width and height of each box that is trained on, at `imgsz`."""
    scales = imgsz / dataset.sizes.max(axis=1)[dataset.box_images, None]
    return ((dataset.boxes[:, 2:] - dataset.boxes[:, :2]) * scales)[~dataset.crowd]

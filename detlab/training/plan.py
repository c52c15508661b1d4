"""From settings to all that a run starts with: checked data, an initialised model, and no `auto` left."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from detlab.cfg.settings import ResolvedSettings, Settings
from detlab.data.cache import SHORT_DIGEST, file_digests
from detlab.data.extra_transforms import ExtraTransforms
from detlab.data.images import find_range
from detlab.data.pixel_range import FULL, PixelRange, describe
from detlab.data.readers import VERSION, Data, read_data
from detlab.models.code_digests import code_digest
from detlab.models.detector import Detector
from detlab.models.weights import load_weights
from detlab.training.checks import check_choices
from detlab.training.identity import BY_NAME, CODE, CONTENT, INITIAL_WEIGHTS
from detlab.training.initial_model import DEFAULT_IMGSZ, initial_model
from detlab.training.objective import ModelLoss
from detlab.training.plugins import plugins_of
from detlab.training.resolve import least_size, resolve
from detlab.training.schedule import Phase, size_phases
from detlab.training.seen_images import are_seen, range_for, record_of, trained_on
from detlab.utils.console import log
from detlab.utils.devices import choose_device
from detlab.utils.files import to_json
from detlab.utils.tensor_files import digest


@dataclass(frozen=True, eq=False)
class Plan:
    """All that a run starts from."""

    settings: ResolvedSettings
    data: Data
    model: Detector
    device: torch.device
    phases: list[Phase]
    source: str | None  # a digest of the weights that it starts from
    digests: dict[str, NDArray[np.uint64]]  # of each split's image files
    new_activations: bool  # other than those that its weights, or its pretrained backbone, were trained with
    command: ClassVar[str] = "train"  # that continues the run

    @cached_property
    def identity(self) -> dict[str, str]:
        """Return digests of what the settings only name. That of the weights leaves the activations' own out."""
        network = [self.model.spec.to_document() | {"activation": None}, self.model.site_activations()]
        in_sites = tuple(f"{site}." for site in self.model.sites())
        weights = {name: tensor for name, tensor in self.model.state_dict().items() if not name.startswith(in_sites)}
        plugins = plugins_of(self.settings, self.model)
        return {
            **{BY_NAME[name]: split.fingerprint() for name, split in self.data.splits.items()},
            **{CONTENT[name]: split.fingerprint(self.digests[name]) for name, split in self.data.splits.items()},
            **{f"{CODE} {name}": code_digest(factory) for name, factory in plugins.items()},
            "network": hashlib.sha256(to_json(network)).hexdigest()[:16],
            INITIAL_WEIGHTS: digest(weights),
            **({"content of --weights": self.source} if self.source else {}),
        }


def load_data(settings: Settings, version: int = VERSION) -> Data:
    seen = trained_on(settings.weights) if settings.weights else np.zeros(0, SHORT_DIGEST)
    read = partial(
        read_data, settings.data, skip_bad=settings.skip_bad, allow_overlap=settings.allow_overlap, version=version
    )
    data = read(seen=seen)
    if data.made_split and version > 1 and seen is not None and len(seen):  # the reader knows files, but not boxes
        whole = read(("val",), whole=True).splits["val"]
        digests = file_digests(whole.paths())
        data = read(seen=digests[are_seen(whole, digests, seen)].astype(SHORT_DIGEST))
    for note in data.notes:
        log.info(note)
    return data.with_range(FULL if version == 1 else find_range(data.splits["train"].paths()))


def make_plan(
    settings: Settings,
    data: Data | None = None,
    *,
    swapping: bool = False,
    remote: bool = False,
    version: int = VERSION,
) -> Plan:
    """Plan a run. Every mistake that can be found before the first step is raised here, and nothing is written.

    For `swapping`, the model keeps the classes of its weights, where it would take the data's.
    A `remote` run need not fit this machine's memory. `version` is that of `read_data`.
    """
    device = choose_device(settings.device)
    check_choices(settings)
    if settings.augment.albumentations:
        ExtraTransforms(settings.augment.albumentations)
    data = data or load_data(settings, version)
    train, source = data.splits["train"], load_weights(settings.weights) if settings.weights else None
    model = initial_model(settings, source, train, swapping, data.version)
    model.pixel_range = _pixel_range(settings, source, data, swapping)
    if model.pixel_range not in (None, train.pixel_range):
        data = data.with_range(model.pixel_range)
    if not swapping:
        ModelLoss(model, settings.loss)  # which raises if the head has none, or if the user's fails
    imgsz = model.imgsz or DEFAULT_IMGSZ
    phases = size_phases(settings, imgsz, model.stride, least_size(train, imgsz, model.tile or 0))
    resolved = resolve(settings, model, data, device, phases, remote)
    digests = {name: file_digests(split.paths()) for name, split in data.splits.items()}
    seen = trained_on(settings.weights) if settings.weights else None
    seen = np.zeros(0, SHORT_DIGEST) if seen is None else seen
    model.trained_on = np.union1d(seen, record_of(data.splits, digests["train"])).tobytes()
    if count := int(are_seen(data.splits["val"], digests["val"], seen).sum()):
        log.warning(f"{settings.weights} was trained on {count:,} of the val images, which flatters the score.")
        data = replace(data, counts=data.counts | {"val_images_trained_on": count})
    start = digest(source.state_dict()) if source else None
    changed = (
        model.changes_activations_of(source) if source else model.pretrained_layers != model.spec.downloaded_layers
    )
    return Plan(resolved, data, model, device, phases, start, digests, changed)


def _pixel_range(settings: Settings, source: Detector | None, data: Data, swapping: bool) -> PixelRange | None:
    train, inherited = data.splits["train"], source.pixel_range if source else None
    if data.version == 1:  # which read every image by the full range
        return find_range(train.paths()) and FULL
    if swapping and settings.weights:  # the original must see what it is used to
        return range_for(settings.weights, inherited, train.paths())
    if train.pixel_range:
        log.info(describe(train.pixel_range))
    return train.pixel_range or inherited

"""The model that a run starts from: new or pretrained, suited to the data, and frozen where the user says."""

import math
from collections.abc import Collection

from detlab.cfg.settings import Settings
from detlab.data.dataset import Dataset
from detlab.data.sampler import Sampler
from detlab.data.visibility import box_sides, fitting_imgsz
from detlab.models.blocks.registry import BLOCKS
from detlab.models.catalogue import load_spec
from detlab.models.detector import Detector
from detlab.models.registry import parameters_of
from detlab.models.transfer import transfer
from detlab.training.resolve import DEFAULT_MODEL, choose_tile
from detlab.utils.console import log
from detlab.utils.errors import DetlabError

DEFAULT_IMGSZ = 640


def initial_model(
    settings: Settings, source: Detector | None, train: Dataset, swapping: bool, version: int
) -> Detector:
    """Build the model, from the weights of `source` if there is one.

    A run of `version` 1 began its class branch anew wherever the number of classes changed its width, with no priors.
    """
    if train.crowd.all() and not swapping:  # a swap reads no label
        raise DetlabError(f"{settings.data}: the training split has no box to learn from.")
    if source and not settings.model and settings.scale:
        raise DetlabError("--scale needs --model: the network in --weights has one size only.")
    spec = source.spec if source and not settings.model else load_spec(settings.model or DEFAULT_MODEL, settings.scale)
    model = Detector(spec.changed(act=settings.act, classes=None if swapping else len(train.classes)), settings.seed)
    if source and version > 1 and (widths := _widths_to_keep(source, model)):
        model = Detector(model.spec.with_head(**widths), settings.seed)
    model.class_names = source.class_names if source and swapping else train.classes if train.named else None
    model.imgsz = imgsz = _choose_imgsz(settings, source, train, model.stride, swapping)
    tile = choose_tile(settings, train, imgsz, source if swapping else None)
    model.tile = tile or None

    boxes = box_sides(train, imgsz, tile), train.labels[~train.crowd], Sampler(train, tile).per_epoch, imgsz
    fresh: list[str] = []
    if not source or (version > 1 and _head_design(source) != _head_design(model)):
        model.head.adapt(*boxes, settings.priors)
        fresh = [name for name, _ in model.head.named_buffers(f"model.{len(model.model) - 1}", recurse=False)]
    elif settings.priors and version > 1 and not swapping:
        model.head.set_priors(*boxes)  # which last where the weights have nothing to offer
    if source:
        _start_from(source, model, settings, fresh)
    _freeze(model, settings.freeze)
    return model


def _head_design(model: Detector) -> tuple[object, ...]:
    """Return what two heads must share for the buffers of one, such as its anchors, to serve the other."""
    return type(model.head), model.head.strides, model.spec.layers[-1].arguments


def _widths_to_keep(source: Detector, model: Detector) -> dict[str, int]:
    """Return the head's arguments under which its hidden layers take the weights, although the classes differ."""
    channels, given = (
        [each.features[layer].channels for layer in each.spec.layers[-1].inputs] for each in (model, source)
    )
    if channels != given:
        return {}
    head = model.spec.layers[-1]
    free = parameters_of(BLOCKS[head.block]).keys() - head.arguments
    changed = source.head.fixed_widths().items() - model.head.fixed_widths().items()
    return {name: width for name, width in changed if name in free}


def _choose_imgsz(settings: Settings, source: Detector | None, train: Dataset, stride: int, swapping: bool) -> int:
    may_tile = settings.tile == "auto" and not (swapping or settings.augment.albumentations)
    usual = fitting_imgsz(train) if may_tile else DEFAULT_IMGSZ
    imgsz = (source and source.imgsz) or usual if settings.imgsz == "auto" else settings.imgsz
    if imgsz % stride or imgsz < 2 * stride:
        fitting = max(math.ceil(imgsz / stride), 2) * stride
        raise DetlabError(f"--imgsz {imgsz} is not two or more of the model's strides ({stride}). Try {fitting}.")
    return imgsz


def _start_from(source: Detector, model: Detector, settings: Settings, fresh: Collection[str]) -> None:
    """Load what fits and is not to stay `fresh`, and note the layers that compute what they were trained to."""
    log.info(f"Starting from {settings.weights}.")
    if reset := transfer(source, model, fresh):
        log.info(f"Reset: {', '.join(reset[:6])}" + (f" and {len(reset) - 6} more." if reset[6:] else "."))
    if model.changes_activations_of(source):
        return
    untrained = [name for name, each in model.named_buffers() if name.endswith("running_var") and each.eq(1).all()]
    changed = {int(name.split(".")[1]) for name in reset + untrained} - model.pretrained_layers
    for layer in model.spec.layers[:-1]:
        if changed & {layer.index, *layer.inputs}:
            changed.add(layer.index)
        else:
            model.pretrained_layers.add(layer.index)
    inputs = model.spec.layers[-1].inputs
    if inputs == source.spec.layers[-1].inputs and not changed & {*inputs}:
        model.pretrained_box_branches = _box_branches_without(reset + untrained, model)


def _box_branches_without(tensors: list[str], model: Detector) -> set[str]:
    """Name the head's branches that give no class scores and hold none of `tensors`.

    A class branch cannot keep its statistics: on a level that small images give no object, its scores would fall
    without bound, and the level would be lost.
    """
    class_branches, head = model.head.class_branches(), f"model.{len(model.model) - 1}"
    others = [name for name, branch in model.head.named_children() if class_branches and branch not in class_branches]
    return {name for name in others if not any(tensor.startswith(f"{head}.{name}.") for tensor in tensors)}


def _freeze(model: Detector, freeze: tuple[str, ...]) -> None:
    parameters = dict(model.named_parameters())
    weightless = {f"model.{index}" for index, layer in enumerate(model.model) if not list(layer.parameters())}
    targets = [target for target in map(str.strip, freeze) if target not in weightless]
    for name in (name for target in targets for name in model.select(target, list(parameters))):
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise DetlabError(f"freeze: {', '.join(freeze)} leaves nothing to train.")

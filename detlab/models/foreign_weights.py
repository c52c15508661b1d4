"""Checkpoints of the YOLOv5 repository and of Ultralytics, opened without their code."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv, Conv2, ParallelConvs
from detlab.models.detector import Detector
from detlab.models.dialects import ForeignFile, is_foreign, translate
from detlab.models.held_layers import as_held, under_our_names
from detlab.models.pickles import InertObject, modules_of, plain_copy, read_pickle, tensors_of
from detlab.models.sites import Activation, Rule, activation_of
from detlab.models.spec import ModelSpec, resolve
from detlab.utils.console import log
from detlab.utils.errors import DetlabError

DERIVED = ("dfl.conv.weight", "anchor_grid")  # constants that their heads store and ours compute
SETTINGS = {  # that change a module's output and none of its shapes: their attribute, and ours
    "stride": "stride",
    "padding": "padding",
    "dilation": "dilation",
    "mode": "mode",
    "add": "shortcut",
    "num_heads": "heads",
    "area": "areas",
}


def read_foreign(path: Path) -> tuple[Detector, dict[str, Tensor]]:
    """Build the detector that a checkpoint describes, and return it with the checkpoint's tensors under our names."""
    checkpoint = read_pickle(path)
    places = [checkpoint.get("ema"), checkpoint.get("model")] if isinstance(checkpoint, dict) else [checkpoint]
    pickled = next((content for content in places if isinstance(content, InertObject)), InertObject())
    try:
        config = plain_copy(vars(pickled).get("yaml"))
        if not (isinstance(config, dict) and is_foreign(config)):
            raise DetlabError("holds no YOLOv5 or Ultralytics detector. Give a checkpoint as their training saves it.")
        modules, names = under_our_names(modules_of(pickled)), plain_copy(vars(pickled).get("names"))
    except DetlabError as error:
        raise DetlabError(f"{path}: {error}") from error

    spec, modules = _with_branches_left(_spec(config, modules, str(path)), modules)
    model = _with_activations(spec, modules)
    _check_settings(model, modules)
    model.class_names, model.imgsz = _class_names(names, spec.classes), _training_size(checkpoint)
    tensors = _tensors(modules, model)
    if _unfuse(model, tensors):
        log.warning(
            f"{path} was saved fused. It predicts as it did, but to fine-tune, use the file from before fusing."
        )
    return model, tensors


def _spec(config: dict[str, Any], modules: dict[str, InertObject], source: str) -> ModelSpec:
    """Take the kinds of layer and their connections from a checkpoint's YAML, and their sizes from its modules."""
    known = {key: value for key, value in config.items() if key in ForeignFile.model_fields and key != "activation"}
    if isinstance(scales := config.get("scales"), dict):
        known["scale"] = config.get("scale") or next(iter(scales), None)
    return resolve(as_held(translate(known, source), modules), source)


def _with_branches_left(spec: ModelSpec, modules: dict[str, InertObject]) -> tuple[ModelSpec, dict[str, InertObject]]:
    """Adapt to an end-to-end head that lost a branch in fusing. If the NMS-free one is left, it fills both places."""
    head = spec.layers[-1]
    prefix = f"model.{head.index}."
    if not head.arguments.get("end_to_end"):
        return spec, modules
    if f"{prefix}one2one_cv2.0.2" not in modules:
        plain = replace(head, arguments=head.arguments | {"end_to_end": False})
        return replace(spec, layers=(*spec.layers[:-1], plain)), modules
    if f"{prefix}cv2.0.2" not in modules:
        return spec, modules | {name.replace(f"{prefix}one2one_", prefix): module for name, module in modules.items()}
    return spec, modules


def _activation(place: str, module: InertObject) -> Activation:
    try:
        return activation_of(type(module).__name__, vars(module))
    except DetlabError as error:
        raise DetlabError(f"{place}: {error}") from error


def _with_activations(spec: ModelSpec, modules: dict[str, InertObject]) -> Detector:
    """The network with what the file holds at each site, whatever its YAML asked for."""
    model = Detector(spec)
    sites = model.sites()
    held = (name for name in modules if name in sites or name.endswith(".act"))
    activations = {name: _activation(f"{spec.source}: {name}", modules[name]) for name in held}
    for name in sorted(sites.keys() ^ activations.keys()):
        if name in sites or activations[name].name != "identity":
            raise _changed_code(spec, name)
    commonest = Counter(str(activations[name]) for name in sites).most_common(1)
    usual = [activations[name] for name in sites if str(activations[name]) == commonest[0][0]][:1]
    exceptions = [Rule(name, activations[name]) for name in sites if activations[name] not in usual]
    spec = replace(spec, rules=(*(Rule("*", activation) for activation in usual), *exceptions))
    if any(site.activation != activations[name] for name, site in sites.items()):
        return Detector(spec)
    model.spec = spec  # building it again would take a tenth of a second, and give the same
    return model


def _check_settings(model: Detector, modules: dict[str, InertObject]) -> None:
    for name, module in model.named_modules():
        held, built = vars(modules.get(name, InertObject())), vars(module)
        for theirs, ours in SETTINGS.items():
            if theirs in held and ours in built and plain_copy(held[theirs]) != plain_copy(built[ours]):
                raise _changed_code(model.spec, f"{name}.{theirs}")


def _changed_code(spec: ModelSpec, place: str) -> DetlabError:
    return DetlabError(
        f"{spec.source}: its modules differ from its own YAML at {place}. "
        "detlab reads checkpoints of the unchanged YOLOv5 and Ultralytics blocks."
    )


def _tensors(modules: dict[str, InertObject], model: Detector) -> dict[str, Tensor]:
    wanted, sites, tensors = model.state_dict(), model.sites(), {}
    for prefix, module in modules.items():
        for key, tensor in tensors_of(module).items():
            name = (
                f"{prefix}.function.{key}" if prefix in sites else f"{prefix}.{key}".replace(".act.", ".act.function.")
            )
            if ".function." in name and name in wanted and tensor.numel() in (1, wanted[name].numel()):
                tensor = tensor.flatten().expand(wanted[name].numel()).reshape(wanted[name].shape)  # one PReLU for all
            if not name.endswith(DERIVED):
                tensors[name] = tensor

    for name, norm in model.named_modules():  # another epsilon has the same effect as a part of the variance
        eps, variance = vars(modules.get(name, InertObject())).get("eps"), f"{name}.running_var"
        if isinstance(norm, nn.BatchNorm2d) and isinstance(eps, float) and variance in tensors:
            tensors[variance] = tensors[variance].float() + (eps - norm.eps)
    return tensors


def _class_names(names: Any, classes: int) -> tuple[str, ...] | None:
    """Read the class names from a list, or from a mapping by index that may be in any order."""
    numbered = dict(enumerate(names)) if isinstance(names, list) else names if isinstance(names, dict) else {}
    by_index = {str(index): str(name) for index, name in numbered.items()}
    indices = [str(index) for index in range(classes)]
    return tuple(by_index[index] for index in indices) if by_index.keys() == set(indices) else None


def _training_size(checkpoint: Any) -> int | None:
    match checkpoint:
        case {"train_args": {"imgsz": int(size)}} | {"opt": {"imgsz": int(size)}} if 32 <= size <= 8192:
            return size
    return None


def _unfuse(model: nn.Module, tensors: dict[str, Tensor]) -> bool:
    """Move each convolution's bias into its BatchNorm, which keeps the outputs. Tell whether one had been fused."""
    fused = False
    for name, module in model.named_modules():
        if f"{name}.conv.bias" not in tensors:
            continue
        if isinstance(module, Conv2):
            tensors.setdefault(f"{name}.cv2.weight", torch.zeros_like(module.get_parameter("cv2.weight")))
        if isinstance(module, ParallelConvs):
            _part_branches(name, module, tensors)
        elif isinstance(module, Conv) and isinstance(module.bn, nn.BatchNorm2d):
            bias, mean = f"{name}.conv.bias", f"{name}.bn.running_mean"
            if mean not in tensors:
                neutral = module.bn.state_dict() | {"running_var": module.bn.get_buffer("running_var") - module.bn.eps}
                tensors |= {f"{name}.bn.{key}": tensor for key, tensor in neutral.items()}
                tensors[f"{name}.bn.bias"], fused = tensors.pop(bias), True
            elif tensors[mean].shape == tensors[bias].shape:  # as in the released YOLO12 files
                tensors[mean] = tensors[mean].float() - tensors.pop(bias).float()
    return fused


def _part_branches(name: str, module: ParallelConvs, tensors: dict[str, Tensor]) -> None:
    """The largest branch gets the one convolution that the file holds, and the others get zeros."""
    large, *others = module.branch_names
    for key in ("conv.weight", "conv.bias"):
        if f"{name}.{key}" in tensors:
            tensors[f"{name}.{large}.{key}"] = tensors.pop(f"{name}.{key}")
    for other in others:
        weight = module.get_parameter(f"{other}.conv.weight")
        tensors[f"{name}.{other}.conv.weight"] = torch.zeros_like(weight)
        tensors[f"{name}.{other}.conv.bias"] = torch.zeros(len(weight))

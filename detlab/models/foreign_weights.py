"""Checkpoints of the YOLOv5 repository and of Ultralytics, opened without their code."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from detlab.models.detector import Detector
from detlab.models.dialects import ForeignFile, is_foreign, translate
from detlab.models.pickles import Record, modules_of, plain_copy, read_pickle, tensors_of
from detlab.models.sites import Activation, Rule, activation_of
from detlab.models.spec import ModelSpec, resolve
from detlab.models.unfusing import unfuse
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
    """A new detector with the file's network, activations and class names, and the file's tensors under its names."""
    checkpoint = read_pickle(path)
    places = [checkpoint.get("ema"), checkpoint.get("model")] if isinstance(checkpoint, dict) else [checkpoint]
    pickled = next((content for content in places if isinstance(content, Record)), Record())
    try:
        config = plain_copy(vars(pickled).get("yaml"))
        if not (isinstance(config, dict) and is_foreign(config)):
            raise DetlabError("holds no YOLOv5 or Ultralytics detector. Give a checkpoint as their training saves it.")
        modules, names = modules_of(pickled), plain_copy(vars(pickled).get("names"))
    except DetlabError as error:
        raise DetlabError(f"{path}: {error}") from error

    spec, modules = _with_branches_left(_spec(config, str(path)), modules)
    model = _with_activations(spec, modules)
    _check_settings(model, modules)
    model.class_names, model.imgsz = _class_names(names, spec.classes), _training_size(checkpoint)
    tensors = _tensors(modules, model)
    if unfuse(model, tensors):
        log.warning(
            f"{path} was saved fused. It predicts as it did, but to fine-tune, use the file from before fusing."
        )
    return model, tensors


def _spec(config: dict[str, Any], source: str) -> ModelSpec:
    """Their own builder ignores unknown keys, and takes the first scale where none is named."""
    known = {key: value for key, value in config.items() if key in ForeignFile.model_fields and key != "activation"}
    if isinstance(scales := config.get("scales"), dict):
        known["scale"] = config.get("scale") or next(iter(scales), None)
    return resolve(translate(known, source), source)


def _with_branches_left(spec: ModelSpec, modules: dict[str, Record]) -> tuple[ModelSpec, dict[str, Record]]:
    """Their fusing drops one branch of an end-to-end head. The NMS-free one, if it is left, fills both places."""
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


def _activation(place: str, module: Record) -> Activation:
    try:
        return activation_of(type(module).__name__, vars(module))
    except DetlabError as error:
        raise DetlabError(f"{place}: {error}") from error


def _with_activations(spec: ModelSpec, modules: dict[str, Record]) -> Detector:
    """The network with what the file holds at each site, whatever its YAML asked for."""
    activations = {
        name: _activation(f"{spec.source}: {name}", module) for name, module in modules.items() if name.endswith(".act")
    }
    sites = Detector(spec).sites()
    for name in sorted(sites.keys() ^ activations.keys()):
        if name in sites or activations[name].name != "identity":
            raise _changed_code(spec, name)
    commonest = Counter(str(activations[name]) for name in sites).most_common(1)
    usual = [activations[name] for name in sites if str(activations[name]) == commonest[0][0]][:1]
    exceptions = [Rule(name, activations[name]) for name in sites if activations[name] not in usual]
    return Detector(replace(spec, rules=(*(Rule("*", activation) for activation in usual), *exceptions)))


def _check_settings(model: Detector, modules: dict[str, Record]) -> None:
    for name, module in model.named_modules():
        held, built = vars(modules.get(name, Record())), vars(module)
        for theirs, ours in SETTINGS.items():
            if theirs in held and ours in built and plain_copy(held[theirs]) != plain_copy(built[ours]):
                raise _changed_code(model.spec, f"{name}.{theirs}")


def _changed_code(spec: ModelSpec, place: str) -> DetlabError:
    return DetlabError(
        f"{spec.source}: its modules differ from its own YAML at {place}. "
        "detlab reads checkpoints of the unchanged YOLOv5 and Ultralytics blocks."
    )


def _tensors(modules: dict[str, Record], model: Detector) -> dict[str, Tensor]:
    wanted, tensors = model.state_dict(), {}
    for prefix, module in modules.items():
        for key, tensor in tensors_of(module).items():
            name = f"{prefix}.{key}".replace(".act.", ".act.function.")
            if ".act." in name and name in wanted and tensor.numel() in (1, wanted[name].numel()):
                tensor = tensor.flatten().expand(wanted[name].numel()).reshape(wanted[name].shape)  # one PReLU for all
            if not name.endswith(DERIVED):
                tensors[name] = tensor

    for name, norm in model.named_modules():  # another epsilon has the same effect as a part of the variance
        eps, variance = vars(modules.get(name, Record())).get("eps"), f"{name}.running_var"
        if isinstance(norm, nn.BatchNorm2d) and isinstance(eps, float) and variance in tensors:
            tensors[variance] = tensors[variance].float() + (eps - norm.eps)
    return tensors


def _class_names(names: Any, classes: int) -> tuple[str, ...] | None:
    """From a list, or from a mapping by index, which keeps the order in which the data set's YAML was typed."""
    numbered = dict(enumerate(names)) if isinstance(names, list) else names if isinstance(names, dict) else {}
    by_index = {str(index): str(name) for index, name in numbered.items()}
    indices = [str(index) for index in range(classes)]
    return tuple(by_index[index] for index in indices) if by_index.keys() == set(indices) else None


def _training_size(checkpoint: Any) -> int | None:
    match checkpoint:
        case {"train_args": {"imgsz": int(size)}} | {"opt": {"imgsz": int(size)}} if 32 <= size <= 8192:
            return size
    return None

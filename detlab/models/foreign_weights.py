"""Checkpoints of the YOLOv5 repository and of Ultralytics, opened without their code."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from detlab.models.detector import Detector
from detlab.models.dialects import ForeignFile, is_foreign, translate
from detlab.models.pickles import Record, modules_of, plain_copy, read_pickle, tensors_of
from detlab.models.sites import Activation, Rule, activation_of
from detlab.models.spec import ModelSpec, resolve
from detlab.utils.errors import DetlabError

DERIVED = ("dfl.conv.weight", "anchor_grid")  # constants that their heads store and ours compute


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
        activations = {name: _activation(name, module) for name, module in modules.items() if name.endswith(".act")}
    except DetlabError as error:
        raise DetlabError(f"{path}: {error}") from error

    model = _with_activations(_spec(config, str(path)), activations)
    names = list(names.values()) if isinstance(names, dict) else names
    if isinstance(names, list) and len(names) == model.spec.classes:
        model.class_names = tuple(map(str, names))
    model.imgsz = _training_size(checkpoint)
    return model, _tensors(modules, model)


def _spec(config: dict[str, Any], source: str) -> ModelSpec:
    """Their own builder ignores unknown keys, and takes the first scale where none is named."""
    known = {key: value for key, value in config.items() if key in ForeignFile.model_fields and key != "activation"}
    if isinstance(scales := config.get("scales"), dict):
        known["scale"] = config.get("scale") or next(iter(scales), None)
    return resolve(translate(known, source), source)


def _activation(name: str, module: Record) -> Activation:
    try:
        return activation_of(type(module).__name__, vars(module))
    except DetlabError as error:
        raise DetlabError(f"{name}: {error}") from error


def _with_activations(spec: ModelSpec, activations: dict[str, Activation]) -> Detector:
    """The network with what the file holds at each site, whatever its YAML asked for."""
    sites = Detector(spec).sites()
    for name in sorted(sites.keys() ^ activations.keys()):
        if name in sites or activations[name].name != "identity":
            raise DetlabError(f"{spec.source}: its modules differ from its own YAML at {name}. Was their code changed?")
    commonest = Counter(str(activations[name]) for name in sites).most_common(1)
    usual = [activations[name] for name in sites if str(activations[name]) == commonest[0][0]][:1]
    exceptions = [Rule(name, activations[name]) for name in sites if activations[name] not in usual]
    return Detector(replace(spec, rules=(*(Rule("*", activation) for activation in usual), *exceptions)))


def _tensors(modules: dict[str, Record], model: Detector) -> dict[str, Tensor]:
    wanted, tensors = model.state_dict(), {}
    for prefix, module in modules.items():
        for key, tensor in tensors_of(module).items():
            name = f"{prefix}.{key}".replace(".act.", ".act.function.")
            if ".act." in name and name in wanted and tensor.numel() in (1, wanted[name].numel()):
                tensor = tensor.flatten().expand(wanted[name].numel()).reshape(wanted[name].shape)  # one PReLU for all
            if not name.endswith(DERIVED):
                tensors[name] = tensor

    # Released YOLO12 files have a bias before some BatchNorms. Moved into the running mean, it has the same effect.
    for name in [name for name in tensors if name.endswith(".conv.bias") and name not in wanted]:
        mean = name.removesuffix("conv.bias") + "bn.running_mean"
        if mean in tensors and mean in wanted and tensors[mean].shape == tensors[name].shape == wanted[mean].shape:
            tensors[mean] = tensors[mean].float() - tensors.pop(name).float()
    return tensors


def _training_size(checkpoint: Any) -> int | None:
    match checkpoint:
        case {"train_args": {"imgsz": int(size)}} | {"opt": {"imgsz": int(size)}} if 32 <= size <= 8192:
            return size
    return None

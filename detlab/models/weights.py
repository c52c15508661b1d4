"""Weight files: safetensors that carry their own network, activations and class names."""

from base64 import b64encode
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Base64Bytes, PositiveInt
from torch import Tensor

from detlab.cfg.schema import Schema
from detlab.models.detector import Detector
from detlab.models.foreign_weights import read_foreign
from detlab.models.spec import resolve
from detlab.utils.errors import DetlabError
from detlab.utils.tensor_files import read_tensors, write_tensors


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("the second value must be the greater.")
    return ends


StoredRange = Annotated[tuple[float, float], AfterValidator(_rising)] | Literal["full"] | None


class WeightsHeader(Schema):
    format: Literal["weights"] = "weights"
    version: Literal[1, 2] = 2
    model: dict[str, Any]
    class_names: tuple[str, ...] | None
    imgsz: PositiveInt | None
    trained_on: Base64Bytes | None = None  # this and the next since version 2
    pixel_range: StoredRange = None


def save_weights(path: Path, model: Detector) -> None:
    trained_on = model.trained_on and b64encode(model.trained_on)
    header = WeightsHeader(
        model=model.spec.to_document(),
        class_names=model.class_names,
        imgsz=model.imgsz,
        trained_on=trained_on,
        pixel_range=model.pixel_range,
    )
    write_tensors(path, model.state_dict(), header.model_dump(mode="json"))


def read_weights(path: Path) -> tuple[dict[str, Tensor], WeightsHeader]:
    tensors, content = read_tensors(path, "weights", version=2)
    return tensors, WeightsHeader.parse(content, str(path))


def load_weights(path: Path) -> Detector:
    """The detector in a file of ours, or in a `.pt` of YOLOv5 or Ultralytics, in evaluation mode, on the CPU."""
    if path.suffix.lower() in (".pt", ".pth"):
        model, tensors = read_foreign(path)
    else:
        tensors, header = read_weights(path)
        model = Detector(resolve(header.model, str(path)).without_downloads())
        model.class_names, model.imgsz, model.trained_on = header.class_names, header.imgsz, header.trained_on
        model.pixel_range = header.pixel_range
    _load_strictly(model, tensors, str(path))
    return model.eval()


def transfer(source: Detector, target: Detector) -> list[str]:
    """Start `target` from the weights of `source`, and name the tensors that keep initial values, wholly or in part.

    Those are the sites whose activation differs, and what serves new classes. A class keeps its output if both models
    have its name in `class_names`; without names, if they have as many classes.
    """
    given, wanted = source.state_dict(), target.state_dict()
    before = source.site_activations()
    changed = tuple(f"{site}." for site, name in target.site_activations().items() if before.get(site) != name)
    fresh = {name: tensor for name, tensor in wanted.items() if name.startswith(changed)}
    reset = list(fresh)

    origins = _class_origins(source, target)
    if origins != {index: index for index in range(source.spec.classes)} or source.spec.classes != target.spec.classes:
        head = f"model.{len(target.model) - 1}."
        in_head = (name for name in wanted if name.startswith(head) and name in given and name not in fresh)
        fresh |= {name: wanted[name] for name in in_head if given[name].shape != wanted[name].shape}
        carried = _carry_classes(source, target, origins)
        reset = [name for name in fresh | carried if name not in carried or len(origins) < target.spec.classes]
        fresh |= carried

    sites = tuple(f"{site}." for site in before)
    kept = {name: tensor for name, tensor in given.items() if name in wanted or not name.startswith(sites)}
    _load_strictly(target, kept | fresh, source.spec.source)
    return reset


def _class_origins(source: Detector, target: Detector) -> dict[int, int]:
    """Map each class of `target` that `source` knows to its index there."""
    if source.class_names and target.class_names:
        if source.class_names == target.class_names:  # even if two classes share a name
            return {index: index for index in range(target.spec.classes)}
        folded = {name.casefold(): index for index, name in enumerate(source.class_names)}
        exact = {name: index for index, name in enumerate(source.class_names)}
        names = enumerate(target.class_names)
        return {index: exact.get(name, folded[name.casefold()]) for index, name in names if name.casefold() in folded}
    return {index: index for index in range(target.spec.classes) if source.spec.classes == target.spec.classes}


def _carry_classes(source: Detector, target: Detector, origins: dict[int, int]) -> dict[str, Tensor]:
    """The target's class outputs, with the source's rows for the known classes and for what is no class."""
    names = {module: name for name, module in target.named_modules()}
    carried = {}
    for (old, old_rows), (new, new_rows) in zip(*(m.head.class_rows().items() for m in (source, target)), strict=False):
        others = new_rows.shape[1] - target.spec.classes
        alike = old.get_parameter("weight").shape[1:] == new.get_parameter("weight").shape[1:]
        if alike and (len(old_rows), old_rows.shape[1] - source.spec.classes) == (len(new_rows), others):
            to = new_rows[:, [*range(others), *(others + index for index in origins)]]
            origin = old_rows[:, [*range(others), *(others + index for index in origins.values())]]
            for key, tensor in new.state_dict().items():
                carried[f"{names[new]}.{key}"] = rows = tensor.clone()
                rows[to] = old.get_parameter(key).detach()[origin].to(rows)
    return carried


def _load_strictly(model: Detector, tensors: dict[str, Tensor], source: str) -> None:
    wanted = model.state_dict()
    faults = [f"{name} is missing" for name in wanted if name not in tensors]
    faults += [f"{name} has no place" for name in tensors if name not in wanted]
    faults += [
        f"{name} has the shape {list(tensors[name].shape)}, not {list(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in tensors and tensors[name].shape != tensor.shape
    ]
    if faults:
        others = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise DetlabError(f"{source}: the weights do not fit {model.spec.source}: {'; '.join(faults[:3])}{others}.")
    model.load_state_dict(tensors)

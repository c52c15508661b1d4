"""Weight files: safetensors that carry their own network, activations and class names."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor

from detlab.cfg.schema import Schema
from detlab.models.detector import Detector
from detlab.models.spec import resolve
from detlab.utils.errors import DetlabError
from detlab.utils.tensor_files import read_tensors, write_tensors


class Header(Schema):
    format: Literal["weights"] = "weights"
    version: Literal[1] = 1
    model: dict[str, Any]
    class_names: tuple[str, ...] | None
    imgsz: PositiveInt | None


def save_weights(path: Path, model: Detector) -> None:
    header = Header(model=model.spec.to_document(), class_names=model.class_names, imgsz=model.imgsz)
    write_tensors(path, model.state_dict(), header.model_dump())


def load_weights(path: Path) -> Detector:
    """The detector that a file holds, in evaluation mode, on the CPU."""
    tensors, content = read_tensors(path, "weights", version=1)
    header = Header.parse(content, str(path))
    model = Detector(resolve(header.model, str(path)))
    model.class_names, model.imgsz = header.class_names, header.imgsz
    _load_strictly(model, tensors, str(path))
    return model.eval()


def transfer(source: Detector, target: Detector) -> list[str]:
    """Start `target` from the weights of `source`, and return the names of the tensors that keep their initial values.

    Only the head (for other classes) and the sites whose activation differs may be left out.
    """
    given, wanted = source.state_dict(), target.state_dict()
    before = source.site_activations()
    changed = tuple(f"{site}." for site, name in target.site_activations().items() if before.get(site) != name)
    dropped = tuple(f"{site}." for site in before)
    head = f"model.{len(target.model) - 1}."
    new_classes = source.spec.classes != target.spec.classes

    reset = [name for name in wanted if name.startswith(changed)]
    if new_classes:
        in_head = (name for name in wanted if name.startswith(head) and name in given and name not in reset)
        reset += [name for name in in_head if given[name].shape != wanted[name].shape]
    kept = {name: tensor for name, tensor in given.items() if name in wanted or not name.startswith(dropped)}
    _load_strictly(target, kept | {name: wanted[name] for name in reset}, source.spec.source)
    return reset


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

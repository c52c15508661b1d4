"""Weight files: safetensors that carry their own network, activations and class names."""

from base64 import b64encode
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Base64Bytes, PositiveInt
from torch import Tensor

from detlab.cfg.schema import Schema
from detlab.cfg.settings import Fraction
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
    trained_on: Base64Bytes | None = None  # this and the rest since version 2
    pixel_range: StoredRange = None
    tile: PositiveInt | None = None
    confidence: Fraction | None = None


def save_weights(path: Path, model: Detector) -> None:
    trained_on = model.trained_on and b64encode(model.trained_on)
    header = WeightsHeader(
        model=model.spec.to_document(),
        class_names=model.class_names,
        imgsz=model.imgsz,
        trained_on=trained_on,
        pixel_range=model.pixel_range,
        tile=model.tile,
        confidence=model.confidence,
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
        model.pixel_range, model.tile, model.confidence = header.pixel_range, header.tile, header.confidence
    load_strictly(model, tensors, str(path))
    return model.eval()


def load_strictly(model: Detector, tensors: dict[str, Tensor], source: str) -> None:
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

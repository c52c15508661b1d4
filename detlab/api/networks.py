"""From a weights file to a network that is ready for inference."""

from pathlib import Path

from detlab.api.loading import load
from detlab.deploy import require_onnx
from detlab.evaluation.inference import Network, TorchNetwork
from detlab.models.detector import Detector
from detlab.models.weights import transfer
from detlab.utils.console import log
from detlab.utils.devices import choose_device
from detlab.utils.errors import DetlabError

DEFAULT_IMGSZ = 640  # for weights that do not say what they were trained at


def open_network(weights: Path, device: str | int = "auto", *, act: str | None = None) -> Network:
    """With `act`, the weights run under other activations than their own."""
    if weights.suffix.lower() == ".onnx":
        return _open_onnx(weights, device, act)
    chosen, model = choose_device(device), load(weights)
    if act:
        changed = Detector(model.spec.changed(act=act))
        changed.class_names, changed.imgsz = model.class_names, model.imgsz
        transfer(model, changed)
        if changed.site_activations() != model.site_activations():
            log.warning(f"{weights} was not trained with {act}, so expect a loss. `detlab swap` recovers most of it.")
        model = changed
    return TorchNetwork(model, chosen)


def _open_onnx(path: Path, device: str | int, act: str | None) -> Network:
    if act:
        raise DetlabError(f"{path}: an ONNX file's activations are fixed. Give --act the weights that it came from.")
    if str(device).lower() not in ("auto", "cpu"):
        raise DetlabError(f"{path}: detlab runs ONNX files on the CPU. Leave --device {device} out.")
    require_onnx()
    from detlab.deploy.runtime import OnnxNetwork

    return OnnxNetwork(path)

"""From a weights file to a network that is ready for inference."""

from pathlib import Path

from detlab.api.loading import load
from detlab.evaluation.inference import Network, TorchNetwork
from detlab.models.detector import Detector
from detlab.models.weights import transfer
from detlab.utils.console import log
from detlab.utils.devices import choose_device


def open_network(weights: Path, device: str | int = "auto", *, act: str | None = None) -> Network:
    """With `act`, the weights run under other activations than their own."""
    chosen, model = choose_device(device), load(weights)
    if act:
        changed = Detector(model.spec.changed(act=act))
        changed.class_names, changed.imgsz = model.class_names, model.imgsz
        transfer(model, changed)
        if changed.site_activations() != model.site_activations():
            log.warning(f"{weights} was not trained with {act}, so expect a loss. `detlab swap` recovers most of it.")
        model = changed
    return TorchNetwork(model, chosen)

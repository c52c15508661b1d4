"""From a weights file to a model, or to a network that is ready for inference."""

from pathlib import Path

import torch

from detlab.api.weights import Weights, weights_file
from detlab.cfg.schema import Schema
from detlab.cfg.settings import BatchSize, ImageSize
from detlab.deploy.formats import format_of
from detlab.evaluation.inference import Network, TorchNetwork, default_batch, gpu_runner, naming_memory_errors
from detlab.models.detector import Detector
from detlab.models.plugins import load_plugins
from detlab.models.transfer import transfer
from detlab.models.weights import load_weights
from detlab.utils.console import log
from detlab.utils.devices import PRECISIONS, choose_device, choose_precision
from detlab.utils.errors import DetlabError, suggest

DEFAULT_IMGSZ = 640  # for weights that do not say what they were trained at


class _Sizes(Schema):
    imgsz: ImageSize
    batch: BatchSize | None


def load(weights: Weights) -> Detector:
    """Load the detector in a weights file, ours or another project's `.pt`, in evaluation mode on the CPU."""
    load_plugins()
    return load_weights(weights_file(weights))


def open_network(weights: Path, device: str | int = "auto", *, act: str | None = None, amp: str = "off") -> Network:
    """With `act`, the weights run under other activations than their own. An exported file keeps its precision."""
    if amp not in ("auto", *PRECISIONS):
        raise DetlabError(f"amp is {amp!r}. {suggest(amp, ['auto', *PRECISIONS])}")
    if format_of(weights):
        return _open_exported(weights, device, act)
    chosen = choose_device(device)
    warming = gpu_runner(chosen).submit(_warm_up, chosen) if chosen.type == "cuda" else None
    model = load(weights)
    if act:
        changed = Detector(model.spec.changed(act=act))
        changed.class_names, changed.imgsz, changed.pixel_range = model.class_names, model.imgsz, model.pixel_range
        changed.tile, changed.confidence = model.tile, model.confidence
        transfer(model, changed)
        if changed.site_activations() != model.site_activations():
            log.warning(f"{weights} was not trained with {act}, so expect a loss. `detlab swap` recovers most of it.")
        model = changed
    # fp16 rounds eight times finer than bf16, whose range only gradients need, and a GPU is as fast in either.
    precision = "fp16" if amp == "auto" and chosen.type == "cuda" else choose_precision(amp, chosen)
    with naming_memory_errors(chosen):
        network = TorchNetwork(model, chosen, precision)
        if warming:
            warming.result()
    return network


def checked_sizes(network: Network, imgsz: int | None, batch: int | None = None) -> tuple[int, int]:
    """The image size and the batch size to use: the user's, within the limits of training, or else the defaults."""
    imgsz = (network.imgsz or DEFAULT_IMGSZ) if imgsz is None else imgsz
    sizes = _Sizes.parse({"imgsz": imgsz, "batch": batch})
    return sizes.imgsz, sizes.batch or default_batch(network.device, sizes.imgsz)


def _warm_up(device: torch.device) -> None:
    """Start CUDA, cuDNN and cuBLAS, which can be done while the weights are read."""
    x = torch.zeros(8, 8, 3, 3, device=device)
    torch.conv2d(x, x)
    torch.mm(x[0, 0], x[0, 0])


def _open_exported(path: Path, device: str | int, act: str | None) -> Network:
    if act:
        raise DetlabError(f"{path}: an exported file's activations are fixed. Give --act the weights behind it.")
    if str(device).lower() not in ("auto", "cpu"):
        raise DetlabError(f"{path}: detlab runs exported files on the CPU. Leave --device {device} out.")
    from detlab.deploy.runtime import open_exported

    return open_exported(path)

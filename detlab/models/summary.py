"""A detector's layers, shapes, parameters and FLOPs, counted without running it on real tensors."""

import copy
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detlab.cfg.yaml_files import write_yaml
from detlab.models.catalogue import WEIGHT_SUFFIXES, load_spec
from detlab.models.detector import Detector
from detlab.models.plugins import load_plugins
from detlab.models.weights import load_weights
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic, refuse_foreign
from detlab.utils.remote_files import local_file

MAX_IMGSZ = 8192


@dataclass(frozen=True)
class LayerSummary:
    index: int
    region: str
    name: str | None
    block: str
    inputs: tuple[int, ...]  # -1 is the image
    shape: tuple[int, int, int] | None  # channels, height and width; the head has none
    parameters: int
    activations: dict[str, str]  # by site


@dataclass(frozen=True)
class Summary:
    model: str
    classes: int
    imgsz: int
    parameters: int  # trainable, unfused
    gflops: float  # of one image's convolutions and matrix products; a multiply-add counts two
    sites: dict[str, int]  # by activation name
    layers: list[LayerSummary]


def inspect_model(
    model: str | Path,
    *,
    scale: str | None = None,
    act: str | None = None,
    nc: int | None = None,
    imgsz: int = 640,
    save: Path | None = None,
) -> Summary:
    """Summarise a shipped name, a model YAML or a checkpoint. `save` is a file for its resolved YAML."""
    load_plugins()
    file = local_file(model)
    holds_weights = file.suffix.lower() in WEIGHT_SUFFIXES
    if holds_weights and scale:
        raise DetlabError(f"{model}: the network in a weights file has one size only. Leave out --scale.")
    if save and (save.suffix.lower() not in (".yaml", ".yml") or save.resolve() == file.resolve()):
        raise DetlabError(f"--save {save}: give a .yaml file other than the model's own.")
    spec = (load_weights(file).spec if holds_weights else load_spec(model, scale)).changed(act=act, classes=nc)
    summary = summarise(Detector(spec.without_downloads()), imgsz)
    if save:
        refuse_foreign(save, lambda content: content == _signed(content.partition(b"\n")[2]))
        with atomic(save) as temporary:
            write_yaml(temporary, spec.to_document())
            temporary.write_bytes(_signed(temporary.read_bytes()))
    return summary


def _signed(text: bytes) -> bytes:
    """Put a comment first whose checksum tells later whether the user has edited the file."""
    return b"# Written by `detlab model --save` (checksum %08x). You may edit it.\n%b" % (zlib.crc32(text), text)


def summarise(model: Detector, imgsz: int = 640) -> Summary:
    """Summarise a detector at `imgsz`, rounded up to a multiple of the model's stride."""
    if not 1 <= imgsz <= MAX_IMGSZ:
        raise DetlabError(f"--imgsz is {imgsz}. Give a side of 1 to {MAX_IMGSZ} pixels.")
    imgsz += -imgsz % model.stride

    activations = model.site_activations()
    layers = []
    for layer, module, feature in zip(model.spec.layers, model.model, model.features, strict=True):
        side = round(imgsz / feature.stride)
        shape = None if layer.region == "head" else (feature.channels, side, side)
        inside = {site: name for site, name in activations.items() if site.split(".")[1] == str(layer.index)}
        place = layer.index, layer.region, layer.name, layer.block, layer.inputs
        layers.append(LayerSummary(*place, shape, count_parameters(module), inside))

    sites = Counter(site.activation.name for site in model.sites().values())
    gflops = _count_flops(model, imgsz) / 1e9
    return Summary(model.spec.source, model.spec.classes, imgsz, count_parameters(model), gflops, dict(sites), layers)


def _count_flops(model: Detector, imgsz: int) -> int:
    shapes_only = copy.deepcopy(model).to("meta").eval()
    for site in shapes_only.sites().values():
        if not count_parameters(site):  # it has nothing to count, and a user's own may need values
            site.function = nn.Identity()
    try:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            shapes_only(torch.empty(1, 3, imgsz, imgsz, device="meta"))
    except Exception as error:
        raise DetlabError(
            f"{model.spec.source}: its work cannot be counted at {imgsz} px: {error}. Your own blocks and activations "
            "must keep their tensors as parameters or buffers, and not read their values into Python."
        ) from error
    return counter.get_total_flops()


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

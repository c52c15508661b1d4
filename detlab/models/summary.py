"""A detector's layers, shapes, parameters and work, counted without any arithmetic."""

import copy
from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detlab.models.detector import Detector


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


def summarise(model: Detector, imgsz: int = 640) -> Summary:
    """`imgsz` is rounded up to a multiple of the model's stride."""
    imgsz += -imgsz % model.stride
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        copy.deepcopy(model).to("meta").eval()(torch.empty(1, 3, imgsz, imgsz, device="meta"))

    activations = model.site_activations()
    layers = []
    for layer, module, feature in zip(model.spec.layers, model.model, model.features, strict=True):
        side = round(imgsz / feature.stride)
        shape = None if layer.region == "head" else (feature.channels, side, side)
        inside = {site: name for site, name in activations.items() if site.startswith(f"model.{layer.index}.")}
        place = layer.index, layer.region, layer.name, layer.block, layer.inputs
        layers.append(LayerSummary(*place, shape, count_parameters(module), inside))

    sites = Counter(site.activation.name for site in model.sites().values())
    gflops = counter.get_total_flops() / 1e9
    return Summary(model.spec.source, model.spec.classes, imgsz, count_parameters(model), gflops, dict(sites), layers)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

"""What one layer loses under another activation, and what that saves on the target."""

import copy
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detlab.deploy.alignment import align, measure
from detlab.deploy.distillation import detection_errors
from detlab.deploy.pricing import TargetCost
from detlab.models.detector import Detector
from detlab.models.sites import parse_activation
from detlab.utils.seeding import torch_seeded

Choices = Mapping[int, str]  # an activation for each layer that changes


@dataclass(frozen=True)
class LayerChange:
    layer: int
    act: str
    error: float  # of the detections against the original's, after alignment
    saving: float  # as a share of the original's cost


def as_rules(choices: Choices) -> str:
    """Write the choices as `--act` takes them."""
    return ",".join(f"model.{layer}={act}" for layer, act in sorted(choices.items()))


def changeable_layers(model: Detector, act: str) -> list[int]:
    wanted = parse_activation(act)
    return sorted({_layer_of(name) for name, site in model.sites().items() if site.activation != wanted})


class Mixer:
    """Makes aligned mixes of one model. The layers before the first change do not run again."""

    @torch.no_grad()
    def __init__(self, original: Detector, images: Tensor) -> None:
        self.original, self.images = copy.deepcopy(original).to(images.device).eval(), images
        self.outputs: list[Any] = []  # of each layer
        self.values = Counter[int]()  # that each layer's activations take
        with ExitStack() as hooks:
            for layer in self.original.model:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, y: self.outputs.append(y)))
            for name, site in self.original.sites().items():
                hooks.enter_context(site.register_forward_hook(partial(self._count, _layer_of(name))))
            self.statistics = measure(self.original, images)

    def _count(self, layer: int, site: nn.Module, inputs: object, output: Tensor) -> None:
        self.values[layer] += output.numel()

    @torch.no_grad()
    def aligned(self, choices: Choices) -> tuple[Detector, float]:
        """Return the mix, on the CPU, and how far its detections are from the original's.

        Both parts of that error are squares, so that the errors of several layers roughly add up.
        """
        model, original = copy.deepcopy(self.original), self.original
        model.spec = model.spec.changed(act=as_rules(choices))
        for name, site in model.sites().items():
            if (act := choices.get(_layer_of(name))) and (wanted := parse_activation(act)) != site.activation:
                with torch_seeded(0, name):
                    site.fill(wanted)
        layers = model.to(self.images.device).eval().model
        model.model = nn.ModuleList([*map(_Replay, self.outputs[: min(choices)]), *layers[min(choices) :]])
        predictions = align(model, original, self.images, self.statistics)
        model.model = layers
        scores, boxes = detection_errors(*model.decode(predictions), *original.decode(self.outputs[-1])).tolist()
        return model.cpu(), scores + boxes**2

    def savings(self, layers: list[int], before: TargetCost, after: TargetCost) -> dict[int, float]:
        """Share out what changing all the `layers` saves.

        Vela gives each layer's cycles. A clock cannot tell one layer from noise, so there its values count.
        """
        shares = {layer: before.cycles_by_layer.get(layer, 0) - after.cycles_by_layer.get(layer, 0) for layer in layers}
        if not sum(shares.values()):
            shares = {layer: self.values[layer] for layer in layers}
        return {layer: (1 - after.value / before.value) * shares[layer] / sum(shares.values()) for layer in layers}


class _Replay(nn.Module):
    def __init__(self, output: Any) -> None:
        super().__init__()
        self.output = output

    def forward(self, _: Any) -> Any:
        return self.output


def _layer_of(site: str) -> int:
    return int(site.split(".")[1])

"""A model's parameters and BatchNorm statistics as views of one buffer, so that an update is a few large operations."""

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor, nn

from detlab.models.detector import Detector

Kind = Literal["hidden", "output", "bias", "gain"]
ALIGNMENT = 64  # elements: GPU kernels want each tensor to start on a round address


@dataclass(frozen=True, eq=False)
class ParameterGroup:
    """Parameters that an optimizer treats alike, with their optimizer state. All four tensors are flat views."""

    kind: Kind  # weights inside the network or at its outputs; biases; or those of normalisation and activations
    lr_scale: float
    shapes: list[torch.Size]
    weights: Tensor
    gradients: Tensor
    exp_avg: Tensor  # the momentum, or Adam's first moment
    exp_avg_sq: Tensor  # Adam's second moment

    def matrices(self, flat: Tensor) -> list[Tensor]:
        """Return views [count, outputs, rest] of a tensor like `weights`, with the matrices of one shape stacked."""
        stacks, start = [], 0
        for (rows, size), same in groupby(self.shapes, lambda shape: (shape[0], shape.numel())):
            count = len(list(same))
            stacks.append(flat[start : start + count * _room(size)].view(count, -1)[:, :size].unflatten(1, (rows, -1)))
            start += count * _room(size)
        return stacks


class FlatModel:
    """Turns a model's trainable parameters and running statistics into views of `values`, channels last.

    `class_branch_lr` scales the learning rate of the layers that serve the class scores alone, and
    `pretrained_lr` that of the pretrained layers.
    """

    def __init__(self, model: Detector, class_branch_lr: float = 1, pretrained_lr: float = 1) -> None:
        model.to(memory_format=torch.channels_last)
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        roles = _roles(model, trainable, class_branch_lr, pretrained_lr)
        names = sorted(trainable, key=lambda name: (roles[name], trainable[name].shape[:1], trainable[name].numel()))
        self.parameters = [trainable[name] for name in names]
        self._tensors: dict[str, Tensor] = dict(zip(names, self.parameters, strict=True))
        self._tensors |= {name: buffer for name, buffer in model.named_buffers() if ".running_" in name}

        self.values = self.parameters[0].new_zeros(sum(_room(tensor.numel()) for tensor in self._tensors.values()))
        for name, view in self.views(self.values).items():
            self._tensors[name].data = view.copy_(self._tensors[name].detach())
        size = sum(_room(parameter.numel()) for parameter in self.parameters)
        self.weights, self.statistics = self.values[:size], self.values[size:]
        self.gradients, self.exp_avg, self.exp_avg_sq = (torch.zeros_like(self.weights) for _ in range(3))
        self.parameter_gradients = list(self.views(self.gradients).values())

        self.groups: list[ParameterGroup] = []
        start, buffers = 0, (self.weights, self.gradients, self.exp_avg, self.exp_avg_sq)
        for role, members in groupby(names, roles.__getitem__):
            shapes = [trainable[name].shape for name in members]
            part = slice(start, start := start + sum(_room(shape.numel()) for shape in shapes))
            self.groups.append(ParameterGroup(*role, shapes, *(buffer[part] for buffer in buffers)))

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return the parts of a tensor like `values` or `weights`, by their names in the model."""
        views, start = {}, 0
        for name, tensor in self._tensors.items():
            if start < len(flat):
                views[name] = flat[start:].as_strided(tensor.shape, tensor.stride())
            start += _room(tensor.numel())
        return views


def _roles(
    model: Detector, parameters: dict[str, nn.Parameter], class_branch_lr: float, pretrained_lr: float
) -> dict[str, tuple[Kind, float]]:
    def within(modules: list[nn.Module]) -> set[int]:
        return {id(parameter) for module in modules for parameter in module.parameters()}

    in_sites, outputs = within(list(model.sites().values())), within(model.head.outputs())
    lr_scales = dict.fromkeys(within(model.head.class_branches()), class_branch_lr)
    lr_scales |= dict.fromkeys(within(model.pretrained_modules()), pretrained_lr)

    def kind(name: str, parameter: nn.Parameter) -> Kind:
        if id(parameter) not in in_sites and name.endswith(".bias"):
            return "bias"
        if id(parameter) not in in_sites and name.endswith(".weight") and parameter.dim() > 1:
            return "output" if id(parameter) in outputs else "hidden"
        return "gain"

    return {name: (kind(name, parameter), lr_scales.get(id(parameter), 1)) for name, parameter in parameters.items()}


def _room(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT

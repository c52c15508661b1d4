"""Activation sites, and the text that chooses what runs at each: `silu,backbone=relu,model.22.*=hardswish`."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from detlab.models.activations import ACTIVATIONS
from detlab.models.choices import parse_call
from detlab.models.registry import SUPPLIED, bind, call, parameters_of
from detlab.utils.errors import DetlabError

FUNCTIONS = ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "hardswish")  # that belong in sites


@dataclass(frozen=True)
class Activation:
    """A registered name with all of its arguments."""

    name: str
    arguments: Mapping[str, Any]

    def __str__(self) -> str:
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{self.name}({arguments})" if arguments else self.name

    def build(self, channels: int) -> nn.Module:
        """Build a new module. A copy is tried on a small map, so that a fault in a user's code is named here."""
        try:
            module = call(ACTIVATIONS[self.name], self.arguments, channels=channels)
            if not isinstance(module, nn.Module):
                raise TypeError(f"it must give an nn.Module, not {type(module).__name__}")
            x = torch.zeros(2, channels, 8, 8)
            with torch.no_grad():
                y = copy.deepcopy(module)(x)
            if not (isinstance(y, Tensor) and y.shape == x.shape):
                raise TypeError("it must give a tensor of its input's shape")
        except Exception as error:
            raise DetlabError(
                f"The activation {self} fails on a [B, {channels}, H, W] input: {type(error).__name__}: {error}. "
                "Mend its code or its arguments."
            ) from error
        return module


@dataclass(frozen=True)
class Rule:
    """An activation for the sites in `target`, which is a region, a layer's name, or a pattern over site names."""

    target: str
    activation: Activation

    def __str__(self) -> str:
        return str(self.activation) if self.target == "*" else f"{self.target}={self.activation}"


class Site(nn.Module):
    """A place in a network where the chosen activation runs. The detector fills it once it has a name."""

    activation: Activation

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        self.native = Activation("silu", {})  # what runs where no rule chooses
        self.function: nn.Module = nn.Identity()

    def fill(self, activation: Activation) -> None:
        self.activation = activation
        self.function = activation.build(self.channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


ActivationFactory = Callable[[int], nn.Module]
"""What each block is handed: called with a channel count, it gives the module for one site."""


def parse_rules(text: str) -> tuple[Rule, ...]:
    """Parse a comma-separated list of rules. Where several match a site, the last wins."""
    rules = []
    for item in _items(text):
        targeted = re.fullmatch(r"([^=(]*)=(.*)", item, re.DOTALL)
        target, activation = targeted.groups() if targeted else ("*", item)
        rules.append(Rule(target.strip(), parse_activation(activation)))
    if not rules:
        raise DetlabError("The activation is empty. Give a name, such as silu; `detlab activations` lists them.")
    return tuple(rules)


def parse_activation(text: str) -> Activation:
    """Read `hardswish`, `leaky_relu(0.2)` or `nn.LeakyReLU(0.1)`."""
    written, positional, keywords = parse_call(text, "activation", example="leaky_relu(0.2)")
    spelling, from_torch = re.subn(r"^(torch\.)?nn\.(modules\.activation\.)?", "", written)
    name = _find(spelling, bool(from_torch))
    if from_torch:
        keywords.pop("inplace", None)
        positional = [value for value in positional if not isinstance(value, bool)]  # also `inplace`
        if name == "prelu":  # torch's first argument is the channel count
            positional, _ = positional[1:], keywords.pop("num_parameters", None)
        if name == "leaky_relu" and not positional:
            keywords.setdefault("negative_slope", nn.LeakyReLU().negative_slope)
    return Activation(name, bind(name, ACTIVATIONS[name], positional, keywords))


def activation_of(class_name: str, attributes: Mapping[str, Any]) -> Activation:
    """Identify the activation of another library's module, from its class's name and its attributes."""
    name = _find(class_name, from_torch=True)
    settings = parameters_of(ACTIVATIONS[name]).keys() - SUPPLIED
    keywords = {
        key: value for key, value in attributes.items() if key in settings and isinstance(value, float | int | str)
    }
    return Activation(name, bind(name, ACTIVATIONS[name], (), keywords))


def _find(spelling: str, from_torch: bool) -> str:
    """Find an activation's registered name. A bare `selu` is not PyTorch's, as weights may mean a plug-in by it."""
    torchs = ACTIVATIONS.name_of(f"torch_{spelling}")
    if ACTIVATIONS.name_of(spelling) or not torchs:
        return ACTIVATIONS.find(spelling)
    if not from_torch:
        raise DetlabError(
            f"Unknown activation '{spelling}'. Write {torchs} for PyTorch's, or load your own with --plugin FILE.py."
        )
    return torchs


def _items(text: str) -> list[str]:
    """Split `text` at the commas that are outside all parentheses."""
    items, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += character
    return [item for item in items if item.strip()]

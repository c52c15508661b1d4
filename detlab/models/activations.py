"""The activation registry, and the activations that come with it. Each one's docstring is its printed definition.

The papers, by arXiv number: Swish 1710.05941, Hardswish 1905.02244, ELU 1511.07289, GELU 1606.08415, Mish 1908.08681,
PReLU 1502.01852, FReLU 2007.11824 and ACON 2009.04759.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from pydantic import FiniteFloat
from torch import Tensor, nn

from detlab.models.blocks.registry import Kernel
from detlab.models.registry import Factory, Registry, parameters_of

ACTIVATIONS = Registry("activation")
Registered = TypeVar("Registered", bound=Factory)
TORCH_ONLY = (  # the rest of torch.nn's activations that keep their input's shape
    *(nn.CELU, nn.Hardshrink, nn.Hardsigmoid, nn.Hardtanh, nn.LogSigmoid, nn.LogSoftmax, nn.RReLU, nn.SELU),
    *(nn.Softmax, nn.Softmax2d, nn.Softmin, nn.Softplus, nn.Softshrink, nn.Softsign, nn.Tanhshrink, nn.Threshold),
)


def register_activation(name: str, *aliases: str) -> Callable[[Registered], Registered]:
    """Make an activation available to `--act` and model files under `name`.

    Give it an `nn.Module` or its class, a function that returns a module, or a function of a tensor `x`. Each site
    gets its own module. A class or module-returning function with a parameter called `channels` is told the site's
    channel count; the other parameters are the user's to set, as in `--act "name(0.5)"`.
    """
    ACTIVATIONS.check_names(name, *aliases)

    def register(definition: Registered) -> Registered:
        ACTIVATIONS.add(_as_factory(definition), name, *aliases)
        return definition

    return register


class Elementwise(nn.Module):
    """Wrap a function of a tensor as a module."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _as_factory(definition: Factory) -> Factory:
    if isinstance(definition, nn.Module):
        return lambda: copy.deepcopy(definition)
    if inspect.isbuiltin(definition):  # as torch.sin, which has no signature to read
        return lambda: Elementwise(definition)
    parameters = list(parameters_of(definition).values())
    if inspect.isclass(definition) or not parameters or not _is_input(parameters[0]):
        return definition

    @functools.wraps(definition)
    def factory(**arguments: Any) -> nn.Module:
        return Elementwise(functools.partial(definition, **arguments))

    factory.__signature__ = inspect.Signature(parameters[1:])  # type: ignore[attr-defined]
    return factory


def _is_input(parameter: inspect.Parameter) -> bool:
    """Tell whether a function's first parameter is the tensor, and not a setting of the module that it returns."""
    is_setting = parameter.default is not parameter.empty or parameter.annotation in (int, float, bool, str)
    return parameter.name != "channels" and not is_setting


@register_activation("silu", "swish")
def silu() -> nn.Module:
    """x·σ(x), also called Swish"""
    return nn.SiLU()


@register_activation("leaky_relu")
def leaky_relu(negative_slope: FiniteFloat = 0.1) -> nn.Module:
    """x above zero, negative_slope·x below"""
    return nn.LeakyReLU(negative_slope)


@register_activation("hardswish", "hswish")
def hardswish() -> nn.Module:
    """x·ReLU6(x + 3)/6"""
    return nn.Hardswish()


@register_activation("relu")
def relu() -> nn.Module:
    """max(x, 0)"""
    return nn.ReLU()


@register_activation("relu6")
def relu6() -> nn.Module:
    """min(max(x, 0), 6)"""
    return nn.ReLU6()


@register_activation("elu")
def elu(alpha: FiniteFloat = 1.0) -> nn.Module:
    """x above zero, alpha·(exp(x) − 1) below"""
    return nn.ELU(alpha)


@register_activation("gelu")
def gelu(approximate: Literal["none", "tanh"] = "none") -> nn.Module:
    """x·Φ(x), with Φ the normal distribution function"""
    return nn.GELU(approximate)


@register_activation("quick_gelu")
def quick_gelu() -> nn.Module:
    """x·σ(1.702x)"""
    return SwishBeta(channels=1, beta=1.702)


@register_activation("mish")
def mish() -> nn.Module:
    """x·tanh(softplus(x))"""
    return nn.Mish()


@register_activation("sigmoid")
def sigmoid() -> nn.Module:
    """σ(x) = 1/(1 + exp(−x))"""
    return nn.Sigmoid()


@register_activation("tanh")
def tanh() -> nn.Module:
    """tanh(x)"""
    return nn.Tanh()


@register_activation("identity")
def identity() -> nn.Module:
    """x"""
    return nn.Identity()


@register_activation("swish_beta")
class SwishBeta(nn.Module):
    """x·σ(beta·x); beta is fixed, or learnt for each channel"""

    def __init__(self, channels: int, beta: FiniteFloat = 1.0, learnable: bool = False) -> None:
        super().__init__()
        self.beta = _per_channel(channels, beta) if learnable else beta

    def forward(self, x: Tensor) -> Tensor:
        beta = self.beta.to(x.dtype) if isinstance(self.beta, Tensor) else self.beta
        return x * torch.sigmoid(beta * x)


@register_activation("prelu")
def prelu(channels: int, init: FiniteFloat = 0.25) -> nn.Module:
    """LeakyReLU with a slope learnt for each channel"""
    return nn.PReLU(channels, init)


@register_activation("frelu")
class FReLU(nn.Module):
    """max(x, BatchNorm(depthwise convolution of x))"""

    def __init__(self, channels: int, kernel: Kernel = 3) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, kernel, padding="same", groups=channels, bias=False)
        self.bn = nn.BatchNorm2d(channels, eps=0.001)

    def forward(self, x: Tensor) -> Tensor:
        return torch.maximum(x, self.bn(self.conv(x)))


@register_activation("acon_c")
class AconC(nn.Module):
    """d·σ(beta·d) + p2·x with d = (p1 − p2)·x, learnt for each channel; starts as SiLU"""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.p1 = _per_channel(channels, 1.0)
        self.p2 = _per_channel(channels, 0.0)
        self.beta = _per_channel(channels, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        gap = (self.p1 - self.p2).to(x.dtype) * x
        return gap * torch.sigmoid(self.beta.to(x.dtype) * gap) + self.p2.to(x.dtype) * x


def _torch_factory(kind: type[nn.Module]) -> Factory:
    def factory(**arguments: Any) -> nn.Module:
        return kind(**arguments)

    settings = [parameter for name, parameter in parameters_of(kind).items() if name != "inplace"]
    factory.__signature__ = inspect.Signature(settings)  # type: ignore[attr-defined]
    factory.__qualname__, factory.__doc__ = kind.__name__, f"PyTorch's nn.{kind.__name__}"
    return factory


ACTIVATIONS.fallbacks |= {f"torch_{kind.__name__.lower()}": _torch_factory(kind) for kind in TORCH_ONLY}


def _per_channel(channels: int, value: float) -> nn.Parameter:
    return nn.Parameter(torch.full((channels, 1, 1), float(value)))

"""Backbones from timm, with their activations made into sites."""

import logging
from collections import defaultdict
from contextlib import ExitStack
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from detlab.models.blocks.registry import register_block
from detlab.models.sites import FUNCTIONS, Activation, ActivationFactory, Site, activation_of
from detlab.utils.errors import DetlabError, suggest

ModelName = Annotated[str, Field(pattern=r"^[\w.-]+$")]  # not `hf-hub:…`, which would download without being asked
ACTIVATION_MODULES = ("torch.nn.modules.activation", "timm.layers.activations")
NOT_SITES = ("sigmoid", "softmax", "attention")  # gates and attention, which also live there


@register_block("Timm")
class Timm(nn.Module):
    """The feature maps of a timm model, for `Level` layers to pick from. It normalises the image as timm says."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, model: ModelName, pretrained: bool = False, *, activation: ActivationFactory) -> None:
        super().__init__()
        self.name, self.pretrained = model, pretrained
        self.body = _create(model, pretrained=False)
        self.register_buffer("mean", torch.tensor(self.body.pretrained_cfg["mean"])[:, None, None])
        self.register_buffer("deviation", torch.tensor(self.body.pretrained_cfg["std"])[:, None, None])
        self.output = list(zip(self.body.feature_info.channels(), self.body.feature_info.reduction(), strict=True))

        for name, (channels, channels_last) in _Tracer().sites_of(self.body).items():
            original, site = self.body.get_submodule(name), activation(channels)
            if isinstance(site, Site):
                site.native = _native(original)
            replacement = ChannelsLast(site) if channels_last else site
            for hook in original._forward_hooks.values():  # by which timm collects some models' feature maps
                replacement.register_forward_hook(hook)
            self.body.set_submodule(name, replacement)

    def reset_parameters(self) -> None:
        """Restore timm's own initial weights, or its pretrained ones."""
        self.body.load_state_dict(_create(self.name, self.pretrained).state_dict(), strict=False)  # less PReLU's slopes

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.body((images - self.mean) / self.deviation)


class ChannelsLast(nn.Module):
    """Runs a site, which takes [B, C, H, W], on the [B, ..., C] of a linear layer."""

    def __init__(self, act: nn.Module) -> None:
        super().__init__()
        self.act = act

    def forward(self, x: Tensor) -> Tensor:
        grid = x if x.ndim == 4 else x.reshape(len(x), -1, 1, x.shape[-1])
        return self.act(grid.movedim(-1, 1)).movedim(1, -1).reshape(x.shape)


def _create(name: str, pretrained: bool) -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise DetlabError("it needs timm; run pip install 'detlab[backbones]'.") from error
    if not timm.is_model(name):
        nearest = suggest(name, timm.list_models()).partition("Choices")[0]
        raise DetlabError(f"timm has no model '{name}'. `timm.list_models()` lists them. {nearest}".strip())
    builder = logging.getLogger("timm.models._builder")  # which would warn that the classifier's weights are left over
    was_disabled, builder.disabled = builder.disabled, True
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True)
    except Exception as error:  # the hub's client alone has a dozen kinds
        remedy = " Check the connection, or set `pretrained: false`." if pretrained else ""
        raise DetlabError(f"timm cannot make '{name}': {error}{remedy}") from error
    finally:
        builder.disabled = was_disabled


def _is_activation(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__module__.startswith(ACTIVATION_MODULES) and not any(w in kind.__name__.lower() for w in NOT_SITES)


def _native(module: nn.Module) -> Activation:
    name = type(module).__name__
    return activation_of("GELU", {"approximate": "tanh"}) if name == "GELUTanh" else activation_of(name, vars(module))


class _Tracer(TorchFunctionMode):
    """Finds a model's activations by running it, and refuses a model with one that no site could replace."""

    def __init__(self) -> None:
        super().__init__()
        self.uses: dict[nn.Module, set[tuple[int, bool]]] = defaultdict(set)
        self.after_linear = self.inside_activation = False

    def sites_of(self, body: nn.Module) -> dict[str, tuple[int, bool]]:
        """Return each activation's channel count, and whether its channels come last, as after a linear layer."""
        found = {name: module for name, module in body.named_modules() if _is_activation(module)}
        with ExitStack() as hooks, torch.no_grad(), self:
            for module in found.values():
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave))
            body.eval()(torch.zeros(1, 3, 64, 64))
        body.train()
        for name, module in found.items():
            if len(self.uses[module]) > 1:
                raise DetlabError(f"its activation {name} serves several widths, so it cannot be a site. Use another.")
        return {name: self.uses[module].pop() for name, module in found.items() if self.uses[module]}

    def _enter(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.inside_activation = True
        self.uses[module].add((inputs[0].shape[-1 if self.after_linear else 1], self.after_linear))

    def _leave(self, *_: Any) -> None:
        self.inside_activation = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.rstrip("_")
        if name in ("linear", "conv2d"):
            self.after_linear = name == "linear"
        elif name in FUNCTIONS and not self.inside_activation:
            raise DetlabError(f"its code calls {name} directly, where no other activation could go. Use another model.")
        return function(*args, **(kwargs or {}))

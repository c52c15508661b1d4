"""Backbones from timm, with their activations made into sites."""

from collections import defaultdict
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from detlab.models.blocks.registry import register_block
from detlab.models.sites import ActivationFactory, Site, activation_of
from detlab.utils.errors import DetlabError, suggest

ModelName = Annotated[str, Field(pattern=r"^[\w.-]+$")]  # not `hf-hub:…`, which would download without being asked
ACTIVATION_CLASSES = {  # of torch and timm. Sigmoid and Hardsigmoid are gates, and stay as they are.
    *("ReLU", "ReLU6", "LeakyReLU", "PReLU", "ELU", "GELU", "QuickGELU"),
    *("SiLU", "Swish", "Mish", "Hardswish", "HardSwish"),
}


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

        for name, (channels, channels_last) in _trace_activations(self.body).items():
            site = activation(channels)
            if isinstance(site, Site):
                original = self.body.get_submodule(name)
                site.native = activation_of(type(original).__name__, vars(original))
            self.body.set_submodule(name, ChannelsLast(site) if channels_last else site)

    def reset_parameters(self) -> None:
        """timm's own initial weights, or its pretrained ones."""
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
        raise DetlabError(f"timm has no model '{name}'. {nearest}`timm.list_models()` lists them.")
    try:
        return timm.create_model(name, pretrained=pretrained, features_only=True)
    except Exception as error:  # the hub's client alone has a dozen kinds
        remedy = " Check the connection, or set `pretrained: false`." if pretrained else ""
        raise DetlabError(f"timm cannot make '{name}': {error}{remedy}") from error


def _trace_activations(body: Any) -> dict[str, tuple[int, bool]]:
    """The channel count of each activation that runs, and whether its channels come last, as after a linear layer."""
    seen: dict[str, set[tuple[int, bool]]] = defaultdict(set)
    names = {module: name for name, module in body.named_modules()}
    after_linear = False

    def note(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        nonlocal after_linear
        if isinstance(module, nn.Linear | nn.Conv2d):
            after_linear = isinstance(module, nn.Linear)
        elif type(module).__name__ in ACTIVATION_CLASSES:
            seen[names[module]].add((inputs[0].shape[-1 if after_linear else 1], after_linear))

    hooks = [module.register_forward_pre_hook(note) for module in names]
    with torch.no_grad():
        body.eval()(torch.zeros(1, 3, 64, 64))
    body.train()
    for hook in hooks:
        hook.remove()
    for name, uses in seen.items():
        if len(uses) > 1:
            raise DetlabError(
                f"its activation {name} serves several widths, so it cannot be a site. Use another model."
            )
    return {name: uses.pop() for name, uses in seen.items()}

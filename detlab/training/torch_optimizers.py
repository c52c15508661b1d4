"""Users' own optimizers: any `torch.optim.Optimizer`, under detlab's schedule and in its checkpoints."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from detlab.cfg.settings import ResolvedSettings, Settings
from detlab.models.blocks.registry import Registered
from detlab.models.choices import parse_choice
from detlab.models.registry import Registry, parameters_of
from detlab.training.flat import FlatModel, ParameterGroup
from detlab.training.optimizers import OPTIMIZERS, Update
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import torch_seeded

OPTIMIZER_REGISTRY = Registry("optimizer")
for _name, _shipped in OPTIMIZERS.items():
    OPTIMIZER_REGISTRY.add(_shipped.update, _name)
SCHEDULED = "lr", "weight_decay", "momentum"


def register_optimizer(name: str) -> Callable[[Registered], Registered]:
    """Make a `torch.optim.Optimizer` class, or a function that returns an optimizer, available as `optimizer=name`.

    It is called with the parameter groups. The settings `lr`, `weight_decay` and `momentum` are written into those,
    and `auto` is the optimizer's own default. Its other arguments are the user's to set, as in `name(eps=1e-6)`.
    """
    OPTIMIZER_REGISTRY.check_names(name)

    def register(factory: Registered) -> Registered:
        if not callable(factory):
            raise DetlabError(f"Register the class of the optimizer '{name}', and not an instance of it.")
        OPTIMIZER_REGISTRY.add(factory, name)
        return factory

    return register


class TorchOptimizer:
    """Updates a flat model as an `Optimizer` does, but reads its numbers back to the host, so it fits no CUDA graph.

    The user's code sees contiguous tensors of its own, so it may `view` them, or replace their `data`.
    """

    def __init__(self, flat: FlatModel, settings: ResolvedSettings) -> None:
        self.flat, self.parameters = flat, [nn.Parameter(each.detach().contiguous()) for each in flat.parameters]
        rest = iter(self.parameters)
        groups = [{"params": [next(rest) for _ in group.shapes], "kind": group.kind} for group in flat.groups]
        self.optimizer = _build(settings, groups)

    def update(self, group: ParameterGroup, lr: Tensor, update: Update) -> None:
        """Set a group's hyperparameters, and after the last group's, take the step."""
        options, momentum = self.optimizer.param_groups[self.flat.groups.index(group)], update.momentum.item()
        options.update(lr=lr.item(), weight_decay=update.weight_decay(group))
        if "betas" in options:
            options["betas"] = momentum, *options["betas"][1:]
        elif "momentum" in options:
            options["momentum"] = momentum
        if group is self.flat.groups[-1] and update.applied:
            for own, weights, gradient in zip(
                self.parameters, self.flat.parameters, self.flat.parameter_gradients, strict=True
            ):
                own.data, own.grad = weights.detach().contiguous(), gradient.contiguous()
            self.optimizer.step()
            for own, weights in zip(self.parameters, self.flat.parameters, strict=True):
                weights.copy_(own)


def packed_state(optimizer: torch.optim.Optimizer) -> Tensor:
    """Return an optimizer's state dict, which nests tensors and plain values, as one tensor of bytes."""
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def load_packed_state(optimizer: torch.optim.Optimizer, packed: Tensor) -> None:
    optimizer.load_state_dict(torch.load(io.BytesIO(packed.numpy().tobytes()), "cpu", weights_only=True))


def own_defaults(settings: Settings) -> dict[str, Any]:
    """Return what `auto` stands for with a user's optimizer. It is tried out, so that a fault is named here."""
    name, positional, keywords = parse_choice(settings.optimizer, OPTIMIZER_REGISTRY)
    if name in OPTIMIZERS or positional:
        raise DetlabError(f"Write the optimizer as {name if name in OPTIMIZERS else f'{name}(argument=value)'}.")
    for key in keywords.keys() & SCHEDULED:
        raise DetlabError(f"{key} follows the schedule. Give it as --set {key}=VALUE, and not to {name}.")
    parameters = [nn.Parameter(torch.ones(shape)) for shape in [(4, 4, 3, 3), (4,)]]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    try:
        with torch_seeded("trial"):
            trial = _build(settings, [{"params": parameters, "kind": "hidden"}])
            (options,) = trial.param_groups
            found = {key: options.get(key) for key in SCHEDULED} | {"lr": float(options["lr"])}
            trial.step()
            load_packed_state(trial, packed_state(trial))
    except Exception as error:
        raise DetlabError(
            f"The optimizer {name} fails on a trial step: {type(error).__name__}: {error}. Mend its code or its "
            "arguments. It must take parameter groups and keep them, have a default `lr` unless --lr is given, "
            "step without a closure, and hold only tensors and plain values in its state."
        ) from error
    if "betas" in options:
        found["momentum"] = options["betas"][0]
    for key in (key for key in SCHEDULED if found[key] is None and getattr(settings, key) not in (0, "auto")):
        raise DetlabError(f"The optimizer {name} has no {key}, so it would ignore that setting. Set {key}=auto.")
    return {key: float(value or 0) for key, value in found.items()}


def _build(settings: Settings, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    name, _, keywords = parse_choice(settings.optimizer, OPTIMIZER_REGISTRY)
    factory = OPTIMIZER_REGISTRY[name]
    given = {key: getattr(settings, key) for key in SCHEDULED if key in parameters_of(factory)}
    return factory(groups, **keywords, **{key: value for key, value in given.items() if value != "auto"})

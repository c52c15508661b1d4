"""The registered activations: what each is, its curve and its derivative."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from detlab.models.activations import ACTIVATIONS
from detlab.models.plugins import load_plugins
from detlab.models.registry import SUPPLIED, parameters_of
from detlab.models.sites import Activation, parse_activation
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic, refuse_foreign
from detlab.utils.seeding import torch_seeded

PLOT_MARK = "detlab activations --plot"  # in the metadata of a plot, which may therefore be replaced


@dataclass(frozen=True)
class Description:
    name: str
    arguments: dict[str, object]  # with their defaults, where those are numbers or text
    definition: str


@dataclass(frozen=True)
class ActivationList:
    activations: list[Description]
    plot: Path | None


def list_activations(texts: Sequence[str] = (), *, plot: Path | None = None) -> ActivationList:
    """List the activations that `texts` name, or all that are registered. `plot` is a file for their curves."""
    load_plugins()
    if plot:
        plot_curves(plot, texts)
    chosen = [describe(activation.name, activation.arguments) for activation in map(parse_activation, texts)]
    return ActivationList(chosen or [describe(name, {}) for name in ACTIVATIONS], plot)


def describe(name: str, arguments: Mapping[str, object]) -> Description:
    defaults = {p.name: p.default if isinstance(p.default, int | float | str) else None for p in _settings(name)}
    definition = inspect.cleandoc(ACTIVATIONS[name].__doc__ or "").partition("\n")[0]
    return Description(name, {**defaults, **arguments}, definition)


def _settings(name: str) -> list[inspect.Parameter]:
    return [parameter for key, parameter in parameters_of(ACTIVATIONS[name]).items() if key not in SUPPLIED]


def curve(activation: Activation, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and derivatives [N] of a new activation at `x` [N], each point as a one-pixel image."""
    with torch_seeded(0, activation.name):
        function = activation.build(channels=1).to(x.dtype).eval()
    x = x.clone().requires_grad_()
    y = function(x.clone().view(-1, 1, 1, 1)).flatten()  # the copy is for those that work in place
    return y.detach(), torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else torch.zeros_like(x)


def plot_curves(path: Path, activations: Sequence[str] = ()) -> None:
    """Draw a panel for each of `activations`, or for every registered one that needs no argument."""
    from matplotlib.figure import Figure

    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise DetlabError(f"{path}: a plot is a .png, .svg or .pdf file.")
    refuse_foreign(path, lambda content: PLOT_MARK.encode() in content)
    texts = activations or [name for name in ACTIVATIONS if not any(p.default is p.empty for p in _settings(name))]
    columns = min(len(texts), 4)
    rows = math.ceil(len(texts) / columns)
    figure = Figure(figsize=(2.8 * columns, 2.2 * rows + 0.3), layout="constrained")
    x = torch.linspace(-5, 5, 1001)
    for index, text in enumerate(texts):
        values, derivatives = curve(parse_activation(text), x)
        axes = figure.add_subplot(rows, columns, index + 1, title=text, xlim=(-5, 5), ylim=(-1.5, 3))
        lines = axes.plot(x, values, "-", x, derivatives, "--")
        axes.grid(alpha=0.3)
    figure.legend(lines, ["f(x)", "derivative"], loc="outside lower center", ncols=2, frameon=False)
    with atomic(path) as temporary:
        figure.savefig(temporary, dpi=90, metadata={"Creator": PLOT_MARK})

"""What can be won back after a change of activation with no training, from two passes over a few images.

Each channel sees its own part of an activation's curve: one may stay where SiLU is nearly straight, and another in its
dip. So each gets the gain and the shift at which the new activation best imitates the old one, up to a constant. They
fold into the BatchNorm before the site. Then, from the first layer on, every BatchNorm and every output is corrected
until it gives the mean and the spread that it gave in the original network, which also removes those constants.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from detlab.data.dataset import Dataset
from detlab.deploy.sources import some_pictures
from detlab.evaluation.inference import letterbox
from detlab.models.detector import Detector

IMAGES = 32  # at up to 320 pixels, and fewer of larger ones
SAMPLES, QUANTILES = 4096, 256  # of each channel's values
FIT_STEPS, DAMPING = 8, 0.05


class Moments(NamedTuple):
    variance: Tensor  # [C]
    mean: Tensor  # [C]

    @classmethod
    def of(cls, x: Tensor) -> "Moments":
        return cls(*torch.var_mean(x, dim=(0, 2, 3), correction=0))

    def gain_to(self, goal: "Moments") -> Tensor:
        return ((goal.variance + 1e-9) / (self.variance + 1e-9)).sqrt()


class LayerStatistics(NamedTuple):
    """What the original network's modules see, by their names."""

    moments: dict[str, Moments]  # of what enters a BatchNorm, or leaves an output convolution
    feeds: dict[str, tuple[str, Tensor]]  # the site that a BatchNorm feeds directly, and its quantiles [1, C, Q, 1]


def alignment_images(train: Dataset, imgsz: int, tile: int | None, device: torch.device) -> Tensor:
    pictures = some_pictures(train, math.ceil(IMAGES * min(320 / imgsz, 1)), imgsz, tile)
    return letterbox(list(pictures), (imgsz, imgsz), device)[0]


@torch.no_grad()
def align(model: Detector, original: Detector, images: Tensor, statistics: LayerStatistics | None = None) -> Any:
    """Change `model`, which has the weights of `original` under other activations, to act like it on `images`.

    Both are in evaluation mode. Frozen layers stay as they are. Return its predictions once it is changed.
    """
    moments, feeds = statistics or measure(original, images)
    old_sites, new_sites = original.sites(), model.sites()

    def correct_norm(name: str, norm: nn.BatchNorm2d, x: Tensor) -> None:
        assert norm.running_mean is not None
        now, goal = Moments.of(x), moments[name]
        gain = now.gain_to(goal)
        norm.running_mean.copy_(now.mean - (goal.mean - norm.running_mean) / gain)
        norm.weight.mul_(gain)
        site, values = feeds.get(name, (None, x))
        if site and old_sites[site].activation != new_sites[site].activation:
            gain, shift = fit_channels(new_sites[site], old_sites[site], values)
            norm.weight.mul_(gain)
            norm.bias.mul_(gain).add_(shift)

    def correct_output(name: str, output: nn.Conv2d, x: Tensor) -> None:
        now, goal = Moments.of(output.forward(x)), moments[name]
        gain = now.gain_to(goal)
        output.weight.mul_(gain.view(-1, 1, 1, 1))
        output.get_parameter("bias").sub_(now.mean).mul_(gain).add_(goal.mean)

    learning = {name: m for name, m in model.named_modules() if name in moments and m.weight.requires_grad}
    norms = {name: module for name, module in learning.items() if isinstance(module, nn.BatchNorm2d)}
    outputs = {name: module for name, module in learning.items() if name not in norms}
    with _before(norms, correct_norm), _before(outputs, correct_output):
        return model(images)


def fit_channels(new: nn.Module, old: Callable[[Tensor], Tensor], values: Tensor) -> tuple[Tensor, Tensor]:
    """The gains and shifts [C] at which `new(gain·x + shift) − old(x)` varies least over `values` [1, C, Q, 1].

    By damped Gauss-Newton steps, in the logarithm of the gain and in a shift that counts standard deviations.
    """
    wanted, spread = old(values), values.std(dim=2, keepdim=True, correction=0)
    log_gain, offset = torch.zeros_like(spread), torch.zeros_like(spread)
    damping = (DAMPING * wanted.var(dim=2, correction=0).view(-1, 1, 1) + 1e-9) * torch.eye(2, device=values.device)
    for _ in range(FIT_STEPS):
        inputs = log_gain.exp() * (values + offset * spread)
        with torch.enable_grad():
            outputs = new(inputs.requires_grad_())
            (slopes,) = torch.autograd.grad(outputs.sum(), inputs)
        columns = torch.cat([slopes * inputs, slopes * log_gain.exp() * spread, wanted - outputs], dim=-1)[0].detach()
        columns = columns - columns.mean(dim=1, keepdim=True)
        covariance = columns.mT @ columns / columns.shape[1]  # [C, 3, 3] of the two derivatives and the error
        step = torch.linalg.solve(covariance[:, :2, :2] + damping, covariance[:, :2, 2]).clamp(-0.5, 0.5)
        log_gain, offset = log_gain + step[:, 0, None, None], offset + step[:, 1, None, None]
    return log_gain.exp().flatten(), (log_gain.exp() * offset * spread).flatten()


def measure(model: Detector, images: Tensor) -> LayerStatistics:
    statistics, sites, modules = LayerStatistics({}, {}), model.sites(), dict(model.named_modules())
    in_sites = tuple(f"{site}." for site in sites)
    norms = {
        name: module for name, module in modules.items() if _is_plain_norm(module) and not name.startswith(in_sites)
    }
    outputs = {name: module for name, module in modules.items() if module in model.head.outputs()}
    latest: dict[str, Tensor | None] = {}  # the last BatchNorm to start, and its output once it has ended

    def note_norm(name: str, norm: nn.Module, x: Tensor) -> None:
        statistics.moments[name] = Moments.of(x)
        latest.clear()
        latest[name] = None

    def note_site(name: str, site: nn.Module, x: Tensor) -> None:
        for norm, output in latest.items():
            if output is x or output is None:  # timm's BatchNorms hold their activation
                statistics.feeds[norm] = name, _quantiles(x)

    def note_output(name: str, output: nn.Module, x: Tensor) -> None:
        statistics.moments[name] = Moments.of(output.forward(x))

    with _before(norms, note_norm), _before(sites, note_site), _before(outputs, note_output), ExitStack() as hooks:
        for norm in norms.values():
            hooks.enter_context(norm.register_forward_hook(lambda _, __, y: latest.update(dict.fromkeys(latest, y))))
        model(images)
    return statistics


def _is_plain_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.BatchNorm2d) and module.affine and module.track_running_stats


def _quantiles(x: Tensor) -> Tensor:
    """Return evenly spaced quantiles [1, C, Q, 1] of each channel of `x` [B, C, H, W]."""
    rows = x.movedim(1, -1).flatten(0, 2)
    picked = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:SAMPLES]
    spacing = max(len(picked) // QUANTILES, 1)
    return rows[picked].T.contiguous().sort().values[None, :, spacing // 2 :: spacing, None].contiguous()


@contextmanager
def _before(modules: Mapping[str, nn.Module], action: Callable[..., None]) -> Iterator[None]:
    """For a while, call `action(name, module, input)` before each of the modules runs."""
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_pre_hook(lambda m, xs, name=name: action(name, m, xs[0])))
        yield

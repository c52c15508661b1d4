"""What happens inside a trained network, layer by layer, on some validation images."""

import copy
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detlab.data.dataset import spread_sample
from detlab.data.loader import Batch, Loader
from detlab.models.detector import Detector
from detlab.models.losses.targets import Targets
from detlab.models.sites import Site
from detlab.training.objective import DetectionObjective
from detlab.training.plan import Plan
from detlab.training.validation_loss import PLAIN
from detlab.utils.seeding import torch_seeded

IMAGES, BATCH = 32, 8
FLAT_SLOPE = 0.05  # below this, an activation counts as saturated
DEAD_RANGE = 1e-4  # a channel whose output varies by less carries no signal


@dataclass(frozen=True)
class LayerDiagnostics:
    """Shares over all activation sites of a layer. A figure that is not finite is None."""

    layer: int
    region: str
    dead_channels: float | None
    zero_outputs: float | None
    negative_inputs: float | None
    saturated_inputs: float | None
    gradient_norm: float | None  # of an average image's loss, with respect to the layer's parameters


MEASURES = ("dead_channels", "zero_outputs", "negative_inputs", "saturated_inputs", "gradient_norm")


def diagnose(model: Detector, plan: Plan) -> list[LayerDiagnostics]:
    """Measure each layer of a trained model. Every run of a study meets the same images, without augmentation."""
    imgsz, images = plan.settings.imgsz, spread_sample(plan.data.splits["val"], IMAGES)
    batch = min(BATCH, len(images), plan.settings.batch)
    loader = Loader(
        images, PLAIN, batch=batch, imgsz=imgsz, seed=0, device=plan.device, workers=1, tile=model.tile or 0
    )
    with closing(loader):
        batches = [loader.batch(step, imgsz, mosaic=False) for step in range(math.ceil(len(images) / batch))]
    model = copy.deepcopy(model).to(plan.device)
    shares = site_shares(model, [batch.images for batch in batches])
    norms = _gradient_norms(model, batches, plan)
    layers = model.spec.layers
    return [LayerDiagnostics(index, layers[index].region, *shares[index], norms[index]) for index in shares]


def site_shares(model: Detector, batches: Sequence[Tensor]) -> dict[int, tuple[float, float, float, float]]:
    """Return each layer's shares of dead channels, zero outputs, negative inputs and saturated inputs."""
    tallies = [[_SiteStatistics(site) for site in layer.modules() if isinstance(site, Site)] for layer in model.model]
    try:
        with torch.no_grad():
            for images in batches:
                model.eval()(images)
    finally:
        for tally in (tally for layer in tallies for tally in layer):
            tally.hook.remove()

    shares = {}
    for index, layer in enumerate(tallies):
        if seen := [tally for tally in layer if tally.ranges]:
            values, zeros, negative, saturated = torch.stack([tally.counts for tally in seen]).sum(0).tolist()
            dead = torch.cat([tally.dead() for tally in seen]).float().mean().item()
            shares[index] = dead, zeros / values, negative / values, saturated / values
    return shares


class _SiteStatistics:
    """Counts the values that pass one activation site."""

    def __init__(self, site: Site) -> None:
        self.counts = torch.zeros(4, dtype=torch.long)  # values, zero outputs, negative inputs, saturated inputs
        self.ranges: list[Tensor] = []  # [2, C] each channel's least and greatest output in a batch
        self.hook = site.register_forward_pre_hook(self._add)

    def dead(self) -> Tensor:
        ranges = torch.cat(self.ranges)
        return ranges.amax(0) - ranges.amin(0) < DEAD_RANGE

    def _add(self, site: nn.Module, arguments: tuple[Tensor]) -> None:
        with torch.enable_grad():
            inputs = arguments[0].detach().requires_grad_()
            outputs = site.forward(inputs.clone())  # the copy is for activations that work in place
            slopes = torch.autograd.grad(outputs.sum(), inputs)[0] if outputs.requires_grad else 0 * inputs
        marks = outputs == 0, inputs < 0, slopes.abs() < FLAT_SLOPE
        self.counts += torch.tensor([inputs.numel(), *(int(mark.count_nonzero()) for mark in marks)])
        others = [0, *range(2, outputs.dim())]
        self.ranges.append(torch.stack([outputs.amin(others), outputs.amax(others)]))


def _gradient_norms(model: Detector, batches: Sequence[Batch], plan: Plan) -> list[float]:
    """Return each layer's gradient norm, in training mode and over all the batches."""
    objective = DetectionObjective(model.train().requires_grad_(), plan.settings.loss)
    with torch_seeded("diagnostics"):
        for images, targets in batches:
            (objective(images, Targets.from_rows(targets), images.new_ones(())).sum() / len(batches)).backward()
    gradients = ([each.grad for each in layer.parameters() if each.grad is not None] for layer in model.model)
    return [float(nn.utils.get_total_norm(layer)) for layer in gradients]

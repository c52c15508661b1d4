"""Whether pretrained layers are worth protecting on this data, and how easily a step upsets them."""

import copy
import statistics
from contextlib import closing

import torch
from torch import Tensor, nn

from detlab.data.dataset import Dataset, spread_sample
from detlab.data.loader import Loader
from detlab.models.detector import Detector
from detlab.training.validation_loss import PLAIN
from detlab.utils.console import log

IMAGES, SIZE = 4, 192
MOST_MISMATCH = 4  # trained COCO and ImageNet weights stay below 1.5 on photographs, microscopy and drawings


def is_fine_tuning(model: Detector, train: Dataset) -> bool:
    """Tell whether the model has pretrained layers whose BatchNorm statistics suit the images.

    Those of weights that were hardly trained do not, and keeping them would let the features vanish or explode.
    """
    if not model.pretrained_layers:
        return False
    if mismatch(model, train) < MOST_MISMATCH:
        return True
    log.info("The BatchNorm statistics of the weights do not suit these images, so all layers learn alike.")
    return False


@torch.no_grad()
def mismatch(model: Detector, train: Dataset) -> float:
    """Return the factor by which the median pretrained BatchNorm's input differs from the spread that it expects."""
    model, factors = copy.deepcopy(model).eval(), []

    def compare(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        squares = (inputs[0] - norm.get_buffer("running_mean")[:, None, None]).square()
        factors.append((squares.mean() / norm.get_buffer("running_var").mean()).log().abs().exp())

    for module in model.pretrained_modules():
        if isinstance(module, nn.BatchNorm2d):
            module.register_forward_pre_hook(compare)
    size, cpu = SIZE + -SIZE % model.stride, torch.device("cpu")
    images = spread_sample(train, IMAGES)
    loader = Loader(images, PLAIN, batch=IMAGES, imgsz=size, seed=0, device=cpu, workers=1, tile=model.tile or 0)
    with closing(loader):
        model(loader.batch(0, size, mosaic=False).images)
    return float(torch.stack(factors).median()) if factors else 1.0


def filter_norm(model: Detector) -> float:
    """Return the harmonic mean, over the pretrained layers that will learn, of the length of their filters.

    None counts as under a quarter of the median, or one pruned layer would decide for all.
    """
    weights = [module.weight for module in model.pretrained_modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    norms = [float(each.detach().norm()) / len(each) ** 0.5 for each in weights if each.requires_grad] or [1]
    least = statistics.median(norms) / 4 or 1
    return statistics.harmonic_mean([max(norm, least) for norm in norms])

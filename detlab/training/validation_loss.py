"""The training loss on validation images. It varies far less from seed to seed than mAP does."""

import copy
from contextlib import closing
from statistics import fmean

import torch

from detlab.cfg.loss import Loss
from detlab.cfg.settings import Augment
from detlab.data.dataset import Dataset, spread_sample
from detlab.data.loader import Loader
from detlab.models.detector import Detector
from detlab.models.losses.targets import Targets
from detlab.training.objective import ModelLoss

PLAIN = Augment.parse(
    dict.fromkeys(("mosaic", "scale", "translate", "flip_horizontal", "hue", "saturation", "value"), 0)
)


def image_losses(
    model: Detector, dataset: Dataset, settings: Loss, imgsz: int, device: torch.device, most: int | None = None
) -> list[float]:
    """Return each image's loss with no augmentation, in an order that depends on the dataset alone.

    The model must not be fused. `most` limits it to a spread sample of the images.
    An image weighs as much as it has boxes, as it does in a training batch; otherwise those with one box would rule
    the mean. The weights average 1. With several ranks, all must call this.
    """
    images = spread_sample(dataset, most or len(dataset))
    model = copy.deepcopy(model).to(device).eval()
    model.head.training = True  # a head may give some outputs for its loss alone. Its layers stay as they are.
    loss, progress = ModelLoss(model, settings), torch.ones((), device=device)
    losses, boxes = [], []
    loader = Loader(images, PLAIN, batch=1, imgsz=imgsz, seed=0, device=device, workers=1, tile=model.tile or 0)
    with closing(loader), torch.set_grad_enabled(bool(loss.whole)):  # a user's loss may take gradients itself
        for step in range(len(images)):
            pixels, rows = loader.batch(step, imgsz, mosaic=False)
            losses.append(loss(model(pixels), Targets.from_rows(rows), progress, pixels).sum().detach())
            boxes.append(len(rows))
    mean = fmean(boxes)
    return [each * count / mean for each, count in zip(torch.stack(losses).tolist(), boxes, strict=True)]

"""The training loss on validation images. It varies far less from seed to seed than mAP does."""

import copy
from contextlib import closing
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from detlab.cfg.loss import Loss
from detlab.cfg.settings import Augment
from detlab.data.dataset import Dataset, spread_sample
from detlab.data.loader import Loader
from detlab.models.detector import Detector
from detlab.models.losses.targets import Targets

BATCH = 8
PLAIN = Augment.parse(
    dict.fromkeys(("mosaic", "scale", "translate", "flip_horizontal", "hue", "saturation", "value"), 0)
)


def validation_loss(
    model: Detector, dataset: Dataset, settings: Loss, imgsz: int, device: torch.device, most: int | None = None
) -> float:
    """Return the loss of an average image, with no augmentation. `most` limits it to a spread sample of the images."""
    return fmean(image_losses(model, dataset, settings, imgsz, device, most))


@torch.no_grad()
def image_losses(
    model: Detector, dataset: Dataset, settings: Loss, imgsz: int, device: torch.device, most: int | None = None
) -> list[float]:
    """Return each image's loss, in an order that depends on the dataset alone. The model must not be fused.

    An image weighs as much as it has boxes, as it does in a training batch; otherwise those with one box would rule
    the mean. The weights average 1. With several ranks, all must call this.
    """
    images = spread_sample(dataset, most or len(dataset))
    model, batch = copy.deepcopy(model).to(device).eval(), min(BATCH, len(images))
    loss, progress = model.head.loss(settings), torch.ones((), device=device)
    losses, boxes = [], []
    with closing(Loader(images, PLAIN, batch=batch, imgsz=imgsz, seed=0, device=device, workers=1)) as loader:
        for step in range(loader.batches):
            pixels, rows = loader.batch(step, imgsz, mosaic=False)
            predictions = model(pixels)
            for image in range(min(batch, len(images) - step * batch)):  # the last batch is filled up from the first
                own, targets = _one_image(predictions, rows, image)
                losses.append(loss(own, targets, progress).sum())
                boxes.append(max(len(targets.boxes) - 1, 1))
    mean = fmean(boxes)
    return [each * count / mean for each, count in zip(torch.stack(losses).tolist(), boxes, strict=True)]


def _one_image(predictions: Any, rows: Tensor, image: int) -> tuple[Any, Targets]:
    """Cut an image out of a batch. Predictions are [B, A, ...], and what all images share has fewer dimensions."""
    own = torch.cat([rows[rows[:, 0] == image], rows.new_zeros(1, 6)])  # a row of padding, as there may be no box
    own[:, 0] = 0
    return tree_map_only(Tensor, lambda x: x[image, None] if x.dim() > 2 else x, predictions), Targets.from_rows(own)

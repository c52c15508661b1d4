"""The training loss on validation images. It varies far less from seed to seed than mAP does."""

import copy
from contextlib import closing

import torch

from detlab.cfg.loss import Loss
from detlab.cfg.settings import Augment
from detlab.data.dataset import Dataset, spread_sample
from detlab.data.loader import Loader
from detlab.models.detector import Detector
from detlab.models.losses.targets import Targets
from detlab.training.objective import DetectionObjective

PLAIN = Augment.parse(
    dict.fromkeys(("mosaic", "scale", "translate", "flip_horizontal", "hue", "saturation", "value"), 0)
)


def validation_loss(
    model: Detector, dataset: Dataset, settings: Loss, imgsz: int, device: torch.device, most: int | None = None
) -> float:
    """Return the loss of an average image, with no augmentation. `most` limits it to a spread sample of the images."""
    losses = image_losses(model, dataset, settings, imgsz, device, most)
    return sum(losses) / len(losses)


@torch.no_grad()
def image_losses(
    model: Detector, dataset: Dataset, settings: Loss, imgsz: int, device: torch.device, most: int | None = None
) -> list[float]:
    """Return each image's loss, in an order that depends on the dataset alone. The model must not be fused.

    A loss is normalised by its batch's objects, so the images go one by one. With several ranks, all must call this.
    """
    images = spread_sample(dataset, most or len(dataset))
    objective = DetectionObjective(copy.deepcopy(model).to(device).eval(), settings)
    progress = torch.ones((), device=device)
    with closing(Loader(images, PLAIN, batch=1, imgsz=imgsz, seed=0, device=device, workers=1)) as loader:
        batches = (loader.batch(step, imgsz, mosaic=False) for step in range(loader.batches))
        losses = [objective(image, Targets.from_rows(rows), progress).sum() for image, rows in batches]
    return torch.stack(losses).tolist()

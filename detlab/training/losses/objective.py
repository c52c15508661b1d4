"""What the training step minimises, and the choice of loss that suits a detector's head."""

from typing import Protocol

from torch import Tensor

from detlab.cfg.loss import Loss
from detlab.models.detector import Detector
from detlab.training.losses.anchor_free import AnchorFreeLoss
from detlab.training.losses.targets import Targets


class Objective(Protocol):
    """Runs the model on a batch, and gives one number for each of its `terms`: the loss of an average image.

    `progress` is a scalar that goes from 0 to 1 over the run. Shapes depend on those of the inputs alone, and nothing
    is read back to the host, so that the call can be captured.
    """

    terms: tuple[str, ...]

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor: ...


class DetectionObjective:
    def __init__(self, model: Detector, settings: Loss) -> None:
        self.model = model
        self.loss = AnchorFreeLoss(model.head, settings)
        self.terms = self.loss.terms

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor:
        return self.loss(self.model(images), targets, progress)

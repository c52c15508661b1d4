"""What the training step minimises, and the choice of loss that suits a detector's head."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from detlab.cfg.loss import Loss
from detlab.models.detector import Detector
from detlab.models.heads.anchor_based import AnchorDetect
from detlab.models.heads.anchor_free import Detect
from detlab.models.heads.base import Head
from detlab.training.losses.anchor_based import AnchorBasedLoss
from detlab.training.losses.anchor_free import AnchorFreeLoss, EndToEndLoss
from detlab.training.losses.targets import Targets
from detlab.utils.errors import DetlabError


class Objective(Protocol):
    """Runs the model on a batch, and gives one number for each of its `terms`: the loss of an average image.

    `progress` is a scalar that goes from 0 to 1 over the run. Shapes depend on those of the inputs alone, and nothing
    is read back to the host, so that the call can be captured.
    """

    terms: tuple[str, ...]

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor: ...


class HeadLoss(Protocol):
    """As `Objective`, from the head's predictions."""

    terms: tuple[str, ...]

    def __call__(self, predictions: Any, targets: Targets, progress: Tensor) -> Tensor: ...


def loss_for(head: Head, settings: Loss) -> HeadLoss:
    if isinstance(head, AnchorDetect):
        return AnchorBasedLoss(head, settings)
    if isinstance(head, Detect):
        return EndToEndLoss(head, settings) if head.end_to_end else AnchorFreeLoss(head, settings)
    raise DetlabError(f"There is no loss for the head {type(head).__name__}. Derive it from Detect or AnchorDetect.")


class DetectionObjective:
    def __init__(self, model: Detector, settings: Loss, *, compiled: bool = False) -> None:
        self.model = _compiled(model) if compiled else model
        self.loss = loss_for(model.head, settings)
        self.terms = self.loss.terms

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor:
        return self.loss(self.model(images), targets, progress)


def _compiled(model: Detector) -> Callable[[Tensor], Any]:
    """Once for each image size. What cannot be compiled runs eagerly, and PyTorch logs why."""
    from torch._dynamo import config

    return config.patch(suppress_errors=True)(torch.compile(model, dynamic=False))

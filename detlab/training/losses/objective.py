"""What the training step minimises, and the choice of loss that suits a detector's head."""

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
from detlab.utils.compiling import Compiled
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
    """The model and its head's loss. They are compiled apart, so that the boxes never recompile the model."""

    def __init__(self, model: Detector, settings: Loss, compiled: bool = False) -> None:
        self.model, self.loss, self.compiled = model, loss_for(model.head, settings), compiled
        self.terms = self.loss.terms
        self._forward = Compiled(model, "The model") if compiled else model
        self._loss = Compiled(self.loss, "The loss") if compiled else self.loss

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor:
        if self.compiled:  # one graph serves any number of boxes above 1, which PyTorch would treat apart
            targets = Targets(*(torch.cat([column, torch.zeros_like(column[:1])]) for column in targets))
            for column in targets:
                torch._dynamo.maybe_mark_dynamic(column, 0)
        return self._loss(self._forward(images), targets, progress)

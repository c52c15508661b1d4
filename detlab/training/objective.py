"""What the training step minimises."""

from typing import Protocol

import torch
from torch import Tensor

from detlab.cfg.loss import Loss
from detlab.models.detector import Detector
from detlab.models.losses.targets import Targets
from detlab.utils.compiling import Compiled


class Objective(Protocol):
    """Runs the model on a batch. Otherwise it is like a `HeadLoss`."""

    terms: tuple[str, ...]

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor: ...


class DetectionObjective:
    """The model and its head's loss. They are compiled apart, so that the boxes never recompile the model."""

    def __init__(self, model: Detector, settings: Loss, compiled: bool = False) -> None:
        self.model, self.loss, self.compiled = model, model.head.loss(settings), compiled
        self.terms = self.loss.terms
        self._forward = Compiled(model, "The model") if compiled else model
        self._loss = Compiled(self.loss, "The loss") if compiled else self.loss

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor:
        if self.compiled:  # one graph serves any number of boxes above 1, which PyTorch would treat apart
            targets = Targets(*(torch.cat([column, torch.zeros_like(column[:1])]) for column in targets))
            for column in targets:
                torch._dynamo.maybe_mark_dynamic(column, 0)
        return self._loss(self._forward(images), targets, progress)

"""What the training step minimises."""

import copy
from itertools import takewhile
from typing import Any, Protocol

import torch
from torch import Tensor

from detlab.cfg.loss import Loss
from detlab.models.choices import parse_choice
from detlab.models.detector import Detector
from detlab.models.losses.registry import LOSSES, chosen_loss
from detlab.models.losses.targets import Targets
from detlab.models.registry import parameters_of
from detlab.utils.compiling import Compiled
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import torch_seeded

WHOLE_LOSS_INPUTS = "predictions", "targets", "usual", "progress", "images", "model"


class Objective(Protocol):
    """Runs the model on a batch. Otherwise it is like a `HeadLoss`."""

    terms: tuple[str, ...]

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor: ...


class ModelLoss:
    """The loss that the settings choose for a model: its head's, or a `whole_loss`, which may build on that."""

    def __init__(self, model: Detector, settings: Loss) -> None:
        self.model, self.whole, self.inputs = model, None, ["usual"]
        if settings.whole_loss is not None:
            names = parameters_of(LOSSES[name := parse_choice(settings.whole_loss, LOSSES).name])
            self.inputs = list(takewhile(WHOLE_LOSS_INPUTS.__contains__, names))
            if not self.inputs or set(WHOLE_LOSS_INPUTS) & (names.keys() - self.inputs):
                raise DetlabError(f"As a whole loss, {name} must first take some of: {', '.join(WHOLE_LOSS_INPUTS)}.")
            self.whole = chosen_loss(settings.whole_loss, len(self.inputs))
        self.usual = model.head.loss(settings) if "usual" in self.inputs else None
        is_default = settings.choices() == Loss().choices()
        self.terms = self.usual.terms if self.usual and is_default else self._try_out(settings)

    def __call__(self, predictions: Any, targets: Targets, progress: Tensor, images: Tensor) -> Tensor:
        if self.usual and not self.whole:
            return self.usual(predictions, targets, progress)
        terms = self.by_name(predictions, targets, progress, images)
        return torch.stack([terms[name].float().reshape(()) for name in self.terms])

    def by_name(self, predictions: Any, targets: Targets, progress: Tensor, images: Tensor) -> dict[str, Tensor]:
        usual = {}
        if self.usual:
            usual = dict(zip(self.usual.terms, self.usual(predictions, targets, progress), strict=True))
        if not self.whole:
            return usual
        inputs = dict(zip(WHOLE_LOSS_INPUTS, (predictions, targets, usual, progress, images, self.model), strict=True))
        terms = self.whole(*(inputs[name] for name in self.inputs))
        return terms if isinstance(terms, dict) else {"total": terms}

    def _try_out(self, settings: Loss) -> tuple[str, ...]:
        """Learn the names of the terms from a made-up batch, so that a fault in a user's code is named here."""
        weight, side = next(self.model.parameters()), self.model.imgsz or 2 * self.model.stride
        images, rows = weight.new_zeros(2, 3, side, side), weight.new_tensor([[0, 0, 8, 8, 40, 40]])
        try:
            with torch_seeded("trial", gpu=weight.device.index):
                predictions = copy.deepcopy(self.model)(images)
                terms = self.by_name(predictions, Targets.from_rows(rows), weight.new_zeros(()), images)
            if not (terms and all(isinstance(term, Tensor) and term.numel() == 1 for term in terms.values())):
                raise TypeError("a whole loss must give a scalar tensor, or a dictionary of them")
        except Exception as error:
            raise DetlabError(
                f"The loss ({', '.join(settings.choices())}) fails on a trial batch: {type(error).__name__}: {error}. "
                "Mend its code, or check that it is a loss of the kind that its setting takes."
            ) from error
        return tuple(terms)


class DetectionObjective:
    """The model and its loss. They are compiled apart, so that the boxes never recompile the model."""

    def __init__(self, model: Detector, settings: Loss, compiled: bool = False) -> None:
        self.model, self.loss, self.compiled = model, ModelLoss(model, settings), compiled
        self.terms = self.loss.terms
        self._forward = Compiled(model, "The model") if compiled else model
        self._loss = Compiled(self.loss, "The loss") if compiled else self.loss

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor:
        if self.compiled:  # one graph serves any number of boxes above 1, which PyTorch would treat apart
            targets = Targets(*(torch.cat([column, torch.zeros_like(column[:1])]) for column in targets))
            for column in targets:
                torch._dynamo.maybe_mark_dynamic(column, 0)
        return self._loss(self._forward(images), targets, progress, images)

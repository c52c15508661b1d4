"""The loss of `swap`: a network learns to see and to say what the original does. It reads no label."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from detlab.deploy.rounding import Rounding
from detlab.models.detector import Detector
from detlab.models.heads.predictions import DualPredictions
from detlab.models.losses.targets import Targets

FINEST_STRIDE = 8  # finer features cost most to compare, and matter least
ANCHORS = 256  # of an image: those to which either network gives the highest scores
SMALLEST_SIDE = 4  # pixels added to a box's sides, so that tiny boxes do not rule the box term
FEATURE_GAIN, SCORE_GAIN, BOX_GAIN = 8.0, 3.0, 2.0


class Distillation:
    """An objective for the trainer.

    The student's BatchNorms keep their statistics. Those of a small set of images would fit the weights worse than the
    ones that they were trained with, and without them a batch can be small.
    With `int8`, the last steps are quantisation-aware.
    """

    terms: tuple[str, ...] = ("features", "scores", "boxes")

    def __init__(self, student: Detector, original: Detector, int8: bool = False) -> None:
        self.student, self.rounding = student, Rounding(student) if int8 else None
        device = next(student.parameters()).device
        self.teacher = original.fused(head=False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        for module in student.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
        self.layers = _compared_layers(student)

    def __call__(self, images: Tensor, targets: Targets, progress: Tensor) -> Tensor:
        if self.rounding:
            self.rounding.follow(progress)
        with torch.no_grad():
            wanted_features, wanted = self._run(self.teacher, images)
        features, given = self._run(self.student, images)
        feature_error = torch.stack([*map(_unexplained_share, features, wanted_features)]).mean()
        errors = [detection_errors(*ours, *theirs) for ours, theirs in zip(given, wanted, strict=True)]
        score_error, box_error = torch.stack(errors).mean(dim=0)
        return torch.stack([FEATURE_GAIN * feature_error, SCORE_GAIN * score_error, BOX_GAIN * box_error])

    def _run(self, model: Detector, images: Tensor) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
        """The compared layers' outputs, and the boxes and scores of each branch of the head."""
        features: list[Tensor] = []
        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(model.model[layer].register_forward_hook(lambda _, __, y: features.append(y)))
            predictions = model(images)
        branches: Any = predictions if isinstance(predictions, DualPredictions) else [predictions]
        return features, [model.decode(branch) for branch in branches]


def _compared_layers(model: Detector) -> list[int]:
    """Choose the layers to distil: those that the head reads, and all others with weights that give one coarse map."""
    *body, head = model.spec.layers
    learning = [layer.index for layer in body if list(model.model[layer.index].parameters())]
    single_maps = {layer: model.features[layer] for layer in learning if not model.features[layer].levels}
    return sorted({layer for layer, feature in single_maps.items() if feature.stride >= FINEST_STRIDE} | {*head.inputs})


def _unexplained_share(given: Tensor, wanted: Tensor) -> Tensor:
    """Return the unexplained share of the variance of features [B, C, H, W]. The next layer absorbs an offset."""
    return _variance(given - wanted) / (_variance(wanted) + 1e-6)


def _variance(x: Tensor) -> Tensor:
    return (x - x.float().mean(dim=(0, 2, 3), keepdim=True)).square().mean()


def detection_errors(boxes: Tensor, scores: Tensor, wanted_boxes: Tensor, wanted_scores: Tensor) -> Tensor:
    """Return the losses [2] of scores [B, A, C] and boxes [B, A, 4], each relative to the teacher's total score.

    Scores are compared by their fourth roots. The many low ones then count, and they are all that keeps a class
    alive which the images seldom show.
    """
    interest = torch.maximum(scores.detach().amax(dim=-1), wanted_scores.amax(dim=-1))
    chosen = interest.topk(min(ANCHORS, interest.shape[1]), sorted=False).indices[..., None]
    boxes, scores, wanted_boxes, wanted_scores = (
        dense.take_along_dim(chosen, dim=1) for dense in (boxes, scores, wanted_boxes, wanted_scores)
    )
    roots, wanted_roots = ((each + 1e-6).sqrt().sqrt() for each in (scores, wanted_scores))
    score_error = (roots - wanted_roots).square().sum() / (wanted_roots.square().sum() + 1)
    sides = (wanted_boxes[..., 2:] - wanted_boxes[..., :2]).abs().repeat(1, 1, 2) + SMALLEST_SIDE
    weights = wanted_scores.amax(dim=-1)
    box_errors = ((boxes - wanted_boxes).abs() / sides).mean(dim=-1) * weights
    return torch.stack([score_error, box_errors.sum() / (weights.sum() + 1)])

"""The losses of the anchor-free head: boxes and their sides at the assigned anchors, and classes everywhere."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from detlab.cfg.loss import Loss
from detlab.models.heads.predictions import DualPredictions, Predictions, decode_boxes
from detlab.models.losses.assigner import TaskAlignedAssigner
from detlab.models.losses.registry import BoxLoss, ClassLoss
from detlab.models.losses.targets import Targets, total_weight


class AnchorFreeLoss:
    def __init__(self, strides: Sequence[float], bins: int, settings: Loss, one_to_one: bool = False) -> None:
        self.settings = settings
        self.box_loss, self.class_loss = BoxLoss(settings.box_loss), ClassLoss(settings.class_loss)
        self.terms: tuple[str, ...] = ("box", "class", "dfl" if bins > 1 else "l1")
        top_k = settings.one_to_one_top_k if one_to_one else settings.top_k
        second_stride = sorted(strides)[:2][-1]
        self.assign = TaskAlignedAssigner(top_k, settings.alpha, settings.beta, second_stride, one_to_one)

    def __call__(self, predictions: Predictions, targets: Targets, progress: Tensor) -> Tensor:
        box_logits, class_logits, centres, strides = predictions
        dense_boxes = decode_boxes(box_logits.detach(), centres, strides)
        anchors, owners, weights = self.assign(dense_boxes, class_logits, centres, targets)
        classes = self._classes(class_logits, anchors * class_logits.shape[-1] + targets.labels[owners], weights)

        image_size = centres[-1] + strides[-1] / 2  # the far corner of the last cell
        logits, cells = box_logits.flatten(0, 1).index_select(0, anchors).float(), anchors % len(centres)
        centres, strides, truth = centres[cells], strides[cells], targets.boxes[owners]
        box = self.box_loss(decode_boxes(logits, centres, strides) / strides, truth / strides, weights > 0)
        distances = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], dim=1) / strides
        if logits.shape[-1] > 1:
            sides = distribution_focal_loss(logits, distances).mean(dim=1)
        else:
            sides = ((logits.squeeze(-1) - distances).abs() * strides / image_size.repeat(2)).mean(dim=1)

        gains = self.settings
        terms = gains.box * (weights * box).sum(), gains.cls * classes, gains.dfl * (weights * sides).sum()
        return torch.stack(terms) / total_weight(weights)

    def _classes(self, logits: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        """Sum the loss of `logits` [B, A, C], whose targets are 0 but for `weights` [P] at the flat `places` [P]."""
        if self.class_loss.is_bce:  # BCE(logit, target) is softplus(logit) − target·logit, so no dense targets
            wanted = logits.flatten().index_select(0, places)
            return F.softplus(logits.float()).sum() - (weights * wanted.float()).sum()
        targets = weights.new_zeros(logits.numel()).index_add_(0, places, weights)
        return self.class_loss(logits.float(), targets.view(logits.shape)).sum()


class EndToEndLoss:
    """Both branches' losses, with the weight moving from the one-to-many branch to the one-to-one over the run."""

    def __init__(self, strides: Sequence[float], bins: int, settings: Loss) -> None:
        self.one_to_many, self.one_to_one = (AnchorFreeLoss(strides, bins, settings, each) for each in (False, True))
        self.terms = self.one_to_one.terms
        self.first_share, self.last_share = settings.one_to_many

    def __call__(self, predictions: DualPredictions, targets: Targets, progress: Tensor) -> Tensor:
        share = self.first_share + (self.last_share - self.first_share) * progress
        one_to_many = self.one_to_many(predictions.one_to_many, targets, progress)
        return share * one_to_many + (1 - share) * self.one_to_one(predictions.one_to_one, targets, progress)


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Return the cross-entropy of `logits` [..., bins] against `distances` [...], each shared between its two nearest
    bins (Li et al., arXiv 2006.04388)."""
    bins = torch.arange(logits.shape[-1], device=logits.device)
    shares = (1 - (distances.clamp(0, len(bins) - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * logits.log_softmax(dim=-1)).sum(dim=-1)

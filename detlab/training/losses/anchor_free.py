"""The loss of the anchor-free head: CIoU and distribution focal loss at the assigned anchors, and BCE everywhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from detlab.cfg.loss import Loss
from detlab.models.heads.anchor_free import Detect, Predictions, decode_boxes
from detlab.training.losses.assigner import TaskAlignedAssigner
from detlab.training.losses.targets import Targets, complete_iou


class AnchorFreeLoss:
    terms: tuple[str, ...] = ("box", "class", "dfl")

    def __init__(self, head: Detect, settings: Loss) -> None:
        self.settings = settings
        second_stride = sorted(head.strides)[:2][-1]
        self.assign = TaskAlignedAssigner(settings.top_k, settings.alpha, settings.beta, least_side=second_stride)

    def __call__(self, predictions: Predictions, targets: Targets, progress: Tensor) -> Tensor:
        box_logits, class_logits, centres, strides = predictions
        dense_boxes = decode_boxes(box_logits.detach(), centres, strides)
        anchors, owners, weights = self.assign(dense_boxes, class_logits, centres, targets)

        # BCE(logit, target) is softplus(logit) − target·logit, and the target is 0 at all but the assigned anchors.
        wanted = class_logits.flatten().index_select(0, anchors * class_logits.shape[-1] + targets.labels[owners])
        classes = F.softplus(class_logits.float()).sum() - (weights * wanted.float()).sum()

        logits, cells = box_logits.flatten(0, 1).index_select(0, anchors).float(), anchors % len(centres)
        centres, strides, truth = centres[cells], strides[cells], targets.boxes[owners]
        box = 1 - complete_iou((decode_boxes(logits, centres, strides) / strides).T, (truth / strides).T)
        distances = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], dim=1) / strides
        dfl = distribution_focal_loss(logits, distances).mean(dim=1)

        gains = self.settings
        terms = gains.box * (weights * box).sum(), gains.cls * classes, gains.dfl * (weights * dfl).sum()
        return torch.stack(terms) / weights.sum().clamp(min=1)


def distribution_focal_loss(logits: Tensor, distances: Tensor) -> Tensor:
    """Cross-entropy of `logits` [..., bins] against `distances` [...], each shared between its two nearest bins."""
    bins = torch.arange(logits.shape[-1], device=logits.device)
    shares = (1 - (distances.clamp(0, len(bins) - 1.01)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * logits.log_softmax(dim=-1)).sum(dim=-1)

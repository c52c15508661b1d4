"""The loss of the anchor-based head: boxes and classes at the anchors that match a box, and objectness everywhere."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from detlab.cfg.loss import Loss
from detlab.models.heads.anchors import MAX_RATIO
from detlab.models.heads.predictions import AnchorPredictions, decode_offsets
from detlab.models.losses.registry import BoxLoss, ClassLoss
from detlab.models.losses.targets import Targets, complete_iou, total_weight

THREE_LEVELS = 4.0, 1.0, 0.4  # the weights of objectness, from the finest level
OTHER_LEVELS = 4.0, 1.0, 0.25, 0.06, 0.02


class AnchorBasedLoss:
    terms: tuple[str, ...] = ("box", "class", "objectness")

    def __init__(self, anchors: Tensor, strides: Sequence[float], classes: int, settings: Loss) -> None:
        self.anchors, self.strides, self.classes, self.settings = anchors, strides, classes, settings
        self.box_loss, self.class_loss = BoxLoss(settings.box_loss), ClassLoss(settings.class_loss)
        weights = THREE_LEVELS if len(strides) == 3 else OTHER_LEVELS
        self.balance = [weights[min(sorted(strides).index(stride), len(weights) - 1)] for stride in strides]

    def __call__(self, predictions: AnchorPredictions, targets: Targets, progress: Tensor) -> Tensor:
        grids, gains = predictions.grids, self.settings
        levels = predictions.logits.split([rows * columns for rows, columns in grids], dim=1)
        terms = [self._level(index, logits, grids[index], targets) for index, logits in enumerate(levels)]
        box, classes, objectness = torch.stack(terms).sum(dim=0) * 3 / len(levels)

        # The gains were tuned for three levels, 80 classes and 640 px.
        area = grids[0][0] * grids[0][1] * (self.strides[0] / 640) ** 2
        class_gain = gains.anchor_cls * self.classes / 80
        return torch.stack([gains.anchor_box * box, class_gain * classes, gains.objectness * area * objectness])

    def _level(self, index: int, logits: Tensor, grid: tuple[int, int], targets: Targets) -> Tensor:
        """Return the three terms of one level's `logits` [B, cells, K, 5 + C]. Each box has 3 × K candidates."""
        anchors, boxes = self.anchors[index].float(), targets.boxes / self.strides[index]
        ratios = (boxes[:, None, 2:] - boxes[:, None, :2]) / anchors
        fits = ((ratios < MAX_RATIO) & (ratios > 1 / MAX_RATIO)).all(dim=-1)  # [T, K]; padding fits none
        cells, usable = _nearest_cells((boxes[:, :2] + boxes[:, 2:]) / 2, grid)
        matched = (usable[:, :, None] & fits[:, None]).float()  # [T, 3, K]

        places = ((targets.images[:, None] * grid[0] + cells[..., 1]) * grid[1] + cells[..., 0]).flatten()
        chosen = logits.flatten(0, 1).index_select(0, places).unflatten(0, (-1, 3)).float()  # [T, 3, K, 5 + C]
        truth = boxes[:, None, None] - (cells + 0.5).repeat(1, 1, 2)[:, :, None]
        predicted = decode_offsets(chosen[..., :4], anchors)
        overlap = complete_iou(predicted.movedim(-1, 0), truth.movedim(-1, 0))
        box = 1 - overlap if self.box_loss.is_ciou else self.box_loss(predicted, truth, matched > 0)

        objectness = logits[..., 4].flatten(0, 1).float()
        quality = (overlap.detach().clamp(min=0) * matched).flatten(0, 1)
        best = torch.zeros_like(objectness).scatter_reduce_(0, places[:, None].expand_as(quality), quality, "amax")

        scores, labels = chosen[..., 5:], targets.labels[:, None, None, None].expand(*matched.shape, 1)
        if self.class_loss.is_bce:  # BCE(logit, target) is softplus(logit) − target·logit, so no one-hot targets
            classes = F.softplus(scores).sum(dim=-1) - scores.gather(-1, labels).squeeze(-1)
            present = F.binary_cross_entropy_with_logits(objectness, best)
        else:
            classes = self.class_loss(scores, torch.zeros_like(scores).scatter_(-1, labels, 1))
            present = self.class_loss(objectness[..., None], best[..., None]).mean()

        shares = matched / total_weight(matched)
        terms = (box * shares).sum(), (classes / self.classes * shares).sum(), self.balance[index] * present
        return torch.stack(terms)


def _nearest_cells(centres: Tensor, grid: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the x and y [T, 3, 2] of each centre's own cell and of its nearer neighbours across and down.

    Also whether each is usable [T, 3]: a neighbour is not if it lies outside, or if the centre is midway.
    """
    own = centres.floor()
    steps = (centres - own - 0.5).sign()
    moves = steps[:, None] * F.pad(torch.eye(2, device=centres.device), (0, 0, 1, 0))
    cells = own[:, None] + moves
    inside = torch.stack([cells[..., 0].clamp(0, grid[1] - 1), cells[..., 1].clamp(0, grid[0] - 1)], dim=-1)
    neighbours = ((inside == cells).all(dim=-1)[:, 1:]) & (steps != 0)
    return inside.long(), torch.cat([torch.ones_like(neighbours[:, :1]), neighbours], dim=1)

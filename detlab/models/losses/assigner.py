"""Task-aligned assignment (TOOD, arXiv 2108.07755): a box picks the anchors that classify and locate it best."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from detlab.models.losses.targets import Targets, complete_iou

PAIRS_AT_ONCE = {"cpu": 2**17}  # of a box and an anchor: what fits a CPU's cache,
PAIRS_AT_ONCE_ELSEWHERE = 2**25  # and what fills a GPU


class Assignment(NamedTuple):
    """P = T × k picks. Those that came to nothing, or repeat an anchor, have the weight 0."""

    anchors: Tensor  # [P] index into the B × A anchors of the batch
    owners: Tensor  # [P] index into the T targets
    weights: Tensor  # [P] the soft class target, which also weighs the box terms


@dataclass(frozen=True)
class TaskAlignedAssigner:
    top_k: int
    alpha: float
    beta: float
    least_side: float  # a smaller box takes anchors from this wide around its centre, or it might contain none
    one_to_one: bool = False  # once the contests are settled, each box keeps its best anchor alone

    @torch.no_grad()
    def __call__(self, boxes: Tensor, class_logits: Tensor, centres: Tensor, targets: Targets) -> Assignment:
        """Assign anchors, from predicted `boxes` [B, A, 4] and `class_logits` [B, A, C] at `centres` [A, 2]."""
        picks, picked, closest = self._pick(boxes, class_logits, centres, targets)
        order = torch.arange(picks.numel(), device=picks.device)
        anchors, picked = (targets.images[:, None] * len(centres) + picks).flatten(), picked.flatten()

        # An anchor that several boxes pick goes to the one that it overlaps most, and counts once.
        claims = torch.zeros_like(closest).index_add_(0, anchors, picked.long())
        owners = torch.where(claims[anchors] > 1, closest[anchors], order // picks.shape[1])
        kept = picked & (order == _largest(torch.where(picked, order, 0), anchors, len(closest)))

        overlap = complete_iou(boxes.flatten(0, 1)[anchors].T, targets.boxes[owners].T).clamp(min=0) * kept
        alignment = self._alignment(class_logits.flatten(0, 1)[anchors, targets.labels[owners]], overlap)
        if self.one_to_one:
            best = kept & (alignment == _largest(alignment, owners, len(picks)))
            best &= order == _largest(torch.where(best, order, 0), owners, len(picks))
            overlap, alignment = overlap * best, alignment * best
        best_overlap, best_alignment = (_largest(values, owners, len(picks)) for values in (overlap, alignment))
        return Assignment(anchors, owners, alignment * best_overlap / (best_alignment + 1e-9))

    def _pick(
        self, boxes: Tensor, class_logits: Tensor, centres: Tensor, targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return each box's best anchors [T, k], whether they align [T, k], and each anchor's closest box [B × A]."""
        count, device = len(targets.boxes), boxes.device
        planes, (x, y) = boxes.permute(2, 0, 1).contiguous(), centres.T.contiguous()
        reaches = self._reach(targets.boxes)
        tie_break = torch.arange(count - 1, -1, -1, device=device)  # of equal overlaps, the first box wins
        closest = torch.zeros(boxes.shape[:2], dtype=torch.long, device=device)

        best = []
        rows = max(PAIRS_AT_ONCE.get(device.type, PAIRS_AT_ONCE_ELSEWHERE) // len(centres), 1)
        # Compiled, no pair's intermediate values are stored, and a loop would tie the graph to one number of boxes.
        parts = (
            [slice(None)] if torch.compiler.is_compiling() else [slice(at, at + rows) for at in range(0, count, rows)]
        )
        for part in parts:
            images = targets.images[part]
            left, top, right, bottom = reaches[part].T[..., None]
            inside = torch.minimum(torch.minimum(x - left, right - x), torch.minimum(y - top, bottom - y)) > 0
            overlap = complete_iou(planes.index_select(1, images), targets.boxes[part].T[..., None])
            overlap = torch.where(inside, overlap, 0).clamp(min=0)
            alignment = self._alignment(class_logits[images, :, targets.labels[part]], overlap)
            best.append(alignment.topk(min(self.top_k, len(centres)), sorted=False))
            bids = (overlap * 2**30).long() * count + tie_break[part, None]
            closest.scatter_reduce_(0, images[:, None].expand_as(bids), bids, "amax")

        alignments, picks = (torch.cat(parts) for parts in zip(*best, strict=True))
        return picks, alignments > 0, count - 1 - closest.flatten() % count

    def _alignment(self, class_logits: Tensor, overlap: Tensor) -> Tensor:
        return class_logits.float().sigmoid().pow(self.alpha) * overlap.pow(self.beta)

    def _reach(self, boxes: Tensor) -> Tensor:
        """Return [T, 4]: where each box's anchors may lie. Padding reaches nothing."""
        sides = boxes[:, 2:] - boxes[:, :2]
        margins = (self.least_side - sides).clamp(min=0) / 2 * (sides[:, :1] > 0)
        return torch.cat([boxes[:, :2] - margins, boxes[:, 2:] + margins], dim=1)


def _largest(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """For each of the non-negative `values`, return the largest in its group."""
    return values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")[groups]

"""The anchor-based detection head of YOLOv5."""

import copy
import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn

from detlab.cfg.loss import Loss
from detlab.models.blocks.registry import Feature, register_block
from detlab.models.heads.anchors import fit_anchors, mismatch, recall
from detlab.models.heads.base import Head, HeadLoss, cell_centres, per_cell
from detlab.models.heads.predictions import AnchorPredictions, decode_offsets
from detlab.models.heads.priors import class_rates, logit
from detlab.models.losses.anchor_based import AnchorBasedLoss
from detlab.utils.console import log

Side = Annotated[float, Field(gt=0, le=100_000)]
Anchors = list[list[tuple[Side, Side]]] | Annotated[int, Field(ge=1, le=32)]
GOOD_RECALL = 0.98
EARLY_TARGETS = 3.0  # the sum of one box's objectness targets early in training


@register_block("AnchorDetect")
class AnchorDetect(Head):
    """One convolution on each level, which adjusts each of its anchors.

    `anchors` holds each level's widths and heights in pixels, or is a count for each level, to be fitted to the data.
    """

    anchors: Tensor  # [L, K, 2] in strides

    def __init__(self, inputs: Sequence[Feature], classes: int, anchors: Anchors = 3) -> None:
        super().__init__(inputs, classes)
        self.placeholders = isinstance(anchors, int)
        if isinstance(anchors, int):
            anchors = [[(side, side) for side in np.geomspace(2, 4, anchors) * stride] for stride in self.strides]
        if len(anchors) != len(inputs) or len({len(level) for level in anchors}) > 1 or not anchors[0]:
            raise ValueError(
                f"`anchors` needs {len(inputs)} lists, one for each input, of equally many [width, height]"
            )
        self.register_buffer("anchors", self._in_strides(np.array(anchors)))
        self.m = nn.ModuleList(nn.Conv2d(x.channels, len(anchors[0]) * (5 + classes), 1) for x in inputs)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start from eight objects in a 640-pixel image on each level, and from classes that are equally likely."""
        for stride, bias in zip(self.strides, self._biases(), strict=True):
            bias[:, 4] += math.log(8 / (640 / stride) ** 2)
            bias[:, 5:] += math.log(0.6 / (self.classes - 0.99999))

    def forward(self, features: list[Tensor]) -> AnchorPredictions:
        logits = per_cell(self.m, features).unflatten(-1, (-1, 5 + self.classes))
        grids = tuple((x.shape[2], x.shape[3]) for x in features)
        return AnchorPredictions(logits, *cell_centres(features, self.strides), grids)

    def decode(self, predictions: AnchorPredictions) -> tuple[Tensor, Tensor]:
        logits, centres, strides, grids = predictions
        anchors = torch.cat([self.anchors[level].expand(h * w, -1, -1) for level, (h, w) in enumerate(grids)])
        offsets, objectness, classes = logits.split([4, 1, self.classes], dim=-1)  # slices have a slow gradient
        boxes = decode_offsets(offsets, anchors) * strides[:, None] + centres.repeat(1, 2)[:, None]
        return boxes.flatten(1, 2), (objectness.float().sigmoid() * classes.float().sigmoid()).flatten(1, 2)

    def loss(self, settings: Loss) -> HeadLoss:
        return AnchorBasedLoss(self.anchors, self.strides, self.classes, settings)

    @torch.no_grad()
    def adapt(
        self, sizes: NDArray[np.floating], labels: NDArray[np.integer], images: int, imgsz: int, priors: bool
    ) -> None:
        """Set the priors, and fit the anchors if they are placeholders or too many boxes match none of them."""
        if not len(sizes):
            return
        anchors = self._in_pixels()
        before = recall(sizes, anchors)
        if self.placeholders or before < GOOD_RECALL:
            fitted = fit_anchors(sizes, anchors[..., 0].size).reshape(anchors.shape)
            if (after := recall(sizes, fitted)) > before or self.placeholders:
                log.info(f"Fitted the anchors to the data: {after:.1%} of the boxes match one, from {before:.1%}.")
                self.anchors.copy_(self._in_strides(fitted))
        super().adapt(sizes, labels, images, imgsz, priors)

    @torch.no_grad()
    def set_priors(self, sizes: NDArray[np.floating], labels: NDArray[np.integer], images: int, imgsz: int) -> None:
        anchors, strides = self._in_pixels(), np.array(self.strides)
        levels = mismatch(sizes, anchors).argmin(axis=1) // anchors.shape[1]
        rates = class_rates(levels, labels, self.classes, anchors.shape[1] * (imgsz / strides) ** 2, images)
        for level, bias in zip(rates, self._biases(), strict=True):
            chances = np.append(min(level.sum() * EARLY_TARGETS, 0.5), level / level.sum())
            bias[:, 4:] = torch.from_numpy(logit(chances))

    def outputs(self) -> list[nn.Module]:
        return list(self.m)

    def class_rows(self) -> dict[nn.Module, Tensor]:
        return dict.fromkeys(
            self.m, torch.arange(self.anchors.shape[1] * (5 + self.classes)).view(-1, 5 + self.classes)
        )

    def _biases(self) -> list[Tensor]:
        """Return views [K, 5 + C] of each level's bias."""
        return [output.get_parameter("bias").view(-1, 5 + self.classes) for output in self.m]

    def raw_branches(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """Make two convolutions of each level's one, so that INT8 has a scale for boxes and another for scores."""
        rows = self.class_rows().items()
        boxes = [_some_channels(conv, channels[:, :4]) for conv, channels in rows]
        return boxes, [_some_channels(conv, channels[:, 4:]) for conv, channels in rows]

    def anchor_sizes(self) -> Tensor:
        return self.anchors * self.anchors.new_tensor(self.strides)[:, None, None]

    def _in_pixels(self) -> NDArray[np.floating]:
        return self.anchors.cpu().numpy() * np.array(self.strides)[:, None, None]

    def _in_strides(self, anchors: NDArray[np.floating]) -> Tensor:
        """Give the smallest of `anchors` [L, K, 2] to the finest level, and convert pixels to each level's strides."""
        strides = np.array(self.strides)
        ordered = anchors[anchors.prod(axis=2).mean(axis=1).argsort()][strides.argsort().argsort()]
        return torch.tensor(ordered / strides[:, None, None], dtype=torch.float32)


def _some_channels(conv: nn.Module, channels: Tensor) -> nn.Module:
    part = copy.deepcopy(conv)
    for name, parameter in conv.named_parameters():
        setattr(part, name, nn.Parameter(parameter[channels.flatten()], requires_grad=False))
    return part

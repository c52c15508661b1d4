"""The anchor-free detection head, with or without a second, NMS-free branch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from detlab.cfg.loss import Loss
from detlab.models.blocks.conv import Conv
from detlab.models.blocks.registry import Channels, Feature, Repeats, register_block
from detlab.models.heads.base import Head, HeadLoss, cell_centres, per_cell
from detlab.models.heads.predictions import DualPredictions, Predictions, decode_boxes
from detlab.models.heads.priors import class_rates, distance_biases, levels_of, logit
from detlab.models.losses.anchor_free import AnchorFreeLoss, EndToEndLoss
from detlab.models.sites import ActivationFactory

EARLY_TARGETS = 3.0, 0.6  # the sum of one box's soft class targets early in training: one-to-many, one-to-one


def usual_widths(finest: int, classes: int, bins: int) -> dict[str, int]:
    """Return the hidden widths of a head whose first level has `finest` channels, where its arguments give none."""
    return {"box_width": max(16, finest // 4, 4 * bins), "class_width": max(finest, min(classes, 100))}


@register_block("Detect")
class Detect(Head):
    """A box branch (`cv2`) and a class branch (`cv3`) on each level.

    `end_to_end` adds a second pair, which learns to give one box for each object and sends no gradient to the neck.
    Without a `class_width`, the class branch is as wide as the finest level, or as the classes, up to 100.
    """

    def __init__(
        self,
        inputs: Sequence[Feature],
        classes: int,
        bins: Repeats = 16,
        depthwise: bool = False,
        end_to_end: bool = False,
        class_width: Channels | None = None,
        box_width: Channels | None = None,
        *,
        activation: ActivationFactory,
    ) -> None:
        super().__init__(inputs, classes)
        self.bins, self.end_to_end, self.nms_free = bins, end_to_end, end_to_end
        self.both_branches = end_to_end

        def stage(channels: int, width: int, separable: bool) -> nn.Module:
            if not separable:
                return Conv(channels, width, 3, activation=activation)
            spatial = Conv(channels, channels, 3, groups=channels, activation=activation)
            return nn.Sequential(spatial, Conv(channels, width, activation=activation))

        def branch(width: int, out: int, separable: bool = False) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(
                    stage(x.channels, width, separable), stage(width, width, separable), nn.Conv2d(width, out, 1)
                )
                for x in inputs
            )

        usual = usual_widths(inputs[0].channels, classes, bins)
        box_width = box_width or usual["box_width"]
        self.class_width = class_width = class_width or usual["class_width"]
        self.cv2, self.cv3 = branch(box_width, 4 * bins), branch(class_width, classes, depthwise)
        if end_to_end:
            self.one2one_cv2, self.one2one_cv3 = branch(box_width, 4 * bins), branch(class_width, classes, depthwise)

    def reset_parameters(self) -> None:
        """Start from flat distances, and from five objects of any class in a 640-pixel image on each level."""
        for boxes, classes in self._pairs():
            for stride, box_output, class_output in zip(self.strides, _last(boxes), _last(classes), strict=True):
                nn.init.constant_(box_output.get_parameter("bias"), 2.0)
                nn.init.constant_(class_output.get_parameter("bias"), math.log(5 / self.classes / (640 / stride) ** 2))
            boxes.load_state_dict(self.cv2.state_dict())
            classes.load_state_dict(self.cv3.state_dict())

    def forward(self, features: list[Tensor]) -> Predictions | DualPredictions:
        cells = cell_centres(features, self.strides)

        def predict(boxes: nn.ModuleList, classes: nn.ModuleList, inputs: list[Tensor]) -> Predictions:
            return Predictions(per_cell(boxes, inputs).unflatten(-1, (4, self.bins)), per_cell(classes, inputs), *cells)

        if self.both_branches:
            one_to_one = predict(self.one2one_cv2, self.one2one_cv3, [x.detach() for x in features])
            return DualPredictions(predict(self.cv2, self.cv3, features), one_to_one)
        return predict(*self._pairs()[int(self.nms_free)], features)  # torch 2.9 compiles no bool index

    def decode(self, predictions: Predictions | DualPredictions) -> tuple[Tensor, Tensor]:
        chosen = predictions[self.nms_free] if isinstance(predictions, DualPredictions) else predictions
        return decode_boxes(chosen.box_logits, chosen.centres, chosen.strides), chosen.class_logits.float().sigmoid()

    def loss(self, settings: Loss) -> HeadLoss:
        return (EndToEndLoss if self.end_to_end else AnchorFreeLoss)(self.strides, self.bins, settings)

    def fuse(self) -> None:
        """Run only the branch that `decode` reads."""
        self.both_branches = False

    @torch.no_grad()
    def set_priors(self, sizes: NDArray[np.floating], labels: NDArray[np.integer], images: int, imgsz: int) -> None:
        levels = levels_of(sizes, self.strides)
        rates = class_rates(levels, labels, self.classes, (imgsz / np.array(self.strides)) ** 2, images)
        for (boxes, classes), targets in zip(self._pairs(), EARLY_TARGETS, strict=False):
            for level, (box_output, class_output) in enumerate(zip(_last(boxes), _last(classes), strict=True)):
                distances = distance_biases(sizes[levels == level] / self.strides[level], self.bins)
                box_output.get_parameter("bias").copy_(torch.from_numpy(distances).flatten())
                class_output.get_parameter("bias").copy_(
                    torch.from_numpy(logit((rates[level] * targets).clip(max=0.5)))
                )

    def fixed_widths(self) -> dict[str, int]:
        return {"class_width": self.class_width}

    def outputs(self) -> list[nn.Module]:
        return [output for pair in self._pairs() for branch in pair for output in _last(branch)]

    def raw_branches(self) -> tuple[nn.ModuleList, nn.ModuleList]:
        return self._pairs()[self.nms_free]

    def class_branches(self) -> list[nn.Module]:
        return [classes for _, classes in self._pairs()]

    def class_rows(self) -> dict[nn.Module, Tensor]:
        return {output: torch.arange(self.classes)[None] for _, classes in self._pairs() for output in _last(classes)}

    def _pairs(self) -> list[tuple[nn.ModuleList, nn.ModuleList]]:
        """Return the box and class branches: one-to-many, then one-to-one if there is one."""
        return [(self.cv2, self.cv3), *([(self.one2one_cv2, self.one2one_cv3)] if self.end_to_end else [])]


def _last(branch: nn.ModuleList) -> Iterator[nn.Module]:
    return (level.get_submodule("2") for level in branch)

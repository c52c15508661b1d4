"""What the trainer and the validator know of a detection head."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from detlab.cfg.loss import Loss
from detlab.models.blocks.registry import Feature, Fusable
from detlab.models.losses.targets import Targets
from detlab.utils.errors import DetlabError


class HeadLoss(Protocol):
    """Gives one number for each of its `terms`: the loss of an average image. `progress` goes from 0 to 1 over the run.

    Shapes depend on those of the inputs alone, and nothing is read back to the host, so that it fits a CUDA graph.
    """

    terms: tuple[str, ...]

    def __call__(self, predictions: Any, targets: Targets, progress: Tensor) -> Tensor: ...


class Head(Fusable, ABC):
    """The last layer of a detector. It reads one feature map for each level.

    A head of your own needs `forward`, `decode` and, to be trained, `loss`. The other methods are optional.
    """

    nms_free = False
    """Whether `decode` gives one box for each object, so that the top scores are the detections."""

    def __init__(self, inputs: Sequence[Feature], classes: int) -> None:
        super().__init__()
        self.strides = tuple(feature.stride for feature in inputs)
        self.classes = classes

    @abstractmethod
    def decode(self, predictions: Any) -> tuple[Tensor, Tensor]:
        """Return dense boxes [B, A, 4] as xyxy pixels and scores [B, A, C], in fp32, from what `forward` gave."""

    def loss(self, settings: Loss) -> HeadLoss:
        """Return the loss that trains this head. It is asked for once the head is on its device."""
        raise DetlabError(f"The head {type(self).__name__} cannot be trained: give it a `loss` method.")

    def adapt(
        self, sizes: NDArray[np.floating], labels: NDArray[np.integer], images: int, imgsz: int, priors: bool
    ) -> None:
        """Suit a new head to the boxes of `images` training images: `sizes` [M, 2] in pixels, and `labels` [M].

        With `priors`, the output biases start from the data.
        """
        if priors:
            self.set_priors(sizes, labels, images, imgsz)

    def set_priors(self, sizes: NDArray[np.floating], labels: NDArray[np.integer], images: int, imgsz: int) -> None:
        """Start the output biases from the boxes, which are given as for `adapt`."""

    def fixed_widths(self) -> dict[str, int]:
        """Return the arguments that keep the hidden layers as they are when the number of classes changes."""
        return {}

    def outputs(self) -> list[nn.Module]:
        """Return the convolutions that give the predictions."""
        return []

    def raw_branches(self) -> tuple[Iterable[nn.Module], Iterable[nn.Module]]:
        """Return each level's layers that give its box map, and those that give its class map, for the raw layout."""
        raise DetlabError(f"The head {type(self).__name__} has no raw layout. Export it with --layout detlab.")

    def anchor_sizes(self) -> Tensor | None:
        """Return the widths and heights [L, K, 2] of each level's anchors in pixels, if it has any."""
        return None

    def class_branches(self) -> list[nn.Module]:
        """Return the layers that serve the class scores alone."""
        return []

    def class_rows(self) -> dict[nn.Module, Tensor]:
        """Return the channels [G, R] of each output with class scores. In each of G groups, the last C are classes."""
        return {}


def cell_centres(features: Sequence[Tensor], strides: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return the centres [A, 2] in pixels and the strides [A, 1] of all levels' cells, always in fp32."""
    levels = []
    for feature, stride in zip(features, strides, strict=True):
        rows, columns = (torch.arange(n, device=feature.device, dtype=torch.float32) + 0.5 for n in feature.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        levels.append(torch.stack([x, y, torch.ones_like(x)], dim=-1).flatten(0, 1) * stride)
    cells = torch.cat(levels)
    return cells[:, :2], cells[:, 2:]


def per_cell(layers: nn.ModuleList, features: Sequence[Tensor]) -> Tensor:
    """Return [B, A, channels]: each level's layer on its feature map, in the order of `cell_centres`."""
    return torch.cat([layer(x).permute(0, 2, 3, 1).flatten(1, 2) for layer, x in zip(layers, features, strict=True)], 1)

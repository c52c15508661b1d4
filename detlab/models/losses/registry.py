"""The registry of losses, and the box and class losses that come with it."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from detlab.cfg.loss import Share
from detlab.models.blocks.registry import Registered
from detlab.models.choices import parse_choice
from detlab.models.losses.targets import EPSILON, complete_iou
from detlab.models.registry import Registry, bind
from detlab.utils.errors import DetlabError

LOSSES = Registry("loss")
Power = Annotated[float, Field(ge=0, le=16)]


def register_loss(name: str) -> Callable[[Registered], Registered]:
    """Make a function on tensors available to one of three settings under `name`.

    - `loss.box_loss` calls it with predicted and true xyxy boxes [N, 4], for a loss of each pair [N].
    - `loss.class_loss` calls it with logits and their targets [N, C], for a loss of each score [N, C].
    - `loss.whole_loss` gives it whichever it names of `predictions`, `targets`, `usual`, `progress`, `images` and
      `model`, for a dictionary of scalar terms. `usual` is that dictionary of the head's own loss.

    The parameters after those are the user's to set, as in `loss.box_loss="name(0.5)"`.
    """
    LOSSES.check_names(name)

    def register(function: Registered) -> Registered:
        if inspect.isclass(function) or not callable(function):
            raise DetlabError(f"The loss '{name}' must be a function on tensors, not {function!r}.")
        LOSSES.add(function, name)
        return function

    return register


def chosen_loss(text: str, supplied: int) -> partial[Tensor]:
    """Return the loss that `text` names, with the arguments that follow its first `supplied` ones."""
    name, positional, keywords = parse_choice(text, LOSSES)
    try:
        arguments = bind(name, partial(LOSSES[name], *[None] * supplied), positional, keywords)
    except ValueError as error:
        raise DetlabError(f"The loss {name} must take {supplied} tensors: a prediction and its target.") from error
    return partial(LOSSES[name], **arguments)


class BoxLoss:
    """What `loss.box_loss` names, for xyxy boxes [..., 4] that broadcast."""

    def __init__(self, text: str) -> None:
        self.function = chosen_loss(text, 2)
        self.is_ciou = self.function.func is ciou

    def __call__(self, predicted: Tensor, truth: Tensor, counted: Tensor) -> Tensor:
        """Pairs that are not `counted` [...] have a loss and a gradient of 0, even if the function gives them NaN."""
        pairs = torch.broadcast_tensors(predicted.where(counted[..., None], predicted.detach()), truth)
        losses = self.function(*(boxes.flatten(0, -2) for boxes in pairs))
        if losses.shape not in ((counted.numel(),), (counted.numel(), 1)):
            raise ValueError("a box loss must give one value for each pair of boxes, and not their sum or mean")
        return losses.reshape(counted.shape).where(counted, 0)


class ClassLoss:
    """What `loss.class_loss` names. It turns logits and targets [..., C] into the sums over the classes [...]."""

    def __init__(self, text: str) -> None:
        self.function = chosen_loss(text, 2)
        self.is_bce = self.function.func is bce

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        rows = logits.flatten(0, -2)
        losses = self.function(rows, targets.flatten(0, -2))
        if losses.shape != rows.shape:
            raise ValueError("a class loss must give one value for each logit, and not their sum or mean")
        return losses.sum(dim=1).view(logits.shape[:-1])


@register_loss("ciou")
def ciou(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the complete IoU loss (Zheng et al., arXiv 1911.08287)."""
    return 1 - complete_iou(predicted.T, truth.T)


@register_loss("giou")
def giou(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the generalised IoU loss (Rezatofighi et al., arXiv 1902.09630)."""
    iou, union, hull, _ = _compare(predicted, truth)
    return 2 - iou - union / (_area(hull) + EPSILON)


@register_loss("diou")
def diou(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the distance IoU loss (Zheng et al., arXiv 1911.08287)."""
    iou, _, hull, shift = _compare(predicted, truth)
    return 1 - iou + shift.square().sum(dim=1) / (hull.square().sum(dim=1) + EPSILON)


@register_loss("siou")
def siou(predicted: Tensor, truth: Tensor, theta: Annotated[float, Field(ge=1, le=16)] = 4.0) -> Tensor:
    """Return the SCYLLA IoU loss (Gevorgyan, arXiv 2205.12740)."""
    iou, _, hull, shift = _compare(predicted, truth)
    # The paper's angle cost, 1 − 2·sin²(angle − π/4), is sin(2·angle), which needs neither a root nor an arcsine.
    angle = 2 * _area(shift.abs()) / (shift.square().sum(dim=1) + EPSILON)
    distance = 1 - torch.exp((angle[:, None] - 2) * (shift / (hull + EPSILON)).square())
    ours, theirs = _sides(predicted), _sides(truth)
    shape = (1 - torch.exp(-(ours - theirs).abs() / (torch.maximum(ours, theirs) + EPSILON))).pow(theta)
    return 1 - iou + (distance + shape).sum(dim=1) / 2


@register_loss("bce")
def bce(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the binary cross-entropy."""
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


@register_loss("focal")
def focal(logits: Tensor, targets: Tensor, gamma: Power = 2.0, alpha: Share = 0.25) -> Tensor:
    """Return the focal loss (Lin et al., arXiv 1708.02002), which treats soft targets as torchvision's does."""
    scores = logits.sigmoid()
    error = scores.lerp(1 - scores, targets).clamp(min=EPSILON)  # a gamma below 1 has no gradient at 0
    return bce(logits, targets) * error.pow(gamma) * (1 - alpha + (2 * alpha - 1) * targets)


@register_loss("varifocal")
def varifocal(logits: Tensor, targets: Tensor, gamma: Power = 2.0, alpha: Share = 0.75) -> Tensor:
    """Return the varifocal loss (Zhang et al., arXiv 2008.13367)."""
    return bce(logits, targets) * targets.where(targets > 0, alpha * torch.exp(gamma * F.logsigmoid(logits)))


def _compare(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the IoU and the union's area [N], and the sides of the hull and the shift between the centres [N, 2]."""
    least, most = torch.minimum(first, second), torch.maximum(first, second)
    shared = _area((least[:, 2:] - most[:, :2]).clamp(min=0))
    union = _area(_sides(first)) + _area(_sides(second)) - shared
    moves = first - second
    return shared / (union + EPSILON), union, most[:, 2:] - least[:, :2], (moves[:, :2] + moves[:, 2:]) / 2


def _sides(boxes: Tensor) -> Tensor:
    """Return the widths and heights [N, 2]. A head with one bin can predict negative ones, which count as 0."""
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0)


def _area(sides: Tensor) -> Tensor:
    return sides[:, 0] * sides[:, 1]

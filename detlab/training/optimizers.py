"""The optimizers, as arithmetic on flat groups of parameters.

Every number that moves is a tensor, so that a CUDA graph sees it move. To skip an update, the step passes zero
gradients, a learning rate of 0 and a momentum of 1, which leave all state as it is.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from detlab.cfg.settings import ResolvedSettings
from detlab.training.flat import ParameterGroup
from detlab.utils.devices import exact_fp32

BETA2 = 0.999
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
GRAM_MULTIPLE = 64  # Gram matrices are padded with zeros to a multiple of this, so that more of them share a batch


@dataclass(frozen=True)
class Update:
    """What all parameter groups share in one update. The scalars that follow from it are computed once."""

    settings: ResolvedSettings
    momentum: Tensor
    applied: Tensor  # 1, or 0 if this update is skipped
    step: Tensor  # the updates applied so far, with this one

    @cached_property
    def lerp_weights(self) -> tuple[Tensor, Tensor]:
        """The shares of the new gradient in `exp_avg` and in `exp_avg_sq`."""
        return 1 - self.momentum, (1 - BETA2) * self.applied

    @cached_property
    def bias_corrections(self) -> tuple[Tensor, Tensor]:
        return 1 - self.settings.momentum**self.step, 1 - BETA2**self.step

    def weight_decay(self, group: ParameterGroup) -> float:
        return self.settings.weight_decay if group.kind in ("hidden", "output") else 0.0


def sgd(group: ParameterGroup, lr: Tensor, update: Update) -> None:
    """Apply SGD with Nesterov momentum, with the weight decay added to the gradient."""
    gradients = group.gradients.addcmul_(group.weights, update.weight_decay(group) * update.applied)
    velocity = group.exp_avg.mul_(update.momentum).add_(gradients)
    group.weights.addcmul_(gradients.addcmul_(velocity, update.momentum), -lr)


def adamw(group: ParameterGroup, lr: Tensor, update: Update) -> None:
    """Apply AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""
    (weight1, weight2), (correction1, correction2) = update.lerp_weights, update.bias_corrections
    group.exp_avg.lerp_(group.gradients, weight1)
    group.exp_avg_sq.lerp_(group.gradients.square_(), weight2)
    denominator = (group.exp_avg_sq / correction2).sqrt_().add_(1e-8)
    if weight_decay := update.weight_decay(group):
        group.weights.mul_(1 - lr * weight_decay)
    group.weights.addcdiv_(group.exp_avg * (lr / correction1), denominator, value=-1)


def muon(group: ParameterGroup, lr: Tensor, update: Update) -> None:
    """Apply Muon (Jordan et al., 2024) to the hidden weights, and AdamW to the rest."""
    if group.kind != "hidden":
        adamw(group, lr * update.settings.adamw_ratio, update)
        return
    group.weights.mul_(1 - lr * update.weight_decay(group))
    _descend_orthogonally(group, group.exp_avg, lr, update, lambda rows, columns: max(rows / columns, 1) ** 0.5)


def musgd(group: ParameterGroup, lr: Tensor, update: Update) -> None:
    """Apply YOLO26's optimizer: a fifth of a Muon step, whose momentum takes the second buffer, then an SGD step."""
    if group.kind in ("hidden", "output"):
        _descend_orthogonally(group, group.exp_avg_sq, lr, update, lambda rows, columns: 0.2)
    sgd(group, lr, update)


@exact_fp32()  # under TF32, iterating on the Gram matrix is unstable
def _descend_orthogonally(
    group: ParameterGroup, exp_avg: Tensor, lr: Tensor, update: Update, gain: Callable[[int, int], float]
) -> None:
    nesterov = group.gradients.lerp(exp_avg.lerp_(group.gradients, update.lerp_weights[0]), update.momentum)
    by_gram_size = defaultdict(list)
    for weights, direction in zip(group.matrices(group.weights), group.matrices(nesterov), strict=True):
        by_gram_size[math.ceil(min(weights.shape[1:]) / GRAM_MULTIPLE)].append((weights, direction))
    for pairs in by_gram_size.values():
        factors = orthogonalising_factors([direction for _, direction in pairs], lr)
        for (weights, direction), factor in zip(pairs, factors, strict=True):
            _, rows, columns = weights.shape
            left, right = (factor, direction) if rows <= columns else (direction, factor.mT)
            weights.baddbmm_(left, right, alpha=-gain(rows, columns))


def orthogonalising_factors(stacks: Sequence[Tensor], scale: Tensor | float = 1) -> list[Tensor]:
    """For stacks of matrices X [N, R, C], return F so that the singular values of F·X are near `scale`.

    For a tall X, it is those of X·Fᵀ. Each of Muon's five Newton-Schulz steps multiplies X by a polynomial in the Gram
    matrix X·Xᵀ. Iterating on that small square alone takes under half the arithmetic, and all stacks share one batch.
    """
    wide = [stack if stack.shape[1] <= stack.shape[2] else stack.mT for stack in stacks]
    counts, side = [len(stack) for stack in wide], max(stack.shape[1] for stack in wide)

    def corners(squares: Tensor) -> list[Tensor]:
        return [part[:, : x.shape[1], : x.shape[1]] for part, x in zip(squares.split(counts), wide, strict=True)]

    def polynomial(gram: Tensor) -> Tensor:
        a, b, c = NEWTON_SCHULZ
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    gram = wide[0].new_zeros(sum(counts), side, side)
    for corner, stack in zip(corners(gram), wide, strict=True):
        corner.baddbmm_(stack, stack.mT, beta=0)
    squared_norms = gram.diagonal(dim1=1, dim2=2).sum(dim=1).add_(1e-14).view(-1, 1, 1)
    product = factor = polynomial(gram.div_(squared_norms))
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return corners(product.mul_(scale * squared_norms.rsqrt()))


@dataclass(frozen=True)
class Optimizer:
    update: Callable[[ParameterGroup, Tensor, Update], None]  # may overwrite the gradients
    lr: float  # this and the next are what `auto` starts from
    weight_decay: float
    adaptive: bool  # the size of its steps does not follow the gradient's, so long runs need a lower learning rate
    class_branch_lr: float = 1


OPTIMIZERS = {
    "muon": Optimizer(muon, lr=0.02, weight_decay=0.02, adaptive=True),
    "adamw": Optimizer(adamw, lr=0.002, weight_decay=0.02, adaptive=True),
    "sgd": Optimizer(sgd, lr=0.01, weight_decay=0.0005, adaptive=False),
    "musgd": Optimizer(musgd, lr=0.01, weight_decay=0.0005, adaptive=False, class_branch_lr=3),
}

"""The optimisers, as arithmetic on flat groups of parameters.

Every number that moves is a tensor, so that a captured step sees it move. To skip an update, the step passes zero
gradients, a rate of 0 and a momentum of 1, which leave all state as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from detlab.cfg.settings import Settings
from detlab.training.flat import Group

SECOND_BETA = 0.999
NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


class Pace(NamedTuple):
    rate: Tensor
    momentum: Tensor
    taken: Tensor  # 1, or 0 if this update is skipped
    updates: Tensor  # taken so far, with this one


Memory = list[Tensor]  # two tensors like the group's weights, which start at zero


def sgd(group: Group, memory: Memory, pace: Pace, settings: Settings) -> None:
    """Nesterov momentum, with the weight decay added to the gradient."""
    gradients = group.gradients.addcmul_(group.weights, _decay(group, settings) * pace.taken)
    velocity = memory[0].mul_(pace.momentum).add_(gradients)
    group.weights.addcmul_(gradients.addcmul_(velocity, pace.momentum), -pace.rate)


def adamw(group: Group, memory: Memory, pace: Pace, settings: Settings) -> None:
    mean = memory[0].lerp_(group.gradients, 1 - pace.momentum)
    square = memory[1].lerp_(group.gradients.square_(), (1 - SECOND_BETA) * pace.taken)
    updates = pace.updates.clamp(min=1)
    spread = (square / (1 - SECOND_BETA**updates)).sqrt_().add_(1e-8)
    group.weights.mul_(1 - pace.rate * _decay(group, settings))
    group.weights.addcdiv_(mean * (-pace.rate / (1 - float(settings.momentum) ** updates)), spread)


def muon(group: Group, memory: Memory, pace: Pace, settings: Settings) -> None:
    """Orthogonalised momentum for the hidden weights, and AdamW for the rest."""
    if group.kind != "hidden":
        adamw(group, memory, pace._replace(rate=pace.rate * settings.adamw_ratio), settings)
        return
    group.weights.mul_(1 - pace.rate * _decay(group, settings))
    _descend_orthogonally(group, memory[0], pace, lambda rows, columns: max(rows / columns, 1) ** 0.5)


def musgd(group: Group, memory: Memory, pace: Pace, settings: Settings) -> None:
    """YOLO26's optimiser: a fifth of a Muon step and then an SGD step, with thrice the rate in the class branches."""
    pace = pace._replace(rate=pace.rate * (3 if group.in_class_branch else 1))
    if group.kind in ("hidden", "output"):
        _descend_orthogonally(group, memory[1], pace, lambda rows, columns: 0.2)
    sgd(group, memory, pace, settings)


def _descend_orthogonally(group: Group, mean: Tensor, pace: Pace, gain: Callable[[int, int], float]) -> None:
    nesterov = group.gradients.lerp(mean.lerp_(group.gradients, 1 - pace.momentum), pace.momentum)
    for weights, direction in zip(group.matrices(group.weights), group.matrices(nesterov), strict=True):
        weights.addcmul_(orthogonalise(direction), pace.rate, value=-gain(*weights.shape[1:]))


def orthogonalise(matrices: Tensor) -> Tensor:
    """[N, R, C] with every singular value moved near 1, by five Newton-Schulz steps.

    Each step multiplies X by a polynomial in X·Xᵀ. Following that small square alone, and multiplying X once at the
    end, gives the same result with under half the arithmetic for 3 × 3 kernels.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)

    def polynomial(gram: Tensor) -> Tensor:
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        return factor

    gram = matrices @ matrices.mT
    product = factor = polynomial(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = polynomial(gram)
        product = factor @ product
    return product @ matrices


def _decay(group: Group, settings: Settings) -> float:
    return float(settings.weight_decay) if group.kind in ("hidden", "output") else 0.0


@dataclass(frozen=True)
class Optimiser:
    update: Callable[[Group, Memory, Pace, Settings], None]  # may overwrite the gradients
    rate: float  # what `auto` stands for
    decay: float
    adaptive: bool  # the size of its steps does not follow the gradient's, so long runs need a lower rate


OPTIMISERS = {
    "muon": Optimiser(muon, rate=0.02, decay=0.02, adaptive=True),
    "adamw": Optimiser(adamw, rate=0.002, decay=0.02, adaptive=True),
    "sgd": Optimiser(sgd, rate=0.01, decay=0.0005, adaptive=False),
    "musgd": Optimiser(musgd, rate=0.01, decay=0.0005, adaptive=False),
}

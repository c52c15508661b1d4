"""BatchNorm as a run wants it: with its momentum, frozen along with its layer, or shared between the ranks."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from detlab.cfg.settings import Settings
from detlab.models.detector import Detector
from detlab.utils import ranks


def training_copy(model: Detector, settings: Settings, device: torch.device) -> Detector:
    """The model on its device, in training mode."""
    model = copy.deepcopy(model).to(device).train()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = settings.bn_momentum
            norm.train(not norm.affine or norm.weight.requires_grad)
            if norm.training and settings.sync_bn and ranks.count() > 1:
                norm.forward = partial(_over_all_ranks, norm)  # type: ignore[method-assign]
    return model


def _over_all_ranks(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    """Unlike torch's SyncBatchNorm, this also runs on CPUs. Every rank's `x` has the same shape."""
    variance, mean = torch.var_mean(x.float(), dim=(0, 2, 3), correction=0)
    mean, square = _MeanOverRanks.apply(torch.stack([mean, variance + mean.square()]))
    variance, count = (square - mean.square()).clamp(min=0), x[:, 0].numel() * ranks.count()
    if norm.running_mean is not None and norm.running_var is not None and norm.momentum:
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(variance.detach() * count / (count - 1), norm.momentum)
    scale = (variance + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    shift = (norm.bias if norm.affine else 0) - mean * scale
    return torch.addcmul(shift[:, None, None], x, scale[:, None, None]).to(x.dtype)


class _MeanOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: object, tensor: Tensor) -> Tensor:
        return ranks.mean(tensor.clone())

    @staticmethod
    def backward(context: object, gradient: Tensor) -> Tensor:
        return ranks.mean(gradient.clone())

"""Tensors in which a convolution has a bias, or has swallowed its BatchNorm, laid out as a Conv holds them."""

import torch
from torch import Tensor, nn

from detlab.models.blocks.conv import Conv, ParallelConvs


def unfuse(model: nn.Module, tensors: dict[str, Tensor]) -> bool:
    """Rewrite `tensors` for a new `model`, keeping its outputs in inference. Tells whether a BatchNorm was missing."""
    fused = False
    for name, module in model.named_modules():
        if f"{name}.conv.bias" not in tensors:
            continue
        if isinstance(module, ParallelConvs):
            _part_branches(name, module, tensors)
        elif isinstance(module, Conv) and isinstance(module.bn, nn.BatchNorm2d):
            bias, mean = f"{name}.conv.bias", f"{name}.bn.running_mean"
            if mean not in tensors:
                neutral = module.bn.state_dict() | {"running_var": module.bn.get_buffer("running_var") - module.bn.eps}
                tensors |= {f"{name}.bn.{key}": tensor for key, tensor in neutral.items()}
                tensors[f"{name}.bn.bias"], fused = tensors.pop(bias), True
            elif tensors[mean].shape == tensors[bias].shape:  # as in the released YOLO12 files
                tensors[mean] = tensors[mean].float() - tensors.pop(bias).float()
    return fused


def _part_branches(name: str, module: ParallelConvs, tensors: dict[str, Tensor]) -> None:
    """The largest branch gets the one convolution that the file holds, and the others get zeros."""
    large, *others = module.branch_names
    for key in ("conv.weight", "conv.bias"):
        if f"{name}.{key}" in tensors:
            tensors[f"{name}.{large}.{key}"] = tensors.pop(f"{name}.{key}")
    for other in others:
        weight = module.get_parameter(f"{other}.conv.weight")
        tensors[f"{name}.{other}.conv.weight"] = torch.zeros_like(weight)
        tensors[f"{name}.{other}.conv.bias"] = torch.zeros(len(weight))

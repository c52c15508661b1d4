"""Quantisation-aware training: a network rounds as it will in INT8 (Jacob et al., arXiv 1712.05877)."""

from functools import partial

import torch
from torch import Tensor, nn

from detlab.models.detector import Detector

FROM_PROGRESS = 0.85


class Rounding:
    """Makes a model round its convolutions' weights, and what enters and leaves its activations, near a run's end.

    As in the exported files, weights have a scale for each channel, which folding a BatchNorm in does not disturb, and
    a feature map's range is the mean of its images' ranges. Gradients pass straight through.
    """

    def __init__(self, model: Detector) -> None:
        self.on = torch.tensor(False)
        for site in model.sites().values():
            if site.activation.name != "relu":  # which is part of its convolution
                site.register_forward_pre_hook(lambda _, inputs: self._features(inputs[0]))
            site.register_forward_hook(lambda _, __, output: self._features(output))
        for module in model.modules():
            if type(module) is nn.Conv2d:
                module.forward = partial(self._convolve, module)  # type: ignore[method-assign]

    def follow(self, progress: Tensor) -> None:
        self.on = progress >= FROM_PROGRESS

    @property
    def _idle(self) -> bool:
        return self.on.is_cpu and not self.on  # a GPU's step must not read anything back

    def _features(self, x: Tensor) -> Tensor:
        if self._idle:
            return x
        values, sides = x.detach().float(), tuple(range(1, x.ndim))
        low, high = values.amin(sides).mean().clamp(max=0), values.amax(sides).mean().clamp(min=0)
        step = (high - low).clamp(min=1e-6) / 255
        return self._as(x, values.clamp(low, high).div_(step).round_().mul_(step))

    def _convolve(self, convolution: nn.Conv2d, x: Tensor) -> Tensor:
        weight: Tensor = convolution.weight
        if not self._idle:
            step = weight.detach().abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-9) / 127
            weight = self._as(weight, (weight.detach() / step).round() * step)
        return convolution._conv_forward(x, weight, convolution.bias)

    def _as(self, x: Tensor, rounded: Tensor) -> Tensor:
        return x + (rounded.to(x.dtype) - x.detach()) * self.on

"""The recipe's schedule: how it scales with the length of a run, and what changes as the run goes from 0 to 1."""

import math
from typing import Any, NamedTuple

from detlab.cfg.settings import ResolvedSettings, Settings
from detlab.cfg.units import share
from detlab.training.optimizers import OPTIMIZERS
from detlab.training.torch_optimizers import own_defaults

USUAL_STEPS, USUAL_EPOCHS = 1000, 100
# Fine-tuning's learning rate, as a share of that from scratch: for the head, and where all layers take one rate.
HEAD_LR, ONE_RATE_LR = 0.4, 0.25
PRETRAINED_LR, MOST_PRETRAINED_LR = 0.12, 0.3  # as shares of the head's, in the usual epochs and in few
USUAL_FILTER_NORM = 0.5  # that of YOLOv5n's weights, on which those shares were tuned


class Hyperparameters(NamedTuple):
    """The numbers that move from step to step. The step takes them as one tensor."""

    lr: float
    bias_lr: float
    momentum: float
    progress: float


class ScheduledStep(NamedTuple):
    """What the schedule prescribes for one step."""

    hyperparameters: Hyperparameters
    imgsz: int
    mosaic: bool
    accumulate: int  # batches in an update


class Phase(NamedTuple):
    """A stretch of a run at one image size."""

    until: float
    size: int


def scaled_to_length(
    settings: Settings, batch: int, steps: int, epochs: float, filter_norm: float | None
) -> dict[str, Any]:
    """Return what `auto` stands for in the optimizer and the augmentation, in a run of this length.

    `filter_norm` is that of the pretrained layers, or None if there are none to protect.
    """
    # Overfitting and forgetting take many passes over the data. Before that, guarding against them slows learning.
    caution = min(epochs / USUAL_EPOCHS, 1) ** (1 / 3)
    chosen: dict[str, Any] = {"augment": settings.augment.at_strength(caution), "pretrained_lr": 1.0}
    if filter_norm:
        # A step turns short filters further than long ones. And without `weights`, the head takes the whole rate.
        sturdiness = min(filter_norm / USUAL_FILTER_NORM * (1 if settings.weights else HEAD_LR), 1)
        chosen["pretrained_lr"] = float(f"{min(PRETRAINED_LR / caution, MOST_PRETRAINED_LR) * sturdiness:.3g}")
    if settings.optimizer not in OPTIMIZERS:
        return own_defaults(settings) | chosen

    optimizer = OPTIMIZERS[settings.optimizer]
    lr, weight_decay, momentum = optimizer.lr, optimizer.weight_decay, 0.9
    if optimizer.adaptive:
        # Few steps must each go further, and cannot wait for a long average. Many steps need less noise.
        scale = (USUAL_STEPS / steps) ** 0.25
        momentum = 1 - 0.1 * min(max(scale**2, 1), 2)
        if not settings.weights:
            lr *= min(scale, 1.5)
        elif filter_norm and settings.pretrained_lr != 1:
            lr *= min(scale, 1.5) * HEAD_LR
        else:
            lr *= min(scale, 1) * ONE_RATE_LR
    else:
        weight_decay *= batch * _accumulation(settings, batch) / 64
    return chosen | {"lr": float(f"{lr:.3g}"), "weight_decay": weight_decay, "momentum": round(momentum, 3)}


def size_phases(settings: Settings, imgsz: int, stride: int, least_size: float) -> list[Phase]:
    """Return the image sizes of progressive resizing. None is below `least_size`, and the last is `imgsz`."""
    lowest = math.ceil(least_size / stride) * stride
    early = [
        Phase(until, min(max(round(part * imgsz / stride) * stride, lowest), imgsz))
        for until, part in sorted(settings.progressive)
    ]
    return [*early, Phase(1, imgsz)]


def schedule_at(progress: float, epochs: float, settings: ResolvedSettings, phases: list[Phase]) -> ScheduledStep:
    """Look up the schedule. `epochs` is the length of the whole run, for the spans that are given in epochs."""
    warmup = min(share(settings.warmup, epochs), 1 - 1 / max(epochs, 2))
    hold = share(settings.hold, epochs)
    warmed = min(progress / warmup, 1) if warmup else 1

    decayed = (progress - hold) / (1 - hold) if progress > hold else 0
    if settings.decay == "cosine":
        decayed = (1 - math.cos(math.pi * decayed)) / 2
    lr, momentum = settings.lr * _lerp(1, settings.final_lr, decayed), settings.momentum
    if settings.warmup_momentum is not None:
        momentum = _lerp(settings.warmup_momentum, momentum, warmed)
    return ScheduledStep(
        Hyperparameters(lr * warmed, _lerp(settings.warmup_bias_lr, lr, warmed), momentum, progress),
        imgsz=next(size for until, size in phases if progress <= until),
        mosaic=progress < 1 - share(settings.augment.close_mosaic, epochs),
        accumulate=round(_lerp(1, _accumulation(settings, settings.batch), warmed)),
    )


def _accumulation(settings: Settings, batch: int) -> int:
    return max(round((settings.nominal_batch or 1) / batch), 1)


def _lerp(start: float, end: float, part: float) -> float:
    return start + (end - start) * part

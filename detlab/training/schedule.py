"""What changes over a run, as a function of its progress from 0 to 1."""

import math
from typing import NamedTuple

from detlab.cfg.settings import Settings
from detlab.cfg.units import share


class Numbers(NamedTuple):
    """What the step takes as a tensor."""

    rate: float
    bias_rate: float
    momentum: float
    progress: float


class Moment(NamedTuple):
    numbers: Numbers
    size: int
    mosaic: bool
    accumulate: int  # batches in an update


class Phase(NamedTuple):
    until: float
    size: int


def phases(settings: Settings, stride: int, least_size: float) -> list[Phase]:
    """The image sizes of a run. None is below `least_size`, and the last is `imgsz`."""
    imgsz = int(settings.imgsz)
    lowest = math.ceil(least_size / stride) * stride
    early = [
        Phase(until, min(max(round(part * imgsz / stride) * stride, lowest), imgsz))
        for until, part in sorted(settings.progressive)
    ]
    return [*early, Phase(1, imgsz)]


def accumulation(settings: Settings) -> int:
    return max(round((settings.nominal_batch or 1) / int(settings.batch)), 1)


def moment_at(progress: float, epochs: float, settings: Settings, sizes: list[Phase]) -> Moment:
    """`epochs` is the length of the whole run, for the spans that are given in epochs."""
    warmup = min(share(settings.warmup, epochs), 1 - 1 / max(epochs, 2))
    hold = share(settings.hold, epochs)
    warm = min(progress / warmup, 1) if warmup else 1

    fallen = (progress - hold) / (1 - hold) if progress > hold else 0
    fallen = (1 - math.cos(math.pi * fallen)) / 2 if settings.decay == "cosine" else fallen
    rate = float(settings.lr) * _between(1, settings.final_lr, fallen)
    momentum = float(settings.momentum)
    if settings.warmup_momentum is not None:
        momentum = _between(settings.warmup_momentum, momentum, warm)
    return Moment(
        Numbers(rate * warm, _between(settings.warmup_bias_lr, rate, warm), momentum, progress),
        size=next(size for until, size in sizes if progress <= until),
        mosaic=progress < 1 - share(settings.augment.close_mosaic, epochs),
        accumulate=round(_between(1, accumulation(settings), warm)),
    )


def _between(start: float, end: float, part: float) -> float:
    return start + (end - start) * part

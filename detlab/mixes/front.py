"""The mixes that no other beats in both speed and accuracy: first as the layers predict, and then as measured."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from detlab.deploy.pricing import TargetCost
from detlab.mixes.layers import LayerChange

Item = TypeVar("Item")
DIGITS = 4  # to which savings are told apart, which bounds the size of the front


class PredictedMix(NamedTuple):
    saving: float
    error: float
    choices: dict[int, str]


@dataclass(frozen=True)
class Mix:
    act: str  # as `--act` takes it; empty for the original
    speedup: float
    AP: float  # the mAP50-95 on the choosing images, after alignment alone
    cost: TargetCost


def predicted_front(changes: Sequence[LayerChange]) -> list[PredictedMix]:
    """Solve the multiple-choice knapsack for every saving at once, layer by layer. The least saving comes first."""
    front = [PredictedMix(0, 0, {})]
    for layer in sorted({change.layer for change in changes}):
        front += [
            PredictedMix(mix.saving + change.saving, mix.error + change.error, mix.choices | {layer: change.act})
            for change in changes
            if change.layer == layer
            for mix in front
        ]
        front = _unbeaten(front, lambda mix: (round(mix.saving, DIGITS), -mix.error))
    return front


def measured_front(mixes: Iterable[Mix]) -> list[Mix]:
    """Return the front from its slowest mix to its fastest."""
    return _unbeaten(mixes, lambda mix: (mix.speedup, mix.AP))


def _unbeaten(items: Iterable[Item], merits: Callable[[Item], tuple[float, float]]) -> list[Item]:
    kept: list[Item] = []
    for item in sorted(items, key=merits, reverse=True):
        if not kept or merits(item)[1] > merits(kept[-1])[1]:
            kept.append(item)
    return kept[::-1]

"""How a study's budget is spent: which arms get more seeds, and how many at a time."""

import math
from collections.abc import Mapping

from detlab.ablation.comparison import Comparison
from detlab.ablation.statistics import is_settled
from detlab.ablation.study import MOST_SEEDS

BUSY_SHARE = 0.8  # of the workers' time that a round should use


def open_arms(comparison: Comparison, least_seeds: int) -> set[str]:
    """Name the arms that more seeds could settle. None counts as settled with fewer than `least_seeds`."""
    finished = {arm.name: arm for arm in comparison.arms if arm.AP is not None}
    return {
        name
        for name, arm in finished.items()
        if arm.reference in finished
        and len(arm.runs) < MOST_SEEDS
        and (
            min(len(arm.runs), len(finished[arm.reference].runs)) < max(least_seeds, 2)
            or (arm.interval and not is_settled(*arm.interval, comparison.margin))
        )
    }


def next_round(counts: Mapping[str, int], workers: int, turns: float, least: int = 1) -> dict[str, int]:
    """Raise the arms' counts of seeds as little as keeps the workers busy, within `turns` runs for each worker.

    The rise is of `least` seeds or more, if they fit. Return nothing if not even one more seed fits.
    """
    raised: dict[str, int] = {}
    for seeds in range(min(counts.values()) + 1, MOST_SEEDS + 1):
        runs = sum(max(seeds - count, 0) for count in counts.values())
        if (needed := math.ceil(runs / workers)) > turns:
            break
        raised = {name: max(seeds, count) for name, count in counts.items()}
        if runs >= BUSY_SHARE * needed * workers and seeds - min(counts.values()) >= least:
            break
    return raised

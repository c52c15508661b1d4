"""Which arm to use: the cheapest that is shown to lose no more than the margin."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from detlab.ablation.comparison import Arm, Comparison
from detlab.ablation.costs import Costs
from detlab.data.tiles import count_windows
from detlab.training.plan import Plan

SAME_COST = 1.02  # costs within this ratio cannot be told apart


@dataclass(frozen=True)
class Recommendation:
    arm: str | None  # None if the baseline diverged
    reason: str

    def __str__(self) -> str:
        return f"Use {self.arm}. {self.reason}" if self.arm else self.reason


def arm_costs(plans: Mapping[str, Plan], costs: Costs, target: str | None = None) -> dict[str, float]:
    """Return what each arm costs for all tiles of an image, on the target with this label or else in PyTorch.

    Arms with the same network get the same figure. An estimate that leaves operators out never beats the baseline's.
    """
    figures = {name: costs.arms[name].latency.median for name in plans}
    if target:
        priced, first = costs.targets[target], costs.targets[target][next(iter(plans))]
        figures = {
            name: max(each.value, first.value if each.hides_time_from(first) else 0) for name, each in priced.items()
        }
    by_network: dict[tuple[str, int], float] = {}
    return {
        name: by_network.setdefault((plan.identity["network"], plan.settings.imgsz), figures[name])
        * count_windows(plan.data.splits["val"].sizes, plan.settings.tile)
        / len(plan.data.splits["val"])
        for name, plan in plans.items()
    }


def recommend(comparison: Comparison, costs: Mapping[str, float]) -> Recommendation:
    """Choose among the arms that lose no more than the margin, both to their reference and to the baseline.

    Of those that cost the same, the one that is sure of the most wins. The baseline is passed over once an arm is
    better and may be so by more than the margin.
    """
    (baseline, *others), margin = comparison.arms, comparison.margin
    if baseline.AP is None:
        return Recommendation(None, f"No arm can be recommended, since the baseline, {baseline.name}, diverged.")
    gains = {baseline.name: 0.0}  # the least that each arm gains on the baseline, by way of its references
    for arm in others:
        if arm.bound is not None and arm.reference in gains:
            gains[arm.name] = gains[arm.reference] + arm.bound
    bounded = [arm for arm in others if arm.name in gains]
    safe = [arm for arm in bounded if min(arm.bound or 0, gains[arm.name]) >= -margin]
    better = [arm for arm in safe if arm.verdict == "better" and gains[arm.name] > 0]
    safe = [arm for arm in safe if arm in better or SAME_COST * costs[arm.name] < costs[baseline.name]]
    if not any(arm.interval and arm.interval[1] > margin for arm in better):
        safe.insert(0, baseline)
    least = min(costs[arm.name] for arm in safe)
    chosen = max((arm for arm in safe if costs[arm.name] <= SAME_COST * least), key=lambda arm: gains[arm.name])

    def trade(arm: Arm) -> str:
        accuracy = _accuracy(gains[arm.name])
        if arm.reference != baseline.name:  # so that another factor's gain is not taken for its own
            accuracy += f" (against {arm.reference}, it {_accuracy(arm.bound or 0)})"
        return f"{arm.name} {accuracy}, and is {_speed(costs[baseline.name] / costs[arm.name])}"

    cheaper = [arm for arm in bounded if SAME_COST * costs[arm.name] < costs[chosen.name]]
    surer = [arm for arm in better if gains[arm.name] > gains[chosen.name]]
    rivals = [max(arms, key=lambda arm: gains[arm.name]) for arms in (cheaper, surer) if arms]
    if chosen is not baseline:
        return Recommendation(chosen.name, f"Against {baseline.name}, {'; '.join(map(trade, [chosen, *rivals]))}.")
    reason = f"No arm is shown to be faster and to lose at most {100 * margin:g} points."
    if bounded:
        reason += f" Against it, {'; '.join(map(trade, rivals or [max(bounded, key=lambda arm: gains[arm.name])]))}."
    return Recommendation(baseline.name, reason)


def _accuracy(gain: float) -> str:
    points = abs(math.floor(round(1000 * gain, 6))) / 10  # rounded to the safe side
    return f"{'gains at least' if gain > 0 else 'costs at most'} {points:.1f} points"


def _speed(ratio: float) -> str:
    if (times := max(ratio, 1 / ratio)) <= SAME_COST:
        return "as fast"
    return f"{times:.{2 if times < 1.2 else 1}f}× {'faster' if ratio > 1 else 'slower'}"

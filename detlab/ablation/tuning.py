"""The search for an arm's learning rate: three rates a factor of two apart, and a parabola in their logarithms."""

from collections.abc import Mapping

from detlab.cfg.settings import ResolvedSettings
from detlab.training.plan import Plan

TUNING_SEED = 2**31 - 1  # far from any that a verdict uses
MOST_TRIALS = 7

Trials = Mapping[int, float]  # the mAP, or 0 if the run diverged, by how often the first rate was doubled


def trial_settings(plan: Plan, doublings: int) -> ResolvedSettings:
    """Return the settings of a trial. It takes all of the arm's steps, but stays at the arm's smallest image size."""
    changes = {"seed": TUNING_SEED, "imgsz": plan.phases[0].size, "progressive": (), "plots": False}
    rate = _rounded(plan.settings.lr * 2**doublings)
    return plan.settings.model_copy(update=changes | {"lr": rate, "val_every": plan.settings.total_steps})


def next_trials(trials: Trials) -> list[int]:
    """Return the trials that are still needed: the neighbours of the best one."""
    best = _best(trials)
    return [each for each in (best - 1, best, best + 1) if each not in trials][: MOST_TRIALS - len(trials)]


def best_rate(first_rate: float, trials: Trials) -> float:
    """Return the top of the parabola through the best trial and its neighbours, or at an edge, that trial's rate."""
    best, shift = _best(trials), 0.0
    if {best - 1, best + 1} <= trials.keys():
        below, above = (trials[best] - trials[best + side] for side in (-1, 1))
        shift = (below - above) / (below + above) / 2 if below + above else 0
    return _rounded(first_rate * 2 ** (best + shift))


def _best(trials: Trials) -> int:
    return max(trials, key=lambda each: (trials[each], -abs(each)), default=0)


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")

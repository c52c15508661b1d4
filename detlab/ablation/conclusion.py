"""A study's outcome in a sentence, and the conditions under which it holds."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from detlab.ablation.arms import steps_of
from detlab.ablation.comparison import Arm, Comparison
from detlab.training.plan import Plan

MOST_WITH_FIGURES = 3  # arms of one verdict whose differences the sentence gives
PHRASES = {  # for one arm, and for several
    "better": ("is better", "are better"),
    "worse": ("is worse", "are worse"),
    "equivalent": ("is equivalent", "are equivalent"),
    "undecided": ("cannot be told from it yet",) * 2,
    "diverged": ("diverged", "diverged"),
}


def conclusion(comparison: Comparison) -> str:
    baseline, *others = comparison.arms
    if baseline.AP is None:
        return f"The baseline, {baseline.name}, diverged, so no arm can be compared with it."
    clauses = []
    for verdict, phrases in PHRASES.items():
        if arms := [arm for arm in others if arm.verdict == verdict]:
            names = [_with_figure(arm) if len(arms) <= MOST_WITH_FIGURES else arm.name for arm in arms]
            clauses.append(f"{listed(names)} {phrases[len(arms) > 1]}")
    return f"Against {baseline.name} ({100 * baseline.AP:.1f} AP): {'; '.join(clauses)}."


def conditions(plans: Sequence[Plan], seeds: int) -> str:
    """Where the arms differ in one of these, it names every value."""

    def any_of(values: Iterable[object]) -> str:
        return listed(list(dict.fromkeys(map(str, values))), "or")

    settings = [plan.settings for plan in plans]
    models = any_of(
        Path(each.model or str(each.weights)).name + (f" ({each.scale})" if each.scale else "") for each in settings
    )
    starts = any_of(Path(each.weights).name if each.weights else "scratch" for each in settings)
    data = any_of(
        each.data.parent.name if each.data.stem in ("data", "dataset") else each.data.stem for each in settings
    )
    train = any_of(f"{len(plan.data.splits['train']):,}" for plan in plans)
    epochs = any_of(f"{round(steps_of(plan) / plan.batches, 1):g}" for plan in plans)
    return (
        f"This holds for {models} trained from {starts} on {data} "
        f"({train} training and {len(plans[0].data.splits['val']):,} validation images), "
        f"for {epochs} epoch{'s' * (epochs != '1')} at {any_of(each.imgsz for each in settings)} px "
        f"with the {any_of(Path(each.recipe).stem for each in settings)} recipe, over {seeds} seed{'s' * (seeds > 1)}."
    )


def listed(words: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else words[0]


def _with_figure(arm: Arm) -> str:
    return arm.name if arm.delta is None else f"{arm.name} ({100 * arm.delta:+.1f})"

"""A comparison of arms on the terminal."""

from rich.text import Text

from detlab.ablation.comparison import Arm, Comparison
from detlab.cli.common import output, points, table

STYLES = {"better": "green", "worse": "red", "diverged": "red", "undecided": "yellow"}


def print_comparison(comparison: Comparison) -> None:
    seeded = comparison.over != "images"
    arms = table("Arm", "Verdict", "AP", "Difference", "95% interval", *["AP of each seed"] * seeded, left=2)
    arms.columns[0].overflow = "fold"
    for arm in comparison.arms:
        verdict = Text(arm.verdict, STYLES.get(arm.verdict, ""))
        delta = "" if arm.verdict == "baseline" else _signed(arm.delta)
        interval = " to ".join(map(_signed, arm.interval or ()))
        arms.add_row(arm.name, verdict, points(arm.AP), delta, interval, *[_runs(arm)] * seeded)
    output.print("", arms, "")
    for arm in comparison.arms:
        if arm.note:
            output.print(f"{arm.name}: {arm.note}")
    if comparison.comparisons:
        output.print(comparison.scope(), style="dim")


def _signed(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:+.2f}"


def _runs(arm: Arm) -> str:
    return " ".join("diverged" if run.AP is None else points(run.AP) for run in arm.runs)

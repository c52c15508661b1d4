"""`detlab compare`, and the table of a comparison."""

from rich.text import Text

from detlab.ablation import comparison
from detlab.cli.common import command, output, points, table

STYLES = {"better": "green", "worse": "red", "diverged": "red", "undecided": "yellow"}


def print_comparison(result: comparison.Comparison) -> None:
    against = ["Against"] if result.has_references() else []
    arms = table("Arm", *against, "Verdict", "mAP50-95", "Difference", "95% interval", left=2 + len(against))
    arms.columns[0].overflow = "fold"
    if result.over != "images":
        arms.add_column("By seed", justify="right")
    for arm in result.arms:
        delta = "" if arm.verdict == "baseline" else _signed(arm.delta)
        cells = [points(arm.AP), delta, " to ".join(map(_signed, arm.interval or ()))]
        if result.over != "images":
            cells.append(" ".join("diverged" if run.AP is None else points(run.AP) for run in arm.runs))
        names = [arm.name, arm.reference or ""] if against else [arm.name]
        arms.add_row(*names, Text(arm.verdict, STYLES.get(arm.verdict, "")), *cells)
    output.print("", arms, "")
    for arm in result.arms:
        if arm.note:
            output.print(f"{arm.name}: {arm.note}")
    if result.comparisons:
        output.print(result.scope(), style="dim")


def _signed(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:+.2f}"


compare = command(comparison.compare, print_comparison, positional="runs")

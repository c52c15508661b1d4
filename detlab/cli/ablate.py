"""`detlab ablate` and `detlab demo`."""

from typing import TYPE_CHECKING

from detlab.api import ablation
from detlab.cli.common import command, output, table
from detlab.cli.compare import print_comparison
from detlab.cli.options import TRAIN_OPTIONS

if TYPE_CHECKING:
    from detlab.ablation.runner import QueuedStudy
    from detlab.ablation.summary import StudyResult


def print_study(result: "StudyResult | QueuedStudy") -> None:
    from detlab.ablation.report.tables import make_tables
    from detlab.ablation.runner import QueuedStudy

    if isinstance(result, QueuedStudy):
        output.print(f"{result.finished} of {result.runs} runs have finished. Later: {result.command}", soft_wrap=True)
        return
    output.print(f"\n{result.recommendation}", style="bold", soft_wrap=True)
    print_comparison(result)
    tables = make_tables(result)
    names = "effects", "loss", "tuning", "data", "costs", "int8", "target"
    for content in (tables[name] for name in names if name in tables):
        shown = table(*content.headers, left=content.left)
        for row in content.rows:
            shown.add_row(*row)
        output.print("", shown)
    output.print("", result.conclusion, result.conditions, f"Report: {result.report}", sep="\n", soft_wrap=True)


ablate = command(ablation.ablate, print_study, "study", ("arms", "axes", "slurm", "config", "set"), TRAIN_OPTIONS)
demo = command(ablation.demo, print_study)

"""`detlab ablate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import detlab
from detlab.cli.common import COMMON, Common, output, table
from detlab.cli.options import TRAIN_OPTIONS, TrainOptions

if TYPE_CHECKING:
    from detlab.ablation.runner import Queued
    from detlab.ablation.summary import StudyResult


def ablate(
    study: str | None = None,
    /,
    *,
    acts: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    seeds: int | None = None,
    margin: float | None = None,
    draws: int | None = None,
    int8: bool | None = None,
    executor: Literal["local", "slurm"] | None = None,
    jobs: int | None = None,
    detach: bool = False,
    out: Path | None = None,
    options: TrainOptions = TRAIN_OPTIONS,
    common: Common = COMMON,
) -> None:
    """Train arms × seeds, and say which arm is better and how sure that is.

    Args:
        study: A study YAML, or a shipped study: activations, registry or regions.
        acts: An activation for each arm. The first is the baseline.
        seeds: Runs of each arm (3).
        margin: The difference in AP, as a fraction, within which arms are equivalent (0.005).
        draws: Of the bootstrap over validation images (1,000).
        int8: Also give each arm's INT8 AP, and its latency in ONNX Runtime.
        executor: Where the runs go: this machine (local, the default) or a Slurm cluster.
        jobs: Runs at once on this machine (one for each core, or a few for each GPU).
        detach: Submit to Slurm what is missing, show the progress, and do not wait.
        out: The study's folder (a new one under runs/). A study that is there is continued.
    """
    own = {name: value for name, value in locals().items() if name not in ("options", "common")}
    common.run(lambda: detlab.ablate(**own, **options.given()), print_study)


def print_study(result: "StudyResult | Queued") -> None:
    from detlab.ablation.report.tables import make_tables
    from detlab.ablation.runner import Queued
    from detlab.cli.comparison_table import print_comparison

    if isinstance(result, Queued):
        output.print(f"{result.finished} of {result.runs} runs have finished. Later: {result.command}", soft_wrap=True)
        return
    print_comparison(result)
    tables = make_tables(result)
    for content in (tables[name] for name in ("costs", "int8") if name in tables):
        shown = table(*content.headers)
        for row in content.rows:
            shown.add_row(*row)
        output.print("", shown)
    output.print("", result.conclusion, result.conditions, f"Report: {result.report}", sep="\n", soft_wrap=True)

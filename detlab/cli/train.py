"""`detlab train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import psutil
from cyclopts import Parameter

import detlab
from detlab.cli.common import COMMON, Common, output
from detlab.cli.options import TRAIN_OPTIONS, TrainOptions
from detlab.cli.val import print_scores
from detlab.utils.console import is_first_rank

if TYPE_CHECKING:
    from detlab.training.results import TrainResult


def train(
    *,
    out: Path | None = None,
    resume: bool = False,
    launched_at: Annotated[float | None, Parameter(show=False)] = None,
    options: TrainOptions = TRAIN_OPTIONS,
    common: Common = COMMON,
) -> None:
    """Train a detector, and score it.

    Args:
        out: The run's folder (a new one under runs/).
        resume: Continue the run in --out.
        launched_at: For the ranks of `--device 0,1`: when their launcher started. It prints the result.
    """
    started = launched_at or psutil.Process().create_time()
    show = print_result if is_first_rank() and not launched_at else None
    common.run(lambda: detlab.train(out=out, resume=resume, started=started, **options.given()), show)


def print_result(result: "TrainResult") -> None:
    print_scores(result)
    skipped = f", {result.skipped_steps} skipped" if result.skipped_steps else ""
    output.print(f"{result.steps:,} steps{skipped}, {result.images_per_second:,.1f} images/s, {result.seconds:,.0f} s.")
    output.print(f"Weights: {result.weights}", soft_wrap=True)

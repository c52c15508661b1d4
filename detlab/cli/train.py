"""`detlab train`."""

from pathlib import Path
from typing import TYPE_CHECKING

import psutil

import detlab
from detlab.cli.common import COMMON, Common, output
from detlab.cli.options import TRAIN_OPTIONS, TrainOptions

if TYPE_CHECKING:
    from detlab.training.results import TrainResult


def train(
    *, out: Path | None = None, resume: bool = False, options: TrainOptions = TRAIN_OPTIONS, common: Common = COMMON
) -> None:
    """Train a detector, and score it.

    Args:
        out: The run's folder (a new one under runs/).
        resume: Continue the run in --out.
    """
    started = psutil.Process().create_time()
    common.run(lambda: detlab.train(out=out, resume=resume, started=started, **options.given()), print_result)


def print_result(result: "TrainResult") -> None:
    from detlab.cli.scores_table import print_scores

    print_scores(result)
    skipped = f", {result.skipped_steps} skipped" if result.skipped_steps else ""
    output.print(f"{result.steps:,} steps{skipped}, {result.images_per_second:,.1f} images/s, {result.seconds:,.0f} s.")
    output.print(f"Weights: {result.weights}", soft_wrap=True)

"""`detlab swap`."""

from pathlib import Path
from typing import TYPE_CHECKING

import psutil

import detlab
from detlab.cli.common import COMMON, Common, output, points, table
from detlab.cli.options import TRAIN_OPTIONS, TrainOptions
from detlab.utils.console import is_first_rank

if TYPE_CHECKING:
    from detlab.deploy.swap import SwapResult


def swap(
    *, out: Path | None = None, resume: bool = False, options: TrainOptions = TRAIN_OPTIONS, common: Common = COMMON
) -> None:
    """Give trained weights another activation, and recover their accuracy.

    It needs --weights, --act and --data. Its defaults are the recipe `swap`: 2,000 steps of 8 images.

    Args:
        out: The run's folder (a new one under runs/).
        resume: Continue the swap in --out.
    """
    started = psutil.Process().create_time()
    show = print_result if is_first_rank() else None
    common.run(lambda: detlab.swap(out=out, resume=resume, started=started, **options.given()), show)


def print_result(result: "SwapResult") -> None:
    stages, original = table("Weights", "mAP50-95", "Of the original", "Latency, ms", ""), result.stages["original"]
    for stage, ap in result.stages.items():
        share = f"{ap / original:.1%}" if original and ap is not None else "-"
        latency = result.latency_ms["before" if stage == "original" else "after"]
        stages.add_row(stage, points(ap), share, f"{latency:.1f}", "kept" if stage == result.kept else "")
    output.print("", stages, "")
    output.print(f"{result.changed_sites} of {result.sites} sites, {result.steps:,} steps, {result.seconds:,.0f} s.")
    output.print(f"Weights: {result.weights}", soft_wrap=True)

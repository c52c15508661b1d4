"""`detlab train` and `detlab swap`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import psutil
from cyclopts import Parameter

import detlab
from detlab.cli.common import ALIASES, COMMON, Common, output, points, table
from detlab.cli.options import TRAIN_OPTIONS, TrainOptions
from detlab.cli.val import print_scores
from detlab.utils.console import is_first_rank

if TYPE_CHECKING:
    from detlab.deploy.pricing import Deployment
    from detlab.deploy.swap import SwapResult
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
    show = print_training if is_first_rank() and not launched_at else None
    common.run(lambda: detlab.train(out=out, resume=resume, started=started, **options.given()), show)


def print_training(result: "TrainResult") -> None:
    print_scores(result)
    skipped = f", {result.skipped_steps} skipped" if result.skipped_steps else ""
    output.print(f"{result.steps:,} steps{skipped}, {result.images_per_second:,.1f} images/s, {result.seconds:,.0f} s.")
    output.print(f"Weights: {result.weights}", soft_wrap=True)


def swap(
    *,
    target: str | None = None,
    int8: Annotated[bool, Parameter(alias=ALIASES["int8"])] = False,
    out: Path | None = None,
    resume: bool = False,
    options: TrainOptions = TRAIN_OPTIONS,
    common: Common = COMMON,
) -> None:
    """Give trained weights another activation, and recover their accuracy.

    It needs --weights, --act and --data, which may be a plain folder of images. Its defaults are the recipe `swap`:
    2,000 steps of 8 images.

    Args:
        target: Give the cost and the mAP, before and after, on a runtime, an NPU such as ethos-u55-256, or your board.
        int8: End with quantisation-aware steps, and write the integer file, for --target or else ONNX Runtime.
        out: The run's folder (a new one under runs/).
        resume: Continue the swap in --out.
    """
    started = psutil.Process().create_time()
    show = print_swap if is_first_rank() else None
    given = options.given()
    common.run(lambda: detlab.swap(target=target, int8=int8, out=out, resume=resume, started=started, **given), show)


def print_swap(result: "SwapResult") -> None:
    from detlab.deploy.unlabelled import NOTE

    stages, original = table("Weights", "mAP50-95", "Of the original", "Latency, ms", ""), result.stages["original"]
    for stage, ap in result.stages.items():
        share = f"{ap / original:.1%}" if original and ap is not None else "-"
        latency = result.latency_ms["before" if stage == "original" else "after"]
        stages.add_row(stage, points(ap), share, f"{latency:.1f}", "kept" if stage == result.kept else "")
    output.print("", stages, "")
    if result.deployed:
        print_deployed(result.deployed)
    if not result.labelled:
        output.print(NOTE)
    output.print(f"{result.changed_sites} of {result.sites} sites, {result.steps:,} steps, {result.seconds:,.0f} s.")
    output.print(f"Weights: {result.weights}", soft_wrap=True)
    if result.exported:
        output.print(f"Exported: {result.exported}", soft_wrap=True)


def print_deployed(deployed: "dict[str, Deployment]") -> None:
    first = deployed["before"].cost
    title = f"On {first.target} in {'INT8' if first.int8 else 'fp32'}"
    shown = table(title, "mAP50-95", "Cost", "Speed-up", "Feature maps, MB", "Fallbacks")
    for name, there in deployed.items():
        cost = there.cost
        figures = (
            f"{first.value / cost.value:.2f}×",
            f"{cost.working_bytes / 1e6:.2f}",
            str(sum(cost.fallbacks.values())),
        )
        shown.add_row(name, points(there.AP), str(cost), *figures)
    output.print(shown, "")

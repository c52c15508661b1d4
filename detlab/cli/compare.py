"""`detlab compare`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from detlab.cli.common import COMMON, Common


def compare(
    *runs: Path,
    gt: Path | None = None,
    detections: Annotated[tuple[Path, ...], Parameter(consume_multiple=True)] = (),
    draws: int = 1000,
    margin: float = 0.005,
    out: Path | None = None,
    common: Common = COMMON,
) -> None:
    """Compare finished runs, or COCO results files, with the first.

    Args:
        runs: Run folders. Those that differ only in their seed are one arm.
        gt: A COCO annotation file, to score --detections against.
        detections: Two or more COCO results files, from any framework.
        draws: Sets of images that the bootstrap draws.
        margin: The largest difference in AP, as a fraction, that counts as equivalent.
        out: A folder for comparison.json. Without it, nothing is written.
    """
    from detlab.ablation import comparison
    from detlab.cli.comparison_table import print_comparison

    common.run(
        lambda: comparison.compare(runs, gt=gt, detections=detections, draws=draws, margin=margin, out=out),
        print_comparison,
    )

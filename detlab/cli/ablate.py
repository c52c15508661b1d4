"""`detlab ablate`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import detlab
from detlab.cli.common import COMMON, Common
from detlab.cli.options import TRAIN_OPTIONS, TrainOptions


def ablate(
    study: str | None = None,
    /,
    *,
    acts: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    seeds: int | None = None,
    margin: float | None = None,
    draws: int | None = None,
    jobs: int | None = None,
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
        jobs: Runs at once (one for each core, or a few for each GPU).
        out: The study's folder (a new one under runs/). A study that is there is continued.
    """
    own = {name: value for name, value in locals().items() if name not in ("options", "common")}
    from detlab.cli.comparison_table import print_comparison

    common.run(lambda: detlab.ablate(**own, **options.given()), print_comparison)

"""`detlab demo`."""

from pathlib import Path

from detlab.cli.ablate import print_study
from detlab.cli.common import COMMON, Common


def demo(*, out: Path | None = None, common: Common = COMMON) -> None:
    """Run a small study on generated images, with no download.

    Args:
        out: The study's folder (a new one under runs/). A demo that is there is continued.
    """
    from detlab.api.demo import demo as run_demo

    common.run(lambda: run_demo(out), print_study)

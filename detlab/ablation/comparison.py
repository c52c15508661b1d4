"""`detlab.compare` and its result. The command's help imports this module, so all that is heavy is imported late."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from detlab.ablation.statistics import Difference, Interval, SampleSize, Verdict
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json, write_json

DRAWS = 1000
LEAST_DRAWS, MOST_DRAWS = 20, 100_000
MARGIN = 0.005
RESULT_FILE = "comparison.json"


@dataclass(frozen=True)
class RunScores:
    seed: int | None  # None for a results file
    AP: float | None = None  # mAP50-95; None if the run diverged
    metrics: dict[str, float | None] = field(default_factory=dict)
    per_class: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """A figure other than the mAP, compared with that of the arm's reference. It is no verdict on the mAP."""

    mean: float
    delta: float | None = None
    interval: Interval | None = None
    verdict: Verdict = "undecided"


@dataclass(frozen=True)
class Effect:
    """What one level of a factor does to the mAP, on average over the levels of the other factors."""

    factor: str
    level: str
    reference: str  # the factor's first level
    delta: float | None
    interval: Interval | None
    verdict: Verdict


@dataclass(frozen=True)
class Arm:
    name: str
    AP: float | None  # the mean of the runs; None if any diverged
    runs: tuple[RunScores, ...]
    delta: float | None = None  # the mean paired difference from the reference
    interval: Interval | None = None  # of `delta`; the intervals of all arms hold together at 95%
    verdict: Verdict = "undecided"
    note: str = ""  # the verdict's reason or remedy, in sentences
    uncorrected_interval: Interval | None = None  # holds at 95% on its own
    plans: tuple[SampleSize, ...] = ()  # for an undecided arm: any one of these would settle it
    difference: Difference | None = None  # the variances behind the interval
    reference: str | None = None  # the arm that it is compared with; None for the baseline
    bound: float | None = None  # one-sided: `delta` is at least this, for all arms together at 95%
    loss: Outcome | None = None  # on validation images, so lower is better; only where the reference's is comparable
    classes: dict[str, Outcome] = field(default_factory=dict)  # AP50-95 by class
    sizes: dict[str, Outcome] = field(default_factory=dict)  # and by object size


@dataclass(frozen=True)
class Comparison:
    baseline: str
    arms: tuple[Arm, ...]  # the baseline first
    over: Literal["seeds and images", "images"]  # what the intervals cover
    comparisons: int  # how many intervals share the error rate
    margin: float
    images: int
    draws: int
    cap: int = 100  # the detections of a class in an image that are scored: COCO's, unless the data needs more
    budgets: int = 0  # that added seeds to the study while looking at its results

    def has_references(self) -> bool:
        """Tell whether any arm is compared with another than the baseline."""
        return any(arm.reference not in (None, self.baseline) for arm in self.arms)

    def scope(self) -> str:
        """Say in sentences what the intervals and verdicts mean."""
        covered = f"the choice of the {self.images:,} validation images"
        covered += ", but not training's randomness" if self.over == "images" else " and of the seeds"
        if self.comparisons > 1:
            covered += f", and are widened to hold together for {self.comparisons} comparisons"
        if self.budgets:
            covered += ", over all the looks that the budget took"
        scope = f"Intervals cover {covered}. Equivalent means within {100 * self.margin:g} points of mAP50-95."
        return f"{scope} Up to {self.cap:,} detections of a class in an image are scored."


def compare(
    runs: Sequence[Path | str] = (),
    *,
    gt: Path | str | None = None,
    detections: Sequence[Path | str] = (),
    draws: int = DRAWS,
    margin: float = MARGIN,
    out: Path | str | None = None,
) -> Comparison:
    """Compare finished runs, or COCO results files, with the first.

    Args:
        runs: Run folders. Those that differ only in their seed are one arm.
        gt: A COCO annotation file, to score --detections against.
        detections: Two or more COCO results files, from any framework.
        draws: Sets of images that the bootstrap draws.
        margin: The largest difference in mAP50-95, as a fraction, that counts as equivalent.
        out: A folder for comparison.json. Without it, nothing is written.
    """
    from detlab.ablation.grouping import distinct_names, group_runs
    from detlab.ablation.verdicts import compare_folders, compare_results

    if not LEAST_DRAWS <= draws <= MOST_DRAWS:
        raise DetlabError(f"--draws is {draws}. Give {LEAST_DRAWS} to {MOST_DRAWS:,}; {DRAWS:,} serve most needs.")
    if not 0 <= margin < 1:
        raise DetlabError(f"--margin is {margin}. Give a fraction from 0 to under 1: {MARGIN} is half a point.")
    if out is not None and os.path.lexists(file := Path(out, RESULT_FILE)) and not _is_comparison(file):
        raise DetlabError(f"{file} was not written by detlab, and is never overwritten. Give another --out.")
    if runs and not (gt or detections):
        comparison = compare_folders(*group_runs(list(map(Path, runs))), draws=draws, margin=margin)
    elif gt and len(detections) > 1 and not runs:
        files = list(map(Path, detections))
        results = dict(zip(distinct_names(files), files, strict=True))
        comparison = compare_results(Path(gt), results, draws=draws, margin=margin)
    else:
        raise DetlabError("Give either run folders, or --gt instances.json with --detections and two or more files.")
    if out is not None:
        write_json(Path(out, RESULT_FILE), comparison)
    return comparison


def _is_comparison(file: Path) -> bool:
    try:
        return read_json(file, Comparison) is not None
    except DetlabError:
        return False

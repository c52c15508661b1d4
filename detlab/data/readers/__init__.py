"""Datasets in any supported format and layout, read in place and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detlab.data.dataset import Dataset
from detlab.data.problems import SKIPPABLE, Problem, refusal, summarise
from detlab.data.readers.discovery import find_layout
from detlab.data.readers.reading import DataReading
from detlab.utils.errors import DetlabError


@dataclass(frozen=True)
class Data:
    splits: dict[str, Dataset]  # all with the same classes
    problems: list[Problem]  # those that were mended, tolerated or skipped
    counts: dict[str, int]  # of what was clipped, left out, missing, overlapping or skipped
    notes: list[str]  # sentences for the log
    made_split: dict[str, list[str]] | None  # each split's files, where the data had no val split


def read_data(
    source: Path, splits: Sequence[str] = ("train", "val"), *, skip_bad: bool = False, allow_overlap: bool = False
) -> Data:
    """Read a dataset folder or YAML. Raises a `DetlabError` that lists the problems which stop training.

    With `skip_bad`, images that are damaged or have a faulty label are left out instead. With `allow_overlap`, the
    validation images may all be training images.
    """
    reading = DataReading(find_layout(Path(source), splits), splits, allow_overlap)
    if reading.absent:
        raise DetlabError("\n".join(dict.fromkeys(reading.absent.values())))
    problems = [
        replace(problem, stops=False) if skip_bad and problem.kind in SKIPPABLE else problem
        for problem in reading.problems
    ]
    if any(problem.stops for problem in problems):
        raise refusal([problem for problem in reading.problems if problem.stops])
    notes = [f"{source}: read as {reading.layout.format.name}.", *reading.notes, *summarise(problems)]
    return Data({split: reading.splits[split] for split in splits}, problems, reading.counts, notes, reading.made_split)

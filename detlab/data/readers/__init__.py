"""Datasets in any supported format and layout, read in place and checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from detlab.data.dataset import Dataset
from detlab.data.pixel_range import PixelRange
from detlab.data.problems import SKIPPABLE, Problem, refusal, summarise
from detlab.data.readers.discovery import find_layout
from detlab.data.readers.reading import VERSION, DataReading, Seen
from detlab.utils.errors import DetlabError


@dataclass(frozen=True)
class Data:
    splits: dict[str, Dataset]  # all with the same classes
    problems: list[Problem]  # those that were mended, tolerated or skipped
    counts: dict[str, int]  # of what was clipped, left out, missing, overlapping or skipped
    notes: list[str]  # sentences for the log
    made_split: dict[str, list[str]] | None  # each split's files, where the data had no val split
    version: int = VERSION  # of the rules that it was read by
    unsplit: bool = False  # whether `val` is all of a dataset that has no val split

    def with_range(self, pixel_range: PixelRange | None) -> Self:
        splits = self.splits.items()
        return replace(self, splits={name: replace(split, pixel_range=pixel_range) for name, split in splits})


def read_data(
    source: Path,
    splits: Sequence[str] = ("train", "val"),
    *,
    skip_bad: bool = False,
    allow_overlap: bool = False,
    version: int = VERSION,
    whole: bool = False,
    seen: Seen = (),
) -> Data:
    """Read a dataset folder or YAML. Raises a `DetlabError` that lists the problems which stop training.

    With `skip_bad`, images that are damaged or have a faulty label are left out instead. Training images that are also
    validation images are left out, unless `allow_overlap` keeps them. With `whole`, data that has no val split gives
    all its images as `val`. A hold-out avoids the images that a run's starting weights have `seen`, which are given by
    their short digests, or as None if they are not known.

    A stored run keeps the `version` of the rules that it began with. Version 1 held out images by name, trained on
    shared ones, dropped VOC's boxes of one pixel's width, and scored its difficult objects as crowds.
    """
    layout = find_layout(Path(source), trusting=version == 1)
    reading = DataReading(layout, splits, allow_overlap, version, whole, seen)
    if reading.absent:
        raise DetlabError("\n".join(dict.fromkeys(reading.absent.values())))
    problems = [
        replace(problem, stops=False) if skip_bad and problem.kind in SKIPPABLE else problem
        for problem in reading.problems
    ]
    if any(problem.stops for problem in problems):
        raise refusal([problem for problem in reading.problems if problem.stops])
    notes = [f"{source}: read as {reading.layout.format.name}.", *reading.notes, *summarise(problems)]
    read = {split: reading.without_leaks(split) for split in splits}
    if reading.leaks.any():
        notes.append(f"Training images that are left out because val has them too: {reading.leaks.sum():,}.")
    unsplit = whole and reading.layout.needs_hold_out
    return Data(read, problems, reading.counts, notes, reading.made_split, version, unsplit)

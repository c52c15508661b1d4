"""Reading the wanted splits and running every check on them. Problems are collected here, never raised."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detlab.data.dataset import Dataset
from detlab.data.headers import Headers, read_headers
from detlab.data.problems import NO_IMAGE, SKIPPABLE, STOPPING, TOLERATED, Finding, Problem
from detlab.data.readers.base import Annotations, Part
from detlab.data.readers.checks import Checked, check, repeated_rows
from detlab.data.readers.classes import doubtful_classes, share_classes
from detlab.data.readers.layout import Layout
from detlab.data.readers.splitting import Images, hold_out, overlap
from detlab.data.readers.tree import SPLITS
from detlab.utils.errors import DetlabError

COUNTED = *TOLERATED, "empty_labels", "skipped_images"


@dataclass(frozen=True, eq=False)
class _Reading:
    part: Part
    annotations: Annotations
    headers: Headers
    checked: Checked


@dataclass
class Survey:
    """Images with faults are left out of `splits`. A wanted split is in `splits` or in `absent`."""

    layout: Layout
    allow_overlap: bool = False
    splits: dict[str, Dataset] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # the reason, by split
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    made_split: dict[str, list[str]] | None = None
    sources: set[str] = field(default_factory=set)  # the annotation files that were read
    _counts: Counter[str] = field(default_factory=Counter)
    _images: list[Images] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        counts = self._counts + Counter(problem.kind for problem in self.problems)
        return {kind: counts[kind] for kind in COUNTED}

    def run(self, wanted: Sequence[str]) -> "Survey":
        reader = self.layout.format
        for name in filter(reader.parts.__contains__, SPLITS):
            splitting = name == "train" and self.layout.needs_splitting
            if name in wanted or (splitting and "val" in wanted):
                try:
                    reading = self._read(reader.parts[name])
                except DetlabError as error:
                    self.absent |= dict.fromkeys(["train", "val"] if splitting else [name], str(error))
                    continue
                shares = self._divide(reading) if splitting else {name: np.ones(len(reading.headers.marks), bool)}
                for split in filter(wanted.__contains__, shares):
                    self._take(split, reading, shares[split])
        missing = [split for split in wanted if split not in self.splits]
        self.absent = {split: _printable(self.absent.get(split) or self.layout.absence(split)) for split in missing}
        self.notes = list(map(_printable, self.notes + reader.notes))
        if not all(dataset.named for dataset in self.splits.values()):
            self.notes.append("No class names were found, so classes go by their numbers. Give `names` in a YAML.")

        self.splits = share_classes(self.splits)
        self.problems += doubtful_classes(self.splits)
        for first, second in combinations(self._images, 2):
            self._compare(first, second)
        return self

    def _read(self, part: Part) -> _Reading:
        annotations = self.layout.format.read(part)
        if not annotations.images:
            raise DetlabError(f"{part.origin}: has no images for the {part.split} split. Add them, or mend the path.")
        self.notes += part.notes
        self.sources.update(annotations.sources[:1])
        headers = read_headers(annotations.images)
        headers.faults[:] = [Finding(image, part.unfound.get(image, fault)) for image, fault in headers.faults]
        return _Reading(part, annotations, headers, check(annotations, headers))

    def _divide(self, reading: _Reading) -> dict[str, NDArray[np.bool_]]:
        names = list(map(self.layout.format.site.relative, reading.annotations.images))
        held = hold_out(names, reading.headers.marks)
        if not held.any():
            return {"train": ~held}
        shares = {"train": ~held, "val": held}
        self.made_split = {split: [names[i] for i in np.flatnonzero(share)] for split, share in shares.items()}
        self.notes.append(
            f"The data has no val split, so {held.sum():,} of its {len(held):,} images ({held.mean():.0%}) are "
            "held out for it, the same ones in every run."
        )
        return shares

    def _take(self, split: str, reading: _Reading, chosen: NDArray[np.bool_]) -> None:
        """Make a split of the chosen images, with the problems that concern them."""
        annotations, checked, objects = reading.annotations, reading.checked, reading.annotations.objects
        findings = [
            finding
            for finding in checked.findings
            if (chosen[finding.image] if finding.image != NO_IMAGE else split == reading.part.split or not self.splits)
        ]
        kept = chosen.copy()
        kept[[image for image, problem in findings if problem.kind in SKIPPABLE and image != NO_IMAGE]] = False
        rows = np.flatnonzero(checked.usable & kept[objects.images])
        if split == "train":
            repeats = repeated_rows(annotations, checked, rows)
            findings += [
                annotations.about(row, "repeated_boxes", "repeats an earlier box.") for row in repeats.tolist()
            ]
            rows = np.delete(rows, np.searchsorted(rows, repeats))
        rows = rows[np.argsort(objects.images[rows], kind="stable")]

        labelled = np.fromiter(map(bool, annotations.sources), bool)
        empty = labelled & kept & (np.bincount(objects.images, minlength=len(kept)) == 0)
        self._counts.update(empty_labels=int(empty.sum()), skipped_images=int((chosen & ~kept).sum()))
        problems = [problem for _, problem in sorted(findings, key=lambda item: (item.image, item.problem.line or 0))]
        self._add(split, problems + _unusable(reading.part, problems, int(chosen.sum()), len(rows)))

        images = np.flatnonzero(kept).tolist()
        paths = [annotations.images[image] for image in images]
        site = self.layout.format.site
        self._images.append(Images(split, paths, reading.headers.marks[kept]))
        in_order = len(rows) == len(checked.boxes) and (rows[1:] > rows[:-1]).all()
        picked = slice(None) if in_order else rows  # a slice makes no copy
        self.splits[split] = Dataset(
            classes=tuple(name for _, name in annotations.classes),
            category_ids=tuple(key for key, _ in annotations.classes),
            named=annotations.named,
            root=Path(site.root),
            files=tuple(map(site.relative, paths)),
            image_ids=tuple(annotations.image_ids[image] for image in images),
            sizes=reading.headers.sizes[kept],
            offsets=np.append(np.searchsorted(objects.images[rows], images), len(rows)),
            boxes=checked.boxes[picked],
            labels=checked.labels[picked],
            areas=checked.areas[picked],
            crowd=objects.crowd[picked],
        )

    def _compare(self, first: Images, second: Images) -> None:
        problems, identical = overlap(first, second)
        if identical and second.split == "val" and not self.allow_overlap:
            cause = (
                "every val image is also a train image, so the score would say nothing about new ones. Give val its "
                "own images, leave it out to have a split made, or train with --set allow_overlap=true."
            )
            problems.append(Problem("unusable_splits", self.layout.format.site.root, None, cause))
        self._add(second.split, problems)

    def _add(self, split: str, problems: list[Problem]) -> None:
        for problem in problems:
            file, cause = _printable(problem.file), _printable(problem.cause)
            self.problems.append(Problem(problem.kind, file, problem.line, cause, split, problem.kind in STOPPING))


def _printable(text: str) -> str:
    """With `?` for the bytes of a file's name that are no text."""
    return text.encode(errors="replace").decode()


def _unusable(part: Part, problems: list[Problem], images: int, boxes: int) -> list[Problem]:
    missing = [problem for problem in problems if problem.kind == "missing_labels"]
    if len(missing) > images / 2:
        cause = (
            f"{len(missing):,} of {images:,} images have no label file. Expected {missing[0].file} and the like. "
            "Put the labels there, or write empty label files for images that show no objects."
        )
    elif not boxes:
        cause = "no usable box is left in this split, so there is nothing to learn or score."
    else:
        return []
    return [Problem("unusable_splits", part.origin, None, cause)]

"""Reading the wanted splits and running every check on them. Problems are collected here, never raised."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, compress, repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detlab.data.cache import SHORT_DIGEST, file_digests
from detlab.data.copies import find_shared
from detlab.data.dataset import Dataset
from detlab.data.headers import Headers, read_headers
from detlab.data.problems import NO_IMAGE, SKIPPABLE, STOPPING, TOLERATED, Finding, Problem
from detlab.data.readers.annotations import Annotations
from detlab.data.readers.checks import FEWEST_FOR_A_PATTERN, Checked, check, repeated_rows
from detlab.data.readers.classes import doubtful_classes, share_classes
from detlab.data.readers.foreign import refuse_foreign
from detlab.data.readers.layout import Layout, SplitFiles
from detlab.data.readers.pairing import locate_images
from detlab.data.readers.splitting import hold_out, hold_out_by_name, without_seen
from detlab.utils.errors import DetlabError

COUNTED = *TOLERATED, "empty_labels", "skipped_images", "unused_images", "shared_images_left_out"
Seen = Sequence[int] | NDArray[np.uint32] | None
VERSION = 2  # of the rules by which data is read


@dataclass(frozen=True, eq=False)
class _CheckedSplit:
    files: SplitFiles
    annotations: Annotations
    headers: Headers
    checked: Checked


class DataReading:
    """The wanted splits of a layout, without the images that have faults. Each is in `splits` or in `absent`."""

    def __init__(
        self,
        layout: Layout,
        wanted: Sequence[str],
        allow_overlap: bool = False,
        version: int = VERSION,
        whole: bool = False,
        seen: Seen = (),
    ) -> None:
        self.layout, self.root, self.allow_overlap, self.version = layout, layout.config.root, allow_overlap, version
        self._seen = seen
        self.splits: dict[str, Dataset] = {}
        self.problems: list[Problem] = []
        self.notes = list(layout.notes)
        self.made_split: dict[str, list[str]] | None = None
        self._reader, self._counts = layout.format(layout), Counter(unused_images=layout.unused_images)
        self.keys: dict[str, NDArray[np.int64]] = {}  # of each split's images, as in `Headers`
        self.leaks: NDArray[np.bool_] = np.zeros(0, bool)  # which training images to leave out, as val has them too

        reasons = layout.absent | layout.broken
        for name, files in layout.splits.items():
            gives = [name]
            if name == "train" and layout.needs_hold_out:
                gives = ["val"] if whole else ["train", "val"]
            if not set(gives).isdisjoint(wanted):
                try:
                    source = self._read(files)
                except DetlabError as error:
                    reasons |= dict.fromkeys(gives, str(error))
                    continue
                shares = (
                    self._hold_out(source) if len(gives) > 1 else {gives[0]: np.ones(len(source.headers.keys), bool)}
                )
                for split in filter(wanted.__contains__, shares):
                    self._take(split, source, shares[split])
        self.absent = {
            split: printable(reasons.get(split, f"'{split}' is no split."))
            for split in wanted
            if split not in self.splits
        }
        if not all(dataset.named for dataset in self.splits.values()):
            self.notes.append("No class names were found, so classes go by their numbers. Give `names` in a YAML.")
        self.notes = list(map(printable, self.notes))

        self.splits = share_classes(self.splits)
        self.problems += doubtful_classes(self.splits)
        for first, second in combinations(self.splits, 2):
            self._compare(first, second)

    @property
    def counts(self) -> dict[str, int]:
        counts = self._counts + Counter(problem.kind for problem in self.problems)
        return {kind: counts[kind] for kind in COUNTED}

    def without_leaks(self, split: str) -> Dataset:
        dataset = self.splits[split]
        return dataset.select(np.flatnonzero(~self.leaks)) if split == "train" and self.leaks.any() else dataset

    def _read(self, files: SplitFiles) -> _CheckedSplit:
        annotations = self._reader.read(files)
        if not annotations.images:
            raise DetlabError(f"{files.origin}: has no images for the {files.name} split. Add them, or mend the path.")
        if not annotations.objects.written:
            refuse_foreign(problem.file for _, problem in annotations.objects.faults[:10])
        images, findings, unfound = annotations.images, files.findings, files.unfound
        if files.annotation_file:
            (images, findings), unfound = locate_images(self.layout.tree, self.root, files, images), {}
        annotations = replace(annotations, images=images, findings=[*findings, *annotations.findings])
        if self.version == 1:
            annotations = replace(annotations, inclusive=False, difficult=False)
        headers = read_headers(images)
        headers.faults[:] = [Finding(image, unfound.get(image, fault)) for image, fault in headers.faults]
        return _CheckedSplit(files, annotations, headers, check(annotations, headers))

    def _relative(self, paths: Sequence[str]) -> tuple[str, ...]:
        return tuple(map(str.removeprefix, paths, repeat(f"{self.root}/")))

    def _hold_out(self, source: _CheckedSplit) -> dict[str, NDArray[np.bool_]]:
        names = self._relative(source.annotations.images)
        if self.version == 1:
            held = hold_out_by_name(names, source.headers.marks)
        else:
            objects = source.annotations.objects
            labelled = np.bincount(objects.images[source.checked.usable & ~objects.crowd], minlength=len(names)) > 0
            held = hold_out(names, source.headers.keys, labelled)
            if self._seen is None or len(self._seen):
                held = without_seen(held, self._were_seen(source, names), source.headers.keys, labelled)
        if not held.any():
            return {"train": ~held}
        shares = {"train": ~held, "val": held}
        self.made_split = {split: [names[i] for i in np.flatnonzero(share)] for split, share in shares.items()}
        self.notes.append(
            f"The data has no val split, so {held.sum():,} of its {len(held):,} images ({held.mean():.0%}) are "
            "held out for it, the same ones in every run."
        )
        return shares

    def _were_seen(self, source: _CheckedSplit, names: Sequence[str]) -> NDArray[np.bool_]:
        if self._seen is None:  # weights of version 1, which may have been trained on this data
            return ~hold_out_by_name(names, source.headers.marks)
        seen = source.headers.keys > 0
        digests = file_digests(list(compress(source.annotations.images, seen)))
        seen[seen.copy()] = np.isin(digests.astype(SHORT_DIGEST), self._seen)
        return seen

    def _take(self, split: str, source: _CheckedSplit, chosen: NDArray[np.bool_]) -> None:
        """Make a split of the chosen images, with the problems that concern them."""
        annotations, checked, objects = source.annotations, source.checked, source.annotations.objects
        findings = [
            finding
            for finding in checked.findings
            if (chosen[finding.image] if finding.image != NO_IMAGE else split == source.files.name or not self.splits)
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
        self._add(split, problems + _unusable(source.files, problems, int(chosen.sum()), len(rows)))

        images = np.flatnonzero(kept).tolist()
        paths = [annotations.images[image] for image in images]
        self.keys[split] = source.headers.keys[kept]
        in_order = len(rows) == len(checked.boxes) and (rows[1:] > rows[:-1]).all()
        picked = slice(None) if in_order else rows  # a slice makes no copy
        self.splits[split] = Dataset(
            classes=tuple(name for _, name in annotations.classes),
            category_ids=tuple(key for key, _ in annotations.classes),
            named=annotations.named,
            root=Path(self.root),
            files=self._relative(paths),
            image_ids=tuple(annotations.image_ids[image] for image in images),
            sizes=source.headers.sizes[kept],
            offsets=np.append(np.searchsorted(objects.images[rows], images), len(rows)),
            boxes=checked.boxes[picked],
            labels=checked.labels[picked],
            areas=checked.areas[picked],
            crowd=objects.crowd[picked],
            difficult=annotations.difficult and bool(objects.crowd[picked].any()),
        )

    def _compare(self, first: str, second: str) -> None:
        one, other = self.splits[first], self.splits[second]
        shared = find_shared(one, other, (self.keys[first], self.keys[second]))
        guarded = (first, second) == ("train", "val") and not self.allow_overlap
        remedy = "which is left out of training." if guarded else "which flatters the score. Keep it in one split."
        problems = []
        for image, original in shared.originals.items():
            outcome = remedy if shared.leaks[original] and self.version > 1 else "which stays there."
            cause = f"is the same image as {one.path(original)} in {first}, {outcome}"
            problems.append(Problem("overlapping_images", str(other.path(image)), None, cause))
        if guarded and self.version > 1:
            self.leaks = shared.leaks
            self._counts.update(shared_images_left_out=int(shared.leaks.sum()))
        if guarded and (shared.whole or (self.leaks.any() and self.leaks[one.box_images].all())):
            cause = (
                f"every {'val image is also a train' if shared.whole else 'labelled train image is also a val'} image, "
                "so the score would say nothing about new ones. Give val its own images, leave it out to have a split "
                "made, or train with --set allow_overlap=true."
            )
            problems.append(Problem("unusable_splits", self.root, None, cause))
        self._add(second, problems)

    def _add(self, split: str, problems: list[Problem]) -> None:
        for problem in problems:
            file, cause = printable(problem.file), printable(problem.cause)
            self.problems.append(Problem(problem.kind, file, problem.line, cause, split, problem.kind in STOPPING))


def printable(text: str) -> str:
    """The text with `?` for the bytes of a file's name that are no text."""
    return text.encode(errors="replace").decode()


def _unusable(files: SplitFiles, problems: list[Problem], images: int, boxes: int) -> list[Problem]:
    missing = [problem for problem in problems if problem.kind == "missing_labels"]
    flat = [problem for problem in problems if problem.kind == "zero_area_boxes"]
    if len(missing) > images / 2:
        cause = (
            f"{len(missing):,} of {images:,} images have no label file. Expected {missing[0].file} and the like. "
            "Put the labels there, or write empty label files for images that show no objects."
        )
    elif not boxes:
        cause = "no usable box is left in this split, so there is nothing to learn or score."
    elif len(flat) > max(boxes, FEWEST_FOR_A_PATTERN):
        cause = f"{len(flat):,} boxes have no area and only {boxes:,} are left. Mend them, starting with {flat[0]}"
    else:
        return []
    return [Problem("unusable_splits", files.origin, None, cause)]

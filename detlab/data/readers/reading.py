"""Reading the wanted splits and running every check on them. Problems are collected here, never raised."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, compress, repeat, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detlab.data.cache import SHORT_DIGEST, file_digests
from detlab.data.copies import find_shared
from detlab.data.dataset import Dataset
from detlab.data.problems import NO_IMAGE, SKIPPABLE, STOPPING, TOLERATED, Problem
from detlab.data.readers.checks import FEWEST_FOR_A_PATTERN, CheckedSplit
from detlab.data.readers.classes import doubtful_classes, share_classes
from detlab.data.readers.foreign import refuse_foreign
from detlab.data.readers.layout import Layout, SplitFiles
from detlab.data.readers.pairing import locate_images
from detlab.data.readers.splitting import hold_out, hold_out_by_name, without_seen
from detlab.utils.errors import DetlabError

COUNTED = *TOLERATED, "empty_labels", "skipped_images", "unused_images", "shared_images_left_out"
Seen = Sequence[int] | NDArray[np.uint32] | None
VERSION = 2  # of the rules by which data is read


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
                shares = self._hold_out(source) if len(gives) > 1 else {gives[0]: np.ones_like(source.counts, bool)}
                for split in filter(wanted.__contains__, shares):
                    self._take(split, source, shares[split])
        self.absent = {s: printable(reasons.get(s, f"'{s}' is no split.")) for s in wanted if s not in self.splits}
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

    def _read(self, files: SplitFiles) -> CheckedSplit:
        annotations = self._reader.read(files)
        if not annotations.images:
            raise DetlabError(f"{files.origin}: has no images for the {files.name} split. Add them, or mend the path.")
        if not annotations.objects.written:
            refuse_foreign(problem.file for _, problem in annotations.faults[:10])
        if files.annotation_file:
            files = locate_images(self.layout.tree, self.root, files, annotations.images)
        if self.version == 1:
            annotations = replace(annotations, inclusive=False, difficult=False)
        return CheckedSplit(files, annotations)

    def _relative(self, paths: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(str.removeprefix, paths, repeat(f"{self.root}/")))

    def _hold_out(self, source: CheckedSplit) -> dict[str, NDArray[np.bool_]]:
        names = self._relative(source.files.images)
        if self.version == 1:
            held = hold_out_by_name(names, source.headers.marks)
        else:
            labelled = np.isin(np.arange(len(names)), source.objects.images[source.usable & ~source.objects.crowd])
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

    def _were_seen(self, source: CheckedSplit, names: Sequence[str]) -> NDArray[np.bool_]:
        if self._seen is None:  # weights of version 1, which may have been trained on this data
            return ~hold_out_by_name(names, source.headers.marks)
        seen = source.headers.keys > 0
        digests = file_digests(list(compress(source.files.images, seen)))
        seen[seen.copy()] = np.isin(digests.astype(SHORT_DIGEST), self._seen)
        return seen

    def _take(self, split: str, source: CheckedSplit, chosen: NDArray[np.bool_]) -> None:
        """Make a split of the chosen images, with the problems that concern them."""
        annotations, objects, kept = source.annotations, source.objects, chosen.copy()
        kept[[image for image, problem in source.findings if problem.kind in SKIPPABLE and image != NO_IMAGE]] = False
        if split == "train":
            source.leave_out_repeats(kept)
        rows = source.usable & kept[objects.images]

        is_first = split == source.files.name or not self.splits  # of the two that a hold-out makes
        findings = sorted(source.findings, key=lambda finding: (finding.image, finding.problem.line or 0))
        problems = [problem for image, problem in findings if (is_first if image == NO_IMAGE else chosen[image])]
        self._add(split, problems + _unusable(source.files, problems, int(chosen.sum()), int(rows.sum())))
        empty = np.fromiter(map(bool, source.sources), bool) & kept & (source.counts == 0)
        self._counts.update(empty_labels=int(empty.sum()), skipped_images=int((chosen & ~kept).sum()))

        picked = slice(None) if rows.all() else rows  # a slice makes no copy
        self.keys[split] = source.headers.keys[kept]
        self.splits[split] = Dataset(
            classes=tuple(name for _, name in annotations.classes),
            category_ids=tuple(key for key, _ in annotations.classes),
            named=annotations.named,
            root=Path(self.root),
            files=self._relative(compress(source.files.images, kept)),
            image_ids=tuple(compress(annotations.image_ids or _image_ids(annotations.images), kept)),
            sizes=source.headers.sizes[kept],
            offsets=np.append(np.searchsorted(objects.images[picked], np.flatnonzero(kept)), rows.sum()),
            boxes=objects.boxes[picked],
            labels=source.labels[picked],
            areas=objects.areas[picked],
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


def _image_ids(images: Sequence[str]) -> Sequence[int]:
    """Ids for images that have none: their names where all are distinct numbers, as COCO's are, or else 1, 2, ..."""
    stems = (image.rpartition("/")[2].rpartition(".")[0] for image in images)
    numbers = [int(name) for name in takewhile(str.isdecimal, stems) if len(name) < 16]
    return numbers if len(set(numbers)) == len(images) else range(1, len(images) + 1)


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

"""What the checks find, and how it is put to the user."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from detlab.utils.errors import DetlabError

# Kinds that stop training. Leaving out the image mends the first two.
SKIPPABLE = "bad_labels", "bad_images"
STOPPING = *SKIPPABLE, "unusable_splits"

# Kinds that are mended or tolerated, each with the words that introduce its count.
TOLERATED = {
    "clipped_boxes": "Boxes clipped to their image",
    "zero_area_boxes": "Boxes of zero area, left out",
    "shapes_without_boxes": "Points, lines and other shapes that outline no object, left out",
    "repeated_boxes": "Repeated training boxes, left out",
    "missing_labels": "Images with no label file, taken as background",
    "labels_without_images": "Label files with no image, left out",
    "repeated_images": "Images that are listed twice or share a label file",
    "rescaled_images": "Images resized since they were labelled, with their boxes scaled to match",
    "turned_images": "Images labelled before their EXIF rotation, with their boxes turned to match",
    "overlapping_images": "Images that are in two splits",
    "doubtful_classes": "Doubtful classes",
}
NO_IMAGE = -1
MOST_IN_A_MESSAGE = 50


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str  # one of STOPPING or TOLERATED
    file: str
    line: int | None
    cause: str  # what is wrong, why it is likely so, and the remedy
    split: str = ""
    stops: bool = False  # whether training refuses to start because of it

    def __str__(self) -> str:
        return f"{self.file}{f', line {self.line}' if self.line else ''}: {self.cause}"


class Finding(NamedTuple):
    image: int  # which of the images being read it concerns, or NO_IMAGE
    problem: Problem


class LabelError(Exception):
    """What is wrong with one label or label file. The caller knows the file."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line

    def finding(self, image: int, file: str, line: int | None = None) -> Finding:
        return Finding(image, Problem("bad_labels", file, self.line or line, str(self)))


def by_kind(problems: Iterable[Problem]) -> dict[str, list[Problem]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.kind].append(problem)
    return groups


def summarise(problems: Iterable[Problem]) -> list[str]:
    """A sentence for each kind, with its count and its first case."""
    return [
        f"{TOLERATED.get(kind, 'Faults that were skipped')}: {len(group):,}. The first is {group[0]}"
        for kind, group in by_kind(problems).items()
    ]


def refusal(problems: Sequence[Problem], *, most: int | None = MOST_IN_A_MESSAGE) -> DetlabError:
    """The error that lists problems which stop training, at most `most` of each kind."""
    shown = [f"\n  {problem}" for group in by_kind(problems).values() for problem in group[:most]]
    message = f"The data has {len(problems):,} problem{'s' if len(problems) > 1 else ''}:{''.join(shown)}"
    if len(shown) < len(problems):
        message += f"\n  and {len(problems) - len(shown):,} more, which `detlab check` lists."
    if all(problem.kind in SKIPPABLE for problem in problems):
        message += "\nMend the files, or train and score with --skip-bad to leave their images out."
    return DetlabError(message)

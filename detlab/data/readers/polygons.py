"""Telling a polygon in YOLO text from a box with keypoints, and from boxes whose lines have run together.

One row seldom settles it, since a small polygon near the image's centre also reads as either. So the evidence is
gathered over a whole split.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from detlab.data.problems import NO_IMAGE, Finding, Problem

Point = tuple[float, float]
SETTLE = "If it is a polygon, write `polygons: true` in the dataset YAML."
MOST, MANY = 0.8, 0.3  # shares of a split's long rows
SAMPLE = 200  # rows whose outline is examined for keypoints
MOST_POINTS = 24  # of an outline that are examined
MOST_JOINED = 4  # boxes on a line that is suspect beside real polygons
SLACK = 0.02  # of the image's side, by which a box may reach outside


class _Row(NamedTuple):
    image: int
    file: str
    line: int
    values: list[float]
    boxes: int  # that it would be if it were joined from several rows, or 0
    looks_joined: bool


class LongRows:
    """The rows of a split that have more values than a box."""

    def __init__(self) -> None:
        self.count, self.with_keypoints, self.joinable = 0, 0, 0
        self._sample: list[_Row] = []  # of those that read as a box with keypoints
        self._joined: list[_Row] = []
        self._triangles: list[_Row] = []  # that also read as a box with one keypoint

    def add(self, image: int, file: str, line: int, fields: list[str], values: list[float]) -> None:
        self.count += 1
        if _is_rotated_box(values) or not _is_box(values[:4]):
            return
        boxes = _boxes_in(values)
        # A class that is stuck to the value before it gives that value one more decimal.
        is_stuck = 0 < boxes <= MOST_JOINED and len({*map(len, fields)}) > 1 and len(fields[3].partition(".")[2]) > 1
        row = _Row(image, file, line, values, boxes, is_stuck or (boxes > 0 and len(values) % 4 > 0))
        if len(values) == 6:
            self._triangles.append(row)
        if _holds_keypoints(values):
            self.with_keypoints += 1
            if len(self._sample) < SAMPLE:
                self._sample.append(row)
        if boxes:
            self.joinable += 1
            if boxes <= MOST_JOINED or self.joinable >= MOST * self.count:
                self._joined.append(row)

    def findings(self, rows: int) -> list[Finding]:
        """The rows with two plausible readings. `rows` counts all of the split's, plain boxes included."""
        is_rare, all_fit = rows >= 2 * self.count, self.joinable >= MOST * self.count
        sample = self._sample if self.with_keypoints >= MOST * self.count else []
        odd = [row for row in sample if not _is_in_box(row.values[2:4], row.values) or _crosses_itself(row.values)]
        if len(self._triangles) >= MOST * self.count and (sample or not is_rare):
            odd = self._triangles  # any three points make a sound outline, so theirs tells nothing
        if odd and len(odd) >= MANY * len(sample):
            shape = list(_keypoint_shape(odd[0].values))
            count = max(self.with_keypoints, len(odd))
            cause = f"may be a box with keypoints or a polygon, as may {count:,} rows of this split. "
            cause += f"For keypoints, write `kpt_shape: {shape}` in the dataset YAML. {SETTLE}"
            if all_fit:
                cause += " If the lines of several boxes have run together, give each its line."
            return [Finding(NO_IMAGE, Problem("unusable_splits", odd[0].file, odd[0].line, cause))]
        if not (is_rare or all_fit):
            return []
        joined = [row for row in self._joined if _crosses_itself(row.values)]
        if all_fit and (is_rare or len(joined) >= MANY * self.count):
            joined = [row for row in self._joined if row.looks_joined or _crosses_itself(row.values)]
        elif not is_rare:
            return []
        cause = "may be {} boxes whose lines have run together. If so, give each its line. " + SETTLE
        return [Finding(r.image, Problem("bad_labels", r.file, r.line, cause.format(r.boxes))) for r in joined]


def _keypoint_shape(values: Sequence[float]) -> tuple[int, int]:
    """How many keypoints would follow the box, and whether each has 2 values or also its visibility."""
    width = 3 if (len(values) - 4) % 3 == 0 and {*values[6::3]} <= {0, 1, 2} else 2
    return (len(values) - 4) // width, width


def _holds_keypoints(values: list[float]) -> bool:
    """Whether the box at the row's start holds all the points after it. Hidden keypoints are written as 0."""
    width = _keypoint_shape(values)[1]
    points = zip(values[4::width], values[5::width], strict=True)
    return all(max(point) <= 0 or _is_in_box(point, values) for point in points)


def _boxes_in(values: list[float]) -> int:
    """How many boxes the row would be, with each further class stuck to the value before it, or standing alone."""
    for step in 4, 5:
        fits = len(values) % step == 4 % step and (step == 4 or {*values[4::5]} <= {0, 1})
        if fits and all(_is_box(values[start : start + 4]) for start in range(0, len(values), step)):
            return (len(values) + 1) // step
    return 0


def _is_box(box: Sequence[float]) -> bool:
    x, y, width, height = box
    return 0 < width <= 2 * (min(x, 1 - x) + SLACK) and 0 < height <= 2 * (min(y, 1 - y) + SLACK)


def _is_in_box(point: Sequence[float], box: Sequence[float]) -> bool:
    """Whether it is inside, or a tenth of a side away, as an ear or a fingertip may be."""
    return abs(point[0] - box[0]) <= 0.6 * box[2] and abs(point[1] - box[1]) <= 0.6 * box[3]


def _is_rotated_box(values: list[float]) -> bool:
    """Whether it is a parallelogram, which a rectangle stays when the image's sides are scaled to 1."""
    return len(values) == 8 and all(abs(a + c - b - d) < 0.002 for a, b, c, d in (values[::2], values[1::2]))


def _crosses_itself(values: list[float]) -> bool:
    points = list(zip(values[::2], values[1::2], strict=True))[:MOST_POINTS]
    edges = [edge for edge in zip(points, points[1:] + points[:1], strict=True) if edge[0] != edge[1]]
    apart = (pair for pair in combinations(range(len(edges)), 2) if 1 < pair[1] - pair[0] < len(edges) - 1)
    return any(_reaches(*edges[i], *edges[j]) and _reaches(*edges[j], *edges[i]) for i, j in apart)


def _reaches(a: Point, b: Point, c: Point, d: Point) -> bool:
    """Whether the segment from c to d reaches the line through a and b, and is not wholly before the two."""
    sides = [(b[0] - a[0]) * (y - a[1]) - (b[1] - a[1]) * (x - a[0]) for x, y in (c, d)]
    return sides[0] * sides[1] <= 0 and all(max(c[axis], d[axis]) >= min(a[axis], b[axis]) for axis in (0, 1))

"""Telling a polygon in YOLO text from a box with keypoints, and from boxes whose lines have run together.

One row seldom settles it, since a small polygon near the image's centre also reads as either. So the evidence is
gathered over a whole split.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations

from detlab.data.problems import NO_IMAGE, Finding, Problem

Point = tuple[float, float]
SETTLE = "If it is a polygon, write `polygons: true` in the dataset YAML."
MOST, MANY = 0.8, 0.3  # shares of a split's long rows
SAMPLE = 200  # rows whose outline is examined for keypoints
MOST_POINTS = 24  # of an outline that are examined
MOST_JOINED = 4  # boxes on a line that is suspect beside real polygons
SLACK = 0.02  # of the image's side, by which a box may reach outside


class LongRows:
    """The rows of a split that have more values than a box."""

    def __init__(self) -> None:
        self.count, self.with_keypoints, self.joinable = 0, 0, 0
        self._sample: list[tuple[str, int, list[float]]] = []
        self._joined: list[tuple[Finding, bool]] = []  # each with whether its outline crosses itself

    def add(self, image: int, file: str, line: int, fields: list[str], values: list[float]) -> None:
        self.count += 1
        as_keypoints, as_boxes = _reads_as_keypoints(values), _boxes_in(values)
        if not (as_keypoints or as_boxes) or _is_rotated_box(values):
            return
        if as_keypoints:
            self.with_keypoints += 1
            if len(self._sample) < SAMPLE:
                self._sample.append((file, line, values))
        self.joinable += bool(as_boxes)
        if 0 < as_boxes <= MOST_JOINED or (as_boxes and self.joinable >= MOST * self.count):
            crosses = _crosses_itself(values)
            # A class that is stuck to the value before it gives that value one more decimal.
            looks_joined = len({*map(len, fields)}) > 1 and (len(fields[3].partition(".")[2]) > 1 or len(fields) % 4)
            if crosses or (as_boxes <= MOST_JOINED and looks_joined):
                cause = f"may be {as_boxes} boxes whose lines have run together. If so, give each its line. {SETTLE}"
                self._joined.append((Finding(image, Problem("bad_labels", file, line, cause)), crosses))

    def findings(self, rows: int) -> Iterator[Finding]:
        """The rows with two plausible readings. `rows` counts all of the split's, plain boxes included."""
        odd = [row for row in self._sample if _crosses_itself(row[2]) or not _is_in_box(row[2][2:4], row[2][:4])]
        if odd and self.with_keypoints >= MOST * self.count and len(odd) >= MANY * len(self._sample):
            file, line, values = odd[0]
            cause = f"may be a box with keypoints or a polygon, as may {self.with_keypoints:,} rows of this split. "
            cause += f"For keypoints, write `kpt_shape: {list(keypoint_shape(values))}` in the dataset YAML. {SETTLE}"
            if self.joinable >= MOST * self.count:
                cause += " If the lines of several boxes have run together, give each its line."
            yield Finding(NO_IMAGE, Problem("unusable_splits", file, line, cause))
            return
        is_rare, all_fit = rows >= 2 * self.count, self.joinable >= MOST * self.count
        crossing = [finding for finding, crosses in self._joined if crosses]
        if all_fit and (is_rare or len(crossing) >= MANY * self.count):
            yield from (finding for finding, _ in self._joined)
        elif is_rare:
            yield from crossing


def keypoint_shape(values: Sequence[float]) -> tuple[int, int]:
    """How many keypoints would follow the box, and whether each has 2 values or also its visibility."""
    width = 3 if (len(values) - 4) % 3 == 0 and {*values[6::3]} <= {0, 1, 2} else 2
    return (len(values) - 4) // width, width


def _reads_as_keypoints(values: list[float]) -> bool:
    """Whether the row starts with a box that holds all the points after it. Hidden keypoints are written as 0."""
    if not _is_box(values[:4]):
        return False
    width = keypoint_shape(values)[1]
    points = zip(values[4::width], values[5::width], strict=True)
    return all(max(point) <= 0 or _is_in_box(point, values[:4]) for point in points)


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

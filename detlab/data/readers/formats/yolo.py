"""YOLO text: a line of `class x y width height` for each object, the box's centre and size as fractions."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from detlab.data.problems import NO_IMAGE, Finding, LabelError, Problem
from detlab.data.readers.annotations import Annotations, Collector, Objects
from detlab.data.readers.classes import MAX_CLASSES, read_class_file
from detlab.data.readers.formats import SidecarFormat
from detlab.data.readers.layout import SplitFiles
from detlab.data.readers.polygons import LongRows
from detlab.data.readers.tree import decode_lines
from detlab.utils.errors import DetlabError

EXPECTED = "Write `class x y width height`, with the box's centre and size as fractions of the image."
KEYPOINTS = "For keypoints, give kpt_shape in the dataset YAML."
LOWEST, HIGHEST = -0.5, 1.5  # a fraction beyond these is no slip of the mouse
MOST_FAULTS_IN_A_FILE = 1000


class Yolo(SidecarFormat):
    key, name, suffix, rank = "yolo", "YOLO text", ".txt", 1
    description = "a .txt file for each image, beside it or in a `labels` folder that mirrors `images`"
    class_file, numbered = r"(classes|labels)\.txt|_darknet\.labels|.*\.names", True

    def read(self, files: SplitFiles) -> Annotations:
        objects = self.objects(files.name)
        ids = [_class_id(text) for text in objects.written]
        used = {key for key in ids if key is not None}
        names = self.config.names or self._listed_names(files.class_files)
        count = int(self.config.options.get("nc", max(used, default=-1) + 1))
        classes = names or {key: str(key) for key in range(count)}
        index = {key: position for position, key in enumerate(classes)}
        meanings = [
            index[key] if key in index else _why_unknown(text, used, classes)
            for text, key in zip(objects.written, ids, strict=True)
        ]
        objects.faults.extend(self._other_orders(files.class_files) if self.config.names else ())
        return Annotations(files.images, objects, [*classes.items()], meanings, named=bool(names), fractions=True)

    def collect(self, label_files: Sequence[str]) -> Objects:
        self._long_rows = LongRows()
        objects = super().collect(label_files)
        objects.faults.extend(self._long_rows.findings(len(objects.boxes)))
        return objects

    def parse(self, content: bytes, image: int, file: str, into: Collector) -> None:
        keypoints, most_faults = self._keypoint_values, len(into.faults) + MOST_FAULTS_IN_A_FILE
        for number, line in enumerate(decode_lines(content), start=1):
            try:
                if fields := _fields(line):
                    if keypoints and len(fields) not in (5, 5 + keypoints):
                        raise LabelError(f"by kpt_shape a row has {5 + keypoints} values, but this has {len(fields)}.")
                    values = _values(fields[1:5] if keypoints else fields[1:])
                    if len(values) == 4:
                        x, y, width, height = values
                        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
                    else:
                        box = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
                        if not self._has_polygons:
                            self._long_rows.add(image, file, number, fields[1:], values)
                    into.add(image, number, fields[0], box)
            except LabelError as error:
                into.faults.append(error.finding(image, file, number))
                if len(into.faults) >= most_faults:
                    break

    @functools.cached_property
    def _keypoint_values(self) -> int:
        """How many values follow each box."""
        shape = self.config.options.get("kpt_shape", ["0", "2"])
        if not isinstance(shape, list) or not re.fullmatch(r"\d{1,4} [23]", " ".join(map(str, shape))):
            advice = "Write the number of keypoints, and 2 or 3 values for each, as in [17, 3]."
            raise DetlabError(f"{self.config.file}: kpt_shape is {repr(shape)[:40]}. {advice}")
        return math.prod(map(int, " ".join(shape).split()))

    @functools.cached_property
    def _has_polygons(self) -> bool:
        return self.layout.tree.trusting or str(self.config.options.get("polygons")).lower() in ("true", "yes")

    def _class_count(self) -> int:
        """How many classes `nc` gives, or else the labels of all splits need."""
        return int(self.config.options.get("nc", 0)) or max((_class_id(n) or 0 for n in self.classes()), default=0) + 1

    def _listed_names(self, files: list[str]) -> dict[int, str]:
        """The longest of the lists beside a split's labels. Each other one must be its start."""
        lists = {file: read_class_file(file, self.layout.tree, self._class_count) for file in files}
        longest = max(lists, key=lambda file: len(lists[file]), default="")
        for file, names in lists.items():
            if not names.items() <= lists[longest].items():
                raise DetlabError(f"{file} and {longest} give different classes. Keep the one that is right.")
        return lists.get(longest, {})

    def _other_orders(self, files: list[str]) -> Iterator[Finding]:
        """A labelling tool's own list, where it gives a class another id than the config does."""
        names, known = self.config.names, set(self.config.names.values())
        cause = "'{1}' is class {0} here, but not in `names`. Make them agree, or remove the wrong list."
        for file in files:
            with suppress(DetlabError):  # a file that is no list of classes contradicts nothing
                listed = read_class_file(file, self.layout.tree, names.__len__).items()
                if moved := [(key, name) for key, name in listed if name in known and names.get(key) != name]:
                    yield Finding(NO_IMAGE, Problem("unusable_splits", file, None, cause.format(*moved[0])))


def _fields(line: str) -> list[str]:
    """The values on a line, with decimal points."""
    if "#" in line:
        line = line.partition("#")[0]
    if "," not in line and ";" not in line and '"' not in line:
        return line.split()
    line = re.sub('"([^"]*)"', lambda quoted: quoted[1].replace(",", "."), line).strip().rstrip(",; \t")
    if re.search(r",\s*,|;\s*;|^[,;]", line):
        raise LabelError(f"a value between two separators is missing. {EXPECTED}")
    spaced = [field.strip(",") for field in line.replace(";", " ").split()]
    if len(spaced) >= 5 and "." not in "".join(field for field in spaced if "," in field):
        return [field.replace(",", ".") for field in spaced]
    fields = re.findall(r"[^\s,;]+", line)
    if len(fields) > 5 and "." not in line:
        raise LabelError("commas seem to be both separators and decimal marks. Use spaces and decimal points.")
    return fields


def _values(fields: list[str]) -> list[float]:
    """The coordinates of a box or a polygon."""
    try:
        values = list(map(float, fields))
    except ValueError:
        advice = f"Start a heading or remark with #. {EXPECTED}"
        raise LabelError(f"the line is not all numbers: {' '.join(fields)[:60]!r}. {advice}") from None
    count = len(values)
    if count != 4 and (count < 6 or count % 2):
        guess = "The sixth is likely a confidence column, as in predictions: remove it. " if count == 5 else ""
        guess = f"Rows that have run together need a line each. {KEYPOINTS} " if count > 5 else guess
        raise LabelError(f"expected 5 values, or a polygon, but found {count + 1}. {guess}{EXPECTED}")
    if not math.isfinite(sum(values)):
        raise LabelError(
            "a coordinate is NaN or infinite, likely from dividing by an image size of 0. Convert it again."
        )
    if min(values) < LOWEST or max(values) > HIGHEST:
        worst = max(values, key=lambda value: abs(value - 0.5))
        advice = "Coordinates in pixels or percent must be divided by the image's width and height, or by 100."
        advice = KEYPOINTS if count > 4 and worst in (2, -1) else advice  # marks of visible and missing keypoints
        raise LabelError(f"{worst:g} is far outside the normalised range of 0 to 1. {advice}")
    return values


def _class_id(text: str) -> int | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return int(number) if number.is_integer() and 0 <= number < MAX_CLASSES else None


def _why_unknown(text: str, used: set[int], classes: Mapping[int, str]) -> str:
    if _class_id(text) is None:
        return f"the class {text[:40]!r} is not a whole number from 0 to {MAX_CLASSES - 1:,}. {EXPECTED}"
    known = f"class {text} is out of range: the {len(classes)} classes are {min(classes)} to {max(classes)}."
    if 0 in classes and min(used) > 0 and max(used) == len(classes):
        return f"{known} No label has class 0, so the ids likely start from 1: subtract 1 from each."
    return f"{known} Add the missing name, or mend the label."


FORMAT = Yolo

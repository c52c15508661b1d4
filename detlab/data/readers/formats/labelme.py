"""labelme: a JSON file of shapes for each image, paired by file name."""

import math
import re
from dataclasses import replace

import msgspec

from detlab.data.problems import Finding, LabelError, Problem
from detlab.data.readers.annotations import NO_BOX, Annotations, Collector, Shape
from detlab.data.readers.classes import class_name
from detlab.data.readers.formats import SidecarFormat
from detlab.data.readers.layout import SplitFiles
from detlab.data.readers.tree import decode_json, read_start

WITHOUT_AREA = "point", "points", "line", "linestrip"


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # early versions drew only polygons
    group_id: int | str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_width: float | None = None
    image_height: float | None = None


class Labelme(SidecarFormat):
    key, name, suffix, rank = "labelme", "labelme JSON", ".json", 5
    description = "a .json file with `shapes` for each image, beside it or in a `labels` folder"
    max_bytes = 2**28  # a file may hold its whole image

    @staticmethod
    def recognises(file: str) -> bool:
        return bool(re.search(rb'"(shapes|imagePath|imageData)"\s*:', read_start(file, 2**16)))

    def read(self, files: SplitFiles) -> Annotations:
        return replace(super().read(files), item="shapes[{}]")

    def parse(self, content: bytes, image: int, file: str, into: Collector) -> None:
        written = decode_json(content, _File, "Save it again from labelme.")
        into.sizes[image] = written.image_width or 0, written.image_height or 0
        shapes = []
        for place, shape in enumerate(written.shapes):
            kind, label, points = shape.shape_type or "polygon", class_name(str(shape.label)), shape.points
            if kind in WITHOUT_AREA or label == "__ignore__":
                cause = f"shapes[{place}]: the {kind} '{label}' {NO_BOX}"
                into.faults.append(Finding(image, Problem("shapes_without_boxes", file, None, cause)))
                continue
            if not label or len(points) < 2:
                raise LabelError(f"shapes[{place}]: needs a label and at least two points. Draw it again.")
            if kind == "circle":  # its centre, and a point on its edge
                (x, y), radius = points[0], math.dist(*points[:2])
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            shapes.append(Shape(place, label, points, shape.group_id if kind in ("polygon", "mask") else None))
        into.add_shapes(image, shapes)


FORMAT = Labelme

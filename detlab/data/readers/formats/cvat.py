"""CVAT for images 1.1: one XML file of shapes, for a task or for all the subsets of a project."""

import math
import re
from xml.etree.ElementTree import Element

from detlab.data.problems import Finding, LabelError, Problem
from detlab.data.readers.annotations import NO_BOX, Annotations, Collector, Shape
from detlab.data.readers.classes import class_name
from detlab.data.readers.formats import Format
from detlab.data.readers.formats.voc import line_of, parse_xml
from detlab.data.readers.layout import SplitFiles
from detlab.data.readers.naming import split_of
from detlab.data.readers.tree import parse_file, read_start
from detlab.utils.errors import DetlabError

MAX_BYTES = 2**28
NUMBERS = {
    "box": ("xtl", "ytl", "xbr", "ybr"),
    "ellipse": ("cx", "cy", "rx", "ry"),
    "mask": ("left", "top", "width", "height"),
}


class Cvat(Format):
    key, name, suffix, rank = "cvat", "CVAT XML", ".xml", 4
    description = "one `annotations.xml`, as the export 'CVAT for images' saves it"

    @staticmethod
    def recognises(file: str) -> bool:
        return bool(re.search(rb"<annotations[\s>]", read_start(file, 1024).replace(b"\0", b"")))

    @staticmethod
    def splits_in(file: str) -> set[str]:
        subsets = set(re.findall(rb'<image\s[^>]*\bsubset="([^"]*)"', read_start(file, MAX_BYTES)))
        splits = {split_of(subset.decode(errors="replace")) or "train" for subset in subsets}
        return splits if len(splits) > 1 else set()

    def read(self, files: SplitFiles) -> Annotations:
        file = files.annotation_file
        root = parse_file(file, parse_xml, limit=MAX_BYTES)
        if root.find("track") is not None:
            raise DetlabError(f"{file}: is 'CVAT for video', which is not read. Export the task as 'CVAT for images'.")
        images = root.findall("image")
        if self.splits_in(file):
            images = [image for image in images if (split_of(image.get("subset", "")) or "train") == files.name]
        collector = Collector(len(images))
        for index, image in enumerate(images):
            try:
                collector.sizes[index] = [_number(image, side, "0") for side in ("width", "height")]
                shapes = [shape for shape in image if shape.tag != "tag"]  # a tag describes the whole image
                collector.add_shapes(index, [_shape(s) for s in shapes if s.tag in (*NUMBERS, "polygon")])
                for shape in (shape for shape in shapes if shape.tag not in (*NUMBERS, "polygon")):
                    problem = Problem("shapes_without_boxes", file, line_of(shape), f"the <{shape.tag}> {NO_BOX}")
                    collector.faults.append(Finding(index, problem))
            except LabelError as error:
                collector.faults.append(error.finding(index, file))

        objects = collector.objects()
        labels = [label for label in root.iterfind("meta//labels/label") if label.findtext("type") != "tag"]
        listed = [class_name(label.findtext("name", "")) for label in labels if not label.findtext("parent")]
        names = list(self.config.names.values()) or list(dict.fromkeys(listed + sorted(objects.written)))
        paths = ["/".join(filter(None, [image.get("subset"), image.get("name")])) for image in images]
        return Annotations.by_name(paths, objects, names)


def _shape(element: Element) -> Shape:
    label, line = class_name(element.get("label", "")), line_of(element)
    if not label:
        raise LabelError(f"the <{element.tag}> has no label. Give its class.", line)
    group = element.get("group_id") if element.tag in ("polygon", "mask") else None
    group = None if group == "0" else group
    if element.tag == "polygon":
        try:
            pairs = (point.split(",") for point in element.get("points", "").split(";"))
            return Shape(line, label, [(float(x), float(y)) for x, y in pairs], group)
        except ValueError:
            raise LabelError('the <polygon> needs points="x,y;x,y;x,y".', line) from None
    a, b, c, d = (_number(element, name) for name in NUMBERS[element.tag])
    if element.tag == "mask":
        return Shape(line, label, [(a, b), (a + c, b + d)], group)
    turn = math.radians(_number(element, "rotation", "0"))  # about the shape's centre
    cos, sin = abs(math.cos(turn)), abs(math.sin(turn))
    if element.tag == "ellipse":
        x, y, across, down = a, b, math.hypot(c * cos, d * sin), math.hypot(c * sin, d * cos)
    elif turn:
        x, y, width, height = (a + c) / 2, (b + d) / 2, abs(c - a), abs(d - b)
        across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    else:
        return Shape(line, label, [(a, b), (c, d)])
    return Shape(line, label, [(x - across, y - down), (x + across, y + down)])


def _number(element: Element, name: str, default: str = "") -> float:
    text = element.get(name, default)
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise LabelError(f"{name} of the <{element.tag}> is {text[:40]!r}. Write a number.", line_of(element))


FORMAT = Cvat

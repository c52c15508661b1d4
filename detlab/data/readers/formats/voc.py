"""Pascal VOC: an XML file for each image, paired by file name, since `<filename>` is so often wrong."""

import re
from dataclasses import replace
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from detlab.cfg.yaml_files import MAX_BYTES
from detlab.data.problems import LabelError
from detlab.data.readers.annotations import Annotations, Collector
from detlab.data.readers.classes import class_name
from detlab.data.readers.formats import SidecarFormat
from detlab.data.readers.layout import SplitFiles
from detlab.data.readers.tree import read_lines

MAX_DEPTH = 32
CORNERS = "xmin", "ymin", "xmax", "ymax"
FLAGS = {"": False, "0": False, "false": False, "no": False, "unspecified": False, "1": True, "true": True, "yes": True}


class Voc(SidecarFormat):
    key, name, suffix, rank = "voc", "Pascal VOC", ".xml", 2
    description = "an .xml file for each image, beside it or in an `Annotations` folder"
    usual_folder, class_file = "Annotations", r"labelmap\.txt"

    def read(self, files: SplitFiles) -> Annotations:
        return replace(super().read(files), inclusive=True, difficult=True)

    def parse(self, content: bytes, image: int, file: str, into: Collector) -> None:
        if not content.strip():
            raise LabelError("the file is empty. For an image with no objects, write <annotation/>.")
        root = parse_xml(content)
        if root.tag != "annotation":
            raise LabelError(f"the outer element is <{root.tag}>, but Pascal VOC's is <annotation>.", line_of(root))
        sides = [_text(root, f"size/{side}") for side in ("width", "height")]
        if all(re.fullmatch(r"\d{1,9}(\.\d*)?", side) for side in sides):
            into.sizes[image] = [float(side) for side in sides]
        for item in root.iter("object"):
            try:
                name, difficult = class_name(_text(item, "name")), _text(item, "difficult").lower().removesuffix(".0")
                if not name:
                    raise LabelError("the <object> has no <name>. Give its class.")
                if difficult not in FLAGS:
                    raise LabelError(f"<difficult> is {difficult[:40]!r}. Write 0 or 1.")
                if len(item.findall("bndbox")) != 1:
                    raise LabelError(f"the <object> needs one <bndbox>, with {', '.join(CORNERS)}.")
                into.add(image, line_of(item), name, [_corner(item, tag) for tag in CORNERS], crowd=FLAGS[difficult])
            except LabelError as error:
                into.faults.append(error.finding(image, file, line_of(item)))

    def classes(self) -> list[str]:
        """CVAT's label map comes first. It always lists `background`, which is seldom a class."""
        maps = [file for files in self.layout.splits.values() for file in files.class_files]
        lines = [line for file in maps for line in read_lines(file, limit=MAX_BYTES) if line[:1] not in "#"]
        names, used = [class_name(line.split(":")[0]) for line in lines], super().classes()
        return [name for name in dict.fromkeys(names + used) if name != "background" or name in used]


def parse_xml(content: bytes) -> Element:
    """The document, with lower-case tags and each element's line as its attribute `line`."""
    parser, builder, depth = expat.ParserCreate(), TreeBuilder(), 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > MAX_DEPTH:
            raise LabelError(f"nested deeper than the limit of {MAX_DEPTH} levels.", parser.CurrentLineNumber)
        builder.start(tag.lower(), attributes | {"line": str(parser.CurrentLineNumber)})

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.lower())

    def refuse_entity(*_declaration: object) -> None:
        raise LabelError("XML entity declarations are not read. Write their text out.", parser.CurrentLineNumber)

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.EntityDeclHandler, parser.buffer_text = builder.data, refuse_entity, True
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        advice = "Save it whole as UTF-8, with nothing before <?xml, and with &amp; for &."
        raise LabelError(f"not valid XML: {expat.ErrorString(error.code)}. {advice}", error.lineno) from error
    except (ValueError, LookupError) as error:
        raise LabelError("the encoding that it declares is not read. Save it as UTF-8.", 1) from error
    return builder.close()


def line_of(element: Element) -> int:
    return int(element.attrib["line"])


def _text(element: Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _corner(item: Element, tag: str) -> float:
    element = item.find(f"bndbox/{tag}")
    if element is None:
        raise LabelError(f"the <bndbox> has no <{tag}>. It needs {', '.join(CORNERS)}.")
    text = (element.text or "").strip()
    if re.fullmatch(r"[1-9]\d?,\d{3}", text):
        raise LabelError(f"the comma in <{tag}> {text} may mark thousands or decimals. Use a point.", line_of(element))
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise LabelError(f"<{tag}> is {text[:40]!r}. Write a number of pixels.", line_of(element)) from None


FORMAT = Voc

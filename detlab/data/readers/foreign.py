"""Label formats that detlab does not read. They are told by their content, so that a refusal can name them."""

import re
from collections.abc import Iterable

from detlab.data.readers.tree import read_start
from detlab.utils.errors import DetlabError

FOREIGN_SUFFIXES = ".txt", ".csv", ".tsv", ".json", ".xml"
_NUMBER = r"-?\d+(\.\d+)?(e[-+]?\d+)?"
SIGNS = {
    "KITTI": rf"^[a-z]\S*( +{_NUMBER}){{14,15}}\s*$",
    "VisDrone": r"^(-?\d+,){4}[01],\d\d?,[0-2],[0-2],?\s*$",
    "MOT": rf"^\d+, ?-?\d+(, ?{_NUMBER}){{7,8}}\s*$",
    "DOTA": rf"^({_NUMBER} +){{8}}[a-z]\S* +[012]\s*$",
    "CreateML": r'"coordinates"\s*:\s*\{\s*"(x|y|width|height)"',
    "Label Studio JSON or CSV": r'"(rectangle|polygon)labels"',
    "VGG Image Annotator": r'shape_attributes"?\s*[:,]',
    "CSV": (
        r'\A[^\n{<#]{0,300}[,;\t] ?"?(x_?(min|1|center)?|left|bbox\w*)"?[,;\t\r\n]'  # a heading
        rf'|^[^\n{{<]{{1,300}}\.(jpe?g|png|bmp|tiff?|webp)"?([,;\t ][^,;\t\n]{{1,40}})?([,;\t ] ?"?{_NUMBER}"?){{4}}'
    ),
}


def refuse_foreign(files: Iterable[str]) -> None:
    """Raise for the first of the files that is in one of these formats."""
    for file in files:
        start = read_start(file, 4096).decode("utf-8-sig", errors="replace")
        for name, sign in SIGNS.items():
            if re.search(sign, start, re.IGNORECASE | re.MULTILINE):
                advice = "Convert or export the labels as YOLO text, COCO JSON or Pascal VOC."
                raise DetlabError(f"{file}: holds {name} labels, a format that detlab does not read. {advice}")

"""What an exported file outputs, in both directions, and the header that says so."""

from base64 import b64encode
from typing import Literal, Self, get_args

import torch
import torch.nn.functional as F
from pydantic import Base64Bytes, PositiveInt
from torch import Tensor

from detlab import __version__
from detlab.cfg.schema import Schema
from detlab.cfg.settings import Fraction
from detlab.deploy.formats import ExportFormat
from detlab.deploy.raw_maps import decode_maps
from detlab.models.detector import Detector
from detlab.models.weights import StoredRange
from detlab.utils.errors import DetlabError, suggest

Layout = Literal["detlab", "ultralytics", "raw"]
INPUT, HEADER_KEY = "images", "detlab"
MARK = "Exported by detlab"
BEST_ROWS = 300


def choose_layout(layout: Layout | None, format: ExportFormat, int8: bool) -> Layout:
    """Check a layout, or give the default. Boxes in 8 bits are coarse, so a wholly integer file leaves decoding out."""
    integer_outputs = int8 and format.name == "litert"
    if layout not in (None, *get_args(Layout)):
        raise DetlabError(f"layout is {layout!r}. {suggest(layout, get_args(Layout))}")
    if integer_outputs and layout == "ultralytics":
        raise DetlabError(
            "In LiteRT's INT8, the layout ultralytics would give boxes and scores one scale, which destroys the "
            "scores. Leave --layout out."
        )
    return layout or ("raw" if integer_outputs else "detlab")


class ExportHeader(Schema):
    """The metadata of an exported file, which tells how to use it.

    Its input is RGB images [B, 3, H, W] in 0..1. Its outputs, in pixels of the input, are one of:

    - `boxes` [B, A, 4] as xyxy and `scores` [B, A, C], in the layout `detlab`;
    - `output0` [B, 4 + C, A] as centre, width, height and scores, in the layout `ultralytics`;
    - `output0` [B, 300, 6] as xyxy, score and class, best first, in that layout for an NMS-free model;
    - `boxes0`, `scores0`, `boxes1`... [B, channels, rows, columns] for each level, not decoded, in the layout `raw`.
    """

    version: Literal[1, 2] = 2
    classes: PositiveInt
    class_names: tuple[str, ...] | None
    imgsz: PositiveInt  # the input's long side
    stride: PositiveInt
    dynamic: bool
    layout: Layout
    nms_free: bool
    activations: tuple[str, ...]
    trained_on: Base64Bytes | None = None  # this and the rest since version 2, as in a weights file
    pixel_range: StoredRange = None
    tile: PositiveInt | None = None
    confidence: Fraction | None = None
    rectangle: tuple[PositiveInt, PositiveInt] | None = None  # the input's height and width, unless it is square
    strides: tuple[float, ...] = ()  # of each level
    anchors: list[list[tuple[float, float]]] | None = None  # of each level, as widths and heights in pixels

    @classmethod
    def of(cls, model: Detector, shape: tuple[int, int], dynamic: bool, layout: Layout) -> Self:
        head, anchors = model.head, model.head.anchor_sizes()
        return cls(
            classes=model.spec.classes,
            class_names=model.class_names,
            imgsz=max(shape),
            stride=model.stride,
            dynamic=dynamic,
            layout=layout,
            nms_free=head.nms_free,
            activations=tuple(dict.fromkeys(model.site_activations().values())),
            trained_on=model.trained_on and b64encode(model.trained_on),
            pixel_range=model.pixel_range,
            tile=model.tile,
            confidence=model.confidence,
            rectangle=None if shape[0] == shape[1] else shape,
            strides=head.strides,
            anchors=None if anchors is None else anchors.tolist(),
        )

    @property
    def shape(self) -> tuple[int, int]:
        return self.rectangle or (self.imgsz, self.imgsz)

    @property
    def best_only(self) -> bool:
        return self.layout == "ultralytics" and self.nms_free

    def output_axes(self) -> dict[str, dict[int, str]]:
        """Return each output's name, and those of its axes that follow the input's size."""
        if self.layout == "raw":
            levels = enumerate({0: "batch", 2: f"rows{stride:g}", 3: f"columns{stride:g}"} for stride in self.strides)
            return {f"{name}{level}": axes for level, axes in levels for name in ("boxes", "scores")}
        if self.layout == "detlab":
            return {name: {0: "batch", 1: "anchors"} for name in ("boxes", "scores")}
        return {"output0": {0: "batch", 1: "rows"} if self.best_only else {0: "batch", 2: "anchors"}}

    def metadata(self) -> dict[str, str]:
        """The header as JSON, and its main facts again as the Python literals that readers of YOLO files look for."""
        facts = {
            "names": dict(enumerate(self.class_names or map(str, range(self.classes)))),
            "imgsz": list(self.shape),
            "stride": self.stride,
            # Ultralytics would misread our outputs. It takes this for a number, so it stops with these words instead.
            "batch": 1 if self.layout == "ultralytics" else "export with --layout ultralytics to use it in Ultralytics",
            "task": "detect",
            "end2end": self.nms_free,
            "description": f"{MARK} {__version__}, with the {self.layout} layout",
        }
        return {HEADER_KEY: self.model_dump_json()} | {key: str(fact) for key, fact in facts.items()}

    def pack(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
        """The outputs of a file that decodes, from `boxes` [B, A, 4] and `scores` [B, A, C]."""
        if self.layout == "detlab":
            return boxes, scores
        if self.best_only:
            best, places = scores.flatten(1).topk(torch.as_tensor(scores.flatten(1).shape[1]).clamp(max=BEST_ROWS))  # type: ignore[arg-type]
            anchors = places.div(self.classes, rounding_mode="trunc")
            labels = places - anchors * self.classes
            chosen = boxes.gather(1, anchors[..., None].expand(-1, -1, 4))
            return (torch.cat([chosen, best[..., None], labels[..., None].float()], dim=-1),)
        starts, ends = boxes[..., :2], boxes[..., 2:]
        return (torch.cat([(starts + ends) / 2, ends - starts, scores], dim=-1).transpose(1, 2),)

    def unpack(self, *outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes and scores again. Where only the best rows were kept, each has a score for one class."""
        if self.layout == "raw":
            return decode_maps(outputs, self.strides, torch.tensor(self.anchors) if self.anchors else None)
        if self.layout == "detlab":
            return outputs[0], outputs[1]
        if self.best_only:
            boxes, scores, labels = outputs[0].split([4, 1, 1], dim=-1)
            return boxes, scores * F.one_hot(labels[..., 0].long(), self.classes)
        centres, sizes, scores = outputs[0].transpose(1, 2).split([2, 2, self.classes], dim=-1)
        return torch.cat([centres - sizes / 2, centres + sizes / 2], dim=-1), scores

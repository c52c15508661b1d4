"""Model files of the YOLOv5 repository and of Ultralytics, translated into detlab's format.

Both list rows of `[from, repeats, module, arguments]`. Every rule that their YAML does not show ends here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from detlab.cfg.schema import Schema
from detlab.models.blocks.registry import BLOCKS, Channels, Ratio, Repeats
from detlab.models.registry import SUPPLIED, parameters_of
from detlab.models.spec import MAX_CLASSES, MAX_LAYERS, ModelSpec, Scale, choose_scale
from detlab.utils.errors import DetlabError, suggest


@dataclass(frozen=True)
class Only:
    """An argument of which detlab builds one value."""

    value: Any


NO_GROUPS = Only(1)
MODULES: dict[str, tuple[Any, ...]] = {  # their name: our block, then our name for each of their arguments
    "Conv": ("Conv", "out", "kernel", "stride", "padding", "groups", "dilation", "act"),
    "DWConv": ("DWConv", "out", "kernel", "stride", Only(1), "act"),
    "GhostConv": ("GhostConv", "out", "kernel", "stride", NO_GROUPS, "act"),
    "Focus": ("Focus", "out", "kernel", Only(1)),
    "Bottleneck": ("Bottleneck", "out", "shortcut", NO_GROUPS),
    "BottleneckCSP": ("BottleneckCSP", "out", "shortcut", NO_GROUPS, Only(0.5)),
    "C2": ("C2", "out", "shortcut", NO_GROUPS, Only(0.5)),
    "C3": ("C3", "out", "shortcut", NO_GROUPS, "expansion"),
    "C3Ghost": ("C3Ghost", "out", "unused", NO_GROUPS, Only(0.5)),
    "C2f": ("C2f", "out", "shortcut", NO_GROUPS, "expansion"),
    "C2fCIB": ("C2fCIB", "out", "shortcut", "large_kernel", NO_GROUPS, Only(0.5)),
    "C3k2": ("C3k2", "out", "c3k", "expansion", "attention", NO_GROUPS, "shortcut"),
    "A2C2f": ("A2C2f", "out", "attention", "areas", "residual", "mlp_ratio", Only(0.5), NO_GROUPS, Only(True)),
    "C2PSA": ("C2PSA", "out", "expansion"),
    "PSA": ("PSA", "out", "expansion"),
    "RepNCSPELAN4": ("GELAN", "out", "hidden", "width", "depth"),
    "ELAN1": ("GELAN", "out", "hidden", "width"),
    "SPP": ("SPP", "out", "kernels"),
    "SPPF": ("SPPF", "out", "kernel", "pools", "shortcut"),
    "SPPELAN": ("SPPELAN", "out", "hidden", "kernel"),
    "SCDown": ("SCDown", "out", "kernel", "stride"),
    "AConv": ("AConv", "out"),
    "ADown": ("ADown", "out"),
    "CBLinear": ("CBLinear", "widths", Only(1), Only(1)),
    "CBFuse": ("CBFuse", "pieces"),
    "Concat": ("Concat", Only(1)),
    "Silence": ("Identity",),
    "nn.Identity": ("Identity",),
    "nn.Upsample": ("Upsample", Only(None), "factor", "mode"),
    "nn.ConvTranspose2d": ("ConvTranspose", "out", "kernel", "factor", Only(0)),
    "nn.MaxPool2d": ("MaxPool", "kernel", "stride", "padding"),
    "nn.ZeroPad2d": ("Pad", "sides"),
    "Detect": ("Detect", "nc", "anchors"),
    "v10Detect": ("Detect", "nc"),
}
NAMESAKES = ("ConvTranspose",)  # modules of theirs that are not our blocks of the same name
OTHER_TASKS = {  # by a part of the head's name
    "Segment": "segmentation",
    "Pose": "pose",
    "OBB": "oriented-box",
    "Classify": "classification",
    "Depth": "depth",
    "RTDETR": "DETR",
    "World": "open-vocabulary",
    "YOLOE": "open-vocabulary",
}


class ForeignFile(Schema):
    nc: int = Field(80, ge=1, le=MAX_CLASSES)
    backbone: list[Any] = Field(min_length=1, max_length=MAX_LAYERS)
    head: list[Any] = Field(min_length=1, max_length=MAX_LAYERS)
    scales: dict[str, tuple[Ratio, Ratio, Channels]] | None = None
    scale: str | None = None
    depth_multiple: Ratio = 1
    width_multiple: Ratio = 1
    channel_multiple: Channels = 8
    anchors: Any = None
    activation: str | None = None
    end2end: bool = False
    reg_max: Repeats = 16
    ch: Literal[3] = 3
    channels: Literal[3] = 3
    inplace: bool = True  # these two change nothing
    yaml_file: str | None = None


class ForeignRow(Schema):
    sources: int | Annotated[list[int], Field(min_length=1)]
    repeats: Repeats
    module: str
    arguments: list[Any]


def is_foreign(document: dict[str, Any]) -> bool:
    return isinstance(document.get("head"), list)


def translate(document: dict[str, Any], source: str, scale: str | None = None) -> dict[str, Any]:
    """Translate a foreign document into detlab's format, at one of its scales."""
    _refuse_other_tasks(document["head"], source)
    file = ForeignFile.parse(document, source)
    place = source
    try:
        scales = {k: Scale(depth=d, width=w, max_channels=most) for k, (d, w, most) in (file.scales or {}).items()}
        letter = choose_scale(scales, scale or (file.scale if scales else None) or None)
        size = scales[letter] if letter else Scale(depth=file.depth_multiple, width=file.width_multiple)
        translator = _Translator(file, size, letter or file.scale)
        for index, content in enumerate(file.backbone + file.head):
            place = f"{source}, layer {index}"
            translator.add(content)
    except DetlabError as error:
        raise DetlabError(f"{place}: {error}") from error

    rows, split = translator.rows, len(file.backbone)
    regions = {"backbone": rows[:split], "neck": rows[split:-1], "head": rows[-1]}
    return {"activation": file.activation, "classes": file.nc, **regions}


def ambiguities(spec: ModelSpec) -> Iterator[str]:
    """Say which block was built for each name that two projects build differently. A checkpoint's tensors settle it."""
    if any(layer.block == "A2C2f" and layer.arguments["attention"] for layer in spec.layers):
        yield (
            "A2C2f is built as Ultralytics builds it for YOLO12, with a 7×7 positional convolution. YOLOv12's own "
            "repository has another block under that name, so its parameter counts and its weights do not apply."
        )


def _refuse_other_tasks(rows: list[Any], source: str) -> None:
    for module in (row[2] for row in rows[-1:] if isinstance(row, list) and len(row) > 2 and isinstance(row[2], str)):
        for part, task in OTHER_TASKS.items():
            if part in module:
                raise DetlabError(f"{source}: {module} is a head for {task} models. detlab builds YOLO box detectors.")


class _Translator:
    def __init__(self, file: ForeignFile, size: Scale, letter: str | None) -> None:
        self.file, self.size, self.letter = file, size, letter
        self.rows: list[dict[str, Any]] = []
        match file.head[-1]:
            case [_, _, "Detect", [_, "anchors" | list()]]:
                self.from_yolov5 = True
            case _:
                self.from_yolov5 = False
        match file.anchors:  # YOLOv5 takes a layer as wide as the head's output for an output, and does not scale it
            case int(count) if self.from_yolov5:
                self.unscaled = count * (file.nc + 5)
            case [list(sides), *_] if self.from_yolov5:
                self.unscaled = len(sides) // 2 * (file.nc + 5)
            case _:
                self.unscaled = 0

    def add(self, content: Any) -> None:
        if not (isinstance(content, list) and len(content) == 4):
            raise DetlabError("expected a row of [from, repeats, module, arguments].")
        row = ForeignRow.parse(dict(zip(ForeignRow.model_fields, content, strict=True)))
        translated = self._name_arguments(row) | {"from": row.sources, "repeats": self.size.repeats(row.repeats)}
        if isinstance(out := translated.get("out"), int) and 0 < out <= 65_536 and out != self.unscaled:
            translated["out"] = self.size.channels(out, self.file.channel_multiple)
        self.rows.append(self._apply_hidden_rules(row, translated))

    def _name_arguments(self, row: ForeignRow) -> dict[str, Any]:
        block, *names = MODULES.get(row.module) or _registered(row.module)
        symbols = {"None": None, "nc": self.file.nc, "anchors": self.file.anchors}
        values = [symbols.get(value, value) if isinstance(value, str) else value for value in row.arguments]
        if row.module == "Conv" and len(values) == 6 and isinstance(values[5], bool | str):
            values.insert(5, 1)  # early YOLOv5 had no dilation before the activation
        if len(values) > len(names):
            raise DetlabError(f"{row.module} is given {len(values)} arguments, but detlab reads {len(names)}.")
        named = {"block": block}
        for position, (name, value) in enumerate(zip(names, values, strict=False), start=1):
            if isinstance(name, Only) and value != name.value:
                raise DetlabError(f"detlab builds {row.module} only with {name.value} as its argument {position}.")
            if not isinstance(name, Only) and name != "unused" and (value is not None or name == "act"):
                named[name] = value
        if row.module in ("Detect", "v10Detect") and (classes := named.pop("nc", self.file.nc)) != self.file.nc:
            raise DetlabError(f"{row.module} is given {classes!r} classes, but `nc` is {self.file.nc}. Write nc there.")
        if isinstance(act := named.pop("act", True), str):
            named["activation"] = act
        elif not act:
            named["linear"] = True
        return named

    def _apply_hidden_rules(self, row: ForeignRow, named: dict[str, Any]) -> dict[str, Any]:
        match row.module:
            case "Conv" if isinstance(kernel := named.get("kernel"), int) and kernel % 2 == 0:
                return {"padding": kernel // 2} | named
            case "Bottleneck" | "BottleneckCSP":
                return named | {"first_kernel": 1 if self.from_yolov5 else 3}
            case "C3k2" if self.letter in ("m", "l", "x"):
                return named | {"c3k": True}
            case "A2C2f" if named.get("attention") is False:
                return named | {"areas": 1}
            case "A2C2f" if self.letter in ("l", "x"):
                return {"residual": True, "mlp_ratio": 1.2} | named
            case "ELAN1":
                return named | {"depth": 0}
            case "SPPF":
                return named | {"linear": len(row.arguments) > 2}
            case "nn.MaxPool2d":
                return {"stride": named.get("kernel")} | named
            case "nn.ConvTranspose2d":
                if named.pop("kernel", None) != named.setdefault("factor", 1):
                    raise DetlabError("detlab builds nn.ConvTranspose2d only with a kernel equal to its stride.")
            case "CBFuse":
                return self._fusion(named)
            case "Detect" if self.from_yolov5:
                return named | {"block": "AnchorDetect", "anchors": _anchor_pairs(named.get("anchors"))}
            case "Detect":
                depthwise = any(earlier["block"] in ("C3k2", "A2C2f", "C2fCIB") for earlier in self.rows)
                return named | {"bins": self.file.reg_max, "depthwise": depthwise, "end_to_end": self.file.end2end}
            case "v10Detect":
                return named | {"depthwise": True, "end_to_end": True}
        return named

    def _fusion(self, named: dict[str, Any]) -> dict[str, Any]:
        """Their CBFuse numbers the pieces of each CBLinear; ours takes the channel at which each piece starts."""
        try:
            pairs = zip(named["from"], named.pop("pieces"), strict=False)
            starts = [sum(self.rows[source]["widths"][:piece]) for source, piece in pairs]
        except (LookupError, TypeError):
            raise DetlabError("CBFuse reads earlier CBLinear layers, and takes a list with a piece of each.") from None
        return named | {"starts": starts}


def _registered(module: str) -> tuple[str, ...]:
    """A block of the user's own takes the row's arguments in the order of its parameters."""
    if module not in BLOCKS or module in NAMESAKES:
        advice = suggest(module, MODULES, most=len(MODULES))
        raise DetlabError(f"detlab has no module '{module}'. {advice} Add your own with --plugin FILE.py.")
    return module, *(name for name in parameters_of(BLOCKS[module]) if name not in (*SUPPLIED, "repeats"))


def _anchor_pairs(anchors: Any) -> Any:
    """Turn each level's flat list of anchor sides into pairs. A count, or a mistake, is left to the head."""
    if isinstance(anchors, list) and all(isinstance(level, list) for level in anchors):
        return [[level[start : start + 2] for start in range(0, len(level), 2)] for level in anchors]
    return anchors

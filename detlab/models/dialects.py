"""Model files of the YOLOv5 repository and of Ultralytics, translated into detlab's format.

Both list rows of `[from, repeats, module, arguments]`. Every rule that their YAML does not show ends here.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, get_args

from pydantic import Field, model_validator
from torch import nn

from detlab.cfg.schema import Schema
from detlab.models.blocks.plain import TorchLayer
from detlab.models.blocks.registry import BLOCKS, Channels, Ratio, Repeats
from detlab.models.code_digests import is_shipped
from detlab.models.registry import SUPPLIED, bind, parameters_of
from detlab.models.spec import MAX_CLASSES, MAX_LAYERS, ModelSpec, Scale, choose_scale
from detlab.utils.errors import DetlabError, suggest


@dataclass(frozen=True)
class Usually:
    """An argument that is left out where it has its usual value. Without a name of ours, no other value is built."""

    value: Any
    name: str | None = None


GROUPS, HALF = Usually(1, "groups"), Usually(0.5, "expansion")
TRANSPOSED = "ConvTranspose", "out", "kernel", "factor", Usually(0, "padding"), Usually(0, "output_padding")
MODULES: dict[str, tuple[Any, ...]] = {  # their name: our block, then our name for each of their arguments
    "Conv": ("Conv", "out", "kernel", "stride", "padding", "groups", "dilation", "act"),
    "Conv2": ("Conv2", "in", "out", "kernel", "stride"),
    "DWConv": ("DWConv", "out", "kernel", "stride", Usually(1, "dilation"), "act"),
    "GhostConv": ("GhostConv", "out", "kernel", "stride", GROUPS, "act"),
    "RepConv": ("RepConv", "in", "out", Usually(3), "stride", Usually(1), "groups"),
    "RepVGGDW": ("RepVGGDW", "unused"),
    "ConvTranspose": ("UpConv", "out", "kernel", "factor", "padding", "norm", "act"),
    "DWConvTranspose2d": TRANSPOSED,
    "Focus": ("Focus", "out", "kernel", Usually(1)),
    "Bottleneck": ("Bottleneck", "out", "shortcut", GROUPS, "kernels", "expansion"),
    "GhostBottleneck": ("GhostBottleneck", "out", "kernel", "stride"),
    "BottleneckCSP": ("BottleneckCSP", "out", "shortcut", GROUPS, HALF),
    "C1": ("C1", "out"),
    "C2": ("C2", "out", "shortcut", GROUPS, HALF),
    "C3": ("C3", "out", "shortcut", GROUPS, "expansion"),
    "C3x": ("C3", "out", "shortcut", GROUPS, "expansion"),
    "C3Ghost": ("C3Ghost", "out", "unused", "unused", HALF),
    "RepC3": ("RepC3", "out", "expansion"),
    "C2f": ("C2f", "out", "shortcut", GROUPS, "expansion"),
    "C2fCIB": ("C2fCIB", "out", "shortcut", "large_kernel", "unused", HALF),
    "C3k2": ("C3k2", "out", "c3k", "expansion", "attention", GROUPS, "shortcut"),
    "A2C2f": ("A2C2f", "out", "attention", "areas", "residual", "mlp_ratio", Usually(0.5), Usually(1), Usually(True)),
    "HGStem": ("HGStem", "hidden", "out"),
    "HGBlock": ("HGBlock", "hidden", "out", "kernel", "light", "shortcut"),
    "ResNetLayer": ("ResNetLayer", "unused", "hidden", "stride", "stem", "depth", Usually(4)),
    "C2fPSA": ("C2fPSA", "out", "expansion"),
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
    "CBLinear": ("CBLinear", "widths", Usually(1), Usually(1)),
    "CBFuse": ("CBFuse", "pieces"),
    "Concat": ("Concat", Usually(1)),
    "Silence": ("Identity",),
    "nn.Identity": ("Identity",),
    "nn.Upsample": ("Upsample", Usually(None), "factor", "mode"),
    "nn.ConvTranspose2d": TRANSPOSED,
    "nn.BatchNorm2d": ("BatchNorm", "unused"),
    "nn.MaxPool2d": ("MaxPool", "kernel", "stride", "padding"),
    "nn.ZeroPad2d": ("Pad", "sides"),
    "Detect": ("Detect", "nc", "anchors"),
    "v10Detect": ("Detect", "nc"),
}
UNSCALED = ("Conv2", "RepConv", "HGStem", "HGBlock")  # whose `out` does not follow the width
TORCH_ACTIVATIONS = [
    f"nn.{name}" for name in nn.modules.activation.__all__ if name not in ("GLU", "MultiheadAttention")
]
TORCH_LAYERS = [f"nn.{name}" for name in get_args(TorchLayer)]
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
    ch: Channels = 3
    channels: Channels | None = None  # the later name of `ch`

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, content: Any) -> Any:
        """Pass over keys such as `names`, as both projects do, but refuse one that looks like a slip of the pen."""
        for key in content:
            if key not in cls.model_fields and (near := get_close_matches(str(key), cls.model_fields, 1, cutoff=0.85)):
                raise ValueError(f"unknown key '{key}'. Did you mean '{near[0]}'?")
        return {key: value for key, value in content.items() if key in cls.model_fields}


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
    place, channels = source, file.channels or file.ch
    if channels not in (1, 3):
        raise DetlabError(f"{source}: its images have {channels} channels. detlab's models read RGB or grey images.")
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
    return {"activation": file.activation, "classes": file.nc, "channels": channels, **regions}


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
        place = {"from": row.sources, "repeats": self.size.repeats(row.repeats)}
        if torchs := self._torch_row(row):
            self.rows.append(torchs | place)
            return
        named, own = self._name_arguments(row) | place, _is_users(row.module)
        out = named.get("out") if own or row.module not in UNSCALED else None
        if isinstance(out, int) and 0 < out <= 65_536 and out != self.unscaled:
            named["out"] = self.size.channels(out, self.file.channel_multiple)
        self.rows.append(named if own else self._apply_hidden_rules(row, named))

    def _torch_row(self, row: ForeignRow) -> dict[str, Any] | None:
        """Translate a row of torch.nn, unless a block of ours takes its arguments. An activation becomes a site."""
        values = [self._value(argument) for argument in row.arguments]
        if row.module in TORCH_ACTIVATIONS:
            return {"block": "Activation", "activation": f"{row.module}({', '.join(map(repr, values))})"}
        if row.module not in TORCH_LAYERS:
            return None
        with suppress(DetlabError):
            named = self._name_arguments(row)
            bind(block := named.pop("block"), BLOCKS[block], (), named)
            return None
        return {"block": "Torch", "module": row.module.removeprefix("nn."), "arguments": values}

    def _value(self, argument: Any) -> Any:
        """Read an argument that is a symbol, or a tuple or list written as text."""
        if not isinstance(argument, str):
            return argument
        if argument.startswith(("(", "[")) and len(argument) < 100:
            with suppress(SyntaxError, ValueError, TypeError):
                return list(ast.literal_eval(argument))
        return {"None": None, "nc": self.file.nc, "anchors": self.file.anchors}.get(argument, argument)

    def _name_arguments(self, row: ForeignRow) -> dict[str, Any]:
        block, *names = _signature(row)
        values = [self._value(argument) for argument in row.arguments]
        if row.module == "Conv" and len(values) == 6 and isinstance(values[5], bool | str):
            values.insert(5, 1)  # early YOLOv5 had no dilation before the activation
        if len(values) > len(names):
            raise DetlabError(f"{row.module} is given {len(values)} arguments, but detlab reads {len(names)}.")
        named = {"block": block}
        for position, (name, value) in enumerate(zip(names, values, strict=False), start=1):
            if isinstance(name, Usually) and value != name.value:
                if not name.name:
                    raise DetlabError(f"detlab builds {row.module} only with {name.value} as its argument {position}.")
                named[name.name] = value
            elif isinstance(name, str) and name != "unused" and (value is not None or name == "act"):
                named[name] = value
        if row.module in ("Detect", "v10Detect") and (classes := named.pop("nc", self.file.nc)) != self.file.nc:
            raise DetlabError(f"{row.module} is given {classes!r} classes, but `nc` is {self.file.nc}. Write nc there.")
        if isinstance(act := named.pop("act", True), str):
            named["activation"] = act
        elif not act:
            named["linear"] = True
        return named

    def _apply_hidden_rules(self, row: ForeignRow, named: dict[str, Any]) -> dict[str, Any]:
        match named:
            case {"stride": [down, across]} if down == across:
                named["stride"] = down
        match row.module:
            case "Conv":
                return _even_padding(named) | named
            case "Bottleneck" if "kernels" in named and self.from_yolov5:  # whose fourth argument is the expansion
                named["expansion"] = named.pop("kernels")
                return named | {"first_kernel": 1}
            case "Bottleneck" if "kernels" in named:
                if not (isinstance(kernels := named.pop("kernels"), list) and len(kernels) == 2):
                    raise DetlabError("Bottleneck's fourth argument is a kernel for each of its Convs, as in [3, 3].")
                return named | {"first_kernel": kernels[0], "second_kernel": kernels[1]}
            case "Bottleneck" | "BottleneckCSP":
                return named | {"first_kernel": 1 if self.from_yolov5 else 3}
            case "C3x":
                return named | {"first_kernel": [1, 3], "second_kernel": [3, 1]}
            case "Conv2" | "RepConv" if named.pop("in", None) != named.get("out"):
                raise DetlabError(f"{row.module} takes its input's channels twice, as in [64, 64, 3, 1].")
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
                if named.setdefault("factor", 1) == named.get("kernel"):
                    del named["kernel"]
            case "DWConvTranspose2d":
                return {"kernel": 1, "factor": 1, "depthwise": True} | named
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


def _is_users(module: str) -> bool:
    """Tell whether a row names a registered block, and not a module that detlab translates. A plug-in comes first."""
    return module in BLOCKS and (module not in MODULES or not is_shipped(BLOCKS[module]))


def _signature(row: ForeignRow) -> tuple[Any, ...]:
    """Return a row's block and the names of its arguments. A user's block takes them in the order of its parameters."""
    if _is_users(row.module):
        parameters = parameters_of(BLOCKS[row.module])
        classes = ["unused"] if "classes" in parameters and row.arguments[:1] == ["nc"] else []
        return row.module, *classes, *(name for name in parameters if name not in (*SUPPLIED, "repeats"))
    if row.module not in MODULES:
        advice = suggest(row.module, [*MODULES, *TORCH_LAYERS, *TORCH_ACTIVATIONS])
        raise DetlabError(f"detlab has no module '{row.module}'. {advice} Add your own with --plugin FILE.py.")
    return MODULES[row.module]


def _even_padding(named: dict[str, Any]) -> dict[str, Any]:
    """Return their padding for a Conv with an even kernel, which is one more than ours."""
    match named.get("kernel"):
        case int(side) if side % 2 == 0:
            return {"padding": side // 2}
        case [int(height), int(width)] if height * width % 2 == 0:
            return {"padding": [height // 2, width // 2]}
    return {}


def _anchor_pairs(anchors: Any) -> Any:
    """Turn each level's flat list of anchor sides into pairs. A count, or a mistake, is left to the head."""
    if isinstance(anchors, list) and all(isinstance(level, list) for level in anchors):
        return [[level[start : start + 2] for start in range(0, len(level), 2)] for level in anchors]
    return anchors

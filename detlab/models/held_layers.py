"""What a checkpoint's modules say of each layer. Releases of Ultralytics build different networks from one YAML."""

from typing import Any

from detlab.models.blocks.registry import BLOCKS
from detlab.models.code_digests import is_shipped
from detlab.models.heads.anchor_free import usual_widths
from detlab.models.pickles import InertObject, tensors_of
from detlab.models.registry import parameters_of

Modules = dict[str, InertObject]
Row = dict[str, Any]

LAST_CONVS = ("cv5.conv", "cv4.conv", "cv3.conv", "cv2.conv", "cv1.conv", "conv.2.cv2.conv", "conv.conv", "conv", "")
HALVED = ("GhostConv", "GhostBottleneck", "ADown")  # whose last convolution makes half of the output


def under_our_names(modules: Modules) -> Modules:
    """Rename the transposed convolutions, and add the ReLU that their ResNet block calls as a function."""
    relu = type("ReLU", (InertObject,), {})()
    called = {f"{name}.act": relu for name, module in modules.items() if type(module).__name__ == "ResNetBlock"}
    return {name.replace(".conv_transpose", ".conv"): module for name, module in modules.items()} | called


def as_held(document: dict[str, Any], modules: Modules) -> dict[str, Any]:
    """Correct a translated document by the modules. Whatever they do not show stays as the YAML gives it."""
    rows = [*document["backbone"], *document["neck"], document["head"]]
    for index, row in enumerate(rows):
        factory, layer = BLOCKS[BLOCKS.find(row["block"])], _Held(modules, f"model.{index}")
        if not is_shipped(factory):
            continue
        if "repeats" in parameters_of(factory):
            row["repeats"] = layer.count("m") or row["repeats"]
        elif layer.kind("") == "Sequential":
            row["repeats"], layer = layer.count(""), _Held(modules, f"model.{index}.0")
        if "out" in row and (width := next(filter(None, map(layer.width, LAST_CONVS)), 0)):
            row["out"] = 2 * width if row["block"] in HALVED else width
        if row["block"] == "C3k2":
            row.pop("groups", None)
            row |= _c3k2(layer)
        elif row["block"] == "A2C2f":
            row |= _a2c2f(layer, row)
        elif row["block"] == "Activation" and layer.number("", "inplace"):
            _redirect_readers(rows, index)
        elif row["block"] == "Detect":
            classes, arguments = _detect(layer)
            document["classes"] = classes or document["classes"]
            row |= arguments
    return document


def _redirect_readers(rows: list[Row], index: int) -> None:
    """Make later layers read the activation at `index` in place of its input, which their activation overwrites."""

    def sources(place: int) -> list[int]:
        written = rows[place]["from"]
        return [place + each if each < 0 else each for each in (written if isinstance(written, list) else [written])]

    overwritten = sources(index)[0]
    for later in range(index + 1, len(rows)):
        if overwritten in sources(later):
            rows[later]["from"] = [index if source == overwritten else source for source in sources(later)]


class _Held:
    """One layer of a checkpoint, whose modules are found by their paths inside it."""

    def __init__(self, modules: Modules, name: str) -> None:
        self.modules, self.name = modules, name

    def module(self, path: str) -> InertObject:
        return self.modules.get(f"{self.name}.{path}".rstrip("."), InertObject())

    def kind(self, path: str) -> str:
        return type(self.module(path)).__name__

    def number(self, path: str, attribute: str) -> int:
        """Return a module's whole-number attribute, or 0 if there is none."""
        value = vars(self.module(path)).get(attribute)
        return value if isinstance(value, int) else 0

    def width(self, path: str) -> int:
        return self.number(path, "out_channels")

    def count(self, path: str) -> int:
        children = vars(self.module(path)).get("_modules")
        return len(children) if isinstance(children, dict) else 0


def _c3k2(layer: _Held) -> Row:
    """Read a C3k2's kind of unit. The scales that force C3k have changed, and so has the order of its arguments."""
    kinds = {
        "Bottleneck": ("m.0", {"attention": False, "c3k": False}),
        "C3k": ("m.0.m.0", {"attention": False, "c3k": True}),
        "Sequential": ("m.0.0", {"attention": True}),
    }
    if layer.kind("m.0") not in kinds:
        return {}
    unit, arguments = kinds[layer.kind("m.0")]
    groups = layer.number(f"{unit}.cv2.conv", "groups")
    return arguments | {"shortcut": bool(layer.number(unit, "add"))} | ({"groups": groups} if groups > 1 else {})


def _a2c2f(layer: _Held, row: Row) -> Row:
    """Read whether an A2C2f is residual, and the width of its feed-forward layers. The scale can decide both."""
    wide, hidden = layer.width("m.0.0.mlp.0.conv"), layer.width("cv1.conv")
    if not (wide and hidden):
        return {}
    written = row.get("mlp_ratio", 2.0)
    fits = isinstance(written, int | float) and wide <= hidden * written < wide + 1
    ratio = written if fits else (wide + 0.5) / hidden  # the block rounds the width down
    return {"residual": "gamma" in tensors_of(layer.module("")), "mlp_ratio": ratio}


def _detect(layer: _Held) -> tuple[int, Row]:
    """Read an anchor-free head's class count, and its arguments. Widths are given only where they are unusual."""
    boxes, scores = ("cv2.0", "cv3.0") if layer.width("cv2.0.2") else ("one2one_cv2.0", "one2one_cv3.0")
    classes, bins = layer.width(f"{scores}.2"), layer.width(f"{boxes}.2") // 4
    if not classes:
        return 0, {}
    usual = usual_widths(layer.number(f"{boxes}.0.conv", "in_channels"), classes, bins)
    held = {"box_width": f"{boxes}.2", "class_width": f"{scores}.2"}
    widths = {key: width for key, path in held.items() if (width := layer.number(path, "in_channels")) != usual[key]}
    return classes, widths | {"bins": bins, "depthwise": layer.kind(f"{scores}.0") == "Sequential"}

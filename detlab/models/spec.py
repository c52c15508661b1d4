"""detlab's model format, and the spec that it resolves to: the whole network, with no scale or default left open."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field
from pydantic_core import to_jsonable_python

from detlab.cfg.schema import Schema
from detlab.models.blocks import aggregation, backbones, plain, pooling, resampling, routing, timm_backbone  # noqa: F401
from detlab.models.blocks.registry import BLOCKS, Channels, Ratio, Repeats
from detlab.models.heads import anchor_based, anchor_free  # noqa: F401  (importing a block registers it)
from detlab.models.registry import bind, parameters_of
from detlab.models.sites import Rule, parse_activation, parse_rules
from detlab.utils.errors import DetlabError, suggest

REGIONS = ("backbone", "neck", "head")
IMAGE = -1  # the input of the first layer
MAX_LAYERS = 1000
MAX_CLASSES = 50_000


class Scale(Schema):
    depth: Ratio = 1
    width: Ratio = 1
    max_channels: Channels = 65_536

    def channels(self, out: int, multiple: int = 8) -> int:
        return math.ceil(min(out, self.max_channels) * self.width / multiple) * multiple

    def repeats(self, repeats: int) -> int:
        return max(round(repeats * self.depth), 1) if repeats > 1 else 1


class Row(Schema):
    """A layer as it is written. Every other key is an argument of the block."""

    model_config = ConfigDict(extra="allow")

    block: str
    sources: str | int | Annotated[list[str | int], Field(min_length=1)] = Field("previous", alias="from")
    name: str | None = None
    repeats: Repeats = 1
    activation: str | None = None
    at: dict[str, dict[str, Any]] = Field({})  # keys that change at some scales, as in {m l x: {c3k: true}}


class ModelFile(Schema):
    activation: str | None = None
    classes: int = Field(80, ge=1, le=MAX_CLASSES)
    channels: Literal[1, 3] = 3
    scales: dict[str, Scale] = Field({})
    backbone: list[Any] = Field(min_length=1, max_length=MAX_LAYERS)
    neck: list[Any] = Field([], max_length=MAX_LAYERS)
    head: dict[str, Any]


@dataclass(frozen=True)
class Layer:
    index: int
    region: str
    name: str | None
    block: str
    inputs: tuple[int, ...]
    arguments: dict[str, Any]
    stacked: int  # copies in a row, of a block that takes no `repeats` itself

    @cached_property
    def takes_list(self) -> bool:
        return "inputs" in parameters_of(BLOCKS[self.block])

    def __str__(self) -> str:
        return f"layer {self.index} ({self.block}{f' {self.name!r}' if self.name else ''})"


@dataclass(frozen=True)
class ModelSpec:
    source: str  # the name or file that it came from, for messages
    classes: int
    layers: tuple[Layer, ...]
    rules: tuple[Rule, ...]
    channels: int = 3  # of the image that the layers read, which is grey or RGB

    def changed(self, *, act: str | None = None, classes: int | None = None) -> Self:
        """Copy the spec with further activation rules, which win over its own, or with another class count."""
        if classes is not None and not 1 <= classes <= MAX_CLASSES:
            raise DetlabError(f"A model has 1 to {MAX_CLASSES:,} classes, not {classes}.")
        rules = self.rules if act is None else self.rules + parse_rules(act)
        return replace(self, rules=rules, classes=classes or self.classes)

    def with_head(self, **arguments: Any) -> Self:
        """Copy the spec with other arguments for its head."""
        *body, head = self.layers
        return replace(self, layers=(*body, replace(head, arguments=head.arguments | arguments)))

    @property
    def downloaded_layers(self) -> set[int]:
        """The layers that are built with pretrained weights."""
        return {layer.index for layer in self.layers if layer.arguments.get("pretrained")}

    def without_downloads(self) -> Self:
        """Copy the spec with `pretrained` switched off, for weights that are already at hand."""
        layers = [
            replace(layer, arguments=layer.arguments | {"pretrained": False})
            if "pretrained" in layer.arguments
            else layer
            for layer in self.layers
        ]
        return replace(self, layers=tuple(layers))

    def to_document(self) -> dict[str, Any]:
        """Write the spec in the model format, as a document that resolves to this spec again."""
        rows: dict[str, list[dict[str, Any]]] = {region: [] for region in REGIONS}
        for layer in self.layers:
            row: dict[str, Any] = {"block": layer.block}
            if layer.inputs != (layer.index - 1,):
                row["from"] = [self._reference(layer, source) for source in layer.inputs]
            row |= to_jsonable_python(layer.arguments)
            if layer.stacked > 1:
                row["repeats"] = layer.stacked
            rows[layer.region].append(row | ({"name": layer.name} if layer.name else {}))
        last_for_all = max((index for index, rule in enumerate(self.rules) if rule.target == "*"), default=0)
        activation = ",".join(map(str, self.rules[last_for_all:])) or None
        grey = {"channels": 1} if self.channels == 1 else {}
        return {"activation": activation, "classes": self.classes, **grey, **rows, "head": rows["head"][0]}

    def _reference(self, layer: Layer, source: int) -> str | int:
        if source == layer.index - 1:
            return "previous"
        return "image" if source == IMAGE else self.layers[source].name or source


def resolve(document: dict[str, Any], source: str, scale: str | None = None) -> ModelSpec:
    """Resolve a document in the model format into a spec, at one of its scales."""
    file = ModelFile.parse(document, source)
    place = source
    try:
        scale = choose_scale(file.scales, scale)
        rules = [] if file.activation is None else [*parse_rules(file.activation)]
        layers: list[Layer] = []
        for region, rows in zip(REGIONS, (file.backbone, file.neck, [file.head]), strict=True):
            for content in rows:
                place = f"{source}, layer {len(layers)} (in the {region})"
                row = _row_at(content, scale, file.scales)
                if row.activation is not None:
                    rules.append(Rule(f"model.{len(layers)}", parse_activation(row.activation)))
                layers.append(_resolve_row(row, region, layers, file.scales[scale] if scale else None))
    except DetlabError as error:
        raise DetlabError(f"{place}: {error}") from error
    return ModelSpec(source, file.classes, tuple(layers), tuple(rules), file.channels)


def choose_scale(scales: dict[str, Scale], name: str | None) -> str | None:
    """Return the scale that was asked for, or the only one, or None for a file without scales."""
    if name is None and len(scales) > 1:
        raise DetlabError(f"it has the scales {', '.join(scales)}. Choose one with --scale.")
    if name is not None and name not in scales:
        raise DetlabError(f"there is no scale '{name}'. {suggest(name, scales) or 'It has one size only.'}")
    return name or next(iter(scales), None)


def _row_at(content: Any, scale: str | None, scales: dict[str, Scale]) -> Row:
    for names, changes in Row.parse(content).at.items():
        if scale in [choose_scale(scales, name) for name in names.split()]:
            content = content | changes
    return Row.parse(content)


def _resolve_row(row: Row, region: str, earlier: list[Layer], scale: Scale | None) -> Layer:
    block = BLOCKS.find(row.block)
    parameters = parameters_of(BLOCKS[block])
    written = row.model_extra or {}
    for key in (key for key in written if key not in parameters):
        known = {"from", "name", "repeats", "activation", "at", *parameters} - {"channels", "inputs", "classes"}
        raise DetlabError(f"{block} has no argument '{key}'. {suggest(key, sorted(known))}")

    repeats = scale.repeats(row.repeats) if scale else row.repeats
    takes_repeats = "repeats" in parameters
    arguments = bind(block, BLOCKS[block], (), written | ({"repeats": repeats} if takes_repeats else {}))
    if scale and isinstance(arguments.get("out"), int):
        arguments["out"] = scale.channels(arguments["out"])

    names = {"previous": len(earlier) - 1, "image": IMAGE} | {a.name: a.index for a in earlier if a.name}
    if row.name is not None and (row.name in (*names, *REGIONS) or not row.name.isidentifier()):
        raise DetlabError(f"the name '{row.name}' is taken, or is not letters, digits and underscores. Use another.")
    sources = row.sources if isinstance(row.sources, list) else [row.sources]
    inputs = tuple(_find_input(source, names, len(earlier)) for source in sources)
    if "inputs" not in parameters and len(inputs) > 1:
        raise DetlabError(f"{block} takes one input, but `from` names {len(inputs)}. Join them with Concat first.")
    if "inputs" in parameters and repeats > 1 and not takes_repeats:
        raise DetlabError(f"{block} takes a list of inputs, so it cannot be repeated.")
    return Layer(len(earlier), region, row.name, block, inputs, arguments, 1 if takes_repeats else repeats)


def _find_input(source: str | int, names: dict[str, int], index: int) -> int:
    """Find the layer that `from` means, by a name, an index or a negative distance."""
    if isinstance(source, str):
        if source not in names:
            raise DetlabError(f"`from` names '{source}', which is no earlier layer. {suggest(source, names)}")
        return names[source]
    found = index + source if source < 0 else source
    if not IMAGE <= found < index:
        raise DetlabError(f"`from` is {source}, but the earlier layers are 0 to {index - 1}, or {', '.join(names)}.")
    return found

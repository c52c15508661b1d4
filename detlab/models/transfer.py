"""Starting one model from another's weights."""

from collections.abc import Collection
from difflib import SequenceMatcher

from torch import Tensor, nn

from detlab.models.detector import LUMA, Detector
from detlab.utils.console import log
from detlab.utils.errors import DetlabError

LEAST_SHARE = 0.01  # of the smaller model's parameters. Less than this fits by chance, so the file is a mistake.


def transfer(source: Detector, target: Detector, fresh: Collection[str] = ()) -> list[str]:
    """Start `target` from the weights of `source`, and name the tensors that keep initial values, wholly or in part.

    Those are the `fresh` ones, the tensors with no counterpart of their shape, the sites whose activation differs, and
    what serves new classes. A class keeps its output if both models have its name in `class_names`; without names, if
    they have as many classes.
    """
    places, wanted = _places(source, target), target.state_dict()
    offered = {_moved(name, places): tensor for name, tensor in source.state_dict().items()}
    offered |= _first_convolution(source, target)
    before = {_moved(site, places): name for site, name in source.site_activations().items()}
    stale = [site for site, name in target.site_activations().items() if before.get(site) != name]

    carried, origins = {}, _class_origins(source, target)
    if origins != {index: index for index in range(source.spec.classes)} or source.spec.classes != target.spec.classes:
        carried = _carry_classes(source, target, places, origins)
        stale += _class_outputs(target)
    inside_stale = tuple(f"{name}." for name in stale)
    fitting = {
        name: offered[name]
        for name, tensor in wanted.items()
        if name in offered and offered[name].shape == tensor.shape
        if name not in fresh and not name.startswith(inside_stale)
    }
    _check_share(source, target, fitting | carried)
    target.load_state_dict(fitting | carried, strict=False)
    whole = fitting | carried if len(origins) == target.spec.classes else fitting
    return [name for name in wanted if name not in whole]


def _check_share(source: Detector, target: Detector, loaded: dict[str, Tensor]) -> None:
    """Refuse weights of which next to nothing fits, and say how much of another architecture does."""
    given, wanted = (sum(parameter.numel() for parameter in model.parameters()) for model in (source, target))
    fits = sum(parameter.numel() for name, parameter in target.named_parameters() if name in loaded)
    if fits < LEAST_SHARE * min(given, wanted):
        raise DetlabError(
            f"{source.spec.source}: the weights do not fit {target.spec.source}: only {fits:,} of its {wanted:,} "
            "parameters have a counterpart. Leave out --model to train the network in the weights."
        )
    same_head = source.spec.layers[-1].block == target.spec.layers[-1].block
    if fits < wanted and not (same_head and _outline(source) == _outline(target)):
        log.warning(
            f"{source.spec.source} holds another network than {target.spec.source}. Its weights fill {fits:,} of "
            f"the {wanted:,} parameters ({fits / wanted:.0%}), and the rest start from scratch."
        )


def _outline(model: Detector) -> list[tuple[object, ...]]:
    """Describe each layer before the head by its block and its tensors' shapes, without those of its activations."""
    return [
        (layer.block, *(tensor.shape for name, tensor in module.state_dict().items() if "function." not in name))
        for layer, module in zip(model.spec.layers[:-1], model.model, strict=False)
    ]


def _places(source: Detector, target: Detector) -> dict[str, str]:
    """Map the source's layers and its head's levels to the target's, whose numbers shift where some were inserted."""
    old, new = _outline(source), _outline(target)
    layers = dict(enumerate(range(len(new))))
    if len(old) != len(new):
        runs = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        layers = {i: j for _, a, b, c, d in runs for i, j in zip(range(a, b), range(c, d), strict=False)}
    places = {f"model.{i}": f"model.{j}" for i, j in (layers | {len(old): len(new)}).items()}

    strides = source.head.strides
    for name, levels in source.head.named_children():
        if isinstance(levels, nn.ModuleList) and len(levels) == len(strides) and strides != target.head.strides:
            for level, stride in enumerate(strides):
                place = target.head.strides.index(stride) if stride in target.head.strides else "none"
                places[f"model.{len(old)}.{name}.{level}"] = f"model.{len(new)}.{name}.{place}"
    return places


def _moved(name: str, places: dict[str, str]) -> str:
    """Return the target's name for a tensor or module of the source, or an empty one if its layer has no place."""
    parts = name.split(".")
    start = next((start for length in (4, 2) if (start := ".".join(parts[:length])) in places), None)
    return places[start] + name.removeprefix(start) if start else ""


def _first_convolution(source: Detector, target: Detector) -> dict[str, Tensor]:
    """Adapt a first Conv from RGB to grey or back, so that it responds to a grey image as it did."""
    name, channels = "model.0.conv.weight", source.spec.channels
    if channels == target.spec.channels or source.spec.layers[0].block != "Conv":
        return {}
    weight = source.get_parameter(name).detach()
    return {name: weight.sum(dim=1, keepdim=True) if channels == 3 else weight * weight.new_tensor(LUMA)[:, None, None]}


def _class_origins(source: Detector, target: Detector) -> dict[int, int]:
    """Map each class of `target` that `source` knows to its index there."""
    if source.class_names and target.class_names:
        if source.class_names == target.class_names:  # even if two classes share a name
            return {index: index for index in range(target.spec.classes)}
        folded = {name.casefold(): index for index, name in enumerate(source.class_names)}
        exact = {name: index for index, name in enumerate(source.class_names)}
        names = enumerate(target.class_names)
        return {index: exact.get(name, folded[name.casefold()]) for index, name in names if name.casefold() in folded}
    return {index: index for index in range(target.spec.classes) if source.spec.classes == target.spec.classes}


def _class_outputs(model: Detector) -> dict[str, Tensor]:
    """Return the head's `class_rows` by the outputs' names."""
    rows = model.head.class_rows()
    return {name: rows[module] for name, module in model.named_modules() if module in rows}


def _carry_classes(
    source: Detector, target: Detector, places: dict[str, str], origins: dict[int, int]
) -> dict[str, Tensor]:
    """Return the target's class outputs, with the source's rows for the known classes and for what is no class."""
    carried, outputs = {}, _class_outputs(target)
    for old_name, old_rows in _class_outputs(source).items():
        if (name := _moved(old_name, places)) not in outputs:
            continue
        old, new, new_rows = source.get_submodule(old_name), target.get_submodule(name), outputs[name]
        others = new_rows.shape[1] - target.spec.classes
        alike = old.get_parameter("weight").shape[1:] == new.get_parameter("weight").shape[1:]
        if alike and (len(old_rows), old_rows.shape[1] - source.spec.classes) == (len(new_rows), others):
            to = new_rows[:, [*range(others), *(others + index for index in origins)]]
            origin = old_rows[:, [*range(others), *(others + index for index in origins.values())]]
            for key, tensor in new.state_dict().items():
                carried[f"{name}.{key}"] = rows = tensor.clone()
                rows[to] = old.get_parameter(key).detach()[origin].to(rows)
    return carried

"""Starting one model from another's weights."""

from torch import Tensor

from detlab.models.detector import Detector
from detlab.models.weights import load_strictly


def transfer(source: Detector, target: Detector) -> list[str]:
    """Start `target` from the weights of `source`, and name the tensors that keep initial values, wholly or in part.

    Those are the sites whose activation differs, and what serves new classes. A class keeps its output if both models
    have its name in `class_names`; without names, if they have as many classes.
    """
    given, wanted = source.state_dict(), target.state_dict()
    before = source.site_activations()
    changed = tuple(f"{site}." for site, name in target.site_activations().items() if before.get(site) != name)
    fresh = {name: tensor for name, tensor in wanted.items() if name.startswith(changed)}
    reset = list(fresh)

    origins = _class_origins(source, target)
    if origins != {index: index for index in range(source.spec.classes)} or source.spec.classes != target.spec.classes:
        head = f"model.{len(target.model) - 1}."
        in_head = (name for name in wanted if name.startswith(head) and name in given and name not in fresh)
        fresh |= {name: wanted[name] for name in in_head if given[name].shape != wanted[name].shape}
        carried = _carry_classes(source, target, origins)
        reset = [name for name in fresh | carried if name not in carried or len(origins) < target.spec.classes]
        fresh |= carried

    sites = tuple(f"{site}." for site in before)
    kept = {name: tensor for name, tensor in given.items() if name in wanted or not name.startswith(sites)}
    load_strictly(target, kept | fresh, source.spec.source)
    return reset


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


def _carry_classes(source: Detector, target: Detector, origins: dict[int, int]) -> dict[str, Tensor]:
    """The target's class outputs, with the source's rows for the known classes and for what is no class."""
    names = {module: name for name, module in target.named_modules()}
    carried = {}
    for (old, old_rows), (new, new_rows) in zip(*(m.head.class_rows().items() for m in (source, target)), strict=False):
        others = new_rows.shape[1] - target.spec.classes
        alike = old.get_parameter("weight").shape[1:] == new.get_parameter("weight").shape[1:]
        if alike and (len(old_rows), old_rows.shape[1] - source.spec.classes) == (len(new_rows), others):
            to = new_rows[:, [*range(others), *(others + index for index in origins)]]
            origin = old_rows[:, [*range(others), *(others + index for index in origins.values())]]
            for key, tensor in new.state_dict().items():
                carried[f"{names[new]}.{key}"] = rows = tensor.clone()
                rows[to] = old.get_parameter(key).detach()[origin].to(rows)
    return carried

"""Reading a pickled PyTorch checkpoint as data. Each class or function that it names is replaced by an inert object."""

import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detlab.utils.errors import DetlabError

MAX_VALUES = 200_000  # modules, or plain values, with everything that is shared written out
MAX_DEPTH = 32


class InertObject:
    """The attributes of a pickled object. Its class has the original's name, and none of its code."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def read_pickle(path: Path) -> Any:
    """The content of a file that `torch.save` wrote, with an `InertObject` for each object."""
    if not path.is_file():
        raise DetlabError(
            f"{path}: no such file. Give the path or the https address of the weights; a name alone is not downloaded."
        )
    try:
        _check_sums(path)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [InertObject, *((_stand_in(name), name) for name in names)]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damaged bytes can raise anything
        raise DetlabError(
            f"{path}: damaged, cut short, or not a plain checkpoint of PyTorch 1.6 or later. "
            "Nothing in it was run. Copy it again from its source."
        ) from error


def _check_sums(path: Path) -> None:
    """Read each member of the zip file, which checks its CRC as `torch.load` does not. PyTorch can save without any."""
    with zipfile.ZipFile(path) as archive:
        if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")


def _stand_in(name: str) -> Any:
    if name == "dill._dill._load_type":  # gives a class. Ultralytics 8.0 to 8.2 saved with dill where it was installed.
        return lambda _: InertObject
    return type(name.rpartition(".")[2], (InertObject,), {})


def modules_of(root: InertObject) -> dict[str, InertObject]:
    """A pickled module's descendants by their dotted names."""
    found: dict[str, InertObject] = {}
    waiting = [("", root)]
    while waiting:
        prefix, module = waiting.pop()
        children = {f"{prefix}{name}": child for name, child in _entries(module, "_modules", InertObject).items()}
        found |= children
        waiting += [(f"{name}.", child) for name, child in children.items()]
        if len(found) > MAX_VALUES or prefix.count(".") > MAX_DEPTH:
            raise DetlabError("its modules are too many, or contain themselves.")
    return found


def tensors_of(module: InertObject) -> dict[str, Tensor]:
    """A pickled module's own parameters and buffers."""
    return _entries(module, "_parameters", Tensor) | _entries(module, "_buffers", Tensor)


def plain_copy(content: Any) -> Any:
    """Copy `content` as YAML would give it: within the limits, with lists for tuples and None for objects."""
    values = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal values
        values += 1
        if values > MAX_VALUES or depth > MAX_DEPTH:
            raise DetlabError("its settings are too many, or contain themselves.")
        if isinstance(value, dict):
            return {key: copy(item, depth + 1) for key, item in value.items() if isinstance(key, int | str)}
        if isinstance(value, list | tuple):
            return [copy(item, depth + 1) for item in value]
        return value if isinstance(value, int | float | str) else None

    return copy(content, 0)


def _entries(module: InertObject, attribute: str, kind: type) -> dict[str, Any]:
    entries = vars(module).get(attribute)
    pairs = entries.items() if isinstance(entries, dict) else ()
    return {name: value for name, value in pairs if isinstance(name, str) and isinstance(value, kind)}

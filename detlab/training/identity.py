"""A run's identity: digests of all that its settings only name. Studies, `compare` and resuming go by it."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from detlab.cfg.settings import INCIDENTAL
from detlab.utils.files import read_json

ENVIRONMENT = "environment.json"
NAMES = ("data", "model", "scale", "act", "weights", "recipe")  # the settings whose meaning is in the identity
INITIAL_WEIGHTS, CODE = "initial weights", "code of the plug-in"
BY_NAME = {split: f"{split} images or labels" for split in ("train", "val")}  # all that version 1 knew of the data
CONTENT = {split: f"content of the {part}" for split, part in BY_NAME.items()}


@dataclass(frozen=True)
class RunRecord:
    """What `environment.json` says of the run itself."""

    identity: dict[str, str] = field(default_factory=dict)
    version: Literal[1, 2] = 1  # of the rules that its data is read by: see `read_data`


def read_record(folder: Path) -> RunRecord | None:
    return read_json(folder / ENVIRONMENT, RunRecord)


def changed_parts(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Name the parts in which two identities differ, as far as both recorded them.

    The initial weights do not count: they follow from the rest and the seed, and may round differently elsewhere.
    """
    changed = [part for part in {**one, **other} if one.get(part) != other.get(part) and part != INITIAL_WEIGHTS]
    if CONTENT["val"] in one and CONTENT["val"] in other:
        return [part for part in changed if part not in BY_NAME.values()]
    return [part for part in changed if part not in CONTENT.values() and not part.startswith(CODE)]


def after_move(stored: Any, folder: Path, inputs: Iterable[object]) -> Any:
    """Mend the paths in what `folder` stores, if it was moved along with some of the `inputs` that it names.

    A wrong find cannot pass, since a run refuses data, a model or weights that differ from those it began with.
    """
    lost = [path for path in map(Path, map(str, inputs)) if path.is_absolute() and not path.exists()]
    homes = (here := folder.resolve(), *here.parents)
    moves = ((path, *move) for path in lost for move in itertools.product(reversed(path.parents), homes))
    old, new = next(((old, new) for path, old, new in moves if (new / path.relative_to(old)).exists()), (None, None))

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        if old and new and isinstance(value, str) and Path(value).is_relative_to(old) and not Path(value).exists():
            found = new / Path(value).relative_to(old)
            return str(found) if found.exists() else value
        return value

    return moved(stored)


def deciding_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the settings that decide a run's result together with its identity."""
    return {key: value for key, value in settings.items() if key not in (*NAMES, *INCIDENTAL, "val_every")}

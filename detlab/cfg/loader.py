"""From a recipe, a config file and options to one set of settings. Each wins over those before it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from detlab.cfg.settings import LENGTHS, Settings
from detlab.cfg.shipped import shipped
from detlab.cfg.translation import is_foreign, translate_file, translate_keys
from detlab.cfg.yaml_files import parse_yaml, read_yaml
from detlab.utils.errors import DetlabError, suggest
from detlab.utils.remote_files import local_file

Options = dict[str, Any]
PATHS = ("data", "weights", "model", "recipe")


def gather_options(
    options: Mapping[str, Any], assignments: Mapping[str, Any] | Iterable[str] = (), config: Path | None = None
) -> Options:
    """Gather all that the user gave. Keys may be dotted, as in `augment.mosaic`, and None means not given."""
    if not isinstance(assignments, Mapping):
        assignments = parse_assignments([assignments] if isinstance(assignments, str) else assignments)
    given = {key: value for key, value in options.items() if value is not None}
    content = read_yaml(config) if config else {}
    in_file = check_options(content, config) if config else {}
    gathered = merge(merge(in_file, given), assignments)
    optimizers = {str(each.get("optimizer")).lower() for each in (in_file, gathered)}
    if "lr0" in content and "lr" in in_file and len(optimizers) > 1 and not {"lr", "lr0"} & {*given, *assignments}:
        raise DetlabError(f"{config}: its lr0 is not a learning rate for {gathered['optimizer']}. Give --lr as well.")
    return gathered


def load_settings(given: Options, defaults: Options | None = None) -> Settings:
    """Put the `given` options on top of their recipe, and that on top of `defaults` or else this version's own."""
    if "data" not in given:
        raise DetlabError("No data is named. Give --data a dataset folder or a dataset YAML.")
    recipe = _read_recipe(str(given.get("recipe", "fast")))
    return Settings.parse(merge(merge(defaults or {}, recipe), given))


def default_options() -> Options:
    return Settings.parse({"data": "."}).model_dump(mode="json", exclude={"data"})


def read_options(path: Path) -> Options:
    return check_options(read_yaml(path), path)


def check_options(content: Mapping[Any, Any], path: Path) -> Options:
    """Check the settings of the file `path`. A relative path in them is looked for beside that file first."""
    options = merge({}, translate_file(content, str(path)) if is_foreign(content) else content, str(path))
    Settings.parse({"data": "."} | options, str(path))
    beside = {key: path.parent / str(options[key]) for key in PATHS if options.get(key)}
    return options | {key: str(found) for key, found in beside.items() if _is_meant(key, found)}


def parse_assignments(assignments: Iterable[str]) -> Options:
    """Read options from `key=value` texts, whose values are YAML."""
    options = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise DetlabError(f"--set {assignment}: expected key=value, as in --set augment.mosaic=0.5.")
        options[key.strip()] = parse_yaml(value, f"--set {key}")
    return options


def merge(base: Mapping[str, Any], changes: Mapping[Any, Any], source: str = "") -> Options:
    """Put `changes` on top of `base`, group by group. A new length of the run replaces the old, in whichever unit.

    Weights at an address become their file in the cache, so that no stored option holds a password.
    """
    new_length = any(changes.get(key) is not None for key in LENGTHS)
    kept = {key: value for key, value in base.items() if not (new_length and key in LENGTHS)}
    merged = _merge_groups(kept, translate_keys(changes, base, source))
    weights = merged.get("weights")
    return merged | {"weights": str(local_file(weights))} if weights and isinstance(weights, str | Path) else merged


def _merge_groups(base: Mapping[str, Any], changes: Mapping[Any, Any]) -> Options:
    merged = dict(base)
    for dotted, value in changes.items():
        key, _, inner = str(dotted).partition(".")
        value = {inner: value} if inner else value
        if isinstance(value, Mapping):
            value = _merge_groups(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        merged[key] = value
    return merged


def differences(before: Mapping[str, Any], after: Mapping[str, Any], prefix: str = "") -> dict[str, tuple[Any, Any]]:
    """Return the old and new values of the settings that differ, by dotted key."""
    found: dict[str, tuple[Any, Any]] = {}
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            found |= differences(old, new, f"{prefix}{key}.")
        elif old != new:
            found[prefix + key] = old, new
    return found


def _read_recipe(name: str) -> Options:
    path = shipped("recipes").get(name, Path(name))
    if not path.is_file():
        raise DetlabError(f"'{name}' is neither a shipped recipe nor a file. {suggest(name, shipped('recipes'))}")
    if is_foreign(content := read_yaml(path)):
        raise DetlabError(f"{path} holds the settings of an Ultralytics or YOLOv5 run. Give it as --config.")
    return check_options(content, path)


def _is_meant(key: str, path: Path) -> bool:
    return path.exists() if key == "data" else path.is_file()

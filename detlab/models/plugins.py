"""Users' own activations and blocks, from Python files and from installed packages."""

import hashlib
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from detlab.utils.errors import DetlabError

GROUP = "detlab.plugins"
_loaded: list[Path] = []  # a record of imports, as `sys.modules` is


def load_plugins(files: Sequence[Path] = ()) -> None:
    """Import the entry-point group `detlab.plugins` and then `files`, each once unless it has been edited since."""
    for entry in entry_points(group=GROUP):
        try:
            entry.load()
        except Exception as error:
            raise DetlabError(
                f"The installed plug-in {entry.value} failed: {error!r}. Mend or uninstall it."
            ) from error
    for file in files:
        _import_file(path := Path(file).resolve())
        if path not in _loaded:
            _loaded.append(path)


def loaded_plugin_files() -> list[Path]:
    """List the files that a child process must load to know the same activations and blocks."""
    return list(_loaded)


def _import_file(path: Path) -> None:
    name = f"detlab_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    spec = spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise DetlabError(
            f"{path}: no such Python file. --plugin takes a .py file that registers activations or other parts."
        )
    source = path.read_bytes()
    if path in _loaded and getattr(sys.modules.get(name), "__source__", None) == source:
        return
    sys.modules[name] = module = module_from_spec(spec)
    try:
        exec(compile(source, path, "exec"), vars(module))  # the loader would write bytecode beside the file
        vars(module)["__source__"] = source
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise DetlabError(f"{place}: the plug-in failed: {type(error).__name__}: {error}") from error

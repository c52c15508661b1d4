"""The folder of a run: who may write there, and what it says of the run."""

import inspect
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from detlab import __version__
from detlab.cfg.added import completed
from detlab.cfg.loader import PATHS, Options, differences, merge, read_options
from detlab.cfg.settings import INCIDENTAL, Settings
from detlab.cfg.yaml_files import write_yaml
from detlab.data.readers import VERSION
from detlab.evaluation.scoring import EVALUATION_FILES
from detlab.training.identity import CODE, ENVIRONMENT, after_move, changed_parts, read_record
from detlab.training.plan import Plan
from detlab.training.plugins import plugins_of
from detlab.training.results import BATCH_PLOT, BEST, CHECKPOINT, CONFIG, CURVES_PLOT, HISTORY, LAST, RESULT
from detlab.utils import ranks
from detlab.utils.devices import describe
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json, write_json
from detlab.utils.folders import locked
from detlab.utils.remote_files import without_secrets

WRITTEN = (
    "split.json",
    CONFIG,
    ENVIRONMENT,
    CHECKPOINT,
    RESULT,
    LAST,
    BEST,
    HISTORY,
    BATCH_PLOT,
    CURVES_PLOT,
    *EVALUATION_FILES,
)
MAY_CHANGE = (*INCIDENTAL, "val_every", *PATHS)  # files may move, but not change


@contextmanager
def opened(folder: Path, plan: Plan, *, resume: bool) -> Iterator[None]:
    """Hold `folder` for this run alone. It must be free, or with `resume` hold this same run."""
    with locked(folder):
        ranks.on_first(lambda: _claim(folder, plan, resume))
        yield


def _claim(folder: Path, plan: Plan, resume: bool) -> None:
    if resume and (folder / CONFIG).is_file():
        refuse_changes(folder, plan)
        stored = read_json(folder / ENVIRONMENT, dict[str, Any]) or {}
        if plan.identity.keys() - stored["identity"] and not (folder / RESULT).exists():  # version 1 recorded less
            write_json(folder / ENVIRONMENT, stored | {"identity": plan.identity | stored["identity"]})
        return
    present = [
        name for name in WRITTEN if (folder / name).exists() and not (resume and name in (ENVIRONMENT, "split.json"))
    ]
    if present:
        advice = "Add --resume to continue that run, or give" if CONFIG in present else "Give"
        raise DetlabError(f"{folder} already holds {present[0]}, and is never overwritten. {advice} another --out.")
    if plan.data.made_split:
        write_json(folder / "split.json", plan.data.made_split)
    write_json(folder / ENVIRONMENT, _environment(plan))
    write_yaml(folder / CONFIG, plan.settings.model_dump(mode="json"))


def resumed_options(folder: str | Path | None, given: Options) -> Options:
    """Return the options of the run in `folder`, under the `given` ones. `auto` keeps what it came to."""
    if folder is None:
        raise DetlabError("--resume continues the run in --out. Give that run's folder.")
    if Path(folder, CONFIG).is_file():
        decided = {key: value for key, value in given.items() if value != "auto" or key in INCIDENTAL}
        stored = completed(read_options(Path(folder, CONFIG)))
        return merge(after_move(stored, Path(folder), map(stored.get, PATHS)), decided)
    if "data" not in given:
        raise DetlabError(f"{folder} holds no run to resume: it has no {CONFIG}.")
    return given


def resumed_version(folder: str | Path | None) -> int:
    """Return the version of the rules by which the run in `folder`, if there is one, reads its data."""
    record = read_record(Path(folder)) if folder and Path(folder, CONFIG).is_file() else None
    return record.version if record else VERSION


def refuse_changes(folder: Path, plan: Plan) -> None:
    """Raise unless the run in `folder` has the settings and the identity of `plan`."""
    stored = Settings.parse(completed(read_options(folder / CONFIG)), str(folder / CONFIG))
    changes = differences(stored.model_dump(mode="json"), plan.settings.model_dump(mode="json"))
    _refuse(
        folder, [f"{key} was {old} and is now {new}" for key, (old, new) in changes.items() if key not in MAY_CHANGE]
    )
    refuse_other_identity(folder, plan)


def refuse_other_identity(folder: Path, plan: Plan) -> None:
    if not (record := read_record(folder)) or not record.identity:
        raise DetlabError(f"{folder / ENVIRONMENT}: damaged or missing, so the run cannot be recognised.")
    places = {f"{CODE} {name}": _place(factory) for name, factory in plugins_of(plan.settings, plan.model).items()}
    parts = changed_parts(record.identity, plan.identity)
    _refuse(folder, [f"the {part}{places.get(part, '')} changed" for part in parts])


def _refuse(folder: Path, faults: list[str]) -> None:
    if faults:
        raise DetlabError(f"{folder} holds another run: {'; '.join(faults)}. Undo that, or give another --out.")


def _place(factory: Any) -> str:
    module = inspect.getmodule(factory)
    file = getattr(module, "__file__", None)
    return f" ({file})" if file and not factory.__module__.startswith(("detlab.", "torch.")) else ""


def _environment(plan: Plan) -> dict[str, Any]:
    libraries = "torch", "torchvision", "numpy", "albumentations", "pycocotools"
    return {
        "version": plan.data.version,
        "detlab": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in libraries},
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "device": describe(plan.device),
        "ranks": ranks.count(),
        "command": [without_secrets(word) for word in sys.argv],
        "identity": plan.identity,
    }

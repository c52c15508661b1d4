"""The folder of a run: who may write there, and what it says of the run."""

import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from detlab import __version__
from detlab.cfg.loader import Options, differences, merge, read_options
from detlab.cfg.settings import INCIDENTAL, Settings
from detlab.cfg.yaml_files import write_yaml
from detlab.evaluation.scoring import EVALUATION_FILES
from detlab.training.plan import Plan
from detlab.training.results import BATCH_PLOT, BEST, CHECKPOINT, CURVES_PLOT, HISTORY, LAST, RESULT
from detlab.utils import ranks
from detlab.utils.devices import describe
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes, write_json
from detlab.utils.folders import locked

CONFIG, ENVIRONMENT = "config.yaml", "environment.json"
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
MAY_CHANGE = (*INCIDENTAL, "val_every", "data", "model", "weights", "recipe")  # files may move, but not change


@contextmanager
def opened(folder: Path, plan: Plan, *, resume: bool) -> Iterator[None]:
    """Hold `folder` for this run alone. It must be free, or with `resume` hold this same run."""
    with locked(folder):
        ranks.on_first(lambda: _claim(folder, plan, resume))
        yield


def _claim(folder: Path, plan: Plan, resume: bool) -> None:
    if resume and (folder / CONFIG).is_file():
        refuse_changes(folder, plan)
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
        return merge(read_options(Path(folder, CONFIG)), decided)
    if "data" not in given:
        raise DetlabError(f"{folder} holds no run to resume: it has no {CONFIG}.")
    return given


def refuse_changes(folder: Path, plan: Plan) -> None:
    """Raise unless the run in `folder` has the settings, the data and the network of `plan`."""
    stored = Settings.parse(read_options(folder / CONFIG), str(folder / CONFIG))
    changes = differences(stored.model_dump(mode="json"), plan.settings.model_dump(mode="json"))
    faults = [f"{key} was {old} and is now {new}" for key, (old, new) in changes.items() if key not in MAY_CHANGE]
    if not faults:
        try:
            identity = msgspec.json.decode(read_bytes(folder / ENVIRONMENT, limit=2**24))["identity"]
        except (msgspec.DecodeError, KeyError, TypeError) as error:
            raise DetlabError(f"{folder / ENVIRONMENT}: damaged, so the run cannot be recognised.") from error
        changed = differences(identity, plan.identity)
        changed.pop("initial weights", None)  # they may round differently elsewhere, and the state replaces them
        faults = [f"the {part} changed" for part in changed]
    if faults:
        raise DetlabError(f"{folder} holds another run: {'; '.join(faults)}. Undo that, or give another --out.")


def _environment(plan: Plan) -> dict[str, Any]:
    libraries = "torch", "torchvision", "numpy", "albumentations", "pycocotools"
    return {
        "detlab": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in libraries},
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "device": describe(plan.device),
        "ranks": ranks.count(),
        "command": sys.argv,
        "identity": plan.identity,
    }

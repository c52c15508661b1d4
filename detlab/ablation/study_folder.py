"""The folder of a study: its state, a folder for each arm, and in that a run folder for each seed."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from detlab.cfg.loader import default_options
from detlab.training.run_folder import CONFIG
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json

STATE, SUMMARY, REPORT = "study.json", "summary.json", "report.html"
COSTS, BUDGET, REPEAT = "costs.json", "budget.json", "repeat.yaml"
TABLES, FIGURES, RUNS, SLURM = "tables", "figures", "runs", "slurm"
DIAGNOSTICS, INT8, LOG = "diagnostics.json", "int8.json", "train.log"  # in a run's folder


@dataclass
class StudyState:
    """The content of `study.json`: the decisions that hold for every run that the study ever gets."""

    version: Literal[1] = 1  # of the study folder's format
    study: dict[str, Any] = field(default_factory=dict)  # as it was last given
    folders: dict[str, Annotated[str, msgspec.Meta(pattern=r"^[\w-]+$")]] = field(default_factory=dict)  # by arm
    defaults: dict[str, Any] = field(default_factory=default_options)  # of the version of detlab that began it
    threads: int | None = None
    batch: int | None = None  # what `auto` came to on the baseline

    def name_folders(self, arms: Iterable[str], taken: Iterable[str] = ()) -> None:
        """Give each new arm a folder whose name is safe, and its own, on any file system. `taken` are others'."""
        foreign = {name.lower() for name in taken}
        for arm in (arm for arm in arms if arm not in self.folders):
            stem = re.sub(r"[^a-z0-9_]+", "-", arm.lower())[:60].strip("-") or "arm"
            names = (stem if count == 1 else f"{stem}-{count}" for count in itertools.count(1))
            self.folders[arm] = next(name for name in names if name not in {*self.folders.values(), *foreign})


def read_state(folder: Path) -> StudyState:
    """Read the state of the study in `folder`, or return that of a new study if it holds none."""
    state = read_json(folder / STATE, StudyState)
    if state and "executor" in state.study:  # else the file is some other study.json
        return state
    for name in (STATE, CONFIG, SUMMARY, REPORT, COSTS, BUDGET, REPEAT, TABLES, FIGURES, SLURM):
        if os.path.lexists(folder / name):
            raise DetlabError(f"{folder} holds {name} but no study, and is never overwritten. Give another --out.")
    return StudyState()


def stored_definition(folder: Path) -> dict[str, Any]:
    """Return the study in `folder` as it was last given. If it was moved with its data, its paths follow.

    A wrong find cannot pass, since every arm refuses data, a model or weights that differ from those it began with.
    """
    study = read_state(folder).study
    places = (study.get("settings", {}), *study.get("arms", {}).values())
    named = [*(each["data"] for each in places if each and "data" in each), *study.get("axes", {}).get("data", ())]
    data = next((Path(name) for name in named if not Path(name).exists()), Path())
    moves = itertools.product(reversed(data.parents), (here := folder.resolve(), *here.parents))
    old, new = next(((old, new) for old, new in moves if (new / data.relative_to(old)).exists()), (None, None))

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(moved, value))
        if old and new and isinstance(value, str) and Path(value).is_relative_to(old) and not Path(value).exists():
            found = new / Path(value).relative_to(old)
            return str(found) if found.exists() else value
        return value

    return moved(study)


def arm_folder(study: Path, state: StudyState, arm: str) -> Path:
    return study / RUNS / state.folders[arm]

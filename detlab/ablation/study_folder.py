"""The folder of a study: its state, a folder for each arm, and in that a run folder for each seed."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from detlab.cfg.added import completed
from detlab.cfg.loader import PATHS, default_options
from detlab.training.identity import after_move
from detlab.training.results import CONFIG
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json

STATE, SUMMARY, REPORT = "study.json", "summary.json", "report.html"
COSTS, BUDGET, REPEAT = "costs.json", "budget.json", "repeat.yaml"
TABLES, FIGURES, RUNS, TUNING, SLURM = "tables", "figures", "runs", "tuning", "slurm"
FIRST_STAGES = "before-swap"
DIAGNOSTICS, LOG = "diagnostics.json", "train.log"  # in a run's folder


@dataclass
class StudyState:
    """The content of `study.json`: the decisions that hold for every run that the study ever gets."""

    version: Literal[1, 2] = 2  # of the folder's format, and of the rules that its data is read by
    study: dict[str, Any] = field(default_factory=dict)  # as it was last given
    folders: dict[str, Annotated[str, msgspec.Meta(pattern=r"^[\w-]+$")]] = field(default_factory=dict)  # by arm
    defaults: dict[str, Any] = field(default_factory=default_options)  # of the version of detlab that began it
    threads: int | None = None
    batch: int | None = None  # what `auto` came to on the baseline
    hosts: list[str] = field(default_factory=list)  # the arms whose trials and fine-tuning others may share
    seed_counts: dict[str, int] = field(default_factory=dict)  # that budgets gave each arm
    ends: list[int] = field(default_factory=list)  # the number of runs at each report since the first budget
    run_seconds: float | None = None  # that a run took in the latest round of a budget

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
        state.defaults = completed(state.defaults)
        state.study = {"route": "direct", "tune_lr": False} | state.study  # as in version 1
        return state
    for name in (STATE, CONFIG, SUMMARY, REPORT, COSTS, BUDGET, REPEAT, TABLES, FIGURES, TUNING, FIRST_STAGES, SLURM):
        if os.path.lexists(folder / name):
            raise DetlabError(f"{folder} holds {name} but no study, and is never overwritten. Give another --out.")
    return StudyState()


def stored_definition(folder: Path) -> dict[str, Any]:
    """Return the study in `folder` as it was last given. If it was moved with its inputs, its paths follow."""
    study = read_state(folder).study
    places = (study.get("settings", {}), *study.get("arms", {}).values())
    inputs = [each[key] for key in PATHS for each in places if each and key in each]
    return after_move(study, folder, [*inputs, *(path for key in PATHS for path in study.get("axes", {}).get(key, ()))])

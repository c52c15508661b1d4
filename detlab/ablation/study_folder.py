"""The folder of a study: its state, a folder for each arm, and in that a run folder for each seed."""

import itertools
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
COSTS, BUDGET, TABLES, FIGURES = "costs.json", "budget.json", "tables", "figures"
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

    def name_folders(self, arms: Iterable[str]) -> None:
        """Give each new arm a folder whose name is safe, and its own, on any file system."""
        for arm in (arm for arm in arms if arm not in self.folders):
            stem = re.sub(r"[^a-z0-9_]+", "-", arm.lower())[:60].strip("-") or "arm"
            names = (stem if count == 1 else f"{stem}-{count}" for count in itertools.count(1))
            self.folders[arm] = next(name for name in names if name not in self.folders.values())


def read_state(folder: Path) -> StudyState:
    """Read the state of the study in `folder`, or return that of a new study if it holds none."""
    state = read_json(folder / STATE, StudyState)
    for name in (CONFIG, SUMMARY, REPORT, COSTS, BUDGET, TABLES, FIGURES):
        if state is None and (folder / name).exists():
            raise DetlabError(f"{folder} holds {name} but no study, and is never overwritten. Give another --out.")
    return state or StudyState()


def arm_folder(study: Path, state: StudyState, arm: str) -> Path:
    return study / "runs" / state.folders[arm]

"""The pieces of work that executors hand out. Each leaves its result in the study's folder, and may be done twice."""

import csv
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from detlab.ablation.arms import Reader
from detlab.ablation.costs import Costs, measure_costs, steps_in_budget
from detlab.ablation.diagnostics import diagnose
from detlab.ablation.int8 import score_onnx
from detlab.ablation.study_folder import DIAGNOSTICS, INT8, LOG
from detlab.cfg.settings import Settings
from detlab.models.weights import load_weights
from detlab.training.plan import Plan, make_plan
from detlab.training.results import DIVERGED, read_result
from detlab.training.trainer import fit
from detlab.utils.console import log
from detlab.utils.devices import working_on
from detlab.utils.errors import DivergedError
from detlab.utils.files import read_json, write_bytes, write_json


class Work(Protocol):
    """Its text names it, uniquely within a study."""

    @property
    def done(self) -> bool: ...

    def carry_out(self, read: Reader, device: str) -> None: ...


@dataclass(frozen=True)
class Run:
    """One arm with one seed: training, then the diagnostics."""

    arm: str
    settings: Settings
    folder: Path
    steps: int
    int8: bool = False

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.settings.seed}"

    @property
    def diverged(self) -> bool:
        return (self.folder / DIVERGED).is_file()

    @property
    def done(self) -> bool:
        return self.diverged or all((self.folder / name).is_file() for name in [DIAGNOSTICS, *[INT8] * self.int8])

    def carry_out(self, read: Reader, device: str) -> None:
        with _logging_to(self.folder / LOG):
            plan = _plan(self.settings, read, device)
            try:
                result = fit(plan, self.folder, resume=True)
            except DivergedError as error:
                write_bytes(self.folder / DIVERGED, f"{error}\n".encode())
                return
            with working_on(plan.device, int(plan.settings.threads)):
                model = load_weights(result.weights)
                write_json(self.folder / DIAGNOSTICS, diagnose(model, plan))
                if self.int8:
                    write_json(self.folder / INT8, score_onnx(model, plan, self.folder))

    def history(self) -> list[dict[str, float]]:
        """The rows of its `metrics.csv` so far, without their empty cells."""
        path = self.folder / "metrics.csv"
        rows = csv.DictReader(path.read_text().splitlines() if path.is_file() else [])
        return [{key: float(text) for key, text in row.items() if text} for row in rows]

    def progress(self) -> float:
        """The share of its steps that it had taken at the end of its last epoch."""
        return 1 if self.done else max((row["step"] for row in self.history()), default=0) / self.steps

    def outcome(self) -> str:
        result = read_result(self.folder)
        return f"AP {100 * (result.metrics['AP'] or 0):.1f} in {result.seconds:,.0f} s" if result else "diverged"


@dataclass(frozen=True)
class Timing:
    """The costs of all arms. A new arm has them all timed again, so that their figures compare."""

    arms: Mapping[str, Settings]
    path: Path
    int8: bool = False

    def __str__(self) -> str:
        return "the costs of the arms"

    @property
    def done(self) -> bool:
        costs = read_json(self.path, Costs)
        timed = {name for name, cost in costs.arms.items() if cost.int8_latency or not self.int8} if costs else set()
        return self.arms.keys() <= timed

    def carry_out(self, read: Reader, device: str) -> None:
        plans = {name: _plan(settings, read, device) for name, settings in self.arms.items()}
        write_json(self.path, measure_costs(plans, int8=self.int8))


@dataclass(frozen=True)
class Budget:
    time: str
    steps: int


@dataclass(frozen=True)
class Pacing:
    """Turns a time into the steps that the baseline takes in it."""

    settings: Settings
    path: Path

    def __str__(self) -> str:
        return f"the steps that fit into {self.settings.time}"

    @property
    def done(self) -> bool:
        return self.path.is_file()

    def carry_out(self, read: Reader, device: str) -> None:
        write_json(self.path, Budget(str(self.settings.time), steps_in_budget(_plan(self.settings, read, device))))


def _plan(settings: Settings, read: Reader, device: str) -> Plan:
    return make_plan(settings.model_copy(update={"device": device}), read(settings))


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Several runs at once would garble the terminal, so each has its own file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handlers, log.handlers = log.handlers, [file := logging.FileHandler(path, encoding="utf-8")]
    try:
        yield
    finally:
        log.handlers = handlers
        file.close()

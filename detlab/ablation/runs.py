"""One arm with one seed: the piece of work that executors hand out."""

import csv
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from detlab.ablation.study_folder import DIVERGED, LOG
from detlab.cfg.settings import Settings
from detlab.data.readers import Data
from detlab.training.plan import make_plan
from detlab.training.results import RESULT, read_result
from detlab.training.trainer import fit
from detlab.utils.console import log
from detlab.utils.errors import DivergedError
from detlab.utils.files import write_bytes


@dataclass(frozen=True)
class Run:
    arm: str
    settings: Settings
    folder: Path
    steps: int

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.settings.seed}"

    @property
    def diverged(self) -> bool:
        return (self.folder / DIVERGED).is_file()

    @property
    def done(self) -> bool:
        return self.diverged or (self.folder / RESULT).is_file()

    def history(self) -> list[dict[str, float | None]]:
        """The rows of its `metrics.csv` so far."""
        path = self.folder / "metrics.csv"
        rows = csv.DictReader(path.read_text().splitlines() if path.is_file() else [])
        return [{key: float(text) if text else None for key, text in row.items()} for row in rows]

    def step(self) -> int:
        """How far it had come at the end of its last epoch."""
        if self.done:
            return self.steps
        return max((int(row["step"] or 0) for row in self.history()), default=0)

    def outcome(self) -> str:
        result = read_result(self.folder)
        return f"AP {100 * (result.metrics['AP'] or 0):.1f} in {result.seconds:,.0f} s" if result else "diverged"

    def carry_out(self, read: Callable[[Settings], Data], device: str) -> None:
        """Train, or resume. Divergence is an outcome, and is kept."""
        settings = self.settings.model_copy(update={"device": device})
        with _logging_to(self.folder / LOG):
            try:
                fit(make_plan(settings, read(settings)), self.folder, resume=True)
            except DivergedError as error:
                write_bytes(self.folder / DIVERGED, f"{error}\n".encode())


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

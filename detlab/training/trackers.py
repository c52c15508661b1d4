"""MLflow and Weights & Biases as callbacks.

Each works in a process of its own, so that it can neither end nor stall a run, nor change the user's process.
"""

import os
import subprocess
import sys
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from detlab.cfg.loader import differences
from detlab.training import tracker_process
from detlab.training.loggers import METRIC_LABELS, Logger, Row
from detlab.training.results import TrainResult
from detlab.utils.console import log
from detlab.utils.files import absolute, read_json, to_json, write_json

if TYPE_CHECKING:
    from detlab.training.callbacks import LiveRun

TRACKER_ID = "tracker.json"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
RETRY_SECONDS = 300  # between the starts of a tracker that fails
# At its end, a run waits for a tracker only while that is at work, and not while it waits for its server.
WAIT_SECONDS, MOST_WAITS, BUSY_SHARE = 10, 4, 0.01


class Tracker(Logger):
    def __init__(self, name: str) -> None:
        self.name = name
        self._process: psutil.Popen | None = None
        self._retry_at = 0.0

    def on_start(self, run: "LiveRun") -> None:
        self.run, self.log_file = run, run.folder / f"{self.name}.log"
        self._start()

    def on_epoch(self, row: Row) -> None:
        if self._is_running():
            self._send("epoch", _figures(row))
        elif time.monotonic() > self._retry_at:
            self._start()

    def on_end(self, result: TrainResult) -> None:
        self._send("end", {f"final/{key}": value for key, value in _figures(result.metrics).items()})

    def close(self) -> None:
        if not (self._is_running() and (process := self._process)):
            return
        process.stdin.close()
        with suppress(psutil.NoSuchProcess):
            for _ in range(MOST_WAITS):
                used = sum(process.cpu_times())
                with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    process.wait(WAIT_SECONDS)
                if process.poll() is not None or sum(process.cpu_times()) - used < BUSY_SHARE * WAIT_SECONDS:
                    break
        if self._is_running():
            minutes = tracker_process.LINGERING_SECONDS // 60
            log.warning(f"{self.name} has not finished. It keeps trying for {minutes} minutes: see {self.log_file}")

    def _start(self) -> None:
        """Start the process, and tell it all that has happened so far."""
        self._retry_at = time.monotonic() + RETRY_SECONDS
        with self.log_file.open("ab") as output:
            self._process = psutil.Popen(
                [sys.executable, "-P", tracker_process.__file__, self.name],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=NO_TELEMETRY | dict(os.environ),
                start_new_session=True,  # Ctrl-C is for the run, which then ends this
            )
        self._send("start", _described(self.run))
        for row in self.run.history:
            self._send("epoch", _figures(row))

    def _send(self, event: str, content: Mapping[str, Any]) -> None:
        if self._process:
            with suppress(BrokenPipeError):  # which `_is_running` reports
                self._process.stdin.write(to_json([event, content], indent=-1) + b"\n")

    def _is_running(self) -> bool:
        """Tell whether the process is there, and warn once if it has failed."""
        if self._process and (status := self._process.poll()) is not None:
            self._process.stdin.close()
            self._process = None
            if status:
                log.warning(f"Logging to {self.name} failed, which does not harm the run: see {self.log_file}")
        return self._process is not None


def _described(run: "LiveRun") -> dict[str, Any]:
    folder = absolute(run.folder)
    if not (identifier := read_json(folder / TRACKER_ID, dict[str, str])):
        write_json(folder / TRACKER_ID, identifier := {"detlab_id": uuid.uuid4().hex})
    study, arm = _study_and_arm(folder)
    settings = run.settings.model_dump(mode="json")
    groups: dict[str, Any] = {key: {} for key, value in settings.items() if isinstance(value, dict)}
    return identifier | {
        "folder": folder,
        "name": f"{arm}, seed {run.settings.seed}" if arm else folder.name,
        "study": study,
        "arm": arm,
        "settings": {key: value for key, (_, value) in differences(groups, settings).items()},  # by dotted key
    }


def _study_and_arm(folder: Path) -> tuple[str | None, str | None]:
    """Return the names of the study and the arm, if `folder` is STUDY/runs/ARM/seedN."""
    runs = folder.parent.parent
    state = read_json(runs.parent / "study.json", dict[str, Any]) if runs.name == "runs" else None
    arms = {name: arm for arm, name in (state or {}).get("folders", {}).items()}
    return (runs.parent.name, arms[folder.parent.name]) if folder.parent.name in arms else (None, None)


def _figures(row: Mapping[str, Any]) -> dict[str, float]:
    return {METRIC_LABELS.get(key, key): value for key, value in row.items() if value is not None}

"""The tasks that executors hand out, and their progress.

Each task leaves its result in the study's folder, from which its progress is read, and is safe to do twice.
"""

import csv
import errno
import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from detlab.ablation.arms import Reader
from detlab.ablation.costs import TRAINING_SHARE, Cost, Costs, measure_costs, steps_in_budget
from detlab.ablation.deployment import deploy_run, detections_file
from detlab.ablation.diagnostics import diagnose
from detlab.ablation.route import swap
from detlab.ablation.samples import LOSS_FILE, ValidationLosses
from detlab.ablation.study_folder import DIAGNOSTICS, LOG
from detlab.cfg.settings import ResolvedSettings, Settings
from detlab.data.cache import file_digests
from detlab.data.readers import VERSION
from detlab.deploy.targets import Target
from detlab.evaluation.scoring import GROUND_TRUTH_FILE, PREDICTIONS_FILE
from detlab.models.detector import Detector
from detlab.models.weights import load_weights
from detlab.training.plan import Plan, make_plan
from detlab.training.results import CHECKPOINT, CONFIG, DIVERGED, HISTORY, RESULT, TrainResult, read_result
from detlab.training.run_folder import refuse_other_identity
from detlab.training.trainer import fit
from detlab.training.validation_loss import image_losses
from detlab.utils.console import log, progress_bar
from detlab.utils.devices import working_on
from detlab.utils.errors import DetlabError, DivergedError
from detlab.utils.files import read_json, to_json, write_bytes, write_json

QUIET_SECONDS = 300  # after which the progress is told although no run has ended
LOSS_IMAGES = 128


class Task(Protocol):
    """One unit of a study's work. Its `str` is unique within the study."""

    @property
    def done(self) -> bool: ...

    def carry_out(self, read: Reader, device: str) -> None: ...


@dataclass(frozen=True)
class Run:
    """The task that trains one arm with one seed, and then measures its final weights."""

    arm: str
    settings: ResolvedSettings
    folder: Path
    steps: int
    targets: tuple[Target, ...] = ()
    version: int = VERSION  # of the rules that the study reads its data by
    diagnosed: bool = False  # which takes as long as several steps
    stage: str = ""  # what it does, if it only prepares the runs of the verdict
    first: "Run | None" = None  # the fine-tuning that it waits for, in an arm that swaps
    swap: Settings | None = None  # what it then does in place of training

    def __str__(self) -> str:
        return f"{self.arm}, {self.stage or f'seed {self.settings.seed}'}"

    @property
    def diverged(self) -> bool:
        return (self.folder / DIVERGED).is_file()

    @property
    def done(self) -> bool:
        last_files = DIAGNOSTICS, *map(detections_file, self.targets)
        return self.diverged or all((self.folder / name).is_file() for name in last_files)

    def refuse_incomplete(self) -> None:
        """Raise if the run has finished, but has since lost a file that the study needs."""
        for name in (RESULT, HISTORY, PREDICTIONS_FILE, GROUND_TRUTH_FILE):
            if (self.folder / DIAGNOSTICS).is_file() and not (self.folder / name).is_file():
                raise DetlabError(
                    f"{self.folder} has lost its {name}. Restore that, or delete the folder and repeat the command, "
                    "which then trains this run again."
                )

    def carry_out(self, read: Reader, device: str) -> None:
        with explained_disk_errors(self.folder), _logging_to(self.folder / LOG):
            plan = _plan(self.settings, read, device, self.version)
            if (self.folder.parent / CONFIG).is_file():
                refuse_other_identity(self.folder.parent, plan)
            try:
                result = self._train(plan, device)
            except DivergedError as error:
                self._refuse_changed_images(plan)
                write_bytes(self.folder / DIVERGED, f"{error}\n".encode())
                return
            with working_on(plan.device, plan.settings.threads):
                model = load_weights(result.weights)
                found: dict[str, object] = {} if self.stage else {LOSS_FILE: _losses(model, plan)}
                found[DIAGNOSTICS] = diagnose(model, plan) if self.diagnosed else []
                deploy_run(model, plan, self.folder, self.targets)
            self._refuse_changed_images(plan)
            for name, content in found.items():
                write_json(self.folder / name, content)

    def _train(self, plan: Plan, device: str) -> TrainResult:
        if not (self.first and self.swap):
            return fit(plan, self.folder, resume=True)
        if self.first.diverged:
            raise DivergedError((self.first.folder / DIVERGED).read_text().strip())
        return swap(self.swap.model_copy(update={"device": device}), self.folder, self.version)

    def _refuse_changed_images(self, plan: Plan) -> None:
        """Raise if images changed under the run, and discard what may rest on them, so that it is done again."""
        for name, split in plan.data.splits.items():
            if not np.array_equal(file_digests(split.paths()), plan.digests[name]):
                trained = () if (self.folder / DIAGNOSTICS).is_file() else (RESULT, PREDICTIONS_FILE, CHECKPOINT)
                for file in (*trained, *map(detections_file, self.targets)):
                    (self.folder / file).unlink(missing_ok=True)
                raise DetlabError(
                    f"{self.folder}: the {name} images changed while it ran, so its result is discarded. "
                    "Undo that and repeat the command, or give another --out."
                )

    def history(self) -> list[dict[str, float]]:
        """Return the rows of the run's `metrics.csv` so far, without their empty cells."""
        path = self.folder / HISTORY
        rows = csv.DictReader(path.read_text().splitlines() if path.is_file() else [])
        try:
            return [{key: float(text) for key, text in row.items() if text} for row in rows]
        except (ValueError, TypeError) as error:
            raise DetlabError(f"{path}: damaged ({error}). Restore it, or delete its folder to train again.") from error

    def curve(self) -> list[dict[str, float]]:
        """Return the history for the learning curves. A swap has another loss, so it gives only its last mAP."""
        if not self.first:
            return self.history()
        result = read_result(self.folder)
        return [{"step": self.settings.total_steps, "AP": (result and result.mAP) or 0}]

    def progress(self) -> float:
        """Return the share of its steps that the run had taken at the end of its last epoch."""
        return 1 if self.done else max((row["step"] for row in self.history()), default=0) / self.steps

    def outcome(self) -> str:
        result = read_result(self.folder)
        return f"mAP50-95 {100 * (result.mAP or 0):.1f} in {result.seconds:,.0f} s" if result else "diverged"


@dataclass(frozen=True)
class CostTask:
    """The task that times all arms. A new arm has them all timed again, so that their figures compare."""

    arms: Mapping[str, Settings]
    path: Path
    targets: tuple[Target, ...] = ()
    version: int = VERSION

    def __str__(self) -> str:
        return "the costs of the arms"

    @property
    def done(self) -> bool:
        costs = read_json(self.path, Costs)
        if not (costs and self.arms.keys() <= costs.arms.keys()):
            return False
        return all(target.label in costs.targets for target in self.targets)

    def carry_out(self, read: Reader, device: str) -> None:
        plans = {name: _plan(settings, read, device, self.version) for name, settings in self.arms.items()}
        write_json(self.path, measure_costs(plans, self.targets))


@dataclass(frozen=True)
class StepsInTime:
    time: str
    steps: int


@dataclass(frozen=True)
class StepsInTimeTask:
    """The task that turns a time budget into the number of steps that the baseline takes in it."""

    settings: Settings
    path: Path
    version: int = VERSION

    def __str__(self) -> str:
        return f"the steps that fit into {self.settings.time}"

    @property
    def done(self) -> bool:
        return self.path.is_file()

    def carry_out(self, read: Reader, device: str) -> None:
        plan = _plan(self.settings, read, device, self.version)
        write_json(self.path, StepsInTime(str(self.settings.time), steps_in_budget(plan)))


def _losses(model: Detector, plan: Plan) -> ValidationLosses:
    """Measure the validation loss. It compares between runs with the same gains, image size, tile and head."""
    settings, head = plan.settings, model.spec.layers[-1]
    kind = [settings.loss.model_dump(mode="json"), settings.imgsz, head.block, head.arguments, model.head.strides]
    kind += [settings.tile] if settings.tile else []
    losses = image_losses(model, plan.data.splits["val"], settings.loss, settings.imgsz, plan.device, LOSS_IMAGES)
    return ValidationLosses(hashlib.sha256(to_json(kind)).hexdigest()[:16], [*losses])


def _plan(settings: Settings, read: Reader, device: str, version: int) -> Plan:
    return make_plan(settings.model_copy(update={"device": device}), read(settings, version))


@contextmanager
def explained_disk_errors(folder: Path) -> Iterator[None]:
    """Turn a full disk, or any other failure of the file system, into a message that says how to go on."""
    try:
        yield
    except (OSError, DetlabError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            problem = f"{folder}: {cause.strerror}. Free some space"
        elif isinstance(error, OSError):
            problem = f"{error.filename or folder}: {error.strerror or error}. Mend that"
        else:
            raise
        raise DetlabError(f"{problem}, then give the study's folder as --out to continue.") from error


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:  # noqa: N802
        """Pass on the error, such as a full disk, for which `logging` would print a traceback at every line."""
        raise


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Send the log to a run's own file, since several runs at once would garble the terminal."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handlers, log.handlers = log.handlers, [file := _LogFile(path, encoding="utf-8")]
    try:
        yield
    finally:
        log.handlers = handlers
        file.close()


def seconds_left(run: Run, plan: Plan, cost: Cost) -> float:
    """Estimate the time that a run still needs, alone on its device. A step's time goes with its images' area."""
    ends = np.maximum([0, *(phase.until for phase in plan.phases)], run.progress())
    area = np.diff(ends) @ [(min(phase.size, run.settings.imgsz) / plan.settings.imgsz) ** 2 for phase in plan.phases]
    return float(run.steps * area * run.settings.batch / cost.images_per_second / TRAINING_SHARE)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


@contextmanager
def reporting_progress(runs: Sequence[Run]) -> Iterator[Callable[[], None]]:
    """Yield a function that looks at the runs, moves the bar, and names each run that has ended since."""
    left = [run for run in runs if not run.done]
    began = told = time.monotonic()

    def share() -> float:
        return 1 - sum(1 - run.progress() for run in left) / max(len(runs), 1)

    def report() -> None:
        nonlocal told
        now, done = time.monotonic(), share()
        show(done)
        rest = (
            f" About {format_duration((now - began) * (1 - done) / (done - first))} left." if first < done < 1 else ""
        )
        for run in [run for run in left if run.done]:
            left.remove(run)
            log.info(f"[{len(runs) - len(left)}/{len(runs)}] {run}: {run.outcome()}.{rest}")
            told = now
        if now - told > QUIET_SECONDS:
            log.info(f"{done:.0%} of the study's steps are done.{rest}")
            told = now

    first = share()
    with progress_bar("Study") as show:
        yield report

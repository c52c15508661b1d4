"""The training loop."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from detlab.data.loader import Batch, Loader
from detlab.evaluation.inference import TorchNetwork
from detlab.evaluation.records import Detections
from detlab.evaluation.scores import Scores
from detlab.evaluation.scoring import score, write_evaluation
from detlab.evaluation.validator import Validator
from detlab.models.detector import Detector
from detlab.models.weights import save_weights
from detlab.training import reporting, run_folder
from detlab.training.batch_norm import training_copy
from detlab.training.capture import CapturedStep
from detlab.training.ending import Ending
from detlab.training.interrupts import how_to_continue, noted_signals
from detlab.training.length import Length, Position
from detlab.training.losses.objective import DetectionObjective, Objective
from detlab.training.memory import explained_out_of_memory
from detlab.training.plan import Plan
from detlab.training.results import BEST, LAST, RESULT, TrainResult, read_result
from detlab.training.schedule import Moment, moment_at
from detlab.training.step import Step
from detlab.utils import ranks
from detlab.utils.console import log, progress_bar
from detlab.utils.devices import upload, working_on
from detlab.utils.errors import DivergedError, StoppedError
from detlab.utils.files import write_json
from detlab.utils.seeding import torch_seeded

CHECK_EVERY = 20  # steps between looks at the device
MOST_SKIPPED_IN_A_ROW = 30
SAVING_SHARE = 0.03  # of the time that checkpoints may take,
LONGEST_UNSAVED = 600  # and the seconds after which one is due even within an epoch

ObjectiveFactory = Callable[[Detector], Objective]


def fit(
    plan: Plan,
    folder: Path,
    *,
    resume: bool = False,
    started: float | None = None,
    objective: ObjectiveFactory | None = None,
) -> TrainResult:
    """Train as planned, in `folder`. A time budget counts from `started`. `objective` replaces the detection loss."""
    started = started or time.time()
    with run_folder.opened(folder, plan, resume=resume), working_on(plan.device, int(plan.settings.threads)):
        if result := ranks.on_first(lambda: read_result(folder)):
            log.info(f"The run in {folder} has already finished.")
            return result
        with explained_out_of_memory():
            return Trainer(plan, folder, started, objective).run()


class Trainer:
    def __init__(self, plan: Plan, folder: Path, started: float, objective: ObjectiveFactory | None = None) -> None:
        self.plan, self.folder = plan, folder
        self.settings = settings = plan.settings
        train, val = plan.data.splits["train"], plan.data.splits["val"]
        imgsz, batch, workers = int(settings.imgsz), int(settings.batch), int(settings.workers)
        self.loader = Loader(
            train,
            settings.augment,
            batch=batch,
            imgsz=imgsz,
            seed=settings.seed,
            device=plan.device,
            workers=workers,
            short_waits=bool(settings.time),
        )
        self.validator = Validator(val, imgsz, workers=workers, keep=True)
        self.length = Length(settings, plan.batches, plan.phases, started)
        self.ending = Ending(self.validator, settings.plots)

        self.model = training_copy(plan.model, settings, plan.device)
        objective = objective or partial(DetectionObjective, settings=settings.loss, compiled=settings.compile)
        self.step = Step(self.model, objective(self.model), settings)
        self.run_step: Callable[[Tensor, Tensor, Tensor, bool], None] = self.step
        if plan.device.type == "cuda" and settings.capture:
            if ranks.count() == 1:
                self.run_step = CapturedStep(self.step)
            else:
                log.info("The step runs eagerly: it is not captured across ranks.")

        self.position = Position()
        self.checksum = torch.zeros((), dtype=torch.long, device=plan.device)  # of all batches so far
        if saved := ranks.on_first(lambda: run_folder.load_state(folder)):
            tensors, self.position = saved
            self.step.load(tensors)
            self.checksum.copy_(tensors["checksum"])
            log.info(f"Resuming after step {self.position.step:,}.")
        self.writes = ranks.index() == 0
        self.board = reporting.TensorBoard(folder, self.position.step) if settings.tensorboard and self.writes else None
        self.validation: tuple[Detections, Scores] | None = None
        self._saved_at = time.time()

    def run(self) -> TrainResult:
        reporting.log_plan(self.plan, self.folder)
        position = self.position
        with closing(self.loader), noted_signals() as signals, progress_bar("Training") as show:
            if self.settings.time:
                self.ending.rehearse(TorchNetwork(self._scored_model(), self.plan.device))
            self.length.start(position)
            while position.work < 1:
                moment = self._train_batch()
                show(position.work)
                epoch_ended = position.step % self.plan.batches == 0 or position.work == 1
                if epoch_ended:
                    self._end_epoch(moment)
                unsaved = time.time() - self._saved_at
                due = unsaved > (self.ending.saving_seconds / SAVING_SHARE if epoch_ended else LONGEST_UNSAVED)
                if ranks.count() > 1 and position.step % CHECK_EVERY and not epoch_ended:
                    continue  # ranks must agree to stop, and asking costs time
                stop = max(ranks.gather(max(signals, default=0)))
                if position.work == 1 or stop or ranks.gather(due)[0]:
                    self._save()
                    if stop and position.work < 1:
                        message = f"Stopped and saved after step {position.step:,}. {how_to_continue(self.folder)}"
                        raise StoppedError(message, stop)
            if not self.validation:
                self._validate()
            result = ranks.on_first(self._finish)
        if signals:  # too late to stop this run, but whatever was to follow it must not start
            raise StoppedError(f"Stopped, but the run in {self.folder} had finished.", signals[0])
        return result

    def _train_batch(self) -> Moment:
        position, settings, device = self.position, self.settings, self.plan.device
        began, waited = time.perf_counter(), self.loader.waited
        moment = moment_at(self.length.progress(position), self.length.epochs(position), settings, self.plan.phases)
        batch = self.loader.batch(position.step, moment.size, mosaic=moment.mosaic, rows=ranks.mine())
        position.pending = (position.pending + 1) * (position.pending + 1 < moment.accumulate)
        numbers = upload(np.array(moment.numbers, np.float32), device)
        with torch_seeded(settings.seed, "step", position.step):  # for blocks that draw numbers, such as dropout
            self.run_step(batch.images, batch.targets, numbers, position.pending == 0)
        self.checksum.mul_(31).add_(_checksum(batch))
        if (position.step + 1) % CHECK_EVERY == 0 or (position.step + 1) % self.plan.batches == 0:
            self._refuse_divergence(self.step.skipped_in_a_row.item() >= MOST_SKIPPED_IN_A_ROW)

        took, waited = time.perf_counter() - began, self.loader.waited - waited
        position.training_seconds += took
        position.waiting_seconds += waited
        self.ending.step_seconds.append(took)
        if position.step == 0 and settings.plots and self.writes:
            reporting.plot_batch(self.folder / "batch.jpg", batch, self.loader.dataset.classes)
        self.length.advance(position, reserve=self.ending.seconds())
        return moment

    def _end_epoch(self, moment: Moment) -> None:
        position, settings = self.position, self.settings
        epoch, finished = math.ceil(position.step / self.plan.batches), position.work == 1
        *sums, count = ranks.mean(self.step.loss_sums).tolist()
        self.step.loss_sums.zero_()
        self._refuse_divergence(finished and self.step.skipped.item() > self.step.updates.item())
        affordable = not settings.time or self.length.budget - position.seconds > 3 * self.ending.seconds()
        due = finished or (epoch % int(settings.val_every) == 0 and ranks.gather(affordable)[0])
        metrics = self._validate(None if finished else moment.size).metrics if due else {}

        before = position.history[-1] if position.history else {"step": 0, "training_seconds": 0, "waiting_seconds": 0}
        took = position.training_seconds - before["training_seconds"]
        row: reporting.Row = {"epoch": epoch, "step": position.step, "imgsz": moment.size, "lr": moment.numbers.rate}
        terms = zip(self.step.objective.terms, sums, strict=True)
        row |= {f"loss/{term}": total / count if count else None for term, total in terms}
        row |= {"AP": metrics.get("AP"), "AP50": metrics.get("AP50"), "skipped_steps": int(self.step.skipped)}
        row["images_per_second"] = (position.step - before["step"]) * int(settings.batch) / took
        row["waiting_share"] = (position.waiting_seconds - before["waiting_seconds"]) / took
        row |= {"training_seconds": position.training_seconds, "waiting_seconds": position.waiting_seconds}
        position.history.append(row)

        reporting.log_epoch(row, math.ceil(self.length.steps / self.plan.batches), self.length.seconds_left(position))
        ranks.on_first(lambda: reporting.write_history(self.folder / "metrics.csv", position.history))
        if self.board:
            self.board.add(row)

    def _validate(self, size: int | None = None) -> Scores:
        """At `size`, if that is being trained: weights that have only seen small images can score 0 at `imgsz`."""
        began, model, validator = time.time(), self._scored_model(), self.validator
        if size and size < validator.imgsz:
            early = Validator(validator.dataset, size, workers=validator.workers)
            return score(validator.truth, early.detections(TorchNetwork(model, self.plan.device)))
        detections = validator.detections(TorchNetwork(model, self.plan.device))
        scores = score(validator.truth, detections)
        self.validation = detections, scores
        if (ap := scores.metrics["AP"] or 0.0) >= self.position.best_ap:
            self.position.best_ap = ap
            ranks.on_first(lambda: save_weights(self.folder / BEST, model))
        self.ending.validation_seconds = time.time() - began
        return scores

    def _scored_model(self) -> Detector:
        """The model with the weights that count: their moving average, if there is one."""
        model = copy.deepcopy(self.plan.model)
        model.load_state_dict(self.model.state_dict() | self.step.flat.views(self.step.average))
        return model

    def _save(self) -> None:
        def write() -> None:
            save_weights(self.folder / LAST, self._scored_model())
            run_folder.save_state(self.folder, self.step.state() | {"checksum": self.checksum}, self.position)

        began = time.time()
        ranks.on_first(write)
        self._saved_at = time.time()
        self.ending.saving_seconds = self._saved_at - began

    def _finish(self) -> TrainResult:
        """The result is written last: a folder that has it is complete."""
        assert self.validation
        position, settings, (detections, scores) = self.position, self.settings, self.validation
        truth, image_path = self.validator.truth, self.validator.dataset.path
        write_evaluation(self.folder, truth, detections, image_path=image_path, plots=settings.plots)
        if settings.plots:
            reporting.plot_history(self.folder / "curves.png", position.history)
        result = TrainResult(
            **vars(scores),
            weights=self.folder / LAST,
            images_per_second=position.step * int(settings.batch) / position.training_seconds,
            seconds=time.time() - self.length.started,
            waiting_share=position.waiting_seconds / position.training_seconds,
            steps=position.step,
            skipped_steps=int(self.step.skipped),
            data_counts=self.plan.data.counts,
            initial_weights=self.plan.identity["initial weights"],
            batches=f"{int(self.checksum) % 2**64:016x}",
        )
        write_json(self.folder / RESULT, result)
        if settings.time and (result.seconds > self.length.budget or result.steps == 1):
            log.warning(
                f"--time {settings.time} was too short: the run took {result.seconds:,.0f} s, "
                f"{position.training_seconds:,.0f} of them training. Give more time, or a smaller --imgsz."
            )
        return result

    def _refuse_divergence(self, diverged: bool) -> None:
        if diverged:
            raise DivergedError(
                f"Training diverged by step {self.position.step + 1:,}: {int(self.step.skipped)} updates had "
                "non-finite gradients and were skipped. Lower --lr, or try --amp off or another activation."
            )


def _checksum(batch: Batch) -> Tensor:
    return batch.targets.long().sum() + batch.images[:, :, ::29, ::29].mul(16).long().sum()

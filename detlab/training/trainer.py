"""The training loop: step, validate, log, save and stop."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import torch

from detlab.data.loader import Batch
from detlab.training import run_folder
from detlab.training.batches import checksum, make_loader
from detlab.training.budget import Clock, make_budget
from detlab.training.callbacks import Callbacks, LiveRun
from detlab.training.checkpoints import Checkpointer, TrainState, load_checkpoint
from detlab.training.cuda_graph import GraphedStep
from detlab.training.interrupts import how_to_continue, noted_signals
from detlab.training.loggers import Row, make_loggers
from detlab.training.memory import explained_out_of_memory, may_run_out_of_memory
from detlab.training.patience import hurry_if_stalled
from detlab.training.plan import Plan
from detlab.training.resolve import lost_boxes
from detlab.training.results import LAST, RESULT, TrainResult, read_result
from detlab.training.schedule import ScheduledStep, schedule_at
from detlab.training.step import ObjectiveFactory, TrainStep
from detlab.training.validation import Validation
from detlab.utils import ranks
from detlab.utils.console import log, progress_bar
from detlab.utils.devices import cudnn_benchmark, upload, working_on
from detlab.utils.errors import DivergedError, StoppedError
from detlab.utils.files import write_json
from detlab.utils.seeding import torch_seeded

CHECK_EVERY = 20  # steps between looks at the device, and between the ranks' votes on stopping
MOST_SKIPPED_IN_A_ROW = 30


def fit(
    plan: Plan,
    folder: Path,
    *,
    resume: bool = False,
    started: float | None = None,
    objective: ObjectiveFactory | None = None,
    callbacks: Sequence[object] = (),
    clock: Clock = time.time,
) -> TrainResult:
    """Train as planned, in `folder`. A time budget counts from `started`. `objective` replaces the detection loss."""
    started = started or clock()
    with run_folder.opened(folder, plan, resume=resume), working_on(plan.device, plan.settings.threads):
        if result := ranks.on_first(lambda: read_result(folder)):
            log.info(f"The run in {folder} has already finished.")
            return result
        with explained_out_of_memory():
            return Trainer(plan, folder, started, objective, clock).run(callbacks)


class Trainer:
    def __init__(
        self,
        plan: Plan,
        folder: Path,
        started: float,
        objective: ObjectiveFactory | None = None,
        clock: Clock = time.time,
    ) -> None:
        self.plan, self.folder, self.clock = plan, folder, clock
        self.settings = settings = plan.settings
        self.on_gpu = plan.device.type == "cuda"
        self.loader = make_loader(plan)
        self.step = TrainStep(plan.model, settings, plan.device, objective)
        graphed = self.on_gpu and settings.capture and ranks.count() == 1
        self.step_fn = GraphedStep(self.step) if graphed else self.step

        self.state = TrainState()
        self.checksum = torch.zeros((), dtype=torch.long, device=plan.device)  # of all batches so far
        if checkpoint := ranks.on_first(lambda: load_checkpoint(folder)):
            tensors, self.state = checkpoint
            self.step.load_state_dict(tensors)
            self.checksum.copy_(tensors["checksum"])
            log.info(f"Resuming after step {self.state.step:,}.")
        self.validation = Validation(plan, self.step, self.state, folder)
        self.budget = make_budget(plan, self.state, started, clock)
        self.checkpointer = Checkpointer(folder, clock)
        self.data_counts = dict(plan.data.counts)

    def run(self, callbacks: Sequence[object] = ()) -> TrainResult:
        state = self.state
        live = LiveRun(self.folder, self.settings, state.history, self.validation.model)
        self.callbacks = Callbacks(
            live, make_loggers(self.plan, self.folder, state, self.budget.seconds_left), callbacks
        )
        if (lost := lost_boxes(self.settings, self.loader.dataset)).count:
            self.data_counts["too_small_boxes"] = lost.count
            log.warning(lost.message)
        with (
            closing(self.loader),
            noted_signals() as signals,
            closing(self.callbacks),
            progress_bar("Training") as show,
        ):
            self.callbacks.tell("on_start", live)
            if (
                self.on_gpu
                and not state.finished
                and any(ranks.gather(may_run_out_of_memory(self.plan.model, self.settings)))
            ):
                self._try_full_size()
            self.budget.start(self.validation.validator, self.validation.network)
            while not state.finished:
                scheduled = self._train_step()
                show(state.work)
                epoch_ended = state.finished or state.step % self.settings.batches_per_epoch == 0
                if epoch_ended:
                    self._end_epoch(scheduled)
                elif ranks.count() > 1 and state.step % CHECK_EVERY:
                    continue  # ranks must agree to stop, and asking costs time

                signal = max(ranks.gather(max(signals, default=0)))
                if state.finished or signal or self.checkpointer.due(epoch_ended):
                    self._save_checkpoint()
                if signal and not state.finished:
                    advice = how_to_continue(self.folder, self.plan.command)
                    raise StoppedError(f"Stopped and saved after step {state.step:,}. {advice}", signal)
            self.callbacks.tell("on_end", result := self._finish())
        if signals:  # too late to stop this run, but whatever was to follow it must not start
            raise StoppedError(f"Stopped, but the run in {self.folder} had finished.", signals[0])
        return result

    def train_on_batch(self, index: int, scheduled: ScheduledStep, update: bool = True) -> Batch:
        """Make the batch of step `index`, run the step on it, and return it."""
        device = self.plan.device
        batch = self.loader.batch(index, scheduled.imgsz, mosaic=scheduled.mosaic)
        hyperparameters = upload(np.array(scheduled.hyperparameters, np.float32), device)
        # Blocks such as dropout draw numbers. Timing cuDNN's kernels repays in the same long runs as compiling does.
        with torch_seeded(self.settings.seed, "step", index, gpu=device.index), cudnn_benchmark(self.settings.compile):
            self.step_fn(batch.images, batch.targets, hyperparameters, update)
        return batch

    def _train_step(self) -> ScheduledStep:
        """Take the next step as the schedule prescribes, and count it."""
        state, began, waited = self.state, self.clock(), self.loader.waited
        scheduled = schedule_at(self._progress(), self.budget.epochs(), self.settings, self.plan.phases)
        update = state.pending + 1 >= scheduled.accumulate  # until then, gradients accumulate
        state.pending = 0 if update else state.pending + 1
        batch = self.train_on_batch(state.step, scheduled, update)
        self.checksum.mul_(31).add_(checksum(batch))
        if (state.step + 1) % CHECK_EVERY == 0 or (state.step + 1) % self.settings.batches_per_epoch == 0:
            self._refuse_divergence(self.step.skipped_in_a_row.item() >= MOST_SKIPPED_IN_A_ROW)

        took = self.clock() - began
        state.training_seconds += took
        state.waiting_seconds += self.loader.waited - waited
        if state.step == 0:
            self.callbacks.tell("on_first_batch", batch)
        self.budget.advance(took)
        self.validation.imgsz = self.settings.imgsz if state.finished else scheduled.imgsz
        return scheduled

    def _end_epoch(self, scheduled: ScheduledStep) -> None:
        state, settings = self.state, self.settings
        epoch = math.ceil(state.step / settings.batches_per_epoch)
        *loss_sums, count = ranks.mean(self.step.loss_sums).tolist()
        self.step.loss_sums.zero_()
        self._refuse_divergence(state.finished and self.step.skipped.item() > self.step.updates.item())
        due = state.finished or (epoch % settings.val_every == 0 and self.budget.affords_validation())
        validated = self._validate() if due else dict.fromkeys(("AP", "AP50", "validation_loss"))

        before = state.history[-1] if state.history else {"step": 0, "training_seconds": 0, "waiting_seconds": 0}
        took = state.training_seconds - before["training_seconds"]
        losses = zip(self.step.objective.terms, loss_sums, strict=True)
        row: Row = {
            "epoch": epoch,
            "step": state.step,
            "imgsz": scheduled.imgsz,
            "lr": scheduled.hyperparameters.lr,
            **{f"loss/{term}": total / count if count else None for term, total in losses},
            **validated,
            "skipped_steps": int(self.step.skipped),
            "images_per_second": (state.step - before["step"]) * settings.batch / took,
            "waiting_share": (state.waiting_seconds - before["waiting_seconds"]) / took,
            "training_seconds": state.training_seconds,
            "waiting_seconds": state.waiting_seconds,
        }
        state.history.append(row)
        self.callbacks.tell("on_epoch", row)
        if ranks.broadcast(self.callbacks.run.stopping) and not state.finished:
            log.info(f"A callback ends the run after epoch {epoch}. It is scored at {settings.imgsz} px.")
            state.work, self.validation.imgsz = 1.0, settings.imgsz
            row |= self._validate()
        hurry_if_stalled(self.plan, state, self._progress(), self.budget.epochs())

    def _progress(self) -> float:
        return max(self.budget.progress(), self.state.hurried(self.state.step + 0.5))

    def _validate(self) -> Row:
        began, scores, loss = self.clock(), self.validation.run(), self.validation.loss()
        if self.validation.imgsz == self.settings.imgsz:
            self.budget.validation_seconds = self.clock() - began
        return {"AP": scores.mAP, "AP50": scores.mAP50, "validation_loss": loss}

    def _save_checkpoint(self) -> None:
        self.checkpointer.save(self.validation.model, self.step.state_dict() | {"checksum": self.checksum}, self.state)
        self.budget.checkpoint_seconds = self.checkpointer.seconds

    def _finish(self) -> TrainResult:
        """Write the evaluation, the plots and last of all the result: a folder that has the result is complete."""
        state, scores = self.state, self.validation.finish()
        self.callbacks.tell("on_last_epoch")

        def write() -> TrainResult:
            result = TrainResult(
                **vars(scores),
                weights=self.folder / LAST,
                images_per_second=state.step * self.settings.batch / state.training_seconds,
                seconds=self.budget.finish(),
                waiting_share=state.waiting_seconds / state.training_seconds,
                steps=state.step,
                skipped_steps=int(self.step.skipped),
                data_counts=self.data_counts,
                initial_weights=self.plan.identity["initial weights"],
                batches=f"{int(self.checksum) % 2**64:016x}",
            )
            write_json(self.folder / RESULT, result)
            return result

        return ranks.on_first(write)

    def _try_full_size(self) -> None:
        """Take a step at the full image size, validate and undo both, so that a lack of memory shows at once."""
        saved = {name: tensor.cpu() for name, tensor in self.step.state_dict().items()}
        scheduled = schedule_at(0.5, 1, self.settings, self.plan.phases[-1:])._replace(mosaic=True)
        self.train_on_batch(self.state.step, scheduled)
        self.step.load_state_dict(saved)
        self.validation.validator.detections(self.validation.network())

    def _refuse_divergence(self, diverged: bool) -> None:
        if diverged:
            raise DivergedError(
                f"Training diverged by step {self.state.step + 1:,}: {int(self.step.skipped)} updates had "
                "non-finite gradients and were skipped. Lower --lr, or try --amp off or another activation."
            )

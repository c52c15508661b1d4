"""A run as people follow it: the terminal, `metrics.csv`, TensorBoard and pictures."""

import csv
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detlab.data.loader import Batch
from detlab.training.checkpoints import TrainState
from detlab.training.plan import Plan
from detlab.training.results import BATCH_PLOT, CURVES_PLOT, HISTORY, TrainResult
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import describe
from detlab.utils.drawing import Tile, colour, figure, save_sheet
from detlab.utils.files import write_bytes

if TYPE_CHECKING:
    from detlab.training.callbacks import LiveRun

Row = dict[str, Any]  # an epoch's figures, under the column names of `metrics.csv`
METRIC_LABELS = {"AP": "mAP50-95", "AP50": "mAP50"}


class Logger:
    """A callback of detlab's own. These are its events, in their order."""

    def on_start(self, run: "LiveRun") -> None: ...

    def on_first_batch(self, batch: Batch) -> None: ...

    def on_epoch(self, row: Row) -> None: ...

    def on_last_epoch(self) -> None:
        """Write what belongs in a complete folder, since the result is written next."""

    def on_end(self, result: TrainResult) -> None: ...

    def close(self) -> None:
        """Let go of what it holds, however the run has ended."""


def make_loggers(plan: Plan, folder: Path, state: TrainState, seconds_left: Callable[[], float]) -> list[Logger]:
    """Make the loggers that write the terminal's lines and the run's folder."""
    if ranks.index():
        return []
    loggers = [ConsoleLogger(plan, folder, seconds_left), CsvLogger(folder / HISTORY, state.history)]
    if plan.settings.plots:
        loggers.append(PlotLogger(folder, state.history, plan.data.splits["train"].classes))
    return loggers


class ConsoleLogger(Logger):
    def __init__(self, plan: Plan, folder: Path, seconds_left: Callable[[], float]) -> None:
        settings, spec = plan.settings, plan.model.spec
        self._epochs = "" if settings.time else str(math.ceil(settings.total_steps / settings.batches_per_epoch))
        self._seconds_left = seconds_left
        activations = ", ".join(dict.fromkeys(plan.model.site_activations().values()))
        devices = f"{ranks.count()} × {describe(plan.device)}" if ranks.count() > 1 else describe(plan.device)
        log.info(
            f"Training {spec.source} ({activations}) on {len(plan.data.splits['train']):,} images of {spec.classes} "
            f"{'class' if spec.classes == 1 else 'classes'}: batch {settings.batch}, {settings.optimizer} with "
            f"learning rate {settings.lr:g}, {devices}, {'fp32' if settings.amp == 'off' else settings.amp}. "
            f"Writing to {folder}"
        )
        if settings.compile:
            log.info("The first step at each image size compiles the model, which can take a minute or two.")

    def on_epoch(self, row: Row) -> None:
        epoch = f"{row['epoch']:>{len(self._epochs)}}/{self._epochs}" if self._epochs else row["epoch"]
        minutes, seconds = divmod(round(self._seconds_left()), 60)
        parts = [f"epoch {epoch}", f"{row['imgsz']} px"]
        parts += [f"{key.removeprefix('loss/')} {_shown(row[key], '.3f', '-')}" for key in row if "loss/" in key]
        parts += [f"{row['images_per_second']:,.0f} img/s", f"data wait {row['waiting_share']:.0%}"]
        parts += [f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]
        parts += [f"{label} {100 * row[key]:.1f}" for key, label in METRIC_LABELS.items() if row[key] is not None]
        log.info("  ".join(parts))


class CsvLogger(Logger):
    """Rewrites the file from the train state's `history`, so that it drops the epochs that a resumed run repeats."""

    def __init__(self, path: Path, history: list[Row]) -> None:
        self.path, self.history = path, history

    def on_epoch(self, row: Row) -> None:
        self.on_last_epoch()

    def on_last_epoch(self) -> None:
        text = io.StringIO()
        table = csv.DictWriter(text, list(self.history[-1]), lineterminator="\n")
        table.writeheader()
        table.writerows({key: _shown(value, ".10g", "") for key, value in each.items()} for each in self.history)
        write_bytes(self.path, text.getvalue().encode())


class TensorBoardLogger(Logger):
    def on_start(self, run: "LiveRun") -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder), purge_step=run.history[-1]["step"] + 1 if run.history else 1)

    def on_epoch(self, row: Row) -> None:
        for key, value in row.items():
            if value is not None:
                self._writer.add_scalar(METRIC_LABELS.get(key, key), value, row["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class PlotLogger(Logger):
    """Draws the first batch with its boxes, and in the end the curves."""

    def __init__(self, folder: Path, history: list[Row], classes: tuple[str, ...]) -> None:
        self.folder, self.history, self.classes = folder, history, classes

    def on_first_batch(self, batch: Batch) -> None:
        images = batch.images[:16].float().mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        targets = batch.targets[batch.targets[:, 4] > 0].cpu().numpy()
        tiles = []
        for index, image in enumerate(images):
            rows = targets[targets[:, 0] == index]
            labels = rows[:, 1].astype(int)
            tiles.append(Tile(image, rows[:, 2:], labels, [self.classes[label] for label in labels]))
        save_sheet(self.folder / BATCH_PLOT, tiles)

    def on_last_epoch(self) -> None:
        panels = {
            "Training loss": [key for key in self.history[0] if key.startswith("loss/")],
            "Validation loss": ["validation_loss"],
            "Validation (points)": list(METRIC_LABELS),
            "Learning rate": ["lr"],
            "Image size (pixels)": ["imgsz"],
            "Images a second": ["images_per_second"],
        }
        with figure(self.folder / CURVES_PLOT, (12, 5.5)) as drawing:
            for axes, (title, keys) in zip(drawing.subplots(2, 3, sharex=True).flat, panels.items(), strict=True):
                for index, key in enumerate(keys):
                    rows = [row for row in self.history if row.get(key) is not None]
                    values = np.array([row[key] for row in rows]) * (100 if key in METRIC_LABELS else 1)
                    style: Row = {"color": colour(index), "marker": "." if len(rows) < 60 else ""}
                    label = METRIC_LABELS.get(key, key.removeprefix("loss/"))
                    axes.plot([row["epoch"] for row in rows], values, label=label, **style)
                axes.set(title=title, ylim=(0, 1.08 * axes.get_ylim()[1]))
                axes.grid()
                axes.xaxis.get_major_locator().set_params(integer=True)
                if len(keys) > 1:
                    axes.legend()
            drawing.supxlabel("Epoch", size="medium")


def _shown(value: float | None, form: str, missing: str) -> str:
    return missing if value is None else format(value, form)

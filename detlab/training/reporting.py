"""A run as people follow it: a line and a row of `metrics.csv` for each epoch, TensorBoard, curves and a batch."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np

from detlab.data.loader import Batch
from detlab.training.plan import Plan
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import describe
from detlab.utils.drawing import Tile, colour, figure, save_sheet
from detlab.utils.files import write_bytes

Row = dict[str, Any]


def log_plan(plan: Plan, folder: Path) -> None:
    settings, spec = plan.settings, plan.model.spec
    activations = ", ".join(dict.fromkeys(plan.model.site_activations().values()))
    devices = f"{ranks.count()} × " * (ranks.count() > 1) + describe(plan.device)
    log.info(
        f"Training {spec.source} ({activations}) on {len(plan.data.splits['train']):,} images of {spec.classes} "
        f"classes: batch {settings.batch}, {settings.optimizer} at {settings.lr:g}, {devices}, "
        f"{'fp32' if settings.amp == 'off' else settings.amp}. Writing to {folder}"
    )


def log_epoch(row: Row, epochs: int | None, seconds_left: float) -> None:
    losses = "  ".join(f"{key.removeprefix('loss/')} {_shown(row[key], '.3f')}" for key in row if "loss/" in key)
    scores = f"  AP {100 * row['AP']:.1f}  AP50 {100 * row['AP50']:.1f}" if row["AP"] is not None else ""
    minutes, seconds = divmod(round(seconds_left), 60)
    log.info(
        f"epoch {row['epoch']:>{len(str(epochs))}}{f'/{epochs}' if epochs else ''}  {row['imgsz']} px  {losses}  "
        f"{row['images_per_second']:,.0f} img/s  data wait {row['waiting_share']:.0%}  "
        f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left{scores}"
    )


def write_history(path: Path, history: list[Row]) -> None:
    text = io.StringIO()
    table = csv.DictWriter(text, list(history[0]), lineterminator="\n")
    table.writeheader()
    table.writerows({key: _shown(value, ".10g", "") for key, value in row.items()} for row in history)
    write_bytes(path, text.getvalue().encode())


class TensorBoard:
    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder), purge_step=first_step + 1)

    def add(self, row: Row) -> None:
        for key, value in row.items():
            if value is not None:
                self._writer.add_scalar(key, value, row["step"])
        self._writer.flush()


def plot_history(path: Path, history: list[Row]) -> None:
    panels = {
        "Training loss": [key for key in history[0] if key.startswith("loss/")],
        "Validation (points)": ["AP", "AP50"],
        "Learning rate": ["lr"],
        "Image size (pixels)": ["imgsz"],
    }
    with figure(path, (9, 5.5)) as drawing:
        for axes, (title, keys) in zip(drawing.subplots(2, 2, sharex=True).flat, panels.items(), strict=True):
            for index, key in enumerate(keys):
                rows = [row for row in history if row[key] is not None]
                values = np.array([row[key] for row in rows]) * (100 if key.startswith("AP") else 1)
                style: Row = {"color": colour(index), "marker": "." if len(rows) < 60 else ""}
                axes.plot([row["epoch"] for row in rows], values, label=key.removeprefix("loss/"), **style)
            axes.set(title=title, ylim=(0, 1.08 * axes.get_ylim()[1]))
            axes.grid()
            axes.xaxis.get_major_locator().set_params(integer=True)
            if len(keys) > 1:
                axes.legend()
        drawing.supxlabel("Epoch", size="medium")


def plot_batch(path: Path, batch: Batch, classes: tuple[str, ...]) -> None:
    images = batch.images[:16].mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    targets = batch.targets[batch.targets[:, 4] > 0].cpu().numpy()
    tiles = []
    for index, image in enumerate(images):
        rows = targets[targets[:, 0] == index]
        labels = rows[:, 1].astype(int)
        tiles.append(Tile(image, rows[:, 2:], labels, [classes[label] for label in labels]))
    save_sheet(path, tiles)


def _shown(value: float | None, form: str, missing: str = "-") -> str:
    return missing if value is None else format(value, form)

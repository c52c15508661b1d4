"""The options of `train`, which `ablate` and `swap` also take. One that is not given leaves the setting alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter


@Parameter(name="*", group="Training")
@dataclass(frozen=True)
class TrainOptions:
    data: Path | None = None
    """A dataset folder or a dataset YAML: YOLO, COCO or Pascal VOC."""
    model: Annotated[str | None, Parameter(alias="--cfg")] = None
    """A shipped name (yolov8n, the default) or a model YAML."""
    scale: str | None = None
    """The model's scale, where its name does not say."""
    act: str | None = None
    """The activation: hardswish, 'leaky_relu(0.2)', or a list such as silu,backbone=relu."""
    weights: str | None = None
    """Weights to start from: ours, or a YOLOv5 or Ultralytics .pt."""
    recipe: str | None = None
    """fast (the default), reference, yolo26, or a YAML of settings."""
    epochs: int | None = None
    """Passes over the training images (100)."""
    time: str | None = None
    """In place of --epochs, a budget by the clock: 90s, 10m, 2h."""
    imgsz: Annotated[int | None, Parameter(alias=("--img", "--img-size"))] = None
    """The long side of an image (that of --weights, or 640)."""
    batch: Annotated[str | None, Parameter(alias="--batch-size")] = None
    """Images in a batch (16), or auto."""
    lr: float | None = None
    """The peak learning rate (by the optimiser and the run's length)."""
    seed: int | None = None
    """Decides the initial weights and every batch (0)."""
    device: str | None = None
    """cpu, cuda, a GPU's number, or several as in 0,1 (a GPU if there is one)."""
    amp: str | None = None
    """bf16, fp16 or off (bf16 where the hardware has it, else fp16 on a GPU and off on a CPU)."""
    workers: int | None = None
    """Threads that decode images. It never changes a result."""
    skip_bad: bool = False
    """Leave out images with faulty labels, where they would stop the run."""
    config: Path | None = None
    """A YAML of settings, such as a run's config.yaml. Options win over it."""
    set: tuple[str, ...] = ()
    """Any setting, as in --set augment.mosaic=0.5. May be repeated."""

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, "", ()) and value is not False}


TRAIN_OPTIONS = TrainOptions()

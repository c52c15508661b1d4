"""Every setting of a training run. The defaults are the `fast` recipe; another recipe is a file of changes to them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from detlab.cfg.loss import Loss
from detlab.cfg.schema import Schema
from detlab.cfg.units import Duration, Span

Auto = Literal["auto"]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
ImageSize = Annotated[int, Field(ge=32, le=8192)]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, int | Path) else value)]
Words = Annotated[
    tuple[Text, ...], BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)
]


def _names(value: object) -> list[str]:
    """Read a list of names, in which commas also separate them."""
    items = value if isinstance(value, list | tuple) else [value or ""]
    return " ".join(map(str, items)).lower().replace(",", " ").split()


LoggerNames = Annotated[
    tuple[Literal["csv", "tensorboard", "mlflow", "wandb"], ...],
    BeforeValidator(_names),
]
Precision = Annotated[
    Literal["auto", "bf16", "fp16", "off"],
    BeforeValidator(lambda value: {"true": "auto", "false": "off", "fp32": "off"}.get(str(value).lower(), value)),
]


class Augment(Schema):
    mosaic: Fraction = 1.0
    """The chance that a sample is four images around one point."""
    mixup: Fraction = 0.0
    """The chance that a sample is blended with a second one."""
    close_mosaic: Span = "20%"
    """The end of the run that has neither mosaic nor MixUp."""
    scale: BelowOne | Auto = "auto"
    """Zoom by 1 ± this. `auto` is up to 0.5, and less in a short run."""
    translate: Fraction = 0.1
    """Shift by ± this share of the side."""
    degrees: float = Field(default=0.0, ge=0, le=180)
    """Rotate by ± this."""
    shear: float = Field(default=0.0, ge=0, lt=45)
    """Shear by ± this many degrees."""
    flip_horizontal: Fraction | Auto = "auto"
    """The chance of swapping left and right. `auto` is 0.5, or 0 if flipping would make labels wrong."""
    flip_vertical: Fraction = 0.0
    """The chance of swapping top and bottom."""
    hue: Fraction = 0.015
    """Turn the hue by ± this share of the circle."""
    saturation: Fraction | Auto = "auto"
    """Multiply the saturation by 1 ± this. `auto` is up to 0.7."""
    value: Fraction | Auto = "auto"
    """Multiply the brightness by 1 ± this. `auto` is up to 0.4."""
    albumentations: tuple[dict[str, Any], ...] = ()
    """Transforms for each source image, as in `[{Blur: {p: 0.1}}]`."""

    def at_strength(self, strength: float = 1) -> Self:
        """Replace each `auto` by its usual amount, of which the zoom and the colour changes take this share."""
        full = {"scale": 0.5, "saturation": 0.7, "value": 0.4}
        chosen = {name: round(amount * strength, 3) for name, amount in full.items()} | {"flip_horizontal": 0.5}
        return self.model_copy(update={name: value for name, value in chosen.items() if getattr(self, name) == "auto"})


class Settings(Schema):
    data: Path
    """A dataset folder or a dataset YAML."""
    model: Text | None = None
    """A shipped name or a model YAML. Without it: the network in `weights`, or else yolov8n."""
    scale: str | None = None
    """One of the model's scales, where its name does not say."""
    act: str | None = None
    """Activations, as in `hardswish` or `silu,backbone=relu`. Without it: the model's own."""
    weights: Path | None = None
    """Weights to start from: detlab's, or a YOLOv5 or Ultralytics `.pt`."""
    freeze: Words = ()
    """Regions, layer names or patterns that do not learn. Their BatchNorm statistics stay as they are."""
    skip_bad: bool = False
    """Leave out images with faulty labels, where they would stop the run."""
    allow_overlap: bool = False
    """Go on although the training and validation images are the same."""

    recipe: Text = "fast"
    """`fast`, `reference`, `yolo26`, or a YAML file of settings."""
    epochs: PositiveInt | None = None
    """Passes over the training images: 100, unless `steps` or `time` sets the length."""
    steps: PositiveInt | None = None
    """The length of the run in batches."""
    time: Duration | None = None
    """A time budget for the whole command, such as 90s, 10m or 2h."""
    patience: NonNegativeInt = 0
    """After this many epochs with no better mAP50-95, hurry through the rest of the schedule. With 0, never."""
    imgsz: ImageSize | Auto = "auto"
    """The long side of an image: that of `weights`, or else 640, or 320 for tiles of small objects."""
    tile: NonNegativeInt | Auto = "auto"
    """Train on crops with this side, in the images' own pixels. `auto` does so for small objects, and 0 never."""
    batch: BatchSize | Auto = 16
    """Images in a batch, over all ranks. `auto` picks a size that fits the device."""
    seed: NonNegativeInt = 0
    """Decides the initial weights and every batch."""

    optimizer: Annotated[str, AfterValidator(str.lower)] = "muon"
    """`muon`, `adamw`, `sgd`, `musgd`, or a registered one."""
    lr: PositiveFloat | Auto = "auto"
    """The peak learning rate. `auto` depends on the optimizer and the length of the run."""
    pretrained_lr: PositiveFloat | Auto = "auto"
    """The share of the learning rate that a pretrained backbone and neck take. `auto` is small, and 1 without them."""
    freeze_bn: bool | Auto = "auto"
    """Keep the BatchNorm statistics of a pretrained backbone, neck and box branch. `auto` does so where it can."""
    adamw_ratio: PositiveFloat = 0.2
    """`muon` trains what is not a hidden weight with AdamW, at this share of the learning rate."""
    momentum: BelowOne | Auto = "auto"
    """Nesterov momentum, and AdamW's first beta. `auto` is 0.9, and down to 0.8 in a short run."""
    weight_decay: NonNegativeFloat | Auto = "auto"
    """Of convolutions and linear layers only. `auto` depends on the optimizer."""
    clip: PositiveFloat = 10.0
    """The largest norm of the gradient."""
    nominal_batch: BatchSize | None = None
    """Add up gradients until an update has about this many images."""
    warmup: Span = "5%"
    """The start of the run, over which the learning rate rises from zero."""
    warmup_momentum: BelowOne | None = None
    """Where the momentum starts."""
    warmup_bias_lr: NonNegativeFloat = 0.0
    """Where the learning rate of biases starts."""
    hold: Span = "30%"
    """The start of the run, before the learning rate begins to fall."""
    decay: Literal["linear", "cosine"] = "linear"
    """How the learning rate falls."""
    final_lr: Fraction = 0.0
    """Where the learning rate ends, as a share of `lr`."""
    ema: BelowOne = 0.0
    """The decay of the exponential moving average (EMA) of the weights. With 0 there is none."""
    bn_momentum: float = Field(default=0.1, gt=0, le=1)
    """The share of each batch in BatchNorm's running statistics."""
    sync_bn: bool = False
    """With several ranks, normalise by the whole batch, and not by each rank's part of it."""
    progressive: tuple[tuple[Fraction, Fraction], ...] = ((0.4, 0.5), (0.75, 0.7))
    """Pairs of (until this share of the run, train at this share of `imgsz`). Small objects raise the sizes."""
    priors: bool = True
    """Start a new head from the data's box sizes and class frequencies."""
    balance: Fraction | Auto = "auto"
    """How much more often images of rare classes are drawn: from 0, as often as others, to 1."""
    augment: Augment = Augment()
    loss: Loss = Loss()

    device: Text = "auto"
    """`cpu`, `cuda`, a GPU's number, or several, as in `0,1`. `auto` takes a GPU where there is one."""
    amp: Precision = "auto"
    """`bf16`, `fp16` or `off`. `auto` is bf16 where the hardware has it, else fp16 on a GPU and off on a CPU."""
    capture: bool = True
    """Run the step as a CUDA graph on a GPU."""
    compile: bool | Auto = "auto"
    """Compile the augmentation, the model and the loss. `auto` does so on a GPU, in a run long enough to repay it."""
    decoder: Literal["auto", "cpu", "gpu"] = "auto"
    """Where JPEG files are decoded. `auto` takes an A100 or later, for data that does not fit its memory."""
    threads: PositiveInt | Auto = "auto"
    """CPU threads for tensor operations. `auto` counts the free cores. It changes rounding, so it is recorded."""
    workers: NonNegativeInt | Auto = "auto"
    """Threads that decode images. It never changes a result."""
    val_every: PositiveInt | Auto = "auto"
    """Epochs between validations. `auto` keeps them to about a twentieth of the work."""
    plots: bool = True
    """Draw the curves and the sample pictures, and write the report."""
    logger: LoggerNames = ()
    """Also log to any of `tensorboard`, `mlflow` and `wandb`, with commas between them."""
    tensorboard: bool = False
    """The same as naming `tensorboard` in `logger`."""

    @property
    def loggers(self) -> list[str]:
        """The libraries to log to. Every run writes its CSV file."""
        return sorted({*self.logger, *(["tensorboard"] if self.tensorboard else [])} - {"csv"})

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [name for name in LENGTHS if getattr(self, name) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the length of the run. Give one of them.")
        return self


class ResolvedSettings(Settings):
    """The settings of a planned run: no `auto` is left, and its length is known."""

    imgsz: int
    tile: int
    balance: float
    batch: int
    lr: float
    pretrained_lr: float
    freeze_bn: bool
    momentum: float
    weight_decay: float
    amp: Literal["bf16", "fp16", "off"]
    compile: bool
    decoder: Literal["cpu", "gpu"]
    threads: int
    workers: int
    val_every: int
    batches_per_epoch: int = Field(exclude=True)
    total_steps: int = Field(exclude=True)
    """Under a time budget, this is only a rough guess."""


LENGTHS = ("epochs", "steps", "time")
# These may change on resuming.
INCIDENTAL = ("device", "capture", "compile", "decoder", "threads", "workers", "plots", "logger", "tensorboard")

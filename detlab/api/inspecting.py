"""What `detlab model` shows: a model's summary, and its cost on a target."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from detlab.models.catalogue import WEIGHT_SUFFIXES, load_spec
from detlab.models.detector import Detector
from detlab.models.plugins import load_plugins
from detlab.models.summary import Summary, inspect_model
from detlab.models.transfer import transfer
from detlab.models.weights import load_weights
from detlab.utils.errors import DetlabError
from detlab.utils.remote_files import local_file

if TYPE_CHECKING:
    from detlab.deploy.pricing import TargetCost


@dataclass(frozen=True)
class ModelReport(Summary):
    cost: "TargetCost | None" = None


def describe_model(
    model: str | Path,
    *,
    scale: str | None = None,
    act: str | None = None,
    nc: int | None = None,
    imgsz: int | None = None,
    target: str | None = None,
    int8: bool = False,
    save: Path | None = None,
) -> ModelReport:
    """Summarise a shipped name, a model YAML or a checkpoint, with the options of `detlab model`."""
    if int8 and not target:
        raise DetlabError("--int8 says how the model is priced on a target. Add --target, or leave it out.")
    load_plugins()
    file = local_file(model)
    trained = load_weights(file) if target and file.suffix.lower() in WEIGHT_SUFFIXES else None
    if imgsz is None:
        imgsz = (trained and trained.imgsz) or 640
    summary = inspect_model(model, scale=scale, act=act, nc=nc, imgsz=imgsz, save=save)
    if not target:
        return ModelReport(**vars(summary))
    from detlab.deploy.pricing import costs_on
    from detlab.deploy.targets import find_target

    spec = trained.spec if trained else load_spec(model, scale)
    priced = Detector(spec.changed(act=act, classes=nc).without_downloads())
    if trained:  # an NPU compresses the weights, so their values count
        transfer(trained, priced)
    (cost,) = costs_on(find_target(target, int8=int8), {"model": priced}, summary.imgsz).values()
    return ModelReport(**vars(summary), cost=cost)

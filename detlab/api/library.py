"""`detlab.prepare` and `detlab.save`, for a training loop of one's own."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from detlab.cfg.loader import gather_options, load_settings
from detlab.data.loader import Batch
from detlab.evaluation.inference import TorchNetwork
from detlab.evaluation.scores import Scores
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator
from detlab.models.detector import Detector
from detlab.models.losses.targets import Targets
from detlab.models.plugins import load_plugins
from detlab.models.weights import save_weights
from detlab.training.batches import make_loader
from detlab.training.objective import ModelLoss
from detlab.training.plan import Plan, make_plan
from detlab.training.schedule import schedule_at
from detlab.training.step import for_training
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute


class TrainingParts:
    """What a training loop needs besides an optimizer: the model on its device, its batches, loss and evaluation."""

    def __init__(self, plan: Plan) -> None:
        self.settings, self.device = plan.settings, plan.device
        self.model = for_training(plan.model, plan.settings, plan.device)
        self.epochs = math.ceil(plan.settings.total_steps / plan.settings.batches_per_epoch)
        self.progress = 0.0  # the share of the planned steps before the latest batch
        self._phases, self._loader = plan.phases, make_loader(plan)
        self._loss = ModelLoss(self.model, plan.settings.loss)
        self._validator = Validator(plan.data.splits["val"], plan.settings.imgsz, workers=plan.settings.workers)

    def batches(self, epoch: int) -> Iterator[Batch]:
        """Yield the augmented batches of an epoch, which counts from 0. They depend on the seed and the epoch alone."""
        if not 0 <= epoch < self.epochs:
            raise DetlabError(f"There is no epoch {epoch} among the {self.epochs} planned. Give `prepare` more epochs.")
        count, total = self.settings.batches_per_epoch, self.settings.total_steps
        for step in range(epoch * count, min((epoch + 1) * count, total)):
            self.progress = (step + 0.5) / total
            scheduled = schedule_at(self.progress, total / count, self.settings, self._phases)
            yield self._loader.batch(step, scheduled.imgsz, mosaic=scheduled.mosaic)

    def loss(self, predictions: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the terms of the loss of an average image, by their names."""
        progress = batch.targets.new_full((), self.progress)
        return self._loss.by_name(predictions, Targets.from_rows(batch.targets), progress, batch.images)

    def evaluate(self, model: nn.Module) -> Scores:
        """Score a model on the validation images, as `detlab.val` would. The model stays as it is."""
        return score(self._validator.truth, self._validator.detections(TorchNetwork(_detector(model), self.device)))


def prepare(
    *, config: str | Path | None = None, set: Mapping[str, Any] | Iterable[str] = (), **options: Any
) -> TrainingParts:
    """Read the data and build the model as `detlab.train` does from the same options, but train and write nothing.

    Unless the options say otherwise, all batches are in fp32 and at the full image size.
    """
    load_plugins()
    given = gather_options(options, set, Path(config) if config else None)
    return TrainingParts(make_plan(load_settings({"progressive": (), "amp": "off", "compile": False} | given)))


def save(model: nn.Module, path: str | Path) -> Path:
    """Write a model as a weights file, with its network, activations and class names, and return the file's path."""
    detector, file = _detector(model), absolute(path)
    if file.suffix.lower() != ".safetensors":
        raise DetlabError(f"{path}: detlab writes weights as safetensors. End the name with .safetensors.")
    ours, described = (
        {name: tensor.shape for name, tensor in each.state_dict().items()}
        for each in (detector, Detector(detector.spec.without_downloads()))
    )
    if changed := sorted(ours.items() ^ described.items()):
        raise DetlabError(
            f"{path}: the model could not be loaded again, since {changed[0][0]} is not as {detector.spec.source} "
            "describes it. Save it before fusing it, and make changes of its layers in its model file."
        )
    save_weights(file, detector)
    return file


def _detector(model: object) -> Detector:
    """Return the detector itself, from inside any wrapper such as `torch.compile`'s or `AveragedModel`."""
    found = [each for each in model.modules() if isinstance(each, Detector)] if isinstance(model, nn.Module) else []
    if len(found) != 1:
        raise DetlabError(f"Give one detector, such as `detlab.load` returns, and not a {type(model).__name__}.")
    return found[0]

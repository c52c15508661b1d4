"""Validation during a run: which weights are scored, at which size, and which are kept as the best."""

import copy
from pathlib import Path
from statistics import fmean

from detlab.data.dataset import Dataset
from detlab.evaluation.inference import TorchNetwork
from detlab.evaluation.operating_point import Sweep
from detlab.evaluation.records import Detections
from detlab.evaluation.scores import Scores
from detlab.evaluation.scoring import score, write_evaluation
from detlab.evaluation.validator import Validator
from detlab.models.detector import Detector
from detlab.models.weights import save_weights
from detlab.training.checkpoints import TrainState
from detlab.training.objective import DetectionObjective
from detlab.training.plan import Plan
from detlab.training.results import BEST, LAST
from detlab.training.step import TrainStep
from detlab.training.validation_loss import image_losses
from detlab.utils import ranks


def loss_images(dataset: Dataset) -> int:
    """Return how many of the validation images give the loss that a run logs."""
    return min(max(len(dataset) // 12, 6), 128, len(dataset))


class Validation:
    """Scores the EMA's weights at the size being trained, since at a larger one they can still score 0."""

    def __init__(self, plan: Plan, step: TrainStep, state: TrainState, folder: Path) -> None:
        self.plan, self.step, self.state, self.folder = plan, step, state, folder
        self.imgsz = plan.settings.imgsz  # the trainer keeps this at the size of its latest step
        self.validator = Validator(plan.data.splits["val"], self.imgsz, workers=plan.settings.workers, keep=True)
        self._latest: tuple[int, Detections] | None = None  # the step and the detections, at the full size

    def model(self) -> Detector:
        """Return the weights to store. If they have just been validated, they carry the confidence of their best F1."""
        model = self._ema_model()
        if self._latest and self._latest[0] == self.state.step:
            point = Sweep(self.validator.truth, self._latest[1]).choose()
            model.confidence = point.confidence if point else None
        return model

    def _ema_model(self) -> Detector:
        model = copy.deepcopy(self.plan.model)
        model.load_state_dict(self.step.ema_weights())
        model.imgsz, model.confidence = self.imgsz, None
        return model

    def network(self) -> TorchNetwork:
        return TorchNetwork(self._ema_model(), self.plan.device)

    def run(self) -> Scores:
        """Score the weights. At the full size, save them if they are the best so far."""
        validator = self.validator
        if self.imgsz < validator.imgsz:
            smaller = Validator(validator.dataset, self.imgsz, workers=validator.workers)
            return score(validator.truth, smaller.detections(self.network()))
        detections = validator.detections(self.network())
        scores = score(validator.truth, detections)
        self._latest = self.state.step, detections
        if (mean_ap := scores.mAP or 0.0) >= self.state.best_ap:
            self.state.best_ap = mean_ap
            ranks.on_first(lambda: save_weights(self.folder / BEST, self.model()))
        return scores

    def loss(self) -> float | None:
        """Return the loss at the size being trained, on a fixed sample that costs a fraction of a validation."""
        if not isinstance(self.step.objective, DetectionObjective):  # a swap, whose classes need not be the data's
            return None
        images, loss = self.validator.dataset, self.plan.settings.loss
        return fmean(image_losses(self._ema_model(), images, loss, self.imgsz, self.plan.device, loss_images(images)))

    def finish(self) -> Scores:
        """Write the last detections, their plots and their report, and return their scores and analysis."""
        if not self._latest:  # the run was resumed after its last step, and its weights may lack a confidence
            self.run()
            ranks.on_first(lambda: save_weights(self.folder / LAST, self.model()))
        assert self._latest
        (_, detections), validator, plots = self._latest, self.validator, self.plan.settings.plots
        return ranks.on_first(
            lambda: write_evaluation(
                self.folder,
                validator.truth,
                detections,
                image_path=validator.dataset.path,
                plots=plots,
            )
        )

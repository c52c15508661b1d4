"""A run as a comparison sees it: each of its figures on the validation images, and on sets drawn from them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from detlab.ablation.comparison import RunScores
from detlab.ablation.resampling import inflation_factor, resample_classes
from detlab.evaluation.coco_files import read_detections, read_ground_truth
from detlab.evaluation.matching import SIZES, MatchTable, match
from detlab.evaluation.records import GroundTruth
from detlab.evaluation.result_files import read_results
from detlab.evaluation.scores import summarise
from detlab.evaluation.scoring import GROUND_TRUTH_FILE, PREDICTIONS_FILE
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json
from detlab.utils.seeding import generator

LOSS_FILE = "validation_loss.json"  # in the folder of a study's run
LEAST_IMAGES = 10  # the bootstrap of fewer says little about other images
PART_DRAWS = 200  # at most, for a class or a size
SIZE_METRICS = {"small": "APs", "medium": "APm", "large": "APl"}

Key = tuple[Literal["mAP", "class", "size", "loss"], str]
MAP: Key = "mAP", ""


@dataclass(frozen=True)
class ValidationLosses:
    kind: str  # a digest of what defines the loss: only losses of one kind compare
    by_image: list[float | None]  # None where it is not finite


@dataclass(frozen=True, eq=False)
class Estimate:
    value: float
    images: int  # that it rests on
    draws: NDArray[np.float64] | None  # [B] on the drawn sets, inflated; None if there are too few images


@dataclass(frozen=True, eq=False)
class SampledRun:
    scores: RunScores
    samples: dict[Key, Estimate] = field(default_factory=dict)  # none if it diverged


class Resampler:
    """Resamples runs on the ground truth that they must share, each of them only once."""

    def __init__(self, draws: int, truth: GroundTruth | None = None) -> None:
        self.draws, self.truth = draws, truth
        self._runs: dict[Path, SampledRun] = {}
        self._inflation: dict[str, float] = {}  # by size

    def run(self, seed: int, folder: Path | None, detections: str = PREDICTIONS_FILE) -> SampledRun:
        """Estimate the `detections` in a run folder. None stands for a run that diverged."""
        if folder is None:
            return SampledRun(RunScores(seed))
        if (file := folder / detections) not in self._runs:
            truth = read_ground_truth(folder / GROUND_TRUTH_FILE)
            self.truth = self.truth or truth
            if truth.fingerprint() != self.truth.fingerprint():
                first = next(iter(self._runs)).parent
                raise DetlabError(
                    f"{folder / GROUND_TRUTH_FILE}: its images or labels are not those of {first}. "
                    "Compare only runs that were validated on the same data."
                )
            run = self._sampled(seed, match(self.truth, read_detections(file, self.truth)))
            if (losses := read_json(folder / LOSS_FILE, ValidationLosses)) and None not in losses.by_image:
                run.samples["loss", losses.kind] = self._mean(np.array(losses.by_image))
            self._runs[file] = run
        return self._runs[file]

    def results(self, file: Path) -> SampledRun:
        assert self.truth
        return self._sampled(None, match(self.truth, read_results(file, self.truth)))

    def _sampled(self, seed: int | None, table: MatchTable) -> SampledRun:
        truth, scores = table.truth, summarise(table, table.cap)
        by_class, draws = resample_classes(table, draws=self.draws), min(self.draws, PART_DRAWS)
        whole = self._over_classes(table, "all", scores.mAP or 0, by_class)
        samples = {MAP: Estimate(whole.value, len(truth.image_ids), whole.draws)}
        for size, metric in SIZE_METRICS.items():
            if (value := scores.metrics[metric]) is not None:
                drawn = resample_classes(table, draws=draws, size=size)
                samples["size", size] = self._over_classes(table, size, value, drawn)
        for label, (name, value) in enumerate(scores.per_class.items()):
            if value is not None:
                images = len(np.unique(truth.images[table.required[:, 0] & (truth.labels == label)]))
                samples["class", name] = _sample(value, images, np.nan_to_num(by_class[:draws, label], nan=value))
        return SampledRun(RunScores(seed, scores.mAP, scores.metrics, scores.per_class), samples)

    def _over_classes(self, table: MatchTable, size: str, value: float, by_class: NDArray[np.float64]) -> Estimate:
        objects = table.required[:, list(SIZES).index(size)]
        if (images := len(np.unique(table.truth.images[objects]))) < LEAST_IMAGES:
            return Estimate(value, images, None)
        if size not in self._inflation:
            self._inflation[size] = inflation_factor(table.truth, objects)
        return Estimate(
            value, images, np.ma.masked_invalid(by_class).mean(axis=1).filled(value) * self._inflation[size]
        )

    def _mean(self, by_image: NDArray[np.float64]) -> Estimate:
        drawn = generator("bootstrap").choice(by_image, (self.draws, len(by_image)))
        return _sample(float(by_image.mean()), len(by_image), drawn.mean(axis=1))


def _sample(value: float, images: int, draws: NDArray[np.float64]) -> Estimate:
    return Estimate(value, images, draws * math.sqrt(images / (images - 1)) if images >= LEAST_IMAGES else None)

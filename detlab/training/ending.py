"""The time that a run by the clock keeps back for its end."""

import time
from collections import deque

from detlab.data.probes import spread_sample
from detlab.evaluation.inference import Network, default_batch
from detlab.evaluation.validator import Validator
from detlab.utils import ranks

MARGIN = 1.3  # on what was timed
IMAGE_SECONDS = 0.002  # to score a validation image, and write its detections
EXIT_SECONDS, PLOT_SECONDS = 1.5, 2.5
LEAST_REHEARSED = 4  # images


class Ending:
    """From the latest timings. A step that is slow only once, as the first at each image size is, does not count."""

    def __init__(self, validator: Validator, plots: bool) -> None:
        self.validator = validator
        self.validation_seconds = self.saving_seconds = 0.0
        self.step_seconds = deque([0.0], maxlen=2)
        self._other_seconds = len(validator.dataset) * IMAGE_SECONDS + EXIT_SECONDS + PLOT_SECONDS * plots

    def rehearse(self, network: Network) -> None:
        """Time the validation on a few of its images. The first pass warms up."""
        whole = self.validator
        count = max(2 * default_batch(network.device, whole.imgsz), LEAST_REHEARSED) * ranks.count()
        few = Validator(spread_sample(whole.dataset, count), whole.imgsz, whole.thresholds, workers=whole.workers)
        few.detections(network)
        began = time.time()
        few.detections(network)
        self.validation_seconds = (time.time() - began) * len(whole.dataset) / len(few.dataset)

    def seconds(self) -> float:
        """For one more step, the last validation, the files and the plots."""
        return min(self.step_seconds) + MARGIN * (self.validation_seconds + self.saving_seconds) + self._other_seconds

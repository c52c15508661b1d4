"""`detlab.load`."""

from pathlib import Path

from detlab.models.detector import Detector
from detlab.models.plugins import load_plugins
from detlab.models.weights import load_weights


def load(weights: str | Path) -> Detector:
    """The detector in a weights file, ours or another project's `.pt`, in evaluation mode on the CPU."""
    load_plugins()
    return load_weights(Path(weights))

"""The user's own code that a run depends on."""

from detlab.cfg.settings import Settings
from detlab.models.detector import Detector
from detlab.models.registry import Factory


def plugins_of(settings: Settings, model: Detector) -> dict[str, Factory]:
    """Return the registered factories that are not detlab's own, by their kind and name."""
    return model.plugins()

"""The user's own code that a run depends on."""

from detlab.cfg.settings import Settings
from detlab.models.choices import parse_choice
from detlab.models.code_digests import is_shipped
from detlab.models.detector import Detector
from detlab.models.losses.registry import LOSSES
from detlab.models.registry import Factory
from detlab.training.torch_optimizers import OPTIMIZER_REGISTRY


def plugins_of(settings: Settings, model: Detector) -> dict[str, Factory]:
    """Return the registered factories that are not detlab's own, by their kind and name."""
    texts = [(LOSSES, text) for text in settings.loss.choices()] + [(OPTIMIZER_REGISTRY, settings.optimizer)]
    used = [(each, parse_choice(text, each).name) for each, text in texts]
    return model.plugins() | {f"{each.kind} '{name}'": each[name] for each, name in used if not is_shipped(each[name])}

"""The checks of the names that a run's settings choose, which need neither the data nor the model."""

from importlib.util import find_spec

from detlab.cfg.settings import Settings
from detlab.models.choices import parse_choice
from detlab.models.losses.registry import LOSSES
from detlab.training.torch_optimizers import OPTIMIZER_REGISTRY
from detlab.utils.errors import DetlabError

LIBRARIES = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "wandb": "Weights & Biases"}


def check_choices(settings: Settings) -> None:
    """Raise if the optimizer or a loss is not registered, or if a logger's library is not installed."""
    parse_choice(settings.optimizer, OPTIMIZER_REGISTRY)
    for text in settings.loss.choices():
        parse_choice(text, LOSSES)
    for name in settings.loggers:
        if not ((found := find_spec(name)) and found.origin):  # a folder of logs with that name has no origin
            raise DetlabError(f"{LIBRARIES[name]} is not installed. Run: pip install 'detlab[{name}]'")

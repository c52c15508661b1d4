"""Train YOLO-style detectors, swap their activations, and measure what that changes."""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each name is imported when it is first used, so that `import detlab` does not import torch.
_HOMES = {
    "train": "detlab.api.training",
    "val": "detlab.api.validation",
    "ablate": "detlab.api.ablation",
    "compare": "detlab.ablation.comparison",
    "predict": "detlab.api.prediction",
    "Predictor": "detlab.api.prediction",
    "export": "detlab.api.exporting",
    "swap": "detlab.api.swapping",
    "search": "detlab.api.searching",
    "load": "detlab.api.networks",
    "save": "detlab.api.weights",
    "prepare": "detlab.api.library",
    "dataset": "detlab.api.datasets",
    "build_model": "detlab.models.catalogue",
    "register_activation": "detlab.models.activations",
    "register_block": "detlab.models.blocks.registry",
    "register_target": "detlab.deploy.targets",
    "register_loss": "detlab.models.losses.registry",
    "register_optimizer": "detlab.training.torch_optimizers",
    "DetlabError": "detlab.utils.errors",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from detlab.ablation.comparison import compare as compare
    from detlab.api.ablation import ablate as ablate
    from detlab.api.datasets import dataset as dataset
    from detlab.api.exporting import export as export
    from detlab.api.library import prepare as prepare
    from detlab.api.networks import load as load
    from detlab.api.prediction import Predictor as Predictor
    from detlab.api.prediction import predict as predict
    from detlab.api.searching import search as search
    from detlab.api.swapping import swap as swap
    from detlab.api.training import train as train
    from detlab.api.validation import val as val
    from detlab.api.weights import save as save
    from detlab.deploy.targets import register_target as register_target
    from detlab.models.activations import register_activation as register_activation
    from detlab.models.blocks.registry import register_block as register_block
    from detlab.models.catalogue import build_model as build_model
    from detlab.models.losses.registry import register_loss as register_loss
    from detlab.training.torch_optimizers import register_optimizer as register_optimizer
    from detlab.utils.errors import DetlabError as DetlabError


def __getattr__(name: str) -> Any:
    import random
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'detlab' has no attribute '{name}'")
    state = random.getstate()  # importing rich draws a number
    module = import_module(_HOMES[name])
    random.setstate(state)
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__

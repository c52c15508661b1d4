"""The route of an arm that changes its weights' activations: fine-tune under their own, and then swap.

The fine-tuning is whole, or the arm's gap would hold the training that it missed. The swap reads no label.
"""

import time
from pathlib import Path

from detlab.cfg.loader import Options, load_settings
from detlab.cfg.settings import INCIDENTAL, ResolvedSettings, Settings
from detlab.deploy.swap import plan_swap, run_swap
from detlab.training.results import TrainResult, read_result
from detlab.utils.errors import DivergedError

SWAP_SHARE = 0.4  # of a run's training images. Two networks see them at full size, which takes about a run's time
SWAP_BATCH = 8
KEPT = ("data", "act", "freeze", "skip_bad", "allow_overlap", "imgsz", "tile", "seed", "amp", *INCIDENTAL)


def swap_settings(settings: ResolvedSettings, weights: Path, defaults: Options) -> Settings:
    """Return the settings of the swap that follows the fine-tuning, whose result is `weights`."""
    batch = min(SWAP_BATCH, settings.batch)
    steps = max(round(SWAP_SHARE * settings.total_steps * settings.batch / batch), 1)
    own = {"recipe": "swap", "weights": weights, "batch": batch, "steps": steps, "val_every": steps}
    return load_settings(settings.model_dump(mode="json", include=set(KEPT)) | own, defaults)


def swap(settings: Settings, folder: Path, version: int) -> TrainResult:
    run_swap(plan_swap(settings, version), folder, resume=True, started=time.time())
    if not (result := read_result(folder)):
        raise DivergedError("Training diverged during the swap. Try --route direct.")
    return result

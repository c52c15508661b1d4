"""The route of an arm that changes its weights' activations: fine-tune under their own, and then swap."""

import time
from pathlib import Path

from detlab.cfg.loader import Options, load_settings
from detlab.cfg.settings import INCIDENTAL, ResolvedSettings, Settings
from detlab.deploy.swap import plan_swap, run_swap
from detlab.training.results import TrainResult, read_result
from detlab.utils.errors import DivergedError

FIRST_SHARE = 0.6  # of the arm's training images; the swap gets the rest
SWAP_BATCH = 8
KEPT = ("data", "act", "freeze", "skip_bad", "allow_overlap", "imgsz", "tile", "seed", "amp", *INCIDENTAL)


def first_steps(settings: ResolvedSettings) -> int:
    return max(round(FIRST_SHARE * settings.total_steps), 1)


def swap_settings(settings: ResolvedSettings, weights: Path, defaults: Options) -> Settings:
    """Return the settings of the swap that follows the first stage, whose result is `weights`."""
    batch = min(SWAP_BATCH, settings.batch)
    steps = max((settings.total_steps - first_steps(settings)) * settings.batch // batch, 1)
    own = {"recipe": "swap", "weights": weights, "batch": batch, "steps": steps, "val_every": steps}
    return load_settings(settings.model_dump(mode="json", include=set(KEPT)) | own, defaults)


def swap(settings: Settings, folder: Path, version: int) -> TrainResult:
    run_swap(plan_swap(settings, version), folder, resume=True, started=time.time())
    if not (result := read_result(folder)):
        raise DivergedError("Training diverged during the swap. Try --route direct.")
    return result

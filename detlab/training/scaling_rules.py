"""How the recipe follows the length of the run: what `auto` stands for in the optimiser and the augmentation."""

import math
from typing import Any

from detlab.cfg.settings import Settings
from detlab.cfg.units import seconds
from detlab.training.optimisers import OPTIMISERS
from detlab.training.schedule import accumulation

USUAL_STEPS, USUAL_EPOCHS = 1000, 100
FINE_TUNING_RATE = 0.25
STEPS_A_SECOND = {"cpu": 2, "cuda": 20}  # rough is enough for a run by the clock: every rule takes a root


def scaled(settings: Settings, images: int, device_type: str) -> dict[str, Any]:
    """A value for each setting that follows the length. `settings.batch` and the length are already chosen."""
    batches = math.ceil(images / int(settings.batch))
    steps = settings.steps or (settings.epochs or 0) * batches
    steps = steps or math.ceil(seconds(str(settings.time)) * STEPS_A_SECOND[device_type])
    optimiser = OPTIMISERS[settings.optimizer]

    # Few steps must each go further, and cannot wait for a long average. Many steps need less noise.
    haste = (USUAL_STEPS / steps) ** 0.25
    rate, decay = optimiser.rate, optimiser.decay
    if optimiser.adaptive:
        rate *= min(haste, 1) * FINE_TUNING_RATE if settings.weights else min(haste, 1.5)
    else:
        decay *= int(settings.batch) * accumulation(settings) / 64
    momentum = 1 - 0.1 * min(max(haste**2, 1), 2) if optimiser.adaptive else 0.9

    # Augmentation is against overfitting, which takes many passes over the data. Before that, it only slows learning.
    augment = settings.augment.at_strength(min(steps / batches / USUAL_EPOCHS, 1) ** (1 / 3))
    return {"lr": float(f"{rate:.3g}"), "weight_decay": decay, "momentum": round(momentum, 3), "augment": augment}

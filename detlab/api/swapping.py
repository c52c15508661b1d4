"""`detlab.swap`."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from detlab.api.weights import with_kept_weights
from detlab.cfg.loader import gather_options, load_settings, read_options
from detlab.deploy.swap import SwapResult, plan_swap, run_swap
from detlab.models.plugins import load_plugins
from detlab.training.run_folder import CONFIG, resumed_options, resumed_version
from detlab.utils import ranks
from detlab.utils.devices import choose_device
from detlab.utils.errors import DetlabError
from detlab.utils.folders import new_folder


def swap(
    *,
    out: str | Path | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    set: Mapping[str, Any] | Iterable[str] = (),
    started: float | None = None,
    **options: Any,
) -> SwapResult:
    """Give trained `weights` the activations `act`, and recover their accuracy by distilling on the images of `data`.

    It takes what `detlab.train` takes, and starts from the recipe `swap`. On the validation images, the weights that
    it returns never score below those with the activation merely changed.
    """
    started = started or time.time()
    load_plugins()
    given = gather_options(with_kept_weights(options), set, Path(config) if config else None)
    if out and Path(out, CONFIG).is_file() and read_options(Path(out, CONFIG)).get("model"):
        raise DetlabError(f"{out} holds a training run, and is never overwritten. Give the swap another --out.")
    settings = load_settings({"recipe": "swap"} | (resumed_options(out, given) if resume else given))
    if "," in settings.device and not ranks.launched():
        raise DetlabError(
            f"--device {settings.device}: start a swap on several devices with "
            f"`torchrun --nproc-per-node {settings.device.count(',') + 1} -m detlab swap ...`, or name one."
        )
    with ranks.joined(choose_device(settings.device)):
        plan = plan_swap(settings, version=resumed_version(out))
        folder = Path(out) if out else ranks.on_first(lambda: new_folder("swap"))
        return run_swap(plan, folder, resume=resume, started=started)

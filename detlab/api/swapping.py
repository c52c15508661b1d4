"""`detlab.swap`."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from detlab.api.weights import with_kept_weights
from detlab.cfg.loader import gather_options, load_settings, read_options
from detlab.deploy.swap import DESTINATION, Destination, SwapResult, plan_swap, run_swap
from detlab.deploy.targets import find_target
from detlab.models.plugins import load_plugins
from detlab.training.run_folder import CONFIG, resumed_options, resumed_version
from detlab.utils import ranks
from detlab.utils.devices import choose_device
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json
from detlab.utils.folders import new_folder


def swap(
    *,
    target: str | None = None,
    int8: bool = False,
    out: str | Path | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    set: Mapping[str, Any] | Iterable[str] = (),
    started: float | None = None,
    **options: Any,
) -> SwapResult:
    """Give trained `weights` the activations `act`, and recover their accuracy by distilling on the images of `data`.

    It takes what `detlab.train` takes, and starts from the recipe `swap`. On the validation images, the weights that
    it returns never score below those with the activation merely changed. With `target`, both are priced and scored
    there. With `int8`, it ends with quantisation-aware steps and writes the integer file.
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
    destination = Destination(target, int8)
    if resume and out and Path(out, CONFIG).is_file():
        destination = _resumed(destination, Path(out))
    wanted = destination != Destination()
    found = find_target(destination.target or "onnxruntime", int8=destination.int8) if wanted else None
    with ranks.joined(choose_device(settings.device)):
        plan = replace(plan_swap(settings, resumed_version(out)), target=found, destination=destination)
        folder = Path(out) if out else ranks.on_first(lambda: new_folder("swap"))
        return run_swap(plan, folder, resume=resume, started=started)


def _resumed(given: Destination, folder: Path) -> Destination:
    stored = read_json(folder / DESTINATION, Destination) or Destination()
    for name, value in vars(given).items():
        if value and value != getattr(stored, name):
            raise DetlabError(f"The swap in {folder} began with another --{name}. Leave it out, or give another --out.")
    return stored

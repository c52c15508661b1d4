"""`detlab.train`."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from detlab.api.weights import with_kept_weights
from detlab.cfg.loader import gather_options, load_settings
from detlab.cfg.settings import Settings
from detlab.models.plugins import load_plugins
from detlab.training.callbacks import check_callbacks
from detlab.training.distributed import launch
from detlab.training.plan import make_plan
from detlab.training.results import TrainResult
from detlab.training.run_folder import resumed_options, resumed_version
from detlab.training.trainer import fit
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import choose_device
from detlab.utils.errors import DetlabError
from detlab.utils.folders import new_folder


def train(
    *,
    out: str | Path | None = None,
    resume: bool = False,
    config: str | Path | None = None,
    set: Mapping[str, Any] | Iterable[str] = (),
    started: float | None = None,
    callbacks: Sequence[object] = (),
    **options: Any,
) -> TrainResult:
    """Train a detector, and score its final weights.

    `options` are any settings: `data`, `model`, `act`, `epochs`, `imgsz`, `augment={"mosaic": 0.5}`... `set` takes
    dotted keys. A `time` budget counts from `started`, a `time.time()`, or else from this call. `callbacks` are objects
    with any of `on_start(run)`, `on_epoch(row)` and `on_end(result)`, and `run.stop()` ends the run.
    """
    started = started or time.time()
    check_callbacks(callbacks)
    load_plugins()
    given = gather_options(with_kept_weights(options), set, Path(config) if config else None)
    settings = load_settings(resumed_options(out, given) if resume else given)
    if "," in settings.device and not ranks.launched():
        if callbacks:
            raise DetlabError(f"Callbacks cannot reach the ranks of device={settings.device}. Start them by torchrun.")
        return _on_several_devices(settings, out, resume, started)
    with ranks.joined(choose_device(settings.device)):
        plan = make_plan(settings, version=resumed_version(out))
        if plan.new_activations:
            log.warning("These weights were trained with other activations. `detlab swap` recovers accuracy sooner.")
        folder = Path(out) if out else ranks.on_first(lambda: new_folder("train"))
        return fit(plan, folder, resume=resume, started=started, callbacks=callbacks)


def _on_several_devices(settings: Settings, out: str | Path | None, resume: bool, started: float) -> TrainResult:
    devices = [choose_device(name) for name in settings.device.split(",")]
    gpus = {device for device in devices if device.type == "cuda"}
    if gpus and len(gpus) < len(devices):
        raise DetlabError(f"--device {settings.device}: name each GPU once, and no CPU beside them, as in 0,1.")
    if settings.batch != "auto" and settings.batch % len(devices):
        raise DetlabError(f"--batch {settings.batch} is shared by {len(devices)} devices. Give a multiple of that.")
    return launch(settings, Path(out) if out else new_folder("train"), resume=resume, started=started)

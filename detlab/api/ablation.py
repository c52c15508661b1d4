"""`detlab.ablate` and the demo. The commands' help imports this module, so all that is heavy is imported late."""

import os
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from detlab.api.weights import with_kept_weights
from detlab.utils.errors import DetlabError

if TYPE_CHECKING:
    from detlab.ablation.runner import QueuedStudy
    from detlab.ablation.summary import StudyResult

DEMO_IMAGES, DEMO_SIZE, DEMO_EPOCHS, DEMO_SEEDS = 208, 96, 5, 3


def ablate(
    study: str | Path | None = None,
    *,
    acts: Sequence[str] | None = None,
    arms: Mapping[str, Mapping[str, Any]] | None = None,
    axes: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | Sequence[int] | None = None,
    budget: str | None = None,
    tune_lr: bool | None = None,
    route: Literal["swap", "direct"] | None = None,
    margin: float | None = None,
    draws: int | None = None,
    target: str | None = None,
    int8: bool | None = None,
    executor: Literal["local", "slurm"] | None = None,
    slurm: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    detach: bool = False,
    out: str | Path | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | Iterable[str] = (),
    **options: Any,
) -> "StudyResult | QueuedStudy":
    """Train arms × seeds, and say which arm to use and what it may cost.

    It also takes the options of `train`, which all arms share.

    Args:
        study: A study YAML, or a shipped study: activations, registry or regions. Options win over it.
        acts: An activation for each arm. The first is the baseline.
        arms: Each arm's changes of the settings, by its name.
        axes: Lists of values, by setting, which are crossed with each other and with the arms.
        seeds: Runs of each arm (3).
        budget: The time for the whole command, as in 30m. It adds seeds to the arms that are still open.
        tune_lr: Find each arm's own learning rate first.
        route: From --weights with other activations, fine-tune under those and then swap (the default), or not.
        margin: The mAP50-95, as a fraction, that a cheaper arm may lose (0.005). Arms within it are equivalent.
        draws: Sets of validation images that the bootstrap draws (1,000).
        target: Price, score and choose the arms on onnxruntime, openvino, litert, ncnn, an NPU or your own board.
        int8: Do so in INT8 too, on --target or else on ONNX Runtime.
        executor: Where the runs go: this machine (local, the default) or a Slurm cluster.
        slurm: The resources of each Slurm job.
        jobs: Runs at once on this machine (one for each core, or a few for each GPU).
        detach: Submit to Slurm what is missing, show the progress, and do not wait.
        out: The study's folder (a new one under runs/). A study that is there is continued.
    """
    started = time.time()
    from detlab.ablation.runner import run_study
    from detlab.ablation.study import Study, read_study
    from detlab.ablation.study_folder import STATE, read_state, stored_definition
    from detlab.cfg.loader import gather_options
    from detlab.models.plugins import load_plugins, loaded_plugin_files

    folder = Path(out) if out else None
    settings = gather_options(with_kept_weights(options), set, Path(config) if config else None)
    base = read_study(study) if study else Study()
    if folder and not study and not ("data" in settings and (acts or arms or axes)):
        base = Study.parse(stored_definition(folder), str(folder / STATE))
    if folder and (state := read_state(folder)).folders:  # a study goes on as it began, whatever is the default now
        base = base.model_copy(update={key: state.study[key] for key in ("route", "tune_lr")})
    elif "lr" in settings or "lr" in (axes or ()):  # a rate that the user gave wins over a study's tuning
        base = base.model_copy(update={"tune_lr": False})
    load_plugins(base.plugins)
    design = {"acts": acts, "arms": arms, "axes": axes, "seeds": seeds, "tune_lr": tune_lr, "route": route}
    fields = {"budget": budget, "margin": margin, "draws": draws, "executor": executor, "slurm": slurm}
    changed = base.changed(settings, **design, **fields, target=target, int8=int8, plugins=loaded_plugin_files())
    return run_study(changed, folder, jobs=jobs, detach=detach, started=started)


def demo(out: str | Path | None = None) -> "StudyResult | QueuedStudy":
    """Run a small study on generated images, with no download.

    Args:
        out: The study's folder (a new one under runs/). A demo that is there is continued.
    """
    from detlab.ablation.study_folder import read_state
    from detlab.cfg.yaml_files import read_yaml
    from detlab.data.demo import SHAPES, write_shapes
    from detlab.utils.folders import new_folder

    folder = Path(out) if out else new_folder("demo")
    read_state(folder)  # which refuses a folder that holds something else
    data = folder / "shapes" / "data.yaml"
    if not os.path.lexists(data.parent):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder, prefix=".shapes") as partial:
                write_shapes(Path(partial, "shapes"), train=DEMO_IMAGES, size=DEMO_SIZE).parent.rename(data.parent)
        except OSError as error:
            raise DetlabError(f"{data.parent}: cannot be written: {error.strerror}. Give another --out.") from error
    elif not (data.is_file() and read_yaml(data).get("names") == list(SHAPES)):
        raise DetlabError(f"{data.parent} is not the demo's data, and is never overwritten. Give another --out.")
    settings: dict[str, Any] = {"data": data, "imgsz": DEMO_SIZE, "epochs": DEMO_EPOCHS}
    return ablate("activations", seeds=DEMO_SEEDS, tune_lr=False, out=folder, **settings)

"""`detlab.ablate` and the demo. The commands' help imports this module, so all that is heavy is imported late."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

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
    margin: float | None = None,
    draws: int | None = None,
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
    """Train arms × seeds, and say which arm is better and how sure that is.

    It also takes the options of `train`, which all arms share.

    Args:
        study: A study YAML, or a shipped study: activations, registry or regions. Options win over it.
        acts: An activation for each arm. The first is the baseline.
        arms: Each arm's changes of the settings, by its name.
        axes: Lists of values, by setting, which are crossed with each other and with the arms.
        seeds: Runs of each arm (3).
        margin: The difference in mAP50-95, as a fraction, within which arms are equivalent (0.005).
        draws: Sets of validation images that the bootstrap draws (1,000).
        int8: Also give each arm's INT8 mAP, and its latency in ONNX Runtime.
        executor: Where the runs go: this machine (local, the default) or a Slurm cluster.
        slurm: The resources of each Slurm job.
        jobs: Runs at once on this machine (one for each core, or a few for each GPU).
        detach: Submit to Slurm what is missing, show the progress, and do not wait.
        out: The study's folder (a new one under runs/). A study that is there is continued.
    """
    from detlab.ablation.runner import run_study
    from detlab.ablation.study import Study, read_study
    from detlab.ablation.study_folder import STATE, stored_definition
    from detlab.cfg.loader import gather_options
    from detlab.models.plugins import load_plugins, loaded_plugin_files

    folder = Path(out) if out else None
    settings = gather_options(options, set, Path(config) if config else None)
    base = read_study(study) if study else Study()
    if folder and not study and not ("data" in settings and (acts or arms or axes)):
        base = Study.parse(stored_definition(folder), str(folder / STATE))
    load_plugins(base.plugins)
    fields = {"acts": acts, "arms": arms, "axes": axes, "seeds": seeds, "margin": margin, "draws": draws}
    changed = base.changed(settings, **fields, int8=int8, executor=executor, slurm=slurm, plugins=loaded_plugin_files())
    return run_study(changed, folder, jobs=jobs, detach=detach)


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
    return ablate("activations", seeds=DEMO_SEEDS, data=data, imgsz=DEMO_SIZE, epochs=DEMO_EPOCHS, out=folder)

"""`detlab.ablate`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from detlab.ablation.runner import Queued, run_study
from detlab.ablation.study import Study, read_study
from detlab.ablation.study_folder import RECORD, read_record
from detlab.ablation.summary import StudyResult
from detlab.cfg.loader import gather_options
from detlab.models.plugins import load_plugins, loaded_plugin_files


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
) -> StudyResult | Queued:
    """Train every arm with every seed, and compare each with the first.

    `study` is a shipped study or a study YAML, and the keywords change it. `options` are the settings that all arms
    share, as for `train`. The study in `out` is continued; where no data is named, as it was last given.
    The result is `Queued` only with `detach`, while jobs are still on the cluster.
    """
    folder = Path(out) if out else None
    settings = gather_options(options, set, Path(config) if config else None)
    base = read_study(study) if study else Study()
    if folder and not study and "data" not in settings:
        base = Study.parse(read_record(folder).study, str(folder / RECORD))
    load_plugins(base.plugins)
    fields = {"acts": acts, "arms": arms, "axes": axes, "seeds": seeds, "margin": margin, "draws": draws}
    changed = base.changed(settings, **fields, int8=int8, executor=executor, slurm=slurm, plugins=loaded_plugin_files())
    return run_study(changed, folder, jobs=jobs, detach=detach)

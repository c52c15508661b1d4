"""`detlab.ablate`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from detlab.ablation.comparison import Comparison
from detlab.ablation.runner import run_study
from detlab.ablation.study import Study, read_study
from detlab.ablation.study_folder import RECORD, read_record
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
    jobs: int | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    set: Mapping[str, Any] | Iterable[str] = (),
    **options: Any,
) -> Comparison:
    """Train every arm with every seed, and compare each with the first.

    `study` is a shipped study or a study YAML, and the keywords change it. `options` are the settings that all arms
    share, as for `train`. The study in `out` is continued; where no data is named, as it was last given.
    """
    folder = Path(out) if out else None
    settings = gather_options(options, set, Path(config) if config else None)
    base = read_study(study) if study else Study()
    if folder and not study and "data" not in settings:
        base = Study.parse(read_record(folder).study, str(folder / RECORD))
    load_plugins(base.plugins)
    fields = {"acts": acts, "arms": arms, "axes": axes, "seeds": seeds, "margin": margin, "draws": draws}
    return run_study(base.changed(settings, **fields, plugins=loaded_plugin_files()), folder, jobs=jobs)

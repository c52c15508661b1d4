"""From the paths that a user lists to named arms."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detlab.cfg.loader import differences
from detlab.cfg.settings import INCIDENTAL
from detlab.cfg.yaml_files import read_yaml
from detlab.evaluation.scoring import PREDICTIONS_FILE
from detlab.training.results import DIVERGED
from detlab.utils.errors import DetlabError


def group_runs(folders: Sequence[Path]) -> dict[str, dict[int, Path | None]]:
    """Runs whose settings differ only in the seed, or in what is incidental, are one arm. Arms keep their order.

    A run that diverged is None.
    """
    configs: list[dict[str, Any]] = []
    arms: list[dict[int, Path]] = []
    for folder in folders:
        seed, config = _read_run(folder)
        if config not in configs:
            configs.append(config)
            arms.append({})
        runs = arms[configs.index(config)]
        if seed in runs:
            raise DetlabError(f"{folder}: has the settings and the seed ({seed}) of {runs[seed]}. Leave one out.")
        runs[seed] = folder
    names = _numbered([_arm_name(config, configs) for config in configs])
    return {
        name: {seed: None if (folder / DIVERGED).is_file() else folder for seed, folder in runs.items()}
        for name, runs in zip(names, arms, strict=True)
    }


def distinct_names(files: Sequence[Path]) -> list[str]:
    """Each file's name without its suffix, or their whole paths where that would not tell them apart."""
    stems = [file.stem for file in files]
    return _numbered(stems if len(set(stems)) == len(set(files)) else list(map(str, files)))


def _read_run(folder: Path) -> tuple[int, dict[str, Any]]:
    """Return a run's seed, and the settings that decide its arm."""
    path = folder / "config.yaml"
    if not path.is_file():
        raise DetlabError(
            f"{folder}: not a run folder, as it has no {path.name}. "
            "Give the folders that `train` wrote, or give results files with --gt and --detections."
        )
    if not any((folder / name).is_file() for name in (PREDICTIONS_FILE, DIVERGED)):
        raise DetlabError(f"{folder}: has no {PREDICTIONS_FILE}, so the run did not finish. Continue it with --resume.")
    config = read_yaml(path)
    if not isinstance(seed := config.pop("seed", 0), int):
        raise DetlabError(f"{path}: seed is {seed!r}. It must be a whole number.")
    return seed, {str(key): value for key, value in config.items() if key not in (*INCIDENTAL, "val_every")}


def _arm_name(config: Mapping[str, Any], configs: Sequence[Mapping[str, Any]]) -> str:
    """Name an arm by the settings in which it differs from any other, or by its activation if that is all."""
    own = {key: value for other in configs for key, (value, _) in differences(config, other).items()}
    if own.keys() <= {"act"}:
        return str(config.get("act") or "default")
    return " ".join(f"{key}={'default' if value is None else value}" for key, value in sorted(own.items()))


def _numbered(names: Sequence[str]) -> list[str]:
    """Make names distinct by adding a count to those that came before."""
    uses: Counter[str] = Counter()
    numbered = []
    for name in names:
        uses[name] += 1
        numbered.append(name if uses[name] == 1 else f"{name} ({uses[name]})")
    return numbered

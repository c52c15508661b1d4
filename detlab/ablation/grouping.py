"""From the paths that a user lists to named arms."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detlab.cfg.added import completed
from detlab.cfg.loader import PATHS, differences
from detlab.cfg.settings import INCIDENTAL
from detlab.cfg.yaml_files import read_yaml
from detlab.evaluation.scoring import PREDICTIONS_FILE
from detlab.training.identity import CONTENT, changed_parts, deciding_settings, read_record
from detlab.training.results import CONFIG, DIVERGED
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute

LONGEST_NAME = 32  # that is made of settings; an arm whose name would be longer is called by its first folder


@dataclass(frozen=True)
class _Method:
    """All that decides a run's result, apart from its seed."""

    settings: dict[str, Any]
    identity: dict[str, str]

    def changes(self, other: "_Method") -> list[str]:
        return changed_parts(self.identity, other.identity)

    def is_like(self, other: "_Method") -> bool:
        if not (self.identity and other.identity):
            return self.settings == other.settings
        return deciding_settings(self.settings) == deciding_settings(other.settings) and not self.changes(other)


def group_runs(folders: Sequence[Path]) -> tuple[dict[str, dict[int, Path | None]], dict[str, str]]:
    """Group runs of one identity whose settings differ only in the seed, or in what is incidental, into arms.

    Arms keep their order, and a run that diverged is None. Also return each later arm's reference: the first arm that
    differs from it only in the activation, or else the baseline.
    """
    methods: list[list[_Method]] = []
    arms: list[dict[int, Path]] = []
    for folder in folders:
        seed, method = _read_run(folder)
        for other in (other for group in methods for other in group if other.identity and method.identity):
            if CONTENT["val"] in method.changes(other):
                raise DetlabError(
                    f"{folder}: its validation images or labels are not those of the runs before it. "
                    "Compare only runs that were validated on the same data."
                )
        place = next((place for place, group in enumerate(methods) if all(map(method.is_like, group))), len(arms))
        if place == len(arms):
            methods.append([])
            arms.append({})
        if seed in (runs := arms[place]):
            raise DetlabError(f"{folder}: has the settings and the seed ({seed}) of {runs[seed]}. Leave one out.")
        runs[seed] = folder
        methods[place].append(method)
    firsts = [group[0] for group in methods]
    names = [_arm_name(method, firsts) for method in firsts]
    if max(map(len, names)) > LONGEST_NAME:
        names = _folder_names([absolute(next(iter(runs.values()))) for runs in arms])
    names, others = _numbered(names), [method.settings | {"act": None} for method in firsts]
    alike = [others.index(settings) for settings in others]
    references = {name: names[alike[place] if alike[place] < place else 0] for place, name in enumerate(names) if place}
    return {
        name: {seed: None if (folder / DIVERGED).is_file() else folder for seed, folder in runs.items()}
        for name, runs in zip(names, arms, strict=True)
    }, references


def distinct_names(files: Sequence[Path]) -> list[str]:
    """Each file's name without its suffix, or their whole paths where that would not tell them apart."""
    stems = [file.stem for file in files]
    return _numbered(stems if len(set(stems)) == len(set(files)) else list(map(str, files)))


def _folder_names(folders: Sequence[Path]) -> list[str]:
    """Name each folder by the last part of its path that tells it from all the others."""
    levels = zip(*(reversed(folder.parts) for folder in folders), strict=False)
    return list(next((parts for parts in levels if len(set(parts)) == len(folders)), map(str, folders)))


def _read_run(folder: Path) -> tuple[int, _Method]:
    """Return a run's seed, and what decides its arm."""
    path = folder / CONFIG
    if not path.is_file():
        raise DetlabError(
            f"{folder}: not a run folder, as it has no {path.name}. "
            "Give the folders that `train` wrote, or give results files with --gt and --detections."
        )
    if not any((folder / name).is_file() for name in (PREDICTIONS_FILE, DIVERGED)):
        raise DetlabError(f"{folder}: has no {PREDICTIONS_FILE}, so the run did not finish. Continue it with --resume.")
    config = completed(read_yaml(path))
    if not isinstance(seed := config.pop("seed", 0), int):
        raise DetlabError(f"{path}: seed is {seed!r}. It must be a whole number.")
    settings = {str(key): value for key, value in config.items() if key not in (*INCIDENTAL, "val_every")}
    return seed, _Method(settings, record.identity if (record := read_record(folder)) else {})


def _arm_name(method: _Method, methods: Sequence[_Method]) -> str:
    """Name an arm by the settings in which it differs from any other, or by its activation if that is all.

    Where another arm has the same settings, the name ends with the digests that tell them apart.
    """
    own = {key: value for other in methods for key, (value, _) in differences(method.settings, other.settings).items()}
    own |= {key: Path(own[key]).name for key in PATHS if own.get(key)}
    words = [f"{key}={'default' if value is None else value}" for key, value in sorted(own.items())]
    if own.keys() <= {"act"}:
        words = [str(method.settings.get("act") or "default")]
    parts = dict.fromkeys(
        part for other in methods if other.settings == method.settings for part in method.changes(other)
    )
    return " ".join([*words, *(f"({part} {method.identity.get(part, 'none')[:6]})" for part in parts)])


def _numbered(names: Sequence[str]) -> list[str]:
    """Make names distinct by adding a count to those that came before."""
    uses: Counter[str] = Counter()
    numbered = []
    for name in names:
        uses[name] += 1
        numbered.append(name if uses[name] == 1 else f"{name} ({uses[name]})")
    return numbered

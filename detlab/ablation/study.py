"""What a study is: shared settings, arms that change some of them, and seeds."""

import itertools
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, StrictBool

from detlab.ablation.comparison import DRAWS, LEAST_DRAWS, MARGIN, MOST_DRAWS
from detlab.cfg.loader import PATHS, Options, check_options, merge
from detlab.cfg.schema import Schema
from detlab.cfg.settings import INCIDENTAL, Settings, Text
from detlab.cfg.shipped import shipped
from detlab.cfg.units import Duration, seconds
from detlab.cfg.yaml_files import read_yaml
from detlab.models.curves import list_activations
from detlab.utils.errors import DetlabError, suggest
from detlab.utils.files import absolute
from detlab.utils.remote_files import local_file

MOST_ARMS, MOST_SEEDS, LONGEST_NAME = 100, 100, 200
DISTINCT_FORMS = {"swish_beta": "swish_beta(learnable=true)"}  # of activations whose defaults make them another


def _distinct(seeds: int | tuple[int, ...]) -> int | tuple[int, ...]:
    values = range(seeds) if isinstance(seeds, int) else seeds
    if not 1 <= len(values[: MOST_SEEDS + 1]) <= MOST_SEEDS or len(set(values)) < len(values):
        raise ValueError(f"give a count from 1 to {MOST_SEEDS}, or a list of as many different seeds.")
    return seeds


def _from_slurm_time(limit: object) -> object:
    """Turn Slurm's own forms of a time, `[days-]hours:minutes:seconds` and the shorter ones, into seconds."""
    if parts := re.fullmatch(r"(?:(\d+):)?(\d+):(\d+)", str(limit)):
        amounts = "0", *parts.groups("0")
    elif parts := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?", str(limit)):
        amounts = parts.groups("0")
    else:
        return limit
    return f"{sum(int(amount) * unit for amount, unit in zip(amounts, (86_400, 3600, 60, 1), strict=True))}s"


def _long_enough(limit: str) -> str:
    if seconds(limit) < 300:
        raise ValueError("give at least 5m: a job is told to save two to three minutes before its limit.")
    return limit


class SlurmSettings(Schema):
    partition: Text | None = None
    account: Text | None = None
    time: Annotated[Duration, BeforeValidator(_from_slurm_time), AfterValidator(_long_enough)] = "4h"
    """A job's limit, as in `4h` or `12:00:00`. One that reaches it saves, is queued again and resumes."""
    gpus: int = Field(default=1, ge=0, le=1)
    cpus: PositiveInt = 8
    memory: Text | None = None
    """The memory of each job, as in `32G`."""
    parallel: PositiveInt = 16
    """The most jobs that run at once."""
    setup: tuple[str, ...] = ()
    """Shell lines that start each job, such as `module load cuda`."""
    options: dict[str, StrictBool | Text] = Field(default_factory=dict)
    """Any other options of sbatch, as in `{qos: long, exclusive: true}`."""


class Study(Schema):
    title: Text | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    """What all arms share."""
    arms: dict[str, dict[str, Any] | None] = Field(default_factory=dict)
    """Each arm's changes of the settings, by its name. The first is the baseline."""
    acts: tuple[str, ...] | Literal["all"] = ()
    """Short for the axis `act`. `all` is every registered activation that needs no argument."""
    axes: dict[str, list[Any]] = Field(default_factory=dict)
    """The values of some settings, which are crossed with each other and with the arms."""
    skip_empty_regions: bool = False
    """Leave out an arm that changes a region in which its model has no activation, such as an anchor-based head."""
    seeds: Annotated[int | tuple[NonNegativeInt, ...], AfterValidator(_distinct)] = 3
    tune_lr: bool = False
    """Find each arm's own learning rate first, on a seed that the verdict does not use."""
    route: Literal["swap", "direct"] = "swap"
    """How an arm starts from weights that were trained with other activations."""
    budget: Duration | None = Field(default=None, exclude=True)
    """The time for this command, which adds seeds to the arms that are still open. It is not stored."""
    margin: float = Field(default=MARGIN, ge=0, lt=1)
    """The mAP50-95, as a fraction, that a cheaper arm may lose. Arms within it are equivalent."""
    draws: int = Field(default=DRAWS, ge=LEAST_DRAWS, le=MOST_DRAWS)
    target: Text | None = None
    """A runtime or a chip, on which the arms are priced, scored and chosen."""
    int8: bool = False
    """Also deploy in INT8, on the target or else on ONNX Runtime."""
    plugins: tuple[Path, ...] = ()
    executor: Literal["local", "slurm"] = "local"
    slurm: SlurmSettings = SlurmSettings()

    def changed(self, settings: Options, **fields: Any) -> Self:
        """Return the study with the command's options on top, and with absolute paths."""
        given = {key: value for key, value in fields.items() if value is not None}
        content = self.model_dump(mode="json") | {"budget": self.budget} | given
        content |= {"settings": merge(self.settings, settings)}
        study = self.parse(content)
        return study.model_copy(
            update={
                "settings": _absolute(study.settings),
                "arms": {name: _absolute(changes or {}) for name, changes in study.arms.items()},
                "axes": {key: [_absolute({key: value})[key] for value in study.axes[key]] for key in study.axes},
                "plugins": tuple(dict.fromkeys(path.resolve() for path in study.plugins)),
            }
        )

    def seed_list(self, first: int, count: int | None = None) -> tuple[int, ...]:
        """Return the seeds, or `count` of them: those that a budget adds follow the highest."""
        given = tuple(range(first, first + self.seeds)) if isinstance(self.seeds, int) else self.seeds
        return (*given, *range(max(given) + 1, max(given) + MOST_SEEDS))[: len(given) if count is None else count]

    def arm_options(self) -> dict[str, Options]:
        """Return the settings that are given for each arm, by its name."""
        factors = [levels for _, levels in self._factors()]
        count = math.prod(map(len, factors))
        if not 2 <= count <= MOST_ARMS:
            raise DetlabError(
                f"A study has 2 to {MOST_ARMS} arms, and this has {count if factors else 0:,}. "
                "Give --acts with two or more activations, or a study YAML with `arms` or `axes`."
            )
        arms: dict[str, Options] = {}
        for levels in itertools.product(*factors):
            name, options = " ".join(label for label, _ in levels), self.settings
            if name in arms:
                raise DetlabError(f"The arm '{name}' is given twice. Leave one out.")
            if not (name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
                raise DetlabError(f"The arm {name[:60]!r} needs a name of 1 to {LONGEST_NAME} printable characters.")
            for _, changes in levels:
                options = _applied(options, changes, name)
            arms[name] = options
        return arms

    def arm_levels(self) -> dict[str, dict[str, str]]:
        """Return each arm's level of each factor. The factor under study is first: the activation, if it is one."""
        names, factors = zip(*self._factors(), strict=True)
        order = sorted(range(len(names)), key=lambda place: names[place] != "act")
        names = tuple(f"{name} ({place + 1})" if name in names[:place] else name for place, name in enumerate(names))
        arms = itertools.product(*([label for label, _ in levels] for levels in factors))
        return {" ".join(labels): {names[place]: labels[place] for place in order} for labels in arms}

    def references(self, arms: Collection[str]) -> dict[str, str]:
        """Give each of `arms` after the first the one that it is compared with, which differs from it in one factor.

        That is the factor under study, or for an arm at its first level, the next factor in which it is not.
        """
        levels = {name: tuple(each.values()) for name, each in self.arm_levels().items() if name in arms}
        (baseline, *others), names = levels, {each: name for name, each in levels.items()}

        def reference(own: tuple[str, ...]) -> str:
            place = next(place for place, level in enumerate(own) if level != levels[baseline][place])
            return names.get(levels[baseline][: place + 1] + own[place + 1 :], baseline)

        return {name: reference(levels[name]) for name in others}

    def _factors(self) -> list[tuple[str, list[tuple[str, Options]]]]:
        """Return each factor's name, and its levels as a label and changes of the settings."""
        factors = [(key, [(_label(key, value), {key: value}) for value in values]) for key, values in self._axes()]
        if self.arms:  # after `acts`, so that their rules come on top
            factors.insert(1 if self.acts else 0, ("arm", [(name, each or {}) for name, each in self.arms.items()]))
        return factors

    def _axes(self) -> list[tuple[str, list[Any]]]:
        acts = list(self.acts)
        if self.acts in ("all", ("all",)):
            usable = (each.name for each in list_activations().activations if None not in each.arguments.values())
            acts = [DISTINCT_FORMS.get(name, name) for name in usable]
        return [("act", acts), *self.axes.items()] if acts else list(self.axes.items())


def read_study(name: str | Path) -> Study:
    """Read a shipped study or a study YAML. Relative paths in it are looked for beside it first."""
    path = Path(name) if Path(name).is_file() else shipped("studies").get(str(name))
    if path is None:
        raise DetlabError(f"'{name}' is neither a file nor a shipped study. {suggest(name, shipped('studies'))}")
    content, as_typed = read_yaml(path), read_yaml(path, as_text=True)
    content = {key: value for key, value in content.items() if value is not None}
    for key in content.keys() & Settings.model_fields.keys() - {"act", "seed"}:
        raise DetlabError(f"{path}: '{key}' is a setting of the runs. Move it under `settings`.")
    if "title" in content:
        content["title"] = as_typed.get("title")
    if isinstance(arms := content.get("arms"), Mapping):
        if len(arms) != len(names := as_typed.get("arms", ())):
            raise DetlabError(f"{path}: arms: YAML reads some of these names as one. Put them in quotes.")
        content["arms"] = dict(zip(names, arms.values(), strict=True))
    study = Study.parse(content, str(path))

    def checked(options: Mapping[str, Any] | None, place: str) -> Options:
        Settings.parse(merge({"data": "."}, options or {}), f"{path}, {place}")
        return check_options(options or {}, path)

    axes = {key: [checked({key: value}, "axes") for value in values] for key, values in study.axes.items()}
    return study.model_copy(
        update={
            "settings": checked(study.settings, "settings"),
            "arms": {name: checked(changes, f"arm '{name}'") for name, changes in study.arms.items()},
            "axes": study.axes | {key: [found[key] for found in axes[key]] for key in axes if key in PATHS},
            "plugins": tuple(path.parent / plugin for plugin in study.plugins),
        }
    )


def _label(key: str, value: Any) -> str:
    if key == "act":
        return str(value)
    return f"{key}={Path(str(value)).name if key in PATHS else value}"


def _applied(options: Options, changes: Options, arm: str) -> Options:
    """An arm's activation rules are added to those before them, so that a region can change on top of a choice."""
    for key in {"seed", "time", *INCIDENTAL} & changes.keys():
        raise DetlabError(f"The arm '{arm}' sets `{key}`, which all arms must share. Move it to `settings`.")
    if options.get("act") and changes.get("act"):
        changes = changes | {"act": f"{options['act']},{changes['act']}"}
    return merge(options, changes)


def _absolute(options: Options) -> Options:
    """Make paths absolute. The name of a model or a recipe is a path only where there is such a file."""
    if options.get("weights"):
        options = options | {"weights": local_file(options["weights"])}
    paths = {key: absolute(str(options[key])) for key in PATHS if options.get(key)}
    meant = {key: path for key, path in paths.items() if key in ("data", "weights") or path.is_file()}
    return options | {key: str(path) for key, path in meant.items()}

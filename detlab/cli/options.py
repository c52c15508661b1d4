"""The options of `train`, which `ablate` and `swap` also take. Their types and descriptions come from the settings."""

from dataclasses import dataclass, make_dataclass
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from cyclopts import Parameter

from detlab.cfg.settings import Settings
from detlab.cli.common import ALIASES

# These settings have an option of their own. `--set` reaches all of them.
NAMES = ["data", "model", "scale", "act", "weights", "recipe", "epochs", "steps", "time", "imgsz", "batch", "lr"]
NAMES += ["tile", "seed", "device", "amp", "workers", "skip_bad", "patience", "logger"]
HINTS = get_type_hints(Settings)


def _option(name: str) -> tuple[str, Any, None]:
    """Declare a setting as a field. What is not a number is passed on as text, for the settings to check."""
    field, types = Settings.model_fields[name], get_args(HINTS[name]) or [HINTS[name]]
    hint: Any = bool if bool in types else int | str if int in types else float | str if float in types else str
    if get_origin(HINTS[name]) is tuple:  # which may be repeated
        hint = tuple[str, ...]
    stated = field.is_required() or field.default in (None, "auto", ()) or hint is bool
    description = field.description if stated else f"{field.description} The default is {field.default}."
    return name, Annotated[hint | None, Parameter(alias=ALIASES.get(name), help=description)], None


_SettingOptions: Any = make_dataclass("_SettingOptions", map(_option, NAMES), frozen=True)


@Parameter(name="*", group="Training")
@dataclass(frozen=True)
class TrainOptions(_SettingOptions):
    config: Annotated[Path | None, Parameter(alias="--hyp")] = None
    """A YAML of settings: a run's config.yaml, Ultralytics' args.yaml or YOLOv5's hyp.yaml. Options win over it."""
    set: tuple[str, ...] = ()
    """Any setting, as in --set augment.mosaic=0.5. May be repeated."""

    def given(self) -> dict[str, Any]:
        """Return the options that were given. The others leave their settings alone."""
        return {name: value for name, value in vars(self).items() if value not in (None, "", ())}


TRAIN_OPTIONS = TrainOptions()

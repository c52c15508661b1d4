"""From a study's arms to checked plans. Every mistake that can be found before the first step is raised here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from detlab.cfg.loader import Options, differences, load_settings
from detlab.cfg.settings import INCIDENTAL, Settings
from detlab.data.readers import Data
from detlab.models.sites import parse_rules
from detlab.models.spec import REGIONS
from detlab.training.plan import Plan, load_data, make_plan
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute

LEAST_POINTS, MOST_POINTS = 5, 20  # on a learning curve
NAMES = ("data", "model", "scale", "act", "weights", "recipe")  # what these name is in a plan's identity

Reader = Callable[[Settings], Data]


def data_reader() -> Reader:
    """Return a function like `load_data` that reads each dataset only once."""
    read: dict[tuple[Path, bool, bool], Data] = {}

    def reader(settings: Settings) -> Data:
        key = absolute(settings.data), settings.skip_bad, settings.allow_overlap
        if key not in read:
            read[key] = load_data(settings)
        return read[key]

    return reader


def plan_arm(name: str, options: Options, defaults: Options, read: Reader, *, remote: bool = False) -> Plan:
    """Check an arm, and return its plan for seed 0."""
    try:
        settings = load_settings(options | {"seed": 0}, defaults)
        plan = make_plan(settings, read(settings), remote=remote)
    except DetlabError as error:
        raise DetlabError(f"Arm '{name}': {error}") from error
    if settings.val_every != "auto":
        return plan
    epochs = steps_of(plan) / plan.batches
    val_every = max(min(int(plan.settings.val_every), int(epochs / LEAST_POINTS)), math.ceil(epochs / MOST_POINTS), 1)
    return replace(plan, settings=plan.settings.model_copy(update={"val_every": val_every}))


def changes_empty_region(name: str, options: Options, defaults: Options, read: Reader) -> bool:
    """Whether an arm's activation rules name a region in which its model has no activation."""
    model = plan_arm(name, options | {"act": None}, defaults, read, remote=True).model
    filled = {model.spec.layers[int(site.split(".")[1])].region for site in model.sites()}
    return any(rule.target in set(REGIONS) - filled for rule in parse_rules(options.get("act") or "silu"))


def steps_of(plan: Plan) -> int:
    return plan.settings.steps or (plan.settings.epochs or 0) * plan.batches


def refuse_incomparable(plans: Mapping[str, Plan]) -> None:
    (baseline_name, baseline), *_ = plans.items()
    if baseline.data.splits["val"].crowd.all():
        raise DetlabError(f"{baseline.settings.data}: the validation split has no box, so there is no mAP to compare.")
    seen: list[tuple[str, dict[str, Any]]] = []
    for name, plan in plans.items():
        if plan.identity["val images or labels"] != baseline.identity["val images or labels"]:
            raise DetlabError(f"Arm '{name}' has other validation data than '{baseline_name}'. Give all arms the same.")
        essence = _signature(plan)
        for other in (other for other, theirs in seen if theirs == essence):
            raise DetlabError(
                f"The arms '{other}' and '{name}' are the same model with the same settings. Leave one out."
            )
        seen.append((name, essence))


def changes_from(baseline: Plan, plan: Plan) -> dict[str, Any]:
    """Return the resolved settings in which an arm differs, by dotted key."""
    found = differences(baseline.settings.model_dump(mode="json"), plan.settings.model_dump(mode="json"))
    return {key: value for key, (_, value) in found.items() if key != "val_every"}


def may_share_weights(*plans: Plan) -> bool:
    return len({plan.identity["initial weights"] for plan in plans}) == 1


def may_share_batches(*plans: Plan) -> bool:
    first, *others = (
        (
            plan.identity["train images or labels"],
            plan.settings.augment,
            plan.settings.batch,
            plan.phases,
            steps_of(plan),
        )
        for plan in plans
    )
    return all(other == first for other in others)


def _signature(plan: Plan) -> dict[str, Any]:
    """Return all that decides what a run computes, however it was spelt."""
    settings = plan.settings.model_dump(exclude={*NAMES, *INCIDENTAL, "val_every", "epochs", "progressive"})
    return settings | plan.identity | {"steps": steps_of(plan), "phases": plan.phases}

"""From a study's arms to checked plans. Every mistake that can be found before the first step is raised here."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from detlab.cfg.loader import Options, differences, load_settings
from detlab.cfg.settings import Settings
from detlab.data.readers import VERSION, Data
from detlab.models.sites import parse_rules
from detlab.models.spec import REGIONS
from detlab.training.identity import CONTENT, INITIAL_WEIGHTS, changed_parts, deciding_settings
from detlab.training.plan import Plan, load_data, make_plan
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute

LEAST_POINTS, MOST_POINTS = 5, 20  # on a learning curve

Reader = Callable[[Settings, int], Data]


def data_reader() -> Reader:
    """Return a function like `load_data` that reads each dataset only once."""
    read: dict[tuple[Path, bool, bool, int, Path | None], Data] = {}

    def reader(settings: Settings, version: int = VERSION) -> Data:
        key = absolute(settings.data), settings.skip_bad, settings.allow_overlap, version, settings.weights
        if key not in read:
            read[key] = load_data(settings, version)
        return read[key]

    return reader


def plan_arm(
    name: str,
    options: Options,
    defaults: Options,
    read: Reader,
    version: int = VERSION,
    *,
    remote: bool = False,
    least_points: int = LEAST_POINTS,
) -> Plan:
    """Check an arm, and return its plan for seed 0."""
    try:
        settings = load_settings(options | {"seed": 0}, defaults)
        plan = make_plan(settings, read(settings, version), remote=remote)
    except DetlabError as error:
        raise DetlabError(f"Arm '{name}': {error}") from error
    if settings.val_every != "auto":
        return plan
    epochs = plan.settings.total_steps / plan.settings.batches_per_epoch
    val_every = max(min(plan.settings.val_every, int(epochs / least_points)), math.ceil(epochs / MOST_POINTS), 1)
    return replace(plan, settings=plan.settings.model_copy(update={"val_every": val_every}))


def changes_empty_region(name: str, options: Options, defaults: Options, read: Reader, version: int) -> bool:
    """Whether an arm's activation rules name a region in which its model has no activation."""
    model = plan_arm(name, options | {"act": None}, defaults, read, version, remote=True).model
    filled = {model.spec.layers[int(site.split(".")[1])].region for site in model.sites()}
    return any(rule.target in set(REGIONS) - filled for rule in parse_rules(options.get("act") or "silu"))


def refuse_incomparable(plans: Mapping[str, Plan]) -> None:
    (baseline_name, baseline), *_ = plans.items()
    if baseline.data.splits["val"].crowd.all():
        raise DetlabError(f"{baseline.settings.data}: the validation split has no box, so there is no mAP to compare.")
    for place, (name, plan) in enumerate(plans.items()):
        if plan.identity[CONTENT["val"]] != baseline.identity[CONTENT["val"]]:
            raise DetlabError(f"Arm '{name}' has other validation data than '{baseline_name}'. Give all arms the same.")
        for other in (other for other in list(plans)[:place] if are_alike(plans[other], plan)):
            raise DetlabError(
                f"The arms '{other}' and '{name}' are the same model with the same settings. Leave one out."
            )


def changes_from(baseline: Plan, plan: Plan) -> dict[str, Any]:
    """Return the resolved settings in which an arm differs, by dotted key."""
    found = differences(baseline.settings.model_dump(mode="json"), plan.settings.model_dump(mode="json"))
    return {key: value for key, (_, value) in found.items() if key != "val_every"}


def may_share_weights(*plans: Plan) -> bool:
    return len({plan.identity[INITIAL_WEIGHTS] for plan in plans}) == 1


def may_share_batches(*plans: Plan) -> bool:
    first, *others = (
        (
            plan.identity[CONTENT["train"]],
            plan.settings.augment,
            plan.settings.batch,
            plan.settings.tile,
            plan.settings.balance,
            plan.phases,
            plan.settings.total_steps,
        )
        for plan in plans
    )
    return all(other == first for other in others) and not any(plan.settings.patience for plan in plans)


def are_alike(*plans: Plan) -> bool:
    """Tell whether two plans compute the same, however they were spelt."""
    one, other = (
        (deciding_settings(plan.settings.model_dump(exclude={"epochs", "steps", "progressive"})), plan.phases)
        for plan in plans
    )
    same_length = len({plan.settings.total_steps for plan in plans}) == 1
    return same_length and not changed_parts(*(plan.identity for plan in plans)) and one == other

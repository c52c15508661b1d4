"""From a user's options, and any search that they continue, to a checked search. Nothing is written here."""

from pathlib import Path
from typing import Any

from detlab.cfg.loader import PATHS, Options, differences, load_settings, merge
from detlab.deploy.swap import load_original, plan_swap
from detlab.deploy.targets import find_target
from detlab.mixes.layers import changeable_layers
from detlab.mixes.records import STATE, Goal, SearchState
from detlab.mixes.search import Search
from detlab.models.sites import parse_activation
from detlab.training.identity import after_move, changed_parts
from detlab.training.run_folder import MAY_CHANGE
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json

AIMS = {"speedup", "max_loss"}


def read_state(folder: Path) -> SearchState | None:
    if state := read_json(folder / STATE, SearchState):
        state.options = after_move(state.options, folder, map(state.options.get, PATHS))
    return state


def plan_search(wanted: dict[str, Any], given: Options, stored: SearchState | None, started: float) -> Search:
    if stored:
        wanted = stored.goal | (dict.fromkeys(AIMS) if AIMS & wanted.keys() else {}) | wanted
    options = merge(stored.options if stored else {"recipe": "swap"}, given)
    aims = [aim for aim in AIMS if wanted.get(aim) is not None]
    if not (options.get("weights") and wanted.get("acts") and wanted.get("target") and len(aims) == 1):
        raise DetlabError("search needs --weights, --data, --acts, --target, and either --speedup or --max-loss.")
    if options.get("act"):
        raise DetlabError("search finds --act. Give the activations that it may use as --acts.")
    goal, settings = Goal.parse(wanted), load_settings(options)
    if "," in settings.device:
        raise DetlabError(f"--device {settings.device}: a search runs on one device. Name one.")
    target, original = find_target(goal.target, int8=goal.int8), load_original(settings)
    distinct = {str(parse_activation(act)): act.strip() for act in goal.acts}.values()
    if not (acts := tuple(act for act in distinct if changeable_layers(original, act))):
        raise DetlabError(f"{settings.weights} already has {goal.acts[0]} everywhere. Give other --acts.")
    goal = goal.model_copy(update={"acts": acts})

    plan = plan_swap(settings.model_copy(update={"act": acts[0]}))
    options |= plan.settings.model_dump(mode="json", include={"data", "weights", "recipe"})  # which are now absolute
    if stored:
        before, now = (load_settings(each).model_dump(mode="json") for each in (stored.options, options))
        changes = differences(before | stored.goal, now | goal.model_dump(mode="json")).items()
        free = {*MAY_CHANGE, *(() if stored.trials else AIMS)}  # what was measured serves any aim
        faults = [f"{key} was {old} and is now {new}" for key, (old, new) in changes if key not in free]
        if faults := faults or [f"the {part} changed" for part in changed_parts(stored.identity, plan.identity)]:
            raise DetlabError(f"--out holds another search: {'; '.join(faults)}. Undo that, or give another --out.")
    return Search(goal, target, plan, options, started)

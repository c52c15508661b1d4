"""A study from its definition to its summary."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from detlab.ablation.arms import data_reader, plan_arm, refuse_incomparable, steps_of
from detlab.ablation.comparison import Comparison, compare_runs
from detlab.ablation.local import default_threads, places, run_locally
from detlab.ablation.runs import Run
from detlab.ablation.study import Study
from detlab.ablation.study_folder import RECORD, SUMMARY, Record, read_record, run_folder
from detlab.cfg.loader import load_settings
from detlab.training.plan import Plan
from detlab.training.run_folder import CONFIG, opened, refuse_changes
from detlab.utils.console import log
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import write_json
from detlab.utils.folders import locked, new_folder


def run_study(study: Study, out: Path | None, *, jobs: int | None = None) -> Comparison:
    record = read_record(out) if out else Record()
    arms = study.arm_options()
    given = load_settings(next(iter(arms.values())))
    seeds = study.seed_list(given.seed)
    if given.time:
        raise DetlabError("Give a study --epochs or --set steps=N.")
    record.threads = record.threads or (
        default_threads(len(arms) * len(seeds)) if given.threads == "auto" else given.threads
    )
    shared, read = (
        {"threads": record.threads, "workers": record.threads, "plots": study.settings.get("plots", False)},
        data_reader(),
    )
    plans = {name: plan_arm(name, options, shared, read) for name, options in arms.items()}
    refuse_incomparable(plans)

    folder = out or new_folder("ablate")
    with locked(folder):
        record.study = study.model_dump(mode="json")
        record.name_folders(plans)
        _claim(folder, record, plans)
        runs = [
            Run(
                name,
                plan.settings.model_copy(update={"seed": seed}),
                run_folder(folder, record.folders[name], seed),
                steps_of(plan),
            )
            for seed in seeds
            for name, plan in plans.items()
        ]
        if waiting := [run for run in runs if not run.done]:
            _train(waiting, places(list(plans.values()), given.device, jobs), folder)
        folders = {
            name: {run.settings.seed: None if run.diverged else run.folder for run in runs if run.arm == name}
            for name in plans
        }
        comparison = compare_runs(folders, draws=study.draws, margin=study.margin)
        write_json(folder / SUMMARY, comparison)
        return comparison


def _claim(folder: Path, record: Record, plans: dict[str, Plan]) -> None:
    """An arm's folder is claimed as a run's is, so it refuses other settings, data and networks in the same way."""
    homes = {run_folder(folder, record.folders[name], 0).parent: plan for name, plan in plans.items()}
    for home, plan in homes.items():
        if (home / CONFIG).is_file():
            refuse_changes(home, plan)
    write_json(folder / RECORD, record)
    for home, plan in homes.items():
        with opened(home, plan, resume=True):
            pass


def _train(waiting: Sequence[Run], devices: Sequence[str], folder: Path) -> None:
    left = list(waiting)

    def show() -> None:
        for run in [run for run in left if run.done]:
            left.remove(run)
            log.info(f"[{len(waiting) - len(left)}/{len(waiting)}] {run}: {run.outcome()}")

    log.info(f"{len(waiting)} runs to do, {min(len(devices), len(waiting))} at a time. Writing to {folder}")
    try:
        run_locally(waiting, devices, show)
    except StoppedError as error:
        command = f"detlab ablate --out {shlex.quote(str(folder))}"
        raise StoppedError(f"Stopped and saved. Continue: {command}", error.args[1]) from None

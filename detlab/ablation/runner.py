"""Runs a study, from its definition to its report."""

import shlex
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detlab.ablation import local
from detlab.ablation.arms import changes_empty_region, data_reader, plan_arm, refuse_incomparable
from detlab.ablation.costs import Costs
from detlab.ablation.report.page import write_report
from detlab.ablation.slurm import Cluster, require_slurm
from detlab.ablation.study import Study
from detlab.ablation.study_folder import BUDGET, COSTS, RUNS, STATE, SUMMARY, StudyState, arm_folder, read_state
from detlab.ablation.summary import StudyResult, stored_summary, summarise_study
from detlab.ablation.work import (
    CostTask,
    Run,
    StepsInTime,
    StepsInTimeTask,
    Task,
    explained_disk_errors,
    format_duration,
    reporting_progress,
    seconds_left,
)
from detlab.cfg.loader import Options, load_settings, merge
from detlab.cfg.settings import Settings
from detlab.cfg.units import seconds
from detlab.deploy import require_onnx
from detlab.training.plan import Plan
from detlab.training.resolve import compiling_repays
from detlab.training.run_folder import CONFIG, opened, refuse_changes
from detlab.utils.console import log
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import read_json, write_json
from detlab.utils.folders import locked, new_folder


@dataclass(frozen=True)
class QueuedStudy:
    """A study whose jobs are on the cluster."""

    folder: Path
    finished: int
    runs: int
    command: str  # that shows the progress, and in the end the report


def run_study(
    study: Study, out: Path | None, *, jobs: int | None = None, detach: bool = False
) -> StudyResult | QueuedStudy:
    """Check every arm, do what is not yet done in `out`, and compare."""
    runner = _Runner(study, read_state(out) if out else StudyState(), jobs, detach)
    plans = runner.plan_arms()
    folder = (out or new_folder("ablate")).resolve()
    with explained_disk_errors(folder), locked(folder):
        try:
            return runner.run(folder, plans)
        except (StoppedError, KeyboardInterrupt) as error:
            number = error.signal if isinstance(error, StoppedError) else signal.SIGINT
            kept = "The jobs go on" if study.executor == "slurm" else "What was trained is saved"
            raise StoppedError(f"Stopped. {kept}. To continue: {_command(folder)}", number) from None


class _Runner:
    def __init__(self, study: Study, state: StudyState, jobs: int | None, detach: bool) -> None:
        self.study, self.state, self.jobs, self.detach = study, state, jobs, detach
        self.arms, self.read = study.arm_options(), data_reader()
        self.given = load_settings(study.settings if "data" in study.settings else next(iter(self.arms.values())))
        self.seeds = study.seed_list(self.given.seed)
        self.on_cluster = study.executor == "slurm"
        if self.on_cluster:
            require_slurm()
        elif detach:
            raise DetlabError("--detach leaves jobs on a cluster, so it needs --executor slurm.")
        if study.int8:
            require_onnx()
        if jobs is not None and not 1 <= jobs <= local.MOST_JOBS:
            raise DetlabError(f"--jobs is {jobs}. Give 1 to {local.MOST_JOBS}.")
        if state.folders and state.folders.keys().isdisjoint(self.arms):
            raise DetlabError(
                f"--out holds another study, of the arms {', '.join(state.folders)}. "
                "Keep one of them to add arms to it, or give another --out."
            )
        self._baseline: Options = {}
        self._fix_threads()

    def plan_arms(self, steps: int | None = None) -> dict[str, Plan]:
        """Plan every arm. `steps` replaces a time budget once that has been measured."""
        plans: dict[str, Plan] = {}
        for name, options in self.arms.items():
            decided = merge(options, self._shared(options, steps))
            arm = name, decided, self.state.defaults, self.read, self.state.version
            try:
                plan = plan_arm(*arm, remote=self.on_cluster)
            except DetlabError:
                if plans and self.study.skip_empty_regions and changes_empty_region(*arm):
                    continue
                raise
            plans[name] = self._like_baseline(plan, load_settings(options, self.state.defaults))
            if options.get("batch") == "auto":
                self.state.batch = plan.settings.batch
        refuse_incomparable(plans)
        return plans

    def run(self, folder: Path, plans: dict[str, Plan]) -> StudyResult | QueuedStudy:
        study, state = self.study, self.state
        state.study = study.model_dump(mode="json")
        if not state.folders:
            write_json(folder / STATE, state)
        if timed := [plan for plan in plans.values() if plan.settings.time]:
            task = StepsInTimeTask(timed[0].settings, folder / BUDGET, state.version)
            if not self._execute(folder, task, [], plans):
                return QueuedStudy(folder, 0, len(plans) * len(self.seeds), _command(folder))
            plans = self.plan_arms(_budgeted_steps(task))

        self._claim(folder, plans)
        runs = [self._run(folder, name, plan, seed) for seed in self.seeds for name, plan in plans.items()]
        for run in runs:
            run.refuse_incomplete()
        timing = CostTask(
            {name: plan.settings for name, plan in plans.items()}, folder / COSTS, study.int8, state.version
        )
        if not self._execute(folder, timing, runs, plans):
            return QueuedStudy(folder, sum(run.done for run in runs), len(runs), _command(folder))

        if not (result := stored_summary(folder, study, runs)):
            result = summarise_study(folder, study, plans, runs)
            write_report(result, study, plans)
            write_json(folder / SUMMARY, result)
        for warning in result.warnings:
            log.warning(warning)
        return result

    def _fix_threads(self) -> None:
        """The thread count changes rounding, so the first holds for the life of the study."""
        state, given = self.state, self.given.threads
        if given != "auto" and state.threads not in (None, given):
            raise DetlabError(f"The study in --out runs with threads={state.threads}. Leave out threads={given}.")
        default = self.study.slurm.cpus if self.on_cluster else local.default_threads(len(self.arms) * len(self.seeds))
        state.threads = state.threads or (default if given == "auto" else given)

    def _like_baseline(self, plan: Plan, given: Settings) -> Plan:
        """Compile and decode as the first arm does, where that is `auto`, or the arms' costs would not compare."""
        if not self._baseline:
            remote_gpu = self.on_cluster and self.study.slurm.gpus and given.compile == "auto"
            compiled = compiling_repays(plan.settings, plan.model, plan.phases) if remote_gpu else plan.settings.compile
            self._baseline = {"compile": compiled, "decoder": plan.settings.decoder}
        changes = {name: value for name, value in self._baseline.items() if getattr(given, name) == "auto"}
        return replace(plan, settings=plan.settings.model_copy(update=changes))

    def _shared(self, options: Options, steps: int | None) -> Options:
        """Return the settings that the study decides for an arm."""
        shared: Options = {"threads": self.state.threads, "plots": options.get("plots", False)}
        settings = load_settings(options)
        if steps and settings.time:
            shared["steps"] = steps
        if settings.batch == "auto" and self.state.batch:
            shared["batch"] = self.state.batch
        if self.on_cluster:
            shared["device"] = "cpu"  # for the checks: a login node has no GPU
            if self.study.slurm.gpus and settings.amp == "auto":
                shared["amp"] = "bf16"
            if settings.batch == "auto" and "batch" not in shared:
                raise DetlabError("--batch auto cannot see the cluster's devices from here. Give a number.")
        return shared

    def _claim(self, folder: Path, plans: Mapping[str, Plan]) -> None:
        """An arm's folder is claimed as a run's is, so it refuses other settings, data and networks in the same way."""
        self.state.name_folders(plans, taken=[path.name for path in folder.glob(f"{RUNS}/*")])
        homes = {arm_folder(folder, self.state, name): plan for name, plan in plans.items()}
        for home, plan in homes.items():
            if (home / CONFIG).is_file():
                refuse_changes(home, plan)
        write_json(folder / STATE, self.state)
        for home, plan in homes.items():
            with opened(home, plan, resume=True):
                pass

    def _run(self, folder: Path, name: str, plan: Plan, seed: int) -> Run:
        changes = {"seed": seed}
        if self.on_cluster and self.given.workers == "auto":
            changes["workers"] = self.study.slurm.cpus
        home = arm_folder(folder, self.state, name)
        return Run(
            name,
            plan.settings.model_copy(update=changes),
            home / f"seed{seed}",
            plan.settings.total_steps,
            self.study.int8,
            self.state.version,
        )

    def _execute(self, folder: Path, measurement: Task, runs: Sequence[Run], plans: Mapping[str, Plan]) -> bool:
        """Carry out a measurement, which has its device to itself, and the runs. Return whether all is done."""
        tasks = [task for task in (measurement, *runs) if not task.done]
        if not tasks:
            return True
        if self.on_cluster:
            cluster = Cluster(self.study.slurm, folder)
            cluster.submit(tasks)
            if not self.detach:
                cluster.wait([measurement])
                _log_estimate(folder, runs, plans, self.study.slurm.parallel)
                with reporting_progress(runs) as report:
                    cluster.wait(runs, report)
            return not self.detach

        devices = local.places(list(plans.values()), self.given.device, self.jobs)
        if not measurement.done:
            log.info(f"Measuring {measurement}.")
            measurement.carry_out(self.read, devices[0])
        if waiting := [run for run in runs if not run.done]:
            log.info(f"Running {min(len(devices), len(waiting))} at a time. Writing to {folder}")
            _log_estimate(folder, runs, plans, local.full_speed_runs(devices, waiting[0].settings.threads))
            with reporting_progress(runs) as report:
                local.run_locally(waiting, devices, self.read, report)
        return True


def _budgeted_steps(task: StepsInTimeTask) -> int:
    budget = read_json(task.path, StepsInTime)
    assert budget
    if seconds(budget.time) != seconds(str(task.settings.time)):
        raise DetlabError(
            f"{task.path.parent} holds another study: time was {budget.time} and is now {task.settings.time}. "
            "Undo that, or give another --out."
        )
    log.info(f"In {budget.time} the baseline takes {budget.steps:,} steps, which every arm gets.")
    return budget.steps


def _log_estimate(folder: Path, runs: Sequence[Run], plans: Mapping[str, Plan], at_once: int) -> None:
    if (waiting := [run for run in runs if not run.done]) and (costs := read_json(folder / COSTS, Costs)):
        times = [seconds_left(run, plans[run.arm], costs.arms[run.arm]) for run in waiting]
        total = max(sum(times) / at_once, *times)
        log.info(f"{len(waiting)} of {len(runs)} runs are left, which should take about {format_duration(total)}.")


def _command(folder: Path) -> str:
    return f"detlab ablate --out {shlex.quote(str(folder))}"

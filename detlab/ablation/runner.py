"""Runs a study, from its definition to its report."""

import math
import shlex
import signal
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from detlab.ablation import local
from detlab.ablation.allocation import next_round, open_arms
from detlab.ablation.costs import Costs
from detlab.ablation.deployment import detections_file
from detlab.ablation.design import Design
from detlab.ablation.report.page import write_report
from detlab.ablation.samples import Resampler
from detlab.ablation.slurm import Cluster, require_slurm
from detlab.ablation.study import Study
from detlab.ablation.study_folder import (
    BUDGET,
    COSTS,
    FIRST_STAGES,
    RUNS,
    STATE,
    SUMMARY,
    TUNING,
    StudyState,
    read_state,
)
from detlab.ablation.summary import StudyResult, sample_runs, stored_summary, summarise_study
from detlab.ablation.tuning import best_rate, next_trials
from detlab.ablation.verdicts import compare_arms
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
from detlab.cfg.units import seconds
from detlab.evaluation.scoring import PREDICTIONS_FILE
from detlab.training.plan import Plan
from detlab.training.results import read_result
from detlab.training.run_folder import CONFIG, opened, refuse_changes
from detlab.utils.console import log, without_repeats
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import read_json, write_json
from detlab.utils.folders import locked, new_folder

REPORT_SECONDS = 10  # of a budget, for the last look and the report


@dataclass(frozen=True)
class QueuedStudy:
    """A study whose jobs are on the cluster."""

    folder: Path
    finished: int
    runs: int
    command: str  # that shows the progress, and in the end the report


@dataclass
class _Queued(Exception):  # noqa: N818
    """Tasks that the study needs are on the cluster, and the command does not wait for them."""

    finished: int  # of the verdict's runs


@without_repeats()
def run_study(
    study: Study, out: Path | None, *, jobs: int | None = None, detach: bool = False, started: float | None = None
) -> StudyResult | QueuedStudy:
    """Check every arm, do what is not yet done in `out`, and compare. A budget counts from `started`."""
    deadline = (started or time.time()) + seconds(study.budget) if study.budget else None
    _refuse_impossible(study, jobs, detach)
    design = Design(study, read_state(out) if out else StudyState())
    folder = (out or new_folder("ablate")).resolve()
    with explained_disk_errors(folder), locked(folder), _Runner(design, folder, jobs, detach) as runner:
        try:
            return runner.run(deadline)
        except _Queued as queued:
            return QueuedStudy(folder, queued.finished, len(design.plans) * design.seeds, _command(folder))
        except (StoppedError, KeyboardInterrupt) as error:
            number = error.signal if isinstance(error, StoppedError) else signal.SIGINT
            kept = "The jobs go on" if study.executor == "slurm" else "What was trained is saved"
            rest = f" --budget {max(deadline - time.time(), 1):.0f}s" if deadline else ""
            raise StoppedError(f"Stopped. {kept}. To continue: {_command(folder)}{rest}", number) from None


def _refuse_impossible(study: Study, jobs: int | None, detach: bool) -> None:
    if study.executor == "slurm":
        if study.budget:
            raise DetlabError("--budget cannot know how long a cluster's jobs will wait. Give --seeds.")
        require_slurm()
    elif detach:
        raise DetlabError("--detach leaves jobs on a cluster, so it needs --executor slurm.")
    if jobs is not None and not 1 <= jobs <= local.MOST_JOBS:
        raise DetlabError(f"--jobs is {jobs}. Give 1 to {local.MOST_JOBS}.")


class _Runner(ExitStack):
    def __init__(self, design: Design, folder: Path, jobs: int | None, detach: bool) -> None:
        super().__init__()
        self.design, self.folder, self.jobs, self.detach = design, folder, jobs, detach
        self.study, self.state, self.sampler = design.study, design.state, Resampler(design.study.draws)

    def run(self, deadline: float | None) -> StudyResult:
        design, folder, study, state = self.design, self.folder, self.study, self.state
        before, state.study = state.study, study.model_dump(mode="json")
        if before.get("seeds") != state.study["seeds"]:  # and so they were asked for, whatever a budget gave
            state.seed_counts = {name: max(count, design.seeds) for name, count in state.seed_counts.items()}
        if not state.folders:
            write_json(folder / STATE, state)
        if timed := [plan for plan in design.plans.values() if plan.settings.time]:
            task = StepsInTimeTask(timed[0].settings, folder / BUDGET, state.version)
            self._execute([], task)
            design.steps = _budgeted_steps(task)
            design.plan_arms()
        trials = self._tune() if study.tune_lr else {}

        self._claim(RUNS, design.plans)
        self._claim(FIRST_STAGES, design.first_stages)
        if deadline:
            runs = self._spend(deadline)
        else:
            counts = {name: state.seed_counts.get(name, design.seeds) for name in design.plans}
            self._execute(runs := design.runs(folder, counts))
        if state.seed_counts and len(runs) > max(state.ends, default=0):
            state.ends.append(len(runs))
            write_json(folder / STATE, state)

        if not (result := stored_summary(folder, study, runs)):
            result = summarise_study(folder, study, design.plans, runs, self.sampler, trials, len(state.ends))
            write_report(result, study, design.plans)
            write_json(folder / SUMMARY, result)
        for warning in result.warnings:
            log.warning(warning)
        return result

    def _tune(self) -> dict[str, dict[float, float]]:
        """Give each arm its learning rate, and return the mAP at each rate that it tried."""
        design, trial = self.design, partial(self.design.trial, self.folder)
        trials: dict[str, dict[int, float]] = {name: {} for name in design.trained_as.values()}
        self._claim(TUNING, {name: design.trained[name] for name in trials})
        while wanted := {(name, each): trial(name, each) for name in trials for each in next_trials(trials[name])}:
            self._execute(list(wanted.values()))
            for (name, doublings), run in wanted.items():
                trials[name][doublings] = (result.mAP or 0) if (result := read_result(run.folder)) else 0
        tried = {}
        for name, host in design.trained_as.items():
            design.rates[name] = best_rate(design.trained[host].settings.lr, trials[host])
            tried[name] = {trial(host, doublings).settings.lr: ap for doublings, ap in sorted(trials[host].items())}
        log.info(f"Learning rates: {', '.join(f'{name} {rate:g}' for name, rate in design.rates.items())}.")
        design.plan_arms()
        return tried

    def _spend(self, deadline: float) -> list[Run]:
        """Add rounds of seeds until every arm is settled or no round fits. Each arm gets one seed in any case."""
        design, state, references = self.design, self.state, self.study.references(self.design.plans)
        self._execute([])
        workers = len(self._workers.devices)
        given = design.runs(self.folder, dict.fromkeys(design.plans, design.seeds))
        done = Counter(run.arm for run in given if run.done)
        counts = {name: max(state.seed_counts.get(name, 0), done[name], 1) for name in design.plans}
        while True:
            state.seed_counts |= counts
            write_json(self.folder / STATE, state)
            runs, began = design.runs(self.folder, counts), time.time()
            fresh = [run for run in runs if not run.progress()]
            self._execute(runs)
            if fresh:
                state.run_seconds = (time.time() - began) / math.ceil(len(fresh) / workers)
                write_json(self.folder / STATE, state)
            if not (unsettled := self._open_arms(runs, references)):
                log.info("No arm is left that more seeds could settle.")
                return runs
            needed = {name: counts[name] for name in counts if name in {*unsettled, *map(references.get, unsettled)}}
            slowest = max((result.seconds for run in runs if (result := read_result(run.folder))), default=1)
            left = deadline - REPORT_SECONDS - time.time()
            least = workers if any(run.first for run in runs) else 1  # swaps wait for the fine-tuning of their seed
            raised = next_round(needed, workers, left / (state.run_seconds or slowest), least)
            rest = f"{format_duration(left)} of the budget left" if raised else "no time for another seed"
            log.info(f"Still open, with {rest}: {', '.join(sorted(unsettled))}.")
            if not raised:
                return runs
            counts |= raised

    def _open_arms(self, runs: Sequence[Run], references: Mapping[str, str]) -> set[str]:
        """Name the arms that are not settled in PyTorch, or on the target that decides."""
        unsettled: set[str] = set()
        for detections in (PREDICTIONS_FILE, *map(detections_file, self.design.targets[-1:])):
            arms = sample_runs(self.sampler, runs, detections)
            look = compare_arms(arms, self.sampler, self.study.margin, references, budgets=1, early=True)
            unsettled |= open_arms(look, self.design.seeds)
        return unsettled

    def _claim(self, part: str, plans: Mapping[str, Plan]) -> None:
        """An arm's folder is claimed as a run's is, so it refuses other settings, data and networks in the same way."""
        self.state.name_folders(plans, taken=[path.name for path in self.folder.glob(f"{RUNS}/*")])
        homes = {self.folder / part / self.state.folders[name]: plan for name, plan in plans.items()}
        for home, plan in homes.items():
            if (home / CONFIG).is_file():
                refuse_changes(home, plan)
        write_json(self.folder / STATE, self.state)
        for home, plan in homes.items():
            with opened(home, plan, resume=True):
                pass

    @cached_property
    def _workers(self) -> local.Workers:
        devices = local.places(list(self.design.plans.values()), self.design.given.device, self.jobs)
        return self.enter_context(local.Workers(devices, self.design.read))

    def _execute(self, runs: Sequence[Run], measurement: Task | None = None) -> None:
        """Carry out what is not done: a measurement, which has its device to itself, and the runs."""
        folder, plans = self.folder, self.design.plans
        arms = {name: plan.settings for name, plan in plans.items()}
        measurement = measurement or CostTask(arms, folder / COSTS, self.design.targets, self.state.version)
        for run in runs:
            run.refuse_incomplete()
        firsts = {run.first.folder: run.first for run in runs if run.first and not run.done}
        firsts |= {run.folder: run for run in runs if run.folder in firsts}
        if self.design.on_cluster:
            for batch in (list(firsts.values()), runs) if firsts else (runs,):
                self._submit(batch, measurement, finished=sum(run.done and not run.stage for run in runs))
            return

        if not measurement.done:
            log.info(f"Measuring {measurement}.")
            measurement.carry_out(self.design.read, self._workers.devices[0])
        runs = [*firsts.values(), *(run for run in runs if run.folder not in firsts)]
        if waiting := [run for run in runs if not run.done]:
            devices = self._workers.devices
            log.info(f"Running {min(len(devices), len(waiting))} at a time. Writing to {folder}")
            _log_estimate(folder, runs, plans, local.full_speed_runs(devices, waiting[0].settings.threads))
            with reporting_progress(runs) as report:
                self._workers.carry_out(waiting, report)

    def _submit(self, runs: Sequence[Run], measurement: Task, finished: int) -> None:
        if tasks := [task for task in (measurement, *runs) if not task.done]:
            cluster = Cluster(self.study.slurm, self.folder)
            cluster.submit(tasks)
            if self.detach:
                raise _Queued(finished)
            cluster.wait([measurement])
            _log_estimate(self.folder, runs, self.design.plans, self.study.slurm.parallel)
            with reporting_progress(runs) as report:
                cluster.wait(runs, report)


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

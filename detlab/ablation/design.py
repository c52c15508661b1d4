"""From a study to its runs, with what the study decides for them: threads, batch, steps, learning rates and routes."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from detlab.ablation import local
from detlab.ablation.arms import (
    LEAST_POINTS,
    are_alike,
    changes_empty_region,
    data_reader,
    plan_arm,
    refuse_incomparable,
)
from detlab.ablation.deployment import targets_of
from detlab.ablation.route import swap_settings
from detlab.ablation.study import Study
from detlab.ablation.study_folder import FIRST_STAGES, RUNS, TUNING, StudyState
from detlab.ablation.tuning import trial_settings
from detlab.ablation.work import Run
from detlab.cfg.loader import Options, load_settings, merge
from detlab.cfg.settings import ResolvedSettings, Settings
from detlab.training.plan import Plan
from detlab.training.resolve import compiling_repays
from detlab.training.results import LAST
from detlab.utils.errors import DetlabError


class Design:
    """Every arm is planned and checked when this is made, and again by `plan_arms` after a decision."""

    def __init__(self, study: Study, state: StudyState) -> None:
        self.study, self.state = study, state
        self.targets = targets_of(study)
        self.arms, self.read = study.arm_options(), data_reader()
        self.given = load_settings(study.settings if "data" in study.settings else next(iter(self.arms.values())))
        self.seeds = len(study.seed_list(self.given.seed))
        self.on_cluster = study.executor == "slurm"
        self.steps: int | None = None  # that a time budget came to
        self.rates: dict[str, float] = {}  # that tuning found, by arm
        self._baseline: Options = {}
        self._refuse_contradictions()
        self._fix_threads()
        self.plan_arms()

    def plan_arms(self) -> None:
        self.plans: dict[str, Plan] = {}
        for name, options in self.arms.items():
            try:
                self.plans[name] = self._plan(name)
            except DetlabError:
                arm = name, merge(options, self._decided(name)), self.state.defaults, self.read, self.state.version
                if self.plans and self.study.skip_empty_regions and changes_empty_region(*arm):
                    continue
                raise
            if options.get("batch") == "auto":
                self.state.batch = self.plans[name].settings.batch
        refuse_incomparable(self.plans)

        # An arm that swaps shares its trials and its fine-tuning with its like, at best with one that does not swap.
        self.trained = {name: self._before_swap(name) or plan for name, plan in self.plans.items()}
        self._swapping = {name for name, plan in self.plans.items() if self.trained[name] is not plan}
        hosts = sorted(self.plans, key=lambda name: (name not in self.state.hosts, name in self._swapping))
        self.trained_as = {
            name: next(host for host in hosts if are_alike(self.trained[host], plan))
            for name, plan in self.trained.items()
        }
        self.state.hosts = sorted({*self.trained_as.values()})  # which stay so, whatever arms are added
        for name in self._swapping:  # so that the report gives the recipe that they are trained with
            recipe = self.trained[name].settings.model_dump(include={"lr", "pretrained_lr", "freeze_bn"})
            self.plans[name] = replace(self.plans[name], settings=self.plans[name].settings.model_copy(update=recipe))
        self.first_stages = {name: self.trained[name] for name in self._swapping & {*self.state.hosts}}

    def runs(self, folder: Path, counts: Mapping[str, int]) -> list[Run]:
        """Return so many runs of each arm, seed by seed. Those that a budget added need no diagnostics."""
        untimed = tuple(replace(target, timer=None) for target in self.targets)  # a worker needs no user's board
        return [
            replace(self._seeded(folder, name, seed), targets=untimed, diagnosed=place < self.seeds)
            for place, seed in enumerate(self.study.seed_list(self.given.seed, max(counts.values())))
            for name in self.plans
            if place < counts[name]
        ]

    def trial(self, folder: Path, name: str, doublings: int) -> Run:
        settings = trial_settings(self.trained[name], doublings)
        return self._run(folder / TUNING, name, settings, f"lr{settings.lr:g}", f"trying lr={settings.lr:g}")

    def _seeded(self, folder: Path, name: str, seed: int) -> Run:
        def run(part: str, name: str, plan: Plan, stage: str = "") -> Run:
            settings = plan.settings.model_copy(update={"seed": seed})
            return self._run(folder / part, name, settings, f"seed{seed}", stage)

        whole = run(RUNS, name, self.plans[name])
        if name not in self._swapping:
            return whole
        host = self.trained_as[name]
        if host in self.first_stages:
            first = run(FIRST_STAGES, host, self.first_stages[host], f"the stage before a swap, seed {seed}")
        else:
            first = run(RUNS, host, self.plans[host])
        swap = swap_settings(whole.settings, first.folder / LAST, self.state.defaults)
        return replace(whole, first=first, swap=swap, steps=swap.steps or 1)

    def _run(self, part: Path, name: str, settings: ResolvedSettings, leaf: str, stage: str) -> Run:
        if self.on_cluster and self.given.workers == "auto":
            settings = settings.model_copy(update={"workers": self.study.slurm.cpus})
        folder = part / self.state.folders[name] / leaf
        return Run(name, settings, folder, settings.total_steps, version=self.state.version, stage=stage)

    def _plan(self, name: str, **changes: object) -> Plan:
        options, state = self.arms[name], self.state
        points = 1 if self.study.budget or state.seed_counts else LEAST_POINTS  # a budget is for the verdict
        arm = name, merge(options, self._decided(name) | changes), state.defaults, self.read, state.version
        plan = plan_arm(*arm, remote=self.on_cluster, least_points=points)
        return self._like_baseline(plan, load_settings(options, state.defaults))

    def _before_swap(self, name: str) -> Plan | None:
        """Plan the arm under the activations of its weights, if it is to swap them for its own."""
        if self.study.route != "swap" or not self.plans[name].new_activations:
            return None
        unchanged = self._plan(name, act=None)
        return None if unchanged.new_activations else unchanged  # as where --model changes them

    def _refuse_contradictions(self) -> None:
        study, state = self.study, self.state
        if state.folders and state.folders.keys().isdisjoint(self.arms):
            raise DetlabError(
                f"--out holds another study, of the arms {', '.join(state.folders)}. "
                "Keep one of them to add arms to it, or give another --out."
            )
        for key in ("tune_lr", "route") if state.folders else ():
            if (begun := state.study[key]) != getattr(study, key):
                raise DetlabError(f"The study in --out began with {key}: {begun}. Keep that, or give another --out.")
        if study.tune_lr and ("lr" in study.axes or {"lr"} in [set(each or ()) for each in study.arms.values()]):
            raise DetlabError("--tune-lr finds each arm's learning rate, so arms cannot differ in it alone. Drop one.")

    def _fix_threads(self) -> None:
        """The thread count changes rounding, so the first holds for the life of the study."""
        state, given = self.state, self.given.threads
        if given != "auto" and state.threads not in (None, given):
            raise DetlabError(f"The study in --out runs with threads={state.threads}. Leave out threads={given}.")
        default = self.study.slurm.cpus if self.on_cluster else local.default_threads(len(self.arms) * self.seeds)
        state.threads = state.threads or (default if given == "auto" else given)

    def _like_baseline(self, plan: Plan, given: Settings) -> Plan:
        """Compile and decode as the first arm does, where that is `auto`, or the arms' costs would not compare."""
        if not self._baseline:
            remote_gpu = self.on_cluster and self.study.slurm.gpus and given.compile == "auto"
            compiled = compiling_repays(plan.settings, plan.model, plan.phases) if remote_gpu else plan.settings.compile
            self._baseline = {"compile": compiled, "decoder": plan.settings.decoder}
        changes = {name: value for name, value in self._baseline.items() if getattr(given, name) == "auto"}
        return replace(plan, settings=plan.settings.model_copy(update=changes))

    def _decided(self, name: str) -> Options:
        """Return the settings that the study decides for an arm."""
        options = self.arms[name]
        shared: Options = {"threads": self.state.threads, "plots": options.get("plots", False)}
        settings = load_settings(options)
        if self.steps and settings.time:
            shared["steps"] = self.steps
        if name in self.rates:
            shared["lr"] = self.rates[name]
        if settings.batch == "auto" and self.state.batch:
            shared["batch"] = self.state.batch
        if self.on_cluster:
            shared["device"] = "cpu"  # for the checks: a login node has no GPU
            if self.study.slurm.gpus and settings.amp == "auto":
                shared["amp"] = "bf16"
            if settings.batch == "auto" and "batch" not in shared:
                raise DetlabError("--batch auto cannot see the cluster's devices from here. Give a number.")
        return shared

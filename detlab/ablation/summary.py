"""What a finished study found. It is kept as `summary.json`, and the report is drawn from it."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from detlab import __version__
from detlab.ablation.arms import changes_from, may_share_batches, may_share_weights
from detlab.ablation.comparison import Arm, Comparison, Effect
from detlab.ablation.costs import Cost, Costs
from detlab.ablation.deployment import ArmsOnTarget, detections_file
from detlab.ablation.diagnostics import MEASURES, LayerDiagnostics
from detlab.ablation.recommendation import Recommendation, arm_costs, recommend
from detlab.ablation.samples import Resampler
from detlab.ablation.study import Study
from detlab.ablation.study_folder import COSTS, DIAGNOSTICS, REPORT, SUMMARY
from detlab.ablation.verdicts import Arms, compare_arms, factor_effects, sample_arms
from detlab.ablation.work import Run
from detlab.evaluation.scoring import PREDICTIONS_FILE
from detlab.models.weights import load_weights
from detlab.training.identity import ENVIRONMENT
from detlab.training.plan import Plan
from detlab.training.results import DIVERGED, RESULT, TrainResult, read_result
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_json, to_json

VERSIONS = ("detlab", "python", "torch", "numpy", "device", "system")
BUSY_CORES = 0.5  # that other programs may use before timings deserve a warning
METHOD = 5  # raise it when the same runs would get another summary, so that stored ones are made again
NEARLY = 0.9
MOST_IN_TITLE = 5
MOST_WITH_FIGURES = 3  # arms of one verdict whose differences the sentence gives
PHRASES = {  # for one arm, and for several
    "better": ("is better", "are better"),
    "worse": ("is worse", "are worse"),
    "equivalent": ("is equivalent", "are equivalent"),
    "undecided": ("cannot be told from it yet",) * 2,
    "diverged": ("diverged", "diverged"),
}


@dataclass(frozen=True)
class CurveBand:
    """A figure at some epochs: the mean over the seeds, and their range."""

    epochs: list[float]
    mean: list[float]
    low: list[float]
    high: list[float]

    def reaches(self, target: float) -> float | None:
        """The first of the epochs at which the mean is at `target`, rounding aside."""
        return next((epoch for epoch, mean in zip(self.epochs, self.mean, strict=True) if mean > target - 1e-8), None)


@dataclass(frozen=True)
class OnnxScores:
    """The mAP50-95 of a run's two files. Both take square images, so they differ by quantisation alone."""

    fp32: float | None
    int8: float | None


@dataclass(frozen=True, kw_only=True)
class ArmDetails:
    """What a study records of one arm besides its verdict. Curves and diagnostics are over the runs that finished."""

    folder: str  # within the study's
    changes: dict[str, Any]  # the settings in which it differs from the baseline
    steps: int
    same_initial_weights: bool | None  # as the baseline's, seed by seed; None if no pair finished, or after a swap
    same_batches: bool | None
    skipped_steps: int
    divergences: dict[int, str]  # what happened, by seed
    AP_curve: CurveBand
    loss_curve: CurveBand
    epochs_to_baseline: float | None  # until the mean mAP first reaches the baseline's final one
    epochs_to_nearly_baseline: float | None  # and 90% of it
    layers: list[LayerDiagnostics]  # the mean over the seeds
    cost: Cost
    onnx: dict[int, OnnxScores] = field(default_factory=dict)  # by seed, with `int8` on ONNX Runtime
    data_counts: dict[str, int] = field(default_factory=dict)  # boxes and images that were mended or left out, by kind
    swapped: bool  # whether it was fine-tuned under its weights' activations, and then swapped
    lr: float
    trials: dict[float, float]  # with `tune_lr`, the mAP at each learning rate that was tried


@dataclass(frozen=True, kw_only=True)
class StudyResult(Comparison):
    title: str
    recommendation: Recommendation
    conclusion: str
    effects: list[Effect]  # of each factor, where several are crossed
    conditions: str  # the model, the data and the budget that the conclusion holds for
    warnings: list[str]
    details: dict[str, ArmDetails]  # by arm
    timed_on: str
    int8: bool
    targets: list[ArmsOnTarget]  # the last is the one that the recommendation is for
    versions: dict[str, list[str]]  # all that the runs met
    report: Path
    data_counts: dict[str, int] = field(default_factory=dict)  # the baseline's
    basis: str  # a digest of what this was made from
    version: Literal[1] = 1


def stored_summary(folder: Path, study: Study, runs: Sequence[Run]) -> StudyResult | None:
    """Return the summary in `folder`, if it and its report are those of these runs."""
    try:
        stored = read_json(folder / SUMMARY, StudyResult)
    except DetlabError:
        return None
    if stored and stored.basis == _basis(folder, study, runs) and (folder / REPORT).is_file():
        return replace(stored, report=folder / REPORT)
    return None


def sample_runs(sampler: Resampler, runs: Sequence[Run], detections: str = PREDICTIONS_FILE) -> Arms:
    folders: dict[str, dict[int, Path | None]] = defaultdict(dict)
    for run in runs:
        folders[run.arm][run.settings.seed] = None if run.diverged else run.folder
    return sample_arms(sampler, folders, detections)


def summarise_study(
    folder: Path,
    study: Study,
    plans: Mapping[str, Plan],
    runs: Sequence[Run],
    sampler: Resampler,
    trials: Mapping[str, dict[float, float]],
    budgets: int,
) -> StudyResult:
    arms = {name: {run.settings.seed: run for run in runs if run.arm == name} for name in plans}
    sampled = sample_runs(sampler, runs)
    comparison = compare_arms(sampled, sampler, study.margin, study.references(plans), budgets=budgets)
    costs = read_json(folder / COSTS, Costs)
    assert costs
    details = {
        name: _details(name, arms, plans, comparison, costs.arms[name], trials.get(name, {}), folder) for name in arms
    }
    targets, deciding = [], comparison
    for target in runs[0].targets:
        as_deployed = sample_runs(sampler, runs, detections_file(target))
        deciding = compare_arms(as_deployed, sampler, study.margin, study.references(plans), budgets=budgets)
        priced = {name: costs.targets[target.label][name] for name in plans}
        targets.append(ArmsOnTarget(target.name, target.int8, target.label, deciding.arms, priced))
    recommendation = recommend(deciding, arm_costs(plans, costs, targets[-1].label if targets else None))
    if targets:
        by = ", by Vela's estimate of cycles" if runs[0].targets[-1].estimated else ""
        recommendation = replace(recommendation, reason=f"{recommendation.reason} This is on {targets[-1].label}{by}.")
    if [each.target for each in targets] == ["onnxruntime"] * 2:
        for fp32, int8 in zip(*(each.arms for each in targets), strict=True):
            pairs = zip(fp32.runs, int8.runs, strict=True)
            details[fp32.name].onnx.update({a.seed or 0: OnnxScores(a.AP, b.AP) for a, b in pairs if a.AP is not None})
    environments = [read_json(run.folder / ENVIRONMENT, dict[str, Any]) or {} for run in runs]
    versions = {key: sorted({str(each[key]) for each in environments if key in each}) for key in VERSIONS}
    return StudyResult(
        **vars(comparison),
        title=study.title or (_join(list(plans)) if len(plans) <= MOST_IN_TITLE else f"A study of {len(plans)} arms"),
        recommendation=recommendation,
        conclusion=" ".join([conclusion(comparison), *_origins(plans, details)]),
        effects=factor_effects(sampled, study.arm_levels(), study.margin, budgets),
        conditions=conditions(
            list(plans.values()), sorted(map(len, arms.values())), study.tune_lr, any(run.swap for run in runs)
        ),
        warnings=_warnings(study, details, plans, costs, versions),
        details=details,
        timed_on=f"{costs.device}, {costs.threads} thread{'s' if costs.threads > 1 else ''}",
        int8=study.int8,
        targets=targets,
        versions=versions,
        report=folder / REPORT,
        data_counts=details[comparison.baseline].data_counts,
        basis=_basis(folder, study, runs),
    )


def _details(
    name: str,
    arms: Mapping[str, Mapping[int, Run]],
    plans: Mapping[str, Plan],
    comparison: Comparison,
    cost: Cost,
    trials: dict[float, float],
    folder: Path,
) -> ArmDetails:
    runs, plan, target = arms[name], plans[name], comparison.arms[0].AP
    ours, theirs = _results(runs), _results(arms[comparison.baseline])
    direct = not any(run.swap for run in (*runs.values(), *arms[comparison.baseline].values()))
    pairs = [(ours[seed], theirs[seed]) for seed in ours if seed in theirs and direct]
    rows = [row for seed in ours for row in runs[seed].curve()]
    ap = _band([(row["step"] / plan.settings.batches_per_epoch, row["AP"]) for row in rows if "AP" in row])
    losses = [
        (row["step"] / plan.settings.batches_per_epoch, [row[key] for key in row if key.startswith("loss/")])
        for row in rows
    ]
    swapped = any(run.swap for run in runs.values())
    complete = len(ours) == len(runs) and not swapped
    return ArmDetails(
        folder=next(iter(runs.values())).folder.parent.relative_to(folder).as_posix(),
        changes=changes_from(plans[comparison.baseline], plan),
        steps=plan.settings.total_steps,
        same_initial_weights=all(a.initial_weights == b.initial_weights for a, b in pairs) if pairs else None,
        same_batches=all(a.batches == b.batches for a, b in pairs) if pairs else None,
        skipped_steps=sum(result.skipped_steps for result in ours.values()),
        divergences={seed: (run.folder / DIVERGED).read_text().strip() for seed, run in runs.items() if run.diverged},
        AP_curve=ap,
        loss_curve=_band([(epoch, sum(terms)) for epoch, terms in losses if terms]),
        epochs_to_baseline=ap.reaches(target) if target and complete else None,
        epochs_to_nearly_baseline=ap.reaches(NEARLY * target) if target and complete else None,
        layers=_mean_layers(
            [found for seed in ours if (found := read_json(runs[seed].folder / DIAGNOSTICS, list[LayerDiagnostics]))]
        ),
        cost=cost,
        swapped=swapped,
        lr=plan.settings.lr,
        trials=trials,
        data_counts=plan.data.counts | next((result.data_counts for result in ours.values()), {}),
    )


def _results(runs: Mapping[int, Run]) -> dict[int, TrainResult]:
    return {seed: result for seed, run in runs.items() if (result := read_result(run.folder))}


def _band(points: Sequence[tuple[float, float]]) -> CurveBand:
    by_epoch = defaultdict(list)
    for epoch, value in sorted(points):
        by_epoch[epoch].append(value)
    values = by_epoch.values()
    return CurveBand(list(by_epoch), list(map(fmean, values)), list(map(min, values)), list(map(max, values)))


def _mean_layers(runs: Sequence[list[LayerDiagnostics]]) -> list[LayerDiagnostics]:
    def mean(layers: Sequence[LayerDiagnostics], measure: str) -> Any:
        values = [getattr(layer, measure) for layer in layers]
        return None if None in values else fmean(values)

    return [replace(same[0], **{key: mean(same, key) for key in MEASURES}) for same in zip(*runs, strict=True)]


def _warnings(
    study: Study,
    details: Mapping[str, ArmDetails],
    plans: Mapping[str, Plan],
    costs: Costs,
    versions: Mapping[str, list[str]],
) -> list[str]:
    baseline, left_out = next(iter(plans.values())), [name for name in study.arm_options() if name not in plans]
    warnings = [f"The arm '{name}' is left out: its model has no activation in that region." for name in left_out]
    for name, arm in details.items():
        for what, same, expected in (
            ("initial weights", arm.same_initial_weights, may_share_weights(baseline, plans[name])),
            ("batches", arm.same_batches, may_share_batches(baseline, plans[name])),
        ):
            if expected and same is False:
                warnings.append(f"'{name}' should have had the baseline's {what}, and did not. Its pairing is weaker.")
        for label, priced in costs.targets.items():
            if priced[name].hides_time_from(priced[next(iter(plans))]):
                warnings.append(f"'{name}' leaves operators to the CPU on {label}, whose time is not in its estimate.")
        if arm.trials and arm.lr in (min(arm.trials), max(arm.trials)):
            warnings.append(f"'{name}' did best at the last learning rate that it tried, {arm.lr:g}.")
    for key in ("detlab", "torch", "device"):
        if len(versions[key]) > 1:
            warnings.append(f"The runs differ in their {key}: {', '.join(versions[key])}.")
    if costs.busy_cores > BUSY_CORES:
        warnings.append(
            f"Other programs kept {costs.busy_cores:.1f} cores busy while the arms were timed. "
            f"To time them again, delete {COSTS} and repeat the command."
        )
    return warnings


def _basis(folder: Path, study: Study, runs: Sequence[Run]) -> str:
    files = [folder / COSTS, *(run.folder / (DIVERGED if run.diverged else RESULT) for run in runs)]
    definition = to_json([__version__, METHOD, study.model_dump(mode="json"), list(map(str, runs))])
    return hashlib.sha256(b"".join([definition, *(file.read_bytes() for file in files)])).hexdigest()[:16]


def conclusion(comparison: Comparison) -> str:
    """Give each arm's verdict, in a sentence for each reference."""
    if (baseline := comparison.arms[0]).AP is None:
        return f"The baseline, {baseline.name}, diverged, so no arm can be compared with it."
    sentences = []
    for reference in comparison.arms:
        clauses = []
        for verdict, (singular, plural) in PHRASES.items():
            if arms := [arm for arm in comparison.arms if (arm.reference, arm.verdict) == (reference.name, verdict)]:
                names = [_with_figure(arm) if len(arms) <= MOST_WITH_FIGURES else arm.name for arm in arms]
                clauses.append(f"{_join(names)} {plural if len(arms) > 1 else singular}")
        if clauses and reference.AP is not None:
            sentences.append(f"Against {reference.name} ({100 * reference.AP:.1f} mAP50-95): {'; '.join(clauses)}.")
    return " ".join(sentences)


def _origins(plans: Mapping[str, Plan], details: Mapping[str, ArmDetails]) -> list[str]:
    """Say what the starting weights were trained with, which favours the arms that keep it."""
    sentences = []
    origins = {name: origin for name, plan in plans.items() if (origin := _origin(plan))}
    for sentence in dict.fromkeys(origins.values()):
        if changed := [name for name in origins if origins[name] == sentence and plans[name].new_activations]:
            sentence += ", which favours arms that keep it"
            if swapped := [name for name in changed if details[name].swapped]:
                sentence += f". So the results of {_join(swapped)} are of fine-tuning with it, and then a swap"
                sentence += ", which takes up to as long again"
        sentences.append(f"{sentence}.")
    return sentences


def _origin(plan: Plan) -> str:
    if weights := plan.settings.weights:
        start, known = f"The weights of {weights.name} were", [*load_weights(weights).site_activations().values()]
    else:
        inside = tuple(f"model.{layer}." for layer in plan.model.spec.downloaded_layers)
        sites = plan.model.sites().items()
        start, known = "The backbone was", [str(site.native) for name, site in sites if name.startswith(inside)]
    return f"{start} trained with {_join(list(dict.fromkeys(known)))}" if known else ""


def conditions(plans: Sequence[Plan], seeds: Sequence[int], tuned: bool, swapping: bool) -> str:
    """Say for which model, data and budget the conclusion holds. Where the arms differ, name every value."""

    def any_of(values: Iterable[object]) -> str:
        return _join(list(dict.fromkeys(map(str, values))), "or")

    settings = [plan.settings for plan in plans]
    models = any_of(
        Path(each.model or str(each.weights)).name + (f" ({each.scale})" if each.scale else "") for each in settings
    )
    starts = any_of(
        weights.name
        if (weights := plan.settings.weights)
        else ("a pretrained backbone" if plan.model.spec.downloaded_layers else "scratch")
        for plan in plans
    )
    data = any_of(
        each.data.parent.name if each.data.stem in ("data", "dataset") else each.data.stem for each in settings
    )
    train = any_of(f"{len(plan.data.splits['train']):,}" for plan in plans)
    epochs = any_of(f"{round(plan.settings.total_steps / plan.settings.batches_per_epoch, 1):g}" for plan in plans)
    rates = any_of(f"{each.lr:g}" for each in settings)
    if tuned:
        rates = f"Each arm {'that does not swap ' if swapping else ''}has its own tuned learning rate."
    elif len({each.lr for each in settings}) > 1:
        rates = f"It holds for a learning rate of {rates}, and no other."
    else:
        rates = f"It holds for one learning rate, {rates}, which may suit some arms better: --tune-lr finds each one's."
    counts = " to ".join(map(str, dict.fromkeys((seeds[0], seeds[-1]))))
    return (
        f"This holds for {models} {'fine-tuned' if models == starts else f'trained from {starts}'} on {data} "
        f"({train} training and {len(plans[0].data.splits['val']):,} validation images), "
        f"for {epochs} epoch{'' if epochs == '1' else 's'} at {any_of(each.imgsz for each in settings)} px "
        f"with the {any_of(Path(each.recipe).stem for each in settings)} recipe, "
        f"over {counts} seed{'s' if seeds[-1] > 1 else ''}. {rates}"
    )


def _join(words: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else words[0]


def _with_figure(arm: Arm) -> str:
    return arm.name if arm.delta is None else f"{arm.name} ({100 * arm.delta:+.1f})"

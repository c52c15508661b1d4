"""Compare each arm with its reference: over seeds and images, or where each is one fixed result, over images alone."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from detlab.ablation.comparison import DRAWS, MARGIN, Arm, Comparison, Effect, Outcome
from detlab.ablation.samples import LEAST_IMAGES, MAP, Estimate, Key, Resampler, SampledRun
from detlab.ablation.statistics import ERROR_RATE, Difference, Family, Verdict, advice, error_rates, is_settled
from detlab.evaluation.coco_files import read_ground_truth
from detlab.evaluation.matching import COCO_CAP, fitting_cap
from detlab.evaluation.scoring import PREDICTIONS_FILE
from detlab.utils.console import progress_bar

Folders = Mapping[str, Mapping[int, Path | None]]  # by arm and seed; None for a run that diverged
Arms = Mapping[str, Sequence[SampledRun]]
Table = Sequence[Sequence[SampledRun]]  # runs that pair in columns; the rows are an arm, its reference and any others

ONE_RUN = (
    "This is about these two sets of weights. Another seed would train others, and one run cannot show how far they "
    "would differ. With 3 seeds of each arm, the interval would cover that too, and be about the methods."
)
LOWER_IS_BETTER: dict[Verdict, Verdict] = {"better": "worse", "worse": "better"}


def compare_folders(
    folders: Folders, references: Mapping[str, str] | None = None, *, draws: int = DRAWS, margin: float = MARGIN
) -> Comparison:
    """Compare run folders. Without `references`, each arm's is the first."""
    arms = sample_arms(sampler := Resampler(draws), folders)
    return compare_arms(arms, sampler, margin, references, fixed=all(len(runs) == 1 for runs in arms.values()))


def compare_results(ground_truth: Path, results: Mapping[str, Path], *, draws: int, margin: float) -> Comparison:
    """Compare results files. The verdicts are about these files, not the methods that made them."""
    sampler = Resampler(draws, read_ground_truth(ground_truth))
    return compare_arms({name: [sampler.results(file)] for name, file in results.items()}, sampler, margin, fixed=True)


def sample_arms(sampler: Resampler, folders: Folders, detections: str = PREDICTIONS_FILE) -> Arms:
    arms = {}
    with progress_bar("Resampling") as show:
        for name, runs in folders.items():
            arms[name] = [sampler.run(seed, folder, detections) for seed, folder in sorted(runs.items())]
            show(len(arms) / len(folders))
    return arms


def compare_arms(
    arms: Arms,
    sampler: Resampler,
    margin: float,
    references: Mapping[str, str] | None = None,
    *,
    fixed: bool = False,
    budgets: int = 0,
    early: bool = False,
) -> Comparison:
    """Compare the arms. After `budgets`, an arm that an early look would have settled gets that look's interval."""
    (baseline, *others), truth = arms, sampler.truth
    references = references or dict.fromkeys(others, baseline)
    tables = {name: _table(arms, name, references[name]) for name in others}
    differences = {name: _difference(_samples(table, MAP), fixed) for name, table in tables.items()}
    shares = Counter(references[name] for name in others if differences[name])
    early_error, last_error = error_rates(budgets)

    def compared(name: str) -> Arm:
        arm, table = replace(_arm_of(name, arms[name]), reference=references[name]), tables[name]
        if arm.AP is None:
            return arm
        if any(run.scores.AP is None for run in arms[references[name]]):
            return replace(arm, note=f"Its reference, {arm.reference}, diverged. Compare with an arm that did not.")
        count = shares[references[name]]
        family, last = (Family(count, error * count / max(shares.total(), 1)) for error in (early_error, last_error))
        arm = replace(arm, delta=_delta(_samples(table, MAP)), difference=differences[name])
        if not (early or (arm.difference and is_settled(*arm.difference.interval(family), margin))):
            family = last
        if len(arms[name]) != len(arms[references[name]]):
            arm = replace(arm, note=f"The difference is that of {len(table[0])} pairs of runs.")
        if fixed and arm.runs[0].seed is not None:
            arm = replace(arm, note=ONE_RUN)
        return _with_verdict(_with_outcomes(arm, arms[name], table, fixed, margin, family), table, margin, family)

    first = _arm_of(baseline, arms[baseline])
    if first.AP is not None:
        first = replace(first, delta=0.0, verdict="baseline")
        first = _with_outcomes(first, arms[baseline], [], fixed, margin, Family())
    return Comparison(
        baseline=baseline,
        arms=(first, *map(compared, others)),
        over="images" if fixed else "seeds and images",
        comparisons=shares.total(),
        margin=margin,
        images=len(truth.image_ids) if truth else 0,
        draws=sampler.draws,
        cap=fitting_cap(truth) if truth else COCO_CAP,
        budgets=budgets,
    )


def factor_effects(arms: Arms, levels: Mapping[str, Mapping[str, str]], margin: float, budgets: int) -> list[Effect]:
    """Return the effects of crossed factors, given each arm's `levels`. All their intervals hold together.

    They use the seeds that all arms have, and the settings of the other factors under which no level diverged.
    """
    factors, seeds = levels[next(iter(arms))], min(map(len, arms.values()))
    error = (error_rates(budgets)[0] if budgets else ERROR_RATE) / len(factors)
    effects = []
    for factor in factors if len(factors) > 1 else ():
        grid: dict[str, dict[str, Sequence[SampledRun]]] = {}  # by this factor's level, and by the others'
        for name, runs in arms.items():
            if all(run.samples for run in runs):
                grid.setdefault(levels[name][factor], {})[str({**levels[name], factor: None})] = runs
        if not (cells := [cell for cell in grid.get(factors[factor], ()) if all(cell in row for row in grid.values())]):
            continue
        means = {
            level: [_average([row[cell][seed].samples[MAP] for cell in cells]) for seed in range(seeds)]
            for level, row in grid.items()
        }
        first, *others = means
        for level in others:
            samples = [means[level], means[first], *(means[other] for other in others if other != level)]
            found = _outcome(0, samples, False, margin, Family(len(others), error))
            effects.append(Effect(factor, level, first, found.delta, found.interval, found.verdict))
    return effects


def _arm_of(name: str, sampled: Sequence[SampledRun]) -> Arm:
    """Return an arm with its mean, before it is compared."""
    runs = tuple(run.scores for run in sampled)
    if diverged := [str(run.seed) for run in runs if run.AP is None]:
        note = f"{len(diverged)} of {len(runs)} runs diverged (seed {', '.join(diverged)}). Try a lower learning rate."
        return Arm(name, None, runs, verdict="diverged", note=note)
    return Arm(name, fmean(run.AP for run in runs if run.AP is not None), runs)


def _table(arms: Arms, name: str, reference: str) -> Table:
    """Line up an arm's runs with its reference's, and with those of every other arm that has as many."""
    columns = _partners(arms[name], arms[reference])
    others = (_partners(runs, arms[reference]) for other, runs in arms.items() if other not in (name, reference))
    rows = ([partners[run] for run in columns] for partners in others if columns.keys() <= partners.keys())
    return [list(columns.values()), list(columns), *rows]


def _partners(ours: Sequence[SampledRun], theirs: Sequence[SampledRun]) -> dict[SampledRun, SampledRun]:
    """Give their runs ours of the same seed, and then the others in order, as far as both arms have any."""
    common = {run.scores.seed for run in ours} & {run.scores.seed for run in theirs}
    ours, theirs = (sorted(arm, key=lambda run: run.scores.seed not in common) for arm in (ours, theirs))
    return dict(zip(theirs, ours, strict=False))


def _samples(table: Table, key: Key) -> list[list[Estimate]]:
    """Take one figure from the rows that have it. If the first two do not, there is nothing to compare."""
    whole = [row for row in table if all(key in run.samples for run in row)]
    return [[run.samples[key] for run in row] for row in whole] if whole[:2] == list(table[:2]) else []


def _average(samples: Sequence[Estimate]) -> Estimate:
    draws = [sample.draws for sample in samples if sample.draws is not None]
    return Estimate(fmean(each.value for each in samples), samples[0].images, np.mean(draws, axis=0) if draws else None)


def _delta(samples: Sequence[Sequence[Estimate]]) -> float:
    return fmean(ours.value - theirs.value for ours, theirs in zip(*samples[:2], strict=True))


def _difference(samples: Sequence[Sequence[Estimate]], fixed: bool) -> Difference | None:
    if not samples or samples[0][0].draws is None or (len(samples[0]) == 1 and not fixed):
        return None
    ours, theirs = (np.array([sample.draws for sample in row]) for row in samples[:2])
    if fixed:
        return Difference.over_images(_delta(samples), ours[0] - theirs[0], samples[0][0].images)
    scores = np.array([[sample.value for sample in row] for row in samples])
    return Difference.over_seeds_and_images(scores, ours - theirs, samples[0][0].images)


def _outcome(mean: float, samples: Sequence[Sequence[Estimate]], fixed: bool, margin: float, family: Family) -> Outcome:
    if found := _difference(samples, fixed):
        return Outcome(mean, found.delta, found.interval(family), found.verdict(margin, family))
    return Outcome(mean, _delta(samples))


def _with_outcomes(
    arm: Arm, runs: Sequence[SampledRun], table: Table, fixed: bool, margin: float, family: Family
) -> Arm:
    """Add the loss, and the classes and sizes, whose intervals all hold together. The baseline has no `table`."""
    keys = [key for key in runs[0].samples if all(key in run.samples for run in runs)]
    parts = replace(family, error=family.error / sum(kind in ("class", "size") for kind, _ in keys))

    def outcomes(kind: str, margin: float, family: Family) -> dict[str, Outcome]:
        means = {key: fmean(run.samples[key].value for run in runs) for key in keys if key[0] == kind}
        if not table:
            return {name: Outcome(mean, 0.0, None, "baseline") for (_, name), mean in means.items()}
        found = {key: samples for key in means if (samples := _samples(table, key))}
        return {key[1]: _outcome(means[key], samples, fixed, margin, family) for key, samples in found.items()}

    loss = next(iter(outcomes("loss", 0, family).values()), None)
    return replace(
        arm,
        loss=loss and replace(loss, verdict=LOWER_IS_BETTER.get(loss.verdict, loss.verdict)),
        classes=outcomes("class", margin, parts),
        sizes=outcomes("size", margin, parts),
    )


def _with_verdict(arm: Arm, table: Table, margin: float, family: Family) -> Arm:
    if (difference := arm.difference) is None:
        if table[0][0].samples[MAP].draws is None:
            return replace(arm, note=f"An interval needs {LEAST_IMAGES} images with objects, and there are fewer.")
        return replace(arm, note="One seed cannot tell an effect from luck. Run at least 3 seeds of each arm.")
    verdict, (low, high) = difference.verdict(margin, family), difference.interval(family)
    plans, notes = arm.plans, [arm.note]
    if verdict == "undecided":
        plans = difference.plans(margin, family)
        notes.append(advice(difference, plans))
    elif verdict != "equivalent" and max(-low, high) <= margin:
        notes.append("The difference is real, but smaller than the margin.")
    return replace(
        arm,
        interval=(low, high),
        uncorrected_interval=difference.interval(),
        bound=difference.delta - difference.reach(family, sides=1),
        verdict=verdict,
        plans=plans,
        note=" ".join(notes).strip(),
    )

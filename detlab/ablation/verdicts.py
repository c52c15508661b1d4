"""Compare arms with a baseline: finished runs over seeds and images, or results files over images alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from detlab.ablation.comparison import DRAWS, MARGIN, Arm, Comparison, RunScores
from detlab.ablation.resampling import inflation_factor, resample
from detlab.ablation.statistics import Difference, advice
from detlab.evaluation.coco_files import read_detections, read_ground_truth
from detlab.evaluation.matching import COCO_CAP, fitting_cap, match
from detlab.evaluation.records import GroundTruth
from detlab.evaluation.result_files import read_results
from detlab.evaluation.scores import summarise
from detlab.evaluation.scoring import GROUND_TRUTH_FILE, PREDICTIONS_FILE
from detlab.utils.console import progress_bar
from detlab.utils.errors import DetlabError

LEAST_IMAGES = 10  # the bootstrap of fewer says little about other images


@dataclass(frozen=True, eq=False)
class _Resampled:
    run: RunScores
    draws: NDArray[np.float64]  # [B] the run's mAP on each drawn set; empty if it diverged


def compare_runs(
    arms: Mapping[str, Mapping[int, Path | None]], *, draws: int = DRAWS, margin: float = MARGIN
) -> Comparison:
    """Compare arms with the first. Each maps its seeds to run folders, or to None for a run that diverged."""
    if not arms or not all(arms.values()):
        raise DetlabError("A comparison needs a baseline, and at least one run in each arm.")
    truth = _common_truth([folder for runs in arms.values() for folder in runs.values() if folder])
    files: dict[str, Mapping[int | None, Path | None]] = {
        name: {seed: folder and folder / PREDICTIONS_FILE for seed, folder in sorted(runs.items())}
        for name, runs in arms.items()
    }
    return _compare(truth, files, draws, margin)


def compare_results(ground_truth: Path, results: Mapping[str, Path], *, draws: int, margin: float) -> Comparison:
    """Compare results files. The verdicts are about these files, not the methods that made them."""
    files: dict[str, Mapping[int | None, Path | None]] = {name: {None: file} for name, file in results.items()}
    return _compare(read_ground_truth(ground_truth), files, draws, margin)


def _common_truth(folders: Sequence[Path]) -> GroundTruth | None:
    """Return the ground truth that all the runs were scored on, or None if there is no run."""
    if not folders:
        return None
    truth = read_ground_truth(folders[0] / GROUND_TRUTH_FILE)
    for folder in folders[1:]:
        if read_ground_truth(folder / GROUND_TRUTH_FILE).fingerprint() != truth.fingerprint():
            raise DetlabError(
                f"{folder / GROUND_TRUTH_FILE}: its images or labels are not those of {folders[0]}. "
                "Compare only runs that were validated on the same data."
            )
    return truth


def _compare(
    truth: GroundTruth | None, files: Mapping[str, Mapping[int | None, Path | None]], draws: int, margin: float
) -> Comparison:
    samples: dict[str, list[_Resampled]] = {name: [] for name in files}
    work = [(name, seed, file) for name, runs in files.items() for seed, file in runs.items()]
    with progress_bar("Resampling") as show:
        for done, (name, seed, file) in enumerate(work, start=1):
            samples[name].append(_resample(truth, seed, file, draws))
            show(done / len(work))

    (baseline_name, baseline), *others = samples.items()
    arms = [_with_difference(baseline, name, runs, truth) for name, runs in others]
    comparisons = sum(arm.difference is not None for arm in arms)
    first = _arm_of(baseline_name, baseline)
    return Comparison(
        baseline=baseline_name,
        arms=(
            first if first.AP is None else replace(first, delta=0.0, verdict="baseline"),
            *(_with_verdict(arm, margin, comparisons) for arm in arms),
        ),
        over="images" if baseline[0].run.seed is None else "seeds and images",
        comparisons=comparisons,
        margin=margin,
        images=len(truth.image_ids) if truth else 0,
        draws=draws,
        cap=fitting_cap(truth) if truth else COCO_CAP,
    )


def _resample(truth: GroundTruth | None, seed: int | None, file: Path | None, draws: int) -> _Resampled:
    if truth is None or file is None:
        return _Resampled(RunScores(seed), np.empty(0))
    table = match(truth, read_results(file, truth) if seed is None else read_detections(file, truth))
    scores = summarise(table, table.cap)
    return _Resampled(RunScores(seed, scores.mAP, scores.metrics, scores.per_class), resample(table, draws=draws))


def _arm_of(name: str, samples: Sequence[_Resampled]) -> Arm:
    """Return an arm with its mean, before it is compared with the baseline."""
    runs = tuple(sample.run for sample in samples)
    if diverged := [str(run.seed) for run in runs if run.AP is None]:
        note = f"{len(diverged)} of {len(runs)} runs diverged (seed {', '.join(diverged)}). Try a lower learning rate."
        return Arm(name, None, runs, verdict="diverged", note=note)
    return Arm(name, fmean(run.AP for run in runs if run.AP is not None), runs)


def _with_difference(
    baseline: Sequence[_Resampled], name: str, samples: Sequence[_Resampled], truth: GroundTruth | None
) -> Arm:
    """Return the arm with its difference from the baseline, or with the reason why that has no interval."""
    arm = _arm_of(name, samples)
    if arm.AP is None or truth is None:
        return arm
    if any(sample.run.AP is None for sample in baseline):
        return replace(arm, note="The baseline diverged. Compare with an arm that did not.")

    pairs = _pairs(samples, baseline)
    points = np.array([(ours.run.AP, theirs.run.AP) for ours, theirs in pairs], np.float64)
    deltas, draws = points[:, 0] - points[:, 1], np.array([ours.draws - theirs.draws for ours, theirs in pairs])
    arm = replace(arm, delta=float(deltas.mean()))
    if (labelled := len(truth.labelled_images())) < LEAST_IMAGES:
        return replace(arm, note=f"An interval needs {LEAST_IMAGES} images with objects, and there are {labelled}.")
    images, draws = len(truth.image_ids), draws * inflation_factor(truth)
    if samples[0].run.seed is None:
        return replace(arm, difference=Difference.over_images(float(deltas[0]), draws[0], images))
    if len(pairs) == 1:
        return replace(arm, note="One seed cannot tell an effect from luck. Run at least 3 seeds of each arm.")
    note = f"The difference is that of {len(pairs)} pairs of runs." if len(samples) != len(baseline) else ""
    return replace(arm, note=note, difference=Difference.over_seeds_and_images(deltas, draws, images))


def _pairs(ours: Sequence[_Resampled], theirs: Sequence[_Resampled]) -> list[tuple[_Resampled, _Resampled]]:
    """Pair runs of the same seed, and then the others in order, as far as both arms have any."""
    common = {sample.run.seed for sample in ours} & {sample.run.seed for sample in theirs}
    ours, theirs = (sorted(arm, key=lambda sample: sample.run.seed not in common) for arm in (ours, theirs))
    return list(zip(ours, theirs, strict=False))


def _with_verdict(arm: Arm, margin: float, comparisons: int) -> Arm:
    if (difference := arm.difference) is None:
        return arm
    verdict = difference.verdict(margin, comparisons)
    low, high = difference.interval(comparisons)
    plans, notes = arm.plans, [arm.note]
    if verdict == "undecided":
        plans = difference.plans(margin, comparisons)
        notes.append(advice(difference, plans))
    elif verdict != "equivalent" and max(-low, high) <= margin:
        notes.append("The difference is real, but smaller than the margin.")
    return replace(
        arm,
        interval=(low, high),
        uncorrected_interval=difference.interval(),
        verdict=verdict,
        plans=plans,
        note=" ".join(notes).strip(),
    )

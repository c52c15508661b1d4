"""The report's tables: rounded points for readers, and plain fractions for programs."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from detlab.ablation.comparison import Arm, Effect, Outcome
from detlab.ablation.costs import Latency
from detlab.ablation.diagnostics import MEASURES, LayerDiagnostics
from detlab.ablation.report.formats import Table
from detlab.ablation.summary import NEARLY, ArmDetails, OnnxScores, StudyResult

MISSING = "\N{EN DASH}"


def make_tables(result: StudyResult) -> dict[str, Table]:
    def by_arm(headers: Sequence[str], cells: Callable[[Arm, ArmDetails], Sequence[str]], left: int = 1) -> Table:
        return Table(
            ["Arm", *headers], [[arm.name, *cells(arm, result.details[arm.name])] for arm in result.arms], left
        )

    seeds = sorted({run.seed or 0 for arm in result.arms for run in arm.runs})
    shares = ["Dead channels", "Zero outputs", "Negative inputs", "Saturated"]
    onnx = ["mAP50-95, fp32", "mAP50-95, INT8", "Change", "Latency, fp32 (ms)", "Latency, INT8 (ms)"]
    compared = ["Difference", "95% interval"]
    against = ["Against"] if result.has_references() else []

    def results(arm: Arm, details: ArmDetails) -> list[str]:
        ap50 = _mean([run.metrics.get("AP50") for run in arm.runs])
        figures = [_points(arm.AP), *_compared(arm), _points(ap50), f"{details.cost.latency.median:.2f}"]
        return [*([arm.reference or ""] if against else []), arm.verdict, *figures]

    def by_seed(arm: Arm, details: ArmDetails) -> list[str]:
        cells = {run.seed: "diverged" if run.AP is None else _points(run.AP) for run in arm.runs}
        return [cells.get(seed, "") for seed in seeds]

    parts = [
        [label, arm.name, outcome.verdict, _points(outcome.mean), *_compared(outcome)]
        for label, outcomes in breakdown(result)
        for arm, outcome in zip(result.arms, outcomes, strict=True)
        if outcome
    ]
    trials = [
        [name, ", ".join(f"{rate:g}: {_points(ap)}" for rate, ap in details.trials.items()), f"{details.lr:g}"]
        for name, details in result.details.items()
        if details.trials
    ]
    effects = [[each.level, each.reference, each.verdict, *_compared(each)] for each in result.effects]
    optional = {
        "data": _data_table(result),
        "effects": Table(["Level", "Against", "Verdict", *compared], effects, left=3),
        "loss": _loss_table(result),
        "target": _target_table(result),
        "tuning": Table(["Arm", "mAP50-95 by learning rate", "Chosen"], trials, left=2),
    }
    return {
        **{name: table for name, table in optional.items() if table.rows},
        **({"int8": by_arm(onnx, _onnx)} if _has_onnx(result) else {}),
        "results": by_arm(
            [*against, "Verdict", "mAP50-95", *compared, "mAP50", "Latency (ms)"], results, left=2 + len(against)
        ),
        "seeds": by_arm([f"Seed {seed}" for seed in seeds], by_seed),
        "breakdown": Table(["Objects", "Arm", "Verdict", "AP50-95", *compared], parts, left=3),
        "learning": by_arm(
            ["Steps", "Epochs to the baseline's mAP50-95", f"To {NEARLY:.0%} of it", "Skipped steps"], _learning
        ),
        "costs": by_arm(["Parameters", "GFLOPs", "Training images/s", "Peak memory (MiB)", "Latency (ms)"], _costs),
        "diagnostics": by_arm(shares, lambda _, details: [_share(details.layers, key) for key in MEASURES[:4]]),
        "pairing": by_arm(["Differs from the baseline in", "Same initial weights", "Same batches"], _pairing, left=4),
    }


def plain_rows(result: StudyResult) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of the CSV files: one for each arm, for each run, and for each layer of an arm."""
    arms: list[dict[str, Any]] = []
    for arm in result.arms:
        cost, (low, high) = result.details[arm.name].cost, arm.interval or (None, None)
        row = {"arm": arm.name, "verdict": arm.verdict, "AP": arm.AP, "delta": arm.delta, "low": low, "high": high}
        row |= {"reference": arm.reference, "bound": arm.bound, "loss": arm.loss.mean if arm.loss else None}
        if _has_onnx(result):
            row["onnx_AP"], row["int8_AP"] = _onnx_means(arm, result.details[arm.name])
        for there in result.targets[-1:]:
            deployed, priced = there.arms[len(arms)], there.costs[arm.name]
            row |= {"target": there.label, "target_AP": deployed.AP, "target_bound": deployed.bound}
            row["target_cycles" if priced.estimated else "target_latency_ms"] = priced.value
        for key, value in vars(cost).items():
            if isinstance(value, Latency):
                row |= {f"{key}_ms_{part}": milliseconds for part, milliseconds in vars(value).items()}
            elif value is not None:
                row[key] = value
        arms.append(row)
    runs = [
        {"arm": arm.name, "seed": run.seed, "diverged": run.AP is None, **run.metrics}
        | {f"AP {name}": ap for name, ap in run.per_class.items()}
        for arm in result.arms
        for run in arm.runs
    ]
    layers = [{"arm": name, **vars(layer)} for name, details in result.details.items() for layer in details.layers]
    return {"results": arms, "runs": runs, "layers": layers}


def breakdown(result: StudyResult) -> list[tuple[str, list[Outcome | None]]]:
    """Return each arm's outcome for each size and class that the validation set has."""
    sizes = dict.fromkeys(size for arm in result.arms for size in arm.sizes)
    classes = dict.fromkeys(name for arm in result.arms for name in arm.classes)
    rows = [(f"Size: {size}", [arm.sizes.get(size) for arm in result.arms]) for size in sizes]
    return rows + [(name, [arm.classes.get(name) for arm in result.arms]) for name in classes]


def _has_onnx(result: StudyResult) -> bool:
    return any(details.onnx for details in result.details.values())


def _target_table(result: StudyResult) -> Table:
    rows = []
    for there in result.targets[-1:]:
        for arm in there.arms:
            cost = there.costs[arm.name]
            speed = f"{there.costs[result.baseline].value / cost.value:.2f}×"
            priced = [str(cost), speed, f"{cost.working_bytes / 1e6:.2f}", f"{sum(cost.fallbacks.values()):,}"]
            rows.append([arm.name, there.label, arm.verdict, _points(arm.AP), *_compared(arm), *priced])
    scores = ["Verdict", "mAP50-95", "Difference", "95% interval"]
    return Table(["Arm", "Target", *scores, "Cost", "Speed-up", "Feature maps (MB)", "Fallbacks"], rows, left=3)


def _loss_table(result: StudyResult) -> Table:
    """Tabulate the validation loss. Its words are not those of a verdict, which is about mAP."""
    words = {"better": "lower", "worse": "higher", "equivalent": "the same"}
    shown = {None, *(arm.name for arm in result.arms if arm.loss)}  # a difference needs its reference's row
    rows = [
        [arm.name, words.get(loss.verdict, loss.verdict), f"{loss.mean:.3f}", *_compared(loss, unit=1, digits=3)]
        for arm in result.arms
        if (loss := arm.loss) and arm.reference in shown
    ]
    return Table(["Arm", "Its loss is", "Validation loss", "Difference", "95% interval"], rows if rows[1:] else [], 2)


def _data_table(result: StudyResult) -> Table:
    """Tabulate the boxes and images that were mended or left out, in one column if that serves all arms."""
    counts = {name: details.data_counts for name, details in result.details.items()}
    if all(each == result.data_counts for each in counts.values()):
        counts = {"Count": result.data_counts}
    kinds = dict.fromkeys(kind for each in counts.values() for kind, count in each.items() if count)
    rows = [[kind.replace("_", " "), *(f"{each.get(kind, 0):,}" for each in counts.values())] for kind in kinds]
    return Table(["Found in the data", *counts], rows)


def _compared(found: Arm | Outcome | Effect, unit: int = 100, digits: int = 2) -> list[str]:
    delta = "" if found.verdict == "baseline" else _signed(found.delta, unit, digits)
    return [delta, " to ".join(_signed(end, unit, digits) for end in found.interval or ())]


def _learning(arm: Arm, details: ArmDetails) -> list[str]:
    reached = details.epochs_to_baseline, details.epochs_to_nearly_baseline
    never = MISSING if arm.delta is None or details.swapped else "not reached"
    epochs = (never if epoch is None else f"{round(epoch, 1):g}" for epoch in reached)
    return [f"{details.steps:,}", *epochs, MISSING if details.divergences else f"{details.skipped_steps:,}"]


def _costs(arm: Arm, details: ArmDetails) -> list[str]:
    cost = details.cost
    memory = f"{cost.peak_bytes / 2**20:,.0f}"
    return [
        f"{cost.parameters:,}",
        f"{cost.gflops:.2f}",
        f"{cost.images_per_second:,.1f}",
        memory,
        _spread(cost.latency),
    ]


def _onnx(arm: Arm, details: ArmDetails) -> list[str]:
    fp32, int8 = _onnx_means(arm, details)
    change = None if fp32 is None or int8 is None else int8 - fp32
    latencies = details.cost.onnx_latency, details.cost.int8_latency
    return [_points(fp32), _points(int8), _signed(change), *map(_spread, latencies)]


def _onnx_means(arm: Arm, details: ArmDetails) -> tuple[float | None, float | None]:
    scores = [details.onnx.get(run.seed or 0, OnnxScores(None, None)) for run in arm.runs]
    return _mean([each.fp32 for each in scores]), _mean([each.int8 for each in scores])


def _pairing(arm: Arm, details: ArmDetails) -> list[str]:
    changes = ", ".join(f"{key}: {'default' if value is None else value}" for key, value in details.changes.items())
    words = {True: "yes", False: "no", None: MISSING}
    return [changes or MISSING, words[details.same_initial_weights], words[details.same_batches]]


def _spread(latency: Latency | None) -> str:
    return f"{latency.median:.2f} ({latency.low:.2f} to {latency.high:.2f})" if latency else MISSING


def _share(layers: Sequence[LayerDiagnostics], measure: str) -> str:
    mean = _mean([getattr(layer, measure) for layer in layers])
    return MISSING if mean is None else f"{mean:.1%}"


def _mean(values: Sequence[float | None]) -> float | None:
    """Return the mean, or None if any value is missing: a run that diverged is never averaged away."""
    present = [value for value in values if value is not None]
    return fmean(present) if present and len(present) == len(values) else None


def _points(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{100 * fraction:.1f}"


def _signed(fraction: float | None, unit: int = 100, digits: int = 2) -> str:
    return MISSING if fraction is None else f"{unit * fraction:+.{digits}f}".replace("-", "−")

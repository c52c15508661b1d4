"""The report's tables: rounded points for readers, and plain fractions for programs."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from detlab.ablation.comparison import Arm
from detlab.ablation.costs import Latency
from detlab.ablation.diagnostics import MEASURES, LayerDiagnostics
from detlab.ablation.int8 import OnnxScores
from detlab.ablation.report.formats import Table
from detlab.ablation.summary import NEARLY, ArmDetails, StudyResult

SIZES = {"APs": "small", "APm": "medium", "APl": "large"}
MISSING = "\N{EN DASH}"


def make_tables(result: StudyResult) -> dict[str, Table]:
    def by_arm(headers: Sequence[str], cells: Callable[[Arm, ArmDetails], Sequence[str]], left: int = 1) -> Table:
        return Table(
            ["Arm", *headers], [[arm.name, *cells(arm, result.details[arm.name])] for arm in result.arms], left
        )

    seeds = [f"Seed {run.seed}" for run in result.arms[0].runs]
    shares = ["Dead channels", "Zero outputs", "Negative inputs", "Saturated"]
    parts = [[label, *map(_points, means)] for label, means in breakdown(result)]
    onnx = ["mAP50-95, fp32", "mAP50-95, INT8", "Change", "Latency, fp32 (ms)", "Latency, INT8 (ms)"]
    return {
        **({"data": data} if (data := _data_table(result)).rows else {}),
        **({"int8": by_arm(onnx, _onnx)} if result.int8 else {}),
        "results": by_arm(
            ["Verdict", "mAP50-95", "Difference", "95% interval", "mAP50", "Latency (ms)"], _results, left=2
        ),
        "seeds": by_arm(seeds, lambda arm, _: ["diverged" if run.AP is None else _points(run.AP) for run in arm.runs]),
        "breakdown": Table(["Objects", *result.details], parts),
        "learning": by_arm(
            ["Steps", "Epochs to the baseline's mAP50-95", f"To {NEARLY:.0%} of it", "Skipped steps"], _learning
        ),
        "costs": by_arm(["Parameters", "GFLOPs", "Training images/s", "Peak memory (MiB)", "Latency (ms)"], _costs),
        "diagnostics": by_arm(shares, lambda _, details: [_share(details.layers, key) for key in MEASURES[:4]]),
        "pairing": by_arm(["Differs from the baseline in", "Same initial weights", "Same batches"], _pairing, left=4),
    }


def plain_rows(result: StudyResult) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of the CSV files: one for each arm, for each run, and for each layer of an arm."""
    arms = []
    for arm in result.arms:
        cost, (low, high) = result.details[arm.name].cost, arm.interval or (None, None)
        row = {"arm": arm.name, "verdict": arm.verdict, "AP": arm.AP, "delta": arm.delta, "low": low, "high": high}
        if result.int8:
            row["onnx_AP"], row["int8_AP"] = _onnx_means(arm, result.details[arm.name])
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


def breakdown(result: StudyResult) -> list[tuple[str, list[float | None]]]:
    """Each arm's mean AP for each size and class that the validation set has."""

    def means(kind: str, key: str) -> list[float | None]:
        return [_mean([getattr(run, kind).get(key) for run in arm.runs]) for arm in result.arms]

    classes = dict.fromkeys(name for arm in result.arms for run in arm.runs for name in run.per_class)
    rows = [(f"Size: {size}", means("metrics", key)) for key, size in SIZES.items()]
    rows += [(name, means("per_class", name)) for name in classes]
    return [(label, row) for label, row in rows if any(mean is not None for mean in row)]


def _data_table(result: StudyResult) -> Table:
    """Tabulate the boxes and images that were mended or left out, in one column if that serves all arms."""
    counts = {name: details.data_counts for name, details in result.details.items()}
    if all(each == result.data_counts for each in counts.values()):
        counts = {"Count": result.data_counts}
    kinds = dict.fromkeys(kind for each in counts.values() for kind, count in each.items() if count)
    rows = [[kind.replace("_", " "), *(f"{each.get(kind, 0):,}" for each in counts.values())] for kind in kinds]
    return Table(["Found in the data", *counts], rows)


def _results(arm: Arm, details: ArmDetails) -> list[str]:
    delta = "" if arm.verdict == "baseline" else _signed(arm.delta)
    interval = " to ".join(map(_signed, arm.interval or ()))
    ap50 = _mean([run.metrics.get("AP50") for run in arm.runs])
    return [arm.verdict, _points(arm.AP), delta, interval, _points(ap50), f"{details.cost.latency.median:.2f}"]


def _learning(arm: Arm, details: ArmDetails) -> list[str]:
    reached = details.epochs_to_baseline, details.epochs_to_nearly_baseline
    never = MISSING if arm.delta is None else "not reached"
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


def _signed(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{100 * fraction:+.2f}".replace("-", "−")

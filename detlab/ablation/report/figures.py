"""The report's figures, each the width of a paper's page, as SVG and PDF."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from detlab.ablation.comparison import Arm, Outcome
from detlab.ablation.diagnostics import MEASURES, LayerDiagnostics
from detlab.ablation.report.tables import breakdown
from detlab.ablation.summary import StudyResult
from detlab.models.curves import curve
from detlab.models.sites import Activation
from detlab.utils.drawing import figure, legible, shorten
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

WIDTH = 7.0  # inches
LEGEND_COLUMNS, LEGEND_LETTERS, LEGEND_ROW = 6, 96, 0.2
MOST_PARTS = 24  # sizes and classes in a figure; the table has all
BASELINE_INK = "#333333"
INKS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4ea3", "#8c6d31")  # safe for most eyes
SHAPES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))  # for when the colours come round again
TITLES = ("Dead channels (%)", "Zero outputs (%)", "Negative inputs (%)", "Saturated inputs (%)", "Gradient norm")
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "detlab",
    "pdf.fonttype": 42,  # which journals ask for
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],  # a browser takes the first that it has
    "figure.constrained_layout.wspace": 0.06,
    "axes.axisbelow": True,
    "axes.titlesize": "medium",
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
}


def colours(result: StudyResult) -> dict[str, str]:
    return {name: _style(index)["color"] for index, name in enumerate(result.details)}


def draw_figures(result: StudyResult, activations: Sequence[Activation], folder: Path) -> list[Path]:
    """Save each figure that has anything to show, and return the SVG files."""
    arms, parts = len(result.arms), _shown_parts(result)
    legend = LEGEND_ROW * np.ceil(arms / LEGEND_COLUMNS)
    drawings: dict[str, tuple[object, float, Callable[[Figure], None]]] = {
        "differences": (result.arms[0].AP is not None, 1.0 + 0.3 * arms, partial(_differences, result)),
        "learning": (parts, 2.7 + legend, partial(_learning, result)),
        "breakdown": (parts, 0.7 + legend + len(parts) * min(0.16 + 0.04 * arms, 0.5), partial(_breakdown, result)),
        "latency": (any(arm.AP is not None for arm in result.arms), 2.8 + legend, partial(_latency, result)),
        "target": (result.targets and parts, 2.8 + legend, partial(_on_target, result)),
        "diagnostics": (any(arm.layers for arm in result.details.values()), 4.2, partial(_diagnostics, result)),
        "activations": (activations, 2.5 + legend, partial(_activations, activations)),
    }
    names = [*result.details, *(label for label, _ in parts)]
    for name, (wanted, height, draw) in drawings.items():
        for suffix in ("svg", "pdf"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)
        if wanted:
            _save(folder / f"{name}.svg", height, names, draw)
    return [folder / f"{name}.svg" for name, (wanted, *_) in drawings.items() if wanted]


def _save(path: Path, height: float, names: Sequence[str], draw: Callable[["Figure"], None]) -> None:
    from matplotlib import rc_context

    with rc_context(STYLE), figure(path, (WIDTH, height), names) as drawing:
        draw(drawing)
        with atomic(path.with_suffix(".pdf")) as temporary:
            drawing.savefig(temporary)
        drawing.set_layout_engine("none")


def _score_panels(result: StudyResult, drawing: "Figure", width_ratios: tuple[int, int]) -> tuple["Axes", "Axes"]:
    """Make two panels with the same rows: one for scores, and one for their differences."""
    scores, differences = drawing.subplots(1, 2, sharey=True, width_ratios=width_ratios)
    differences.axvline(0, color=BASELINE_INK, linewidth=0.8)
    reference = "its reference" if result.has_references() else shorten(result.baseline, 20)
    differences.set(xlabel=f"Difference from {reference} (points)")
    for axes in (scores, differences):
        axes.grid(axis="x")
        axes.spines.left.set_visible(False)
        axes.tick_params(axis="y", length=0)
    return scores, differences


def _differences(result: StudyResult, drawing: "Figure") -> None:
    scores, differences = _score_panels(result, drawing, width_ratios=(2, 3))
    by_seed = {arm.name: {run.seed: run.AP for run in arm.runs} for arm in result.arms}
    differences.axvspan(-100 * result.margin, 100 * result.margin, color="0.9", linewidth=0)
    for row, arm in enumerate(result.arms):
        ink = _style(row)["color"]
        runs = np.array([(run.AP, by_seed[arm.reference or arm.name].get(run.seed)) for run in arm.runs], float) * 100
        seeds: dict[str, Any] = {"color": ink, "alpha": 0.45, "markeredgewidth": 0}
        scores.plot(runs[:, 0], [row] * len(runs), "o", **seeds)
        if arm.AP is not None:
            scores.plot(100 * arm.AP, row, "|", color=ink, markersize=13, markeredgewidth=2)
        if row and arm.delta is not None:
            differences.plot(runs[:, 0] - runs[:, 1], [row + 0.25] * len(runs), "o", markersize=3, **seeds)
            differences.plot(100 * arm.delta, row, "D", color=ink, markersize=5)
        if arm.interval:
            differences.plot(100 * np.array(arm.interval), [row, row], "|-", color=ink, markersize=6)
        differences.text(1.02, row, arm.verdict, transform=differences.get_yaxis_transform(), va="center", color="0.3")
    scores.set_yticks(range(len(result.arms)), [shorten(arm.name) for arm in result.arms])
    scores.set(ylim=(len(result.arms) - 0.4, -0.6), xlabel="mAP50-95, by seed and mean")
    differences.set_xlim(*np.clip(differences.get_xlim(), -100, 100))


def _learning(result: StudyResult, drawing: "Figure") -> None:
    scores, losses = drawing.subplots(1, 2, sharex=True)
    for index, details in enumerate(result.details.values()):
        for axes, band, unit in ((scores, details.AP_curve, 100), (losses, details.loss_curve, 1)):
            mean, low, high = unit * np.array([band.mean, band.low, band.high])
            style = _style(index) | ({} if len(mean) <= 10 else {"marker": ""})
            axes.plot(band.epochs, mean, **style, markersize=3)
            axes.fill_between(band.epochs, low, high, color=style["color"], alpha=0.5 / (len(result.arms) + 1), lw=0)
    for axes, label in ((scores, "Validation mAP50-95"), (losses, "Training loss")):
        axes.set(xlabel="Epoch", ylabel=label, xlim=(0, None))
        axes.locator_params(axis="x", integer=True)
        axes.grid()
    _legend(drawing, _arm_names(result))


def _shown_parts(result: StudyResult) -> list[tuple[str, list[Outcome | None]]]:
    """The sizes and classes, or those of them in which the arms differ most."""
    classes = dict.fromkeys(name for arm in result.arms for run in arm.runs for name in run.per_class)
    shown = {name: legible(name, label) for label, name in enumerate(classes)}
    parts = [(shown.get(label, label), outcomes) for label, outcomes in breakdown(result)]
    spreads = [np.ptp([each.mean for each in outcomes if each]) for _, outcomes in parts]
    return [parts[index] for index in sorted(np.argsort(spreads, kind="stable")[-MOST_PARTS:])]


def _breakdown(result: StudyResult, drawing: "Figure") -> None:
    labels, rows = zip(*_shown_parts(result), strict=True)
    places = np.arange(len(labels))
    scores, differences = _score_panels(result, drawing, width_ratios=(1, 1))
    for index, shift in enumerate(np.linspace(-0.27, 0.27, len(result.arms))):
        style: dict[str, Any] = _style(index) | {"linestyle": ""}
        found = [row[index] for row in rows]
        figures = [(each.mean, each.delta, *(each.interval or (None, None))) if each else (None,) * 4 for each in found]
        means, deltas, lows, highs = 100 * np.array(figures, float).T
        scores.plot(means, places + shift, **style)
        if index:
            differences.plot(deltas, places + shift, **style)
            differences.hlines(places + shift, lows, highs, style["color"], linewidth=0.9)
    scores.set_yticks(places, list(map(shorten, labels)))
    scores.set(ylim=(len(labels) - 0.5, -0.5), xlabel="AP50-95")
    for axes in (scores, differences):
        for place in places[::2]:
            axes.axhspan(place - 0.5, place + 0.5, color="0.965", linewidth=0, zorder=0)
    _legend(drawing, _arm_names(result), linestyle="")


def _latency(result: StudyResult, drawing: "Figure") -> None:
    costs = {name: details.cost.latency for name, details in result.details.items()}
    axes = _against_cost(result, drawing, result.arms, {name: astuple(cost) for name, cost in costs.items()})
    axes.set(xlabel=f"Latency for one image (ms; {result.timed_on})", ylabel="mAP50-95")


def _on_target(result: StudyResult, drawing: "Figure") -> None:
    there = result.targets[-1]
    unit, scale = ("million cycles, estimated", 1e6) if there.costs[result.baseline].estimated else ("ms", 1)
    costs = {
        name: (cost.value / scale, *(cost.latency_quartiles_ms or [cost.value / scale] * 2))
        for name, cost in there.costs.items()
    }
    axes = _against_cost(result, drawing, there.arms, costs)
    axes.set(xlabel=f"Cost of one image on {there.label} ({unit})", ylabel="mAP50-95, as deployed")


def _against_cost(
    result: StudyResult, drawing: "Figure", arms: Sequence[Arm], costs: Mapping[str, tuple[float, ...]]
) -> "Axes":
    """Plot each arm's mAP against its cost, which is given as a median and its quartiles."""
    axes = drawing.subplots()
    for index, arm in enumerate(arms):
        if arm.AP is not None:
            (median, low, high), style = costs[arm.name], _style(index)
            seeds = 100 * np.array([run.AP for run in arm.runs])
            axes.hlines(100 * arm.AP, low, high, style["color"], linewidth=0.9)
            axes.vlines(median, seeds.min(), seeds.max(), style["color"], linewidth=0.9)
            axes.plot(median, 100 * arm.AP, **style, markersize=7, markeredgecolor="white")
    axes.margins(0.1)
    axes.grid()
    _legend(drawing, _arm_names(result), linestyle="")
    return axes


def _diagnostics(result: StudyResult, drawing: "Figure") -> None:
    *panels, spare = drawing.subplots(2, 3).flat
    arms = [details.layers for details in result.details.values()]
    for axes, measure, title in zip(panels, MEASURES, TITLES, strict=True):
        share = measure != "gradient_norm"
        for index, layers in enumerate(arms):
            values = np.array([getattr(layer, measure) for layer in layers], float) * (100 if share else 1)
            axes.plot([layer.layer for layer in layers], values, **_style(index), markersize=2.5, linewidth=1)
        axes.set(title=title, xlabel="Layer")
        if share:
            top = max(1.08 * axes.get_ylim()[1], 1)
            axes.set_ylim(-0.04 * top, top)
        elif any(layer.gradient_norm for layers in arms for layer in layers):
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter("")
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.grid(axis="y")
        _shade_neck(axes, next(filter(None, arms)))
    spare.set_axis_off()
    names = _arm_names(result)
    columns, size = (1, "medium") if len(names) <= 9 else (2, "x-small")
    spare.legend(_keys(len(names)), names, loc="center", ncols=columns, fontsize=size).set_in_layout(False)


def _shade_neck(axes: "Axes", layers: Sequence[LayerDiagnostics]) -> None:
    if neck := [layer.layer for layer in layers if layer.region == "neck"]:
        start = max((layer.layer for layer in layers if layer.layer < neck[0]), default=neck[0] - 1)
        axes.axvspan(start + 0.5, neck[-1] + 0.5, color="0.955", linewidth=0, zorder=0)


def _activations(activations: Sequence[Activation], drawing: "Figure") -> None:
    """Plot each activation and its derivative. Where each arm brings one activation, the colours are the arms'."""
    x = torch.linspace(-5, 5, 401)
    panels = drawing.subplots(1, 2)
    for index, activation in enumerate(activations):
        with suppress(RuntimeError, ValueError, DetlabError):  # one that needs several channels or pixels has no curve
            for axes, values in zip(panels, curve(activation, x), strict=True):
                axes.plot(x, values, **_style(index) | {"marker": ""})
    for axes, label in zip(panels, ("f(x)", "Derivative"), strict=True):
        axes.set(xlabel="x", ylabel=label, xlim=(-5, 5))
        axes.grid()
    panels[0].set_ylim(-1.2, 3)
    names = [activation.name for activation in activations]
    labels = [str(each) if names.count(each.name) > 1 else each.name for each in activations]
    _legend(drawing, [shorten(label, 40) for label in labels], marker="")


def _style(index: int) -> dict[str, Any]:
    if index == 0:
        return {"color": BASELINE_INK, "linestyle": "-", "marker": "o"}
    turn, ink = divmod(index - 1, len(INKS))
    line, marker = SHAPES[turn % len(SHAPES)]
    return {"color": INKS[ink], "linestyle": line, "marker": marker}


def _arm_names(result: StudyResult) -> list[str]:
    return [shorten(arm.name, 24) + (" (diverged)" if arm.AP is None else "") for arm in result.arms]


def _keys(count: int, **changes: Any) -> list[Any]:
    from matplotlib.lines import Line2D

    return [Line2D([], [], **_style(index) | changes) for index in range(count)]


def _legend(drawing: "Figure", names: Sequence[str], **changes: Any) -> None:
    fitting = min(LEGEND_COLUMNS, int(LEGEND_LETTERS / (np.mean(list(map(len, names))) + 6)))
    columns = math.ceil(len(names) / math.ceil(len(names) / fitting))  # rows of about equal length
    drawing.legend(
        _keys(len(names), **changes),
        names,
        loc="outside upper center",
        ncols=columns,
        handlelength=1.6,
        handletextpad=0.5,
        columnspacing=1.5,
    )

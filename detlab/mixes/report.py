"""The report of a search, which needs no other file. Its two pictures are also kept beside it."""

import base64
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from detlab.mixes.front import Mix
from detlab.mixes.records import FIGURES, SearchResult
from detlab.models.sites import parse_rules
from detlab.utils.drawing import figure, shorten
from detlab.utils.pages import write_page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INKS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"


def write_report(result: SearchResult) -> None:
    pictures = {}
    for name, draw in (("front", _front), ("layers", _layers)):
        with figure(path := result.report.parent / FIGURES / f"{name}.png", (8, 4.4)) as drawing:
            draw(result, drawing)
        pictures[name] = base64.b64encode(path.read_bytes()).decode()
    title = f"A mix of activations for {result.target}"
    write_page(result.report, "mixes/report.html", title=title, result=result, pictures=pictures, rows=mix_rows(result))


def mix_rows(result: SearchResult) -> list[list[str]]:
    """Tabulate the front and the uniform choices by their speed, under a row of headers."""
    distilled = {trial.act: f"{100 * (trial.AP or 0):.1f}" for trial in result.trials}

    def row(mix: Mix) -> list[str]:
        place = "chosen" if mix.act == result.act else "on the front" if mix in result.front else ""
        return [_name(mix, result), place, f"{mix.speedup:.3f}×", f"{100 * mix.AP:.1f}", distilled.get(mix.act, "")]

    shown = [mix for mix in result.mixes if not mix.act or mix in (*result.front, *result.uniform)]
    headers = ["Mix", "", "Speed-up", "mAP50-95, aligned", "After its swap"]
    return [headers, *map(row, sorted(shown, key=lambda mix: mix.speedup))]


def _name(mix: Mix, result: SearchResult) -> str:
    if not mix.act or mix in result.uniform:
        return f"{mix.act} everywhere" if mix.act else "the original"
    counts = Counter(str(rule.activation) for rule in parse_rules(mix.act))
    return ", ".join(f"{act} in {count} layer{'s' if count > 1 else ''}" for act, count in sorted(counts.items()))


def _front(result: SearchResult, drawing: "Figure") -> None:
    axes, by_act = drawing.subplots(), {mix.act: mix for mix in result.mixes}
    unit, scale = ("million cycles, estimated", 1e6) if by_act[""].cost.estimated else ("ms", 1)
    whole = by_act[""].cost.value / scale

    def places(mixes: list[Mix]) -> tuple[list[float], list[float]]:
        return [whole / mix.speedup for mix in mixes], [100 * mix.AP for mix in mixes]

    axes.plot(*places(result.front), "o-", color="0.25", markersize=5, label="The front, aligned")
    if others := [mix for mix in result.mixes if mix not in (*result.front, *result.uniform, by_act[""])]:
        axes.plot(*places(others), "o", color="0.7", markersize=4, label="Other mixes")
    axes.plot(*places([by_act[""]]), "s", color="0.1", markersize=10, fillstyle="none", label="The original")
    for index, mix in enumerate(result.uniform):
        ink, label = INKS[index % len(INKS)], f"{shorten(mix.act)} everywhere"
        axes.plot(*places([mix]), "D", color=ink, markersize=8, label=label, zorder=1.9)
    for trial in result.trials:
        ((cost,), (aligned,)), distilled = places([by_act[trial.act]]), 100 * (trial.AP or 0)
        chosen = trial.act == result.act
        ink, label = ("#b2182b", "The chosen mix, after its swap") if chosen else ("0.6", "")
        axes.plot([cost, cost], [aligned, distilled], ":", color=ink)
        axes.plot(cost, distilled, "*", color=ink, markersize=14, label=label)
    axes.set(xlabel=f"Cost of one image on {result.target} ({unit})", ylabel="mAP50-95 on the choosing images")
    axes.grid()
    axes.legend()


def _layers(result: SearchResult, drawing: "Figure") -> None:
    errors, savings = drawing.subplots(2, sharex=True)
    layers, width = sorted({change.layer for change in result.layers}), 0.8 / len(result.uniform)
    for index, mix in enumerate(result.uniform):
        changes, ink = [change for change in result.layers if change.act == mix.act], INKS[index % len(INKS)]
        places = np.searchsorted(layers, [change.layer for change in changes]) + (index + 0.5) * width - 0.4
        errors.bar(places, [change.error for change in changes], width, color=ink, label=shorten(mix.act))
        savings.bar(places, [100 * change.saving for change in changes], width, color=ink)
    for place, layer in enumerate(layers):
        for index, mix in enumerate(result.uniform):
            if result.act == mix.act or f"model.{layer}={mix.act}," in f"{result.act},":
                savings.plot(
                    place,
                    1.09,
                    "s",
                    color=INKS[index % len(INKS)],
                    transform=savings.get_xaxis_transform(),
                    clip_on=False,
                )
    errors.set(ylabel="Error of the detections")
    savings.set(xlabel="Layer", ylabel="Saving (% of the cost)")
    savings.set_xticks(range(len(layers)), list(map(str, layers)))
    for axes in (errors, savings):
        axes.grid(axis="y")
        axes.set_axisbelow(True)
    drawing.legend(loc="outside upper center", ncols=len(result.uniform))

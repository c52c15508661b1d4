"""What a search is asked for, what it keeps in its folder so that it can resume, and what it found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from detlab.cfg.schema import Schema
from detlab.deploy.pricing import Deployment, TargetCost
from detlab.evaluation.scores import Scores
from detlab.mixes.front import Mix
from detlab.mixes.layers import LayerChange

STATE, SUMMARY, REPORT, TRIALS, FIGURES = "search.json", "summary.json", "report.html", "trials", "figures"


class Goal(Schema):
    acts: Annotated[tuple[str, ...], Field(min_length=1)]
    target: str
    int8: bool = False
    speedup: float | None = Field(default=None, gt=1, allow_inf_nan=False)
    max_loss: float | None = Field(default=None, ge=0, lt=1)


@dataclass
class Trial:
    """A mix that is distilled."""

    act: str
    length: dict[str, Any]  # its setting `steps` or `time`
    AP: float | None = None  # on the choosing images, once it has finished,
    kept: str | None = None  # and the stage of the swap that scored it


@dataclass
class SearchState:
    goal: dict[str, Any]
    options: dict[str, Any]  # the settings that were given
    identity: dict[str, str]
    version: Literal[1] = 1
    seconds: float = 0  # that it has taken so far
    pricing_seconds: float = 0  # of one mix,
    scoring_seconds: float = 0  # and of one image
    costs: dict[str, TargetCost] = field(default_factory=dict)  # of the original, under "", and of each uniform choice
    layers: list[LayerChange] = field(default_factory=list)
    mixes: dict[str, Mix] = field(default_factory=dict)  # by their `act`
    trials: list[Trial] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class SearchResult(Scores):
    """The outcome of a search. Its scores are those of `weights` in PyTorch, on the validation images."""

    weights: Path
    act: str
    speedup: float  # of `weights`, measured on the target
    met: bool  # whether the final figures meet `speedup` or `max_loss`
    conclusion: str
    original_AP: float | None  # noqa: N815
    target: str
    deployed: dict[str, Deployment]  # `before` and `after`
    front: list[Mix]
    uniform: list[Mix]
    mixes: list[Mix]  # all that were measured, the original first
    layers: list[LayerChange]
    trials: list[Trial]
    choosing_images: int
    labelled: bool
    seconds: float
    report: Path

"""Detectors as they are deployed on a target, and what they cost there."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from detlab.data.dataset import Dataset
from detlab.deploy import vela
from detlab.deploy.latency import latencies
from detlab.deploy.quantise import CALIBRATION_IMAGES
from detlab.deploy.runtime import ExportedNetwork
from detlab.deploy.targets import Target
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator
from detlab.models.detector import Detector
from detlab.utils import ranks
from detlab.utils.errors import DetlabError

if TYPE_CHECKING:
    from onnx import GraphProto

BOARD_TURNS, ROUNDS = 3, 3


@dataclass(frozen=True, kw_only=True)
class TargetCost:
    """The cost of one image, without NMS. It has `latency_ms` if it was measured, and `cycles` if it was estimated."""

    target: str
    int8: bool
    estimated: bool
    latency_ms: float | None = None
    latency_quartiles_ms: tuple[float, float] | None = None  # of the rounds, of which `latency_ms` is the median
    cycles: int | None = None
    cycles_by_layer: dict[int, int] = field(default_factory=dict)
    weight_bytes: int  # of the files that the target is given
    working_bytes: int  # Vela's figure, or else the most that the graph's feature maps take at one time
    fallbacks: dict[str, int]  # the operators that the NPU, or LiteRT's XNNPACK, does not take

    @property
    def value(self) -> float:
        """The cycles or the milliseconds, by which models are compared on one target."""
        return self.cycles or self.latency_ms or 0.0

    def hides_time_from(self, other: "TargetCost") -> bool:
        """Tell whether this estimate leaves out more operators than the other, so that the two do not compare."""
        return self.estimated and sum(self.fallbacks.values()) > sum(other.fallbacks.values())

    def __str__(self) -> str:
        return f"{self.value / 1e6:.2f} million cycles (estimate)" if self.estimated else f"{self.value:.2f} ms"


@dataclass(frozen=True)
class Deployment:
    """A detector on a target."""

    AP: float | None  # the mAP50-95 of the file that the target takes
    cost: TargetCost


def deployed(
    model: Detector, target: Target, imgsz: int, train: Dataset, images: int = CALIBRATION_IMAGES
) -> ExportedNetwork:
    """Return the network that `target` would run, to be scored on this machine. INT8 is calibrated on `train`."""
    from detlab.deploy.export import export_model

    exported = export_model(model, target.format, (imgsz, imgsz), layout=target.layout)
    return exported.quantised(train, images) if target.int8 else exported.network


def deployed_map(model: Detector, target: Target, train: Dataset, val: Validator, keep: Path | None = None) -> float:
    """Return the mAP50-95 of the file that `target` takes, and with `keep` write that file there."""
    network = deployed(model, target, val.imgsz, train)
    if keep:
        ranks.on_first(lambda: network.write(keep))
    return score(val.truth, val.detections(network)).mAP or 0.0


def costs_on(
    target: Target, models: Mapping[str, Detector], imgsz: int | None = None, *, seconds: float = 2.0, threads: int = 1
) -> dict[str, TargetCost]:
    """Price each model on a square of `imgsz`, or of its own size. Timed models take turns, for `seconds` in all."""
    from detlab.deploy.export import export_model

    networks, figures = {}, {}
    for name, model in models.items():
        side = imgsz or model.imgsz
        assert side
        exported = export_model(model, target.format, (side, side), layout=target.layout, threads=threads)
        network = exported.quantised(None) if target.int8 else exported.network
        if target.estimated:
            figures[name] = vars(vela.estimate(network.contents[0], target.name, head=len(model.model) - 1))
            continue
        networks[name] = network
        figures[name] = {
            "weight_bytes": sum(map(len, network.contents)),
            "working_bytes": _most_values(exported.graph.graph) * (1 if target.int8 else 4),
            "fallbacks": {} if target.timer else network.session.fallbacks(),
        }
    if networks:
        timed = list(networks.values())
        rounds = _on_board(target, timed) if target.timer else _on_this_machine(timed, seconds)
        for name, (low, median, high) in zip(
            networks, np.quantile(rounds, (0.25, 0.5, 0.75), axis=0).T.tolist(), strict=True
        ):
            figures[name] |= {"latency_ms": median, "latency_quartiles_ms": (low, high)}
    facts: dict[str, Any] = {"target": target.name, "int8": target.int8, "estimated": target.estimated}
    return {name: TargetCost(**facts | each) for name, each in figures.items()}


def _on_this_machine(networks: list[ExportedNetwork], seconds: float) -> list[list[float]]:
    smallest = min(network.header.imgsz for network in networks)  # which each network pads to its own size
    return [latencies(networks, smallest, seconds / ROUNDS) for _ in range(ROUNDS)]


def _on_board(target: Target, networks: list[ExportedNetwork]) -> list[list[float]]:
    def timed(path: Path) -> float:
        assert target.timer
        try:
            time = target.timer(path)
        except Exception as error:  # a user's own code can raise anything
            raise DetlabError(f"The target {target.name} failed: {type(error).__name__}: {error}") from error
        if not (isinstance(time, Real) and 0 < time < math.inf):
            raise DetlabError(f"The target {target.name} gave {time!r}. It must return milliseconds, above 0.")
        return float(time)

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"model{index}{target.format.suffixes[0]}") for index in range(len(networks))]
        for network, path in zip(networks, paths, strict=True):
            network.write(path)
        return [list(map(timed, paths)) for _ in range(BOARD_TURNS)]


def _most_values(graph: "GraphProto") -> int:
    """Count the values that are alive at the fullest point, if the nodes run in order and none works in place."""
    values = (*graph.input, *graph.value_info, *graph.output)
    sizes = {each.name: math.prod(side.dim_value for side in each.type.tensor_type.shape.dim) for each in values}
    constants, alive, most = {each.name for each in graph.initializer}, {each.name for each in graph.output}, 0
    for node in reversed(graph.node):
        alive |= {*node.input, *node.output} - constants
        most = max(most, sum(sizes.get(name, 0) for name in alive))
        alive -= set(node.output)
    return most

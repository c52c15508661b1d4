"""Trained weights under other activations: change them, align the network, distil, and keep the best of the three."""

import copy
import math
import time
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, get_args

import torch

from detlab.cfg.settings import Settings
from detlab.data.readers import VERSION
from detlab.deploy.alignment import align
from detlab.deploy.distillation import Distillation
from detlab.deploy.formats import format_of
from detlab.deploy.latency import latencies
from detlab.deploy.sources import some_pictures
from detlab.evaluation.inference import TorchNetwork, letterbox
from detlab.evaluation.scores import Scores
from detlab.evaluation.scoring import score, write_evaluation
from detlab.evaluation.validator import Validator, match_classes
from detlab.models.detector import Detector
from detlab.models.weights import load_weights, save_weights
from detlab.training import run_folder
from detlab.training.checkpoints import load_checkpoint
from detlab.training.plan import Plan, make_plan
from detlab.training.results import BEST, LAST, RESULT, TrainResult
from detlab.training.trainer import fit
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import working_on
from detlab.utils.errors import DetlabError, DivergedError
from detlab.utils.files import read_json, write_json
from detlab.utils.tensor_files import digest

SUMMARY = "swap.json"
ALIGNMENT_IMAGES = 32  # at up to 320 pixels, and fewer of larger ones
Stage = Literal["original", "changed", "aligned", "distilled"]


@dataclass(frozen=True, kw_only=True)
class SwapResult(Scores):
    """The outcome of a swap. Its scores are those of `weights`."""

    weights: Path
    kept: Stage  # the best after the change
    stages: dict[Stage, float | None]  # the AP of each; that of `distilled` is None if training diverged
    changed_sites: int
    sites: int
    latency_ms: dict[str, float]  # `before` and `after`: of one image, in PyTorch, on the run's device
    steps: int
    seconds: float


@dataclass(frozen=True, eq=False)
class SwapPlan(Plan):
    """The plan of a swap, whose model has the weights of `original`, under the new activations."""

    original: Detector
    command = "swap"

    @cached_property
    def identity(self) -> dict[str, str]:
        return super().identity | {"command (train or swap) or original weights": digest(self.original.state_dict())}

    @property
    def changed_sites(self) -> int:
        return len(self.model.site_activations().items() - self.original.site_activations().items())


def plan_swap(settings: Settings, version: int = VERSION) -> SwapPlan:
    if not (settings.weights and settings.act):
        raise DetlabError("swap needs --weights, the trained model, and --act, the activation to give it.")
    if settings.model:
        raise DetlabError("swap keeps the network that is in --weights. Leave --model out.")
    if format_of(settings.weights):
        raise DetlabError(f"{settings.weights} cannot be trained. Give --weights the file that it was exported from.")
    original = load_weights(settings.weights)
    plan = SwapPlan(**vars(make_plan(settings, swapping=True, version=version)), original=original)
    if not plan.changed_sites:
        raise DetlabError(f"{settings.weights} already has --act {settings.act} at every site that it names.")
    match_classes(TorchNetwork(original, torch.device("cpu")), plan.data.splits["val"])
    return plan


def run_swap(plan: SwapPlan, folder: Path, *, resume: bool, started: float) -> SwapResult:
    """Run the stages. All that needs no distilled weights comes first, so that distilling can use up the time."""
    settings = plan.settings
    imgsz, validation = settings.imgsz, plan.data.splits["val"]
    with run_folder.opened(folder, plan, resume=resume), working_on(plan.device, settings.threads):
        if finished := ranks.on_first(lambda: _read_summary(folder)):
            log.info(f"The swap in {folder} has already finished.")
            return finished
        models: dict[Stage, Detector] = {"original": plan.original, "changed": plan.model, "aligned": _aligned(plan)}
        networks = {stage: TorchNetwork(model, plan.device) for stage, model in models.items()}
        before, after = latencies([networks["original"], networks["changed"]], imgsz, seconds=0.5)
        validator = Validator(validation, imgsz, workers=settings.workers)
        found, scores = {}, {}
        for stage, network in networks.items():
            found[stage] = validator.detections(network)
            scores[stage] = score(validator.truth, found[stage])
            log.info(f"{stage.capitalize()}: mAP50-95 {100 * _ap(scores[stage]):.1f}")

    start: Stage = "aligned" if _ap(scores["aligned"]) >= _ap(scores["changed"]) else "changed"
    trained = _distil(replace(plan, model=models[start]), folder, started)
    if trained:
        scores["distilled"] = Scores(**{field.name: getattr(trained, field.name) for field in fields(Scores)})
    kept: Stage = "distilled" if trained and _ap(trained) >= _ap(scores[start]) else start

    def finish() -> SwapResult:
        if kept != "distilled":
            log.warning(f"Distilling gained nothing, so the {kept} weights are kept. Try more time or a lower --lr.")
            scores[kept] = write_evaluation(
                folder, validator.truth, found[kept], image_path=validation.path, plots=settings.plots
            )
            point = scores[kept].operating_point
            models[kept].confidence = point.confidence if point else None
            save_weights(folder / LAST, models[kept])
            state = load_checkpoint(folder)
            if not state or state[1].best_ap <= _ap(scores[kept]):
                save_weights(folder / BEST, models[kept])
            if trained:
                write_json(folder / RESULT, replace(trained, **vars(scores[kept])))
        result = SwapResult(
            **vars(scores[kept]),
            weights=folder / LAST,
            kept=kept,
            stages={stage: scores[stage].mAP if stage in scores else None for stage in get_args(Stage)},
            changed_sites=plan.changed_sites,
            sites=len(plan.model.sites()),
            latency_ms={"before": before, "after": after},
            steps=trained.steps if trained else 0,
            seconds=trained.seconds if trained else time.time() - started,
        )
        write_json(folder / SUMMARY, result)
        return result

    return ranks.on_first(finish)


def _aligned(plan: SwapPlan) -> Detector:
    imgsz, train = plan.settings.imgsz, plan.data.splits["train"]
    count = math.ceil(ALIGNMENT_IMAGES * min(320 / imgsz, 1))
    pictures = list(some_pictures(train, count, imgsz, plan.model.tile))
    model, original = (copy.deepcopy(each).to(plan.device).eval() for each in (plan.model, plan.original))
    align(model, original, letterbox(pictures, (imgsz, imgsz), plan.device)[0])
    return model.cpu()


def _distil(plan: SwapPlan, folder: Path, started: float) -> TrainResult | None:
    """Train the model to match the original, and return None if that diverges."""
    try:
        return fit(plan, folder, resume=True, started=started, objective=partial(Distillation, original=plan.original))
    except DivergedError as error:
        log.warning(str(error))
        return None


def _ap(scores: Scores) -> float:
    return scores.mAP or 0.0


def _read_summary(folder: Path) -> SwapResult | None:
    result = read_json(folder / SUMMARY, SwapResult)
    return result and replace(result, weights=folder / LAST)

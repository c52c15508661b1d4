"""Trained weights under other activations: change them, align the network, distil, and keep the best of the three."""

import copy
import hashlib
import time
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, get_args

from detlab.cfg.settings import Settings
from detlab.data.readers import VERSION, Data
from detlab.deploy.alignment import align, alignment_images
from detlab.deploy.distillation import Distillation
from detlab.deploy.formats import format_of
from detlab.deploy.latency import latencies
from detlab.deploy.pricing import Deployment, costs_on, deployed_map
from detlab.deploy.targets import Target
from detlab.deploy.unlabelled import NOTE, has_no_labels, labelled_by, read_images
from detlab.evaluation.inference import TorchNetwork
from detlab.evaluation.scores import Scores
from detlab.evaluation.scoring import score, write_evaluation
from detlab.evaluation.validator import Validator, match_classes
from detlab.models.detector import Detector
from detlab.models.weights import load_weights, save_weights
from detlab.training import run_folder
from detlab.training.checkpoints import load_checkpoint
from detlab.training.identity import CONTENT
from detlab.training.plan import Plan, load_data, make_plan
from detlab.training.results import BEST, CONFIG, LAST, RESULT, TrainResult
from detlab.training.trainer import fit
from detlab.utils import ranks
from detlab.utils.console import log
from detlab.utils.devices import working_on
from detlab.utils.errors import DetlabError, DivergedError
from detlab.utils.files import read_json, write_json
from detlab.utils.tensor_files import digest

SUMMARY, DESTINATION = "swap.json", "target.json"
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
    labelled: bool = True  # if not, every mAP is of agreement with the original's detections
    deployed: dict[str, Deployment] = field(default_factory=dict)  # `before` and `after`, on a target
    exported: Path | None = None  # the file that the target takes


@dataclass(frozen=True)
class Destination:
    """The options of a swap that are no settings of training."""

    target: str | None = None
    int8: bool = False


@dataclass(frozen=True, eq=False)
class SwapPlan(Plan):
    """The plan of a swap, whose model has the weights of `original`, under the new activations."""

    original: Detector
    labelled: bool = True
    target: Target | None = None
    destination: Destination = Destination()
    command = "swap"

    @cached_property
    def identity(self) -> dict[str, str]:
        identity = super().identity | {
            "command (train or swap) or original weights": digest(self.original.state_dict())
        }
        if not self.labelled:  # the detections that serve as labels round differently on another machine
            identity[CONTENT["val"]] = hashlib.sha256(self.digests["val"].tobytes()).hexdigest()[:16]
        return identity

    @property
    def changed_sites(self) -> int:
        return len(self.model.site_activations().items() - self.original.site_activations().items())


def load_original(settings: Settings) -> Detector:
    assert settings.weights
    if settings.model:
        raise DetlabError("The network that is in --weights is kept. Leave --model out.")
    if format_of(settings.weights):
        raise DetlabError(f"{settings.weights} cannot be trained. Give --weights the file that it was exported from.")
    return load_weights(settings.weights)


def plan_swap(settings: Settings, version: int = VERSION, like: SwapPlan | None = None) -> SwapPlan:
    """Plan a swap. One that is `like` another takes its data, which is then not read again."""
    if not (settings.weights and settings.act):
        raise DetlabError("swap needs --weights, the trained model, and --act, the activation to give it.")
    original = load_original(settings)
    data = like.data if like else _read_data(settings, original, version)
    labelled = bool(len(data.splits["train"].labels))
    plan = SwapPlan(**vars(make_plan(settings, data, swapping=True)), original=original, labelled=labelled)
    if not plan.changed_sites:
        raise DetlabError(f"{settings.weights} already has --act {settings.act} at every site that it names.")
    network, splits = TorchNetwork(original, plan.device), plan.data.splits
    match_classes(network, splits["val"])
    if labelled or like:
        return plan
    log.info(NOTE)
    splits = splits | {"val": labelled_by(network, splits["val"], plan.settings.imgsz)}
    return replace(plan, data=replace(plan.data, splits=splits))


def _read_data(settings: Settings, original: Detector, version: int) -> Data:
    try:
        return load_data(settings, version)
    except DetlabError:
        if not has_no_labels(settings.data):
            raise
    return read_images(settings, original)


def run_swap(plan: SwapPlan, folder: Path, *, resume: bool, started: float) -> SwapResult:
    """Run the stages. All that needs no distilled weights comes first, so that distilling can use up the time."""
    settings = plan.settings
    imgsz, validation = settings.imgsz, plan.data.splits["val"]
    own = [folder / DESTINATION, *plan.target.format.paths(folder / plan.target.file)] if plan.target else []
    for path in (path for path in own if path.exists() and not (folder / CONFIG).is_file()):
        raise DetlabError(f"{folder} already holds {path.name}, and is never overwritten. Give another --out.")
    with run_folder.opened(folder, plan, resume=resume), working_on(plan.device, settings.threads):
        if finished := ranks.on_first(lambda: _read_summary(folder)):
            log.info(f"The swap in {folder} has already finished.")
            return finished
        if plan.target:
            ranks.on_first(lambda: write_json(folder / DESTINATION, plan.destination))
        models: dict[Stage, Detector] = {"original": plan.original, "changed": plan.model, "aligned": _aligned(plan)}
        networks = {stage: TorchNetwork(model, plan.device) for stage, model in models.items()}
        before, after = latencies([networks["original"], networks["changed"]], imgsz, seconds=0.5)
        validator = Validator(validation, imgsz, workers=settings.workers)
        found, scores = {}, {}
        for stage, network in networks.items():
            found[stage] = validator.detections(network)
            scores[stage] = score(validator.truth, found[stage])
            log.info(f"{stage.capitalize()}: mAP50-95 {100 * _ap(scores[stage]):.1f}")
        began, train = time.time(), plan.data.splits["train"]
        if target := plan.target:  # priced now, so that what the target cannot take is refused before any training
            pair = {"before": plan.original, "after": models["aligned"]}
            costs = ranks.on_first(lambda: costs_on(target, pair, imgsz))
            began, deployed_before = time.time(), deployed_map(plan.original, target, train, validator)
        reserve = time.time() - began  # for deploying the result

    start: Stage = "aligned" if _ap(scores["aligned"]) >= _ap(scores["changed"]) else "changed"
    trained = _distil(replace(plan, model=models[start]), folder, started - reserve)
    if trained:
        scores["distilled"] = Scores(**{each.name: getattr(trained, each.name) for each in fields(Scores)})
    kept: Stage = "distilled" if trained and _ap(trained) >= _ap(scores[start]) else start

    def keep_the_start() -> Scores:
        log.warning(f"Distilling gained nothing, so the {kept} weights are kept. Try more time or a lower --lr.")
        whole = write_evaluation(folder, validator.truth, found[kept], image_path=validation.path, plots=settings.plots)
        models[kept].confidence = whole.operating_point.confidence if whole.operating_point else None
        save_weights(folder / LAST, models[kept])
        state = load_checkpoint(folder)
        if not state or state[1].best_ap <= _ap(whole):
            save_weights(folder / BEST, models[kept])
        if trained:
            write_json(folder / RESULT, replace(trained, **vars(whole)))
        return whole

    if kept != "distilled":
        scores[kept] = ranks.on_first(keep_the_start)
    began, deployed = time.time(), {}
    if target:
        with working_on(plan.device, settings.threads):
            ap = deployed_map(load_weights(folder / LAST), target, train, validator, keep=folder / target.file)
        deployed = {"before": Deployment(deployed_before, costs["before"]), "after": Deployment(ap, costs["after"])}
    result = SwapResult(
        **vars(scores[kept]),
        weights=folder / LAST,
        kept=kept,
        stages={stage: scores[stage].mAP if stage in scores else None for stage in get_args(Stage)},
        changed_sites=plan.changed_sites,
        sites=len(plan.model.sites()),
        latency_ms={"before": before, "after": after},
        steps=trained.steps if trained else 0,
        seconds=trained.seconds - reserve + time.time() - began if trained else time.time() - started,
        labelled=plan.labelled,
        deployed=deployed,
        exported=folder / target.file if target else None,
    )
    ranks.on_first(lambda: write_json(folder / SUMMARY, result))
    return result


def _aligned(plan: SwapPlan) -> Detector:
    images = alignment_images(plan.data.splits["train"], plan.settings.imgsz, plan.model.tile, plan.device)
    model, original = (copy.deepcopy(each).to(plan.device).eval() for each in (plan.model, plan.original))
    align(model, original, images)
    return model.cpu()


def _distil(plan: SwapPlan, folder: Path, started: float) -> TrainResult | None:
    """Train the model to match the original, and return None if that diverges."""
    objective = partial(Distillation, original=plan.original, int8=plan.destination.int8)
    try:
        return fit(plan, folder, resume=True, started=started, objective=objective)
    except DivergedError as error:
        log.warning(str(error))
        return None


def _ap(scores: Scores) -> float:
    return scores.mAP or 0.0


def _read_summary(folder: Path) -> SwapResult | None:
    result = read_json(folder / SUMMARY, SwapResult)
    return result and replace(result, weights=folder / LAST, exported=result.exported and folder / result.exported.name)

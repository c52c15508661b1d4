"""A search, from the price of each layer to the distilled mix. Each measurement is saved as soon as it is made."""

import math
import os
import signal
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from detlab.cfg.loader import Options, load_settings, merge
from detlab.cfg.units import seconds
from detlab.data.dataset import Dataset
from detlab.deploy.alignment import alignment_images
from detlab.deploy.pricing import Deployment, costs_on, deployed_map
from detlab.deploy.quantise import CALIBRATION_IMAGES
from detlab.deploy.swap import SwapPlan, plan_swap, run_swap
from detlab.deploy.targets import Target
from detlab.deploy.unlabelled import NOTE, labelled_by
from detlab.evaluation.inference import TorchNetwork
from detlab.evaluation.scores import Scores
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator
from detlab.mixes.front import Mix, PredictedMix, measured_front, predicted_front
from detlab.mixes.layers import Choices, LayerChange, Mixer, as_rules, changeable_layers
from detlab.mixes.records import FIGURES, REPORT, STATE, SUMMARY, TRIALS, Goal, SearchResult, SearchState, Trial
from detlab.mixes.report import write_report
from detlab.models.detector import Detector
from detlab.models.weights import load_weights, save_weights
from detlab.training.interrupts import how_to_continue
from detlab.training.results import CONFIG, LAST
from detlab.utils.console import log, progress_bar
from detlab.utils.devices import working_on
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.files import read_json, write_json
from detlab.utils.folders import locked
from detlab.utils.seeding import generator

CHOOSING_IMAGES, CHOOSING_SHARE = 200, 0.25  # of the training images, whichever is fewer
FRONT_SHARES = 0.5, 0.75, 0.25, 0.9, 1.0  # of the greatest saving: where the front is measured, in this order
MEASURING_SHARE = 0.3  # of a time budget, after which the front gets no further point
HEADROOM = 1.003  # on the speed-up, as distilling changes how well an NPU compresses the weights
MOST_TRIES = 4  # at a mix whose measured speed-up is enough
LOSS_TRIALS = 3  # that share the distillation of `max_loss`
REPORT_SECONDS = 5


class Search:
    """`plan` is that of a swap to one of the activations. It gives the original, the data and the settings."""

    def __init__(self, goal: Goal, target: Target, plan: SwapPlan, options: Options, started: float) -> None:
        self.goal, self.target, self.plan, self.options, self.started = goal, target, plan, options, started
        self.original, self.imgsz = plan.original, plan.settings.imgsz
        self.limit = seconds(plan.settings.time) if plan.settings.time else math.inf
        self.uniform = {act: dict.fromkeys(changeable_layers(self.original, act), act) for act in goal.acts}

        train = plan.data.splits["train"]
        order = generator("choosing images").permutation(len(train))
        count = min(CHOOSING_IMAGES, int(CHOOSING_SHARE * len(train)))
        self.parts = {"train": np.sort(order[count:]), "val": np.sort(order[:count])}
        self.train, choosing = map(train.select, self.parts.values())
        if count and not plan.labelled:
            choosing = labelled_by(TorchNetwork(self.original, plan.device), choosing, self.imgsz)
        if choosing.crowd.all():
            raise DetlabError(f"{plan.settings.data}: too few training images show an object to choose a mix on.")
        self.choosing = self._validator(choosing)

    def run(self, folder: Path, stored: SearchState | None) -> SearchResult:
        self.folder = folder
        self.state = stored or SearchState(self.goal.model_dump(mode="json"), self.options, self.plan.identity)
        self.state.goal, self.started = self.goal.model_dump(mode="json"), self.started - self.state.seconds
        with locked(folder), working_on(self.plan.device, self.plan.settings.threads):
            if stored and (result := read_json(folder / SUMMARY, SearchResult)):
                log.info(f"The search in {folder} has already finished.")
                return replace(result, weights=folder / LAST, report=folder / REPORT)
            for name in () if stored else (STATE, SUMMARY, REPORT, TRIALS, FIGURES, LAST, CONFIG):
                if os.path.lexists(folder / name):
                    raise DetlabError(f"{folder} already holds {name}, and is never overwritten. Give another --out.")
            try:
                self._save()
                if not self.state.trials:
                    self._price_activations()
                    self._measure_layers()
                    self._measure_front()
                return self._finish(self._distil(0, self._fast_enough()) if self.goal.speedup else self._bisect())
            except (StoppedError, KeyboardInterrupt) as error:
                self._save()
                number = error.signal if isinstance(error, StoppedError) else signal.SIGINT
                raise StoppedError(f"Stopped. {how_to_continue(folder, 'search')}", number) from None

    @cached_property
    def mixer(self) -> Mixer:
        return Mixer(self.original, alignment_images(self.train, self.imgsz, self.original.tile, self.plan.device))

    def _price_activations(self) -> None:
        if not self.state.costs:
            log.info(f"Pricing each activation on {self.target.label}.")
            models = {"": self.original} | {act: self.mixer.aligned(each)[0] for act, each in self.uniform.items()}
            began, self.state.costs = time.time(), costs_on(self.target, models, self.imgsz)
            self.state.pricing_seconds = (time.time() - began) / len(models)
            self._save()
        for act, cost in self.state.costs.items():
            if cost.hides_time_from(self.state.costs[""]):
                raise DetlabError(
                    f"{self.target.name} leaves {', '.join(cost.fallbacks)} of {act} to the CPU, whose time is not in "
                    "its estimate. Leave it out of --acts, and give another --out."
                )
        act, best = min(self.state.costs.items(), key=lambda item: item[1].value)
        self._refuse_beyond(self.state.costs[""].value / best.value, act)

    def _refuse_beyond(self, speedup: float, act: str) -> None:
        if speedup <= 1:
            raise DetlabError(f"None of --acts is faster than the original on {self.target.label}. Try others.")
        if speedup < (self.goal.speedup or 1):
            raise DetlabError(
                f"No mix is {self.goal.speedup:g}× faster on {self.target.label}. The fastest, {act}, gives "
                f"{math.floor(100 * speedup) / 100:.2f}×. Try other --acts, or continue with a lower --speedup and "
                f"--out {self.folder}"
            )

    def _measure_layers(self) -> None:
        state, total = self.state, sum(map(len, self.uniform.values()))
        done = {(change.layer, change.act) for change in state.layers}
        log.info(f"Measuring what {total} changes of one layer lose.")
        with progress_bar("Layers") as show:
            for act, layers in self.uniform.items():
                for layer, saving in self.mixer.savings(list(layers), state.costs[""], state.costs[act]).items():
                    if (layer, act) not in done:
                        state.layers.append(LayerChange(layer, act, self.mixer.aligned({layer: act})[1], saving))
                        self._save()
                    show(len(state.layers) / total)

    def _measure_front(self) -> None:
        """Measure the uniform choices, a mix that is just fast enough, and as much of the front as time allows."""
        front = predicted_front(self.state.layers)

        def saving_at_least(saving: float) -> PredictedMix:
            return next((mix for mix in front if mix.saving >= saving), front[-1])

        for choices in ({}, *self.uniform.values()):
            self._measured(choices)
        if self.goal.speedup:
            wanted = aim = 1 - 1 / (HEADROOM * self.goal.speedup)
            for _ in range(MOST_TRIES):
                predicted = saving_at_least(aim)
                if (missing := wanted - (1 - 1 / self._measured(predicted.choices).speedup)) <= 0:
                    break
                aim = predicted.saving + missing
        for share in FRONT_SHARES:
            if time.time() - self.started < MEASURING_SHARE * self.limit:
                self._measured(saving_at_least(share * front[-1].saving).choices)

    def _measured(self, choices: Choices) -> Mix:
        state = self.state
        act = next((act for act, each in self.uniform.items() if each == choices), as_rules(choices))
        if act not in state.mixes:
            model, costs = self.mixer.aligned(choices)[0] if choices else self.original, state.costs
            if act not in costs:  # a time compares only with one that was taken in turns with it
                in_turns = {} if self.target.estimated else {"": self.original}
                costs = costs | costs_on(self.target, in_turns | {act: model}, self.imgsz)
            began, ap = time.time(), self._scores(model, self.choosing).mAP or 0
            state.scoring_seconds = (time.time() - began) / len(self.choosing.dataset)
            state.mixes[act] = mix = Mix(act, costs[""].value / costs[act].value, ap, costs[act])
            name = (act if act in self.uniform else f"A mix of {len(choices)} layers") if choices else "The original"
            log.info(f"{name}: {mix.speedup:.3f}×, mAP50-95 {100 * ap:.1f} on the choosing images.")
            self._save()
        return state.mixes[act]

    def _fast_enough(self) -> str:
        front, wanted = measured_front(self.state.mixes.values()), HEADROOM * (self.goal.speedup or 1)
        return next((mix for mix in front if mix.speedup >= wanted), front[-1]).act

    def _bisect(self) -> Trial:
        """Find the fastest mix of the front that loses little enough once it is distilled, or else the best tried."""
        least = self.state.mixes[""].AP - (self.goal.max_loss or 0)
        front = [mix for mix in measured_front(self.state.mixes.values()) if mix.speedup > 1]
        low, high = max((place for place, mix in enumerate(front) if least <= mix.AP), default=0), len(front)
        trials: list[Trial] = []
        passed: list[Trial] = []
        for number in range(LOSS_TRIALS):
            if low < high:
                place = (low + high) // 2 if passed or number < LOSS_TRIALS - 1 else low
                trials.append(trial := self._distil(number, front[place].act, LOSS_TRIALS))
                if least <= (trial.AP or 0):
                    low, passed = place + 1, [*passed, trial]
                else:
                    high = place
        return passed[-1] if passed else max(trials, key=lambda trial: trial.AP or 0)

    def _distil(self, number: int, act: str, trials: int = 1) -> Trial:
        """Swap to a mix, with its share of the steps or the time. It is judged on the choosing images alone."""
        state, whole, began = self.state, self.plan, time.time()
        if number == len(state.trials):
            length: dict[str, Any] = {"steps": math.ceil(whole.settings.total_steps / trials)}
            if whole.settings.time:
                left = self.limit - (began - self.started) - self._closing_seconds()
                length = {"time": f"{max(left / (trials - number), 1):.0f}s"}
            state.trials.append(Trial(act, length))
            self._save()
        if (trial := state.trials[number]).AP is None:
            log.info(f"Distilling --act {trial.act}")
            settings = load_settings(merge(self.options, {"act": trial.act, "plots": False} | trial.length))
            plan = replace(
                plan_swap(settings, like=whole),
                data=replace(whole.data, splits={"train": self.train, "val": self.choosing.dataset}, made_split=None),
                digests={name: whole.digests["train"][images] for name, images in self.parts.items()},
            )
            swapped = run_swap(plan, self._home(trial), resume=True, started=began)
            trial.AP, trial.kept = swapped.mAP or 0, swapped.kept
            self._save()
        return trial

    def _closing_seconds(self) -> float:
        """Estimate the end: both models are exported twice, calibrated, and scored in PyTorch and as deployed."""
        images = 2 * len(self.plan.data.splits["val"]) + (2 * CALIBRATION_IMAGES if self.target.int8 else 0)
        return 2 * (2 * self.state.pricing_seconds + images * self.state.scoring_seconds) + REPORT_SECONDS

    def _finish(self, trial: Trial) -> SearchResult:
        state, goal, folder, target = self.state, self.goal, self.folder, self.target
        log.info("Scoring the mix and the original on the validation images.")
        models = {"before": self.original, "after": load_weights(self._home(trial) / LAST)}
        validator, costs = self._validator(self.plan.data.splits["val"]), costs_on(target, models, self.imgsz)
        before, after = (self._scores(model, validator) for model in models.values())
        deployed = {
            name: Deployment(deployed_map(model, target, self.train, validator), costs[name])
            for name, model in models.items()
        }
        speedup, old, new = costs["before"].value / costs["after"].value, before.mAP or 0, after.mAP or 0
        met = speedup >= goal.speedup if goal.speedup else old - new <= (goal.max_loss or 0)
        asked = f"--speedup {goal.speedup:g}" if goal.speedup else f"--max-loss {goal.max_loss:g}"
        by = ", by Vela's estimate of cycles" if target.estimated else ""
        conclusion = (
            f"The mix is {speedup:.3f}× as fast on {target.label}{by}. "
            f"It scores {100 * new:.1f} mAP50-95 against {100 * old:.1f}{f' ({new / old:.1%})' if old else ''}, "
            f"and {'meets' if met else 'misses'} {asked}."
        )
        if trial.kept != "distilled":
            conclusion += f" Distilling gained nothing, so these are the {trial.kept} weights."
        save_weights(folder / LAST, models["after"])
        result = SearchResult(
            **vars(after),
            weights=folder / LAST,
            act=trial.act,
            speedup=speedup,
            met=met,
            conclusion=conclusion if self.plan.labelled else f"{conclusion} {NOTE}",
            original_AP=before.mAP,
            target=target.label,
            deployed=deployed,
            front=measured_front(state.mixes.values()),
            uniform=[state.mixes[act] for act in self.uniform],
            mixes=list(state.mixes.values()),
            layers=state.layers,
            trials=state.trials,
            choosing_images=len(self.choosing.dataset),
            labelled=self.plan.labelled,
            seconds=time.time() - self.started,
            report=folder / REPORT,
        )
        write_report(result)
        write_json(folder / SUMMARY, result)
        if result.seconds > self.limit:
            log.warning(f"--time {self.plan.settings.time} was too short: the search took {result.seconds:,.0f} s.")
        return result

    def _home(self, trial: Trial) -> Path:
        return self.folder / TRIALS / str(self.state.trials.index(trial) + 1)

    def _validator(self, images: Dataset) -> Validator:
        return Validator(images, self.imgsz, workers=self.plan.settings.workers, keep=True)

    def _scores(self, model: Detector, validator: Validator) -> Scores:
        return score(validator.truth, validator.detections(TorchNetwork(model, self.plan.device)))

    def _save(self) -> None:
        self.state.seconds = time.time() - self.started
        write_json(self.folder / STATE, self.state)

"""What each arm costs, and how many steps fit a budget. The arms are timed in turn, with no run beside them."""

import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detlab.cfg.units import seconds
from detlab.data.dataset import spread_sample
from detlab.deploy.latency import latencies
from detlab.deploy.pricing import TargetCost, costs_on
from detlab.deploy.targets import Target
from detlab.evaluation.inference import TorchNetwork
from detlab.models.summary import summarise
from detlab.training.memory import explained_out_of_memory
from detlab.training.plan import Plan
from detlab.training.schedule import ScheduledStep, schedule_at
from detlab.training.trainer import Trainer
from detlab.utils.devices import describe, synchronise, working_on

LEAST_STEPS, MOST_STEPS, STEP_SECONDS = 3, 20, 0.3  # steps are timed for this long, within these counts
ROUNDS = 7  # of latency measurements
TRAINING_SHARE = 0.9  # of a run's time; the rest goes to validation and files


@dataclass(frozen=True)
class Latency:
    """Milliseconds for one image: the median and the quartiles of the rounds."""

    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Cost:
    parameters: int
    gflops: float
    images_per_second: float  # of training at the full size, with augmentation
    peak_bytes: int  # of tensors during a training step
    latency: Latency  # of the fused network and its decoding, in fp32, before NMS
    onnx_latency: Latency | None = None  # where the target is ONNX Runtime
    int8_latency: Latency | None = None


@dataclass(frozen=True)
class Costs:
    arms: dict[str, Cost]
    device: str
    threads: int
    busy_cores: float  # that other programs used meanwhile
    targets: dict[str, dict[str, TargetCost]] = field(default_factory=dict)  # by the target's label, and by arm


def measure_costs(plans: Mapping[str, Plan], targets: Sequence[Target] = ()) -> Costs:
    """Measure the arms before they are trained, as the values of the weights hardly change the work."""
    first = next(iter(plans.values()))
    device, threads = first.device, first.settings.threads
    began, others_before = time.perf_counter(), _others_seconds()
    with working_on(device, threads), explained_out_of_memory():
        timed = _time_in_turn(plans)
        arms = {name: _cost(plan, timed[name]) for name, plan in plans.items()}
    torch.cuda.empty_cache()  # for the workers that come next
    busy = max(_others_seconds() - others_before, 0) / (time.perf_counter() - began)
    priced = {each.label: costs_on(each, {name: plan.model for name, plan in plans.items()}) for each in targets}
    for name, cost in ((name, cost) for costs in priced.values() for name, cost in costs.items()):
        if cost.target == "onnxruntime" and cost.latency_quartiles_ms:
            latency = Latency(cost.value, *cost.latency_quartiles_ms)
            arms[name] = (
                replace(arms[name], int8_latency=latency) if cost.int8 else replace(arms[name], onnx_latency=latency)
            )
    return Costs(arms, describe(device), threads, busy, priced)


def steps_in_budget(plan: Plan) -> int:
    """Return how many steps a run of this plan can take in its `time`, with the device to itself."""
    shares = np.diff([0, *(phase.until for phase in plan.phases)])
    with working_on(plan.device, plan.settings.threads), explained_out_of_memory(), _trial_trainer(plan) as trainer:
        step = shares @ [_step_seconds(trainer, phase.size) for phase in plan.phases]
    return max(round(TRAINING_SHARE * seconds(str(plan.settings.time)) / step), 1)


def _time_in_turn(plans: Mapping[str, Plan]) -> dict[str, Latency]:
    """Time round after round, so that a drift in the machine's speed meets every arm alike."""
    networks = [(TorchNetwork(plan.model, plan.device), plan.settings.imgsz) for plan in plans.values()]
    rounds = [[latencies([network], imgsz, seconds=0)[0] for network, imgsz in networks] for _ in range(ROUNDS)]
    quartiles = np.quantile(rounds, (0.5, 0.25, 0.75), axis=0).T.tolist()
    return {name: Latency(*each) for name, each in zip(plans, quartiles, strict=True)}


def _cost(plan: Plan, latency: Latency) -> Cost:
    imgsz = plan.settings.imgsz
    with _trial_trainer(plan) as trainer:
        state = sum(tensor.nbytes for tensor in trainer.step.tensors())
        graphed, trainer.step_fn = trainer.step_fn, trainer.step  # a graph's memory is hidden in its own pool
        _take_step(trainer, imgsz)  # the first one may compile, and time cuDNN's kernels
        peak = state + peak_bytes(lambda: _take_step(trainer, imgsz), plan.device)
        trainer.step_fn = graphed
        speed = plan.settings.batch / _step_seconds(trainer, imgsz)
    network = summarise(plan.model, imgsz)
    return Cost(network.parameters, network.gflops, speed, peak, latency)


@contextmanager
def _trial_trainer(plan: Plan) -> Iterator[Trainer]:
    """Yield a trainer on one batch of images, whose work is thrown away."""
    splits = {name: spread_sample(split, plan.settings.batch) for name, split in plan.data.splits.items()}
    # On a CPU, memory is counted by following each operation, which a compiled graph would hide.
    settings = plan.settings.model_copy(update={"compile": plan.settings.compile and plan.device.type == "cuda"})
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(replace(plan, settings=settings, data=replace(plan.data, splits=splits)), Path(folder), 0)
        with closing(trainer.loader):
            yield trainer


def _take_step(trainer: Trainer, size: int) -> None:
    """Step with a learning rate of zero, so that the weights, and with them the work, stay as they are."""
    scheduled = schedule_at(0.5, 1, trainer.settings, trainer.plan.phases)
    trainer.train_on_batch(0, ScheduledStep(scheduled.hyperparameters._replace(lr=0, bias_lr=0), size, True, 1))


def _step_seconds(trainer: Trainer, size: int) -> float:
    _take_step(trainer, size)
    times: list[float] = []
    while len(times) < LEAST_STEPS or (len(times) < MOST_STEPS and sum(times) < STEP_SECONDS):
        times.append(_timed(lambda: _take_step(trainer, size), trainer.plan.device))
    return median(times)


def _timed(call: Callable[[], object], device: torch.device) -> float:
    synchronise(device)
    began = time.perf_counter()
    call()
    synchronise(device)
    return time.perf_counter() - began


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Return the most that torch holds during the call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with _Allocations() as allocations:
        call()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    """Follows the memory of each tensor that is made, as torch keeps no count for a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operation(*arguments, **keywords or {})
        for storage in _storages(result) - _storages((arguments, keywords)):
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}


def _others_seconds() -> float:
    """Return the CPU time that all other processes have used."""
    machine = psutil.cpu_times()
    return machine.user + machine.system + getattr(machine, "nice", 0) - time.process_time()

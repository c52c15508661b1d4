"""The step as a CUDA graph: one launch, where the eager step makes about two thousand."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from detlab.training.step import Step
from detlab.utils.console import log

WARM_UP_STEPS = 2
Replay = Callable[[], None]


class CapturedStep:
    """Called like the step. It records a graph for each shape, and trusts none before it has matched an eager step."""

    def __init__(self, step: Step, record: Callable[[Replay], Replay] | None = None) -> None:
        self.step = step
        self.failed = False
        self._record = record or self._record_graph
        self._inputs: list[Tensor] = []
        self._replays: dict[bool, Replay] = {}  # with an update, and without
        self._memory_pool = None

    def __call__(self, images: Tensor, targets: Tensor, numbers: Tensor, update: bool = True) -> None:
        if not self.failed:
            self._set_inputs(images, targets, numbers)
            if update not in self._replays:
                self._capture(update)
        if self.failed:
            self.step(images, targets, numbers, update)
        else:
            self._replays[update]()

    def _set_inputs(self, images: Tensor, targets: Tensor, numbers: Tensor) -> None:
        """Copy into the tensors that the graphs read. The room for targets only grows, so no box is ever dropped."""
        room = len(self._inputs[1]) if self._inputs else 0
        if len(targets) > room or images.shape != self._inputs[0].shape:
            room = room if len(targets) <= room else len(targets) * 3 // 2 + 32
            self._replays, self._memory_pool = {}, None
            self._inputs = [torch.empty_like(images), targets.new_empty(room, 6), torch.empty_like(numbers)]
        self._inputs[0].copy_(images)
        self._inputs[1].zero_()[: len(targets)] = targets
        self._inputs[2].copy_(numbers)

    def _capture(self, update: bool) -> None:
        images, targets, numbers = self._inputs
        before = {name: tensor.clone() for name, tensor in self.step.state().items()}

        def eager() -> None:
            self.step(images, targets, numbers, update)

        expected = self._changes(eager, before)  # first, as the graph will hold the memory of a step for good
        try:
            replay = self._record(eager)
            if not all(map(_agree, self._changes(replay, before), expected)):
                raise RuntimeError("its replay differs from the eager step")
            self._replays[update] = replay
        except RuntimeError as error:
            log.warning(
                f"The step cannot be captured ({str(error).splitlines()[0]}). It runs eagerly, which is slower."
            )
            self.failed, self._replays, self._inputs = True, {}, []
        finally:
            self.step.load(before)

    def _changes(self, run: Replay, before: dict[str, Tensor]) -> list[Tensor]:
        """What one step from the state `before` does to the losses, the model, the gradients and the optimiser."""
        step = self.step
        step.load(before)
        watched = step.loss_sums, step.flat.weights, step.flat.statistics, step.flat.gradients, step.memory[0]
        starts = [tensor.clone() for tensor in watched]
        run()
        return [(tensor - start).nan_to_num_(0, 0, 0) for tensor, start in zip(watched, starts, strict=True)]

    @cached_property
    def _side(self) -> torch.cuda.Stream:
        """Graphs share their memory only if they are captured on one stream."""
        return torch.cuda.Stream()

    def _record_graph(self, run: Replay) -> Replay:
        main, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        self._side.wait_stream(main)
        with torch.cuda.stream(self._side):  # around the capture too, which stays on its stream when it fails
            try:
                for _ in range(WARM_UP_STEPS):
                    run()
            finally:
                main.wait_stream(self._side)
            # The loader's thread goes on allocating and copying meanwhile, which the default error mode forbids.
            with torch.cuda.graph(graph, self._memory_pool, self._side, capture_error_mode="thread_local"):
                run()
        self._memory_pool = graph.pool()  # type: ignore[assignment]
        return graph.replay


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    """Loosely, as GPU kernels add in no fixed order. A bad capture misses a whole change."""
    return bool(torch.linalg.vector_norm(replayed - eager) <= 0.2 * torch.linalg.vector_norm(eager))

"""The training step as two CUDA graphs: two launches, where the eager step makes about two thousand."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from detlab.training.step import TrainStep
from detlab.training.torch_optimizers import TorchOptimizer
from detlab.utils.console import log
from detlab.utils.devices import capture_graph

TOLERANCE = 0.1  # of each parameter group's change, as GPU kernels add in no fixed order
Replay = Callable[[], None]


class GraphedStep:
    """Is called like the step. It trusts no graph before its replay has matched an eager run from the same state.

    Forward and backward are captured again for each new shape, after the old graph has given back its memory. The
    update has one shape, and so one graph. That of a user's optimizer runs eagerly.
    """

    def __init__(self, step: TrainStep, capture: Callable[[Replay], Replay] = capture_graph) -> None:
        self.step, self._capture = step, capture
        self.failed = False
        self._inputs: list[Tensor] = []  # the images, targets and hyperparameters that the graphs read
        self._hyperparameters = step.flat.values.new_zeros(4)
        self._forward_backward: Replay | None = None
        self._update: Replay | None = None

    def __call__(self, images: Tensor, targets: Tensor, hyperparameters: Tensor, update: bool = True) -> None:
        if not self.failed:
            self._set_inputs(images, targets, hyperparameters)
            self._forward_backward = self._forward_backward or self._graph(self.step.forward_backward, *self._inputs)
        if self._forward_backward:
            self._forward_backward()
        else:
            self.step.forward_backward(images, targets, hyperparameters)
        if not update:
            return
        if not (self.failed or isinstance(self.step.optimizer, TorchOptimizer)):
            self._update = self._update or self._graph(self.step.update, self._hyperparameters)
        if self._update:
            self._update()
        else:
            self.step.update(hyperparameters)

    def _set_inputs(self, images: Tensor, targets: Tensor, hyperparameters: Tensor) -> None:
        """Copy into the tensors that the graphs read. The room for targets only grows, so no box is ever dropped."""
        room = len(self._inputs[1]) if self._inputs else 0
        if len(targets) > room or images.shape != self._inputs[0].shape:
            room = room if len(targets) <= room else len(targets) * 3 // 2 + 32
            self._forward_backward = None
            self._inputs = [torch.empty_like(images), targets.new_empty(room, 6), self._hyperparameters]
        self._inputs[0].copy_(images)
        self._inputs[1].zero_()[: len(targets)] = targets
        self._inputs[2].copy_(hyperparameters)

    def _graph(self, function: Callable[..., None], *inputs: Tensor) -> Replay | None:
        """Return the replay of a graph of the call, or None after a failure. The train state is left as it was."""
        run, replays = partial(function, *inputs), []
        expected = self._try_out(run)
        try:
            self._try_out(lambda: replays.append(self._capture(run)))
            if all(map(_agree, self._try_out(replays[0]), expected)):
                return replays[0]
            cause = "its replay differs from the eager step"
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
        log.warning(f"The step cannot be captured ({cause}). It runs eagerly, which is slower.")
        self.failed, self._inputs, self._forward_backward, self._update = True, [], None, None
        return None

    def _try_out(self, run: Replay) -> list[Tensor]:
        """Return what `run` changes in the losses, the statistics and each parameter group, and undo it."""
        step, device = self.step, self.step.flat.values.device
        watched = [step.loss_sums, step.flat.statistics, step.ema]
        watched += [tensor for group in step.flat.groups for tensor in (group.weights, group.gradients, group.exp_avg)]
        starts, state = [tensor.clone() for tensor in watched], [tensor.clone() for tensor in step.tensors()]
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):  # for blocks such as dropout
                run()
            return [(tensor - start).nan_to_num_(0, 0, 0) for tensor, start in zip(watched, starts, strict=True)]
        finally:
            for tensor, saved in zip(step.tensors(), state, strict=True):
                tensor.copy_(saved)


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    return bool(torch.linalg.vector_norm(replayed - eager) <= TOLERANCE * torch.linalg.vector_norm(eager))

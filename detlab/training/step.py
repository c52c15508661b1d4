"""The one training step. Its shapes are those of its inputs and it reads nothing back, so it can be captured whole."""

import torch
from torch import Tensor

from detlab.cfg.settings import Settings
from detlab.models.detector import Detector
from detlab.training.flat import FlatModel
from detlab.training.losses.objective import Objective
from detlab.training.losses.targets import Targets
from detlab.training.optimisers import OPTIMISERS, Pace
from detlab.utils import ranks
from detlab.utils.devices import PRECISIONS

FIRST_LOSS_SCALE = 2.0**10  # for fp16. It halves at an overflow,
LOSS_SCALE_GROWTH = 2 ** (1 / 500)  # and doubles over 500 updates without one
EMA_RAMP = 2000  # updates over which the average's decay rises, so that it forgets the initial weights


class Step:
    """Forward, loss and backward; then, for an update, clipping, the optimiser and the moving average.

    An update with any non-finite gradient is skipped, and so are non-finite BatchNorm statistics.
    """

    def __init__(self, model: Detector, objective: Objective, settings: Settings) -> None:
        self.objective, self.settings = objective, settings
        self.flat = flat = FlatModel(model)
        self.average = flat.values.clone() if settings.ema else flat.values
        self.memory = [torch.zeros_like(flat.weights) for _ in range(2)]
        sizes = [len(group.weights) for group in flat.groups]
        self._group_memory = [list(parts) for parts in zip(*(m.split(sizes) for m in self.memory), strict=True)]
        self._counts = [buffer for name, buffer in model.named_buffers() if name.endswith("num_batches_tracked")]

        self.loss_scale = flat.values.new_full((), FIRST_LOSS_SCALE if settings.amp == "fp16" else 1)
        self.batches, self.updates, self.skipped, self.skipped_in_a_row = (flat.values.new_zeros(()) for _ in range(4))
        self.loss_sums = flat.values.new_zeros(len(objective.terms) + 1)  # of each term, and how many were summed

    def __call__(self, images: Tensor, targets: Tensor, numbers: Tensor, update: bool = True) -> None:
        """Learn from a batch. `numbers` holds the schedule's `Numbers`. Without `update`, gradients only add up."""
        flat, settings = self.flat, self.settings
        rate, bias_rate, momentum, progress = numbers
        statistics = flat.statistics.clone()
        with torch.autocast(
            "cuda" if images.is_cuda else "cpu", PRECISIONS[settings.amp], settings.amp != "off", cache_enabled=False
        ):
            terms = self.objective(images, Targets.from_rows(targets), progress)
        loss = terms.sum() * (self.loss_scale * int(settings.batch))
        gradients = torch.autograd.grad(loss, flat.parameters, materialize_grads=True)

        with torch.no_grad():
            torch._foreach_add_(flat.parameter_gradients, gradients)
            ranks.mean(flat.gradients)
            self._keep_statistics(before=statistics)
            self.loss_sums += torch.cat([terms, terms.new_ones(1)]).where(loss.isfinite(), 0)
            if update:
                self._update(rate, bias_rate, momentum)

    def _keep_statistics(self, before: Tensor) -> None:
        """A new model's running statistics start as a plain mean: their initial values would linger for dozens of
        steps, and would cost most to the activations with the smallest outputs."""
        statistics = ranks.mean(self.flat.statistics)
        finite = statistics.isfinite().all()
        self.batches += finite
        gain = (1 / (self.batches * self.settings.bn_momentum)).clamp(min=1) if self.settings.weights is None else 1
        statistics.copy_(before.lerp(statistics, gain).where(finite, before))

    def _update(self, rate: Tensor, bias_rate: Tensor, momentum: Tensor) -> None:
        flat, settings = self.flat, self.settings
        norm = torch.linalg.vector_norm(flat.gradients) / self.loss_scale
        finite = norm.isfinite()
        flat.gradients.mul_((settings.clip / (norm + 1e-6)).clamp(max=1).where(finite, 0) / self.loss_scale)
        flat.gradients.nan_to_num_(0)

        taken = finite.float()
        self.updates += taken
        self.skipped += 1 - taken
        self.skipped_in_a_row.add_(1).mul_(1 - taken)
        if settings.amp == "fp16":
            self.loss_scale.mul_(0.5 + taken * (LOSS_SCALE_GROWTH - 0.5)).clamp_(min=2**-6)

        pace = Pace(rate * taken, momentum.where(finite, 1), taken, self.updates)
        for group, memory in zip(flat.groups, self._group_memory, strict=True):
            own_pace = pace._replace(rate=bias_rate * taken) if group.kind == "bias" else pace
            OPTIMISERS[settings.optimizer].update(group, memory, own_pace, settings)
        flat.gradients.zero_()
        if settings.ema:
            decay = settings.ema * (1 - torch.exp(-self.updates / EMA_RAMP))
            self.average.lerp_(flat.values, (1 - decay) * taken)

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes, under a name that does not depend on the layout. Write to them in place."""
        buffers = {"model": self.flat.values, "gradient": self.flat.gradients}
        buffers |= {f"memory{index}": memory for index, memory in enumerate(self.memory)}
        buffers |= {"average": self.average} if self.settings.ema else {}
        state = {f"{kind}/{n}": view for kind, flat in buffers.items() for n, view in self.flat.views(flat).items()}
        state |= {f"batches_tracked/{index}": count for index, count in enumerate(self._counts)}
        scalars = "loss_scale", "batches", "updates", "skipped", "skipped_in_a_row", "loss_sums"
        return state | {name: getattr(self, name) for name in scalars}

    def load(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])

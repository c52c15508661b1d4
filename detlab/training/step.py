"""The one training step. Its shapes are those of its inputs and it reads nothing back, so it can be a CUDA graph."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from detlab.cfg.settings import ResolvedSettings
from detlab.models.detector import Detector
from detlab.models.losses.targets import Targets
from detlab.training.distributed import synchronise_batch_norm
from detlab.training.flat import FlatModel
from detlab.training.objective import DetectionObjective, Objective
from detlab.training.optimizers import OPTIMIZERS, Update
from detlab.training.torch_optimizers import TorchOptimizer, load_packed_state, packed_state
from detlab.utils import ranks
from detlab.utils.devices import PRECISIONS

FIRST_LOSS_SCALE = 2.0**10  # for fp16. It halves at an overflow,
LOSS_SCALE_GROWTH = 2 ** (1 / 500)  # and doubles over 500 updates without one
EMA_RAMP = 2000  # updates over which the EMA's decay rises, so that it forgets the initial weights

ObjectiveFactory = Callable[[Detector], Objective]


class TrainStep:
    """Trains a copy of `model` on `device`. `objective` replaces the loss that the model's head declares.

    An update with any non-finite gradient is skipped, and so are non-finite BatchNorm statistics.
    """

    def __init__(
        self,
        model: Detector,
        settings: ResolvedSettings,
        device: torch.device,
        objective: ObjectiveFactory | None = None,
    ) -> None:
        self.model = model = for_training(model, settings, device)
        self.settings, shipped = settings, OPTIMIZERS.get(settings.optimizer)
        self.objective = objective(model) if objective else DetectionObjective(model, settings.loss, settings.compile)
        self.flat = flat = FlatModel(model, shipped.class_branch_lr if shipped else 1, settings.pretrained_lr)
        self.optimizer = shipped or TorchOptimizer(flat, settings)
        self.ema = flat.values.clone() if settings.ema else flat.values
        self._counts = [buffer for name, buffer in model.named_buffers() if name.endswith("num_batches_tracked")]

        self.loss_scale = flat.values.new_full((), FIRST_LOSS_SCALE if settings.amp == "fp16" else 1)
        # Counts, on the device: of batches in BatchNorm's statistics, and of updates that were applied or skipped
        self.batches, self.updates, self.skipped, self.skipped_in_a_row = (flat.values.new_zeros(()) for _ in range(4))
        self.loss_sums = flat.values.new_zeros(len(self.objective.terms) + 1)  # of each term, and how many were summed

    def __call__(self, images: Tensor, targets: Tensor, hyperparameters: Tensor, update: bool = True) -> None:
        """Learn from a batch, with the schedule's `Hyperparameters` as a tensor. Without `update`, gradients add up."""
        self.forward_backward(images, targets, hyperparameters)
        if update:
            self.update(hyperparameters)

    def forward_backward(self, images: Tensor, targets: Tensor, hyperparameters: Tensor) -> None:
        flat, settings, (*_, progress) = self.flat, self.settings, hyperparameters
        statistics = flat.statistics.clone()
        with torch.autocast(
            "cuda" if images.is_cuda else "cpu", PRECISIONS[settings.amp], settings.amp != "off", cache_enabled=False
        ):
            terms = self.objective(images, Targets.from_rows(targets), progress)
        loss = terms.sum() * (self.loss_scale * settings.batch)
        gradients = torch.autograd.grad(loss, flat.parameters, materialize_grads=True)

        with torch.no_grad():
            torch._foreach_add_(flat.parameter_gradients, gradients)
            ranks.mean(flat.gradients)
            self._keep_statistics(before=statistics)
            self.loss_sums += torch.cat([terms, terms.new_ones(1)]).where(loss.isfinite(), 0)

    @torch.no_grad()
    def update(self, hyperparameters: Tensor) -> None:
        """Clip the gradients, then step the optimizer and the EMA."""
        flat, settings = self.flat, self.settings
        norm = torch.linalg.vector_norm(flat.gradients) / self.loss_scale
        finite = norm.isfinite()
        flat.gradients.mul_((settings.clip / (norm + 1e-6)).clamp(max=1).where(finite, 0) / self.loss_scale)
        flat.gradients.nan_to_num_(0)

        applied = finite.float()
        self.updates += applied
        self.skipped += ~finite
        self.skipped_in_a_row.add_(1).masked_fill_(finite, 0)
        if settings.amp == "fp16":
            self.loss_scale.mul_(0.5 + applied * (LOSS_SCALE_GROWTH - 0.5)).clamp_(min=2**-6)

        lr, bias_lr, momentum, _ = hyperparameters * applied
        update = Update(settings, momentum.where(finite, 1), applied, self.updates.clamp(min=1))
        for group in flat.groups:
            group_lr = bias_lr if group.kind == "bias" else lr
            self.optimizer.update(group, group_lr if group.lr_scale == 1 else group_lr * group.lr_scale, update)
        flat.gradients.zero_()
        if settings.ema:
            decay = settings.ema * (1 - torch.exp(-self.updates / EMA_RAMP))
            self.ema.lerp_(flat.values, (1 - decay) * applied)

    def _keep_statistics(self, before: Tensor) -> None:
        """Start a new model's running statistics as a plain mean. Their initial values would linger for dozens of
        steps, and would cost most to the activations with the smallest outputs."""
        statistics = ranks.mean(self.flat.statistics)
        finite = statistics.isfinite().all()
        self.batches += finite
        gain = (1 / (self.batches * self.settings.bn_momentum)).clamp(min=1) if self.settings.weights is None else 1
        statistics.copy_(before.lerp(statistics, gain).where(finite, before))

    def ema_weights(self) -> dict[str, Tensor]:
        """Return the model's state dict with the weights that are scored and saved: the EMA's, if there is one."""
        return self.model.state_dict() | self.flat.views(self.ema)

    def tensors(self) -> list[Tensor]:
        """Return every tensor that a step changes, as whole buffers."""
        return [*self._buffers().values(), *self._scalars().values()]

    def state_dict(self) -> dict[str, Tensor]:
        """Return views of the same tensors, under the checkpoint's names, which do not depend on the layout."""
        buffers = self._buffers().items()
        views = {f"{kind}/{name}": view for kind, flat in buffers for name, view in self.flat.views(flat).items()}
        if isinstance(self.optimizer, TorchOptimizer):
            views["optimizer"] = packed_state(self.optimizer.optimizer)
        return views | self._scalars()

    def load_state_dict(self, saved: dict[str, Tensor]) -> None:
        for name, tensor in self.state_dict().items():
            if name == "optimizer" and isinstance(self.optimizer, TorchOptimizer):
                load_packed_state(self.optimizer.optimizer, saved[name])
            else:
                tensor.copy_(saved[name])

    def _buffers(self) -> dict[str, Tensor]:
        flat, ema = self.flat, {"average": self.ema} if self.settings.ema else {}
        return {
            "model": flat.values,
            "gradient": flat.gradients,
            "memory0": flat.exp_avg,
            "memory1": flat.exp_avg_sq,
        } | ema

    def _scalars(self) -> dict[str, Tensor]:
        names = "loss_scale", "batches", "updates", "skipped", "skipped_in_a_row", "loss_sums"
        counts = {f"batches_tracked/{index}": count for index, count in enumerate(self._counts)}
        return counts | {name: getattr(self, name) for name in names}


def for_training(model: Detector, settings: ResolvedSettings, device: torch.device) -> Detector:
    """Copy the model to its device, in training mode. The BatchNorm of a frozen layer keeps its statistics."""
    model = copy.deepcopy(model).to(device).train()
    in_head = (part for name in model.pretrained_box_branches for part in model.head.get_submodule(name).modules())
    kept = {*model.pretrained_modules(), *in_head} if settings.freeze_bn else set()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = settings.bn_momentum
            norm.train(norm not in kept and (not norm.affine or norm.weight.requires_grad))
            if norm.training and settings.sync_bn and ranks.count() > 1:
                synchronise_batch_norm(norm)
    return model

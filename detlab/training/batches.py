"""A planned run's batches, and the checksum by which runs show that they saw the same."""

from torch import Tensor

from detlab.data.loader import Batch, Loader
from detlab.training.plan import Plan
from detlab.utils import ranks
from detlab.utils.devices import PRECISIONS


def make_loader(plan: Plan) -> Loader:
    settings = plan.settings
    return Loader(
        plan.data.splits["train"],
        settings.augment,
        batch=settings.batch,
        imgsz=settings.imgsz,
        seed=settings.seed,
        device=plan.device,
        workers=settings.workers,
        tile=settings.tile,
        balance=settings.balance,
        rows=ranks.mine(),
        dtype=PRECISIONS[settings.amp if plan.device.type == "cuda" else "off"],
        compiled=settings.compile,
        stream_blocks=bool(settings.time),
        decode_on_device=settings.decoder == "gpu",
    )


def checksum(batch: Batch) -> Tensor:
    """Sum the boxes and, on a CPU, some pixels. On a GPU the pixels' rounding depends on AMP and on compiling."""
    pixels = 0 if batch.images.is_cuda else batch.images[:, :, ::29, ::29].mul(16).long().sum()
    return batch.targets.long().sum() + pixels

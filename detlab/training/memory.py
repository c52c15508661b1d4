"""Whether a batch fits its device."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from detlab.cfg.settings import ResolvedSettings
from detlab.models.detector import Detector
from detlab.utils import ranks
from detlab.utils.devices import PRECISIONS, free_memory
from detlab.utils.errors import DetlabError

PROBE_SIZE = 128
LEAST_BATCHES = 12  # in an epoch, for `auto`: a small dataset learns more from more updates
REMEDY = "Lower --batch or --imgsz, or give --batch auto."


def bytes_per_image(model: Detector, imgsz: int, amp: str) -> int:
    """Measure, on a small image, the activations that the forward pass keeps for the backward pass."""
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.dim() > 2 and len(tensor) == 3 and tensor.is_floating_point():
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    side = math.ceil(PROBE_SIZE / model.stride) * model.stride
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), torch.enable_grad():
        copy.deepcopy(model).requires_grad_()(torch.zeros(3, 3, side, side))
    return int(sum(kept.values()) / 3 * (imgsz / side) ** 2 * PRECISIONS[amp].itemsize / 4)


def fitting_batch(image_bytes: int, images: int, device: torch.device) -> int:
    """Return a power of two whose activations take under 40% of the free memory, which leaves room for the rest."""
    useful = min(max(images // LEAST_BATCHES, 16), 128) if device.type == "cuda" else 16
    return 2 ** int(math.log2(max(min(0.4 * free_memory(device) / image_bytes, useful), 1)))


def may_run_out_of_memory(model: Detector, settings: ResolvedSettings) -> bool:
    """Tell whether a step at the full size might not fit the current GPU. It takes up to twice its activations."""
    activations = bytes_per_image(model, settings.imgsz, settings.amp) * settings.batch // ranks.count()
    return 3 * activations > free_memory(torch.device("cuda", torch.cuda.current_device()))


def refuse_too_large(needed: int, device: torch.device) -> None:
    """Check beforehand, since a CPU process that takes too much is killed without a word."""
    if needed > (free := free_memory(device)):
        raise DetlabError(
            f"A batch needs over {needed / 2**30:,.1f} GiB; {device} has {free / 2**30:.1f} free. {REMEDY}"
        )


@contextmanager
def explained_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise DetlabError(
                "Out of memory. What was saved is intact: free some memory and --resume, "
                "or start a new run with a lower --batch or --imgsz."
            ) from error
        raise

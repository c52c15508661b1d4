"""The processes of one run under torchrun. Each function also works in a process that is alone."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from detlab.utils.errors import DetlabError

Value = TypeVar("Value")


def launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join the other ranks, if torchrun started any."""
    if not launched() or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise DetlabError(f"Rank {index()} lost another rank, so the run ended. --resume continues it.") from error
    dist.destroy_process_group()  # only here: after a failure it could wait for ranks that are gone


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def index() -> int:
    return dist.get_rank() if count() > 1 else 0


def mine() -> slice:
    """Return this rank's part of any sequence."""
    return slice(index(), None, count())


def mean(tensor: Tensor) -> Tensor:
    """Replace a tensor by its mean over the ranks, and return it."""
    if count() > 1:
        dist.all_reduce(tensor.div_(count()))
    return tensor


def gather(value: Value) -> list[Value]:
    """Return each rank's value, on every rank."""
    values: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast(value: Value) -> Value:
    """Return rank 0's value, on every rank."""
    return gather(value)[0]


def on_first(action: Callable[[], Value]) -> Value:
    """Run `action` on rank 0 alone. Every rank gets its result, or its error."""
    outcome: Any = None
    if index() == 0:
        try:
            outcome = action()
        except DetlabError as error:
            outcome = error
    outcome = broadcast(outcome)
    if isinstance(outcome, DetlabError):
        raise outcome
    return outcome

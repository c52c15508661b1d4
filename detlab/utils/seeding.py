"""Random streams named by what they are for, so that no use of randomness can shift another."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


def derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=4).digest())


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))


@contextmanager
def torch_seeded(*key: int | str, gpu: int | None = None) -> Iterator[None]:
    """Make torch's generators for the CPU and for this `gpu` depend on `key` alone, and restore them afterwards."""
    import torch

    with torch.random.fork_rng(devices=[] if gpu is None else [gpu]):
        torch.default_generator.manual_seed(derive_seed(*key))
        if gpu is not None:
            torch.cuda.default_generators[gpu].manual_seed(derive_seed(*key))
        yield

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
def torch_seeded(*key: int | str) -> Iterator[None]:
    """Inside, torch's CPU generator depends on `key` alone. Afterwards it is as it was."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(*key))
        yield

"""Keeping training and validation apart: a seeded split where the data has none, and images that are in two."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from detlab.data.cache import cached
from detlab.data.images import MAX_BYTES
from detlab.data.problems import Finding, Problem
from detlab.utils.files import read_bytes

VALIDATION_SHARE = 0.2
SEED = b"detlab split"  # not the run's seed: every run on a dataset must be scored on the same images


class Images(NamedTuple):
    split: str
    paths: Sequence[str]
    marks: NDArray[np.int64]  # [N] as in `Headers`


@dataclass(frozen=True)
class _Digests:
    values: list[bytes]
    faults: list[Finding]


def hold_out(names: Sequence[str], marks: NDArray[np.int64]) -> NDArray[np.bool_]:
    """[N] which images are for validation. Their names decide it, and copies of one image go together."""
    originals = (name.partition(".rf.")[0] for name in names)  # Roboflow's augmented copies differ only after this
    keys = [hashlib.blake2b(name.encode(errors="replace"), key=SEED).digest() for name in originals]
    first_keys: dict[int, bytes] = {}
    for key, mark in sorted(zip(keys, marks.tolist(), strict=True)):
        first_keys.setdefault(mark, key)
    groups = [first_keys[mark] if mark else key for key, mark in zip(keys, marks.tolist(), strict=True)]
    order = sorted(range(len(names)), key=lambda image: (groups[image], keys[image]))
    count = max(round(len(names) * VALIDATION_SHARE), 1 if len(names) > 1 else 0)
    copies = sum(groups[image] == groups[order[count - 1]] for image in order[count:])
    if copies <= count and count + copies < len(names):  # more are blank frames, which cannot all go one way
        count += copies
    held = np.zeros(len(names), bool)
    held[order[:count]] = True
    return held


def overlap(first: Images, second: Images) -> tuple[list[Problem], bool]:
    """A problem for each of the second's images that is also the first's, and whether it is a mere copy."""
    ones, others = _digests(first, second), _digests(second, first)
    originals = {digest: path for path, digest in reversed(ones)}
    cause = "is the same image as {} in " + first.split + ", which flatters the score. Keep it in one split."
    shared = [(path, digest) for path, digest in others if digest in originals]
    problems = [Problem("overlapping_images", path, None, cause.format(originals[digest])) for path, digest in shared]
    # Blank frames and placeholders recur throughout a dataset. A copied split has each of its images just twice.
    uses = Counter(digest for _, digest in ones + others)
    copies = sum(uses[digest] == 2 or originals[digest] == path for path, digest in shared)
    identical = len(shared) == len(second.paths) and copies * 2 > len(shared)
    return problems, identical or bool(second.paths and set(second.paths) <= set(first.paths))


def _digests(images: Images, other: Images) -> list[tuple[str, bytes]]:
    """The path and the digest of the whole file, for the images whose marks the other split has too."""
    paths = [images.paths[image] for image in np.flatnonzero(np.isin(images.marks, other.marks)).tolist()]

    def compute() -> _Digests:
        return _Digests([hashlib.sha256(read_bytes(Path(path), limit=MAX_BYTES)).digest() for path in paths], [])

    return list(zip(paths, cached(_Digests, "digests", paths, compute).values, strict=True))

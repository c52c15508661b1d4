"""Which images are held out for validation, where the data has no val split."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from detlab.data.copies import roboflow_original

VALIDATION_SHARE = 0.2
SEED = b"detlab split"  # not the run's seed: every run on a dataset must be scored on the same images


def hold_out(names: Sequence[str], keys: NDArray[np.int64], labelled: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return [N] which images are for validation. Each image's own content decides, through its key in `Headers`.

    Roboflow's augmented copies go with the one of the lowest key. If a side would have no labelled image, it takes the
    one that came nearest to it.
    """
    originals, groups = list(map(roboflow_original, names)), keys.copy()
    lowest: dict[str, int] = {}
    for image in filter(originals.__getitem__, np.argsort(keys).tolist()):
        groups[image] = lowest.setdefault(originals[image], keys[image])
    draws = groups % 2**32 / 2**32  # the low bits, which say nothing of which key is lowest
    deciding = np.unique(draws[labelled & (keys > 0)])
    if len(deciding) < 2:  # there is one picture, such as a placeholder, so content tells nothing apart
        return hold_out_by_name(names, keys)
    return draws <= np.clip(VALIDATION_SHARE, deciding[0], np.nextafter(deciding[-1], 0))


def without_seen(
    held: NDArray[np.bool_], seen: NDArray[np.bool_], keys: NDArray[np.int64], labelled: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Exchange the held images that a run's starting weights have `seen` for the nearest that they have not."""
    unseen = np.flatnonzero(~seen)
    chosen = unseen[np.lexsort((keys[unseen] % 2**32, ~held[unseen]))][: held.sum()]
    return np.isin(np.arange(len(held)), chosen) if labelled[chosen].any() else held


def hold_out_by_name(names: Sequence[str], marks: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return [N] the hold-out of run folders of version 1. Names decide it, and copies of one image go together."""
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

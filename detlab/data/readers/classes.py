"""One list of classes for all splits, whose files may number and order them differently."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count

import numpy as np

from detlab.data.dataset import Dataset
from detlab.data.problems import Problem


def share_classes(splits: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Match classes by name, in the first split's order. Each split keeps its own category ids."""
    keys = list(dict.fromkeys(key for dataset in splits.values() for key in _keys(dataset.classes)))
    positions = {key: position for position, key in enumerate(keys)}
    shared = {}
    for split, dataset in splits.items():
        own = dict(zip(_keys(dataset.classes), dataset.category_ids, strict=True))
        spare = _spare_ids(dataset.category_ids)
        shared[split] = replace(
            dataset,
            classes=tuple(name for name, _ in keys),
            category_ids=tuple(own[key] if key in own else next(spare) for key in keys),
            labels=np.array([positions[key] for key in own], np.int64)[dataset.labels],
        )
    return shared


def doubtful_classes(splits: Mapping[str, Dataset]) -> Iterator[Problem]:
    """Of splits that share their classes: names that look like slips, and classes that are scored but never taught."""
    for split, dataset in list(splits.items())[:1]:
        spellings: dict[str, str] = {}
        for name in dataset.classes:
            if (first := spellings.setdefault(name.casefold(), name)) != name:
                cause = f"'{first}' and '{name}' are two classes. If they are one, spell them alike."
                yield Problem("doubtful_classes", str(dataset.root), None, cause, split)
    if "train" in splits and "val" in splits:
        train, val = splits["train"], splits["val"]
        taught, scored = (np.bincount(part.labels[~part.crowd], minlength=len(val.classes)) for part in (train, val))
        for label in np.flatnonzero((scored > 0) & (taught == 0)):
            cause = f"'{val.classes[label]}' has boxes in val but none in train, so it will score 0."
            yield Problem("doubtful_classes", str(val.root), None, cause, "val")


def _keys(names: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each name with how often it came before, since two classes may share one."""
    uses: Counter[str] = Counter()
    for name in names:
        yield name, uses[name]
        uses[name] += 1


def _spare_ids(ids: tuple[int | str, ...]) -> Iterator[int | str]:
    numbers = [key for key in ids if isinstance(key, int)]
    if len(numbers) == len(ids):
        return count(max(numbers, default=-1) + 1)
    return (str(number) for number in count(len(ids)) if str(number) not in ids)

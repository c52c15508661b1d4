"""Class names: reading lists of them, and making one list for splits that number and order them differently."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress, count

import numpy as np

from detlab.cfg.yaml_files import MAX_BYTES
from detlab.data.dataset import Dataset
from detlab.data.problems import Problem
from detlab.data.readers.tree import Tree, read_lines
from detlab.utils.errors import DetlabError

MAX_CLASSES = 100_000
COMMENT = re.compile(r"#[\s#]|(//+|;+|%+|--)\s|/\*.*\*/$|<!--.*-->$")
MAYBE_COMMENT = re.compile(r"(#|//+|;+|%+|--)[^\W\d]|/\*|<!--|(REM|::|[!*'])\s|([-=*_~/\"'`])\3\3")
_HEADING_WORD = "(class(es)?|names?|labels?|categor(y|ies)|objects|ids?|nc|list|of|my|the)"
HEADING = re.compile(rf"\[.+]|<.+>|.+[:=]( ?\[)?|\W*({_HEADING_WORD}[\W_]*)+(txt|(?<=[:= ])\d+)?", re.IGNORECASE)


def class_name(written: str) -> str:
    """The name without the differences that nobody sees: kinds and runs of space, and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", written).split())


def read_class_file(file: str, tree: Tree, expected: Callable[[], int]) -> dict[int, str]:
    """The names by id, from a file with one name on each line. `# text` is a comment, but `#` and `#1` are names.

    A first name that looks like a heading stands only if the rest of the data has `expected` that many classes.
    """
    lines = "\n".join(read_lines(file, limit=MAX_BYTES)).rstrip().split("\n")
    comments, names = [not tree.trusting and bool(COMMENT.match(line)) for line in lines], list[str]()
    marks = {line[0] for line in compress(lines, comments)}
    remedy = "Write a comment as `# text`, or give the names in quotes as `names` in a dataset YAML."
    for number, (line, is_comment) in enumerate(zip(lines, comments, strict=True), start=1):
        if is_comment or (not line and not names and comments[0]):
            continue
        if not line:
            advice = "a blank line makes the ids of the classes after it unclear. Write one name on each line."
            raise DetlabError(f"{file}, line {number}: {advice}")
        if not tree.trusting and (line[0] in marks or MAYBE_COMMENT.match(line)):
            raise DetlabError(f"{file}, line {number}: '{line[:40]}' may be a comment or a class. {remedy}")
        names.append(class_name(line))
    classes = dict(enumerate(names))
    if not tree.trusting:
        require_distinct(classes, file)
        if len(names) > 1 and _is_heading(names) and expected() != len(names):
            raise DetlabError(f"{file}: its first name, '{names[0][:40]}', may be a heading or a class. {remedy}")
    return classes


def _is_heading(names: list[str]) -> bool:
    """Whether the first is a title, such as `classes`, `[pets]` or `pets:`, or else the count of the rest."""
    return bool(HEADING.fullmatch(names[0][:80])) or (names[0] == str(len(names) - 1) and not names[1].isdecimal())


def require_distinct(classes: Mapping[int, str], file: str, hint: str = "") -> None:
    ids: dict[str, int] = {}
    for key, name in classes.items():
        if (first := ids.setdefault(name, key)) != key:
            raise DetlabError(f"{file}: classes {first} and {key} are both named '{name}'. Name them apart.{hint}")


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

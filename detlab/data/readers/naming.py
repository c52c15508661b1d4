"""What the names of folders and files mean: which split they belong to, and which are backups."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from posixpath import basename, dirname

from detlab.data.readers.tree import fold, stem
from detlab.utils.errors import DetlabError

SPLITS = "train", "val", "test"
_SPLIT_WORDS = "(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?|eval)|(?P<test>test(?:ing)?))"
_WHOLE_NAME = re.compile(rf"{_SPLIT_WORDS}[-_ ]?\d*", re.IGNORECASE)
_WORD_IN_NAME = re.compile(rf"(?<![a-z]){_SPLIT_WORDS}(?:data)?(?:set|images?|imgs?)?(?![a-z])", re.IGNORECASE)
_FILLER = re.compile(
    r"[\W\d_]|data|set|split|images?|imgs?|obj|instances|annotations?|labels?|coco|json", re.IGNORECASE
)
_BOTH_SPLITS = re.compile(r"train(?:ing)?[-_ +]val(?:id|idation)?", re.IGNORECASE)
_COPY_MARK = re.compile(r"( - copy| copy| \(\d+\)| \(copy\)|[-_. ](bak|backup|old|orig))+(?=(\.json)?$)", re.IGNORECASE)


def named_split(name: str) -> str | None:
    """The split that a name such as `valid` or `train2017` stands for."""
    match = _WHOLE_NAME.fullmatch(name)
    return match.lastgroup if match else None


def split_of(path: str) -> str | None:
    """The split of a relative path: by its first part that is a split's name, or else its last that holds one."""
    parts = _BOTH_SPLITS.sub("trainval", path).split("/")
    words = [match.lastgroup for part in parts for match in _WORD_IN_NAME.finditer(part)]
    return next(filter(None, map(named_split, parts)), words[-1] if words else None)


def assign_splits(paths: Collection[str], root: str, known: Collection[str], trusting: bool) -> dict[str, list[str]]:
    """Folders or annotation files by the split that their names tell, with "" for those that belong to none.

    A split's word among other words, as in `train_station`, counts only where the other names bear it out. `known`
    are the splits that the dataset has from elsewhere. `trusting` is as in `Tree`.
    """
    names = {path: _BOTH_SPLITS.sub("trainval", path.removeprefix(root)) for path in paths}
    splits = {path: split_of(name) or "" for path, name in names.items()}
    rests = {path: _FILLER.sub("", _WORD_IN_NAME.sub("", fold(names[path]))) for path in paths if splits[path]}
    twins = Counter(rest for rest, _ in {(rest, splits[path]) for path, rest in rests.items()})  # pets_train, pets_val
    certain = {splits[path] for path, rest in rests.items() if twins[rest] > 1 or _is_plain(names[path])}
    found, unclear = {*splits.values()}, []
    if "train" in certain:
        if found == {"", "train"} and "val" not in known:
            unclear = [path for path in paths if not splits[path]]
    elif certain or known:
        splits = {path: "" if split == "train" else split for path, split in splits.items()}
    elif "" in found:
        unclear = [path for path in rests if splits[path] != "train" and _ends_with_split(names[path])]
        splits = dict.fromkeys(paths, "")
    elif len(found) > 1 and not trusting:
        unclear = [path for path in rests if splits[path] != "train"]
    if unclear:
        advice = "Write a dataset YAML that lists the folders or files of `train` and of `val`."
        raise DetlabError(f"{unclear[0]}: the names do not settle whether this is to be trained on. {advice}")
    groups, unnamed = defaultdict(list), "" if "train" in splits.values() else "train"
    for path, split in splits.items():
        groups[split or unnamed].append(path)
    return dict(groups)


def _is_plain(name: str) -> bool:
    """Whether a part of the path has a split's word with no other that matters, as `obj_train_data` has."""
    return any(split_of(part) and not _FILLER.sub("", _WORD_IN_NAME.sub("", part)) for part in name.split("/"))


def _ends_with_split(name: str) -> bool:
    """Whether a part of the path is like `my_test`, and not like `test_tube`."""
    return any(split_of(word) for part in name.split("/") for word in re.findall(r"[a-z]+", stem(part.lower()))[-1:])


def home_of(file: str) -> str:
    """The folder of the dataset that an annotation file belongs to."""
    return dirname(dirname(file)) if fold(basename(dirname(file))) == "annotations" else dirname(file)


def is_backup(path: str, root: str) -> bool:
    """Whether it is, or is in, a copy beside its original, such as `x - Copy`, `x (1)` or `x_old.json`."""
    while path.startswith(f"{root}/"):
        original = _COPY_MARK.sub("", basename(path))
        if original not in ("", basename(path)) and Path(dirname(path), original).exists():
            return True
        path = dirname(path)
    return False

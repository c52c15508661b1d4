"""A dataset's folders, each listed once and without clutter, and what the names in them mean.

Paths are absolute strings with forward slashes, since `Path` objects for every file would cost seconds.
"""
# ruff: noqa: PTH110, PTH113, PTH117, PTH123

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from detlab.data.images import IMAGE_SUFFIXES
from detlab.data.problems import LabelError
from detlab.utils.errors import DetlabError

CLUTTER_STARTS = ".", "~$"
CLUTTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"})
PREDICT_MARK = "predict_settings.json"
OUTPUT_MARKS = (
    {"environment.json"},
    {"ground_truth.json", "predictions.json"},
    {PREDICT_MARK},
    {"args.yaml"},
    {"pyvenv.cfg"},
)
MAX_DEPTH = 16

SPLITS = "train", "val", "test"
_SPLIT_WORDS = "(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?|eval)|(?P<test>test(?:ing)?))"
_WHOLE_NAME = re.compile(rf"{_SPLIT_WORDS}[-_ ]?\d*", re.IGNORECASE)
_WORD_IN_NAME = re.compile(rf"(?<![a-z]){_SPLIT_WORDS}(?:data)?(?:set|images?|imgs?)?(?![a-z])", re.IGNORECASE)
_BOTH_SPLITS = re.compile(r"train(?:ing)?[-_ +]val(?:id|idation)?", re.IGNORECASE)
_COPY_MARK = re.compile(r"( - copy| copy| \(\d+\)| \(copy\)|[-_. ](bak|backup|old|orig))+(?=(\.json)?$)", re.IGNORECASE)
NOT_UTF8 = "the file is not UTF-8 text. Save it as UTF-8: PowerShell's `>` and Notepad's \"Unicode\" write UTF-16."


class Listing(NamedTuple):
    folders: list[str]  # names, sorted
    files: dict[str, list[str]]  # names, sorted, by their lower-case suffix

    def has(self, name: str) -> bool:
        return name in self.files.get(suffix(name), ())


class Tree:
    def __init__(self) -> None:
        self._listings: dict[str, Listing] = {}
        self._images: dict[str, list[str]] = {}

    def listing(self, folder: str) -> Listing:
        """Empty for a folder that does not exist."""
        if folder not in self._listings:
            self._listings[folder] = _list(folder)
        return self._listings[folder]

    def walk(self, top: str) -> Iterator[str]:
        """`top` and the folders below it, through links but not round their loops, and without the outputs of runs."""
        if top == "/":
            raise DetlabError("/: the whole disk is not searched for a dataset. Give the dataset's own folder.")
        waiting: list[tuple[str, tuple[str, ...]]] = [(top, ())]
        while waiting:
            folder, above = waiting.pop()
            real, listing = os.path.realpath(folder), self.listing(folder)
            is_output = folder.endswith("/runs/detect") or any(all(map(listing.has, marks)) for marks in OUTPUT_MARKS)
            if real in above or (above and is_output):
                continue
            if len(above) > MAX_DEPTH:
                raise DetlabError(f"{folder}: deeper than the limit of {MAX_DEPTH} folders. Name the dataset's own.")
            yield folder
            waiting += [(join(folder, name), (*above, real)) for name in reversed(listing.folders)]

    def names(self, folder: str, *suffixes: str) -> list[str]:
        files = self.listing(folder).files
        return sorted(chain.from_iterable(files.get(ending, ()) for ending in suffixes))

    def image_names(self, folder: str) -> list[str]:
        if folder not in self._images:
            self._images[folder] = self.names(folder, *IMAGE_SUFFIXES)
        return self._images[folder]

    def images(self, top: str) -> list[str]:
        """The images in `top` and below."""
        return [f"{folder}/{name}" for folder in self.walk(top) for name in self.image_names(folder)]

    def files(self, folder: str, *suffixes: str) -> list[str]:
        return [join(folder, name) for name in self.names(folder, *suffixes)]

    def find(self, folder: str, written: str) -> str | None:
        """The file or folder that a path leads to from `folder`, also where only Windows or macOS would find it."""
        path = join(folder, written)
        if os.path.exists(path):
            return path
        found = folder
        for part in posixpath.relpath(path, folder).split("/"):
            candidates = self.listing(found).folders + self.names(found, suffix(part))
            names = (name for name in candidates if fold(name) == fold(part))
            if (name := next(names, None)) is None:
                return None
            found = join(found, name)
        return found


def _list(folder: str) -> Listing:
    folders, files = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                if name.startswith(CLUTTER_STARTS):
                    continue
                if entry.is_file() or not os.path.exists(entry):  # a broken link is reported when it is read
                    files.append(name)
                elif entry.is_dir() and name.lower() not in CLUTTER:
                    folders.append(name)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        pass
    except OSError as error:
        raise DetlabError(f"{folder}: cannot be read: {error.strerror}.") from error
    by_suffix = defaultdict(list)
    for name in sorted(files):
        by_suffix[suffix(name)].append(name)
    return Listing(sorted(folders), dict(by_suffix))


def join(folder: str, path: str) -> str:
    return path if os.path.isabs(path) and os.name == "nt" else posixpath.normpath(posixpath.join(folder, path))


def is_file(path: str) -> bool:
    """False also for text that cannot be a path."""
    return os.path.isfile(path)


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def base_name(path: str) -> str:
    return path.rpartition("/")[2]


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def suffix(name: str) -> str:
    _, dot, ending = name.rpartition(".")
    return dot and dot + ending.lower()


def fold(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def as_posix(written: str) -> str:
    """A path as someone wrote it, perhaps on Windows."""
    return written.strip().strip('"').replace("\\", "/")


def named_split(name: str) -> str | None:
    """The split that a name such as `valid` or `train2017` stands for."""
    match = _WHOLE_NAME.fullmatch(name)
    return match.lastgroup if match else None


def split_of(path: str) -> str | None:
    """The split of a relative path: by its first part that is a split's name, or else its last that holds one."""
    parts = _BOTH_SPLITS.sub("trainval", path).split("/")
    words = [match.lastgroup for part in parts for match in _WORD_IN_NAME.finditer(part)]
    return next(filter(None, map(named_split, parts)), words[-1] if words else None)


def is_backup(path: str, root: str) -> bool:
    """Whether it is, or is in, a copy beside its original, such as `x - Copy`, `x (1)` or `x_old.json`."""
    while path.startswith(f"{root}/"):
        original = _COPY_MARK.sub("", base_name(path))
        if original not in ("", base_name(path)) and os.path.exists(join(parent(path), original)):
            return True
        path = parent(path)
    return False


def read_content(path: str, *, limit: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise LabelError(f"the file is over the limit of {limit // 2**20:,} MiB. Divide it.")
            return file.read()
    except OSError as error:
        raise LabelError(f"cannot be read: {error.strerror}.") from error


def decode_lines(content: bytes) -> list[str]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LabelError(NOT_UTF8) from error
    if "\0" in text:
        raise LabelError(NOT_UTF8)
    return text.splitlines()


def read_lines(path: str, *, limit: int) -> list[str]:
    """The stripped lines of a file that the whole dataset depends on."""
    try:
        return [line.strip() for line in decode_lines(read_content(path, limit=limit))]
    except LabelError as error:
        raise DetlabError(f"{path}: {error}") from error

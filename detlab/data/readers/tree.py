"""A dataset's folders, each listed once and without clutter, and the reading of its files.

Paths are absolute strings with forward slashes, since `Path` objects for every file would cost seconds.
"""
# ruff: noqa: PTH110, PTH117, PTH123

import functools
import os
import posixpath
import re
import unicodedata
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from posixpath import basename, dirname
from typing import NamedTuple, TypeVar

import msgspec

from detlab.data.images import IMAGE_SUFFIXES
from detlab.data.problems import NO_IMAGE, LabelError
from detlab.utils.errors import DetlabError

CLUTTER_STARTS = ".", "~$"
CLUTTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"})
PREDICT_MARK = "predict_settings.json"
# A file that marks a tool's folder, and the folders that the tool itself puts beside it.
TOOL_FOLDERS = {PREDICT_MARK: ("pictures", "labels"), "pyvenv.cfg": ("bin", "etc", "include", "lib", "lib64", "share")}
RUN_MARKS = {"environment.json"}, {"ground_truth.json", "predictions.json"}, {"args.yaml"}
IMAGE_FOLDERS = "images", "image", "imgs", "img", "jpegimages", "pngimages"
LABEL_FOLDERS = "labels", "annotations", "label", "annotation", "xml", "xmls"
MAX_DEPTH = 16
Move = tuple[str, str]  # the root that a path was written with, and the one under which it was found
UNMOVED: Move = "", ""
Parsed = TypeVar("Parsed")
NOT_UTF8 = "the file is not UTF-8 text. Save it as UTF-8: PowerShell's `>` and Notepad's \"Unicode\" write UTF-16."


class Listing(NamedTuple):
    folders: list[str]  # names, sorted, without those that a tool made
    files: dict[str, list[str]]  # names, sorted, by their lower-case suffix


class Tree:
    def __init__(self, *, trusting: bool = False) -> None:
        self.trusting = trusting  # whether what has two readings is taken at face value, as runs of version 1 took it
        self.listing = functools.cache(_list)
        self.image_names = functools.cache(lambda folder: self.names(folder, *IMAGE_SUFFIXES))
        self.subfolders = functools.cache(self._subfolders)
        self._is_run = functools.cache(self._has_run_marks)

    def walk(self, top: str, *, outputs: bool = False) -> Iterator[str]:
        """`top` and the folders below it, through links but not round their loops. Runs' folders are optional."""
        if top == "/":
            raise DetlabError("/: the whole disk is not searched for a dataset. Give the dataset's own folder.")
        waiting: list[tuple[str, tuple[str, ...]]] = [(top, ())]
        while waiting:
            folder, above = waiting.pop()
            real = os.path.realpath(folder)
            if real in above or (above and (folder.endswith("/runs/detect") or (not outputs and self._is_run(folder)))):
                continue
            if len(above) > MAX_DEPTH:
                raise DetlabError(f"{folder}: deeper than the limit of {MAX_DEPTH} folders. Name the dataset's own.")
            yield folder
            waiting += [(join(folder, name), (*above, real)) for name in reversed(self.listing(folder).folders)]

    def is_output(self, folder: str, top: str) -> bool:
        """Whether a folder below `top` is, or is in, the folder of a run."""
        return folder.startswith(f"{top}/") and (self._is_run(folder) or self.is_output(dirname(folder), top))

    def _has_run_marks(self, folder: str) -> bool:
        return any(marks.issubset(self.names(folder, ".json", ".yaml")) for marks in RUN_MARKS)

    def _subfolders(self, folder: str, names: tuple[str, ...]) -> list[str]:
        return [f"{folder}/{name}" for name in self.listing(folder).folders if fold(name) in names]

    def names(self, folder: str, *suffixes: str) -> list[str]:
        """The sorted names of a folder's files with these suffixes, in a list that must not be changed."""
        groups = list(filter(None, map(self.listing(folder).files.get, suffixes)))
        return groups[0] if len(groups) == 1 else sorted(chain.from_iterable(groups))

    def images(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in self.image_names(folder)]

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

    def move(self, written: str, place: str, bases: Iterable[str]) -> Move:
        """How a folder that is written as lying outside the dataset came to be at `place`."""
        is_outside = re.match(r"/|~|[A-Za-z]:|\.\.", written)
        if not is_outside or any(self.find(base, written) == place for base in bases):
            return UNMOVED
        old, new = fold(posixpath.normpath(written)).split("/"), fold(place).split("/")
        kept = len(posixpath.commonprefix([old[::-1], new[::-1]]))
        return "/".join(old[: len(old) - kept]), "/".join(new[: len(new) - kept])


def _list(folder: str) -> Listing:
    """The content of a folder, which is empty if the folder does not exist."""
    folders, files = [], []
    try:
        with os.scandir(folder or "/") as entries:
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
    made = {name for mark, names in TOOL_FOLDERS.items() if mark in files for name in names}
    if "pictures" not in folders and "predictions.json" not in files and {*map(fold, folders)} & {*IMAGE_FOLDERS}:
        made.discard("labels")  # the mark has strayed into a dataset, since nothing else of `predict` is here
    folders = [name for name in folders if name.lower() not in made]
    by_suffix: dict[str, list[str]] = defaultdict(list)
    # Copying the names lays them out in memory in their sorted order, which speeds up every later pass over them.
    files = "/".join(sorted(files)).split("/") if files else []
    for ending, run in groupby(files, lambda name: name[name.rfind(".") :]):
        by_suffix[suffix(ending)] += run
    return Listing(sorted(folders), dict(by_suffix))


def join(folder: str, path: str) -> str:
    return path if os.path.isabs(path) and os.name == "nt" else posixpath.normpath(posixpath.join(folder, path))


def stem(path: str) -> str:
    name = basename(path)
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


def read_content(path: str, *, limit: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise LabelError(f"the file is over the limit of {limit // 2**20:,} MiB. Divide it.")
            return file.read()
    except OSError as error:
        raise LabelError(f"cannot be read: {error.strerror}.") from error


def read_start(path: str, length: int) -> bytes:
    """The first bytes of a file, or none if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read(length)
    except OSError:
        return b""


def decode_lines(content: bytes) -> list[str]:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise LabelError(NOT_UTF8) from error
    if "\0" in text:
        raise LabelError(NOT_UTF8)
    return text.splitlines()


def decode_json(content: bytes, kind: type[Parsed], expected: str) -> Parsed:
    """`expected` is the advice for JSON of another structure than `kind`."""
    content = content.removeprefix(BOM_UTF8)
    if b"\0" in content[:16]:
        raise LabelError(NOT_UTF8)
    try:
        return msgspec.json.decode(content, type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise LabelError(f"{error}. {expected}") from error
    except RecursionError as error:
        raise LabelError(f"nested too deeply. {expected}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        byte = re.search(r"\(byte (\d+)\)", str(error))
        advice = "Save it whole as UTF-8, in double quotes, with no NaN, comments or trailing commas."
        raise LabelError(f"{error}. {advice}", content.count(b"\n", 0, int(byte[1])) + 1 if byte else None) from error


def parse_file(path: str, parse: Callable[[bytes], Parsed], *, limit: int) -> Parsed:
    """Parse a file that a whole split depends on, so that a fault in it cannot be skipped."""
    try:
        return parse(read_content(path, limit=limit))
    except LabelError as error:
        raise DetlabError(str(error.finding(NO_IMAGE, path).problem)) from error


def read_lines(path: str, *, limit: int) -> list[str]:
    return [line.strip() for line in parse_file(path, decode_lines, limit=limit)]

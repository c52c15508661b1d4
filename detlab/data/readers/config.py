"""Dataset configs: the YAML of YOLOv5, Ultralytics and Roboflow, and Darknet's `.data` file."""

import hashlib
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from posixpath import basename, dirname
from typing import Any

import yaml

from detlab.cfg.yaml_files import MAX_BYTES, read_yaml
from detlab.data.readers.classes import MAX_CLASSES, class_name, read_class_file, require_distinct
from detlab.data.readers.naming import SPLITS, named_split, split_of
from detlab.data.readers.tree import Move, Tree, as_posix, join, read_lines, read_start, stem, suffix
from detlab.utils.errors import DetlabError
from detlab.utils.files import write_bytes

YAML_SUFFIXES = ".yaml", ".yml"
CONFIG_SUFFIXES = *YAML_SUFFIXES, ".data"
KEYS = *SPLITS, "names", "path"
OPTIONS = "nc", "label_format", "kpt_shape", "polygons"
DARKNET_KEYS = *KEYS, "valid", "classes"  # its `eval` names a metric, and no split
NOTHING = "", "~", "null", "Null", "NULL", "None"


@dataclass(frozen=True)
class Config:
    """What the user has said of a dataset. Other keys, such as a `download:` script, are never acted on."""

    root: str
    file: str = ""
    entries: dict[str, list[str]] = field(default_factory=dict)  # each split's folders, image lists and annotation file
    broken: dict[str, str] = field(default_factory=dict)  # why the entries of a split cannot be followed
    names: dict[int, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # those of OPTIONS that are given, as text
    within: str = ""  # one split's folder, where the user gave that. The root may then hold anything else.
    notes: list[str] = field(default_factory=list)
    moves: set[Move] = field(default_factory=set)  # of the folders among `entries`


def config_files(folder: str, tree: Tree) -> list[str]:
    """The files that may be the folder's config. A saved layout is one only if it has the usual name."""
    files = tree.files(folder, *CONFIG_SUFFIXES)
    return [file for file in files if _is_usual(file)] or [file for file in files if not _is_saved(file)]


def find_config(folder: str, tree: Tree) -> Config:
    """The folder's own config, if it has one. Files that describe something else, such as a model, are passed over."""
    files = config_files(folder, tree)
    if not any(map(_is_usual, files)):
        files = [file for file in files if suffix(file) in YAML_SUFFIXES] or files
    contents = {file: _content(file) for file in files}
    found = [file for file in files if _is_usual(file) or {"train", "names"} & contents[file].keys()]
    if any(contents[file] != contents[found[0]] for file in found):
        names = ", ".join(map(basename, found))
        raise DetlabError(f"{folder}: holds several dataset configs ({names}). Give one of them to --data.")
    return read_config(found[0], tree) if found else Config(folder)


def read_config(file: str, tree: Tree) -> Config:
    content = _content(file)
    for key in content.keys() - {*KEYS, "name"}:
        if meant := get_close_matches(key, [known for known in KEYS if known not in content], 1, 0.75):
            raise DetlabError(f"{file}: unknown key '{key}'. Did you mean '{meant[0]}'?")
    paths, entries, broken = _Paths(file, content, tree), {}, {}
    for split in filter(content.__contains__, SPLITS):
        try:
            entries[split] = [paths.follow(split, entry) for entry in _as_list(content[split])]
        except DetlabError as error:
            broken[split] = str(error)
    root, options = tree.find(dirname(file), paths.base), {key: content[key] for key in OPTIONS if key in content}
    names = _names(file, content, paths)
    return Config(root or dirname(file), file, entries, broken, names, options, notes=paths.notes, moves=paths.moves)


def save_config(path: Path, content: Mapping[str, Any]) -> None:
    """Write a dataset YAML. It replaces only one that this function wrote, and that has not been edited since."""
    if suffix(path.name) not in YAML_SUFFIXES:
        raise DetlabError(f"{path}: a dataset YAML's name must end in .yaml.")
    if os.path.lexists(path) and not _is_saved(str(path)):
        raise DetlabError(f"{path}: exists, and was not written by detlab or has been edited. Give another name.")
    text = yaml.safe_dump(dict(content), sort_keys=False, allow_unicode=True).encode()
    write_bytes(path, _heading(text) + b"\n" + text)


def _is_usual(file: str) -> bool:
    return stem(file).lower() in ("data", "dataset")


def _heading(text: bytes) -> bytes:
    return f"# Saved by `detlab check`, with the checksum {hashlib.sha256(text).hexdigest()[:12]}.".encode()


def _is_saved(file: str) -> bool:
    heading, _, text = read_start(file, MAX_BYTES).partition(b"\n")
    return heading == _heading(text)


def _content(file: str) -> dict[str, Any]:
    """The keys in their usual spelling, with every value as it was typed."""
    if suffix(file) in YAML_SUFFIXES:
        written = read_yaml(Path(file), as_text=True)
    else:
        pairs = (line.partition("=") for line in read_lines(file, limit=MAX_BYTES))
        written = {key: value for key, _, value in pairs if key.strip().lower() in DARKNET_KEYS}
    content: dict[str, Any] = {}
    for key, value in written.items():
        key, value = key.strip().lower(), value.strip() if isinstance(value, str) else value
        if key == "classes":
            key = "nc" if isinstance(value, str) and value.isdecimal() else "names"
        key = (key.isalpha() and named_split(key)) or key
        if value and value not in NOTHING and content.setdefault(key, value) != value:
            raise DetlabError(f"{file}: '{key}' is given twice, in two spellings. Keep one.")
    return content


class _Paths:
    """Follows a config's paths, which were often written on another computer."""

    def __init__(self, file: str, content: Mapping[str, Any], tree: Tree) -> None:
        self.file, self.folder, self.tree, self.notes, self.base = file, dirname(file), tree, list[str](), "."
        self.moves = set[Move]()
        self.base = self._written("path", content.get("path", "."))
        entries = [entry for split in SPLITS for entry in _as_list(content.get(split, [])) if isinstance(entry, str)]
        self.all = [self._joined(entry) for entry in entries]

    def follow(self, key: str, entry: Any) -> str:
        """The place as written, or else beside the config, if all the splits' paths have moved by the same root."""
        written = self._written(key, entry)
        places = self._places(written)
        start = f"{self.file}: {key} is '{written}', which"
        if not places:
            advice = ", or remove the line to have a split made" if key == "val" else ""
            raise DetlabError(f"{start} is not found from {self.folder}. Mend the path{advice}.")
        if len(places) > 1:
            raise DetlabError(f"{start} could be {' or '.join(places.values())}. Write its path.")
        [(old_root, place)] = places.items()
        if old_root and not all(path.startswith(old_root) and {*self._places(path)} <= {old_root} for path in self.all):
            advice = f"It could be {place}, but the other paths have not moved with it. If that is meant, write it."
            raise DetlabError(f"{start} is not found. {advice}")
        if place != join(self.folder, written):
            self.notes.append(f"{self.file}: {key} is not at '{written}', so {place} is used.")
        if Path(place).is_dir():
            self.moves.add(self.tree.move(written, place, [self.folder]))
        return f"{place}/*" if entry.endswith("/*") else place

    def _written(self, key: str, entry: Any) -> str:
        if not isinstance(entry, str) or not entry.isprintable() or len(entry) > 1000:
            advice = "Write it on one line, in single quotes if it holds backslashes."
            raise DetlabError(f"{self.file}: {key} should be a path, but is {repr(entry)[:80]}. {advice}")
        return self._joined(entry)

    def _joined(self, entry: str) -> str:
        return join(self.base, posixpath.expanduser(as_posix(entry).removesuffix("/*")))

    def _places(self, written: str) -> dict[str, str]:
        """Where a path may lead, by the start of it that must be dropped. What is left still names its split."""
        exact, parts = self.tree.find(self.folder, written), written.split("/")
        kept = 2 if len(parts) > 1 and not split_of(parts[-1]) and split_of(parts[-2]) else 1
        starts = [start for start in range(1, len(parts) - kept + 1) if parts[start] not in ("", "..")]
        if exact:  # Roboflow writes ../ for folders that are beside the YAML
            starts = starts[:1] if parts[0] == ".." else []
        places = {"/".join(parts[:at]) + "/": self.tree.find(self.folder, "/".join(parts[at:])) for at in starts}
        if not exact and not any(places.values()) and self.base != ".":
            exact = self.tree.find(dirname(self.folder), written)  # YOLOv5 counts `path` from above its configs
        distinct = {os.path.realpath(place): (root, place) for root, place in (places | {"": exact}).items() if place}
        return dict(distinct.values())


def _names(file: str, content: Mapping[str, Any], paths: _Paths) -> dict[int, str]:
    names, count = content.get("names", []), content.get("nc")
    if count is not None and not (_is_index(count) and int(count)):
        raise DetlabError(f"{file}: nc is {count!r}. Give the number of classes, from 1 to {MAX_CLASSES:,}.")
    if isinstance(names, str) and suffix(names) in (".txt", ".names", ".labels"):
        classes = read_class_file(paths.follow("names", names), paths.tree, lambda: int(count or 0))
    else:
        pairs = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
        if isinstance(pairs, str) or not all(_is_index(k) and isinstance(v, str) and v for k, v in pairs.items()):
            forms = "a list such as [cat, dog], or lines such as `0: cat`, with a space after the colon"
            raise DetlabError(f"{file}: names should be {forms}, but is {repr(names)[:80]}.")
        classes = dict(sorted((int(key), class_name(name)) for key, name in pairs.items()))
        require_distinct(classes, file, " In YAML, ` #` starts a comment, so a name that holds it needs quotes.")
    if classes and count and int(count) != len(classes):
        raise DetlabError(f"{file}: nc is {count}, but there are {len(classes)} names. Mend one of the two.")
    return classes


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_index(text: Any) -> bool:
    return isinstance(text, str) and text.isdecimal() and len(text) < 9 and int(text) <= MAX_CLASSES

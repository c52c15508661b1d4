"""Dataset configs: the YAML of YOLOv5, Ultralytics and Roboflow, and Darknet's `.data` file."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from detlab.cfg.yaml_files import MAX_BYTES, read_yaml
from detlab.data.readers.base import Part, Site, class_name
from detlab.data.readers.places import add_listed, places
from detlab.data.readers.tree import SPLITS, Tree, as_posix, base_name, named_split, parent, read_lines, stem, suffix
from detlab.utils.errors import DetlabError

YAML_SUFFIXES = ".yaml", ".yml"
CONFIG_SUFFIXES = *YAML_SUFFIXES, ".data"
KEYS = *SPLITS, "names", "path"
DARKNET_KEYS = *KEYS, "valid", "classes"  # its `eval` names a metric, and no split
NOTHING = "", "~", "null", "Null", "NULL", "None"
MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Config:
    """Every value is text, as it was typed. Other keys, such as a `download:` script, are never acted on."""

    file: str
    content: Mapping[str, Any]
    tree: Tree

    @classmethod
    def read(cls, file: str, tree: Tree) -> Self:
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
        return cls(file, content, tree)

    @classmethod
    def find(cls, folder: str, tree: Tree) -> Self | None:
        """The folder's own config. Files that describe something else, such as a model, are passed over."""
        files = tree.files(folder, *CONFIG_SUFFIXES)
        usual = [file for file in files if stem(base_name(file)).lower() in ("data", "dataset")]
        configs = [cls.read(file, tree) for file in usual or tree.files(folder, *YAML_SUFFIXES) or files]
        configs = [config for config in configs if usual or {"train", "names"} & config.content.keys()]
        if any(config.content != configs[0].content for config in configs):
            names = ", ".join(base_name(config.file) for config in configs)
            raise DetlabError(f"{folder}: holds several dataset configs ({names}). Give one of them to --data.")
        return configs[0] if configs else None

    def site(self) -> Site:
        for key in self.content.keys() - {*KEYS, "name"}:
            if meant := get_close_matches(key, [known for known in KEYS if known not in self.content], 1, 0.75):
                raise DetlabError(f"{self.file}: unknown key '{key}'. Did you mean '{meant[0]}'?")
        root = self.tree.find(parent(self.file), self._base) or parent(self.file)
        return Site(root, self.tree, self._classes(), self.content)

    def class_count(self) -> int | None:
        count = self.content.get("nc")
        if count is not None and not (_is_index(count) and int(count)):
            raise DetlabError(f"{self.file}: nc is {count!r}. Give the number of classes, from 1 to {MAX_CLASSES:,}.")
        return None if count is None else int(count)

    def part(self, site: Site, split: str) -> Part:
        """The files that the config names for a split: folders of images, lists of images, or an annotation file."""
        entries = self.content[split]
        part = Part(split, self.file)
        for entry in entries if isinstance(entries, list) else [entries]:
            place = part.origin = self._locate(split, entry, part.notes)
            if Path(place).is_dir():
                part.images += self.tree.images(place)
            elif suffix(place) in (".txt", ".list"):
                add_listed(site, part, place)
            elif part.file:
                raise DetlabError(f"{self.file}: {split} names two annotation files. Merge them, or keep one.")
            else:
                part.file = place
        return part

    @property
    def _base(self) -> str:
        return self._path("path", self.content.get("path", "."))

    def _path(self, key: str, entry: Any) -> str:
        if not isinstance(entry, str) or not entry.isprintable() or len(entry) > 1000:
            advice = "Write it on one line, in single quotes if it holds backslashes."
            raise DetlabError(f"{self.file}: {key} should be a path, but is {repr(entry)[:80]}. {advice}")
        return Path(posixpath.expanduser(as_posix(entry))).as_posix()

    def _locate(self, key: str, entry: Any, notes: list[str]) -> str:
        folder, written = parent(self.file), posixpath.normpath(posixpath.join(self._base, self._path(key, entry)))
        found = places(self.tree, folder, written)
        if not found and self._base != ".":  # YOLOv5 counts `path` from the folder above its configs
            found = list(filter(None, [self.tree.find(parent(folder), written)]))
        if len(found) > 1:
            raise DetlabError(f"{self.file}: {key} is '{entry}', which could be {' or '.join(found)}. Write its path.")
        if not found:
            advice = "Mend the path" + ", or remove the line to have a split made" * (key == "val")
            raise DetlabError(f"{self.file}: {key} is '{written}', which is not found from {folder}. {advice}.")
        if found[0] != posixpath.normpath(posixpath.join(folder, written)):
            notes.append(f"{self.file}: {key} is not at '{written}', so {found[0]} is used.")
        return found[0]

    def _classes(self) -> dict[int, str] | None:
        names, count = self.content.get("names"), self.class_count()
        if names is None:
            return None
        if isinstance(names, str) and suffix(names) in (".txt", ".names", ".labels"):
            classes = read_class_file(self._locate("names", names, []))
        else:
            pairs = [(str(index), name) for index, name in enumerate(names)] if isinstance(names, list) else names
            pairs = list(pairs.items()) if isinstance(pairs, dict) else pairs
            if isinstance(pairs, str) or not all(
                _is_index(key) and isinstance(name, str) and name for key, name in pairs
            ):
                forms = "a list such as [cat, dog], or lines such as `0: cat`, with a space after the colon"
                raise DetlabError(f"{self.file}: names should be {forms}, but is {repr(names)[:80]}.")
            classes = dict(sorted((int(key), class_name(name)) for key, name in pairs))
        if count not in (None, len(classes)):
            raise DetlabError(f"{self.file}: nc is {count}, but there are {len(classes)} names. Mend one of the two.")
        return classes


def read_class_file(file: str) -> dict[int, str]:
    """Names by id, from a file with one name on each line."""
    names = "\n".join(read_lines(file, limit=MAX_BYTES)).rstrip().split("\n")
    if "" in names:
        advice = "a blank line makes the ids of the classes after it unclear. Write one name on each line."
        raise DetlabError(f"{file}, line {names.index('') + 1}: {advice}")
    return dict(enumerate(map(class_name, names)))


def _is_index(text: Any) -> bool:
    return isinstance(text, str) and text.isdecimal() and len(text) < 9 and int(text) <= MAX_CLASSES

"""From what the user gave as `--data` to a `Layout`, by the rules that docs/data.md states.

`_starting_point` finds the dataset's root and its config. `_Search` takes the splits from the config, or else from
image lists, or else from the names of folders and annotation files, and picks the format.
"""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from posixpath import basename, dirname, isfile

from detlab.cfg.shipped import shipped
from detlab.data.readers.config import CONFIG_SUFFIXES, Config, config_files, find_config, read_config
from detlab.data.readers.foreign import FOREIGN_SUFFIXES, refuse_foreign
from detlab.data.readers.formats import Format, SidecarFormat, all_formats
from detlab.data.readers.formats.coco import is_conversion
from detlab.data.readers.layout import Layout, SplitFiles
from detlab.data.readers.naming import SPLITS, assign_splits, home_of, is_backup, named_split, split_of
from detlab.data.readers.pairing import LIST_SUFFIXES, LabelFinder, add_listed
from detlab.data.readers.tree import IMAGE_FOLDERS, LABEL_FOLDERS, UNMOVED, Tree, fold, join, stem, suffix
from detlab.utils.errors import DetlabError, suggest
from detlab.utils.files import absolute

ENOUGH_COVERAGE = 0.5


def find_layout(source: Path, *, trusting: bool = False) -> Layout:
    """The layout of a folder or file. `trusting` is as in `Tree`."""
    tree, path = Tree(trusting=trusting), absolute(source).as_posix()
    if not os.path.exists(path):  # noqa: PTH110
        name, advice = stem(source.name), "Give a dataset's folder or its YAML."
        if name in shipped("datasets"):
            advice += f" To download it, run `detlab check --data {name} --download {name}`."
        raise DetlabError(f"{source}: no such folder or file. {advice}")
    return _Search(_starting_point(path, tree), tree).layout()


def dataset_images_around(folder: Path) -> Path | None:
    """The folder of a dataset's images that `folder` is, or lies in. It need not exist yet.

    A command that writes pictures or labels refuses such a place, since they would join the dataset.
    """
    tree, given = Tree(), absolute(folder)
    for place in given, *given.parents[:-1]:
        path, above = place.as_posix(), place.parent.as_posix()
        is_named_so = fold(place.name) in IMAGE_FOLDERS or named_split(place.name)
        if not (is_named_so or place == given):
            continue
        with suppress(DetlabError):  # a folder that cannot be listed is no dataset
            stems = {stem(name) for name in tree.image_names(path)}
            names = tree.names(path, ".txt", ".xml", ".json")
            has_own = stems and any(stem(name) in stems or "annotations" in name for name in names)
            has_beside = is_named_so and (
                tree.subfolders(above, LABEL_FOLDERS)
                or any(name in ("result.json", "annotations.xml") for name in tree.names(above, ".json", ".xml"))
            )
            if has_own or (has_beside and any(map(tree.image_names, tree.walk(path)))):
                return place
    return None


def _starting_point(path: str, tree: Tree) -> Config:
    """The config of the dataset that a path means. A split's own folder or file opens as that split alone."""
    if not Path(path).is_dir():
        if suffix(path) in CONFIG_SUFFIXES:
            return read_config(path, tree)
        if suffix(path) in LIST_SUFFIXES:
            raise DetlabError(f"{path}: not a dataset that detlab reads. Give its folder, or a YAML that names it.")
        held = {split for kind in all_formats() if kind.suffix == suffix(path) for split in kind.splits_in(path)}
        splits = held or [split_of(stem(path)) or "train"]
        return Config(home_of(path), entries={split: [path] for split in splits})
    if config_files(path, tree):
        return find_config(path, tree)

    name, above = basename(path), dirname(path)
    if fold(basename(above)) in IMAGE_FOLDERS:  # root/images/val
        split, root = split_of(name), dirname(above)
    elif fold(name) in IMAGE_FOLDERS:  # root/val/images
        split, root = named_split(basename(above)), dirname(above)
    else:  # root/val2017
        split, root = named_split(name), above
    if split and not _has_splits(path, tree):  # people also call a whole dataset `test` or `training`
        has_others = any(named_split(other) not in (None, split) for other in tree.listing(root).folders)
        if split == "val" or has_others or tree.subfolders(root, LABEL_FOLDERS):
            config, entries = find_config(root, tree), {split: tree.subfolders(path, IMAGE_FOLDERS) or [path]}
            note = f"{path}: opened as the {split} split of {config.file or root}."
            return replace(config, root=root, entries=entries, broken={}, within=path, notes=[note])
    if fold(name) in IMAGE_FOLDERS and tree.subfolders(above, LABEL_FOLDERS):
        return find_config(above, tree)

    for _ in range(3):  # step into the lone folder that unpacking an archive leaves around a dataset
        inner = [name for name in tree.listing(path).folders if name != "runs"]
        if len(inner) != 1 or tree.image_names(path) or tree.files(path, ".json", ".xml") or config_files(path, tree):
            break
        is_part = named_split(inner[0]) or fold(inner[0]) in (*IMAGE_FOLDERS, "labels", "annotations")
        if is_part or not tree.listing(join(path, inner[0])).folders:
            break
        path = join(path, inner[0])
    return find_config(path, tree)


def _has_splits(top: str, tree: Tree) -> bool:
    """Whether a folder, a COCO file or a list in it is named for a split."""
    return any(
        any(map(split_of, [*tree.listing(folder).folders, *tree.names(folder, ".json")]))
        or any(named_split(stem(name)) for name in tree.names(folder, ".txt"))
        for folder in tree.walk(top)
    )


class _Search:
    def __init__(self, config: Config, tree: Tree) -> None:
        self.config, self.tree, self.root = config, tree, config.root
        self.broken, self.notes, self.unused = dict(config.broken), list(config.notes), 0
        self.finders: dict[type[Format], LabelFinder] = {
            kind: LabelFinder(tree, self.root, kind) for kind in all_formats() if issubclass(kind, SidecarFormat)
        }
        self.annotation_files = functools.cache(self._annotation_files)

    def layout(self) -> Layout:
        given = bool(self.config.entries or self.broken)
        splits = self._open(self.config.entries if given else self._lists())
        if given and not splits:
            raise DetlabError("\n".join(self.broken.values()))
        if not given and not any(files.images for files in splits.values()):
            splits = {}
        kind = self._format(splits)
        if finder := self.finders.get(kind):
            splits = splits if given else self._with_folders(splits, finder)
            for files in splits.values():
                finder.pair(files, splits.values(), self.finders.values())
        else:
            splits = self._with_annotation_files(splits if given else {}, kind)
        self._check_moves(splits.values())
        splits = {name: splits[name] for name in SPLITS if name in splits and name not in self.broken}
        if self.broken and not splits:
            raise DetlabError("\n".join(self.broken.values()))
        absent = {name: self._why_absent(name, splits) for name in SPLITS if name not in {*splits, *self.broken}}
        if self.config.file and "val" in absent and (omitted := self._omitted("val")):
            self.notes.append(f"{omitted}: is left out, as {self.config.file} has no `val`.")
        return Layout(self.config, self.tree, kind, splits, self.broken, absent, self.unused, self.notes)

    def _open(self, entries: Mapping[str, list[str]]) -> dict[str, SplitFiles]:
        """The files that the entries of each split stand for."""
        splits = {name: SplitFiles(name, list(paths)) for name, paths in entries.items()}
        for name, files in splits.items():
            try:
                for entry in files.entries:
                    if not isfile(entry):
                        files.images += [image for f in self._below(entry) for image in self.tree.images(f)]
                    elif suffix(entry) in LIST_SUFFIXES:
                        add_listed(self.tree, self.root, files, entry)
                    elif files.annotation_file:
                        raise DetlabError(f"{entry}: is the second annotation file of {name}. Merge them, or keep one.")
                    else:
                        files.annotation_file = entry
            except DetlabError as error:
                self.broken[name] = str(error)
        return {name: files for name, files in splits.items() if name not in self.broken}

    def _check_moves(self, splits: Collection[SplitFiles]) -> None:
        """A list's paths from another computer are used only if all the dataset's paths have moved with them."""
        moves = self.config.moves.union(*(files.moves for files in splits))
        if not self.config.entries and not all(isfile(entry) for files in splits for entry in files.entries[:1]):
            moves.add(UNMOVED)  # of a split that was found by its folder's name
        for files in splits:
            for line, image in (example for move, example in files.moves.items() if move != UNMOVED):
                if len(moves) > 1 and not self.tree.trusting:
                    advice = "but the other paths have not moved with it. If that is meant, write it."
                    self.broken.setdefault(files.name, f"{line} is not found. It could be {image}, {advice}")
                else:
                    self.notes.append(f"{line} is not found, so {image} is used, and likewise for the other lines.")

    def _below(self, entry: str) -> list[str]:
        """The folders of images that an entry covers. Among the outputs of runs, only those with labels count."""
        if entry.endswith("/*"):
            return [dirname(entry)]
        return [
            folder
            for folder in filter(self.tree.image_names, self.tree.walk(entry, outputs=True))
            if not self.tree.is_output(folder, entry) or any(f.of(folder).labels for f in self.finders.values())
        ]

    def _lists(self) -> dict[str, list[str]]:
        """The image lists of each split: `train.txt` at the root, or in any `ImageSets/Main`."""
        entries = defaultdict(list)
        for folder in self.tree.walk(self.root, outputs=True):
            holds_lists = folder == self.root or fold(folder).endswith(("/imagesets", "/imagesets/main"))
            if holds_lists and not is_backup(folder, self.root):
                lists = {fold(stem(file)): file for file in self.tree.files(folder, ".txt")}
                if "trainval" in lists:
                    lists.setdefault("train", lists["trainval"])
                labels = {fold(stem(name)) for name in self.tree.image_names(folder)}
                for name, file in lists.items():
                    if (split := named_split(name)) and name not in labels:
                        entries[split].append(file)
        return entries

    def _format(self, splits: Mapping[str, SplitFiles]) -> type[Format]:
        """The first format that annotates enough of the images, or else the one that annotates most."""
        key, kinds = self.config.options.get("label_format"), all_formats()
        if not (allowed := [kind for kind in kinds if key in (None, kind.key)]):
            raise DetlabError(f"{self.config.file}: label_format is '{key}'. {suggest(key, (k.key for k in kinds))}")
        named = [files.annotation_file for files in splits.values() if files.annotation_file]
        refuse_foreign(
            file for file in named if not any(k.suffix == suffix(file) and k.recognises(file) for k in kinds)
        )
        coverages: dict[type[Format], float] = {}
        for kind in allowed:
            if kind in self.finders:
                coverages[kind] = 0 if named else self._coverage(splits, self.finders[kind])
            else:
                coverages[kind] = {*map(suffix, named)} == {kind.suffix} if named else bool(self.annotation_files(kind))
            if coverages[kind] >= ENOUGH_COVERAGE:
                return kind
        if any(coverages.values()):
            return max(coverages, key=coverages.__getitem__)
        for folder, ending in product(self._folders(), FOREIGN_SUFFIXES):
            refuse_foreign(self.tree.files(folder, ending)[:5])
        if self.config.entries and not named:
            return allowed[0]  # reading it will say where the labels were expected
        found = f"{named[0]}: not a dataset that detlab reads." if named else self._contents()
        choices = "".join(f"\n  {kind.name}: {kind.description}" for kind in kinds)
        raise DetlabError(f"{found} Give a folder or a dataset YAML, with images and one of:{choices}")

    def _coverage(self, splits: Mapping[str, SplitFiles], finder: LabelFinder) -> float:
        """The share of the images that have a label file, from a sample. Test images often have none by design."""
        groups = [(name, files.images) for name, files in splits.items()] or [
            (split_of(folder.removeprefix(self.root)) or "", self.tree.images(folder))
            for folder in self._below(self.root)
            if self._holds_data(folder, finder)
        ]
        scored = [group for group in groups if group[0] != "test"] or groups
        images = [image for _, images in scored for image in images]
        sample = [(finder.of(dirname(image)), basename(image)) for image in images[:: len(images) // 2000 + 1]]
        files = [f"{path}/{labels[name]}" for (path, labels), name in sample if name in labels]
        return len(files) / len(sample) if any(map(finder.kind.recognises, files[:10])) else 0

    def _holds_data(self, folder: str, finder: LabelFinder) -> bool:
        """Images with no labels count only where the name of their folder says that they are data."""
        parts = fold(folder.removeprefix(self.root)).split("/")
        return bool(finder.of(folder).labels or named_split(parts[-1]) or {*parts} & {*IMAGE_FOLDERS})

    def _with_folders(self, listed: dict[str, SplitFiles], finder: LabelFinder) -> dict[str, SplitFiles]:
        """Lists come first. Folders give the splits that have none, unless their images are on a list."""
        on_lists = {image for files in listed.values() for image in files.images}
        for folder, count in sorted(Counter(map(dirname, on_lists)).items()):
            if (unlisted := len(self.tree.image_names(folder)) - count) > 0:
                self._leave_out(folder, f"{unlisted:,} of its images are on no split's list, and are", unlisted)
        if {"train", "val"} <= {*listed, *self.broken}:
            return listed
        folders = self._without_backups(self._below(self.root))
        splits = {folder: split_of(folder.removeprefix(self.root)) for folder in folders}
        data = [folder for folder in folders if self._holds_data(folder, finder)]
        if any(splits[folder] == "train" for folder in data):
            data = [folder for folder in data if splits[folder] or finder.of(folder).labels]
        for folder in sorted({*folders} - {*data}):
            self._leave_out(folder, "its images have no labels, and are")
        groups = assign_splits(data, self.root, listed, self.tree.trusting)
        for folder in groups.pop("", []):
            self._leave_out(folder, "its images are in no split, and are", len(finder.of(folder).labels))
        entries = {name: [f"{f}/*" if self.tree.listing(f).folders else f for f in groups[name]] for name in groups}
        found = {name: files for name, files in self._open(entries).items() if on_lists.isdisjoint(files.images)}
        if not listed and self.unused > sum(len(files.images) for files in found.values()):
            advice = "Write a dataset YAML that lists the folders of `train` and of `val`."
            raise DetlabError(f"{self.root}: most of its images are in no split. {' '.join(self.notes[-3:])} {advice}")
        for name in (name for name in found if name not in listed and len(groups[name]) > 1):
            names = ", ".join(folder.removeprefix(f"{self.root}/") for folder in groups[name][:8])
            self.notes.append(f"{name} is made of {len(groups[name]):,} folders: {names}")
        return found | listed

    def _with_annotation_files(self, splits: dict[str, SplitFiles], kind: type[Format]) -> dict[str, SplitFiles]:
        """A split takes the one file that is in its folder, or is named for its folder, or else for the split."""
        if splits and all(files.annotation_file for files in splits.values()):
            return splits
        every = self.annotation_files(kind)
        by_split = functools.cache(lambda: self._by_split(kind, splits))
        if not splits:
            for file in by_split().pop("", []):
                self._leave_out(file, "its name tells no split, so it is")
            splits = {name: SplitFiles(name, []) for name in by_split()}
        for files in (files for files in splits.values() if not files.annotation_file):
            folder = files.origin if len(files.entries) == 1 else ""
            inside = [file for file in every if dirname(file) == folder]
            namesakes = [file for file in every if stem(file).rpartition("_")[2] == basename(folder)]
            found = next((own for own in (inside, namesakes) if len(own) == 1), None) or by_split().get(files.name, [])
            if len(found) == 1:
                files.annotation_file, files.entries = found[0], files.entries + found
            else:
                cause = f"{files.name} needs one {kind.name.split()[0]} file, found {' and '.join(found) or 'none'}"
                self.broken[files.name] = f"{folder or self.root}: {cause}. Name it in a dataset YAML."
        return splits

    def _by_split(self, kind: type[Format], known: Collection[str]) -> dict[str, list[str]]:
        """The annotation files by the splits that they say they hold, or else by the split that their name tells."""
        inner = {file: kind.splits_in(file) for file in self.annotation_files(kind)}
        groups = assign_splits([file for file in inner if not inner[file]], self.root, known, self.tree.trusting)
        for file, splits in inner.items():
            groups |= {split: [*groups.get(split, []), file] for split in splits}
        return groups

    def _annotation_files(self, kind: type[Format]) -> list[str]:
        """The dataset's own files. Those that detlab converted count only where there are no others."""
        files = [
            file
            for folder in self._folders()
            for file in self.tree.files(folder, kind.suffix)
            if not (basename(file) == "ground_truth.json" and self.tree.is_output(folder, self.root))
        ]
        files = self._without_backups(list(filter(kind.recognises, files)))
        return [file for file in files if not is_conversion(file)] or files

    def _folders(self) -> list[str]:
        """The folders that may hold the dataset's files."""
        around = [self.root, *self.tree.subfolders(self.root, ("annotations",))] if self.config.within else []
        return [*around, *self.tree.walk(self.config.within or self.root, outputs=True)]

    def _without_backups(self, paths: list[str]) -> list[str]:
        backups = {path for path in paths if is_backup(path, self.root)}
        for path in sorted(backups):
            self._leave_out(path, "looks like a backup, and is")
        return [path for path in paths if path not in backups]

    def _leave_out(self, path: str, reason: str, images: int = 0) -> None:
        self.notes.append(f"{path}: {reason} left out.")
        self.unused += images

    def _why_absent(self, split: str, others: Collection[str]) -> str:
        if within := self.config.within:
            advice = "Give the whole dataset to train, or --split to score this one."
            return f"{within}: has no '{split}' split, as it is the {', '.join(others)} split of {self.root}. {advice}"
        if self.config.entries and self.config.file and (omitted := self._omitted(split)):
            advice = f"Add the line `{split}: {omitted.removeprefix(f'{self.root}/')}` to it."
            return f"{self.config.file}: has no '{split}' split, although {omitted} exists. {advice}"
        advice = f"Add one, as a folder named {split} or in a dataset YAML."
        return f"{self.root}: has no '{split}' split, only {', '.join(others)}. {advice}"

    def _omitted(self, split: str) -> str:
        """A folder, list or annotation file that is named for the split, and lies beside one of the config's own."""
        entries = [entry for entries in self.config.entries.values() for entry in entries]
        for place in (place for entry in entries[:10] for place in (dirname(entry), dirname(dirname(entry)))):
            if f"{place}/".startswith(f"{self.root}/"):
                for name in self.tree.listing(place).folders + self.tree.names(place, ".txt", ".json"):
                    path = f"{place}/{name}"
                    if split_of(stem(name)) == split and not any(f"{e}/".startswith(f"{path}/") for e in entries):
                        return next(iter(self.tree.subfolders(path, IMAGE_FOLDERS)), path)
        return ""

    def _contents(self) -> str:
        counts: Counter[str] = Counter()
        for folder in self._folders():
            counts.update({ending or "other": len(names) for ending, names in self.tree.listing(folder).files.items()})
        found = ", ".join(f"{count:,} {ending}" for ending, count in counts.most_common(6)) or "no"
        message = f"{self.root}: found {found} files, but no images with annotations that detlab reads."
        for folder in self._below(self.root)[:1]:
            finder = next(iter(self.finders.values()))
            message += f" {finder.kind.name} labels were expected at {finder.expected(self.tree.images(folder)[0])}."
        return message

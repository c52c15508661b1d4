"""From what the user gave as `--data` to a format and the files of each split."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from detlab.cfg.shipped import shipped
from detlab.data.readers.base import UNSPLIT, Format, Part, Site, all_formats
from detlab.data.readers.config import CONFIG_SUFFIXES, Config
from detlab.data.readers.enclosing import enclosing_split, whole_dataset
from detlab.data.readers.places import IMAGE_FOLDERS, home_of
from detlab.data.readers.tree import SPLITS, Tree, base_name, fold, join, named_split, split_of, stem, suffix
from detlab.utils.errors import DetlabError

ENOUGH_COVERAGE = 0.5
INNER_FOLDERS = IMAGE_FOLDERS | {"labels", "annotations"}


@dataclass(frozen=True)
class Layout:
    format: Format
    lost: dict[str, str] = field(default_factory=dict)  # why a split that the config names cannot be opened

    @property
    def needs_splitting(self) -> bool:
        return "train" in self.format.parts and "val" not in self.format.parts and "val" not in self.lost

    def absence(self, split: str) -> str:
        """Why there is no such split."""
        site, others = self.format.site, ", ".join(other for other in self.format.parts if other != split)
        if site.within:
            advice = "Give the whole dataset to train, or --split to score this one."
            return f"{site.within}: has no '{split}' split, as it is the {others} split of {site.root}. {advice}"
        advice = f"Add one, as a folder named {split} or in a dataset YAML."
        return self.lost.get(split, f"{site.root}: has no '{split}' split, only {others}. {advice}")


def find_layout(source: Path) -> Layout:
    tree, path = Tree(), Path(os.path.abspath(source.expanduser())).as_posix()  # noqa: PTH100  links stay as they are
    if not os.path.exists(path):  # noqa: PTH110
        name = stem(source.name)
        download = f" To download it, run `detlab check --data {name} --download {name}`." * (
            name in shipped("datasets")
        )
        raise DetlabError(f"{source}: no such folder or file. Give a dataset's folder or its YAML.{download}")
    if Path(path).is_dir():
        if found := enclosing_split(path, tree):
            return _one_split(*found, path, tree)
        root = _unwrap(whole_dataset(path, tree), tree)
        config = Config.find(root, tree)
    elif suffix(path) in CONFIG_SUFFIXES:
        config = Config.read(path, tree)
    else:
        split = split_of(stem(base_name(path))) or UNSPLIT
        return Layout(_choose(Site(home_of(path), tree), {split: Part(split, path, file=path)}))

    site = config.site() if config else Site(root, tree)
    if not config or not config.content.keys() & SPLITS:
        return Layout(_choose(site, None))
    parts, lost = {}, {}
    for split in filter(config.content.__contains__, SPLITS):
        try:
            parts[split] = config.part(site, split)
        except DetlabError as error:
            lost[split] = str(error)
    if not parts:
        raise DetlabError("\n".join(lost.values()))
    return Layout(_choose(site, parts), lost)


def _one_split(split: str, root: str, folder: str, tree: Tree) -> Layout:
    """A split's folder, with the class names and the annotations of the dataset around it."""
    config = Config.find(root, tree)
    site = replace(config.site() if config else Site(root, tree), root=root, within=folder)
    inner = [join(folder, name) for name in tree.listing(folder).folders if fold(name) in IMAGE_FOLDERS]
    images = [image for top in inner or [folder] for image in tree.images(top)]
    note = f"{folder}: opened as the {split} split of {config.file if config else root}."
    return Layout(_choose(site, {split: Part(split, folder, images, notes=[note])}))


def _unwrap(folder: str, tree: Tree) -> str:
    """Step into the lone folder that unpacking an archive leaves around a dataset."""
    annotation_suffixes = [kind.suffix for kind in all_formats() if kind.suffix != ".txt"]
    for _ in range(3):
        inner = [name for name in tree.listing(folder).folders if name != "runs"]
        holds_data = tree.image_names(folder) or tree.files(folder, *CONFIG_SUFFIXES, *annotation_suffixes)
        if len(inner) != 1 or holds_data or named_split(inner[0]) or fold(inner[0]) in INNER_FOLDERS:
            break
        if not tree.listing(join(folder, inner[0])).folders:
            break
        folder = join(folder, inner[0])
    return folder


def _choose(site: Site, parts: dict[str, Part] | None) -> Format:
    """The first format that annotates enough of the images, or else the one that annotates most."""
    candidates = []
    for kind in all_formats():
        if parts and any(part.file and suffix(part.file) != kind.suffix for part in parts.values()):
            continue
        candidate = kind(site, parts)
        if candidate.parts and candidate.coverage() >= ENOUGH_COVERAGE:
            return candidate
        candidates += [candidate] * bool(candidate.parts)
    best = max(candidates, key=lambda candidate: candidate.coverage(), default=None)
    files = [part.file for part in (parts or {}).values() if part.file]
    if best is None or files or not (parts or best.coverage()):
        found = f"{files[0]}: not a dataset that detlab reads" if files else f"{site.root}: {_contents(site)}"
        layouts = "".join(f"\n  {kind.name}: {kind.layout}" for kind in all_formats())
        found += f".{best.expectation()}" if best else "."
        raise DetlabError(f"{found} Give a folder or a dataset YAML, with images and one of:{layouts}")
    return best


def _contents(site: Site) -> str:
    counts: Counter[str] = Counter()
    for folder in site.folders():
        counts.update({ending or "other": len(names) for ending, names in site.tree.listing(folder).files.items()})
    kinds = counts.most_common(6)
    found = ", ".join(f"{count:,} {kind}" for kind, count in kinds) or "no"
    return f"found {found} files, but no images with annotations that detlab reads"

"""Finding the dataset around a folder that is only a part of it, from names alone."""

from detlab.data.readers.config import CONFIG_SUFFIXES
from detlab.data.readers.places import IMAGE_FOLDERS, LABEL_FOLDERS
from detlab.data.readers.tree import Tree, base_name, fold, named_split, parent, split_of, stem


def enclosing_split(folder: str, tree: Tree) -> tuple[str, str] | None:
    """The split and the dataset's root, for a folder such as `root/val2017`, `root/images/val` or `root/val/images`."""
    name, above = base_name(folder), parent(folder)
    if _is_for_images(above):
        split, root = split_of(name), parent(above)
    elif _is_for_images(folder):
        split, root = named_split(base_name(above)), parent(above)
    else:
        split, root = named_split(name), above
    if not split or tree.files(folder, *CONFIG_SUFFIXES) or _has_splits(folder, tree):
        return None
    # People also call a whole dataset `test` or `training`.
    has_other_splits = any(named_split(other) not in (None, split) for other in tree.listing(root).folders)
    return (split, root) if split == "val" or has_other_splits or _has_labels(root, tree) else None


def whole_dataset(folder: str, tree: Tree) -> str:
    """The folder above `images`, if the labels are there. Any other folder is its own dataset."""
    is_part = _is_for_images(folder) and not tree.files(folder, *CONFIG_SUFFIXES) and _has_labels(parent(folder), tree)
    return parent(folder) if is_part else folder


def _is_for_images(folder: str) -> bool:
    return fold(base_name(folder)) in IMAGE_FOLDERS


def _has_labels(folder: str, tree: Tree) -> bool:
    return any(fold(name) in LABEL_FOLDERS for name in tree.listing(folder).folders)


def _has_splits(top: str, tree: Tree) -> bool:
    """Whether a folder, a COCO file or a list in it is named for a split."""
    return any(
        any(map(split_of, [*tree.listing(folder).folders, *tree.names(folder, ".json")]))
        or any(named_split(stem(name)) for name in tree.names(folder, ".txt"))
        for folder in tree.walk(top)
    )

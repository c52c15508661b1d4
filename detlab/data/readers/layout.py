"""A dataset's layout: its format and the files of each split. `discovery.py` finds it, and the formats read it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from detlab.data.problems import Finding, Problem
from detlab.data.readers.config import Config
from detlab.data.readers.tree import Move, Tree

if TYPE_CHECKING:
    from detlab.data.readers.formats import Format


@dataclass
class SplitFiles:
    """The files of one split. A format has either a label file for each image, or one annotation file."""

    name: str
    entries: list[str]  # the folders, image lists and annotation file, as a dataset YAML names them
    images: list[str] = field(default_factory=list)  # with an annotation file, those that it may name; empty for any
    annotation_file: str = ""
    label_files: list[str] = field(default_factory=list)  # of each image; empty where it is missing
    label_folders: list[str] = field(default_factory=list)  # where the label files are, or were expected
    class_files: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    unfound: dict[int, Problem] = field(default_factory=dict)  # by position in `images`: a list's line that led nowhere
    moves: dict[Move, tuple[str, str]] = field(default_factory=dict)  # of listed paths, each with a line and its image

    @property
    def origin(self) -> str:
        """The folder or file to name in messages."""
        return self.entries[0].removesuffix("/*")


@dataclass(frozen=True)
class Layout:
    config: Config
    tree: Tree
    format: "type[Format]"
    splits: dict[str, SplitFiles]
    broken: dict[str, str]  # why a split that the dataset names cannot be opened
    absent: dict[str, str]  # what to say to someone who asks for a split that the dataset does not name
    unused_images: int  # that lie beside the splits' own, but belong to none
    notes: list[str]

    @property
    def needs_hold_out(self) -> bool:
        return "train" in self.splits and "val" in self.absent

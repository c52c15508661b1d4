"""Annotation formats, read in place into `Dataset`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from detlab.cfg.yaml_files import read_yaml
from detlab.data.dataset import Dataset


@dataclass(frozen=True)
class Data:
    splits: dict[str, Dataset]
    problems: list = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    made_split: dict[str, list[str]] | None = None


def read_data(
    source: Path, splits: Sequence[str] = ("train", "val"), *, skip_bad: bool = False, allow_overlap: bool = False
) -> Data:
    root = source if source.is_dir() else source.parent
    read = _voc if (root / "ImageSets").is_dir() else _coco if (root / "annotations").is_dir() else _yolo
    return Data({split: read(root, split) for split in splits})


def _voc(root: Path, split: str) -> Dataset:
    trees = {path.stem: ElementTree.parse(path) for path in (root / "Annotations").glob("*.xml")}
    names = sorted({str(item.findtext("name")) for tree in trees.values() for item in tree.findall("object")})
    keys = "xmin", "ymin", "xmax", "ymax"
    rows = {
        f"JPEGImages/{stem}.jpg": [
            [names.index(str(item.findtext("name"))), *(float(item.findtext(f"bndbox/{key}", "")) for key in keys), 0]
            for item in trees[stem].findall("object")
        ]
        for stem in (root / f"ImageSets/Main/{split}.txt").read_text().split()
    }
    return _dataset(root, dict(enumerate(names)), rows)


def _coco(root: Path, split: str) -> Dataset:
    path = next(root.glob(f"annotations/instances_{split}*.json"))
    content, folder = json.loads(path.read_bytes()), path.stem.removeprefix("instances_")
    names = {item["id"]: item["name"] for item in content["categories"]}
    files = {item["id"]: f"{folder}/{item['file_name']}" for item in content["images"]}
    rows: dict[str, list] = {file: [] for file in files.values()}
    for item in content["annotations"]:
        x, y, w, h = item["bbox"]
        rows[files[item["image_id"]]].append([[*names].index(item["category_id"]), x, y, x + w, y + h, item["iscrowd"]])
    return _dataset(root, names, rows)


def _yolo(root: Path, split: str) -> Dataset:
    rows = {}
    for path in sorted([*root.glob(f"images/{split}/*.jpg"), *root.glob(f"{split}*/images/*.jpg")]):
        file = path.relative_to(root).as_posix()
        table = np.array((root / file.replace("images", "labels")).with_suffix(".txt").read_text().split(), float)
        width, height = Image.open(path).size
        rows[file] = [
            [label, (x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height, 0]
            for label, x, y, w, h in table.reshape(-1, 5)
        ]
    return _dataset(root, dict(enumerate(read_yaml(root / "data.yaml", as_text=True)["names"])), rows)


def _dataset(root: Path, names: dict[int, str], rows: dict[str, list]) -> Dataset:
    kept = [[row for row in image if row[3] > row[1] and row[4] > row[2]] for image in rows.values()]
    table = np.array([row for image in kept for row in image], float).reshape(-1, 6)
    sizes, offsets = np.array([Image.open(root / file).size for file in rows]), np.cumsum([0, *map(len, kept)])
    boxes, ids = table[:, 1:5].copy(), tuple(range(1, len(rows) + 1))
    columns = boxes, table[:, 0].astype(np.int64), (boxes[:, 2:] - boxes[:, :2]).prod(1), table[:, 5] > 0
    return Dataset(tuple(names.values()), tuple(names), True, root, tuple(rows), ids, sizes, offsets, *columns)

"""A report on a dataset: what it holds, what is wrong with it, and whether training would start."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from posixpath import dirname

import numpy as np
from PIL import Image

from detlab.data.dataset import Dataset
from detlab.data.images import find_range, read_image
from detlab.data.pixel_range import PixelRange, describe
from detlab.data.problems import Problem
from detlab.data.readers.config import save_config
from detlab.data.readers.discovery import dataset_images_around, find_layout
from detlab.data.readers.formats.coco import as_coco, is_conversion
from detlab.data.readers.layout import Layout
from detlab.data.readers.naming import SPLITS
from detlab.data.readers.reading import DataReading, printable
from detlab.data.readers.tree import read_start
from detlab.data.tiles import checked_tile
from detlab.data.visibility import USUAL_IMGSZ, LostBoxes, box_scales, describe_tiles, fitting_imgsz, fitting_tile
from detlab.utils.drawing import TILE_SIDE, Tile, save_sheet
from detlab.utils.errors import DetlabError
from detlab.utils.files import absolute, atomic, write_json
from detlab.utils.seeding import generator

SIZE_BANDS = {"tiny": 0, "small": 8, "medium": 32, "large": 96}  # each from this root of the area, in pixels
SAMPLES = 16
SHEET_COMMENT = b"Samples drawn by detlab check"


@dataclass(frozen=True)
class SplitSummary:
    images: int
    boxes: int  # kept, crowds and difficult objects included
    backgrounds: int  # images with no box
    crowds: int
    most_boxes: int  # in one image
    class_boxes: list[int]  # in the order of the classes
    box_sizes: dict[str, int]  # boxes in each of SIZE_BANDS, at the training resolution


@dataclass(frozen=True)
class Inspection:
    format: str
    root: str
    layout: dict[str, dict[str, list[str]]]  # each split's `sources`, `labels` and `class_files`, from the root
    classes: list[str]
    imgsz: int
    tile: int  # the side of the tiles that training would cut, or 0
    pixel_range: PixelRange | None  # that training would find, if the images have more than 8 bits
    splits: dict[str, SplitSummary]  # those that the data has, without the images that have faults
    problems: list[Problem]
    stops_training: bool
    counts: dict[str, int]
    notes: list[str]
    written: list[Path]


def inspect_data(
    source: Path,
    *,
    imgsz: int | None = None,
    tile: int | None = None,
    save_coco: Path | None = None,
    save_yaml: Path | None = None,
    out: Path | None = None,
) -> Inspection:
    """Run training's checks on every split. Raises only where no dataset is found, or a file cannot be written.

    `save_coco` is a folder for each split as COCO JSON, and `out` one for a sheet of each split's labelled samples.
    `save_yaml` is a file for the layout, as a dataset YAML that opens to the same data.
    `imgsz` and `tile` default to what training from scratch would choose.
    """
    if imgsz is not None and imgsz < 1:
        raise DetlabError(f"--imgsz is {imgsz}. Give the long side of a training image, in pixels.")
    layout = find_layout(Path(source))
    reading = DataReading(layout, SPLITS)
    trained_on = {"train", "val"} if {"train", "val"} & layout.splits.keys() else {"test"}
    problems = [
        problem if problem.split in trained_on else replace(problem, stops=False)
        for problem in (*_absences(reading), *reading.problems)
    ]
    counts = reading.counts
    train = reading.splits.get("train")
    imgsz = imgsz or (fitting_imgsz(train) if train and tile is None else USUAL_IMGSZ)
    if tile is None:
        tile = fitting_tile(train, imgsz) if train else 0
    notes = reading.notes + ([describe_tiles(tile, imgsz)] if checked_tile(tile) else [])
    if train and (lost := LostBoxes(train, imgsz, tile)).count:
        problems.append(Problem("too_small_boxes", printable(reading.root), None, lost.message, "train", lost.are_most))
        counts = counts | {"too_small_boxes": lost.count}
    first = next(iter(reading.splits), None)
    pixel_range = find_range(reading.without_leaks(first).paths()) if first else None
    shown = {split: replace(dataset, pixel_range=pixel_range) for split, dataset in reading.splits.items()}
    written = [_save_yaml(reading, absolute(save_yaml))] if save_yaml else []
    written += _save_coco(reading, Path(save_coco)) if save_coco else []
    written += _save_sheets(shown, Path(out)) if out else []
    return Inspection(
        format=layout.format.name,
        root=printable(reading.root),
        layout={
            split: {
                "sources": _from_root(layout, files.entries),
                "labels": _from_root(layout, files.label_folders),
                "class_files": _from_root(layout, [] if layout.config.names else files.class_files),
            }
            for split, files in layout.splits.items()
        },
        classes=next((list(dataset.classes) for dataset in reading.splits.values()), []),
        imgsz=imgsz,
        tile=tile,
        pixel_range=pixel_range,
        splits={split: _summarise(dataset, imgsz, tile) for split, dataset in reading.splits.items()},
        problems=sorted(problems, key=lambda problem: not problem.stops),
        stops_training=any(problem.stops for problem in problems),
        counts=counts,
        notes=notes + ([describe(pixel_range)] if pixel_range else []),
        written=written,
    )


def _absences(reading: DataReading) -> Iterator[Problem]:
    """A split that cannot be opened is a fault. Data that was shipped for scoring alone has none."""
    layout, reasons = reading.layout, set()
    for split, reason in reading.absent.items():
        failed = split in layout.splits or (split in layout.broken and (split != "train" or _has_unused(layout)))
        if reason not in reasons and (failed or split != "test"):
            file, _, cause = reason.partition(": ")
            advice = "" if failed else " As it is, the data can be scored but not trained on."
            yield Problem("unusable_splits", file, None, cause + advice, split, stops=failed)
        reasons.add(reason)


def _has_unused(layout: Layout) -> bool:
    """Whether the dataset holds images that none of its opened splits has."""
    used, tree = {image for files in layout.splits.values() for image in files.images}, layout.tree
    return any(image not in used for folder in tree.walk(layout.config.root) for image in tree.images(folder))


def _from_root(layout: Layout, paths: list[str]) -> list[str]:
    root = layout.config.root
    return [printable({root: ".", f"{root}/*": "./*"}.get(path, path.removeprefix(f"{root}/"))) for path in paths]


def _save_yaml(reading: DataReading, path: Path) -> Path:
    layout, config = reading.layout, reading.layout.config
    if "val" in layout.broken:  # a YAML without it would have a split made in its place
        raise DetlabError(f"{path}: is not saved, as the val split cannot be opened. {layout.broken['val']}")
    content: dict[str, object] = {} if path.parent == Path(config.root) else {"path": config.root}
    content |= {split: _from_root(layout, files.entries) for split, files in layout.splits.items()}
    content |= config.options | {"label_format": layout.format.key}
    # Splits that number their classes differently go on taking them from their own lists.
    lists = {tuple(zip(part.category_ids, part.classes, strict=True)) for part in reading.splits.values() if part.named}
    is_agreed = len(lists) == 1 and not any(files.annotation_file for files in layout.splits.values())
    if names := config.names or (is_agreed and dict(*lists)):
        content |= {"names": names, "nc": len(names)}
    save_config(path, content)
    return path


def _summarise(dataset: Dataset, imgsz: int, tile: int) -> SplitSummary:
    counts, scales = np.diff(dataset.offsets), box_scales(dataset, imgsz, tile)
    sides = np.sqrt((dataset.boxes[:, 2:] - dataset.boxes[:, :2]).prod(axis=1)) * scales
    bands = np.histogram(sides, [*SIZE_BANDS.values(), np.inf])[0]
    return SplitSummary(
        images=len(dataset),
        boxes=len(dataset.boxes),
        backgrounds=int((counts == 0).sum()),
        crowds=int(dataset.crowd.sum()),
        most_boxes=int(counts.max(initial=0)),
        class_boxes=np.bincount(dataset.labels, minlength=len(dataset.classes)).tolist(),
        box_sizes=dict(zip(SIZE_BANDS, bands.tolist(), strict=True)),
    )


def _save_coco(reading: DataReading, folder: Path) -> list[Path]:
    paths = {split: folder / f"{split}.json" for split in reading.splits}
    sources = {Path(entry).resolve() for files in reading.layout.splits.values() for entry in files.entries}
    for path in paths.values():
        if path.resolve() in sources:
            raise DetlabError(f"{path}: is one of the dataset's own files. Give --save-coco another folder.")
        if os.path.exists(path) and not is_conversion(str(path)):  # noqa: PTH110
            raise DetlabError(f"{path}: exists, and was not written by detlab. Give --save-coco another folder.")
    for split, path in paths.items():
        write_json(path, as_coco(reading.splits[split]), indent=-1)
    return list(paths.values())


def _save_sheets(splits: Mapping[str, Dataset], folder: Path) -> list[Path]:
    homes = {dataset.root / parent for dataset in splits.values() for parent in set(map(dirname, dataset.files))}
    if folder.resolve() in {home.resolve() for home in homes} or dataset_images_around(folder):
        raise DetlabError(f"{folder}: holds the dataset's images, which the sheets would join. Give another --out.")
    for path in (folder / f"{split}_samples.jpg" for split in splits):
        if os.path.lexists(path) and SHEET_COMMENT not in read_start(str(path), 1024):
            raise DetlabError(f"{path}: exists, and was not written by detlab. Give another --out.")
    paths = []
    for split, dataset in splits.items():
        tiles = []
        for image in np.sort(generator("samples", split).permutation(len(dataset))[:SAMPLES]).tolist():
            with suppress(DetlabError):  # damage that only decoding shows should not cost the whole report
                tiles.append(_tile(dataset, image))
        if tiles:
            paths.append(folder / f"{split}_samples.jpg")
            with atomic(paths[-1]) as temporary:
                save_sheet(temporary, tiles)
                with Image.open(temporary) as sheet:
                    sheet.load()
                    sheet.save(temporary, quality="keep", comment=SHEET_COMMENT)
    return paths


def _tile(dataset: Dataset, image: int) -> Tile:
    pixels = read_image(dataset.path(image), TILE_SIDE, dataset.pixel_range)
    rows = slice(*dataset.offsets[image : image + 2])
    scale = np.tile(pixels.shape[1::-1] / dataset.sizes[image], 2)
    labels, crowd = dataset.labels[rows], dataset.crowd[rows]
    captions = [
        dataset.classes[label] + (" (ignored)" if flag else "") for label, flag in zip(labels, crowd, strict=True)
    ]
    return Tile(pixels, dataset.boxes[rows] * scale, labels, captions, dataset.files[image])

"""`detlab.dataset`: samples that a program holds, written as a dataset that every `data=` takes."""

import filecmp
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detlab.cfg.yaml_files import write_yaml
from detlab.data.cache import cache_folder
from detlab.data.images import BadImageError, orientation, stored_values, upright
from detlab.data.pixel_range import FULL, to_8_bits
from detlab.data.problems import MOST_IN_A_MESSAGE, STOPPING
from detlab.data.readers.annotations import Annotations, Collector
from detlab.data.readers.checks import CheckedSplit
from detlab.data.readers.classes import MAX_CLASSES, class_name, require_distinct
from detlab.data.readers.layout import SplitFiles
from detlab.utils.errors import DetlabError, suggest
from detlab.utils.files import absolute, write_json

Names = Sequence[str] | Mapping[int, str]
PNG_TYPES = np.uint8, np.uint16


class _Sample(NamedTuple):
    place: str  # as in "train[3]"
    file: str  # absolute, or relative to the dataset's folder
    boxes: list[list[float]]
    labels: list[Any]


def dataset(
    train: Iterable[Any] | None = None,
    val: Iterable[Any] | None = None,
    test: Iterable[Any] | None = None,
    *,
    names: Names | None = None,
    out: str | Path | None = None,
) -> Path:
    """Check samples, write them as a dataset, and return its folder, which every `data=` takes.

    A sample is `(image, boxes, labels)`, a dict with those keys, or torchvision's `(image, {"boxes", "labels"})`.
    The image is a path, an RGB or grey array [H, W, C], or a PIL image. The boxes are [M, 4] xyxy in pixels of the
    upright image, and the labels are M class numbers or names. Image files stay where they are.

    Args:
        train: The training samples. Each split is iterated once, so it may be a generator.
        val: The validation samples. Without them, training holds out some of its images.
        test: The test samples.
        names: The class names, as a list or by number. By default they are the labels' sorted names, or their numbers.
        out: A new or empty folder, or one that holds this same dataset. By default it is in the cache.
    """
    given = {split: items for split, items in {"train": train, "val": val, "test": test}.items() if items is not None}
    if not given:
        raise DetlabError("A dataset needs samples. Give them as `train`, `val` or `test`.")
    home = absolute(out or cache_folder().with_name("datasets"))
    try:
        home.mkdir(parents=True, exist_ok=True)
        staging = TemporaryDirectory(prefix=".", dir=home)
    except OSError as error:
        raise DetlabError(f"{home}: cannot be written: {error.strerror}.") from error
    with staging as temporary:
        digest = _write(given, names, Path(temporary))
        return _move(Path(temporary), home if out else home / digest)


def _write(given: Mapping[str, Iterable[Any]], names: Names | None, folder: Path) -> str:
    """Write a COCO file for each split and a YAML that lists them. Return a digest of the dataset."""
    splits = {split: _samples(split, items, folder) for split, items in given.items()}
    classes = _classes(names, [label for samples in splits.values() for sample in samples for label in sample.labels])
    ids: dict[Any, int] = {name: key for key, name in classes.items() if name} | {key: key for key in classes}
    categories, digest = [{"id": key, "name": name} for key, name in classes.items()], hashlib.sha256()
    for split, samples in splits.items():
        _check(split, samples, ids, folder)
        images = [{"id": image, "file_name": sample.file} for image, sample in enumerate(samples, start=1)]
        annotations = [
            {"image_id": image, "category_id": ids[label], "bbox": [left, top, right - left, bottom - top]}
            for image, sample in enumerate(samples, start=1)
            for (left, top, right, bottom), label in zip(sample.boxes, sample.labels, strict=True)
        ]
        file = folder / f"{split}.json"
        write_json(file, {"images": images, "categories": categories, "annotations": annotations}, indent=-1)
        digest.update(split.encode() + file.read_bytes())
    write_yaml(folder / "data.yaml", {split: f"{split}.json" for split in splits})
    return digest.hexdigest()[:16]


def _samples(split: str, items: Iterable[Any], folder: Path) -> list[_Sample]:
    samples = []
    for index, item in enumerate(items):
        place = f"{split}[{index}]"
        match item:
            case (
                {"image": image, "boxes": boxes, "labels": labels}
                | (image, {"boxes": boxes, "labels": labels})
                | (image, boxes, labels)
            ):
                try:
                    samples.append(_Sample(place, _image_file(image, folder), *_objects(boxes, labels)))
                except (BadImageError, OSError, TypeError, ValueError) as error:
                    raise DetlabError(f"{place}: {error}") from error
            case _:
                raise DetlabError(f"{place} is {item!r:.60}. Give each sample as (image, boxes, labels).")
    return samples


def _objects(boxes: Any, labels: Any) -> tuple[list[list[float]], list[Any]]:
    boxes, labels = np.asarray(boxes, np.float64), np.ravel(labels).tolist()
    if boxes.shape != (len(labels), 4) and (boxes.size or labels):
        raise ValueError(
            f"has boxes of shape {list(boxes.shape)} and {len(labels)} labels. "
            "Give a row of left, top, right and bottom for each label."
        )
    return boxes.reshape(-1, 4).tolist(), [class_name(label) if isinstance(label, str) else label for label in labels]


def _image_file(image: Any, folder: Path) -> str:
    """The image's own path, or else that of a new file, which is named by its content."""
    if isinstance(image, str | os.PathLike):
        return absolute(os.fspath(image)).as_posix()
    values = upright(stored_values(image), orientation(image)) if isinstance(image, Image.Image) else _values(image)
    suffix, values = (".png", values) if values.dtype in PNG_TYPES else (".tif", values.astype(np.float32))
    content = cv2.imencode(suffix, values[..., ::-1])[1].tobytes()
    file = f"images/{hashlib.sha256(content).hexdigest()[:24]}{suffix}"
    (folder / "images").mkdir(exist_ok=True)
    (folder / file).write_bytes(content)
    return file


def _values(image: Any) -> NDArray[Any]:
    """Return [H, W, 1 or 3]. Grey may hold a sensor's raw values, but colour of an unusual type may be normalised."""
    array = np.asarray(image)
    described = f"the {type(image).__name__} of shape {list(array.shape)} and type {array.dtype}"
    has_pixels = array.ndim >= 2 and array.size and array.dtype.kind in "uif"
    if not has_pixels or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise BadImageError(f"{described} is no image. Give a path, a PIL image, or an array [H, W, 3] in RGB.")
    values = np.atleast_3d(array)[..., :3]
    if values.shape[2] == 1 or values.dtype in PNG_TYPES:
        return values
    if values.dtype.kind == "f" and values.min() >= -0.001 and values.max() <= 1.001:
        return to_8_bits(values, FULL)
    raise BadImageError(f"{described} must hold uint8, uint16, or floats from 0 to 1. Do not normalise it further.")


def _classes(names: Names | None, labels: list[Any]) -> dict[int, str]:
    """The class names by number, which are empty where the labels are only numbers."""
    if names is None and not any(isinstance(label, str) for label in labels):
        numbers = (int(label) for label in labels if isinstance(label, int | float) and 0 <= label < MAX_CLASSES)
        return dict.fromkeys(range(max(numbers, default=0) + 1), "")
    if names is None:
        if not all(isinstance(label, str) for label in labels):
            raise DetlabError("Some labels are names and others are numbers. Give `names`, to say which are the same.")
        names = sorted(filter(None, set(labels)))
    given = dict(names) if isinstance(names, Mapping) else dict(enumerate(names))
    classes = {key: class_name(str(name)) for key, name in given.items()}
    if isinstance(names, str | set) or not all(isinstance(key, int) and name for key, name in classes.items()):
        raise DetlabError(f"names is {names!r:.80}. Give a list such as ['cat', 'dog'], or a dict as in {{0: 'cat'}}.")
    require_distinct(classes, "names")
    return classes


def _check(split: str, samples: list[_Sample], ids: Mapping[Any, int], folder: Path) -> None:
    """Run the checks of data on disk, with samples in the place of label files."""
    collector = Collector(len(samples))
    for image, sample in enumerate(samples):
        for place, (box, label) in enumerate(zip(sample.boxes, sample.labels, strict=True)):
            if label not in ids:
                advice = suggest(label, map(str, ids))
                raise DetlabError(f"{sample.place}: box {place}: the label {label!r} is none of the classes. {advice}")
            collector.add(image, place, "", box)
    paths, places = [str(folder / sample.file) for sample in samples], [sample.place for sample in samples]
    annotations = Annotations.by_name(paths, collector.objects(), [""], item="box {}")
    checked = CheckedSplit(SplitFiles(split, [], paths, label_files=places), annotations)
    problems = [
        f"\n  {places[image]}, {problem}" if problem.kind == "bad_images" else f"\n  {problem}"
        for image, problem in checked.findings
        if problem.kind in STOPPING
    ]
    if problems:
        raise DetlabError(f"Problems in the {split} samples: {len(problems):,}.{''.join(problems[:MOST_IN_A_MESSAGE])}")
    if not checked.usable.any():
        raise DetlabError(f"{split} has no sample with a usable box, so there is nothing to learn or score.")


def _move(source: Path, folder: Path) -> Path:
    """Add the files that `folder` lacks. None is ever replaced, since runs may depend on it."""
    files = [source / "data.yaml", *source.glob("*.json"), *source.glob("images/*")]
    targets = {file: folder / file.relative_to(source) for file in files}
    present = [file for file in files if targets[file].exists()]
    is_same = present and all(filecmp.cmp(file, targets[file], shallow=False) for file in present)
    if not is_same and any(folder.glob("[!.]*")):
        raise DetlabError(f"{folder}: holds other files than this dataset's. Remove it, or give another `out`.")
    for file, target in targets.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    return folder

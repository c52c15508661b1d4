"""What a weights file was trained on: which images, so that no score rests on them unsaid, and which pixel range."""

import os
import re
import zlib
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detlab.cfg.loader import PATHS, read_options
from detlab.data.cache import SHORT_DIGEST, file_digests
from detlab.data.dataset import Dataset
from detlab.data.images import find_range
from detlab.data.pixel_range import FULL, PixelRange, describe
from detlab.data.readers import read_data
from detlab.models.weights import read_weights
from detlab.training.identity import BY_NAME, after_move, read_record
from detlab.training.results import CONFIG
from detlab.utils.console import log
from detlab.utils.errors import DetlabError
from detlab.utils.files import read_bytes

STEPS, OFFSET = 1000, 0.31831  # to round boxes by. No written coordinate lies on an edge with this offset.
BEYOND_CHANCE = 10
EXPORTED = {".onnx": "", ".tflite": "", ".xml": ".bin", ".param": ".bin"}  # with where else the header is


def trained_on(weights: Path) -> NDArray[np.uint32] | None:
    """Return the short digests of the images that detlab trained these weights on, or None if that is not known."""
    if weights.suffix.lower() in (".pt", ".pth"):
        return np.zeros(0, SHORT_DIGEST)
    if (record := _record(weights)) is not None:
        return np.frombuffer(record, SHORT_DIGEST)
    splits = _run_data(weights.parent) if weights.suffix.lower() not in EXPORTED else None
    return record_of(splits, file_digests(splits["train"].paths())) if splits else None


def record_of(splits: dict[str, Dataset], digests: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Return short digests of the training images: of their files' `digests`, and of their boxes.

    The boxes outlast encoding and resizing. Where two images have the same boxes, the file's name counts with them.
    """
    boxes, named = _label_digests(splits["train"])
    alone = _occur_once(np.concatenate([boxes, _label_digests(splits["val"])[0]]))[: len(boxes)]
    return np.union1d(digests.astype(SHORT_DIGEST), np.where(alone, boxes, named)[boxes != 0])


def are_seen(dataset: Dataset, digests: NDArray[np.uint64], seen: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Tell [N] which images, whose files have these `digests`, are in the record `seen`."""
    boxes, named = _label_digests(dataset)
    alike = (boxes != 0) & (np.isin(named, seen) | (np.isin(boxes, seen) & _occur_once(boxes)))
    by_chance = 2 * len(dataset) * len(seen) / 2**32
    return np.isin(digests.astype(SHORT_DIGEST), seen) | (alike & (alike.sum() > BEYOND_CHANCE * by_chance))


def box_digests(boxes: NDArray[np.float64], images: NDArray[np.int64], sizes: NDArray[np.int64]) -> NDArray[np.uint32]:
    """Return [N] a digest of each image's set of boxes, as shares of its size, or 0 where it has none."""
    keys = (boxes / np.tile(sizes[images].clip(1), 2) * STEPS + OFFSET).astype("<i2", order="C").view("<u8")[:, 0]
    for _ in range(3):  # which spreads each bit over all
        keys = (keys ^ keys >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
    distinct = np.unique(images.astype(np.uint64) << np.uint64(32) | keys >> np.uint64(32))
    digests = np.zeros(len(sizes), np.uint32)
    np.add.at(digests, distinct >> np.uint64(32), distinct.astype(np.uint32))
    return digests


def _label_digests(dataset: Dataset) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Return digests of each image's boxes, and of those with its name."""
    boxes = box_digests(dataset.boxes, dataset.box_images, dataset.sizes)
    stems = (os.fsencode(file.rpartition("/")[2].rpartition(".")[0]) for file in dataset.files)
    return boxes, np.fromiter(map(zlib.crc32, stems, boxes.tolist()), np.uint32)


def _occur_once(values: NDArray[np.uint32]) -> NDArray[np.bool_]:
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[places] == 1


def range_for(weights: Path, stored: PixelRange | None, images: Sequence[str | Path]) -> PixelRange | None:
    """Return the range by which these weights see `images`: the `stored` one, or else one that suits the images."""
    if isinstance(stored, tuple) or not isinstance(found := find_range(images, prefer_full=True), tuple):
        return stored or found
    if stored or old_range(weights):
        log.warning(f"{weights} was trained on the full pixel range, of which these images fill little. Train again.")
        return FULL
    log.warning(f"{weights} holds no pixel range, so the images give it. {describe(found)}")
    return found


def old_range(weights: Path) -> PixelRange | None:
    """Return the full range for weights of version 1 whose run's data shows that they were trained on deep images."""
    in_a_run = (weights.parent / CONFIG).is_file() and weights.suffix.lower() not in (".pt", ".pth")
    is_old = in_a_run and _record(weights) is None
    splits = _run_data(weights.parent) if is_old else None
    return FULL if splits and find_range(splits["train"].paths()) else None


def _record(weights: Path) -> bytes | None:
    if (suffix := weights.suffix.lower()) not in EXPORTED:
        return read_weights(weights)[1].trained_on
    content = read_bytes(weights.with_suffix(EXPORTED[suffix] or weights.suffix), limit=2**31)
    found = re.search(rb'"trained_on":"([^"]*)"', content)
    return b64decode(found[1]) if found else None


def _run_data(folder: Path) -> dict[str, Dataset] | None:
    """Weights of version 1 hold no record, but their run's data does, if that is still as it was."""
    with suppress(DetlabError):
        if record := read_record(folder):
            stored = read_options(folder / CONFIG)
            data = Path(after_move(stored, folder, map(stored.get, PATHS)).get("data", folder))
            splits = read_data(data, skip_bad=True, allow_overlap=True, version=record.version).splits
            if splits["train"].fingerprint() == record.identity.get(BY_NAME["train"]):
                return splits
    return None

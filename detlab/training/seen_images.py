"""What a weights file was trained on: which images, so that no score rests on them unsaid, and which pixel range."""

import json
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detlab.cfg.loader import PATHS, read_options
from detlab.data.cache import SHORT_DIGEST, file_digests
from detlab.data.images import find_range
from detlab.data.pixel_range import FULL, PixelRange, describe
from detlab.data.readers import read_data
from detlab.models.weights import read_weights
from detlab.training.identity import BY_NAME, after_move, read_record
from detlab.training.results import CONFIG
from detlab.utils.console import log
from detlab.utils.errors import DetlabError


def trained_on(weights: Path) -> NDArray[np.uint32] | None:
    """Return the short digests of the images that detlab trained these weights on, or None if that is not known."""
    if weights.suffix.lower() in (".pt", ".pth"):
        return np.zeros(0, SHORT_DIGEST)
    if (record := _record(weights)) is not None:
        return np.frombuffer(record, SHORT_DIGEST)
    paths = _run_images(weights.parent) if weights.suffix.lower() != ".onnx" else None
    return file_digests(paths).astype(SHORT_DIGEST) if paths else None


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
    return FULL if is_old and find_range(_run_images(weights.parent) or ()) else None


def _record(weights: Path) -> bytes | None:
    if weights.suffix.lower() != ".onnx":
        return read_weights(weights)[1].trained_on
    with suppress(Exception):  # whatever is wrong with the file is named by what opens it
        import onnx

        metadata = {entry.key: entry.value for entry in onnx.load(weights, load_external_data=False).metadata_props}
        return b64decode(json.loads(metadata["detlab"])["trained_on"])
    return None


def _run_images(folder: Path) -> list[str] | None:
    """Weights of version 1 hold no record, but their run's data does, if that is still as it was."""
    with suppress(DetlabError):
        if record := read_record(folder):
            stored = read_options(folder / CONFIG)
            data = Path(after_move(stored, folder, map(stored.get, PATHS)).get("data", folder))
            train = read_data(data, skip_bad=True, allow_overlap=True, version=record.version).splits["train"]
            if train.fingerprint() == record.identity.get(BY_NAME["train"]):
                return train.paths()
    return None

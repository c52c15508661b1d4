"""Which images a weights file was trained on, so that no score rests on them unsaid."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from detlab.cfg.loader import PATHS, read_options
from detlab.data.cache import SHORT_DIGEST, file_digests
from detlab.data.readers import read_data
from detlab.models.weights import read_weights
from detlab.training.identity import BY_NAME, after_move, read_record
from detlab.training.results import CONFIG
from detlab.utils.errors import DetlabError


def trained_on(weights: Path) -> NDArray[np.uint32] | None:
    """Return the short digests of the images that detlab trained these weights on, or None if that is not known."""
    if weights.suffix.lower() in (".pt", ".pth"):
        return np.zeros(0, SHORT_DIGEST)
    if weights.suffix.lower() == ".onnx":
        return None
    record = read_weights(weights)[1].trained_on
    return _from_run(weights.parent) if record is None else np.frombuffer(record, SHORT_DIGEST)


def _from_run(folder: Path) -> NDArray[np.uint32] | None:
    """Weights of version 1 hold no record, but their run's data does, if that is still as it was."""
    with suppress(DetlabError):
        if record := read_record(folder):
            stored = read_options(folder / CONFIG)
            data = Path(after_move(stored, folder, map(stored.get, PATHS)).get("data", folder))
            train = read_data(data, skip_bad=True, allow_overlap=True, version=record.version).splits["train"]
            if train.fingerprint() == record.identity.get(BY_NAME["train"]):
                return file_digests(train.paths()).astype(SHORT_DIGEST)
    return None

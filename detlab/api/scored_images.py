"""Which images `val` scores for a weights file."""

from collections import Counter
from pathlib import Path

import numpy as np

from detlab.data.cache import file_digests
from detlab.data.copies import find_shared
from detlab.data.dataset import Dataset
from detlab.data.readers import read_data
from detlab.evaluation.coco_files import read_ground_truth
from detlab.evaluation.records import GroundTruth
from detlab.evaluation.scoring import GROUND_TRUTH_FILE
from detlab.training.seen_images import are_seen, box_digests, trained_on
from detlab.utils.console import log
from detlab.utils.errors import DetlabError


def for_weights(weights: Path, data: Path, split: str, skip_bad: bool) -> tuple[Dataset, dict[str, int]]:
    """Return the images to score and the data's counts. A split that the data itself names is scored whole."""
    seen = trained_on(weights)
    read = read_data(data, (split,), skip_bad=skip_bad, whole=split == "val" and seen is not None)
    if read.made_split and seen is None:  # they are weights of version 1, or an export of those
        if split == "val" and (found := _run_hold_out(weights.parent, data, skip_bad)):
            return found
        read = read_data(data, (split,), skip_bad=skip_bad, version=1)
    for note in read.notes:
        log.info(note)
    dataset = read.splits[split]
    if seen is None and read.made_split:
        log.warning(
            f"{weights} does not say which images it was trained on, so the hold-out is scored. To score them all, "
            "name the folder as `val` in a dataset YAML."
        )
    if seen is None or not len(seen) or split == "train":
        return dataset, read.counts

    digests = file_digests(dataset.paths())
    known = are_seen(dataset, digests, seen)
    if not read.unsplit:
        if known.any():
            log.warning(f"{weights} was trained on {known.sum():,} of these images, which flatters the score.")
        return dataset, read.counts | {"val_images_trained_on": int(known.sum())}

    old, new = np.flatnonzero(known), np.flatnonzero(~known)
    copies = find_shared(dataset.select(old), dataset.select(new), (digests[old], digests[new])).originals
    unseen = dataset.select(np.delete(new, list(copies)))
    if unseen.crowd.all():
        raise DetlabError(
            f"{weights} was trained on every labelled image of {data}. Give --data new images. To score these all the "
            "same, name their folder as `val` in a dataset YAML."
        )
    left_out = len(dataset) - len(unseen)
    log.info(f"The data has no val split, so all its images are scored but the {left_out:,} that were trained on.")
    return unseen, read.counts | {"trained_images_left_out": left_out}


def _run_hold_out(folder: Path, data: Path, skip_bad: bool) -> tuple[Dataset, dict[str, int]] | None:
    """Find the images that a run of version 1 held out, by their boxes, in data that has since been changed."""
    if not all((folder / name).is_file() for name in ("split.json", GROUND_TRUTH_FILE)):
        return None
    read = read_data(data, ("val",), skip_bad=skip_bad, whole=True, version=1)
    dataset, truth = read.splits["val"], read_ground_truth(folder / GROUND_TRUTH_FILE)
    held, present = dict(zip(truth.files, _boxes(truth), strict=True)), _boxes(GroundTruth.from_dataset(dataset))
    renamed = set(held.values()) & {boxes for boxes, uses in Counter(present).items() if boxes and uses == 1}
    pairs = enumerate(zip(dataset.files, present, strict=True))
    found = dataset.select(
        np.array([at for at, (file, boxes) in pairs if boxes in renamed or held.get(file) == boxes], int)
    )
    if found.crowd.all():
        return None
    log.info(f"The data has no val split, so the {len(found):,} images that the run in {folder} held out are scored.")
    return found, read.counts


def _boxes(truth: GroundTruth) -> list[int]:
    return list(box_digests(truth.boxes, truth.images, truth.sizes).tolist())

"""A few images of a split, for measurements that must not decode all of it."""

from dataclasses import replace

import numpy as np

from detlab.data.dataset import Dataset


def spread_sample(dataset: Dataset, most: int) -> Dataset:
    """At most `most` images, evenly spaced."""
    images = np.linspace(0, len(dataset), min(most, len(dataset)), endpoint=False).astype(int)
    kept = np.isin(dataset.box_images, images)
    return replace(
        dataset,
        files=tuple(dataset.files[image] for image in images),
        image_ids=tuple(dataset.image_ids[image] for image in images),
        sizes=dataset.sizes[images],
        offsets=np.cumsum([0, *np.diff(dataset.offsets)[images]]),
        **{name: getattr(dataset, name)[kept] for name in ("boxes", "labels", "areas", "crowd")},
    )

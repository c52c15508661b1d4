"""A pipeline of albumentations transforms from the settings, applied to source images and their boxes."""

import copy
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detlab.data.dataset import Dataset, spread_sample
from detlab.data.images import fit_image
from detlab.data.pool import Sample, read_sample
from detlab.data.visibility import LEAST_AREA
from detlab.utils.errors import DetlabError, suggest

KEY = "augment.albumentations"
TRIED_IMAGES = 8


class ExtraTransforms:
    """Is built from items such as `{Blur: {p: 0.1}}` or `{OneOf: {transforms: [{Blur: {}}, {CLAHE: {}}]}}`."""

    def __init__(self, items: Sequence[Mapping[str, Any]]) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import asks the network for a newer release
        import albumentations

        self._library = albumentations
        boxes = albumentations.BboxParams(
            "pascal_voc", ["labels"], min_visibility=LEAST_AREA, clip=True, filter_invalid_bboxes=True
        )
        transforms = [self._build(item) for item in items]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Got processor for bboxes")
            self._pipeline = albumentations.Compose(transforms, bbox_params=boxes)
        self._own = threading.local()  # a pipeline holds its random state, so each thread needs a copy

    def __call__(self, sample: Sample, size: int, seed: int) -> Sample:
        """Transform a source image, and then bring its long side to `size`."""
        image, boxes, labels = self._transform(sample, seed)
        fitted = fit_image(image, size)
        return Sample(fitted, boxes * np.tile(np.divide(fitted.shape[1::-1], image.shape[1::-1]), 2), labels)

    def zoom(self, dataset: Dataset) -> float:
        """Return how much larger in its picture an object gets, as through a crop, by trying a few images."""
        few, zooms = spread_sample(dataset, TRIED_IMAGES), []
        for image, (width, height) in enumerate(few.sizes):
            # A grid of boxes, of which any crop keeps some whole
            corners = np.indices((64, 64)).reshape(2, -1).T * (width / 64, height / 64)
            grid = np.hstack([corners, corners + (width / 64, height / 64)])  # noqa: RUF005
            pixels, boxes, _ = self._transform(
                Sample(read_sample(few, image, None).image, grid, np.zeros(len(grid), int)), image
            )
            zooms += list(64 * (boxes[:, 2:] - boxes[:, :2]).max(axis=1) / max(pixels.shape[:2]))
        return float(np.median(zooms)) if zooms else 1.0

    def _transform(self, sample: Sample, seed: int) -> Sample:
        if not hasattr(self._own, "pipeline"):
            self._own.pipeline = copy.deepcopy(self._pipeline)
        self._own.pipeline.set_random_seed(seed)
        try:
            result = self._own.pipeline(image=sample.image, bboxes=sample.boxes, labels=sample.labels)
        except Exception as error:
            raise DetlabError(f"{KEY} fails on an image of {sample.image.shape[1::-1]} pixels: {error}") from error
        image = result["image"]
        if getattr(image, "dtype", None) != np.uint8 or image.shape[2:] != (3,):
            raise DetlabError(f"{KEY} must give 8-bit RGB images. Leave out Normalize, ToFloat and ToTensorV2.")
        return Sample(image, np.reshape(result["bboxes"], (-1, 4)), np.asarray(result["labels"], np.int64))

    def _build(self, item: Any) -> Any:
        if not isinstance(item, Mapping) or len(item) != 1 or not isinstance(next(iter(item.values())) or {}, Mapping):
            raise DetlabError(f"{KEY}: write each transform as {{Name: {{argument: value}}}}, not {item!r}.")
        ((name, given),) = item.items()
        kinds = self._library.BasicTransform, self._library.BaseCompose
        known = {key: v for key, v in vars(self._library).items() if isinstance(v, type) and issubclass(v, kinds)}
        if name not in known:
            raise DetlabError(f"{KEY}: unknown transform '{name}'. {suggest(name, known)}")
        arguments = dict(given or {})
        if isinstance(arguments.get("transforms"), list):
            arguments["transforms"] = [self._build(inner) for inner in arguments["transforms"]]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*not valid for transform")  # or a misspelt argument is ignored
                return known[name](**arguments)
        except (TypeError, ValueError, UserWarning) as error:
            raise DetlabError(f"{KEY}: {name}: {error}") from error

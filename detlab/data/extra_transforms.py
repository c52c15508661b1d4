"""A pipeline of albumentations transforms from the settings, applied to source images and their boxes."""

import copy
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detlab.data.images import fit_image
from detlab.data.pool import Sample
from detlab.utils.errors import DetlabError, suggest

KEY = "augment.albumentations"


class ExtraTransforms:
    """From items such as `{Blur: {p: 0.1}}` or `{OneOf: {transforms: [{Blur: {}}, {CLAHE: {}}]}}`."""

    def __init__(self, items: Sequence[Mapping[str, Any]]) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or the import asks the network for a newer release
        import albumentations

        self._library = albumentations
        boxes = albumentations.BboxParams("pascal_voc", ["labels"], clip=True, filter_invalid_bboxes=True)
        transforms = [self._build(item) for item in items]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Got processor for bboxes")
            self._pipeline = albumentations.Compose(transforms, bbox_params=boxes)
        self._own = threading.local()  # a pipeline holds its random state, so each thread needs a copy

    def __call__(self, sample: Sample, size: int, seed: int) -> Sample:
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
        fitted = fit_image(image, size)
        scale = np.tile(np.divide(fitted.shape[1::-1], image.shape[1::-1]), 2)
        return Sample(fitted, np.reshape(result["bboxes"], (-1, 4)) * scale, np.asarray(result["labels"], np.int64))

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

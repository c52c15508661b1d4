from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

from detlab.data.dataset import Dataset
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator, match_classes
from detlab.utils.errors import DetlabError


class WhiteFinder:
    """A network that reports the white rectangle of each image, as its second class."""

    classes, class_names, imgsz, nms_free, device = 2, ("other", "White_Thing"), None, False, torch.device("cpu")
    tile = None

    def padded_size(self, width, height):
        return -(-width // 32) * 32, -(-height // 32) * 32

    def __call__(self, images):
        places = [(image[0] > 0.5).nonzero().flip(1) for image in images]
        boxes = torch.stack([torch.cat([xy.amin(0), xy.amax(0) + 1]) for xy in places]).float()
        return boxes[:, None], torch.tensor([0.2, 0.9]).expand(len(images), 1, 2)


@pytest.fixture
def dataset(tmp_path):
    sizes = np.array([[400, 130], [90, 300], [400, 128], [64, 64], [333, 500]])
    boxes = np.hstack([sizes // 5, sizes * 9 // 10])
    for index, ((width, height), (left, top, right, bottom)) in enumerate(zip(sizes, boxes, strict=True)):
        image = np.zeros((height, width, 3), np.uint8)
        image[top:bottom, left:right] = 255
        cv2.imwrite(str(tmp_path / f"{index}.png"), image)
    files, columns = tuple(f"{i}.png" for i in range(5)), (np.zeros(5, int), np.full(5, 1e4), np.zeros(5, bool))
    names = ("white thing", "unseen")
    return Dataset(names, (7, 3), True, tmp_path, files, (9, 8, 7, 6, 5), sizes, np.arange(6), boxes * 1.0, *columns)


@pytest.mark.parametrize("batch", [1, 4])
def test_boxes_come_back_in_original_pixels_under_the_datas_classes(dataset, batch):
    validator = Validator(dataset, 320)
    found = validator.detections(WhiteFinder(), batch)
    assert found.images.tolist() == [0, 1, 2, 3, 4] and not found.labels.any()
    assert found.boxes == pytest.approx(validator.truth.boxes, abs=1.2)
    assert score(validator.truth, found).metrics["AP"] == pytest.approx(1)


def test_post_processing_has_room_for_the_most_crowded_image(dataset):
    columns = {name: getattr(dataset, name)[[0] * 900] for name in ("boxes", "labels", "areas", "crowd")}
    crowded = replace(dataset, offsets=np.array([0, 900, 900, 900, 900, 900]), **columns)
    assert Validator(crowded, 320).thresholds.max_detections >= 900


def test_classes_meet_by_name_or_else_by_number(dataset):
    def match(names, classes=2, named=True):
        network = SimpleNamespace(class_names=names, classes=classes)
        return match_classes(network, replace(dataset, named=named)).tolist()

    assert match(("unseen", "white thing")) == [1, 0]
    assert match(None) == [0, 1]
    assert match(("a", "b", "c"), 3, named=False) == [0, 1, -1]
    with pytest.raises(DetlabError, match="share no name"):
        match(("cat", "dog"))
    with pytest.raises(DetlabError, match="no names to match"):
        match(None, 80)

import cv2
import numpy as np
import pytest
import torch

from detlab.data.tiles import Pyramid
from detlab.evaluation.inference import Picture, detect
from detlab.evaluation.postprocess import Found, Thresholds, merge_tiles
from detlab.utils.errors import DetlabError


class BlobFinder:
    """A network that reports each white blob of an image, also one that the image's edge cuts."""

    classes, class_names, imgsz, tile, nms_free, device = 1, None, 128, 128, True, torch.device("cpu")

    def padded_size(self, width, height):
        return width + -width % 32, height + -height % 32

    def __call__(self, images):
        boxes, scores = torch.zeros(len(images), 99, 4), torch.zeros(len(images), 99, 1)
        for row, image in enumerate(images):
            blobs = torch.from_numpy(cv2.connectedComponentsWithStats((image[0] > 0.5).byte().numpy())[2][1:])
            boxes[row, : len(blobs)] = torch.cat([blobs[:, :2], blobs[:, :2] + blobs[:, 2:4]], dim=1)
            scores[row, : len(blobs), 0] = 1 - 1 / (1 + blobs[:, 4])
        return boxes, scores


def scene(width, height):
    """Small boxes at all distances from the tiles' edges and in the corners, and two that no finest tile holds."""
    boxes = [(x, 20 + x % 90, x + 7, 27 + x % 90) for x in range(10, width - 10, 23)]
    boxes += [(0, 0, 6, 6), (width - 6, height - 6, width, height)]
    boxes += [(30, 150, 170, 230), (200, 160, width - 30, 390)] if height > 400 else []
    pixels = np.zeros((height, width, 3), np.uint8)
    for left, top, right, bottom in boxes:
        pixels[top:bottom, left:right] = 255
    return Picture(pixels, (width, height)), np.array(sorted(boxes))


@pytest.mark.parametrize(("batch", "count"), [(1, 4), (5, 4), (3, None)])
def test_every_object_is_found_once_and_whole(batch, count):
    scenes, errors = [scene(900, 410), None, scene(128, 128), scene(333, 140)], []

    def read(job):
        if not scenes[job]:
            raise DetlabError("unreadable")
        return scenes[job][0]

    options = {"count": count, "imgsz": 128, "batch": batch, "workers": 2, "on_error": errors.append}
    results = list(detect(BlobFinder(), range(4), read, Thresholds(), **options))
    assert [job for job, _, _ in results] == [0, 2, 3] and len(errors) == 1
    for job, size, found in results:
        picture, expected = scenes[job]
        boxes = np.array(sorted(found.boxes.tolist()))
        assert size == picture.original_size and boxes.shape == expected.shape
        lengths = (expected[:, 2:] - expected[:, :2]).max(axis=1, keepdims=True)
        assert (abs(boxes - expected) <= 0.03 * lengths).all()


@pytest.mark.parametrize(
    ("options", "scores"),
    [({}, [0.9, 0.8, 0.6]), ({"agnostic_nms": True}, [0.9, 0.8]), ({"max_detections": 1}, [0.9])],
)
def test_a_box_suppresses_only_those_of_other_tiles(options, scores):
    pyramid, box = Pyramid(150, 100, 100), np.array([60.0, 10, 70, 20])
    first = Found(np.array([box, box + 1]), np.array([0.9, 0.8]), np.array([0, 0]))
    second = Found(np.array([box, box]) - (50, 0, 50, 0), np.array([0.7, 0.6]), np.array([0, 1]))
    nothing = Found(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
    assert merge_tiles(pyramid, [first, second, nothing], Thresholds(**options)).scores.tolist() == scores
    assert merge_tiles(pyramid, [nothing] * 3, Thresholds()).boxes.shape == (0, 4)

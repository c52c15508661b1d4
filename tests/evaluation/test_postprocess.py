import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detlab.evaluation.postprocess import Thresholds, select
from detlab.models.accelerated import above


def greedy(boxes, scores, conf, iou, most):
    """NMS as it is defined, over every pair of an anchor and a class."""
    pairs = [(a, c) for a, c in np.ndindex(scores.shape) if scores[a, c] > conf]
    kept = []
    for anchor, label in sorted(pairs, key=lambda pair: -scores[pair]):
        box, rivals = boxes[anchor], boxes[[a for a, c in kept if c == label]]
        shared = (np.minimum(box[2:], rivals[:, 2:]) - np.maximum(box[:2], rivals[:, :2])).clip(min=0).prod(axis=1)
        union = (box[2:] - box[:2]).prod() + (rivals[:, 2:] - rivals[:, :2]).prod(axis=1) - shared
        if (shared / union <= iou).all():
            kept.append((anchor, label))
    return kept[:most]


@given(st.integers(0, 10**6), st.sampled_from([0.2, 0.7]), st.sampled_from([1, 7, None]), st.sampled_from([0, 0.5, 1]))
def test_it_equals_plain_greedy_nms(seed, iou, most, conf):
    random = np.random.default_rng(seed)
    corners = random.uniform(-10, 15, (2, 60, 2))
    boxes = np.concatenate([corners, corners + random.uniform(20, 40, corners.shape)], axis=-1)
    scores = random.integers(0, 30, (2, 60, 3)) / 30  # with ties
    thresholds = Thresholds(conf=conf, iou=iou, max_detections=most)
    candidates = above(torch.tensor(boxes), torch.tensor(scores), conf)
    for image, found in enumerate(select(candidates, 2, thresholds, suppress=True)):
        expected = greedy(boxes[image], scores[image], conf, iou, most)
        assert found.labels.tolist() == [label for _, label in expected]
        assert found.boxes.tolist() == [boxes[image, anchor].tolist() for anchor, _ in expected]


def test_without_nms_equal_boxes_stay_and_non_finite_ones_go():
    boxes = torch.tensor([[[0, 0, 9, 9], [0, 0, 9, 9], [0, 0, torch.nan, 9]]])
    scores = torch.tensor([[[0.5, 0.6], [0.7, 0.0], [0.9, 0.9]]])
    thresholds = Thresholds(multi_label=False)
    (found,) = select(above(boxes, scores, thresholds.conf), 1, thresholds, suppress=False)
    assert found.scores == pytest.approx([0.7, 0.6]) and found.labels.tolist() == [0, 1]

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detlab.models.blocks.registry import Feature
from detlab.models.heads.anchor_based import AnchorDetect
from detlab.models.heads.anchor_free import Detect
from detlab.models.heads.anchors import recall
from detlab.models.sites import Site

LEVELS = [Feature(4, 8, "fine"), Feature(4, 32, "coarse")]
ANCHORS = [[(20, 20), (40, 60)], [(120, 120), (250, 200)]]
HEADS = {
    "bins": lambda: Detect(LEVELS, 3, activation=Site),
    "end to end": lambda: Detect(LEVELS, 3, bins=1, end_to_end=True, activation=Site),
    "anchors": lambda: AnchorDetect(LEVELS, 3, ANCHORS),
}


def blank_features():
    return [torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 2, 2)]


def new_head(kind):
    head = HEADS[kind]().eval()
    head.reset_parameters()
    return head


@pytest.mark.parametrize("kind", HEADS)
def test_priors_follow_the_class_frequencies_on_each_level(kind):
    head = new_head(kind)
    sizes = np.repeat([[40.0, 60], [40, 60], [240, 180]], [900, 100, 200], axis=0)
    head.adapt(sizes, np.repeat([0, 1, 2], [900, 100, 200]), images=400, imgsz=320, priors=True)
    boxes, scores = (dense[0].detach() for dense in head.decode(head(blank_features())))
    assert scores[0, 0] / scores[0, 1] == pytest.approx(9, rel=0.01)
    assert (scores[0].argmin(), scores[-1].argmax()) == (2, 2)
    if kind != "anchors":
        assert (boxes[0, 2:] - boxes[0, :2]).tolist() == pytest.approx([40, 60], rel=0.1)
        assert (boxes[-1, 2:] - boxes[-1, :2]).tolist() == pytest.approx([240, 180], rel=0.1)


@pytest.mark.parametrize("kind", HEADS)
def test_without_priors_a_head_that_suits_the_data_is_unchanged(kind):
    head = new_head(kind)
    before = {name: tensor.clone() for name, tensor in head.state_dict().items()}
    head.adapt(np.array([[30.0, 30]]), np.array([0]), images=1, imgsz=320, priors=False)
    torch.testing.assert_close(head.state_dict(), before)


@given(st.sampled_from(list(HEADS)), st.lists(st.tuples(st.floats(0, 5000), st.floats(0, 5000)), max_size=30))
def test_any_boxes_leave_finite_outputs(kind, sizes):
    head = new_head(kind)
    head.adapt(np.array(sizes).reshape(-1, 2), np.zeros(len(sizes), int), images=1, imgsz=64, priors=True)
    boxes, scores = head.decode(head(blank_features()))
    assert boxes.isfinite().all()
    assert ((scores > 0) & (scores < 1)).all()


@pytest.mark.parametrize("anchors", [ANCHORS, 2])
def test_anchors_are_fitted_to_boxes_that_match_none(anchors):
    head, shapes = AnchorDetect(LEVELS, 1, anchors), np.array([[3.0, 3], [4, 60], [300, 8], [600, 40]])
    sizes = np.repeat(shapes, 50, axis=0) * np.random.default_rng(0).uniform(0.9, 1.1, (200, 2))
    head.adapt(sizes, np.zeros(200, int), images=10, imgsz=640, priors=False)
    fitted = head.anchors.numpy() * np.array(head.strides)[:, None, None]
    assert recall(sizes, fitted) == 1
    np.testing.assert_allclose(fitted.reshape(-1, 2), shapes, rtol=0.05)


def test_the_one_to_one_branch_starts_as_a_copy_and_does_not_train_the_neck():
    head, features = new_head("end to end"), [torch.randn_like(x).requires_grad_() for x in blank_features()]
    predictions = head(features)
    torch.testing.assert_close(predictions.one_to_one, predictions.one_to_many)
    head.decode(predictions)[1].sum().backward()
    assert head.nms_free
    assert features[0].grad is None
    assert [output.bias.grad is not None for output in head.outputs()] == [False] * 6 + [True] * 2
    assert head.class_branches() == [head.cv3, head.one2one_cv3]


@pytest.mark.parametrize("kind", HEADS)
def test_geometry_is_exact_under_autocast(kind):
    head = new_head(kind)
    with torch.autocast("cpu", torch.bfloat16):
        boxes = head.decode(head([torch.zeros(1, 4, 1, 400), torch.zeros(1, 4, 1, 100)]))[0]
    assert boxes.dtype == torch.float32
    lefts = boxes[0, :: 2 if kind == "anchors" else 1, 0][:400]
    torch.testing.assert_close(lefts.diff(), torch.full((399,), 8.0), atol=1e-3, rtol=0)

"""The shipped box and class losses, against torchvision's and against their papers' formulas."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from detlab.models.losses.registry import BoxLoss, chosen_loss
from detlab.utils.errors import DetlabError

BOX = st.tuples(*[st.integers(0, 40)] * 2, *[st.integers(1, 40)] * 2).map(lambda b: (*b[:2], b[0] + b[2], b[1] + b[3]))
LOGITS, TARGETS = torch.cartesian_prod(torch.linspace(-12, 12, 25), torch.tensor([0, 0.05, 0.5, 1])).T


def published_siou(a, b):
    dx, dy = abs(a[0] + a[2] - b[0] - b[2]) / 2, abs(a[1] + a[3] - b[1] - b[3]) / 2
    angle = 1 - 2 * math.sin(math.asin(min(dx, dy) / (math.hypot(dx, dy) or 1)) - math.pi / 4) ** 2
    costs = 0
    for axis, shift in enumerate((dx, dy)):
        hull = max(a[axis + 2], b[axis + 2]) - min(a[axis], b[axis])
        one, other = a[axis + 2] - a[axis], b[axis + 2] - b[axis]
        costs += 1 - math.exp(-(2 - angle) * (shift / hull) ** 2)
        costs += (1 - math.exp(-abs(one - other) / max(one, other))) ** 4
    return 1 - ops.box_iou(torch.tensor([a]), torch.tensor([b])).item() + costs / 2


@given(BOX, BOX)
def test_box_losses_equal_torchvisions_and_the_papers(one, other):
    pair = torch.tensor([one]).float(), torch.tensor([other]).float()
    theirs = {"ciou": ops.complete_box_iou_loss, "giou": ops.generalized_box_iou_loss}
    expected = {name: loss(*pair).item() for name, loss in (theirs | {"diou": ops.distance_box_iou_loss}).items()}
    expected["siou"] = published_siou(one, other)
    assert {name: chosen_loss(name, 2)(*pair).item() for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("text", "gamma", "alpha"), [("focal", 2, 0.25), ("Focal(0.5, alpha=0.6)", 0.5, 0.6)])
def test_the_focal_loss_equals_torchvisions(text, gamma, alpha):
    expected = ops.sigmoid_focal_loss(LOGITS, TARGETS, alpha, gamma)
    torch.testing.assert_close(chosen_loss(text, 2)(LOGITS, TARGETS), expected)


def test_the_varifocal_loss_equals_its_papers_formula():
    p, q = LOGITS.double().sigmoid(), TARGETS.double()
    expected = torch.where(q > 0, -q * (q * p.log() + (1 - q) * (1 - p).log()), -0.75 * p**2 * (1 - p).log())
    torch.testing.assert_close(chosen_loss("varifocal", 2)(LOGITS, TARGETS), expected.float())


@pytest.mark.parametrize("text", ["focal(0.5)", "varifocal(0.5)"])
def test_saturated_logits_have_finite_gradients(text):
    logits = torch.tensor([-200.0, -200, 200, 200], requires_grad=True)
    chosen_loss(text, 2)(logits, torch.tensor([0.0, 1, 0, 1])).sum().backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize("name", ["giou", "diou", "siou"])
def test_equal_flat_and_inverted_boxes_have_finite_gradients(name):
    predicted = torch.tensor([[1.0, 1, 3, 3], [2, 2, 2, 2], [3, 3, 1, 1]], requires_grad=True)
    losses = BoxLoss(name)(predicted, torch.tensor([1.0, 1, 3, 3]), torch.ones(3, dtype=torch.bool))
    losses.sum().backward()
    assert losses[0] < 1e-6 and (losses[1:] >= 1).all() and predicted.grad.isfinite().all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gioo", "Did you mean 'giou'"),
        ("", "Cannot read the loss"),
        ("focal(gama=1)", "Did you mean 'gamma'"),
        ("focal(-1)", "gamma is -1"),
        ("focal(1", "Cannot read the loss"),
        ("focal(print(1))", "Cannot read the loss"),
    ],
)
def test_a_faulty_choice_is_explained(text, message):
    with pytest.raises(DetlabError, match=message):
        chosen_loss(text, 2)

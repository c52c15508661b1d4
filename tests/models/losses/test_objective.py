"""What holds for the loss of every head."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import detlab
from detlab.cfg.loss import Loss
from detlab.models.catalogue import build_model
from detlab.models.detector import Detector
from detlab.models.losses.anchor_free import distribution_focal_loss
from detlab.models.losses.registry import bce, ciou
from detlab.models.losses.targets import Targets
from detlab.models.spec import resolve
from detlab.training.objective import DetectionObjective

HEADS = {
    "anchor-free": {"block": "Detect", "bins": 8},
    "end-to-end": {"block": "Detect", "bins": 1, "depthwise": True, "end_to_end": True},
    "anchor-based": {"block": "AnchorDetect", "anchors": [[[12, 12], [16, 28]], [[30, 30], [50, 40]]]},
}
ROWS = torch.tensor([[0, 1, 4, 6, 24, 30], [1, 0, 20, 10, 60, 50], [1, 2, 40, 44, 52, 58.0]])
IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
every_head = pytest.mark.parametrize("kind", HEADS)
CHOICES = [{}, {"box_loss": "giou", "class_loss": "focal"}, {"box_loss": "siou", "class_loss": "varifocal"}]
every_choice = pytest.mark.parametrize("choices", [*CHOICES, {"box_loss": "diou"}], ids=str)


def objective_of(kind, **choices):
    backbone = [{"block": "Conv", "out": 16, "kernel": kernel, "stride": stride} for kernel, stride in [(8, 8), (3, 2)]]
    document = {"classes": 3, "backbone": backbone, "head": HEADS[kind] | {"from": [0, 1]}}
    return DetectionObjective(Detector(resolve(document, kind)), Loss(**choices))


def terms_of(objective, rows, images=IMAGES):
    return objective(images, Targets.from_rows(rows), images.new_zeros(()))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.seen.append((str(operation), [a.shape for a in arguments if isinstance(a, torch.Tensor)]))
        return operation(*arguments, **(keywords or {}))


@every_head
@every_choice
def test_it_runs_on_the_meta_device(kind, choices):
    objective = objective_of(kind)
    objective = DetectionObjective(objective.model.to("meta"), Loss(**choices))
    terms = terms_of(objective, ROWS.to("meta"), IMAGES.to("meta"))
    terms.sum().backward()
    assert terms.shape == (len(objective.terms),)
    assert all(parameter.grad is not None for parameter in objective.model.parameters())


@every_head
@every_choice
def test_the_operations_do_not_depend_on_the_boxes_and_take_nothing_from_python(kind, choices):
    objective, traces = objective_of(kind, **choices), []
    for rows in (ROWS, torch.zeros_like(ROWS)):
        with Operations() as operations:
            terms_of(objective, rows)
        traces.append(operations.seen)
    assert traces[0] == traces[1]
    assert not [name for name, _ in traces[0] if "lift_fresh" in name or "local_scalar" in name]


@every_head
def test_padding_changes_nothing(kind):
    objective = objective_of(kind)
    torch.testing.assert_close(terms_of(objective, torch.cat([ROWS, torch.zeros(5, 6)])), terms_of(objective, ROWS))


@every_head
def test_a_users_copies_of_the_default_losses_give_the_same_even_if_padding_makes_them_nan(kind):
    detlab.register_loss("fragile")(lambda a, b: ciou(a, b) + 0 * (a[:, 2] / (b[:, 2] - b[:, 0])))
    detlab.register_loss("dense")(lambda logits, targets: bce(logits, targets))
    found = []
    for objective in (objective_of(kind), objective_of(kind, box_loss="fragile", class_loss="dense")):
        terms = terms_of(objective, torch.cat([ROWS, torch.zeros(2, 6)]))
        found.append([terms, *torch.autograd.grad(terms.sum(), list(objective.model.parameters()))])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@every_head
def test_it_is_fp32_under_autocast(kind):
    objective = objective_of(kind)
    with torch.autocast("cpu", torch.bfloat16):
        terms = terms_of(objective, ROWS)
    torch.testing.assert_close(terms, terms_of(objective, ROWS), rtol=0.05, atol=0)


@every_head
@pytest.mark.slow
def test_minimising_it_finds_the_boxes(kind):
    objective = objective_of(kind)
    model, optimiser = objective.model, torch.optim.Adam(objective.model.parameters(), betas=(0.8, 0.95))
    for step in range(120):
        optimiser.param_groups[0]["lr"] = 0.03 * (1 - step / 120)
        optimiser.zero_grad()
        terms_of(objective, ROWS).sum().backward()
        optimiser.step()
    boxes, scores = model.decode(model(IMAGES))
    for image, label, *box in ROWS.tolist():
        assert boxes[int(image), scores[int(image), :, int(label)].argmax()].tolist() == pytest.approx(box, abs=3)


SIDE = st.tuples(st.floats(0, 64, width=32), st.floats(0, 64, width=32)).map(sorted)


@given(
    st.sampled_from(list(HEADS)),
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), SIDE, SIDE), min_size=1, max_size=6),
)
def test_any_boxes_give_finite_gradients(kind, boxes):
    objective = objective_of(kind)
    terms = terms_of(objective, torch.tensor([[image, label, x[0], y[0], x[1], y[1]] for image, label, x, y in boxes]))
    terms.sum().backward()
    assert (terms >= 0).all()
    assert all(parameter.grad.isfinite().all() for parameter in objective.model.parameters())


def test_the_anchor_based_loss_equals_its_definition_written_as_loops():
    from torchvision.ops import complete_box_iou

    objective, bce = objective_of("anchor-based"), torch.nn.functional.binary_cross_entropy_with_logits
    head, rows = objective.model.head, torch.cat([ROWS, torch.tensor([[0, 2, 0, 0, 7, 6], [0, 0, 5, 7, 25, 31]])])
    logits, expected = objective.model(IMAGES).logits.detach().split([64, 16], dim=1), torch.zeros(3)
    for level, anchors, stride, balance in zip(logits, head.anchors, head.strides, (4, 1), strict=True):
        side, matches = 64 // int(stride), []
        level, present = level.unflatten(1, (side, side)), torch.zeros(2, side, side, 2)
        for row in rows:
            image, label, truth = int(row[0]), int(row[1]), row[2:] / stride
            (x, y), size = ((truth[:2] + truth[2:]) / 2).tolist(), truth[2:] - truth[:2]
            cells = {
                (math.floor(x + dx), math.floor(y + dy))
                for dx, dy in [(0, 0), (0.499, 0), (-0.499, 0), (0, 0.499), (0, -0.499)]
            }
            for column, line in (cell for cell in cells if 0 <= min(cell) <= max(cell) < side):
                for index in (i for i, anchor in enumerate(anchors) if (size / anchor).log().abs().max() < math.log(4)):
                    output = level[image, line, column, index]
                    centre = 2 * output[:2].sigmoid() - 0.5 + torch.tensor([column, line])
                    half = (2 * output[2:4].sigmoid()) ** 2 * anchors[index] / 2
                    overlap = complete_box_iou(torch.cat([centre - half, centre + half])[None], truth[None]).item()
                    present[image, line, column, index].clamp_(min=overlap)
                    matches.append([1 - overlap, bce(output[5:], torch.eye(3)[label]).item()])
        expected += torch.cat([torch.tensor(matches).mean(dim=0), balance * bce(level[..., 4], present)[None]])
    gains = torch.tensor([0.05, 0.5 * 3 / 80, (64 / 640) ** 2]) * 3 / 2
    torch.testing.assert_close(terms_of(objective, rows), expected * gains, rtol=1e-4, atol=0)


def test_a_distance_is_shared_between_its_two_bins_and_ends_just_short_of_the_last():
    chances = torch.tensor([0.1, 0.2, 0.3, 0.4])
    shares = torch.tensor([[1, 0, 0, 0], [0, 0.75, 0.25, 0], [0, 0, 0.5, 0.5], [0, 0, 0.01, 0.99]])
    losses = distribution_focal_loss(chances.log(), torch.tensor([-1, 1.25, 2.5, 9]))
    torch.testing.assert_close(losses, -shares @ chances.log())


def test_objectness_counts_most_at_the_finest_of_three_levels():
    assert build_model("yolov5n").head.loss(Loss()).balance == [4, 1, 0.4]

"""The anchor-free and end-to-end losses against the installed peer's, on the same predictions."""

import pytest
import torch

from detlab.cfg.loader import load_settings
from detlab.models.catalogue import build_model
from detlab.models.heads.base import cell_centres
from detlab.models.heads.predictions import DualPredictions, Predictions
from detlab.models.losses.targets import Targets

BATCH, CLASSES, HEIGHT, WIDTH, EPOCHS = 3, 5, 96, 160, 11


@pytest.fixture(scope="module", params=["yolov8n", "yolov10n", "yolo26n"])
def pair(request):
    """Our head, and the peer's model."""
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    from ultralytics.cfg import get_cfg

    peer = tasks.DetectionModel(f"{request.param}.yaml", nc=CLASSES, verbose=False)
    peer.args = get_cfg(overrides={"epochs": EPOCHS})
    return build_model(request.param, nc=CLASSES).head, peer


def random_targets(count):
    """Overlapping boxes of 4 to 60 pixels a side, in all images but the last."""
    sides = 4 + 56 * torch.rand(count, 2)
    corners = torch.rand(count, 2) * (torch.tensor([WIDTH, HEIGHT]) - sides)
    images = torch.randint(BATCH - 1, (count,)).sort().values
    return Targets(images, torch.randint(CLASSES, (count,)), torch.cat([corners, corners + sides], dim=1))


def random_branch(head, features):
    """Our predictions, and the same tensors as the peer lays them out."""
    centres, strides = cell_centres(features, head.strides)
    boxes = torch.rand(BATCH, len(centres), 4, head.bins)
    boxes = boxes + 0.7 if head.bins == 1 else 2 * boxes - 1.2 * (torch.arange(head.bins) - 1).abs()
    boxes, classes = boxes.requires_grad_(), (torch.randn(BATCH, len(centres), CLASSES) - 1).requires_grad_()
    theirs = {"boxes": boxes.flatten(2).mT, "scores": classes.mT, "feats": features}
    return Predictions(boxes, classes, centres, strides), theirs


@pytest.mark.parametrize(("seed", "count", "epoch"), [(0, 0, 0), (1, 1, 0), (2, 8, 3), (3, 30, 7), (4, 60, 10)])
def test_values_and_gradients_equal_the_peers(pair, seed, count, epoch):
    head, peer = pair
    torch.manual_seed(seed)
    targets = random_targets(count)
    features = [torch.empty(BATCH, 1, int(HEIGHT / stride), int(WIDTH / stride)) for stride in head.strides]
    ours, theirs = zip(*(random_branch(head, features) for _ in range(1 + head.end_to_end)), strict=True)
    leaves = [tensor for branch in ours for tensor in branch[:2]]

    padded = Targets(*(torch.cat([column, column.new_zeros(3, *column.shape[1:])]) for column in targets))
    predictions = DualPredictions(*ours) if head.end_to_end else ours[0]
    published = load_settings({"data": ".", "recipe": "reference"}).loss
    our_terms = head.loss(published)(predictions, padded, torch.tensor(epoch / (EPOCHS - 1))) * BATCH

    criterion = peer.init_criterion()
    for _ in range(epoch * head.end_to_end):
        criterion.update()
    corners = targets.boxes.view(-1, 2, 2) / torch.tensor([WIDTH, HEIGHT])
    boxes = torch.cat([corners.mean(dim=1), corners[:, 1] - corners[:, 0]], dim=1)
    batch = {"batch_idx": targets.images.float(), "cls": targets.labels[:, None].float(), "bboxes": boxes}
    their_terms = criterion({"one2many": theirs[0], "one2one": theirs[1]} if head.end_to_end else theirs[0], batch)[0]

    torch.testing.assert_close(our_terms, their_terms, rtol=1e-4, atol=1e-6)
    gradients = (torch.autograd.grad(terms.sum(), leaves, materialize_grads=True) for terms in (our_terms, their_terms))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)

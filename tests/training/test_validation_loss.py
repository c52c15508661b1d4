import pytest
import torch

import detlab
from detlab.cfg.loss import Loss
from detlab.data.dataset import spread_sample
from detlab.data.readers import read_data
from detlab.training.validation_loss import image_losses, validation_loss


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n", "yolov5n", "yolo26n"])
def test_each_image_counts_once_with_the_loss_that_it_has_alone(name, shapes, monkeypatch):
    model, images = detlab.build_model(name, nc=3).train(), spread_sample(read_data(shapes).splits["train"], 10)
    given = model, images, Loss(), 64, torch.device("cpu")
    batched = image_losses(*given)
    monkeypatch.setattr("detlab.training.validation_loss.BATCH", 1)
    assert sorted(batched) == pytest.approx(sorted(image_losses(*given)), rel=1e-3)
    assert validation_loss(*given, most=5) == validation_loss(model, spread_sample(images, 5), *given[2:]) > 0
    assert model.training

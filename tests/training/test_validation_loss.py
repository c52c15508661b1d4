import pytest
import torch

import detlab
from detlab.cfg.loss import Loss
from detlab.data.dataset import spread_sample
from detlab.data.readers import read_data
from detlab.training.validation_loss import image_losses


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8n", "yolov5n", "yolo26n"])
def test_the_losses_depend_on_the_images_alone(name, shapes):
    model, images = detlab.build_model(name, nc=3).train(), spread_sample(read_data(shapes).splits["train"], 10)
    rest = Loss(), 64, torch.device("cpu")
    losses = image_losses(model, images, *rest, most=5)
    assert losses == image_losses(model, spread_sample(images, 5), *rest)
    assert len(set(losses)) == 5 and min(losses) > 0
    assert model.training

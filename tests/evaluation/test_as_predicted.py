import numpy as np
import pytest
import torch

import detlab
from detlab.api.networks import open_network
from detlab.data.readers import read_data
from detlab.evaluation.validator import Validator
from detlab.models.accelerated import AcceleratedDetector, Candidates
from detlab.models.weights import save_weights


@pytest.mark.parametrize("tile", [None, 48])
def test_predict_keeps_the_boxes_that_the_operating_point_counted(tiny, shapes, tmp_path, monkeypatch, tile):
    def random_boxes(_, images, conf):
        """Boxes that overlap much, with several likely classes each."""
        draws = torch.rand(40, 7, generator=torch.Generator().manual_seed(0))
        boxes, scores = 10 * draws[:, :4] + torch.tensor([10, 10, 30, 30]), draws[:, 4:]
        owners = torch.arange(len(images)).repeat_interleave(40)
        return Candidates(owners, boxes.repeat(len(images), 1), scores.repeat(len(images), 1))

    model = detlab.build_model(tiny["model"], nc=3)
    model.imgsz, model.tile = 64, tile
    save_weights(weights := tmp_path / "weights.safetensors", model)
    monkeypatch.setattr(AcceleratedDetector, "candidates", random_boxes)
    dataset = read_data(shapes, ("val",)).splits["val"]
    found = Validator(dataset, 64).detections(open_network(weights, "cpu"))
    predictions = detlab.predict(weights, dataset.paths(), conf=0.001, device="cpu", amp="off").predictions
    scores = np.concatenate([each.scores for each in predictions])
    assert found.predicted.scores == pytest.approx(scores, abs=1e-7) and len(found) > len(scores) > 0
    assert found.predicted.labels.tolist() == np.concatenate([each.labels for each in predictions]).tolist()

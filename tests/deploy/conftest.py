import pytest
import torch
import torch.nn.functional as F

import detlab
import detlab.deploy  # turns ONNX Runtime's telemetry off before a test imports it
from detlab.data.readers import read_data


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """The weights of a tiny model that has learnt to find the shapes."""
    options = tiny | {"epochs": 60, "amp": "off", "progressive": [], "val_every": 1000}
    result = detlab.train(**options, augment={"mosaic": 0, "hue": 0, "scale": 0.2}, out=tmp_path_factory.mktemp("run"))
    assert result.metrics["AP50"] > 0.1
    return result.weights


@pytest.fixture(scope="session")
def val_images(shapes):
    dataset = read_data(shapes, ("val",)).splits["val"]
    return [dataset.path(image) for image in range(len(dataset))]


@pytest.fixture(scope="session")
def lively():
    """Builds an untrained model whose outputs follow its input. Under BatchNorm's first statistics they hardly do."""

    @torch.no_grad()
    def build(name, bias=0.0, **options):
        model = detlab.build_model(name, nc=3, **options)
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(0.5)
                module.bias.fill_(bias)
        noise = torch.rand(3, 3, 96, 96, generator=torch.Generator().manual_seed(0))
        model(torch.cat([noise, F.interpolate(noise[..., :6, :6], 96, mode="bilinear")]))
        return model.eval()

    return build

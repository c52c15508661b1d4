import importlib.util
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

from detlab.utils.console import log


@pytest.fixture(scope="session")
def peer_file():
    """From a name such as `yolov8n-p2` to a path among the installed peer's model files, which may be of any scale."""
    package = importlib.util.find_spec("ultralytics")
    if package is None:
        pytest.skip("Ultralytics is not installed")
    folder = Path(package.origin).parent / "cfg" / "models"

    def find(name):
        version = name.removeprefix("yolo").split("-")[0].rstrip("nsmblxtce")
        return folder / version / f"{name}.yaml"

    return find


@pytest.fixture
def write_model(tmp_path):
    """Writes a document, or text, as a model file."""

    def write(content, name="model.yaml"):
        (tmp_path / name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))
        return tmp_path / name

    return write


@pytest.fixture
def small():
    """A whole detector that builds in milliseconds, with 14 sites."""
    return {
        "classes": 3,
        "backbone": [
            {"block": "Conv", "out": 8, "kernel": 3, "stride": 2, "name": "stem"},
            {"block": "C2f", "out": 8, "name": "fine"},
        ],
        "neck": [{"block": "Conv", "out": 16, "kernel": 3, "stride": 2, "name": "coarse"}],
        "head": {"block": "Detect", "from": ["fine", "coarse"], "bins": 4},
    }


@pytest.fixture(scope="session")
def settle():
    """Gives a network the BatchNorm statistics of some images, and uneven gains, so that every layer counts."""

    @torch.no_grad()
    def run(model, side=64):
        generator = torch.Generator().manual_seed(0)
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.uniform_(0.2, 0.6, generator=generator)
                module.bias.uniform_(0.0, 0.5, generator=generator)
        images = torch.rand(4, 3, side, 2 * side, generator=generator)
        model.train()(images)
        model.eval()
        return images[:2]

    return run


@pytest.fixture
def warned(monkeypatch):
    """The warnings that are logged."""
    messages = []
    monkeypatch.setattr(log, "warning", messages.append)
    return messages

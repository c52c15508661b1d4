import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from PIL import Image
from PIL.Image import open as open_image

settings.register_profile("detlab", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("detlab")

# The peers stay offline, and keep their settings out of the home folder.
peer_settings = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=peer_settings.name)
os.environ.update(ORT_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true")  # for tests that import these directly


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("DETLAB_TEST_DATA")
    if not folder:
        pytest.skip("DETLAB_TEST_DATA does not name a folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """The YAML of a generated dataset: 24 training and 8 validation images of 64 pixels. Copy it to change it."""
    from detlab.data.demo import write_shapes

    return write_shapes(tmp_path_factory.mktemp("shapes"), train=24, val=8, size=64)


@pytest.fixture(scope="session")
def tiny(shapes, tmp_path_factory):
    """Options of `detlab.train` for a run of six steps that takes a fraction of a second."""
    model = tmp_path_factory.mktemp("model") / "tiny.yaml"
    model.write_text(
        "backbone:\n"
        "  - {block: Conv, out: 16, kernel: 3, stride: 2}\n"
        "  - {block: Conv, out: 16, kernel: 3, stride: 2}\n"
        "  - {block: Conv, out: 32, kernel: 3, stride: 2}\n"
        "  - {block: C2f, out: 32, name: fine}\n"
        "neck:\n"
        "  - {block: Conv, out: 32, kernel: 3, stride: 2, name: coarse}\n"
        "head: {block: Detect, from: [fine, coarse], bins: 4}\n"
    )
    options = {"data": shapes, "model": str(model), "imgsz": 64, "batch": 8, "epochs": 2}
    return options | {"device": "cpu", "threads": 1, "plots": False}


@pytest.fixture(autouse=True)
def own_registries(monkeypatch):
    """What a test registers is forgotten afterwards."""
    import detlab.models.spec  # noqa: F401  (which registers the shipped blocks)
    from detlab.ablation.registrations import REGISTRIES

    for registry in REGISTRIES:
        for name in ("_factories", "_names"):
            monkeypatch.setattr(registry, name, dict(getattr(registry, name)))
    monkeypatch.setattr("detlab.models.plugins._loaded", [])


@pytest.fixture(autouse=True)
def own_pillow(monkeypatch):
    """Importing Ultralytics replaces Pillow's `open` for every test that follows."""
    monkeypatch.setattr(Image, "open", open_image)

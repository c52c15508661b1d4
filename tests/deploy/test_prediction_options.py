"""Choosing what `predict` reads and reports: globs, classes, agnostic NMS, the stored threshold and tiles."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import detlab
from detlab.cli.main import main
from detlab.data.images import read_image
from detlab.deploy.sources import find_items
from detlab.evaluation.postprocess import Thresholds, select
from detlab.evaluation.validator import chosen_classes
from detlab.models.accelerated import above
from detlab.models.weights import save_weights
from detlab.utils.errors import DetlabError

NETWORK = SimpleNamespace(classes=5, class_names=("person", "traffic light", "0", "nuts, bolts", "Person"))


def changed(weights, path, **attributes):
    model = detlab.load(weights)
    vars(model).update(attributes)
    save_weights(path, model)
    return path


@pytest.mark.parametrize(
    ("given", "numbers"),
    [
        (0, (0,)),
        ("0", (2,)),
        (np.array([3, 1]), (1, 3)),
        (["Person", "1"], (1, 4)),
        ("Traffic_light, person,", (0, 1)),
        ("nuts, bolts", (3,)),
    ],
)
def test_classes_are_chosen_by_name_or_number(given, numbers):
    assert chosen_classes(NETWORK, given) == numbers


@pytest.mark.parametrize(
    ("given", "message"),
    [("persn", "Did you mean"), (5, "from 0 to 4"), ([-1], "no class '-1'"), (True, "no class"), ([], "is empty")],
)
def test_a_class_that_the_model_lacks_is_refused(given, message):
    with pytest.raises(DetlabError, match=message):
        chosen_classes(NETWORK, given)


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, [0, 1]),
        ({"agnostic_nms": True}, [0]),
        ({"agnostic_nms": True, "classes": (1,), "max_detections": 1}, [1]),
        ({"classes": (2,)}, []),
    ],
)
def test_classes_are_filtered_before_nms_and_the_limit(options, labels):
    candidates = above(torch.tensor([[[0.0, 0, 9, 9]] * 2]), torch.tensor([[[0.9, 0, 0.5], [0, 0.8, 0]]]), 0.25)
    (found,) = select(candidates, 1, Thresholds(multi_label=False, **options), suppress=True)
    assert found.labels.tolist() == labels


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("*.png", ["a1", "a[1]"]),
        ("a[1].png", ["a[1]"]),
        ("a[0-9].png", ["a1"]),
        ("day [2]/*", ["b"]),
        ("**/b.*", ["day [2]/b"]),
        ("**", ["a1", "a[1]", "day [2]/b"]),
        ("d*", ["day [2]/b"]),
    ],
)
def test_globs(tmp_path, monkeypatch, source, names):
    (tmp_path / "day [2]").mkdir()
    for name in "a1.png", "a[1].png", "day [2]/b.jpg", "day [2]/b.txt":
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    assert [item.name for item in find_items(source)] == [item.name for item in find_items(tmp_path / source)] == names
    with pytest.raises(DetlabError, match="matches no image or video"):
        find_items("**/*.txt")


def test_the_command_takes_classes_a_glob_and_the_stored_threshold(trained, val_images, tmp_path, capsys):
    weights = changed(trained, tmp_path / "weights.safetensors", confidence=0.05)
    everything = detlab.predict(weights, val_images, conf=0.05).objects
    name, out = list(everything)[-1], tmp_path / "out"
    shutil.copytree(val_images[0].parent, tmp_path / "photos")
    command = ["predict", f"--weights={weights}", f"--source={tmp_path}/photos/*", f"--out={out}", "--conf", "auto"]
    assert main([*command, "--classes", name, "--no-pictures", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["objects"] == {name: everything[name]} != everything
    assert main([*command, "--classes", name, "--no-pictures", "--resume"]) == 0
    assert main([*command, "--classes", name, "--no-pictures", "--resume", "--agnostic-nms"]) == 2
    assert "was begun with agnostic_nms" in capsys.readouterr().err
    with pytest.raises(DetlabError, match="holds no confidence threshold"):
        detlab.Predictor(changed(trained, weights, confidence=None), conf="auto")


def test_tiled_weights_find_in_a_large_image_what_they_find_in_a_tile(trained, val_images, tmp_path):
    image, weights = read_image(val_images[0]), changed(trained, tmp_path / "tiled.safetensors", tile=64)
    large = np.pad(image, ((0, 200), (0, 300), (0, 0)), "edge")
    (alone,) = detlab.Predictor(trained, conf=0.03)(image)
    inner = alone.boxes[(alone.boxes[:, 2:] < 60).all(axis=1)][0]
    for predictor, tiled in (
        (detlab.Predictor(weights, conf=0.03), True),
        (detlab.Predictor(trained, conf=0.03, tile=64), True),
        (detlab.Predictor(weights, conf=0.03, tile=0), False),
    ):
        (found,) = predictor(large)
        assert found.size == (364, 264) and (abs(found.boxes - inner) < 0.1).all(axis=1).any() == tiled
    with pytest.raises(DetlabError, match="at least 32 pixels"):
        detlab.Predictor(weights, tile=5)


def test_an_exported_file_carries_the_threshold_that_it_is_given(trained, tmp_path, capsys):
    command = ["export", f"--weights={trained}", f"--out={tmp_path}/model.onnx", "--conf"]
    assert main([*command, "67"]) == 2 and not list(tmp_path.iterdir())
    assert main([*command, "0.67"]) == 0 and "threshold 0.67" in capsys.readouterr().out
    assert detlab.Predictor(tmp_path / "model.onnx", conf="auto").thresholds.conf == 0.67

"""Data that is unlike COCO's photographs. The defaults follow it, or the run says what is lost."""

import numpy as np
import pytest
import yaml
from PIL import Image

import detlab
from detlab.cfg.loader import load_settings
from detlab.data.inspection import inspect_data
from detlab.data.mirroring import why_not_to_flip
from detlab.data.readers import read_data
from detlab.training.plan import make_plan
from detlab.utils.errors import DetlabError, StoppedError

ROWS, COLUMNS = np.indices((24, 24))
ARROW, ELL, SQUARE = abs(ROWS - 11.5) * 2 <= COLUMNS, (COLUMNS < 8) | (ROWS > 16), ROWS >= 0


def write_marks(folder, marks, size=(64, 64), count=16, names=None):
    """Each image shows one of the boolean `marks`, whose place in that list is its class."""
    random, (width, height) = np.random.default_rng(0), size
    for split, images in ("train", count), ("val", 4):
        for kind in "images", "labels":
            (folder / kind / split).mkdir(parents=True)
        for index in range(images):
            (h, w), label = marks[index % len(marks)].shape, index % len(marks)
            x, y, image = random.integers(width - w), random.integers(height - h), random.normal(60, 8, (height, width))
            image[y : y + h, x : x + w] += 140 * marks[label]
            Image.fromarray(image.astype(np.uint8)).save(folder / f"images/{split}/{index}.png")
            row = f"{label} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}"
            (folder / f"labels/{split}/{index}.txt").write_text(row)
    (folder / "data.yaml").write_text(
        f"train: images/train\nval: images/val\nnames: {names or list('abcd'[: len(marks)])}"
    )
    return folder / "data.yaml"


@pytest.mark.parametrize(
    ("marks", "names", "flip"),
    [
        ([ARROW, ARROW[:, ::-1]], None, 0),
        ([SQUARE, ELL, ARROW.T, ELL[:, ::-1]], None, 0),
        ([ARROW, ELL], ["left", "right"], 0.5),
        ([ARROW.T, ARROW.T[::-1]], None, 0.5),
        ([ARROW], None, 0.5),
    ],
)
def test_images_are_flipped_unless_classes_mirror_into_each_other(tiny, tmp_path, marks, names, flip):
    options = tiny | {"data": write_marks(tmp_path, marks, names=names)}
    assert make_plan(load_settings(options)).settings.augment.flip_horizontal == flip
    assert (
        make_plan(load_settings(options | {"augment": {"flip_horizontal": 0.3}})).settings.augment.flip_horizontal
        == 0.3
    )


def test_a_class_whose_mirror_image_is_background_is_not_flipped(tmp_path):
    data = write_marks(tmp_path, [ARROW, ARROW[:, ::-1]], names=["left"])
    for labels in tmp_path.glob("labels/*/*.txt"):
        if labels.read_text().startswith("1"):
            labels.write_text("")
    assert why_not_to_flip(read_data(data).splits["train"]) == "the mirror image of 'left' appears without a label"


@pytest.mark.parametrize("ordered", [True, False])
def test_like_classes_that_keep_to_their_sides_are_not_flipped(tmp_path, ordered):
    lamps = np.pad(np.ones((6, 6), bool), 3)
    data = write_marks(tmp_path, [np.hstack([lamps, lamps])], count=40, names=["left lamp", "right lamp"])
    for labels in tmp_path.glob("labels/*/*.txt"):
        _, x, y, width, height = map(float, labels.read_text().split())
        step = width / 4 if ordered or int(labels.stem) % 2 else -width / 4
        labels.write_text(f"0 {x - step} {y} {width / 2} {height}\n1 {x + step} {y} {width / 2} {height}")
    assert bool(why_not_to_flip(read_data(data).splits["train"])) == ordered


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bccd", "aquarium", "raccoon", "coco"])
def test_real_photographs_keep_their_flips(real_data, name):
    assert why_not_to_flip(read_data(real_data / name).splits["train"]) is None


def test_thin_boxes_reach_the_loss(tiny, tmp_path):
    data = write_marks(tmp_path / "data", [np.ones((2, 240), bool)], (256, 256), count=8)
    result = detlab.train(**tiny | {"data": data, "epochs": 1}, out=tmp_path / "run")
    assert float((result.folder / "metrics.csv").read_text().splitlines()[1].split(",")[4]) > 0
    assert "too_small_boxes" not in result.data_counts


def test_boxes_that_are_too_small_are_counted(tiny, tmp_path, capsys):
    data = write_marks(tmp_path / "data", [SQUARE, SQUARE, SQUARE, SQUARE[:6, :6]], (256, 256))
    report = inspect_data(data, imgsz=64)
    assert report.counts["too_small_boxes"] == 4 and not report.stops_training
    assert detlab.train(**tiny | {"data": data}, out=tmp_path / "run").data_counts["too_small_boxes"] == 4
    assert "4 of the 16 training boxes" in capsys.readouterr().err


def test_a_run_that_would_lose_most_boxes_does_not_start_unless_it_crops(tiny, tmp_path):
    data = write_marks(tmp_path / "data", [SQUARE[:6, :6]], (256, 256), count=8)
    assert inspect_data(data, imgsz=64, tile=0).stops_training
    assert not inspect_data(data, imgsz=192, tile=0).stops_training
    for transforms in [], [{"Blur": {}}]:
        with pytest.raises(DetlabError, match=r"8 of the 8 training boxes.*Give --imgsz 192"):
            detlab.train(
                **tiny | {"data": data, "tile": 0}, augment={"albumentations": transforms}, out=tmp_path / "run"
            )
    assert not (tmp_path / "run/config.yaml").exists()
    crop = {"albumentations": [{"RandomCrop": {"height": 128, "width": 128}}]}
    result = detlab.train(**tiny | {"data": data}, augment=crop, out=tmp_path / "run")
    assert "too_small_boxes" not in result.data_counts and detlab.load(result.weights).tile is None


def test_small_objects_are_tiled_and_the_weights_record_it(tiny, tmp_path, stop_after):
    data = write_marks(tmp_path / "data", [SQUARE[:3, :3]], (128, 40), count=8)
    report, options = inspect_data(data, imgsz=64), tiny | {"data": data}
    assert report.tile == 32 and not report.problems
    whole = detlab.train(**options, out=tmp_path / "whole")
    assert detlab.load(whole.weights).tile == 32 and "too_small_boxes" not in whole.data_counts

    tuning = load_settings(tiny | {"weights": whole.weights, "model": None, "act": "relu"})
    assert make_plan(tuning).model.tile is None and make_plan(tuning, swapping=True).model.tile == 32

    stop_after(2)
    with pytest.raises(StoppedError):
        detlab.train(**options, out=tmp_path / "stopped")
    resumed = detlab.train(resume=True, out=tmp_path / "stopped")
    assert resumed.weights.read_bytes() == whole.weights.read_bytes()


@pytest.mark.slow
def test_tiny_objects_in_large_images_are_learnt(tiny, tmp_path):
    data = write_marks(tmp_path / "data", [SQUARE[:8, :8]], (640, 480))
    result = detlab.train(**tiny | {"data": data, "epochs": 60}, out=tmp_path / "run")
    assert result.metrics["AP50"] > 0.9
    assert detlab.val(result.weights, data).metrics == pytest.approx(result.metrics, abs=0.01)


def test_weights_record_the_size_that_they_were_last_trained_at(tiny, tmp_path, stop_after):
    stop_after(1)
    with pytest.raises(StoppedError):
        detlab.train(**tiny | {"imgsz": 256}, out=tmp_path)
    assert detlab.load(tmp_path / "last.safetensors").imgsz == 128
    assert detlab.load(detlab.train(resume=True, out=tmp_path).weights).imgsz == 256
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["imgsz"] == 256


def test_freezing_the_first_layers_passes_over_those_without_weights(tiny):
    options = tiny | {"model": "yolov8n", "freeze": [f"model.{index}" for index in range(13)]}
    layers = make_plan(load_settings(options)).model.model
    assert not any(parameter.requires_grad for parameter in layers[:13].parameters())
    assert all(parameter.requires_grad for parameter in layers[15].parameters())
    with pytest.raises(DetlabError, match="matches nothing"):
        make_plan(load_settings(options | {"freeze": ["model.99"]}))

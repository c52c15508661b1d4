"""Weights carry their pixel range to every command."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import detlab
from detlab.cfg.loader import load_settings
from detlab.data.images import read_image
from detlab.data.inspection import inspect_data
from detlab.data.pixel_range import FULL
from detlab.deploy.runtime import open_exported
from detlab.deploy.swap import plan_swap
from detlab.models.weights import save_weights
from detlab.training.plan import make_plan
from detlab.training.seen_images import range_for

RANGE = 7400, 7655


def deepened(shapes, folder, gain=1, offset=RANGE[0]):
    """The shapes as 16-bit RGB. Each image has a black and a white patch, so that the range is known."""
    shutil.copytree(shapes.parent, folder)
    for file in list(folder.glob("images/*/*")):
        pixels = read_image(file)[..., ::-1].astype("u2")
        pixels[:3, :3], pixels[:3, -3:] = 0, 255
        file.unlink()
        cv2.imwrite(file.with_suffix(".png"), pixels * gain + offset if gain else pixels.astype("u1"))
    return folder / shapes.name


@pytest.fixture(scope="module")
def deep(shapes, tmp_path_factory):
    return deepened(shapes, tmp_path_factory.mktemp("deep") / "data")


@pytest.fixture(scope="module")
def plain(shapes, tmp_path_factory):
    return deepened(shapes, tmp_path_factory.mktemp("plain") / "data", gain=0)


@pytest.fixture(scope="module")
def ranged(trained, tmp_path_factory):
    """Weights whose range no image would give by itself."""
    model = detlab.load(trained)
    model.pixel_range = RANGE
    save_weights(path := tmp_path_factory.mktemp("ranged") / "ranged.safetensors", model)
    return path


def test_deep_data_trains_exactly_as_its_8_bit_scene(tiny, deep, plain, tmp_path):
    runs = [
        detlab.train(**tiny | {"data": data}, out=tmp_path / name) for name, data in (("deep", deep), ("plain", plain))
    ]
    assert (runs[0].batches, runs[0].metrics) == (runs[1].batches, runs[1].metrics)
    assert [detlab.load(run.weights).pixel_range for run in runs] == [RANGE, None]


def test_check_reports_the_range(deep, plain):
    report = inspect_data(deep)
    assert report.pixel_range == RANGE and "7400 is black and 7655 is white" in report.notes[-1]
    assert inspect_data(plain).pixel_range is None


def test_every_source_is_read_by_the_range_of_the_weights(ranged, val_images, tmp_path):
    colour = read_image(val_images[0]) // 2 + 40
    deep, predictor = colour.astype("u2") + RANGE[0], detlab.Predictor(ranged, conf=0.001)
    cv2.imwrite(tmp_path / "colour.png", deep[..., ::-1])
    cv2.imwritemulti(tmp_path / "pages.tif", [deep[::-1, :, ::-1], deep[..., ::-1]])
    Image.fromarray(deep[..., 0].astype("f4")).save(tmp_path / "grey.tif")
    with Image.open(tmp_path / "colour.png") as opened:
        groups = [
            [colour, deep, deep.astype("f4"), deep.astype("i4"), opened, tmp_path / "colour.png"],
            [colour[..., 0], Image.fromarray(deep[..., 0]), tmp_path / "grey.tif"],
        ]
        groups = [predictor(group) for group in groups]
    groups[0].append(predictor(tmp_path / "pages.tif")[1])
    for expected, *others in groups:
        assert len(expected.scores)
        for other in others:
            np.testing.assert_allclose(other.scores, expected.scores, atol=1e-5)


@pytest.mark.parametrize(("gain", "offset"), [(1, 7400), (16, 0), (257, 0)])
def test_weights_with_no_range_score_as_on_8_bits(trained, shapes, plain, tmp_path, gain, offset):
    data = deepened(shapes, tmp_path / "data", gain, offset)
    assert detlab.val(trained, data).metrics == detlab.val(trained, plain).metrics
    ours, theirs = (detlab.predict(trained, each.parent / "images/val", conf=0.01) for each in (data, plain))
    assert ours.objects == theirs.objects != {}


def test_version_1_and_a_swap_keep_their_range(tiny, ranged, shapes, tmp_path):
    options = tiny | {"data": deepened(shapes, tmp_path / "data", 2)}
    old = make_plan(load_settings(options), version=1)
    swap = plan_swap(load_settings(options | {"model": None, "weights": ranged, "act": "relu"}))
    for plan, expected in (old, FULL), (swap, RANGE):
        assert {plan.model.pixel_range, *(split.pixel_range for split in plan.data.splits.values())} == {expected}


@pytest.mark.slow
def test_weights_of_version_1_keep_the_full_range_only_if_they_learnt_from_deep_images(tiny, deep, plain, tmp_path):
    for name, data, expected in ("deep", deep, FULL), ("plain", plain, RANGE):
        weights = detlab.train(**tiny | {"data": data, "epochs": 1}, out=tmp_path / name).weights
        model = detlab.load(weights)
        model.trained_on = model.pixel_range = None
        save_weights(weights, model)
        assert range_for(weights, None, sorted(deep.parent.glob("images/val/*"))) == expected


@pytest.mark.slow
def test_an_export_and_its_calibration_use_the_range(ranged, deep, plain, tmp_path, capsys):
    ours, theirs = (
        detlab.export(ranged, tmp_path / f"{index}.onnx", int8=True, data=data)
        for index, data in enumerate((deep, plain))
    )
    assert ours.AP == theirs.AP and ours.AP["int8"] > 0
    assert ours.pixel_range == open_exported(ours.path).pixel_range == RANGE
    assert "7400 is black" in capsys.readouterr().err
    assert detlab.val(ours.path, deep).mAP == ours.AP["int8"]


@pytest.mark.slow
def test_an_export_knows_which_images_of_a_flat_folder_were_trained_on(trained, shapes, tmp_path):
    for kind in "images", "labels":
        (tmp_path / "flat" / kind).mkdir(parents=True)
        for file in Path(shapes.parent, kind).glob("*/*"):
            shutil.copy(file, tmp_path / "flat" / kind / f"{file.parent.name}{file.name}")
    exported = detlab.export(trained, tmp_path / "model.onnx", data=tmp_path / "flat")
    scored = detlab.val(exported.path, tmp_path / "flat")
    assert scored.data_counts["trained_images_left_out"] == 24
    assert scored.mAP == exported.AP["fp32"] == pytest.approx(detlab.val(trained, shapes).mAP, abs=1e-3)

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import detlab
from detlab.api.datasets import dataset
from detlab.data.images import read_image, stored_values
from detlab.data.readers import read_data
from detlab.utils.errors import DetlabError
from tests.data.written import CLASSES, SPLITS, as_pictures, snapshot, write, yolo_dataset

RGB = np.random.default_rng(0).integers(256, size=(40, 80, 3), dtype=np.uint8)
BOX = [[8, 4, 40, 20]]
SOUND = RGB, BOX, [0]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DETLAB_CACHE", str(tmp_path / "cache"))


def val_of(*samples, **options):
    return read_data(dataset(val=samples, **options), ["val"]).splits["val"]


@pytest.mark.parametrize(
    "form",
    [
        lambda image, boxes, labels: (image, boxes, labels),
        lambda image, boxes, labels: [str(image), np.array(boxes), np.array([*map(CLASSES.index, labels)], float)],
        lambda image, boxes, labels: {"image": image, "boxes": boxes, "labels": labels},
        lambda image, boxes, labels: (
            image,
            {"boxes": torch.tensor(boxes), "labels": torch.tensor([*map(CLASSES.index, labels)])},
        ),
    ],
)
def test_samples_read_as_the_same_data_on_disk_does(tmp_path, form):
    root = yolo_dataset(tmp_path / "pets")
    before = snapshot(root)

    def samples(split):
        for name, _, objects in SPLITS[split]:
            yield form(root / f"images/{split}/{name}.jpg", [box for _, *box in objects], [o[0] for o in objects])

    folder = dataset(samples("train"), samples("val"), names=CLASSES)
    data = read_data(folder)
    assert {split: as_pictures(part) for split, part in data.splits.items()} == SPLITS
    assert data.splits["val"].classes == CLASSES and not data.problems
    assert snapshot(root) == before and not (folder / "images").exists()


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (RGB, RGB),
        (Image.fromarray(RGB), RGB),
        (RGB / 255, RGB),
        (np.dstack([RGB, RGB[..., 0]]), RGB),
        (RGB[..., 0], RGB[..., [0, 0, 0]]),
        (RGB.astype(np.uint16) + 7400, RGB.astype(np.uint16) + 7400),
        (RGB[..., 0].astype(np.uint16) + 7400, RGB[..., :1].astype(np.uint16) + 7400),
        (RGB[..., 0] / 4 - 20, RGB[..., :1] / 4 - 20),
    ],
    ids=range(8),
)
def test_pixels_are_stored_without_loss(image, expected):
    with Image.open(val_of((image, BOX, [0])).path(0)) as stored:
        np.testing.assert_array_equal(stored_values(stored), expected)


def test_a_photo_is_upright_whether_given_as_a_path_or_opened(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(RGB).save(photo := tmp_path / "photo.png", exif=exif)
    with Image.open(photo) as opened:
        val = val_of((photo, BOX, [0]), (opened, BOX, [0]))
    assert val.sizes.tolist() == [[40, 80]] * 2
    np.testing.assert_array_equal(read_image(val.path(0)), read_image(val.path(1)))


@pytest.mark.parametrize(
    ("labels", "names", "classes", "indices"),
    [
        (["owl", "cat"], None, ("cat", "owl"), [1, 0]),
        ([2, 1], None, ("0", "1", "2"), [2, 1]),
        ([3, 1], {1: "cat", 3: "owl"}, ("cat", "owl"), [1, 0]),
        (["0", "1"], ["1", "0"], ("1", "0"), [1, 0]),
    ],
)
def test_classes_come_from_names_or_from_the_labels(labels, names, classes, indices):
    val = val_of((RGB, BOX * 2, labels), names=names)
    assert (val.classes, val.labels.tolist(), val.named) == (classes, indices, labels != [2, 1])


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((RGB, [*BOX, [40, 4, 8, 20]], [0, 0]), r"val\[1\]: box 1: the box has a negative width"),
        ((RGB, [[8, 4, np.nan, 20]], [0]), r"val\[1\]: box 0: a coordinate is NaN"),
        ((RGB, BOX, [3]), r"val\[1\]: box 0: the label 3 is none of the classes"),
        ((RGB, BOX, [0.5]), r"val\[1\]: box 0: the label 0.5 is none"),
        ((RGB, BOX, ["dgo"]), r"val\[1\]: box 0: .* Did you mean 'dog'"),
        ((RGB, BOX, [0, 1]), r"val\[1\]: has boxes of shape \[1, 4\] and 2 labels"),
        ((RGB, [[0, *BOX[0]]], [0]), r"val\[1\]: has boxes of shape \[1, 5\]"),
        ((RGB.transpose(2, 0, 1), BOX, [0]), r"val\[1\]: the ndarray of shape \[3, 40, 80\] .* is no image"),
        ((None, BOX, [0]), r"val\[1\]: the NoneType .* is no image"),
        ((RGB / 128 - 1, BOX, [0]), r"val\[1\]: .* Do not normalise"),
        (("missing.jpg", BOX, [0]), r"val\[1\], .*missing.jpg: no such image"),
        ((RGB, BOX), r"(?s)val\[1\] is .* Give each sample as"),
    ],
    ids=range(12),
)
def test_a_fault_names_its_sample_and_leaves_nothing(tmp_path, sample, message):
    with pytest.raises(DetlabError, match=message):
        dataset(val=[SOUND, sample], names=CLASSES, out=tmp_path / "pets")
    assert not any((tmp_path / "pets").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs samples"),
        ({"train": []}, "train has no sample with a usable box"),
        ({"train": "photos"}, "Give each sample as"),
        ({"train": [(RGB, [[0.1, 0.1, 0.5, 0.5]], [0])]}, "likely normalised"),
        ({"train": [SOUND, (RGB, BOX, ["cat"])]}, "Give `names`"),
        ({"train": [SOUND], "names": "cat"}, "Give a list"),
        ({"train": [SOUND], "names": ["cat", "cat"]}, "both named 'cat'"),
    ],
)
def test_a_fault_of_the_whole_is_named(options, message):
    with pytest.raises(DetlabError, match=message):
        dataset(**options)


def test_mended_boxes_are_counted_when_the_data_is_read():
    counts = read_data(dataset(val=[(RGB, [[8, 4, 90, 20], [8, 4, 8, 20]], [0, 0])]), ["val"]).counts
    assert (counts["clipped_boxes"], counts["zero_area_boxes"]) == (1, 1)


def test_the_same_samples_give_the_same_folder_and_mend_it():
    before = snapshot(folder := dataset([SOUND]))
    shutil.rmtree(folder / "images")
    assert dataset([SOUND]) == folder and snapshot(folder) == before
    others = dataset([(RGB[::-1], BOX, [0])]), dataset([(RGB, BOX, [1])]), dataset(val=[SOUND])
    assert len({folder, *others}) == 4


def test_out_can_be_moved_and_nothing_in_it_is_replaced(tmp_path):
    out, mine = tmp_path / "pets", write(tmp_path / "mine/notes.txt", "mine").parent
    assert dataset(val=[SOUND], out=out) == dataset(val=[SOUND], out=str(out)) == out
    before = snapshot(tmp_path)
    for folder in out, mine:
        with pytest.raises(DetlabError, match=re.escape(f"{folder}: holds other files")):
            dataset(val=[(RGB, BOX, [1])], out=folder)
    with pytest.raises(DetlabError, match="cannot be written"):
        dataset(val=[SOUND], out=mine / "notes.txt")
    assert snapshot(tmp_path) == before
    assert len(read_data(out.rename(tmp_path / "moved"), ["val"]).splits["val"]) == 1


@pytest.mark.slow
def test_a_run_trains_and_scores_on_arrays(tiny, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(12, 64, 64, 3), dtype=np.uint8)
    data = dataset([(image, BOX, ["cat"]) for image in images[:8]], [(image, BOX, ["cat"]) for image in images[8:]])
    run = detlab.train(**tiny | {"data": data}, out=tmp_path / "run")
    assert detlab.val(weights=run.weights, data=data).metrics == pytest.approx(run.metrics, nan_ok=True)

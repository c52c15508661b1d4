import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from detlab.data.readers import read_data
from detlab.data.readers.splitting import hold_out
from tests.data.written import TRAIN, refused, write, yolo_dataset


def test_an_image_in_both_splits_is_found_by_content_and_counted(tmp_path):
    yolo_dataset(tmp_path)
    shutil.copy(tmp_path / "images/train/a.jpg", tmp_path / "images/val/d.jpg")
    data = read_data(tmp_path)
    assert data.counts["overlapping_images"] == 1
    assert f"d.jpg: is the same image as {tmp_path}/images/train/a.jpg" in str(data.problems[0])


def test_identical_splits_need_an_explicit_request(tmp_path):
    copied = yolo_dataset(tmp_path / "copied", {"train": TRAIN, "val": TRAIN})
    same = write(yolo_dataset(tmp_path / "same") / "data.yaml", "train: images/train\nval: images/train\n")
    for source in copied, same:
        assert "allow" in refused(source, skip_bad=True)
        assert read_data(source, allow_overlap=True).counts["overlapping_images"] == 3


def test_blank_frames_throughout_are_counted_but_are_no_copied_split(tmp_path):
    for path in yolo_dataset(tmp_path).rglob("*.jpg"):
        Image.new("RGB", (32, 32)).save(path)
    assert read_data(tmp_path).counts["overlapping_images"] == 2


def test_files_that_differ_only_far_from_their_ends_are_different_images(tmp_path):
    for shade, path in enumerate(yolo_dataset(tmp_path).rglob("*.jpg")):
        image = Image.new("RGB", (64, 64))
        image.putpixel((32, 32), (shade, 0, 0))
        image.save(path, "BMP")
    assert read_data(tmp_path).counts["overlapping_images"] == 0


def save(pixels, path, *rows, **options):
    """Write an image of a YOLO dataset, and its labels."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels.save(path, **options)
    write(Path(str(path.with_suffix(".txt")).replace("/images/", "/labels/")), "".join(rows))


@pytest.mark.parametrize(
    ("name", "side", "options"),
    [
        ("x.jpg", None, {}),
        ("x.png", 64, {}),
        ("x.jpg", 64, {"quality": 30}),
        ("x.webp", 64, {}),
        ("x.jpg", 40, {}),
        ("x.bmp", 150, {}),
    ],
)
def test_copies_of_val_images_are_left_out_of_training_and_counted(shapes, tmp_path, name, side, options):
    root = shutil.copytree(shapes.parent, tmp_path / "data")
    for image in sorted((root / "images/val").iterdir())[:7]:
        copy = root / "images/train" / f"{image.stem}{name}"
        labels = (root / "labels/val" / f"{image.stem}.txt").read_text()
        save(Image.open(image).resize((side or 64,) * 2), copy, labels, **options)
        if not side:
            shutil.copy(image, copy)
    data = read_data(root)
    assert data.splits["train"].fingerprint() == read_data(shapes).splits["train"].fingerprint()
    assert (data.counts["overlapping_images"], data.counts["shared_images_left_out"]) == (7, 7)
    assert len(data.splits["val"]) == 8
    for kept in read_data(root, allow_overlap=True), read_data(root, version=1):
        assert (len(kept.splits["train"]), kept.counts["shared_images_left_out"]) == (31, 0)


@pytest.mark.parametrize("weights", [(0.299, 0.587, 0.114), (0.2125, 0.7154, 0.0721), (0.333, 0.333, 0.333)])
@pytest.mark.parametrize(("source", "target"), [("train", "val"), ("val", "train")])
def test_grey_copies_are_found(shapes, tmp_path, source, target, weights):
    root = shutil.copytree(shapes.parent, tmp_path / "data")
    for image in sorted((root / "images" / source).iterdir())[:5]:
        labels = (root / "labels" / source / f"{image.stem}.txt").read_text()
        save(Image.open(image).convert("L", (*weights, 0)), root / "images" / target / f"x{image.stem}.jpg", labels)
    counts = read_data(root).counts
    assert (counts["overlapping_images"], counts["shared_images_left_out"]) == (5, 5)


def test_roboflows_siblings_are_left_out_but_copies_within_train_stay(tmp_path):
    yolo_dataset(tmp_path)
    for split, name, new in (("train", "a", "p_jpg.rf.01"), ("val", "d", "p_jpg.rf.02"), ("train", "b", "q_jpg.rf.03")):
        for kind, suffix in (("images", ".jpg"), ("labels", ".txt")):
            file = tmp_path / kind / split / f"{name}{suffix}"
            (shutil.copy if name == "b" else shutil.move)(file, file.with_name(new + suffix))
    assert [Path(file).name for file in read_data(tmp_path).splits["train"].files] == [
        "b.jpg",
        "c.jpg",
        "q_jpg.rf.03.jpg",
    ]


@pytest.mark.parametrize(("count", "noise"), [(4, 12), (20, 1)])
def test_frames_of_a_still_scene_are_no_copies(tmp_path, count, noise):
    for index in range(count):
        pixels = np.random.default_rng(index).normal(60, noise, (64, 64, 3)).astype(np.uint8)
        pixels[16:48, 16:48] += 120
        split = "train" if index % 4 else "val"
        save(Image.fromarray(pixels), tmp_path / f"images/{split}/{index}.png", "0 0.5 0.5 0.5 0.5\n")
    assert read_data(tmp_path).counts["overlapping_images"] == 0


@pytest.mark.parametrize("suffix", [".jpg", ".bmp"])
def test_an_image_keeps_its_side_when_files_are_renamed_moved_or_added(tmp_path, suffix):
    def held(folder, numbers, name):
        for number in numbers:
            pixels = np.zeros((48, 48, 3), np.uint8)  # BMP files all end with the same black rows
            pixels[24:] = np.random.default_rng(number).integers(256, size=(24, 48, 3))
            save(Image.fromarray(pixels), folder / f"images/{name(number)}{suffix}", f"0 0.5 0.5 0.5 {number / 200}\n")
        boxes = read_data(folder).splits["val"].boxes
        return {round((box[3] - box[1]) / 48 * 200) for box in boxes}

    before = held(tmp_path / "one", range(10, 70), str)
    after = held(tmp_path / "other", range(10, 110), lambda number: f"part{number % 2}/{999 - number}")
    assert 5 <= len(before) <= 20
    assert {number for number in after if number < 70} == before


@given(
    st.lists(st.tuples(st.integers(1, 2**56), st.booleans()), min_size=2, max_size=6, unique_by=lambda x: x[0] % 2**32)
)
def test_both_sides_of_a_small_dataset_get_a_labelled_image_and_copies_stay_together(images):
    keys, labelled = map(np.array, zip(*images, *images, strict=True))
    labelled[:2] = labelled[len(images) :][:2] = True
    held = hold_out([f"{index}.jpg" for index in range(len(keys))], keys, labelled)
    assert held[labelled].any() and not held[labelled].all()
    assert (held[: len(images)] == held[len(images) :]).all()


def test_a_fifth_is_held_out_and_roboflows_siblings_go_together():
    keys, labelled = np.random.default_rng(0).integers(2**56, size=6000), np.ones(6000, bool)
    held = hold_out([f"{index // 3}_jpg.rf.{index:032x}.jpg" for index in range(6000)], keys, labelled)
    assert set(held.reshape(-1, 3).sum(axis=1)) == {0, 3}
    assert held.mean() == pytest.approx(0.2, abs=0.03)
    assert hold_out([f"{index}.jpg" for index in range(20)], np.ones(20, np.int64), labelled[:20]).sum() == 4

import shutil

import numpy as np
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


def test_a_made_split_keeps_copies_together_and_changes_little_as_images_are_added():
    names, marks = [f"{index}.jpg" for index in range(1000)], np.arange(1, 1001)
    held = hold_out(names, marks)
    assert held.sum() == 200
    assert (hold_out(names[:900], marks[:900]) == held[:900]).mean() > 0.98
    paired = hold_out(names, marks % 500 + 1)
    assert (paired[:500] == paired[500:]).all()


def test_copies_stay_together_at_the_edge_of_the_share_and_when_roboflow_augmented_them():
    copied = hold_out([f"{index}.jpg" for index in range(21)], np.arange(21) // 3 + 1)
    names = [f"{index // 3}_jpg.rf.{index:032x}.jpg" for index in range(21)]
    for held in copied, hold_out(names, np.arange(1, 22)):
        assert sorted(held.reshape(7, 3).sum(axis=1)) == [0, 0, 0, 0, 0, 3, 3]
    assert hold_out([f"{index}.jpg" for index in range(20)], np.ones(20, np.int64)).sum() == 4

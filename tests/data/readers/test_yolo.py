import shutil

import numpy as np
import pytest

from detlab.data.readers import read_data
from detlab.data.readers.checks import MAX_BOXES
from detlab.data.readers.formats import MAX_LABEL_BYTES
from tests.data.written import SPLITS, TRAIN, refused, understood, write, write_images, yolo_dataset

CLEAN = "0 0.3 0.3 0.4 0.4\n1 0.5 0.5 0.5 0.5\n"


@pytest.fixture
def root(tmp_path):
    return yolo_dataset(tmp_path)


@pytest.fixture
def label(root):
    return root / "labels/train/a.txt"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace(" ", ","),
        CLEAN.replace(" ", ", "),
        CLEAN.replace(" ", ";"),
        CLEAN.replace(".", ","),
        CLEAN.replace(".", ",").replace(" ", ";"),
        CLEAN.replace(".", ",").replace(" ", ", "),
        CLEAN.replace(" ", ",").replace("\n", ",,\n") + ",,,,\n",
        '"0","0,3","0,3","0,4","0,4"\n"1","0.5","0.5","0.5","0.5"',
        "# class x y w h\n\n  0 .3 3e-1 +0.4 0.40  # a cat\n \n1 0.5 0.5 0.5 0.5",
        "0.0 0.3 0.3 0.4 0.4\n1.000e+00 0.5 0.5 0.5 0.5\n",
        "0 0.1 0.1 0.5 0.2 0.3 0.5\n1 0.5 0.5 0.5 0.5\n",
    ],
)
def test_other_spellings_give_the_clean_result(root, label, text):
    write(label, text)
    assert understood(root) == SPLITS
    assert not read_data(root).problems


@pytest.mark.parametrize(
    ("image", "name"), [("a.JPG", "a.txt"), ("a.jpg", "a.TXT"), ("a.jpeg", "A.txt"), ("a.jpg", "a.jpg.txt")]
)
def test_file_names_pair_whatever_their_case(root, label, image, name):
    (root / "images/train/a.jpg").rename(root / "images/train" / image)
    label.rename(label.with_name(name))
    assert understood(root) == SPLITS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("7 0.5 0.5 0.2 0.2", "class 7 is out of range"),
        ("-1 0.5 0.5 0.2 0.2", "not a whole number"),
        ("0.5 0.5 0.2 0.2 1", "not a whole number"),
        ("cat 0.5 0.5 0.2 0.2", "'cat' is not a whole number"),
        ("0 40 20 16 8", "pixels"),
        ("0 0.5 0.5 0.2 0.2 0.91", "confidence"),
        ("0 nan 0.5 0.2 0.2", "NaN"),
        ("0 0.5 0.5 0.2", "found 4"),
        ("0 0.5 0.5 -0.2 0.2", "negative"),
        ("0,0,5,0,5,0,2,0,2", "both separators and decimal marks"),
        ("0,0.5,,0.5,0.2,0.2", "missing"),
        ("class x y w h", "not all numbers"),
    ],
)
def test_a_faulty_line_stops_with_file_line_and_cause(root, label, line, cause):
    write(label, f"{CLEAN}\n{line}\n")
    message = refused(root)
    assert f"{label}, line 4: " in message and cause in message


def test_every_fault_is_listed_and_skipping_them_is_recorded(root, label):
    write(label, "9 0.5 0.5 0.2 0.2\n0 0.5 0.5 0.2 0.2\n0 50 50 20 20\n")
    write(root / "labels/val/e.txt", CLEAN.encode("utf-16"))
    message = refused(root)
    assert all(place in message for place in ("a.txt, line 1", "a.txt, line 3", "e.txt: the file is not UTF-8"))
    data = read_data(root, skip_bad=True)
    assert (data.counts["skipped_images"], len(data.splits["train"]), len(data.splits["val"])) == (2, 2, 1)
    assert "Faults that were skipped: 3" in " ".join(data.notes)


def test_ids_from_one_are_named_as_the_cause(tmp_path):
    yolo_dataset(tmp_path, classes=("nothing", "cat", "dog", "owl"))
    write(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat, dog, owl]\n")
    assert "ids likely start from 1" in refused(tmp_path)
    write(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: {1: cat, 2: dog, 3: owl}\n")
    assert understood(tmp_path) == SPLITS


def test_boxes_are_clipped_or_left_out_and_counted(root, label):
    write(label, f"{CLEAN}{CLEAN}2 0.92 0.5 0.2 0.5\n2 0.5 0.5 0 0.2\n2 1.3 0.5 0.1 0.1\n0 0.5 0.5 0.5 0.5\n")
    write(root / "labels/val/d.txt", CLEAN * 2)
    splits, counts = understood(root), read_data(root).counts
    assert splits["train"][0].objects == [*TRAIN[0].objects, ("owl", 65.6, 10, 80, 30), ("cat", 20, 10, 60, 30)]
    assert len(splits["val"][0].objects) == 4
    assert (counts["clipped_boxes"], counts["zero_area_boxes"], counts["repeated_boxes"]) == (1, 2, 2)


@pytest.mark.parametrize("convention", ["second corner", "top left corner"])
def test_another_box_convention_is_not_hidden_by_clipping(root, label, convention):
    corners = np.random.default_rng(0).uniform(0, 0.4, (30, 2))
    rest = corners + 0.5 if convention == "second corner" else np.full((30, 2), 0.35)
    write(label, "".join(f"0 {x} {y} {w} {h}\n" for x, y, w, h in np.hstack([corners, rest])))
    assert convention in refused(root, skip_bad=True)


def test_keypoints_are_passed_over_where_the_yaml_declares_them(root, label):
    write(label, CLEAN.replace("\n", " 0.3 0.3 2 0.4 0.4 1 0 0 0\n"))
    assert "kpt_shape" in refused(root)
    write(root / "data.yaml", (root / "data.yaml").read_text() + "kpt_shape: [3, 3]\n")
    assert understood(root) == SPLITS


def test_missing_and_empty_label_files_are_counted_apart(root, label):
    label.rename(label.with_name("stray.txt"))
    counts = read_data(root).counts
    assert (counts["missing_labels"], counts["empty_labels"], counts["labels_without_images"]) == (1, 1, 1)
    (root / "labels/train/c.txt").unlink()
    assert f"2 of 3 images have no label file. Expected {label}" in refused(root, skip_bad=True)


def test_a_split_with_no_labels_is_refused_with_the_expected_path(root):
    for path in (root / "labels/val").iterdir():
        write(path, "")
    assert "no usable box" in refused(root)
    shutil.rmtree(root / "labels")
    assert f"Expected {root}/labels/val/d.txt" in refused(root)


def test_two_images_that_share_a_label_file_are_reported(root):
    write_images(root / "images/train", TRAIN[:1], ".png")
    assert read_data(root).counts["repeated_images"] == 1
    write_images(root / "images/train", [TRAIN[1]._replace(name="a")], ".png")
    assert "a.txt: may label" in refused(root)
    assert understood(root, skip_bad=True)["train"] == TRAIN[1:]


def test_thousands_of_boxes_work_and_the_limits_are_stated(root, label):
    lines = [f"0 {0.1 + index / 30_000} 0.5 0.1 0.1\n" for index in range(MAX_BOXES + 1)]
    write(label, "".join(lines[:3000]))
    assert len(understood(root)["train"][0].objects) == 3000
    write(label, "".join(lines))
    assert "over the limit of 20,000" in refused(root)
    write(label, b" " * (MAX_LABEL_BYTES + 1))
    assert "over the limit of 8 MiB" in refused(root)


def test_visible_keypoints_are_not_taken_for_pixels(root, label):
    write(label, CLEAN.replace("\n", " 0.3 0.3 2 0.4 0.4 2\n"))
    assert "kpt_shape" in refused(root)


def test_a_labelling_tools_list_in_another_order_than_the_yaml_stops(root):
    file = write(root / "labels/val/classes.txt", "cat\ndog\n")
    assert not read_data(root).problems
    write(file, "cat\nowl\ndog\n")
    assert f"{file}: 'owl' is class 1 here" in refused(root, skip_bad=True)


def test_a_split_that_loses_most_of_its_boxes_stops(root, label):
    write(label, "0 0.5 0.5 0 0.2\n" * 20)
    assert "20 boxes have no area and only 1 are left" in refused(root)


def test_a_labelled_image_of_a_kind_that_is_not_read_is_named(root):
    image = (root / "images/train/a.jpg").rename(root / "images/train/a.HEIC")
    assert f"{image}: has labels, but .heic images are not read" in refused(root)
    assert understood(root, skip_bad=True)["train"] == TRAIN[1:]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[2, 3]", "by kpt_shape a row has 11 values, but this has 14"), ("three", "kpt_shape is 'three'")],
)
def test_rows_must_fit_the_keypoint_shape(root, label, text, cause):
    write(label, CLEAN.replace("\n", " 0.3 0.3 2 0.4 0.4 1 0 0 0\n"))
    write(root / "data.yaml", (root / "data.yaml").read_text() + f"kpt_shape: {text}\n")
    assert cause in refused(root)

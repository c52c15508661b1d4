import shutil

import pytest

from detlab.data.readers import read_data
from tests.data.written import (
    CLASSES,
    SPLITS,
    TRAIN,
    VAL,
    coco_dataset,
    refused,
    snapshot,
    understood,
    voc_dataset,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
    yolo_dataset,
)

NAMES = "names: [cat, dog, owl]\n"
CLASS_LINES = "cat\ndog\nowl\n"
ROBOFLOW = {"train": TRAIN, "valid": VAL}


def folder_lists(root):
    for folder, pictures in {"one": TRAIN[:1], "two": TRAIN[1:], "held": VAL}.items():
        write_images(root / "images" / folder, pictures)
        write_yolo(root / "labels" / folder, pictures)
    write(root / "pets.yml", f"train: [images/one, images/two]\nval:\n  - images/held\ntest:\n{NAMES}")


def image_lists(root):
    write_images(root / "images", TRAIN + VAL)
    write_yolo(root / "labels", TRAIN + VAL)
    write(root / "learn.txt", "./images/a.jpg\r\nimages\\b.jpg\r\n\r\nC:\\Users\\me\\pets\\images\\c.jpg")
    write(root / "score.txt", f"{root}/images/d.jpg\n/home/me/pets/images/e.jpg\n")
    write(root / "data.yaml", "train: learn.txt\nval: score.txt\nnames:\n  0: cat\n  1: dog\n  2: owl\n")


def roboflow_yolo(root):
    for split, pictures in ROBOFLOW.items():
        write_images(root / split / "images", pictures)
        write_yolo(root / split / "labels", pictures)
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", f"{paths}nc: 3\n{NAMES}roboflow:\n  version: 2\n")


def roboflow_coco(root):
    for split, pictures in ROBOFLOW.items():
        write_images(root / split, pictures)
        write_coco(root / split / "_annotations.coco.json", pictures)


def roboflow_voc(root):
    for split, pictures in ROBOFLOW.items():
        write_images(root / split, pictures)
        write_voc(root / split, pictures)


def cvat_coco(root):
    for split, pictures in {"Train": TRAIN, "Validation": VAL}.items():
        write_images(root / "images" / split, pictures)
        write_coco(root / f"annotations/instances_{split}.json", pictures)


def cvat_voc(root):
    voc_dataset(root, {"Train": TRAIN, "Validation": VAL})
    write(root / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:1,0,0::\ndog:::\nowl:::\n")


def cvat_darknet(root):
    for split, pictures in ROBOFLOW.items():
        write_images(root / f"obj_{split}_data", pictures)
        write_yolo(root / f"obj_{split}_data", pictures)
        write(root / f"{split}.txt", "".join(f"data/obj_{split}_data/{name}.jpg\n" for name, *_ in pictures))
    write(root / "obj.names", CLASS_LINES)
    write(root / "obj.data", "classes = 3\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n")


def labelimg_with_another_class_order_in_each_folder(root):
    for (split, pictures), classes in zip(SPLITS.items(), (CLASSES, ("dog", "cat")), strict=True):
        write_images(root / split, pictures)
        write_yolo(root / split, pictures, classes)
        write(root / split / "classes.txt", "\n".join(classes))


def vocdevkit(root):
    voc_dataset(root / "VOCdevkit/VOC2007", {"train": TRAIN[:1], "val": VAL})
    voc_dataset(root / "VOCdevkit/VOC2012", {"train": TRAIN[1:]})
    write(root / "VOCdevkit/VOC2007/ImageSets/Main/cat_train.txt", "a  1\n")
    write(root / "VOCdevkit/VOC2007/ImageSets/Layout/train.txt", "d 1\n")
    write_images(root / "VOCdevkit/VOC2007/SegmentationClass", TRAIN[:1], ".png")


def official_coco(root):
    coco_dataset(root)
    write_images(root / "test2017", TRAIN)
    for name in "captions_train2017", "person_keypoints_val2017", "image_info_test2017":
        write(root / f"annotations/{name}.json", '{"images": []}')


def coco_named_by_a_yaml(root):
    write_images(root / "pictures", TRAIN + VAL)
    write_coco(root / "first.json", TRAIN)
    write_coco(root / "second.json", VAL)
    write(root / "data.yaml", "train: first.json\nval: [pictures, second.json]\n")


def coco_with_image_folders_in_a_yaml(root):
    write(coco_dataset(root) / "data.yaml", "train: train2017\nval: val2017\n")


def unpacked_into_a_folder(root):
    yolo_dataset(root / "my_test_set")


def capitalised_folders(root):
    yolo_dataset(root)
    (root / "images").rename(root / "Images")
    (root / "labels").rename(root / "Labels")


def without_a_yaml(root):
    (yolo_dataset(root) / "data.yaml").unlink()
    write(root / "classes.txt", CLASS_LINES)


LAYOUTS = [
    yolo_dataset,
    folder_lists,
    image_lists,
    roboflow_yolo,
    roboflow_coco,
    roboflow_voc,
    cvat_coco,
    cvat_voc,
    cvat_darknet,
    labelimg_with_another_class_order_in_each_folder,
    voc_dataset,
    vocdevkit,
    official_coco,
    coco_named_by_a_yaml,
    coco_with_image_folders_in_a_yaml,
    unpacked_into_a_folder,
    capitalised_folders,
    without_a_yaml,
]


def add_clutter(root):
    for path in list(root.rglob("*")):
        if path.is_file():
            write(path.with_name(f"._{path.name}"), b"\0\5\x16\7")
            write(root / "__MACOSX" / path.relative_to(root), b"\0\5\x16\7")
            write(path.parent / ".ipynb_checkpoints" / path.name, path.read_bytes())
            for ending in "~", ".bak", ":Zone.Identifier":
                write(path.with_name(path.name + ending), b"old")
            for name in ".DS_Store", "Thumbs.db", "desktop.ini":
                write(path.with_name(name), b"\0\1")
    write_images(root / "runs/train1", VAL)
    write(root / "runs/train1/environment.json", "{}")
    write_coco(root / "runs/train1/ground_truth.json", VAL)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_reads_the_same_with_or_without_clutter_and_is_left_unchanged(layout, tmp_path):
    root = tmp_path / "données 猫"
    layout(root)
    before = snapshot(root)
    data = read_data(root)
    assert data.splits["train"].classes == data.splits["val"].classes == CLASSES
    assert not data.problems and data.made_split is None
    assert understood(root) == SPLITS
    assert snapshot(root) == before
    add_clutter(root)
    assert understood(root) == SPLITS


def label_studio_yolo(root):
    write_images(root / "images", TRAIN + VAL)
    write_yolo(root / "labels", TRAIN + VAL)
    write(root / "classes.txt", CLASS_LINES)
    write(root / "notes.json", '{"categories": [{"id": 0, "name": "cat"}]}')


def label_studio_coco(root):
    write_images(root / "images", TRAIN + VAL)
    write_coco(root / "result.json", TRAIN + VAL, prefix="../../label-studio/data/media/upload/3/")


def labelimg_voc(root):
    write_images(root, TRAIN + VAL)
    write_voc(root, TRAIN + VAL)


def voc_with_masks(root):
    voc_dataset(root, {"default": TRAIN + VAL})
    write_images(root / "SegmentationClass", TRAIN, ".png")


@pytest.mark.parametrize("layout", [label_studio_yolo, label_studio_coco, labelimg_voc, voc_with_masks])
def test_data_with_no_split_gets_the_same_seeded_one_in_every_format(layout, tmp_path):
    layout(tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    splits, data = understood(tmp_path / "here"), read_data(tmp_path / "here")
    assert (len(splits["train"]), sorted(splits["train"] + splits["val"])) == (4, TRAIN + VAL)
    assert data.made_split == {split: list(dataset.files) for split, dataset in data.splits.items()}
    assert any("held out" in note for note in data.notes)
    assert understood(tmp_path / "there") == splits
    assert understood(tmp_path / "here", "val") == {"val": splits["val"]}


@pytest.mark.parametrize("layout", [yolo_dataset, coco_dataset, voc_dataset])
def test_scoring_needs_only_its_own_split(layout, tmp_path):
    layout(tmp_path)
    for path in [*tmp_path.rglob("[abc].*"), *tmp_path.rglob("*train*.json")]:
        path.unlink()
    assert understood(tmp_path, "val") == {"val": VAL}
    assert "train" in refused(tmp_path)
    assert "has no 'test' split" in refused(tmp_path, "test")


def test_an_unknown_format_is_answered_with_what_was_found_and_what_is_read(tmp_path):
    write_images(tmp_path / "images", TRAIN)
    write(tmp_path / "boxes.csv", "file,x,y\n")
    write(tmp_path / "images/a.json", '{"shapes": [], "imagePath": "a.jpg"}')
    message = refused(tmp_path)
    assert all(words in message for words in ("3 .jpg", "1 .csv", "YOLO text", "COCO JSON", "Pascal VOC"))
    assert "not a dataset that detlab reads" in refused(tmp_path / "boxes.csv")
    assert "no such folder or file" in refused(tmp_path / "elsewhere")


def test_links_are_followed_but_not_round_a_loop(tmp_path):
    root = yolo_dataset(tmp_path / "pets")
    (root / "images/train").rename(tmp_path / "big disk")
    (root / "images/train").symlink_to(tmp_path / "big disk")
    (root / "images/val/again").symlink_to(root / "images/val")
    assert understood(root) == SPLITS
    (root / "images/val/gone.jpg").symlink_to(tmp_path / "nothing")
    assert "gone.jpg: no such image" in refused(root)


def test_a_listed_image_that_is_missing_is_named(tmp_path):
    image_lists(tmp_path)
    (tmp_path / "images/b.jpg").unlink()
    assert "learn.txt, line 2: no image is found for 'images/b.jpg'" in refused(tmp_path)
    assert understood(tmp_path, skip_bad=True)["train"] == [TRAIN[0], TRAIN[2]]


def test_images_with_no_labels_at_all_are_refused_with_the_expected_path(tmp_path):
    write_images(tmp_path / "images/train", TRAIN)
    assert f"expected at {tmp_path}/labels/train/a.txt" in refused(tmp_path)


def test_an_empty_list_is_named(tmp_path):
    write(voc_dataset(tmp_path) / "ImageSets/Main/val.txt", "")
    assert "val.txt: has no images" in refused(tmp_path)

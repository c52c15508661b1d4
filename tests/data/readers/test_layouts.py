import shutil
from itertools import chain

import pytest

from detlab.data.inspection import inspect_data
from detlab.data.readers import read_data
from detlab.data.readers.discovery import dataset_images_around
from detlab.utils.errors import DetlabError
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
    write(root / "learn.txt", "./images/a.jpg\r\nimages\\b.jpg\r\n\r\nc.jpg")
    write(root / "score.txt", f"{root}/images/d.jpg\nimages/e.jpg\n")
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
    write(tmp_path / "boxes.csv", "file,weather\n")
    write(tmp_path / "images/a.json", '{"camera": "north"}')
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


@pytest.mark.parametrize(
    ("layout", "folder"),
    [
        (yolo_dataset, "images/val"),
        (without_a_yaml, "images/val"),
        (roboflow_yolo, "valid"),
        (roboflow_yolo, "valid/images"),
        (roboflow_coco, "valid"),
        (cvat_coco, "images/Validation"),
        (official_coco, "val2017"),
    ],
)
def test_a_splits_own_folder_opens_whole_as_that_split_with_the_datasets_names(layout, folder, tmp_path):
    layout(tmp_path)
    assert understood(tmp_path / folder, "val") == {"val": VAL}
    report = inspect_data(tmp_path / folder)
    assert (list(report.splits), report.classes, report.stops_training) == (["val"], list(CLASSES), False)
    assert f"is the val split of {tmp_path}" in refused(tmp_path / folder)


def test_a_splits_folder_picks_its_own_year_and_searches_no_neighbour(tmp_path):
    coco_dataset(tmp_path)
    write_coco(tmp_path / "annotations/instances_val2014.json", TRAIN)
    coco_dataset(tmp_path / "another")
    assert understood(tmp_path / "val2017", "val") == {"val": VAL}


@pytest.mark.parametrize("name", ["test", "val", "training"])
@pytest.mark.parametrize("layout", [yolo_dataset, without_a_yaml, voc_dataset, coco_dataset])
def test_a_whole_dataset_may_be_named_like_a_split(layout, name, tmp_path):
    layout(tmp_path / name)
    assert understood(tmp_path / name) == SPLITS


def test_a_lone_folder_named_test_is_data_to_train_on(tmp_path):
    labelimg_voc(tmp_path / "test")
    assert understood(tmp_path / "test", "train")["train"]


def test_the_images_folder_stands_for_its_dataset(tmp_path):
    assert understood(yolo_dataset(tmp_path) / "images") == SPLITS


@pytest.mark.parametrize("place", ["pets", "Images/pets"])
@pytest.mark.parametrize(
    ("images", "labels"),
    [("{}set", "{}set"), ("{}Images", "{}Labels"), ("{}_images", "{}_labels"), ("{}", "labels/{}")],
)
def test_folders_as_people_name_them(tmp_path, place, images, labels):
    for split, pictures in SPLITS.items():
        write_images(tmp_path / place / images.format(split), pictures)
        write_voc(tmp_path / place / labels.format(split), pictures)
    assert understood(tmp_path / place) == SPLITS


def test_train_val_is_no_val_split(tmp_path):
    labelimg_voc(tmp_path / "pets/train_val")
    assert sorted(chain(*understood(tmp_path / "pets").values())) == TRAIN + VAL


@pytest.mark.parametrize("layout", [roboflow_voc, roboflow_coco])
@pytest.mark.parametrize("copy", ["valid - Copy", "valid_old", "valid (1)", "runs/detect/val"])
def test_backups_and_predictions_join_no_split(layout, copy, tmp_path):
    layout(tmp_path)
    shutil.copytree(tmp_path / "valid", tmp_path / copy)
    assert understood(tmp_path) == SPLITS


def test_folders_that_are_merged_are_named(tmp_path):
    roboflow_voc(tmp_path)
    shutil.copytree(tmp_path / "train", tmp_path / "train_night")
    assert "train is made of 2 folders: train, train_night" in read_data(tmp_path).notes


def test_a_list_for_one_split_does_not_hide_the_folder_of_another(tmp_path):
    roboflow_voc(tmp_path)
    write(tmp_path / "train.txt", "train/a.jpg\ntrain/b.jpg\n")
    assert understood(tmp_path) == {"train": TRAIN[:2], "val": VAL}


def test_darknets_metric_and_comments_are_no_splits(tmp_path):
    cvat_darknet(tmp_path)
    write(tmp_path / "obj.data", (tmp_path / "obj.data").read_text() + "#test = data/test.txt\neval=coco\n")
    assert understood(tmp_path) == SPLITS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("layout", "name"),
    [
        (yolo_dataset, "labels/val/d.txt"),
        (without_a_yaml, "classes.txt"),
        (image_lists, "score.txt"),
        (voc_dataset, "ImageSets/Main/val.txt"),
        (cvat_voc, "labelmap.txt"),
        (cvat_darknet, "obj.data"),
        (coco_dataset, "annotations/instances_val2017.json"),
    ],
)
def test_utf_16_is_named_as_the_cause(layout, name, encoding, tmp_path):
    layout(tmp_path)
    file = write(tmp_path / name, (tmp_path / name).read_text().encode(encoding))
    message = refused(tmp_path)
    assert f"{file}: the file is not UTF-8" in message and "UTF-16" in message


def test_a_utf_16_coco_file_of_any_name_is_not_passed_over(tmp_path):
    file = (coco_dataset(tmp_path) / "annotations/instances_val2017.json").rename(tmp_path / "pets_val.json")
    write(file, file.read_text().encode("utf-16"))
    assert f"{file}: the file is not UTF-8" in refused(tmp_path)


def test_images_that_no_list_names_are_counted(tmp_path):
    write(voc_dataset(tmp_path) / "ImageSets/Main/train.txt", "a\n")
    data = read_data(tmp_path)
    assert "2 of its images are on no split's list" in " ".join(data.notes) and data.counts["unused_images"] == 2


def test_a_label_file_saved_in_the_other_format_is_named(tmp_path):
    (yolo_dataset(tmp_path) / "labels/train/b.txt").unlink()
    write_voc(tmp_path / "labels/train", TRAIN[1:2])
    assert f"{tmp_path}/labels/train/b.xml is in another format" in read_data(tmp_path).problems[0].cause


def folders_of(root, names):
    """Three labelled images in each of the folders."""
    for name in names:
        pictures = [TRAIN[0]._replace(name=f"{name}{index}") for index in range(3)]
        write_images(root / "images" / name, pictures)
        write_yolo(root / "labels" / name, pictures)
    return root


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("airport train_station", {"train": "airport train_station"}),
        ("airport freight_train", {"train": "airport freight_train"}),
        ("beaker test_tube", {"train": "beaker test_tube"}),
        ("airport train_station val_gardena", {"train": "airport train_station val_gardena"}),
        ("airport train_station val", {"train": "airport train_station", "val": "val"}),
        ("extra pets_train pets_val", {"train": "pets_train", "val": "pets_val"}),
        ("pets_train_800 Pets_val_200", {"train": "pets_train_800", "val": "Pets_val_200"}),
        ("train2017 val2017", {"train": "train2017", "val": "val2017"}),
        ("train_images val_images", {"train": "train_images", "val": "val_images"}),
        ("all test train", {"train": "train", "test": "test"}),
    ],
)
def test_a_splits_word_in_a_longer_name_counts_only_where_other_names_bear_it_out(tmp_path, names, expected):
    report = inspect_data(folders_of(tmp_path, names.split()))
    found = {split: " ".join(places["sources"]).replace("images/", "") for split, places in report.layout.items()}
    assert found == expected
    assert sum(split.images for split in report.splits.values()) + report.counts["unused_images"] == 3 * len(
        names.split()
    )


@pytest.mark.parametrize("names", ["bus car train", "day my_test", "test_track train_station", "a b c train val"])
def test_names_that_do_not_settle_the_splits_ask_for_a_yaml(tmp_path, names):
    assert "Write a dataset YAML" in refused(folders_of(tmp_path, names.split()))


@pytest.mark.parametrize("names", ["train_station val_gardena", "freight_train eval_room test_site"])
def test_unrelated_names_with_splits_words_stop_all_but_runs_of_version_1(tmp_path, names):
    root = folders_of(tmp_path, names.split())
    assert f"{names.split()[1]}: the names do not settle" in refused(root)
    assert read_data(root, version=1).splits["val"].path(0).parent.name == names.split()[1]


def test_unlabelled_images_beside_the_training_images_stop_nothing(tmp_path):
    write_images(folders_of(tmp_path, ["train"]) / "images/unsorted", TRAIN + VAL)
    assert sum(map(len, read_data(tmp_path).splits.values())) == 3


MARKS = ["predict_settings.json", "environment.json", "args.yaml", "pyvenv.cfg", "ground_truth.json predictions.json"]


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("layout", [without_a_yaml, folder_lists, roboflow_coco, official_coco, vocdevkit])
def test_no_marker_file_hides_labelled_images(tmp_path, layout, marks):
    layout(tmp_path)
    for folder in [path for path in tmp_path.rglob("*") if path.is_dir()]:
        for mark in marks.split():
            write(folder / mark, "{}")
    assert understood(tmp_path) == SPLITS


@pytest.mark.parametrize("place", ["images", "images/val", "images/val/found"])
@pytest.mark.parametrize("layout", [yolo_dataset, without_a_yaml])
def test_predictions_that_were_written_among_the_images_neither_hide_nor_join_them(tmp_path, layout, place):
    layout(tmp_path)
    write(tmp_path / place / "predict_settings.json", "{}")
    write_images(tmp_path / place / "pictures", VAL)
    write_yolo(tmp_path / place / "labels", [TRAIN[0]._replace(name=f"{name}.jpg") for name in "de"])
    assert understood(tmp_path) == SPLITS


def test_predicted_labels_do_not_replace_a_datasets_own(tmp_path):
    write(voc_dataset(tmp_path) / "predict_settings.json", "{}")
    write(tmp_path / "predictions.json", "[]")
    write_yolo(tmp_path / "labels", [TRAIN[0]._replace(name=f"{name}.jpg") for name in "abcde"])
    assert understood(tmp_path) == SPLITS


@pytest.mark.parametrize(
    ("layout", "inside", "outside"),
    [
        (yolo_dataset, "images/val/new", "runs/predict"),
        (roboflow_voc, "valid/new", "new"),
        (roboflow_coco, "valid", "runs/val"),
        (coco_dataset, "val2017/new", "test/new"),
        (labelimg_voc, ".", "runs/predict"),
    ],
)
def test_a_place_among_a_datasets_images_is_told_from_one_beside_them(tmp_path, layout, inside, outside):
    layout(tmp_path / "pets")
    assert dataset_images_around(tmp_path / "pets" / inside)
    assert not dataset_images_around(tmp_path / "pets" / outside)
    write_images(tmp_path / "photos/images", VAL)
    assert not dataset_images_around(tmp_path / "photos/images/new")


@pytest.mark.parametrize("layout", [*LAYOUTS, label_studio_yolo, label_studio_coco, labelimg_voc, voc_with_masks])
def test_a_saved_layout_opens_to_the_same_data_and_changes_nothing(layout, tmp_path):
    def content(source):
        splits = read_data(source).splits.values()
        return [(part.fingerprint(), part.root, part.files, part.category_ids, part.image_ids) for part in splits]

    layout(root := tmp_path / "pets")
    if layout is labelimg_voc:
        write_images(root / "previews", VAL, ".png")
    before = content(root)
    for path in tmp_path / "elsewhere/saved.yaml", root / "saved.yaml":
        assert inspect_data(root, save_yaml=path).written == [path]
        assert content(path) == content(root) == before


def test_a_layout_is_saved_only_over_an_unedited_one(tmp_path):
    root, path = yolo_dataset(tmp_path), tmp_path / "saved.yaml"
    inspect_data(root, save_yaml=path)
    inspect_data(root, save_yaml=path)
    write(path, path.read_text().replace("owl", "emu"))
    before = snapshot(root)
    for taken in path, root / "data.yaml":
        with pytest.raises(DetlabError, match="not written by detlab or has been edited"):
            inspect_data(root, save_yaml=taken)
    assert snapshot(root) == before

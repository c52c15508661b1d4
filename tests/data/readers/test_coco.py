import json

import pytest

from detlab.data.readers import read_data
from tests.data.written import (
    CLASSES,
    SPLITS,
    TRAIN,
    VAL,
    Picture,
    coco_content,
    coco_dataset,
    refused,
    understood,
    write,
    write_coco,
    write_images,
)


@pytest.fixture
def file(tmp_path):
    return coco_dataset(tmp_path) / "annotations/instances_train2017.json"


def changed(**changes):
    """The training file, with each field of that name passed through a function, or left out for None."""
    content = coco_content(TRAIN)
    for item in (item for items in content.values() for item in items):
        for key in changes.keys() & item.keys():
            item[key] = changes[key](item.pop(key)) if changes[key] else None
    return json.dumps(
        {name: [{k: v for k, v in item.items() if v is not None} for item in items] for name, items in content.items()}
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + changed(),
        changed(**dict.fromkeys(["id", "image_id", "category_id"], lambda key: f"key {key}")),
        changed(image_id=str, category_id=float, width=str, bbox=lambda box: list(map(str, box))),
        changed(width=None, height=None),
        changed(file_name=lambda name: f"D:\\photos\\train2017\\{name}"),
        changed(file_name=lambda name: f"elsewhere/{name.upper()}"),
        json.dumps(
            {name: items[::-1] if name != "annotations" else items for name, items in coco_content(TRAIN).items()}
        ),
    ],
    ids=range(7),
)
def test_other_spellings_give_the_clean_result(tmp_path, file, text):
    write(file, text)
    assert understood(tmp_path) == SPLITS
    assert read_data(tmp_path).splits["train"].classes == CLASSES


@pytest.mark.parametrize("crowd", [1, 1.0, "1", True, "True"])
def test_ids_areas_and_crowds_are_the_files_own(tmp_path, file, crowd):
    content = json.loads(changed(**dict.fromkeys(["id", "image_id", "category_id"], lambda key: key * 10)))
    content["annotations"][0] |= {"area": 100.5, "iscrowd": crowd, "segmentation": {"counts": [1, 2]}}
    content["annotations"][1]["iscrowd"] = "0"
    train = read_data(write(file, json.dumps(content)).parent.parent).splits["train"]
    assert (train.category_ids, train.image_ids) == ((10, 20, 30), (10, 20, 30))
    assert (train.areas.tolist(), train.crowd.tolist()) == ([100.5, 800, 2048], [True, False, False])


def test_roboflows_placeholder_is_no_class_but_another_unused_category_is(tmp_path, file):
    content = coco_content(TRAIN)
    content["categories"].append({"id": 0, "name": "pets"})
    write(file, json.dumps(content))
    assert read_data(tmp_path).splits["train"].classes == ("pets", *CLASSES)
    for category in content["categories"][:3]:
        category["supercategory"] = "pets"
    write(file, json.dumps(content))
    assert read_data(tmp_path).splits["train"].classes == CLASSES


def test_splits_that_number_their_classes_differently_meet_by_name(tmp_path, file):
    write_coco(file.with_name("instances_val2017.json"), VAL, ("dog", "cat"))
    val = read_data(tmp_path).splits["val"]
    assert (val.classes, val.category_ids) == (CLASSES, (2, 1, 3))
    assert understood(tmp_path) == SPLITS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(coco_content(TRAIN) | {"categories": []}), "has no `categories`"),
        (json.dumps({"images": [], "annotations": []}), "has no `categories`"),
        (changed(category_id=lambda key: key - 1), "annotations[0]: category_id 0 is not in `categories`"),
        (changed(image_id=lambda key: key + 7), "annotations[2]: image_id 9 is not in `images`"),
        (changed(id=lambda _: 1), "has the id 1 3 times"),
        (changed(bbox=None), "annotations[1]: bbox is missing"),
        (changed(bbox=lambda box: [*box, 0.9]), "Write four numbers"),
        (changed(bbox=lambda box: [value / 200 for value in box]), "likely normalised"),
        (changed(bbox=lambda box: [float("nan"), *box[1:]]), "NaN"),
        (changed(file_name=lambda name: name.replace("jpg", "png")), "none of its images, such as 'a.png'"),
        (changed()[:-9], "Save it whole"),
        (changed().encode("utf-16"), "UTF-8"),
        ('{"info": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_stops_with_file_place_and_cause(tmp_path, file, text, cause):
    write(file, text)
    message = refused(tmp_path)
    assert str(file) in message and cause in message


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path):
    namesakes = [picture._replace(name=name) for picture, name in zip(VAL, "ab", strict=True)]
    coco_dataset(tmp_path, {"train": TRAIN, "val": namesakes})
    assert understood(tmp_path)["val"] == namesakes
    (tmp_path / "val2017/a.jpg").unlink()
    assert f"{tmp_path}/val2017/a.jpg: no such image" in refused(tmp_path)


def test_namesakes_in_several_folders_are_told_apart_by_the_written_folder(tmp_path):
    cameras = {"north": TRAIN[0], "south": TRAIN[1]}
    for folder, picture in cameras.items():
        write_images(tmp_path / "images" / folder, [picture._replace(name="frame")])
    write_coco(tmp_path / "val.json", [picture._replace(name=f"{folder}/frame") for folder, picture in cameras.items()])
    assert read_data(tmp_path, ["val"]).splits["val"].files == ("images/north/frame.jpg", "images/south/frame.jpg")
    write_coco(tmp_path / "val.json", [Picture("frame", (0, 0), TRAIN[0].objects)])
    assert "could be" in refused(tmp_path, "val")


def test_two_files_for_one_split_ask_for_a_choice_unless_one_is_a_copy(tmp_path, file):
    write(file.with_name("instances_train2017 - Copy.json"), file.read_bytes())
    assert understood(tmp_path) == SPLITS
    write(file.with_name("instances_train2014.json"), file.read_bytes())
    assert "Name it in a dataset YAML" in refused(tmp_path)


def test_a_yaml_may_name_files_far_away_and_a_file_may_be_given_itself(tmp_path):
    files = [coco_dataset(tmp_path / "coco") / f"annotations/instances_{split}2017.json" for split in SPLITS]
    assert understood(write(tmp_path / "project/data.yaml", f"train: {files[0]}\nval: {files[1]}\n")) == SPLITS
    assert understood(files[1], "val") == {"val": VAL}


def test_two_folders_with_a_file_each_are_not_read_as_one_of_them(tmp_path):
    for folder, pictures in {"day": TRAIN[:1], "night": TRAIN[1:]}.items():
        write_images(tmp_path / folder, pictures)
        write_coco(tmp_path / folder / "_annotations.coco.json", pictures)
    assert "needs one COCO file" in refused(write(tmp_path / "data.yaml", "train: [day, night]\n"))

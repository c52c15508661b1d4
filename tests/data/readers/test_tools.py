"""The files that labelme and CVAT save, and the formats that are refused by name."""

import json

import pytest

from detlab.data.inspection import inspect_data
from detlab.data.readers import read_data
from tests.data.written import CLASSES, SPLITS, TRAIN, VAL, refused, understood, write, write_images

LABELS = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)


def labelme_text(picture, shapes=None):
    drawn = [
        {"label": label, "points": [[right, low], [left, top]], "shape_type": "rectangle", "group_id": None}
        for label, left, top, right, low in picture.objects
    ]
    size = {"imageWidth": picture.size[0], "imageHeight": picture.size[1]}
    return json.dumps({"version": "5.5.0", "shapes": shapes or drawn, "imagePath": "..\\other.jpg"} | size)


def labelme_dataset(root):
    for split, pictures in SPLITS.items():
        write_images(root / split, pictures)
        for picture in pictures:
            write(root / split / f"{picture.name}.json", labelme_text(picture))
    return root


def cvat_dataset(root, subsets, extra=""):
    lines = [f"<annotations><version>1.1</version><meta><task><labels>{LABELS}</labels></task></meta>"]
    for subset, pictures in subsets.items():
        write_images(root / "images" / subset, pictures)
        for name, (width, height), objects in pictures:
            lines.append(f'<image name="{name}.jpg" subset="{subset}" width="{width}" height="{height}">')
            lines += ['<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*item) for item in objects]
            lines.append(f"{extra if name == 'c' else ''}</image>")
    return write(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def test_labelme_is_read_also_with_its_image_inside(tmp_path):
    text = labelme_text(TRAIN[0]).replace('"imagePath"', f'"imageData": "{"A" * 2**23}", "imagePath"')
    write(labelme_dataset(tmp_path) / "train/a.json", "\ufeff" + text)
    assert understood(tmp_path) == SPLITS


def test_each_labelme_shape_gives_the_box_around_it_or_is_counted(tmp_path):
    shapes = [
        {"label": "cat", "points": [[20, 20], [23, 24]], "shape_type": "circle"},
        {"label": "dog", "points": [[1, 2], [9, 3], [4, 8]]},
        {"label": "owl", "points": [[1, 1], [5, 1], [5, 5]], "shape_type": "polygon", "group_id": 0},
        {"label": "owl", "points": [[30, 30], [40, 30], [40, 50]], "shape_type": "polygon", "group_id": 0},
        {"label": "nose", "points": [[3, 3]], "shape_type": "point"},
    ]
    write(labelme_dataset(tmp_path) / "train/c.json", labelme_text(TRAIN[2], shapes))
    expected = [("cat", 15, 15, 25, 25), ("dog", 1, 2, 9, 8), ("owl", 1, 1, 40, 50)]
    assert understood(tmp_path)["train"][2].objects == expected
    assert read_data(tmp_path).counts["shapes_without_boxes"] == 1


@pytest.mark.parametrize(
    "content", ['{"shapes": [{"label": "cat"}]}', '{"shapes": [', labelme_text(TRAIN[0]).encode("utf-16")]
)
def test_a_faulty_labelme_file_is_named_and_can_be_skipped(tmp_path, content):
    file = write(labelme_dataset(tmp_path) / "train/a.json", content)
    assert f"{file}: " in refused(tmp_path)
    assert understood(tmp_path, skip_bad=True)["train"] == TRAIN[1:]


def test_a_cvat_project_keeps_its_subsets_however_it_is_opened(tmp_path):
    file = cvat_dataset(tmp_path, {"Train": TRAIN, "Validation": VAL})
    inspect_data(tmp_path, save_yaml=tmp_path / "saved.yaml")
    assert understood(tmp_path) == understood(file) == understood(tmp_path / "saved.yaml") == SPLITS
    assert understood(tmp_path / "images/Validation", "val") == {"val": VAL}


def test_each_cvat_shape_gives_the_box_around_it_or_is_counted(tmp_path):
    extra = """<box label="cat" xtl="10" ytl="20" xbr="30" ybr="30" rotation="90"/>
        <ellipse label="dog" cx="30" cy="30" rx="10" ry="4" rotation="270"/>
        <polygon label="owl" points="1,2;9,3;4,8"/><mask label="owl" rle="0, 20" left="3" top="4" width="5" height="4"/>
        <points label="cat" points="3,3"/><tag label="night"/>"""
    cvat_dataset(tmp_path, {"default": TRAIN + VAL}, extra)
    splits = understood(tmp_path)
    objects = [("cat", 15, 15, 25, 35), ("dog", 26, 20, 34, 40), ("owl", 1, 2, 9, 8), ("owl", 3, 4, 8, 8)]
    assert sorted(splits["train"] + splits["val"]) == [*TRAIN[:2], TRAIN[2]._replace(objects=objects), *VAL]
    assert read_data(tmp_path).counts["shapes_without_boxes"] == 1


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ('<box label="cat" xtl="one"/>', "line 10: xtl of the <box> is 'one'"),
        ("<box>", "not valid XML"),
        ('</image><track label="cat"/><image>', "'CVAT for video'"),
    ],
)
def test_a_fault_in_cvats_file_is_named(tmp_path, extra, cause):
    file = cvat_dataset(tmp_path, {"default": TRAIN + VAL}, extra)
    message = refused(tmp_path)
    assert str(file) in message and cause in message


CREATE_ML = '[{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 9, "y": 9, "width": 4}}]}]'


@pytest.mark.parametrize("has_yaml", [False, True])
@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("KITTI", "labels/{}.txt", "Car 0.00 0 -1.5 50.0 30.0 90.0 60.0 1.6 1.7 3.9 -0.6 1.7 46.7 -1.5\r\n"),
        ("KITTI", "label_2/{}.txt", "DontCare -1 -1 -10 5 3 9 6 -1 -1 -1 -1000 -1000 -1000 -10\n"),
        ("VisDrone", "annotations/{}.txt", "50,30,40,30,1,4,0,0\n"),
        ("DOTA", "labelTxt/{}.txt", "gsd:0.1\n1 1 9 1 9 9 1 9 plane 0\n"),
        ("CSV", "images/_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n"),
        ("CSV", "boxes.csv", "\ufeffimage_id;label;x;y;w;h\r\na;cat;1;2;3;4\r\n"),
        ("CSV", "boxes.csv", "images/a.jpg,8,4,40,20,cat\n"),
        ("CreateML", "annotations.json", CREATE_ML),
        ("CreateML", "images/{}.json", CREATE_ML),
    ],
)
def test_other_formats_are_refused_under_their_names(tmp_path, name, file, text, has_yaml):
    write_images(tmp_path / "images", TRAIN)
    paths = [write(tmp_path / file.format(picture.name), text) for picture in TRAIN]
    if has_yaml:
        write(tmp_path / "data.yaml", "train: images\nnames: [cat]\n")
    assert f"{paths[0]}: holds {name} labels" in refused(tmp_path, skip_bad=True)
    if paths[0].suffix != ".txt":
        assert f"holds {name} labels" in refused(paths[0])

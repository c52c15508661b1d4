import pytest
from PIL import ExifTags, Image

from detlab.data.readers import read_data
from tests.data.written import CLASSES, SPLITS, TRAIN, refused, understood, voc_dataset, voc_text, write

CLEAN = voc_text(TRAIN[0])
PART = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"


@pytest.fixture
def label(tmp_path):
    return voc_dataset(tmp_path) / "Annotations/a.xml"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        ('<?xml version="1.0" encoding="UTF-16"?>' + CLEAN).encode("utf-16"),
        CLEAN.replace(">8<", ">\n 8.0 <").replace(">cat<", "> cat\n<"),
        CLEAN.replace(">8<", ">8,0<"),
        CLEAN.replace(">80<", ">0<").replace("<height>40", "<height>0"),
        CLEAN.replace(">80<", "><"),
        CLEAN.replace("a.jpg", "b.jpg"),
        CLEAN.replace("<object>", f"<object>{PART}"),
        CLEAN.replace("<annotation>", '<annotation verified="yes" xmlns="urn:voc"><!-- checked -->'),
        CLEAN.replace("xmin", "XMin").replace("<name>", "<difficult>Unspecified</difficult><name>"),
    ],
)
def test_other_spellings_give_the_clean_result(tmp_path, label, content):
    write(label, content)
    assert understood(tmp_path) == SPLITS


def test_coordinates_stay_as_written_and_difficult_objects_are_marked(tmp_path, label):
    write(label, CLEAN.replace(">8<", ">8.25<").replace("<name>dog", "<difficult>1</difficult><name>dog"))
    train = read_data(tmp_path).splits["train"]
    assert train.boxes[0].tolist() == [8.25, 4, 40, 20]
    assert train.crowd.tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (CLEAN.replace("<xmin>8</xmin>", ""), 4, "no <xmin>"),
        (CLEAN.replace(">8<", ">eight<"), 4, "<xmin> is 'eight'"),
        (CLEAN.replace(">8<", ">1,008<"), 4, "thousands or decimals"),
        (CLEAN.replace(">8<", ">nan<"), 4, "NaN"),
        (CLEAN.replace(">8<", ">50<"), 4, "corners are likely swapped"),
        (CLEAN.replace("dog", ""), 5, "no <name>"),
        (CLEAN.replace("dog", "cat & dog"), 5, "&amp;"),
        (CLEAN[:-20], 5, "not valid XML"),
        ('<annotations><image name="a.jpg"/></annotations>', 1, "<annotation>"),
        ("<annotation>" + "<a>" * 10_000, 1, "limit of 32 levels"),
        ('<!DOCTYPE a [<!ENTITY b "text">]><annotation>&b;</annotation>', 1, "entity"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_stops_with_file_line_and_cause(tmp_path, label, content, line, cause):
    write(label, content)
    message = refused(tmp_path)
    assert f"{label}, line {line}: " in message and cause in message


def test_one_split_alone_has_the_classes_of_all(tmp_path, label):
    assert read_data(tmp_path, ["val"]).splits["val"].classes == CLASSES


def test_a_yaml_orders_the_classes_and_catches_a_misspelt_one(tmp_path, label):
    write(tmp_path / "data.yaml", "names: [owl, dog, cat]\n")
    assert read_data(tmp_path).splits["train"].classes == ("owl", "dog", "cat")
    write(label, CLEAN.replace("dog", "dgo"))
    assert "Did you mean 'dog'" in refused(tmp_path)


def test_names_that_differ_only_in_case_are_reported(tmp_path, label):
    write(label, CLEAN.replace("dog", "Dog"))
    causes = " ".join(problem.cause for problem in read_data(tmp_path).problems)
    assert "'Dog' and 'dog' are two classes" in causes and "'dog' has boxes in val but none in train" in causes


def test_a_resized_image_takes_its_boxes_along_and_a_reshaped_one_stops(tmp_path, label):
    doubled = [(name, *(2 * value for value in box)) for name, *box in TRAIN[0].objects]
    write(label, voc_text(TRAIN[0]._replace(size=(160, 80), objects=doubled)))
    assert understood(tmp_path) == SPLITS
    assert read_data(tmp_path).counts["rescaled_images"] == 1
    write(label, voc_text(TRAIN[0]._replace(size=(40, 80))))
    assert "is 80×40, not 40×80 as written" in refused(tmp_path)


def test_names_that_look_the_same_are_one_class(tmp_path, label):
    write(label, CLEAN.replace("cat", "caf\u00e9 cat").replace("dog", "cafe\u0301\xa0 cat"))
    assert read_data(tmp_path).splits["train"].classes == ("café cat", *CLASSES)


def test_boxes_for_larger_images_of_no_stated_size_are_not_hidden_by_clipping(tmp_path, label):
    objects = [("cat", left, 10, left + 8, 30) for left in range(0, 240, 20)]
    write(label, voc_text(TRAIN[0]._replace(size=(0, 0), objects=objects)))
    assert "likely shrunk after labelling" in refused(tmp_path, skip_bad=True)


def test_upright_boxes_under_a_sideways_size_are_not_turned(tmp_path, label):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 80)).save(tmp_path / "JPEGImages/a.jpg", exif=exif)
    write(label, voc_text(TRAIN[0]._replace(size=(40, 80))))
    assert "is 80×40, not 40×80 as written" in refused(tmp_path)


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ((8, 4, 8, 20), [(8, 4, 9, 20)]),
        ((8, 4, 40, 4), [(8, 4, 40, 5)]),
        ((80, 4, 80, 20), [(79, 4, 80, 20)]),
        ((8, 4, 8, 4), []),
        ((90, 4, 90, 20), []),
    ],
)
def test_equal_bounds_are_one_pixel_wide_but_a_mere_click_is_no_box(tmp_path, label, written, expected):
    write(label, voc_text(TRAIN[0]._replace(objects=[("cat", *written)])))
    assert understood(tmp_path)["train"][0].objects == [("cat", *box) for box in expected]
    assert read_data(tmp_path).counts["zero_area_boxes"] == 1 - len(expected)

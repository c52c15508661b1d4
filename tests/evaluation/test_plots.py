import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from detlab.evaluation.matching import match
from detlab.evaluation.plots import confusion_pairs, plot_precision_recall, plot_samples
from detlab.evaluation.scoring import write_evaluation
from detlab.utils import drawing
from detlab.utils.errors import DetlabError
from tests.evaluation.cases import CAT, DOG, make_case, read_case, row_of_boxes

BACKGROUND = 2


def test_confusion_counts_each_object_and_detection_once(tmp_path):
    objects = [(0, CAT, 0), (1, CAT, 0), (2, DOG, 0), (3, DOG, 1)]
    detections = [(0, DOG, 0.9), (0, CAT, 0.8), (1, DOG, 0.7), (3, DOG, 0.6), (3, DOG, 0.5), (4, CAT, 0.4)]
    counts = Counter(zip(*confusion_pairs(*row_of_boxes(tmp_path, objects, detections)), strict=True))
    assert counts == {(CAT, DOG): 2, (DOG, BACKGROUND): 1, (BACKGROUND, CAT): 1}


def test_the_best_box_decides_a_confusion_and_two_classes_on_one_spot_are_none(tmp_path):
    objects = [(0, CAT, 0), (2, CAT, 0), (2.1, DOG, 0)]
    detections = [(0.1, DOG, 0.9), (0, CAT, 0.8), (2, DOG, 0.7), (2.1, CAT, 0.6)]
    counts = Counter(zip(*confusion_pairs(*row_of_boxes(tmp_path, objects, detections)), strict=True))
    assert counts == {(CAT, DOG): 1, (BACKGROUND, CAT): 1, (CAT, CAT): 1, (DOG, DOG): 1}


def test_a_class_has_its_colour_in_the_curves_as_on_the_boxes(tmp_path):
    plot_precision_recall(tmp_path / "curves.svg", match(*row_of_boxes(tmp_path, [(0, DOG, 0)], [(0, DOG, 0.9)])))
    drawn = (tmp_path / "curves.svg").read_text()
    assert drawing.colour(DOG) in drawn and drawing.colour(CAT) not in drawn


def pictures_with_name(name, folder):
    content, results = make_case(0, classes=1)
    content["categories"][0]["name"] = name
    truth, detections = read_case(folder, content, results)
    plot_precision_recall(folder / "curves.png", match(truth, detections))
    tile = drawing.Tile(np.zeros((40, 40, 3), np.uint8), np.array([[5, 5, 30, 30]]), np.array([0]), [name])
    drawing.save_sheet(folder / "sheet.png", [tile])
    return [(folder / file).read_bytes() for file in ("curves.png", "sheet.png")]


def test_chinese_names_are_drawn_where_a_font_has_them(tmp_path):
    if not drawing.font_file("猫狗"):
        pytest.skip("No Chinese font is installed")
    cat, dog = (pictures_with_name(name, tmp_path) for name in "猫狗")  # a missing glyph looks the same for both
    assert cat[0] != dog[0] and cat[1] != dog[1]


def test_a_name_that_no_font_has_is_drawn_as_its_number(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "_system_fonts", list)
    assert pictures_with_name("猫", tmp_path) == pictures_with_name("class 0", tmp_path)


@pytest.mark.parametrize("size", [{"classes": 30, "objects": 90}, {"detections": 0}, {"objects": 0}], ids=str)
def test_every_picture_is_drawn(tmp_path, size):
    content, results = make_case(0, **size)
    content["categories"][0]["name"] = "_$\\broken{$ 細胞"
    results += [item | {"bbox": [900, -2000, 50, 3000], "score": 1} for item in results[:1]]  # beside its image
    Image.new("L", (180, 180), 128).save(tmp_path / "image.png")
    write_evaluation(tmp_path, *read_case(tmp_path, content, results), image_path=lambda _: tmp_path / "image.png")
    for name in ("precision_recall.png", "confusion_matrix.png", "samples.jpg"):
        with Image.open(tmp_path / name) as picture:
            assert np.asarray(picture).std() > 5
    page = (tmp_path / "report.html").read_text()
    assert "_$\\broken{$ 細胞" in page and not re.search(r"[ >\"]nan\b", page)


def test_an_unreadable_sample_is_named(tmp_path):
    truth, detections = read_case(tmp_path, *make_case(0))
    with pytest.raises(DetlabError, match=r"absent.png: cannot be read"):
        plot_samples(tmp_path / "samples.jpg", truth, detections, lambda _: tmp_path / "absent.png", confidence=0.5)

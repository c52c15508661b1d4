from collections import Counter

import numpy as np
import pytest
from PIL import Image

from detlab.evaluation.coco_files import read_detections, read_ground_truth
from detlab.evaluation.matching import match
from detlab.evaluation.plots import confusion_pairs, plot_samples
from detlab.evaluation.scores import best_confidence
from detlab.evaluation.scoring import write_evaluation
from detlab.utils.errors import DetlabError
from tests.evaluation.cases import make_case, write_case

CAT, DOG, BACKGROUND = range(3)


def read_case(folder, content, results):
    ground_truth, predictions = write_case(folder, content, results)
    truth = read_ground_truth(ground_truth)
    return truth, read_detections(predictions, truth)


def row_of_boxes(folder, objects, detections):
    """Objects as (place, class, crowd), and detections as (place, class, score)."""

    def at(place, label):
        return {"image_id": 1, "category_id": label, "bbox": [50 * place, 0, 40, 40]}

    annotations = [at(place, label) | {"iscrowd": crowd} for place, label, crowd in objects]
    content = {"images": [{"id": 1}], "categories": [{"id": CAT}, {"id": DOG}], "annotations": annotations}
    return read_case(folder, content, [at(place, label) | {"score": score} for place, label, score in detections])


def test_confusion_counts_each_object_and_detection_once(tmp_path):
    objects = [(0, CAT, 0), (1, CAT, 0), (2, DOG, 0), (3, DOG, 1)]
    detections = [(0, DOG, 0.9), (0, CAT, 0.8), (1, DOG, 0.7), (3, DOG, 0.6), (3, DOG, 0.5), (4, CAT, 0.4)]
    counts = Counter(zip(*confusion_pairs(*row_of_boxes(tmp_path, objects, detections)), strict=True))
    assert counts == {(CAT, CAT): 1, (CAT, DOG): 1, (DOG, BACKGROUND): 1, (BACKGROUND, DOG): 1, (BACKGROUND, CAT): 1}


def test_the_confidence_is_that_of_the_best_f1(tmp_path):
    objects = [(place, CAT, 0) for place in range(3)]
    detections = [(0, CAT, 0.9), (1, CAT, 0.6), (5, CAT, 0.5), (6, CAT, 0.4), (7, CAT, 0.3), (2, CAT, 0.2)]
    assert best_confidence(match(*row_of_boxes(tmp_path, objects, detections))) == 0.6


@pytest.mark.parametrize("size", [{"classes": 30, "objects": 90}, {"detections": 0}, {"objects": 0}], ids=str)
def test_every_picture_is_drawn(tmp_path, size):
    content, results = make_case(0, **size)
    content["categories"][0]["name"] = "_$\\broken{$ 細胞"
    Image.new("L", (180, 180), 128).save(tmp_path / "image.png")
    write_evaluation(tmp_path, *read_case(tmp_path, content, results), image_path=lambda _: tmp_path / "image.png")
    for name in ("precision_recall.png", "confusion_matrix.png", "samples.jpg"):
        with Image.open(tmp_path / name) as picture:
            assert np.asarray(picture).std() > 5


def test_an_unreadable_sample_is_named(tmp_path):
    truth, detections = read_case(tmp_path, *make_case(0))
    with pytest.raises(DetlabError, match=r"absent.png: cannot be read as an image"):
        plot_samples(tmp_path / "samples.jpg", truth, detections, lambda _: tmp_path / "absent.png", confidence=0.5)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detlab.ablation.resampling import (
    image_weights,
    inflation_factor,
    resample,
    resample_classes,
    weighted_average_precision,
)
from detlab.evaluation.coco_files import read_detections, read_ground_truth
from detlab.evaluation.matching import match
from detlab.evaluation.scores import Curves, defined_mean
from detlab.utils.errors import DetlabError
from tests.evaluation.cases import judge, make_case, write_case


def table_of(folder, content, results):
    ground_truth, predictions = write_case(folder, content, results)
    truth = read_ground_truth(ground_truth)
    return match(truth, read_detections(predictions, truth))


def repeated(content, results, weights):
    """The case with each image really there as many times as its weight."""
    copies = {
        image["id"]: range(100 * image["id"], 100 * image["id"] + weight)
        for image, weight in zip(content["images"], weights, strict=True)
    }
    annotations, results = (
        [item | {"image_id": copy} for item in items for copy in copies[item["image_id"]]]
        for items in (content["annotations"], results)
    )
    images = [{"id": copy} for ids in copies.values() for copy in ids]
    annotations = [item | {"id": number} for number, item in enumerate(annotations, start=1)]
    return content | {"images": images, "annotations": annotations}, results


@given(st.integers(0, 2**32), st.lists(st.integers(0, 4), min_size=5, max_size=5))
def test_weights_equal_pycocotools_on_repeated_images(tmp_path_factory, seed, weights):
    case, weights = make_case(seed, detections=90, ties=False), [1, *weights]
    ours = weighted_average_precision(Curves(table_of(tmp_path_factory.mktemp("case"), *case)), np.array(weights))
    expected = judge(*repeated(*case, weights))[0][0]
    assert defined_mean(ours) == pytest.approx(expected, abs=1e-9)


def test_each_draw_is_the_ap_of_a_set_of_the_same_size(tmp_path):
    case = make_case(1, ties=False)
    table = table_of(tmp_path, *case)
    draws = resample(table, draws=20)
    assert len(draws) == 20
    for drawn, weights in zip(draws, image_weights(table.truth), strict=False):
        assert weights.sum() == len(case[0]["images"])
        assert drawn == pytest.approx(judge(*repeated(*case, weights))[0][0], abs=1e-9)


@pytest.mark.parametrize(("size", "place"), [("small", 3), ("medium", 4), ("large", 5)])
def test_a_draw_of_one_size_is_that_of_pycocotools(tmp_path, size, place):
    case = make_case(1, ties=False)
    table = table_of(tmp_path, *case)
    expected = judge(*repeated(*case, next(image_weights(table.truth))))[0][place]
    assert defined_mean(resample_classes(table, draws=1, size=size)[0]) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("classes", "expected"), [(1, (20 / 19) ** 0.5), (20, (0.64 / 0.36) ** 0.5)])
def test_draws_are_widened_where_classes_are_rare(tmp_path, classes, expected):
    """A class in one of 20 images is drawn with chance p = 0.64: a variance of (1 - p) / p, where new sets give 1."""
    content = {
        "images": [{"id": key} for key in range(20)],
        "categories": [{"id": key} for key in range(classes)],
        "annotations": [{"image_id": key, "category_id": key % classes, "bbox": [0, 0, 9, 9]} for key in range(20)],
    }
    assert inflation_factor(table_of(tmp_path, content, []).truth) == pytest.approx(expected, rel=0.04)


def test_a_set_with_no_objects_is_drawn_again(tmp_path):
    content, _ = make_case(0, objects=1)
    content["annotations"][0]["iscrowd"] = 0
    assert resample(table_of(tmp_path, content, []), draws=50).tolist() == [0] * 50


def test_ground_truth_with_no_objects_is_refused(tmp_path):
    with pytest.raises(DetlabError, match="no objects to find"):
        resample(table_of(tmp_path, *make_case(0, objects=0)), draws=20)

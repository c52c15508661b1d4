import json
import subprocess
import sys
from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detlab.evaluation import matching, pairing
from detlab.evaluation.coco_files import read_detections, read_ground_truth
from detlab.evaluation.scoring import score_files, write_evaluation
from tests.evaluation.cases import judge, make_case, write_case


def assert_exact(paths):
    scores = score_files(*paths)
    figures, per_class = judge(*(json.loads(path.read_text()) for path in paths))
    assert list(scores.metrics.values()) == pytest.approx(figures, abs=1e-9)
    assert scores.per_class == pytest.approx(per_class, abs=1e-9)
    return scores


def one_image(boxes, *, first_id=1):
    """A case in which each box is an object, and is detected perfectly."""
    located = [{"image_id": 1, "category_id": 1, "bbox": box} for box in boxes]
    annotations = [
        item | {"id": number, "area": item["bbox"][2] * item["bbox"][3], "iscrowd": 0}
        for number, item in enumerate(located, first_id)
    ]
    content = {"images": [{"id": 1}], "categories": [{"id": 1, "name": "cell"}], "annotations": annotations}
    return content, [item | {"score": 0.9} for item in located]


@pytest.mark.parametrize(
    ("ground_truth", "results"),
    [
        ("evaluation/instances_val2014_100.json", "evaluation/instances_val2014_fakebbox100_results.json"),
        ("coco/annotations/instances_val206.json", "evaluation/val206_yolov5n_results.json"),
    ],
)
@pytest.mark.slow
def test_real_files_score_as_in_pycocotools(real_data, ground_truth, results):
    assert_exact([real_data / ground_truth, real_data / results])


@given(st.integers(0, 2**32), st.integers(1, 8), st.integers(1, 3), st.integers(0, 40), st.integers(1, 250))
def test_generated_files_score_as_in_pycocotools(tmp_path_factory, seed, images, classes, objects, detections):
    case = make_case(seed, images=images, classes=classes, objects=objects, detections=detections)
    assert_exact(write_case(tmp_path_factory.mktemp("case"), *case))


def test_pairs_found_in_batches_score_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(pairing, "PAIRS_AT_ONCE", 7)
    assert_exact(write_case(tmp_path, *make_case(0)))


@pytest.mark.parametrize("at_once", [1, 60])
def test_classes_matched_in_parts_score_the_same(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(matching, "DETECTIONS_AT_ONCE", at_once)
    assert_exact(write_case(tmp_path, *make_case(0, classes=3, detections=150)))


@pytest.mark.parametrize("found", [7, 14, 28, 35, 57, 70])
def test_a_recall_on_a_level_rounds_as_in_pycocotools(tmp_path, found):
    content, results = one_image([[20 * index, 0, 10, 10] for index in range(100)])
    assert_exact(write_case(tmp_path, content, results[:found]))


@pytest.mark.parametrize("misses", range(12))
def test_one_hit_after_some_misses(tmp_path, misses):
    content, [hit] = one_image([[0, 0, 10, 10]])
    results = [hit | {"bbox": [50, 50, 10, 10], "score": 1}] * misses + [hit]
    assert score_files(*write_case(tmp_path, content, results)).metrics["AP"] == pytest.approx(1 / (misses + 1))


def test_text_ids_break_ties_as_in_pycocotools(tmp_path):
    content, results = make_case(1, images=12)
    for image in content["images"]:
        image["id"] = f"frame{image['id']}"
    for item in content["annotations"] + results:
        item["image_id"] = f"frame{item['image_id']}"
    assert_exact(write_case(tmp_path, content, results))


def test_an_area_on_a_bound_is_of_both_sizes(tmp_path):
    metrics = assert_exact(write_case(tmp_path, *one_image([[0, 0, 32, 32]]))).metrics
    assert [metrics["APs"], metrics["APm"], metrics["APl"]] == [1, 1, None]


@pytest.mark.parametrize("evaluator", ["detlab", "pycocotools"])
class TestEitherEvaluator:
    def test_annotation_id_0_is_matched(self, tmp_path, evaluator):
        paths = write_case(tmp_path, *one_image([[5, 5, 50, 50]], first_id=0))
        assert score_files(*paths, evaluator=evaluator).metrics["AP"] == pytest.approx(1)

    def test_no_detections_score_0_and_no_objects_score_none(self, tmp_path, evaluator):
        content, _ = one_image([[5, 5, 50, 50]])
        content["categories"].append({"id": 0, "name": "absent"})
        scores = score_files(*write_case(tmp_path, content, []), evaluator=evaluator)
        assert (scores.metrics["AP"], scores.metrics["AR100"], scores.metrics["APs"]) == (0, 0, None)
        assert scores.per_class == {"cell": 0, "absent": None}

    def test_over_100_objects_also_get_a_cap_that_fits(self, tmp_path, evaluator):
        paths = write_case(tmp_path, *one_image([[20 * index, 0, 10, 10] for index in range(125)]))
        scores = score_files(*paths, evaluator=evaluator)
        assert scores.metrics["AR100"] == pytest.approx(100 / 125)
        assert scores.metrics["AP"] == pytest.approx(81 / 101)
        assert (scores.dense.cap, scores.dense.AP, scores.dense.AR) == pytest.approx((300, 1, 1))
        assert (scores.mAP, scores.mAP50, scores.dense.per_class["cell"]) == pytest.approx((1, 1, 1))


def test_both_evaluators_agree_on_a_dense_image(tmp_path):
    paths = write_case(tmp_path, *make_case(2, images=1, classes=1, objects=130, detections=320))
    ours, reference = assert_exact(paths), score_files(*paths, evaluator="pycocotools")
    assert ours.metrics == pytest.approx(reference.metrics, abs=1e-9)
    assert astuple(ours.dense)[:4] == pytest.approx(astuple(reference.dense)[:4], abs=1e-9)
    assert ours.dense.per_class == pytest.approx(reference.dense.per_class, abs=1e-9)


def test_written_files_keep_the_ids_and_suit_pycocotools(tmp_path):
    content, results = make_case(3)
    content["annotations"][0]["id"] = 0
    given_paths = write_case(tmp_path / "given", content, results)
    truth = read_ground_truth(given_paths[0])
    write_evaluation(tmp_path / "out", truth, read_detections(given_paths[1], truth), plots=False)

    written = [tmp_path / "out" / path.name for path in given_paths]
    assert assert_exact(written) == score_files(*given_paths)
    assert json.loads(written[1].read_text()) == results


@given(st.lists(st.integers(0, 2**31 - 1) | st.integers(0, 5)))
def test_stable_order_is_a_stable_argsort(keys):
    keys = np.array(keys, np.int64)
    assert pairing.stable_order(keys).tolist() == np.argsort(keys, kind="stable").tolist()


@given(st.lists(st.floats(allow_nan=False) | st.sampled_from([0.0, -0.0, 0.5, -0.5])))
def test_falling_keys_put_the_largest_first(values):
    values = np.array(values, np.float64)
    assert pairing.stable_order(pairing.descending_keys(values)).tolist() == np.argsort(-values, kind="stable").tolist()


@pytest.mark.slow
def test_scoring_and_comparing_files_import_no_torch(tmp_path):
    code = """
import sys
from pathlib import Path
from detlab.ablation.comparison import compare
from detlab.evaluation.scoring import score_files
score_files(Path(sys.argv[1]), Path(sys.argv[2]))
compare(gt=sys.argv[1], detections=[sys.argv[2]] * 2, draws=20)
print(sorted({"torch", "matplotlib"} & set(sys.modules)))
"""
    paths = write_case(tmp_path, *make_case(4))
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True).strip() == "[]"

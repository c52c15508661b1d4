import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from detlab.evaluation import coco_files
from detlab.evaluation.scoring import score_files
from detlab.utils.errors import DetlabError
from tests.evaluation.cases import make_case, write_case

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "7", "inf", "-1e999", 1e308]),
    lambda values: st.lists(values, max_size=5) | st.lists(values, min_size=4, max_size=4),
    max_leaves=5,
)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("results", {"image_id": 999}, r"predictions.json: \$\[2\] has the `image_id` 999.*same split"),
        ("results", {"category_id": 999}, r"predictions.json: \$\[2\] has the `category_id` 999.*category ids"),
        ("results", {"bbox": [1, 2, 3]}, r"predictions.json: .*\$\[2\].bbox.*left, top, width, height"),
        ("results", {"bbox": [1, 2, 3, 4, 5]}, r"predictions.json: .*\$\[2\].bbox"),
        ("results", {"bbox": [1, 2, 3, "inf"]}, r"predictions.json: \$\[2\] has a `bbox` that is not finite"),
        ("results", {"score": None}, r"predictions.json: .*\$\[2\].score"),
        ("results", {"score": "nan"}, r"predictions.json: \$\[2\] has a `score` that is not finite"),
        ("results", {"score": float("nan")}, r"predictions.json\b.*byte \d+.*no NaN"),
        ("annotations", {"image_id": 999}, r"ground_truth.json: \$.annotations\[2\] has the `image_id` 999"),
        ("annotations", {"bbox": [9, 9, -3, 4]}, r"ground_truth.json: \$.annotations\[2\] .*negative width"),
        ("annotations", {"area": -1}, r"ground_truth.json: \$.annotations\[2\] has an impossible `area`"),
        ("images", {"id": None}, r"ground_truth.json: .*\$.images\[2\].id"),
    ],
)
def test_a_bad_item_is_named(tmp_path, part, change, message):
    content, results = make_case(0)
    (content | {"results": results})[part][2].update(change)
    with pytest.raises(DetlabError, match=message):
        score_files(*write_case(tmp_path, content, results))


@pytest.mark.parametrize(
    "damaged", [b"", b'[{"image_id": 1', b"\xff\xfe[\x00]\x00", b'[{"extra": ' + b"[" * 100_000], ids=len
)
def test_a_damaged_file_is_named(tmp_path, damaged):
    ground_truth, results = write_case(tmp_path, *make_case(0))
    results.write_bytes(damaged)
    with pytest.raises(DetlabError, match=r"predictions.json\b.*(Save it|nested too deeply)"):
        score_files(ground_truth, results)


def test_swapped_missing_and_oversized_files_are_refused(tmp_path, monkeypatch):
    ground_truth, results = write_case(tmp_path, *make_case(0))
    with pytest.raises(DetlabError, match=r"predictions.json: .*COCO ground truth is an object"):
        score_files(results, ground_truth)
    with pytest.raises(DetlabError, match=r"absent.json: cannot be read"):
        score_files(ground_truth, tmp_path / "absent.json")
    monkeypatch.setattr(coco_files, "SIZE_LIMIT", 100)
    with pytest.raises(DetlabError, match=r"ground_truth.json: .*over the limit"):
        score_files(ground_truth, results)


@pytest.mark.parametrize("part", ["images", "categories"])
def test_a_repeated_id_is_refused(tmp_path, part):
    content, results = make_case(0)
    content[part].append(content[part][0])
    with pytest.raises(DetlabError, match=rf"\$.{part} has the id \d+ 2 times"):
        score_files(*write_case(tmp_path, content, results))


def test_other_spellings_score_the_same(tmp_path):
    content, results = make_case(0)
    expected = score_files(*write_case(tmp_path, content, results))
    for item in results:
        item.update(image_id=str(item["image_id"]), category_id=float(item["category_id"]), segmentation=[[1, 2]])
    for item in content["annotations"]:
        item["iscrowd"] = bool(item["iscrowd"]) if item["id"] % 2 else float(item["iscrowd"])
        if item["area"] == item["bbox"][2] * item["bbox"][3]:
            del item["area"], item["id"]
    ground_truth, predictions = write_case(tmp_path, content, results)
    ground_truth.write_text(json.dumps(content, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert score_files(ground_truth, predictions) == expected


def test_classes_that_share_a_name_stay_apart(tmp_path):
    content, results = make_case(0, classes=2)
    for category in content["categories"]:
        category["name"] = "cell"
    names = list(score_files(*write_case(tmp_path, content, results)).per_class)
    assert names == [f"cell (id {category['id']})" for category in content["categories"]]


@settings(max_examples=150)
@given(st.sampled_from(["images", "categories", "annotations", "results"]), JSON_VALUES, st.data())
def test_any_value_gives_fractions_or_a_clear_error(tmp_path_factory, part, value, data):
    content, results = make_case(0, objects=4, detections=6)
    item = (content | {"results": results})[part][0]
    item[data.draw(st.sampled_from(sorted(item)))] = value
    with suppress(DetlabError):
        metrics = score_files(*write_case(tmp_path_factory.getbasetemp() / "any", content, results)).metrics
        assert all(figure is None or 0 <= figure <= 1 for figure in metrics.values())

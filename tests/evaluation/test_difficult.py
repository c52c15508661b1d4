"""Pascal VOC's difficult objects excuse only a detection that matches them by IoU."""

import json

import pytest

import detlab
from detlab.data.readers import read_data
from tests.data.written import Picture, voc_text, write, write_images

PICTURE = Picture("a", (200, 200), [("cat", 0, 0, 120, 120), ("cat", 150, 150, 190, 190)])


@pytest.mark.parametrize("evaluator", ["detlab", "pycocotools"])
@pytest.mark.parametrize(("side", "ap"), [(20, 0.25), (118, 1)])
def test_boxes_inside_a_difficult_object_are_false_unless_they_match_it(tmp_path, evaluator, side, ap):
    write_images(tmp_path / "voc/JPEGImages", [PICTURE])
    write(
        tmp_path / "voc/Annotations/a.xml", voc_text(PICTURE).replace("</name>", "</name><difficult>1</difficult>", 1)
    )
    data = write(tmp_path / "voc/data.yaml", "train: JPEGImages\nval: JPEGImages\n")
    boxes = [*([corner, corner, side, side] for corner in range(3)), [150, 150, 40, 40]]
    item = {"image_id": 1, "category_id": 1, "category_name": "cat", "file_name": "a.jpg"}
    results = [item | {"bbox": box, "score": 0.9 - place / 10} for place, box in enumerate(boxes)]
    file = write(tmp_path / "results.json", json.dumps(results))
    result = detlab.val(data=data, detections=file, evaluator=evaluator, out=tmp_path / "out")
    assert result.mAP50 == pytest.approx(ap)

    truth, found = tmp_path / "out/ground_truth.json", tmp_path / "out/predictions.json"
    assert detlab.val(gt=truth, detections=found).metrics == pytest.approx(result.metrics)
    assert pytest.approx(result.mAP) == detlab.compare(gt=truth, detections=[found, found], draws=20).arms[0].AP
    assert read_data(write(data, f"val: [JPEGImages, {truth}]\n"), ["val"]).splits["val"].difficult
    write(truth, truth.read_text().replace('"crowds_are_difficult":true,', ""))
    assert detlab.val(gt=truth, detections=found).mAP50 == pytest.approx(1)

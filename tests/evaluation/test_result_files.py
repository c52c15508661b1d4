"""Other programs' results, in which every object is found exactly."""

import json
import shutil

import pytest
from PIL import Image

import detlab
from detlab.cli.main import main
from detlab.evaluation.result_files import COCO_CATEGORY_IDS
from detlab.utils.errors import DetlabError

BOX = [60, 30, 80, 60]
NAMES = {
    "padded": ["001000", "001001", "001002", "001003"],
    "counted": ["1", "10", "2", "3"],
    "counted like ids": ["1", "2", "03", "4"],
    "words": ["a b", "cat.v2", "猫", "7x"],
}


def write_data(folder, stems, labels, classes=("a", "b")):
    """One object in each image. The training images have the same names."""
    for split in ("train", "val"):
        for index, (stem, label) in enumerate(zip(stems, labels, strict=True)):
            image, text = folder / f"images/{split}/{stem}.png", folder / f"labels/{split}/{stem}.txt"
            for path in (image, text):
                path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (200, 120), (9 * index, len(split), 0)).save(image)
            text.write_text(f"{label} .5 .5 .4 .5\n")
    (folder / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list(classes)}\n")
    return folder / "data.yaml"


def results(folder, stems, categories, *, named=True, **extra):
    items = [
        {"image_id": int(stem) if stem.isdecimal() else stem, "category_id": category, "bbox": BOX, "score": 0.9}
        | ({"file_name": f"{stem}.png"} if named else {})
        | extra
        for stem, category in zip(stems, categories, strict=True)
    ]
    (folder / "found.json").write_text(json.dumps(items))
    return folder / "found.json"


@pytest.mark.parametrize("labels", [[0, 0, 0, 0], [0, 1, 1, 0], [1, 1, 1, 1]], ids=str)
@pytest.mark.parametrize("names", NAMES)
def test_ultralytics_results_score_100_on_the_data_and_on_its_ground_truth(names, labels, tmp_path, monkeypatch):
    for name in ("plot_precision_recall", "plot_confusion", "plot_samples"):
        monkeypatch.setattr(f"detlab.evaluation.plots.{name}", lambda *_, **__: None)
    monkeypatch.setattr("detlab.evaluation.report.write_report", lambda *_: None)
    data = write_data(tmp_path, NAMES[names], labels)
    found = results(tmp_path, NAMES[names], [label + 1 for label in labels])
    assert detlab.val(data=data, detections=found, out=tmp_path / "out").mAP == 1
    for file in (found, tmp_path / "out/predictions.json"):
        assert detlab.val(gt=tmp_path / "out/ground_truth.json", detections=file).mAP == 1


def test_ultralytics_writes_cocos_ids_for_coco(tmp_path):
    labels = [0, 11, 60, 79]
    data = write_data(tmp_path, NAMES["padded"], labels, [f"class {label}" for label in range(80)])
    assert [COCO_CATEGORY_IDS[label] for label in labels] == [1, 13, 67, 90]
    assert detlab.val(data=data, detections=results(tmp_path, NAMES["padded"], [1, 13, 67, 90])).mAP == 1


def test_ids_with_one_reading_are_taken_and_with_two_are_refused(tmp_path, capsys):
    stems = NAMES["padded"]
    data = write_data(tmp_path, stems, [0, 0, 1, 1])
    for categories in ([0, 0, 1, 1], [1, 1, 2, 2]):
        assert detlab.val(data=data, detections=results(tmp_path, stems, categories, named=False)).mAP == 1
    assert main(["val", "--data", str(data), "--detections", str(results(tmp_path, stems, [1] * 4, named=False))]) == 2
    assert "category_id is ambiguous" in capsys.readouterr().err
    settled = results(tmp_path, stems, [1] * 4, named=False, category_name="a")
    assert detlab.val(data=data, detections=settled).per_class["b"] == 0


def test_image_ids_that_could_be_stems_or_numbers_are_refused(tmp_path):
    data = write_data(tmp_path, "012x", [0, 1, 0, 1])
    with pytest.raises(DetlabError, match="image_id is ambiguous"):
        detlab.val(data=data, detections=results(tmp_path, ["1", "2"], [0, 1], named=False))


def test_a_name_that_two_images_share_is_refused(tmp_path):
    data = write_data(tmp_path, ["day/1", "night/1"], [0, 1])
    with pytest.raises(DetlabError, match=r"several images are called '1\.png'"):
        detlab.val(data=data, detections=results(tmp_path, ["1", "1"], [1, 2]))


def test_shifted_category_ids_give_no_silent_zero_against_a_ground_truth_file(tmp_path):
    truth = {
        "images": [{"id": image} for image in range(4)],
        "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
        "annotations": [{"image_id": image, "category_id": 0, "bbox": BOX} for image in range(4)],
    }
    (gt := tmp_path / "gt.json").write_text(json.dumps(truth))
    found = results(tmp_path, "0123", [1] * 4, named=False)
    for command in (lambda: detlab.val(gt=gt, detections=found), lambda: detlab.compare(gt=gt, detections=[found] * 2)):
        with pytest.raises(DetlabError, match=r"mAP50 0\.0; as .*class numbers from 1, 100\.0"):
            command()
    assert detlab.val(gt=gt, detections=results(tmp_path, "0123", [1] * 4, named=False, category_name="b")).mAP == 0


def write_predicted(path, files, names):
    box = {"box": [60, 30, 140, 90], "score": 0.9, "label": 7}
    records = [
        {"file": str(file), "detections": [box | {"class": name}]} for file, name in zip(files, names, strict=True)
    ]
    path.write_text(json.dumps(records))
    return path


def test_predicts_own_file_is_matched_by_path_and_class_name(tmp_path):
    data, path = write_data(tmp_path, "0123", [0, 1, 0, 1]), tmp_path / "found.json"
    train, val = (sorted((tmp_path / "images" / split).iterdir()) for split in ("train", "val"))
    copies = sorted(shutil.copytree(val[0].parent, tmp_path / "photos").iterdir())
    for files, names in ((val, "aBab"), (copies, "abab"), (train + val, "bbbbabab")):
        assert detlab.val(data=data, detections=write_predicted(path, files, names)).mAP == 1
    for files, names, message in ((train, "abab", "lacks 4"), (val[1:], "bab", "lacks 1"), (val, "wxyz", "no name")):
        with pytest.raises(DetlabError, match=message):
            detlab.val(data=data, detections=write_predicted(path, files, names))


@pytest.mark.slow
def test_a_real_predict_run_scores_as_its_weights_do(tiny, tmp_path):
    weights = detlab.train(**tiny | {"epochs": 30}, out=tmp_path / "run").weights
    detlab.predict(weights, tiny["data"].parent / "images/val", conf=0.001, out=tmp_path / "out", pictures=False)
    scored = detlab.val(data=tiny["data"], detections=tmp_path / "out/predictions.json").mAP50
    assert scored > 0.05 and scored == pytest.approx(detlab.val(weights, tiny["data"]).mAP50, abs=0.1)


@pytest.mark.parametrize(
    "name", ["confusion_matrix.png", "precision_recall.png", "samples.jpg", "metrics.json", "report.html"]
)
def test_val_replaces_no_file(name, tmp_path):
    data, found = write_data(tmp_path, "01", [0, 1]), results(tmp_path, "01", [1, 2])
    (tmp_path / name).write_text("mine")
    with pytest.raises(DetlabError, match=f"already holds {name}"):
        detlab.val(data=data, detections=found, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize(
    "options", [{"split": "valid"}, {"evaluator": "coco"}, {"imgsz": 1}, {"batch": 0}, {"conf": 2}]
)
def test_vals_options_are_checked_in_python(options):
    with pytest.raises(DetlabError, match=f"{next(iter(options))} is"):
        detlab.val("weights.safetensors", "data.yaml", **options)

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from detlab.cli.main import main
from detlab.data.inspection import inspect_data
from detlab.utils.errors import DetlabError
from detlab.utils.files import write_json
from tests.data.written import SPLITS, TRAIN, VAL, snapshot, understood, write, write_coco, write_images, yolo_dataset


@pytest.fixture
def root(tmp_path):
    return yolo_dataset(tmp_path / "pets")


def test_the_report_counts_images_boxes_classes_and_sizes_and_writes_nothing(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before, report = snapshot(tmp_path), inspect_data(root, imgsz=80)
    train = report.splits["train"]
    assert (report.format, report.classes, report.problems) == ("YOLO text", ["cat", "dog", "owl"], [])
    assert (train.images, train.boxes, train.backgrounds, train.most_boxes, train.class_boxes) == (
        3,
        3,
        1,
        2,
        [1, 1, 1],
    )
    assert train.box_sizes == {"tiny": 0, "small": 2, "medium": 1, "large": 0}
    assert inspect_data(root, imgsz=24).splits["train"].box_sizes["tiny"] == 1
    assert snapshot(tmp_path) == before


def test_saved_coco_is_a_conversion_that_pycocotools_and_detlab_read(root, tmp_path):
    inspect_data(root, save_coco=tmp_path / "converted")
    saved = COCO(tmp_path / "converted/train.json")
    assert [item["bbox"] for item in saved.anns.values()] == [[8, 4, 32, 16], [20, 10, 40, 20], [4, 8, 32, 64]]
    shutil.copytree(root / "images", tmp_path / "converted/images")
    assert understood(tmp_path / "converted") == SPLITS


def test_saving_never_replaces_the_datasets_own_file(tmp_path):
    write_images(tmp_path, VAL)
    original = write_coco(tmp_path / "val.json", VAL).read_bytes()
    with pytest.raises(DetlabError, match="own files"):
        inspect_data(tmp_path, save_coco=tmp_path)
    assert (tmp_path / "val.json").read_bytes() == original


def test_a_sheet_shows_the_boxes_on_the_samples(root, tmp_path):
    for path in root.rglob("*.jpg"):
        Image.new("L", (80, 40), 128).save(path)
    written = inspect_data(root, out=tmp_path / "sheets").written
    assert [path.name for path in written] == ["train_samples.jpg", "val_samples.jpg"]
    assert (np.ptp(np.array(Image.open(written[0])), axis=2) > 80).sum() > 1000  # all colour comes from the boxes


def test_a_sheet_replaces_only_an_earlier_sheet(root, tmp_path):
    assert inspect_data(root, out=tmp_path).written == inspect_data(root, out=tmp_path).written
    write(tmp_path / "val_samples.jpg", (root / "images/val/d.jpg").read_bytes())
    before = snapshot(tmp_path)
    with pytest.raises(DetlabError, match="not written by detlab"):
        inspect_data(root, out=tmp_path)
    assert snapshot(tmp_path) == before


def test_the_command_prints_the_layout_and_saves_it(root, capsys):
    assert main(["check", "--data", str(root), "--save-yaml", str(root / "saved.yaml")]) == 0
    assert "  val: images/val; labels in labels/val\n" in capsys.readouterr().out
    assert understood(root / "saved.yaml") == SPLITS


def test_the_command_prints_json_and_exits_with_2_only_for_what_stops_training(root, capsys):
    write(root / "labels/train/b.txt", "2 0.95 0.5 0.2 0.2\n")
    assert main(["check", "--data", str(root), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["splits"]["val"]["images"], report["splits"]["val"]["boxes"]) == (2, 2)
    assert [(item["kind"], item["line"], item["stops"]) for item in report["problems"]] == [("clipped_boxes", 1, False)]

    write(root / "labels/val/e.txt", "\n9 0.5 0.5 0.2 0.2\n")
    assert main(["check", "--data", str(root), "--json"]) == 2
    printed = capsys.readouterr()
    assert json.loads(printed.out)["stops_training"] and "e.txt, line 2: class 9 is out of range" in printed.err
    assert main(["check", "--data", str(root)]) == 2
    assert "b.txt, line 1: the box reaches outside" in capsys.readouterr().out


def test_faults_in_the_test_split_are_listed_but_stop_nothing(tmp_path):
    yolo_dataset(tmp_path, {"train": TRAIN, "val": VAL[:1], "test": VAL[1:]})
    shutil.rmtree(tmp_path / "labels/test")
    report = inspect_data(tmp_path)
    assert {problem.split for problem in report.problems} == {"test"} and not report.stops_training


def test_a_mistyped_split_stops_but_data_shipped_for_scoring_alone_does_not(root):
    (root / "images/train").rename(root / "images/trian")
    assert inspect_data(root).stops_training
    shutil.rmtree(root / "images/trian")
    report = inspect_data(root)
    assert not report.stops_training and list(report.splits) == ["val"]
    assert "can be scored but not trained on" in report.problems[0].cause


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_file_name_that_is_not_text_is_reported(root, capsys):
    shutil.copy(root / "images/val/d.jpg", root / "images/val" / os.fsdecode(b"caf\xe9.jpg"))
    assert main(["check", "--data", str(root), "--json"]) == 2
    assert "caf?.jpg: the file's name is not UTF-8" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_folder_name_that_is_not_text_is_noted(root, capsys):
    (root / "data.yaml").unlink()
    write_images(root / os.fsdecode(b"caf\xe9"), VAL)
    assert main(["check", "--data", str(root), "--json"]) == 0
    assert "caf?: its images have no labels" in json.loads(capsys.readouterr().out)["notes"][0]


def test_saving_replaces_only_an_earlier_conversion(root):
    own = write_coco(root / "annotations/val.json", VAL)
    before = snapshot(root)
    with pytest.raises(DetlabError, match="not written by detlab"):
        inspect_data(root, save_coco=own.parent)
    assert snapshot(root) == before
    assert inspect_data(root, save_coco=root / "new").written == inspect_data(root, save_coco=root / "new").written


def test_what_check_writes_into_a_dataset_does_not_change_how_it_reads(tmp_path):
    write_images(tmp_path / "images", TRAIN + VAL)
    write_coco(tmp_path / "result.json", TRAIN + VAL)
    before = understood(tmp_path)
    write_json(tmp_path / "report.json", inspect_data(tmp_path, save_coco=tmp_path / "new", out=tmp_path / "new"))
    assert understood(tmp_path) == before
    with pytest.raises(DetlabError, match="holds the dataset's images"):
        inspect_data(tmp_path, out=tmp_path / "images")


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_any_class_name_is_printed_in_any_encoding_and_json_loses_nothing(root, encoding):
    write(root / "data.yaml", "names: [猫, café, 🦉]\n")
    command, environment = [sys.executable, "-m", "detlab", "check", "--data", root], {"PYTHONIOENCODING": encoding}
    assert rb"\u732b" in subprocess.check_output(command, env=os.environ | environment)
    printed = subprocess.check_output([*command, "--json"], env=os.environ | environment)
    assert json.loads(printed.decode("ascii"))["classes"] == ["猫", "café", "🦉"]

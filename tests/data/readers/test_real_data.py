import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from detlab.data.inspection import inspect_data
from detlab.data.readers import read_data
from detlab.utils.boxes import xyxy_to_xywh
from tests.data.written import snapshot, yolo_dataset


def totals(report):
    splits = report.splits.values()
    return sum(split.images for split in splits), sum(split.boxes for split in splits), len(report.classes)


@pytest.mark.parametrize(
    ("name", "expected"), [("bccd", (364, 4886, 3)), ("aquarium", (638, 4815, 7)), ("coco", (1706, 15487, 80))]
)
def test_real_datasets_open_as_they_are(real_data, name, expected):
    before = snapshot(real_data / name)
    report = inspect_data(real_data / name)
    assert totals(report) == expected and not report.stops_training
    assert snapshot(real_data / name) == before


def test_cocos_own_records_come_through_exactly(real_data):
    val = read_data(real_data / "coco", ["val"]).splits["val"]
    records = json.loads((real_data / "coco/annotations/instances_val206.json").read_text())["annotations"]
    expected = [(r["image_id"], r["category_id"], r["area"], r["iscrowd"], *r["bbox"]) for r in records]
    ids = np.array(val.image_ids)[val.box_images], np.array(val.category_ids)[val.labels]
    found = np.column_stack([*ids, val.areas, val.crowd, xyxy_to_xywh(val.boxes).round(9)])
    assert sorted(map(tuple, found.tolist())) == sorted(expected)


def add_blank_images(root):
    """Add the images that an export lacks, and count them and their boxes without detlab."""
    images = {}
    for file in root.rglob("*.xml"):
        tree, folder = ElementTree.parse(file), root / "JPEGImages" if file.parent != root else root
        size = [int(tree.findtext(f"size/{side}")) for side in ("width", "height")]
        images[folder / f"{file.stem}.jpg"] = size, len(tree.findall("object"))
    for file in root.rglob("*.json"):
        content = json.loads(file.read_text())
        for image in content.get("images", []):
            boxes = sum(item["image_id"] == image["id"] for item in content["annotations"])
            images[file.parent / image["file_name"]] = (image["width"], image["height"]), boxes
    for file in [*root.rglob("labels/*.txt"), *root.rglob("obj_*/*.txt")]:
        folder = file.parent.with_name(file.parent.name.replace("labels", "images"))
        images[folder / f"{file.stem}.jpg"] = (64, 48), len(file.read_text().split()) // 5
    for path, (size, _) in images.items():
        path.parent.mkdir(exist_ok=True)
        Image.new("L", size).save(path)
    return len(images), sum(boxes for _, boxes in images.values())


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("cvat_coco", 20),
        ("cvat_darknet", 20),
        ("cvat_voc_float", 20),
        ("labelstudio_yolo", 6),
        ("roboflow_coco", 13),
        ("roboflow_yolo", 21),
        ("voc_part_synthetic", 2),
    ],
)
def test_real_exports_open_as_they_are(real_data, tmp_path, name, classes):
    root = shutil.copytree(real_data / "exports" / name, tmp_path / name, copy_function=shutil.copyfile)
    for folder in root, *filter(lambda path: path.is_dir(), root.rglob("*")):
        folder.chmod(0o755)
    images, boxes = add_blank_images(root)
    before = snapshot(root)
    report = inspect_data(root)
    assert not report.stops_training
    assert totals(report) == (images - report.counts["missing_labels"], boxes, classes)
    assert snapshot(root) == before


def test_reading_imports_no_torch(tmp_path):
    program = (
        "import sys; from detlab.data.inspection import *; inspect_data(sys.argv[1]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, yolo_dataset(tmp_path)], text=True) == "False\n"

"""Generated COCO files, and pycocotools' figures for them with no detlab code in between."""

import copy
import json

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detlab.evaluation.coco_files import read_detections, read_ground_truth

CAT, DOG = range(2)
SIDES = [0, 8, 16, 31, 32, 33, 64, 96, 97, 128]  # on a grid, so that overlaps tie and areas fall on the size bounds


def make_case(seed, *, images=6, classes=3, objects=20, detections=60, ties=True):
    """An annotation file and its results, with crowds, empty images, and unsorted ids that have gaps."""
    random = np.random.default_rng(seed)
    image_ids, category_ids = (random.permutation(3 * count)[:count].tolist() for count in (images, classes))

    def anywhere():
        box = [*(8 * random.integers(6, size=2)).tolist(), *random.choice(SIDES, 2).tolist()]
        return {"image_id": int(random.choice(image_ids)), "category_id": int(random.choice(category_ids)), "bbox": box}

    annotations = [anywhere() | {"id": number + 1, "iscrowd": int(random.random() < 0.15)} for number in range(objects)]
    for item in annotations:
        item["area"] = item["bbox"][2] * item["bbox"][3] * random.choice([1, 1, 0.5]).item()
    results = []
    for _ in range(detections):
        result = anywhere()
        if annotations and random.random() < 0.75:
            aim = annotations[random.integers(objects)]
            box = np.maximum(aim["bbox"] + random.choice([0, 0, 0, 4, -4, 0.1, 8], 4), 0).tolist()
            result = {"image_id": aim["image_id"], "category_id": aim["category_id"], "bbox": box}
        results.append(result | {"score": round(random.random(), 1 if ties else 12)})
    content = {
        "images": [{"id": key, "file_name": f"{key}.png", "width": 180, "height": 180} for key in image_ids],
        "categories": [{"id": key, "name": f"class {key}"} for key in category_ids],
        "annotations": annotations,
    }
    return content, results


def write_case(folder, content, results):
    folder.mkdir(parents=True, exist_ok=True)
    paths = folder / "ground_truth.json", folder / "predictions.json"
    for path, value in zip(paths, (content, results), strict=True):
        path.write_text(json.dumps(value))
    return paths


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


def judge(content, results):
    """The 12 figures, and each class's AP by name."""
    truth = COCO()
    truth.dataset = copy.deepcopy(content) | {"info": {}}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    names = [truth.cats[key]["name"] for key in evaluation.params.catIds]
    per_class = evaluation.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    return _defined(evaluation.stats), dict(zip(names, _defined(per_class), strict=True))


def _defined(values):
    return [None if value < 0 else value for value in values.tolist()]

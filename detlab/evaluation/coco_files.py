"""COCO's two JSON files: the ground truth, and a list of results."""

from typing import Any

from detlab.evaluation.records import Detections, GroundTruth, of_one_type


def ground_truth_as_coco(truth: GroundTruth) -> dict[str, Any]:
    """An annotation file with the data's own image and category ids. pycocotools never matches annotation id 0."""
    image_ids, category_ids = of_one_type(truth.image_ids), of_one_type(truth.category_ids)
    images = zip(image_ids, truth.files, truth.sizes.tolist(), strict=True)
    columns = truth.images, truth.labels, truth.boxes, truth.areas, truth.crowd
    objects = zip(*(column.tolist() for column in columns), strict=True)
    return {
        "info": {"description": "The ground truth as detlab scored it"},
        "categories": [{"id": key, "name": name} for key, name in zip(category_ids, truth.classes, strict=True)],
        "images": [{"id": key, "file_name": file, "width": size[0], "height": size[1]} for key, file, size in images],
        "annotations": [
            {
                "id": number,
                "image_id": image_ids[image],
                "category_id": category_ids[label],
                "bbox": box,
                "area": area,
                "iscrowd": int(crowd),
            }
            for number, (image, label, box, area, crowd) in enumerate(objects, start=1)
        ],
    }


def detections_as_coco(truth: GroundTruth, detections: Detections) -> list[dict[str, Any]]:
    image_ids, category_ids = of_one_type(truth.image_ids), of_one_type(truth.category_ids)
    columns = detections.images, detections.labels, detections.boxes, detections.scores
    return [
        {"image_id": image_ids[image], "category_id": category_ids[label], "bbox": box, "score": score}
        for image, label, box, score in zip(*(column.tolist() for column in columns), strict=True)
    ]

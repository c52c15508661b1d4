"""One small dataset, and the means to write it in each format and to compare what is read back."""

import hashlib
import json
import zlib
from typing import NamedTuple
from xml.sax.saxutils import escape

import numpy as np
import pytest
from PIL import Image

from detlab.data.readers import read_data
from detlab.utils.errors import DetlabError

CLASSES = ("cat", "dog", "owl")


class Picture(NamedTuple):
    name: str
    size: tuple[int, int]
    objects: list[tuple[str, float, float, float, float]]  # class, then xyxy


TRAIN = [
    Picture("a", (80, 40), [("cat", 8, 4, 40, 20), ("dog", 20, 10, 60, 30)]),
    Picture("b", (40, 80), [("owl", 4, 8, 36, 72)]),
    Picture("c", (64, 64), []),
]
VAL = [Picture("d", (80, 40), [("dog", 0, 0, 80, 40)]), Picture("e", (48, 32), [("cat", 12, 8, 24, 16)])]
SPLITS = {"train": TRAIN, "val": VAL}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_images(folder, pictures, suffix=".jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, (width, height), _ in pictures:
        noise = np.random.default_rng(zlib.crc32(name.encode())).integers(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{name}{suffix}")


def write_yolo(folder, pictures, classes=CLASSES):
    for name, (w, h), objects in pictures:
        rows = [
            (classes.index(label), (left + right) / 2 / w, (top + low) / 2 / h, (right - left) / w, (low - top) / h)
            for label, left, top, right, low in objects
        ]
        write(folder / f"{name}.txt", "".join(" ".join(map(str, row)) + "\n" for row in rows))


def voc_text(picture):
    tags = "xmin", "ymin", "xmax", "ymax"
    lines = ["<annotation>", f"<filename>{escape(picture.name)}.jpg</filename>"]
    lines.append(f"<size><width>{picture.size[0]}</width><height>{picture.size[1]}</height></size>")
    for label, *box in picture.objects:
        corners = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
        lines.append(f"<object><name>{escape(label)}</name><bndbox>{corners}</bndbox></object>")
    return "\n".join([*lines, "</annotation>"])


def write_voc(folder, pictures):
    for picture in pictures:
        write(folder / f"{picture.name}.xml", voc_text(picture))


def coco_content(pictures, classes=CLASSES, prefix=""):
    objects = [(image, *item) for image, picture in enumerate(pictures, start=1) for item in picture.objects]
    return {
        "images": [
            {"id": image, "file_name": f"{prefix}{name}.jpg", "width": size[0], "height": size[1]}
            for image, (name, size, _) in enumerate(pictures, start=1)
        ],
        "categories": [{"id": key, "name": name} for key, name in enumerate(classes, start=1)],
        "annotations": [
            {"id": key, "image_id": image, "category_id": classes.index(label) + 1, "bbox": [x, y, right - x, low - y]}
            for key, (image, label, x, y, right, low) in enumerate(objects)
        ],
    }


def write_coco(file, pictures, classes=CLASSES, prefix=""):
    return write(file, json.dumps(coco_content(pictures, classes, prefix), indent=1))


def yolo_dataset(root, splits=SPLITS, classes=CLASSES):
    for split, pictures in splits.items():
        write_images(root / "images" / split, pictures)
        write_yolo(root / "labels" / split, pictures, classes)
    names = json.dumps(list(classes), ensure_ascii=False)
    write(root / "data.yaml", "".join(f"{split}: images/{split}\n" for split in splits) + f"names: {names}\n")
    return root


def voc_dataset(root, splits=SPLITS):
    for split, pictures in splits.items():
        write_images(root / "JPEGImages", pictures)
        write_voc(root / "Annotations", pictures)
        write(root / f"ImageSets/Main/{split}.txt", "".join(f"{picture.name}\n" for picture in pictures))
    return root


def coco_dataset(root, splits=SPLITS, classes=CLASSES):
    for split, pictures in splits.items():
        write_images(root / f"{split}2017", pictures)
        write_coco(root / f"annotations/instances_{split}2017.json", pictures, classes)
    return root


def as_pictures(dataset):
    pictures = []
    for image in range(len(dataset)):
        rows = range(*dataset.offsets[image : image + 2])
        objects = [(dataset.classes[dataset.labels[row]], *dataset.boxes[row].round(4).tolist()) for row in rows]
        pictures.append(Picture(dataset.path(image).stem, tuple(dataset.sizes[image].tolist()), objects))
    return sorted(pictures)


def understood(source, *splits, **options):
    data = read_data(source, splits or ("train", "val"), **options)
    return {split: as_pictures(dataset) for split, dataset in data.splits.items()}


def refused(source, *splits, **options):
    """The message with which a dataset is refused."""
    with pytest.raises(DetlabError) as error:
        read_data(source, splits or ("train", "val"), **options)
    return str(error.value)


def snapshot(root):
    return {path: path.is_file() and hashlib.sha256(path.read_bytes()).digest() for path in root.rglob("*")}

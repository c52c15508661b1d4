"""Time opening a generated dataset of COCO's size, beside Ultralytics: first with no cache, then with one.

python benchmarks/labels.py FOLDER [--images 118000] [--repeats 3] [--readers yolo coco peer]

The dataset is written to FOLDER once, and takes about 1 GB. Each figure comes from a fresh process, after its imports.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np

BOXES_AN_IMAGE = 860_000 / 118_000
CLASSES = 80
WIDTH, HEIGHT = 64, 48  # neither side decodes an image to open the labels, so small ones only save disk


def generate(folder: Path, count: int) -> None:
    """The same boxes as YOLO text and as COCO JSON, on distinct images."""
    random, images, annotations = np.random.default_rng(0), [], []
    (folder / "images/train").mkdir(parents=True)
    (folder / "labels/train").mkdir(parents=True)
    for image, boxes in enumerate(random.multinomial(round(count * BOXES_AN_IMAGE), random.dirichlet([1.5] * count))):
        pixels = cv2.resize(random.integers(256, size=(3, 4, 3), dtype=np.uint8), (WIDTH, HEIGHT))
        (folder / f"images/train/{image:012}.jpg").write_bytes(cv2.imencode(".jpg", pixels)[1].tobytes())
        sides = random.uniform(0.02, 0.5, (boxes, 2))
        corners, labels = random.random((boxes, 2)) * (1 - sides), random.integers(CLASSES, size=boxes).tolist()
        rows = zip(labels, np.hstack([corners + sides / 2, sides]).tolist(), strict=True)
        lines = [f"{label} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n" for label, (x, y, w, h) in rows]
        (folder / f"labels/train/{image:012}.txt").write_text("".join(lines))
        images.append({"id": image, "file_name": f"{image:012}.jpg", "width": WIDTH, "height": HEIGHT})
        in_pixels = (np.hstack([corners, sides]) * [WIDTH, HEIGHT, WIDTH, HEIGHT]).round(2).tolist()
        for label, box in zip(labels, in_pixels, strict=True):
            annotations.append({"id": len(annotations), "image_id": image, "category_id": label, "bbox": box})
    categories = [{"id": label, "name": f"class {label}"} for label in range(CLASSES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(content))
    for name, train in {"yolo": "images/train", "coco": "instances.json"}.items():
        (folder / f"{name}.yaml").write_text(f"train: {train}\nval: {train}\nnc: {CLASSES}\n")
    time.sleep(2)  # newer files are not cached


def opener(reader: str, folder: Path) -> Callable[[], int]:
    """A function that opens the training labels and counts their boxes."""
    if reader != "peer":
        from detlab.data.readers import read_data

        return lambda: len(read_data(folder / f"{reader}.yaml", ["train"]).splits["train"].boxes)

    from ultralytics.data import YOLODataset

    data = {"names": {label: str(label) for label in range(CLASSES)}, "nc": CLASSES, "channels": 3}
    return lambda: sum(
        len(x["cls"]) for x in YOLODataset(str(folder / "images/train"), data=data, augment=False).labels
    )


def peak_megabytes() -> float:
    """Of this program alone: on Linux, getrusage also counts the process that started it."""
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1e3
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure(reader: str, folder: Path) -> None:
    open_labels = opener(reader, folder)
    memory, wall, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
    boxes = open_labels()
    print(json.dumps([time.perf_counter() - wall, time.process_time() - cpu, peak_megabytes() - memory, boxes]))


def in_fresh_process(reader: str, folder: Path) -> list[float]:
    settings = {
        "DETLAB_CACHE": str(folder / ".cache"),
        "YOLO_CONFIG_DIR": str(folder / ".peer"),
        "YOLO_VERBOSE": "false",
    }
    offline = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "NO_ALBUMENTATIONS_UPDATE": "1"}
    command = [sys.executable, __file__, str(folder), "--measure", reader]
    run = subprocess.run(command, env=os.environ | settings | offline, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(run.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--readers", nargs="+", default=["yolo", "coco", "peer"], choices=["yolo", "coco", "peer"])
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.folder)

    folder = options.folder.resolve() / str(options.images)
    if not folder.exists():
        generate(folder, options.images)
    (folder / ".peer").mkdir(exist_ok=True)
    runs: dict[str, list[list[float]]] = {}
    for _ in range(options.repeats):
        for reader in options.readers:
            shutil.rmtree(folder / ".cache", ignore_errors=True)
            (folder / "labels/train.cache").unlink(missing_ok=True)
            for state in "first", "again":
                runs.setdefault(f"{reader}, {state}", []).append(in_fresh_process(reader, folder))
    print(f"{'':12}{'seconds (range)':>22}{'CPU seconds':>13}{'peak MB added':>15}{'boxes':>10}")
    for name, figures in runs.items():
        (wall, cpu, memory, boxes), walls = np.median(figures, axis=0), np.array(figures)[:, 0]
        print(
            f"{name:12}{f'{wall:.2f} ({walls.min():.2f}-{walls.max():.2f})':>22}{cpu:13.2f}{memory:15.0f}{boxes:10,.0f}"
        )
    return None


if __name__ == "__main__":
    main()

"""What users wait for on unusual inputs: whole commands, and then a step of each family and activation.

python benchmarks/waits.py commands FOLDER
python benchmarks/waits.py steps FOLDER [--amp off]
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from cyclopts import App

from detlab.data.demo import write_shapes

app = App(help=__doc__, help_format="plaintext")
FAMILIES = "yolov5n", "yolov8n", "yolov10n", "yolo11n", "yolo12n", "yolo26n", "yolo-efficientnet", "yolo-mobilenetv3"
INPUTS = {  # the side of an image, its boxes, and the classes
    "ordinary": (640, 8, 80),
    "1 class": (640, 8, 1),
    "1,000 classes": (640, 8, 1000),
    "1,000 boxes an image": (640, 1000, 3),
    "16-megapixel photos": (4000, 8, 80),
}


def write_data(folder: Path, side: int, boxes: int, classes: int) -> Path:
    """32 training and 32 validation images, with boxes at random."""
    data, random = write_shapes(folder, train=32, val=32, size=640), np.random.default_rng(0)
    for image in folder.glob("images/*/*.jpg"):
        cv2.imwrite(image, cv2.resize(cv2.imread(image), (side, side)))
    for labels in folder.glob("labels/*/*.txt"):
        sides = random.uniform(0.3, 0.6, (boxes, 2)) / boxes**0.5
        rows = np.column_stack([random.integers(classes, size=boxes), random.uniform(0.15, 0.85, (boxes, 2)), sides])
        np.savetxt(labels, rows, "%.6g")
    data.write_text(f"train: images/train\nval: images/val\nnames: {[f'class {n}' for n in range(classes)]}\n")
    return data


def seconds(*arguments: object) -> str:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "detlab", *map(str, arguments)], capture_output=True, check=True)
    return f"{time.perf_counter() - start:.1f}"


@app.command
def commands(folder: Path) -> None:
    """Seconds of each, for YOLOv8n at 320 px. Training takes two steps, validates and draws its plots."""
    print("| Input | `check` | `train` | `val` | `predict` |\n|---|--:|--:|--:|--:|")
    for index, (name, shape) in enumerate(INPUTS.items()):
        shutil.rmtree(home := folder / str(index), ignore_errors=True)
        data, weights = ("--data", write_data(home / "data", *shape)), ("--weights", home / "run/last.safetensors")
        times = [
            seconds("check", *data),
            seconds("train", *data, "--imgsz", 320, "--epochs", 1, "--out", home / "run"),
            seconds("val", *data, *weights),
            seconds("predict", *weights, "--source", home / "data/images/val", "--out", home / "found"),
        ]
        print(f"| {name} | {' | '.join(times)} |", flush=True)


@app.command
def steps(folder: Path, *, amp: str = "auto", activations: bool = True) -> None:
    """As a study measures its arms' costs, at 320 px."""
    from detlab.ablation.costs import measure_costs
    from detlab.ablation.study import Study
    from detlab.cfg.loader import load_settings
    from detlab.training.plan import load_data, make_plan

    shared = {"data": write_data(folder / "steps", *INPUTS["ordinary"]), "imgsz": 320, "amp": amp}
    arms = {model: {"model": model} for model in FAMILIES} | (Study(acts="all").arm_options() if activations else {})
    data = load_data(load_settings(shared))
    costs = measure_costs({name: make_plan(load_settings(shared | arm), data) for name, arm in arms.items()})
    for name, cost in costs.arms.items():
        print(f"{name:28}{cost.images_per_second:7.1f} training images/s{cost.latency.median:7.1f} ms an image")


if __name__ == "__main__":
    app()

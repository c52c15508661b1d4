"""Ultralytics, run offline and at its best, on a copy of the data in its own layout.

As a script: python benchmarks/peer.py DATA_YAML OUT OPTIONS_AS_JSON, which trains once.
"""

import json
import os
import shutil
import sys
import time
from itertools import cycle, islice
from pathlib import Path


def go_offline(scratch: Path) -> None:
    """Call before importing it. It would otherwise fetch a font, updates and missing packages."""
    from matplotlib import get_data_path

    (scratch / "Ultralytics").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), scratch / "Ultralytics/Arial.ttf")
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", NO_ALBUMENTATIONS_UPDATE="1", YOLO_CONFIG_DIR=str(scratch)
    )


def yolo_copy(data: Path, folder: Path, splits: tuple[str, ...] = ("train", "val")) -> Path:
    """Write the data as YOLO text, and return its YAML. The peer writes into its data, so it gets a copy.

    Images are named by their index from 1, which becomes their id in its results file.
    """
    import numpy as np

    from detlab.cfg.yaml_files import write_yaml
    from detlab.data.readers import read_data

    for split, dataset in read_data(data, splits).splits.items():
        (folder / "images" / split).mkdir(parents=True, exist_ok=True)
        (folder / "labels" / split).mkdir(parents=True, exist_ok=True)
        boxes = dataset.boxes / np.tile(dataset.sizes[dataset.box_images], 2)
        rows = np.column_stack([dataset.labels, (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
        for image in range(len(dataset)):
            source, own = dataset.path(image), slice(*dataset.offsets[image : image + 2])
            shutil.copyfile(source, folder / "images" / split / f"{image + 1}{source.suffix}")
            np.savetxt(folder / "labels" / split / f"{image + 1}.txt", rows[own][~dataset.crowd[own]], "%.6g")
    paths = {"path": str(folder.resolve()), "train": "images/train", "val": "images/val"}
    write_yaml(folder / "data.yaml", paths | {"names": list(dataset.classes)})
    return folder / "data.yaml"


def repeated_copy(data: Path, folder: Path, images: int) -> Path:
    """Make a large dataset of links to the data's validation images, of which 16 stay apart to validate on."""
    if not (folder / "data.yaml").exists():
        described = yolo_copy(data, folder / "source", ("val",)).read_text()
        sources = sorted(folder.glob("source/images/val/*"))
        for split, files in {"val": sources[:16], "train": islice(cycle(sources[16:]), images)}.items():
            for kind in "images", "labels":
                (folder / kind / split).mkdir(parents=True)
            for number, image in enumerate(files, start=1):
                (folder / f"images/{split}/{number}{image.suffix}").hardlink_to(image)
                (folder / f"labels/{split}/{number}.txt").hardlink_to(folder / f"source/labels/val/{image.stem}.txt")
        (folder / "data.yaml").write_text(described.replace(str(folder.resolve() / "source"), str(folder.resolve())))
    return folder / "data.yaml"


def train(data: str, out: Path, *, model: str, threads: int, weights: str | None = None, **options) -> None:
    """Leaves `predictions.json` and the seconds of each epoch, `epochs.json`, in `out`."""
    go_offline(out.parent / "peer-settings")
    import torch
    import ultralytics.engine.trainer
    from ultralytics import YOLO, settings

    settings.update(mlflow=False, wandb=False, tensorboard=False, sync=False)  # it would log to any that is installed
    # Its self-check downloads a model on a GPU. On a CPU it answers no, and emulated bf16 would be ten times slower.
    ultralytics.engine.trainer.check_amp = lambda model: next(model.parameters()).is_cuda
    ultralytics.engine.trainer.BaseTrainer.read_results_csv = lambda trainer: {}  # which alone needs polars
    seconds = []

    def clock(sign: int) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return sign * time.perf_counter()

    peer = YOLO(weights or f"{model}.yaml")
    peer.add_callback("on_train_start", lambda trainer: torch.set_num_threads(threads))  # it leaves a core idle
    peer.add_callback("on_train_epoch_start", lambda trainer: seconds.append(clock(-1)))
    peer.add_callback("on_train_epoch_end", lambda trainer: seconds.append(seconds.pop() + clock(1)))
    fixed = {"pretrained": bool(weights), "val": False, "plots": False, "save_json": True, "exist_ok": True}
    peer.train(data=data, project=str(out.parent.resolve()), name=out.name, **fixed | options)
    (out / "epochs.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), **json.loads(sys.argv[3]))

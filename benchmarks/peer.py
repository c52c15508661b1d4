"""Ultralytics, run offline and at its best, on a copy of the data in its own layout.

As a script: python benchmarks/peer.py DATA_YAML OUT OPTIONS_AS_JSON, which trains once.
"""

import json
import os
import shutil
import sys
import time
from pathlib import Path


def go_offline(scratch: Path) -> None:
    """Call before importing it. It would otherwise fetch a font, updates and missing packages."""
    from matplotlib import get_data_path

    (scratch / "Ultralytics").mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), scratch / "Ultralytics/Arial.ttf")
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", NO_ALBUMENTATIONS_UPDATE="1", YOLO_CONFIG_DIR=str(scratch)
    )


def yolo_copy(data: Path, folder: Path) -> Path:
    """Write the data as YOLO text, and return its YAML. The peer writes into its data, so it gets a copy.

    Images are named by their index from 1, which becomes their id in its results file.
    """
    import numpy as np

    from detlab.cfg.yaml_files import write_yaml
    from detlab.data.readers import read_data

    for split, dataset in read_data(data).splits.items():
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


def train(data: str, out: Path, *, model: str, threads: int, **options) -> None:
    """Leaves `predictions.json` and the seconds of each epoch, `epochs.json`, in `out`."""
    go_offline(out.parent / "peer-settings")
    import torch
    import ultralytics.engine.trainer
    from ultralytics import YOLO

    # Its self-check downloads a model on a GPU. On a CPU it answers no, and emulated bf16 would be ten times slower.
    ultralytics.engine.trainer.check_amp = lambda model: next(model.parameters()).is_cuda
    seconds = []

    def clock(sign: int) -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return sign * time.perf_counter()

    peer = YOLO(f"{model}.yaml")
    peer.add_callback("on_train_start", lambda trainer: torch.set_num_threads(threads))  # it leaves a core idle
    peer.add_callback("on_train_epoch_start", lambda trainer: seconds.append(clock(-1)))
    peer.add_callback("on_train_epoch_end", lambda trainer: seconds.append(seconds.pop() + clock(1)))
    fixed = {"pretrained": False, "val": False, "plots": False, "save_json": True, "exist_ok": True}
    peer.train(data=data, project=str(out.parent.resolve()), name=out.name, **fixed | options)
    (out / "epochs.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    train(sys.argv[1], Path(sys.argv[2]), **json.loads(sys.argv[3]))

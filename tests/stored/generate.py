"""Writes runs and studies with their data, standing for those that users have stored: `python generate.py NAME`.

`version1` and `version2` hold a stopped run and a finished study. `version1_rules` holds those whose data version 1
read in its own way: with a made split, with shared images, and with difficult objects and a plug-in.
`version1_weights` holds a stopped run and a study that fine-tune weights of other classes.

Never write an archive again. A new format version gets another, from the release that introduces it.
"""

import contextlib
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import detlab
from detlab.data.demo import write_shapes
from detlab.training.trainer import Trainer
from detlab.utils.errors import StoppedError

MODEL = """\
backbone:
  - {block: Conv, out: 8, kernel: 3, stride: 4}
  - {block: Conv, out: 8, kernel: 3, stride: 4}
head: {block: AnchorDetect, anchors: 1}
"""
OPTIONS = {"data": "data/data.yaml", "model": "model.yaml", "imgsz": 64, "batch": 8, "amp": "off", "threads": 1}
PLUGIN = """\
import detlab


@detlab.register_activation("bent")
def bent(x):
    return x.clamp(min=0) + 0.2 * x
"""


def write_folders() -> None:
    write_shapes(Path("data"), train=16, val=12, size=64)
    Path("model.yaml").write_text(MODEL)
    detlab.ablate(acts=["silu", "relu"], seeds=2, epochs=60, val_every=30, jobs=1, out="study", **OPTIONS)
    train_whole_and_stopped(Path(), OPTIONS)


def write_rules() -> None:
    Path("model.yaml").write_text(MODEL)
    Path("plugin.py").write_text(PLUGIN)
    for name in ("flat", "shared"):
        write_shapes(Path(name), train=10, val=0 if name == "flat" else 4, size=32)
    Path("flat/data.yaml").write_text("train: images/train\nnames: [disc, block, wedge]\n")
    for kind in ("images", "labels"):
        Path("flat", kind, "val").rmdir()
        for file in sorted(Path("shared", kind, "val").iterdir())[:3]:
            shutil.copy(file, Path("shared", kind, "train", f"copy{file.name}"))
    for name in ("flat", "shared"):
        train_whole_and_stopped(Path("runs", name), OPTIONS | {"data": f"{name}/data.yaml"})

    shutil.copytree("flat/images/train", "voc/JPEGImages")
    Path("voc/Annotations").mkdir()
    item = "<object><name>a</name><difficult>{}</difficult><bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>{}</xmax>"
    boxes = [(0, 2, 20), (1, 1, 31), (0, 9, 9), (0, 12, 30)]
    objects = "".join(item.format(*box) + "<ymax>30</ymax></bndbox></object>" for box in boxes)
    for image in Path("voc/JPEGImages").iterdir():
        Path("voc/Annotations", f"{image.stem}.xml").write_text(f"<annotation>{objects}</annotation>")
    Path("study.yaml").write_text("plugins: [plugin.py]\nacts: [silu, bent]\n")
    detlab.ablate("study.yaml", seeds=1, epochs=2, draws=20, jobs=1, out="study", **OPTIONS | {"data": "voc"})


def write_fine_tuning() -> None:
    write_shapes(Path("data"), train=16, val=8, size=64)
    shutil.copytree("data", "other")
    Path("other/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {list('abcdefghijkl')}\n")
    Path("model.yaml").write_text(MODEL.replace("AnchorDetect, anchors: 1", "Detect, bins: 2"))
    trained = detlab.train(epochs=10, plots=False, out="source", **OPTIONS | {"data": "other/data.yaml"})
    options = OPTIONS | {"model": None, "weights": shutil.copy(trained.weights, "start.safetensors")}
    shutil.rmtree("other"), shutil.rmtree("source")
    train_whole_and_stopped(Path(), options)
    detlab.ablate(acts=["silu", "relu"], seeds=1, epochs=3, draws=20, jobs=1, out="study", **options)


def train_whole_and_stopped(folder: Path, options: dict) -> None:
    detlab.train(epochs=3, plots=False, out=folder / "whole", **options)
    stop = mock.patch.object(Trainer, "_end_epoch", autospec=True)
    end_epoch = Trainer._end_epoch
    with stop as patched, contextlib.suppress(StoppedError):
        patched.side_effect = lambda *arguments: (end_epoch(*arguments), signal.raise_signal(signal.SIGTERM))
        detlab.train(epochs=3, plots=False, out=folder / "stopped", **options)


if __name__ == "__main__":
    archive, sys.argv = Path(__file__).resolve().with_name(f"{sys.argv[1]}.zip"), ["detlab"]
    assert not archive.exists()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        {"rules": write_rules, "weights": write_fine_tuning}.get(archive.stem.partition("_")[2], write_folders)()
        shutil.rmtree("study/figures")
        for path in (path for path in Path().rglob("*") if path.suffix in (".json", ".yaml", ".log", ".html")):
            path.write_text(path.read_text().replace(f"{folder}/", ""))
        shutil.make_archive(str(archive.with_suffix("")), "zip")

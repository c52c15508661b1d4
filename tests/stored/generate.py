"""Writes `version1.zip`: a stopped run and a finished study with their data, standing for those that users have stored.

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


def write_folders() -> None:
    write_shapes(Path("data"), train=16, val=12, size=64)
    Path("model.yaml").write_text(MODEL)
    detlab.ablate(acts=["silu", "relu"], seeds=2, epochs=60, val_every=30, jobs=1, out="study", **OPTIONS)
    detlab.train(epochs=3, plots=False, out="whole", **OPTIONS)
    stop = mock.patch.object(Trainer, "_end_epoch", autospec=True)
    end_epoch = Trainer._end_epoch
    with stop as patched, contextlib.suppress(StoppedError):
        patched.side_effect = lambda *arguments: (end_epoch(*arguments), signal.raise_signal(signal.SIGTERM))
        detlab.train(epochs=3, plots=False, out="stopped", **OPTIONS)


if __name__ == "__main__":
    archive, sys.argv = Path(__file__).resolve().with_name("version1.zip"), ["detlab"]
    assert not archive.exists()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_folders()
        shutil.rmtree("study/figures")
        for path in (path for path in Path().rglob("*") if path.suffix in (".json", ".yaml", ".log", ".html")):
            path.write_text(path.read_text().replace(f"{folder}/", ""))
        shutil.make_archive(str(archive.with_suffix("")), "zip")

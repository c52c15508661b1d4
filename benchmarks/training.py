"""Training beside Ultralytics. Each run is a fresh process, and the sides take turns.

python benchmarks/training.py time-to-ap --data DATA --out DIR --epochs 8 [--weights FILE]
python benchmarks/training.py reference --data DATA --out DIR
python benchmarks/training.py throughput --out DIR [--data DATA] [--device 0 --imgsz 640 --batch 128]
python benchmarks/training.py profile --out DIR [--data DATA] [--device 0 --imgsz 640 --batch 128 --set compile=true]
python benchmarks/training.py study --out DIR [--data DATA] [--device 0]
python benchmarks/training.py feeding --out DIR [--data DATA]
python benchmarks/training.py start-up

Without --data, images are generated. Runs that DIR already holds are not repeated.
"""

import contextlib
import csv
import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import peer
from cyclopts import App, Parameter

app = App(help=__doc__, help_format="plaintext")
PEER_TUNED = {"optimizer": "MuSGD", "lr0": 0.02, "nbs": 16, "close_mosaic": 3, "warmup_epochs": 1, "epochs": 15}
PEER_BEST_ON_GPU = {"compile": True, "amp": "bf16", "deterministic": False, "cache": "ram", "workers": os.cpu_count()}


@Parameter(name="*")
@dataclass
class Bench:
    out: Path
    data: Path | None = None
    images: int | None = None
    """How many training images to make: by repeating the data's validation images, or by generating them (512)."""
    model: str = "yolov8n"
    weights: Path | None = None
    """A .pt file that both sides fine-tune, in place of the model."""
    imgsz: int = 320
    batch: int = 16
    device: str = "cpu"
    threads: int = os.cpu_count() or 1
    repeats: int = 3
    set: tuple[str, ...] = ()
    """Other settings for detlab, as in amp=off or compile=true."""

    def __post_init__(self) -> None:
        from detlab.data.demo import write_shapes

        if self.data and self.images:
            self.data = self.peer_data = peer.repeated_copy(self.data, self.out / "repeated", self.images)
        else:
            self.data = self.data or write_shapes(self.out / "shapes", train=self.images or 512, val=64, size=640)
            self.peer_data = peer.yolo_copy(self.data, self.out / "peer-data")
        self.shared = {key: getattr(self, key) for key in ("model", "imgsz", "batch", "device", "threads")}
        if self.weights:
            self.shared |= {"model": "", "weights": str(self.weights.resolve())}

    def ours(self, name: str, *command: str, **options) -> dict:
        settings = [f"--set={key}={value}" for key, value in (self.shared | {"plots": False} | options).items()]
        settings += [f"--set={setting}" for setting in self.set]
        return self._timed(name, "-m", "detlab", *command, f"--data={self.data}", f"--out={self.out / name}", *settings)

    def theirs(self, name: str, **options) -> dict:
        options = self.shared | ({"cache": "ram"} if self.device == "cpu" else {}) | options
        return self._timed(name, peer.__file__, self.peer_data, self.out / name, json.dumps(options))

    def _timed(self, name: str, *arguments) -> dict:
        record = self.out / f"{name}.json"
        if not record.exists():
            shutil.rmtree(self.out / name, ignore_errors=True)
            with (self.out / f"{name}.log").open("w") as log:
                start = time.perf_counter()
                process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{name} failed:\n{Path(log.name).read_text()[-3000:]}")
            cost = {"wall": time.perf_counter() - start, "cpu": usage.ru_utime + usage.ru_stime}
            record.write_text(json.dumps(cost | {"MB": usage.ru_maxrss / 1024}))
            print(name, record.read_text(), flush=True)
        return json.loads(record.read_text())

    def average_precision(self, name: str) -> dict:
        """By pycocotools, against one ground truth."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        from detlab.data.readers import read_data

        results = json.loads((self.out / name / "predictions.json").read_text())
        if name.startswith("peer"):
            val = read_data(self.data, ("val",)).splits["val"]
            for result in results:
                result["image_id"] = val.image_ids[result["image_id"] - 1]
                result["category_id"] = val.category_ids[result["category_id"] - 1]
        with contextlib.redirect_stdout(None):
            truth = COCO(next(self.out.glob("detlab*/ground_truth.json")))
            judge = COCOeval(truth, truth.loadRes(results), "bbox")
            judge.evaluate(), judge.accumulate(), judge.summarize()
        return {"AP": judge.stats[0]}


def show(sides: dict[str, list[dict]], key: str, *, higher_is_better: bool = False) -> None:
    """Each side's medians with their range, and how far the first side is ahead of it on `key`."""
    ours = median(run[key] for run in next(iter(sides.values())))
    for side, runs in sides.items():
        columns = {name: [run[name] for run in runs] for name in runs[0]}
        figures = "  ".join(f"{name} {median(v):.4g} ({min(v):.4g} to {max(v):.4g})" for name, v in columns.items())
        ratio = (median(columns[key]) / ours) ** (-1 if higher_is_better else 1)
        print(f"{side:14} n={len(runs)}  {figures}  ratio {ratio:.2f}", flush=True)


@app.command
def time_to_ap(bench: Bench, *, epochs: int, peer_repeats: int = 1, tuned: bool = False) -> None:
    """The default recipe for `epochs` against the peer's 50 default epochs, as whole commands."""
    sides = {}
    for seed in range(bench.repeats):
        runs = {"detlab": (name := f"detlab-{epochs}-{seed}", bench.ours(name, "train", epochs=epochs, seed=seed))}
        if seed < peer_repeats:
            runs["peer"] = (name := f"peer-{seed}", bench.theirs(name, epochs=50, seed=seed))
            if tuned:
                runs["peer, tuned"] = (name := f"peer-tuned-{seed}", bench.theirs(name, seed=seed, **PEER_TUNED))
        for side, (name, cost) in runs.items():
            sides.setdefault(side, []).append(cost | bench.average_precision(name))
    show(sides, "wall")


@app.command
def reference(bench: Bench, *, epochs: int = 50) -> None:
    """The published recipe on both sides, whose APs should agree."""
    sides = {"detlab": [], "peer": []}
    for seed in range(bench.repeats):
        bench.ours(name := f"detlab-reference-{seed}", "train", recipe="reference", epochs=epochs, seed=seed)
        sides["detlab"].append(bench.average_precision(name))
        bench.theirs(name := f"peer-reference-{seed}", optimizer="SGD", epochs=epochs, seed=seed)
        sides["peer"].append(bench.average_precision(name))
    show(sides, "AP", higher_is_better=True)


@app.command
def throughput(bench: Bench, *, epochs: int = 3, sides: tuple[str, ...] = ()) -> None:
    """Images a second at one resolution, with mosaic, after the first epoch. `sides`: detlab, peer or peer-best."""
    images = len(list(bench.peer_data.parent.glob("images/train/*")))

    def ours(name: str) -> dict:
        cost = bench.ours(name, "train", epochs=epochs, progressive=[], val_every=epochs, **{"augment.close_mosaic": 0})
        first, *_, last = csv.DictReader((bench.out / name / "metrics.csv").read_text().splitlines())
        seconds, waiting = (float(last[key]) - float(first[key]) for key in ("training_seconds", "waiting_seconds"))
        return cost | {
            "images/s": (int(last["step"]) - int(first["step"])) * bench.batch / seconds,
            "data wait": waiting / seconds,
        }

    def theirs(name: str, **options) -> dict:
        cost = bench.theirs(name, epochs=epochs, close_mosaic=0, **options)
        seconds = sum(json.loads((bench.out / name / "epochs.json").read_text())[1:epochs])
        return cost | {"images/s": images * (epochs - 1) / seconds}

    runners = {"detlab": ours, "peer": theirs, "peer-best": functools.partial(theirs, **PEER_BEST_ON_GPU)}
    results = {side: [] for side in sides or (("detlab", "peer") if bench.device == "cpu" else runners)}
    for repeat, side in itertools.product(range(bench.repeats), results):
        results[side].append(runners[side](f"{side}-{bench.model}-{repeat}"))
    show(results, "images/s", higher_is_better=True)


@app.command
def profile(bench: Bench) -> None:
    """Where the time of detlab's step goes, with its augmentation."""
    from kernels import print_profile

    from detlab.cfg.loader import gather_options, load_settings
    from detlab.training.plan import make_plan
    from detlab.training.schedule import schedule_at
    from detlab.training.trainer import Trainer
    from detlab.utils.devices import working_on

    plan = make_plan(load_settings(gather_options(bench.shared | {"data": bench.data, "progressive": []}, bench.set)))
    with working_on(plan.device, bench.threads):
        trainer, scheduled = Trainer(plan, bench.out, 0), schedule_at(0.5, 1, plan.settings, plan.phases)
        print_profile(lambda: trainer.train_on_batch(0, scheduled), plan.device, bench.batch)


@app.command
def study(bench: Bench, *, epochs: int = 15) -> None:
    """3 activations × 3 seeds, against nine times the median of `repeats` runs of the peer."""
    arms = "--acts", "silu", "leaky_relu", "hardswish", "--seeds=3"
    ours = bench.ours("detlab-study", "ablate", *arms, epochs=epochs, threads="auto")
    theirs = [bench.theirs(f"peer-study-{seed}", epochs=epochs, seed=seed) for seed in range(bench.repeats)]
    print(*(bench.out / "detlab-study.log").read_text().splitlines()[-25:], sep="\n")
    show({"detlab": [{"wall": ours["wall"]}], "peer × 9": [{"wall": 9 * run["wall"]} for run in theirs]}, "wall")


@app.command
def feeding(bench: Bench, *, copies: int = 5) -> None:
    """The host's work for an epoch of `copies` of the validation images, on one core and with no cache.

    detlab's tensors go to the meta device, from a buffer that is used again, as torch's pinned memory is for a GPU.
    """
    home = bench.peer_data.parent
    for kind, copy in itertools.product(("images", "labels"), range(copies)):
        shutil.copytree(home / kind / "val", home / kind / "fed" / str(copy), dirs_exist_ok=True)
    fed = home / "fed.yaml"
    fed.write_text(bench.peer_data.read_text().replace("images/train", "images/fed"))
    peer.go_offline(bench.out / "peer-settings")
    import cv2
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.data.build import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    from detlab.cfg.settings import Augment
    from detlab.data import loader, pool
    from detlab.data.readers import read_data

    torch.set_num_threads(1), cv2.setNumThreads(1)
    loader.cache_budget = lambda device: 0
    loader.render = lambda *_: None  # a GPU's part
    pool.torch = SimpleNamespace(uint8=torch.uint8, empty=functools.cache(torch.empty))
    dataset, described = read_data(fed, ("train",)).splits["train"], check_det_dataset(str(fed))
    theirs = build_yolo_dataset(get_cfg(overrides={"imgsz": bench.imgsz}), described["train"], bench.batch, described)
    options = {"batch": bench.batch, "imgsz": bench.imgsz, "seed": 0, "device": torch.device("meta"), "workers": 1}
    ours, sides = loader.Loader(dataset, Augment(), **options), {"detlab": [], "peer": []}
    ours.batch(0, bench.imgsz)
    for epoch in range(1, bench.repeats + 2):
        start = time.process_time()
        for step in range(epoch * ours.batches, (epoch + 1) * ours.batches):
            ours.batch(step, bench.imgsz)
        ours._ahead.submit(int).result()  # it decodes a block ahead
        middle = time.process_time()
        for first in range(0, len(dataset), bench.batch):
            theirs.collate_fn([theirs[image] for image in range(len(dataset))[first : first + bench.batch]])
        if epoch > 1:
            sides["detlab"].append({"images/s": len(dataset) / (middle - start)})
            sides["peer"].append({"images/s": len(dataset) / (time.process_time() - middle)})
    show(sides, "images/s", higher_is_better=True)


@app.command
def start_up(*, repeats: int = 7) -> None:
    """`detlab --help` against `yolo help`."""
    from tempfile import TemporaryDirectory

    commands, sides = {"detlab": ("detlab", "--help"), "peer": ("yolo", "help")}, {"detlab": [], "peer": []}
    with TemporaryDirectory() as scratch:
        peer.go_offline(Path(scratch))
        for _ in range(repeats):
            for side, (program, argument) in commands.items():
                start = time.perf_counter()
                subprocess.run([Path(sys.executable).with_name(program), argument], capture_output=True, check=True)
                sides[side].append({"wall": time.perf_counter() - start})
    show(sides, "wall")


if __name__ == "__main__":
    app()

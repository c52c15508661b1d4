"""Time `predict` and `val` end to end beside Ultralytics: whole processes, on the same weights and images.

python benchmarks/prediction.py DATA [--weights FILE.pt | --model yolov8n] [--imgsz 640] [--repeats 3] [--device cpu]
    [--works pictures text val] [--copies 10] [--amp off]

The images are DATA's validation split, each `--copies` times. `--weights` is an Ultralytics checkpoint, which both
sides read. Without it the network is untrained, with its class biases set so that NMS gets about as much work as a
trained one gives it. Each run is reported as it ends, and a side that fails does not stop the rest.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from peer import go_offline, yolo_copy

CANDIDATES = {0.25: 40, 0.001: 4000}  # scores above each threshold in a 640-pixel image, for an untrained network
WORKS = {"pictures": "predict, pictures and text", "text": "predict, text only", "val": "val"}
PEER = """
import json, sys, torch
from ultralytics import YOLO
weights, mode, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
model, threads = YOLO(weights), torch.get_num_threads()
model.add_callback(f"on_{mode}_start", lambda _: torch.set_num_threads(threads))  # it leaves a core idle
if mode == "predict":
    for _ in model.predict(stream=True, verbose=False, **options): pass
else:
    model.val(plots=False, verbose=False, **options)
"""


def untrained_weights(model: str, data: Path, imgsz: int, path: Path) -> Path:
    """A checkpoint whose scores follow the images, and pass each threshold as often as CANDIDATES says."""
    import torch
    from ultralytics.nn.tasks import DetectionModel

    from detlab.data.readers import read_data
    from detlab.deploy.sources import read_picture, some_files
    from detlab.evaluation.inference import letterbox

    dataset = read_data(data, ("val",)).splits["val"]
    pictures = [read_picture(file, imgsz) for file in some_files(dataset, 8)]
    images = letterbox(pictures, (imgsz, imgsz), torch.device("cpu"))[0].contiguous()
    torch.manual_seed(0)
    network = DetectionModel(f"{model}.yaml", nc=len(dataset.classes), verbose=False).requires_grad_(False)
    network.names = dict(enumerate(dataset.classes))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    head = network.model[-1]
    branches = [head.cv3, *([head.one2one_cv3] if hasattr(head, "one2one_cv3") else [])]
    logits = {level[-1]: torch.empty(0) for branch in branches for level in branch}
    hooks = [output.register_forward_hook(lambda module, _, y: logits.update({module: y})) for output in logits]
    for output in logits:
        output.bias.zero_()
    network.train()(images)
    for branch in branches:
        ranked = torch.cat([logits[level[-1]].flatten() for level in branch]).sort(descending=True).values
        high, low = (ranked[round(count * len(images) * (imgsz / 640) ** 2)] for count in CANDIDATES.values())
        high_goal, low_goal = torch.tensor(list(CANDIDATES)).logit()
        gain = (high_goal - low_goal) / (high - low)
        for level in branch:
            level[-1].weight *= gain
            level[-1].bias += high_goal - gain * high
    for hook in hooks:
        hook.remove()
    torch.save({"model": network.eval(), "train_args": {}}, path)
    return path


def works(weights: Path, data: Path, out: Path, options: argparse.Namespace) -> dict[str, list[list[str]]]:
    """Our command and the peer's, for each work."""
    images, shared = data.parent / "images/val", {"imgsz": options.imgsz, "device": options.device}

    def ours(command: str, *arguments: str) -> list[str]:
        flags = [f"--{name}={value}" for name, value in shared.items()]
        return [sys.executable, "-m", "detlab", command, f"--weights={weights}", *flags, *arguments]

    def peers(mode: str, **settings: object) -> list[str]:
        settings |= shared | {"project": str(out)}
        return [sys.executable, "-c", PEER, str(weights), mode, json.dumps(settings)]

    predict = "predict", f"--source={images}", f"--out={out}", f"--amp={options.amp}"
    return {
        "pictures": [ours(*predict), peers("predict", source=str(images), save=True, save_txt=True)],
        "text": [ours(*predict, "--no-pictures"), peers("predict", source=str(images), save_txt=True)],
        "val": [ours("val", f"--data={data}"), peers("val", data=str(data))],
    }


def repeat_images(folder: Path, copies: int) -> int:
    """Link each validation image and its labels under more names, and count the images."""
    for file in [*folder.glob("images/val/*"), *folder.glob("labels/val/*")]:
        for copy in range(1, copies):
            file.with_name(f"{copy}-{file.name}").hardlink_to(file)
    return len(list(folder.glob("images/val/*")))


def run(command: list[str], out: Path) -> tuple[float, float, float]:
    """Seconds by the clock, CPU seconds, and the peak memory in MiB. All are NaN if the command fails."""
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryFile("w+") as messages:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=messages, stderr=messages).pid, 0)
        if status:
            messages.seek(0)
            print(messages.read()[-3000:], flush=True)
            return (np.nan,) * 3
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def spread(seconds: np.ndarray) -> str:
    if np.isnan(seconds).any():
        return "failed"
    return f"{np.median(seconds):.1f} s ({seconds.min():.1f} to {seconds.max():.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--model", default="yolov8n")
    parser.add_argument("--imgsz", type=int, default=640)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    parser.add_argument("--works", nargs="+", choices=list(WORKS), default=list(WORKS))
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--amp", default="auto", help="the precision of detlab's predict")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as apart:  # a child inherits our peak memory
        scratch, out = Path(folder), Path(folder, "out")
        go_offline(scratch / "settings")
        data = apart.submit(yolo_copy, options.data, scratch / "data", ("val",)).result()
        untrained = options.model, data, options.imgsz, scratch / "untrained.pt"
        weights = options.weights or apart.submit(untrained_weights, *untrained).result()
        count, clock, failed = repeat_images(data.parent, options.copies), int(options.clock == "cpu"), False
        print(f"{options.weights or options.model} on {count:,} images at {options.imgsz} px, {options.clock} time.\n")
        print("| Work | detlab | Ultralytics | Speed | Peak MiB |\n|---|---|---|---|---|", flush=True)
        for work in options.works:
            runs = np.zeros((options.repeats, 2, 3))
            for repeat, side in np.ndindex(runs.shape[:2]):
                runs[repeat, side] = run(works(weights, data, out, options)[work][side], out)
                print(f"{work}, {('detlab', 'Ultralytics')[side]}: {runs[repeat, side, clock]:.1f} s", file=sys.stderr)
            (ours, peer), memory = runs[..., clock].T, runs[..., 2].max(axis=0)
            ratio, peaks = np.median(peer) / np.median(ours), f"{memory[0]:.0f}, {memory[1]:.0f}"
            print(f"| {WORKS[work]} | {spread(ours)} | {spread(peer)} | {ratio:.2f}× | {peaks} |", flush=True)
            failed |= bool(np.isnan(runs).any())
    sys.exit(int(failed))


if __name__ == "__main__":
    main()

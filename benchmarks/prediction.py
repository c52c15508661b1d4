"""Time `predict` and `val` end to end beside Ultralytics: whole processes, on the same weights and images.

python benchmarks/prediction.py DATA [--weights FILE.pt | --model yolov8n] [--imgsz 640] [--repeats 3] [--device cpu]

The images are DATA's validation split. `--weights` is an Ultralytics checkpoint, which both sides read. Without it the
network is untrained, with its class biases set so that NMS gets about as much work as a trained one gives it.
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
TARGETS = {"cpu": 1.5, "cuda": 2}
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
    from detlab.deploy.pictures import read_picture, some_files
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

    predict = "predict", f"--source={images}", f"--out={out}"
    return {
        "predict, pictures and text": [ours(*predict), peers("predict", source=str(images), save=True, save_txt=True)],
        "predict, text only": [ours(*predict, "--no-pictures"), peers("predict", source=str(images), save_txt=True)],
        "val": [ours("val", f"--data={data}"), peers("val", data=str(data))],
    }


def run(command: list[str], out: Path) -> tuple[float, float, float]:
    """Seconds by the clock, CPU seconds, and the peak memory in MiB."""
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryFile("w+") as messages:
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=messages, stderr=messages).pid, 0)
        if status:
            messages.seek(0)
            sys.exit(messages.read())
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def spread(seconds: np.ndarray) -> str:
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
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as apart:  # a child inherits our peak memory
        scratch, out = Path(folder), Path(folder, "out")
        go_offline(scratch / "settings")
        data = apart.submit(yolo_copy, options.data, scratch / "data").result()
        untrained = options.model, data, options.imgsz, scratch / "untrained.pt"
        weights = options.weights or apart.submit(untrained_weights, *untrained).result()
        count, target = (
            len(list(data.parent.glob("images/val/*"))),
            TARGETS["cpu" if options.device == "cpu" else "cuda"],
        )
        print(f"{options.weights or options.model} on {count:,} images at {options.imgsz} px, {options.clock} time.\n")
        print(f"| Work | detlab | Ultralytics | Speed (target {target}×) | Peak MiB |\n|---|---|---|---|---|")
        for work, commands in works(weights, data, out, options).items():
            runs = np.array([[run(command, out) for command in commands] for _ in range(options.repeats)])
            (ours, peer), memory = runs[..., int(options.clock == "cpu")].T, runs[..., 2].max(axis=0)
            ratio = np.median(peer) / np.median(ours)
            print(
                f"| {work} | {spread(ours)} | {spread(peer)} | {ratio:.2f}× | {memory[0]:.0f}, {memory[1]:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

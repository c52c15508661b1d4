"""The tables of docs/deployment.md, docs/targets.md and docs/search.md.

python benchmarks/deployment.py accuracy DATA WEIGHTS... [--imgsz 320] [--images 100] [--calibration-images 128]
python benchmarks/deployment.py costs [--targets ethos-u55-256 litert ...] [--model yolov8n] [--imgsz 320]
python benchmarks/deployment.py swaps DATA WEIGHTS [--time 10m] [--int8]
python benchmarks/deployment.py search DATA WEIGHTS [--time 20m] [--target ethos-u55-256] [--speedup 1.25]

`accuracy` gives mAP50-95 in each format, in fp32 and INT8. `costs` prices each activation on each target, with the
activations taking turns on one thread. It takes about two minutes, and its latencies need a quiet machine.
`swaps` gives what each activation keeps of the weights, and `search` what the best mix does. They write under runs/.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch

import detlab
from detlab.data.readers import read_data
from detlab.deploy.export import export_model
from detlab.deploy.formats import FORMATS
from detlab.deploy.pricing import costs_on
from detlab.deploy.runtime import FittedNetwork
from detlab.deploy.targets import find_target
from detlab.evaluation.inference import TorchNetwork
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator

ACTIVATIONS = ["silu", "leaky_relu", "hardswish", "relu"]
TARGETS = ["ethos-u55-256", "litert", "onnxruntime", "onnxruntime:int8", "openvino", "openvino:int8", "ncnn"]


def row(cells: Iterable[str], *, heading: bool = False) -> None:
    cells = list(cells)
    print(f"| {' | '.join(cells)} |", flush=True)
    if heading:
        print("|---|" + "--:|" * (len(cells) - 1))


def accuracy(options: argparse.Namespace) -> None:
    splits = read_data(options.data, skip_bad=True).splits
    val = splits["val"].select(np.arange(len(splits["val"]))[: options.images])
    validator = Validator(val, options.imgsz, keep=True)
    for weights in options.weights:
        model, networks = detlab.load(weights), {}
        for name, format in FORMATS.items():
            layout = "raw" if name == "litert" else "detlab"
            exported = export_model(model, format, (options.imgsz, options.imgsz), layout=layout)
            networks[name] = exported.network
            if format.int8:
                networks[f"{name} INT8"] = exported.quantised(splits["train"], options.calibration_images)
            if name == "onnx":
                networks["symmetric"] = exported.quantised(splits["train"], options.calibration_images, symmetric=True)
        reference = FittedNetwork(exported.network.header, str(weights), TorchNetwork(model, torch.device("cpu")))
        networks = {"PyTorch": reference, **networks}
        if weights == options.weights[0]:
            row(["Weights", *networks], heading=True)
        aps = (score(validator.truth, validator.detections(network)).mAP for network in networks.values())
        row([str(weights), *(f"{100 * ap:.1f}" for ap in aps)])


def costs(options: argparse.Namespace) -> None:
    models = {act: detlab.build_model(options.model, nc=3, act=act) for act in ACTIVATIONS}
    row(["Target", *models], heading=True)
    for name in options.targets:
        target = find_target(name.removesuffix(":int8"), int8=name.endswith(":int8"))
        priced = costs_on(target, models, options.imgsz, seconds=options.seconds).values()
        title = f"`{target.name}`, {'INT8' if target.int8 else 'fp32'}"
        unit, scale = ("million cycles (estimate)", 1e6) if target.estimated else ("ms", 1)
        row([f"{title}: {unit}", *(f"{cost.value / scale:.2f}" for cost in priced)])
        if target.format.name == "litert":
            row([f"{title}: MB of feature maps", *(f"{cost.working_bytes / 1e6:.2f}" for cost in priced)])
            row([f"{title}: operators that fall back", *(str(sum(cost.fallbacks.values())) for cost in priced)])


def swaps(options: argparse.Namespace) -> None:
    row(["Activation", "Changed", "Aligned", "Distilled", "Of the original", "INT8"], heading=True)
    for act in ACTIVATIONS[1:]:
        result = detlab.swap(act=act, int8=options.int8, **_shared(options))
        original, *stages = result.stages.values()
        integer = f"{100 * result.deployed['after'].AP:.1f}" if options.int8 else ""
        row([act, *(f"{100 * (ap or 0):.1f}" for ap in stages), f"{result.mAP / original:.1%}", integer])


def search(options: argparse.Namespace) -> None:
    goal = {"acts": ["relu", "hardswish"], "target": options.target, "speedup": options.speedup}
    result = detlab.search(**goal, **_shared(options))
    print(result.conclusion, result.act, result.report, sep="\n")


def _shared(options: argparse.Namespace) -> dict[str, object]:
    return {name: getattr(options, name) for name in ("data", "weights", "imgsz", "time")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tables = parser.add_subparsers(required=True)
    first, second = tables.add_parser("accuracy"), tables.add_parser("costs")
    first.add_argument("data", type=Path)
    first.add_argument("weights", type=Path, nargs="+")
    first.add_argument("--images", type=int, help="the first of the validation images, to score on")
    first.add_argument("--calibration-images", type=int, default=128)
    second.add_argument("--model", default="yolov8n")
    second.add_argument("--targets", nargs="+", default=TARGETS)
    second.add_argument("--seconds", type=float, default=5, help="spent on each target's latencies")
    third, fourth = tables.add_parser("swaps"), tables.add_parser("search")
    for table, time in ((third, "10m"), (fourth, "20m")):
        table.add_argument("data", type=Path)
        table.add_argument("weights", type=Path)
        table.add_argument("--time", default=time)
    third.add_argument("--int8", action="store_true")
    fourth.add_argument("--target", default="ethos-u55-256")
    fourth.add_argument("--speedup", type=float, default=1.25)
    for table, make in ((first, accuracy), (second, costs), (third, swaps), (fourth, search)):
        table.add_argument("--imgsz", type=int, default=320)
        table.set_defaults(make=make)
    options = parser.parse_args()
    options.make(options)


if __name__ == "__main__":
    main()

"""`detlab.export`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, PositiveInt

from detlab.api.loading import load
from detlab.api.networks import DEFAULT_IMGSZ
from detlab.cfg.schema import Schema
from detlab.cfg.settings import ImageSize
from detlab.data.dataset import Dataset
from detlab.data.readers import read_data
from detlab.deploy import require_onnx
from detlab.deploy.latency import latencies
from detlab.deploy.layouts import Layout
from detlab.evaluation.inference import Network, TorchNetwork
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator, match_classes
from detlab.utils.console import log
from detlab.utils.errors import DetlabError


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    path: Path
    megabytes: float
    imgsz: int
    dynamic: bool
    layout: Layout
    opset: int
    operators: tuple[str, ...]  # of the fp32 graph
    box_error: float  # the largest difference between that graph and PyTorch, in pixels,
    score_error: float  # and in score
    AP: dict[str, float | None]  # with `data`: of `pytorch`, `fp32` and `int8`, all on the same inputs
    latency_ms: dict[str, float]  # of `fp32` and `int8`: one image in ONNX Runtime on this CPU


class _Options(Schema):
    weights: Path
    out: Path | None
    imgsz: ImageSize | None
    dynamic: bool
    layout: Layout
    opset: Annotated[int, Field(ge=13, le=20)] | None
    int8: bool
    data: Path | None
    calibration_images: PositiveInt
    skip_bad: bool


def export(
    weights: str | Path,
    out: str | Path | None = None,
    *,
    imgsz: int | None = None,
    dynamic: bool = False,
    layout: Layout = "detlab",
    opset: int | None = None,
    int8: bool = False,
    data: str | Path | None = None,
    calibration_images: int = 128,
    skip_bad: bool = False,
) -> ExportResult:
    """Write `weights` as a fused ONNX file, once it has given PyTorch's results in ONNX Runtime.

    With `data`, it is also scored on the validation images. `int8` needs `data`, to calibrate on the training images.
    """
    options = _Options.parse(locals())
    require_onnx()
    from detlab.deploy.export import export_onnx
    from detlab.deploy.quantise import quantise
    from detlab.deploy.runtime import OnnxNetwork

    path = _checked_path(options)
    model = load(options.weights)
    imgsz = options.imgsz or model.imgsz or DEFAULT_IMGSZ
    reference = TorchNetwork(model, torch.device("cpu"))
    splits = _read_splits(options, reference)

    with tempfile.TemporaryDirectory() as scratch:
        files = {"fp32": Path(scratch, path.name), "int8": path} if int8 else {"fp32": path}
        exported = export_onnx(model, files["fp32"], imgsz, dynamic=dynamic, layout=layout, opset=options.opset)
        if int8:
            quantise(files["fp32"], path, splits["train"], options.calibration_images)
        networks: dict[str, Network] = {kind: OnnxNetwork(file) for kind, file in files.items()}
    latency = dict(zip(networks, latencies(list(networks.values()), imgsz, seconds=0.5), strict=True))

    ap = {}
    if splits:  # PyTorch gets the file's padding, so that only the arithmetic differs
        reference.padded_size = networks["fp32"].padded_size  # type: ignore[method-assign]
        validator = Validator(splits["val"], imgsz, keep=True)
        for kind, network in {"pytorch": reference, **networks}.items():
            ap[kind] = score(validator.truth, validator.detections(network)).metrics["AP"]
    return ExportResult(
        path=path,
        megabytes=path.stat().st_size / 1e6,
        imgsz=imgsz,
        dynamic=dynamic,
        layout=layout,
        **vars(exported),
        AP=ap,
        latency_ms=latency,
    )


def _checked_path(options: _Options) -> Path:
    if options.weights.suffix.lower() == ".onnx":
        raise DetlabError(f"{options.weights} is already exported. Give --weights the file that it came from.")
    if options.int8 and not options.data:
        raise DetlabError("--int8 calibrates on training images. Give --data a dataset folder or a dataset YAML.")
    path = options.out or Path(f"{options.weights.stem}{'-int8' * options.int8}.onnx")
    if path.suffix.lower() != ".onnx":
        raise DetlabError(f"--out {path} must name a file that ends in .onnx, such as {path / 'model.onnx'}.")
    if not options.out and path.exists():
        raise DetlabError(f"{path} exists. Name it in --out to replace it, or give another name.")
    return path


def _read_splits(options: _Options, network: Network) -> dict[str, Dataset]:
    if not options.data:
        return {}
    wanted = ("train", "val") if options.int8 else ("val",)
    data = read_data(options.data, wanted, skip_bad=options.skip_bad, allow_overlap=True)  # no label is learnt
    for note in data.notes:
        log.info(note)
    match_classes(network, data.splits["val"])
    return data.splits

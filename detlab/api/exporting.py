"""`detlab.export`. The command's help imports this module, so all that is heavy is imported late."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

from detlab.utils.errors import DetlabError, suggest


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    path: Path
    megabytes: float
    imgsz: int
    dynamic: bool
    layout: str
    pixel_range: (
        tuple[float, float] | Literal["full"] | None
    )  # the values of deep images that the input's 0 and 1 stand for
    opset: int
    operators: tuple[str, ...]  # of the fp32 graph
    box_error: float  # the largest difference between that graph and PyTorch, in pixels,
    score_error: float  # and in score
    AP: dict[str, float | None]  # with `data`: of `pytorch`, `fp32` and `int8`, all on the same inputs
    latency_ms: dict[str, float]  # of `fp32` and `int8`: one image in ONNX Runtime on this CPU


def export(
    weights: str | Path,
    out: str | Path | None = None,
    *,
    imgsz: int | None = None,
    dynamic: bool = False,
    layout: Literal["detlab", "ultralytics"] = "detlab",
    opset: int | None = None,
    int8: bool = False,
    data: str | Path | None = None,
    calibration_images: int = 128,
    skip_bad: bool = False,
) -> ExportResult:
    """Write weights as a checked ONNX file, in fp32 or INT8.

    Args:
        weights: Ours, or a YOLOv5 or Ultralytics .pt.
        out: The file to write (the weights' name with .onnx, in this folder).
        imgsz: The side of the square input (the weights' own).
        dynamic: Take any batch size, and any height and width that are multiples of the stride.
        layout: The outputs: boxes and scores, or the single output0 that Ultralytics reads.
        opset: From 13 to 20 (17, or the first that has the activation as one operator).
        int8: Quantise for ONNX Runtime, calibrating on the training images of --data.
        data: A dataset on which to score PyTorch and the file.
        calibration_images: How many training images --int8 looks at.
        skip_bad: Leave out images with faulty labels.
    """
    from detlab.deploy import require_onnx

    require_onnx()
    import torch

    from detlab.api.networks import checked_sizes, load
    from detlab.api.scored_images import for_weights
    from detlab.data.pixel_range import describe
    from detlab.data.readers import read_data
    from detlab.deploy.export import export_onnx
    from detlab.deploy.latency import latencies
    from detlab.deploy.layouts import Layout
    from detlab.deploy.quantise import quantise
    from detlab.deploy.runtime import OnnxNetwork, checksum_trailer
    from detlab.evaluation.inference import Network, TorchNetwork
    from detlab.evaluation.scoring import score
    from detlab.evaluation.validator import Validator, match_classes
    from detlab.training.seen_images import old_range, range_for, trained_on
    from detlab.utils.console import log
    from detlab.utils.files import write_bytes

    if layout not in get_args(Layout):
        raise DetlabError(f"layout is {layout!r}. {suggest(layout, get_args(Layout))}")
    if opset not in (None, *range(13, 21)):
        raise DetlabError(f"opset is {opset!r}. Give one from 13 to 20.")
    if calibration_images < 1:
        raise DetlabError(f"calibration_images is {calibration_images}. Give at least 1.")
    if int8 and not data:
        raise DetlabError("--int8 calibrates on training images. Give --data a dataset folder or a dataset YAML.")
    path, model = _checked_path(Path(weights), out, int8), load(weights)
    reference, splits = TorchNetwork(model, torch.device("cpu")), {}
    imgsz, _ = checked_sizes(reference, imgsz)
    seen = trained_on(Path(weights))
    model.trained_on = None if seen is None else seen.tobytes()
    model.pixel_range = model.pixel_range or old_range(Path(weights))
    if data:
        scored, _ = for_weights(Path(weights), Path(data), "val", skip_bad)
        match_classes(reference, scored)
        model.pixel_range = range_for(Path(weights), model.pixel_range, scored.paths())
        splits["val"] = replace(scored, pixel_range=model.pixel_range)
        if int8:
            splits |= read_data(Path(data), ("train",), skip_bad=skip_bad).splits

    with tempfile.TemporaryDirectory() as scratch:
        files = {kind: Path(scratch, f"{kind}.onnx") for kind in (("fp32", "int8") if int8 else ("fp32",))}
        exported = export_onnx(model, files["fp32"], imgsz, dynamic=dynamic, layout=layout, opset=opset)
        if int8:
            quantise(files["fp32"], files["int8"], splits["train"], calibration_images)
        networks: dict[str, Network] = {kind: OnnxNetwork(file) for kind, file in files.items()}
        content = files["int8" if int8 else "fp32"].read_bytes()
    latency = dict(zip(networks, latencies(list(networks.values()), imgsz, seconds=0.5), strict=True))

    ap = {}
    if splits:  # PyTorch gets the file's padding, so that only the arithmetic differs
        reference.padded_size = networks["fp32"].padded_size  # type: ignore[method-assign]
        validator = Validator(splits["val"], imgsz, keep=True)
        for kind, network in {"pytorch": reference, **networks}.items():
            ap[kind] = score(validator.truth, validator.detections(network)).mAP
    write_bytes(path, content + checksum_trailer(content))  # last, so that a failure above replaces nothing
    if model.pixel_range:
        log.info(f"{describe(model.pixel_range)} In another runtime, map those to 0 and 1, and clip the rest.")
    return ExportResult(
        path=path,
        megabytes=path.stat().st_size / 1e6,
        imgsz=imgsz,
        dynamic=dynamic,
        layout=layout,
        pixel_range=model.pixel_range,
        **vars(exported),
        AP=ap,
        latency_ms=latency,
    )


def _checked_path(weights: Path, out: str | Path | None, int8: bool) -> Path:
    from detlab.deploy.layouts import MARK
    from detlab.deploy.runtime import TRAILER_BYTES, checksum_trailer
    from detlab.utils.files import refuse_foreign

    def is_ours(content: bytes) -> bool:
        if b"detlab_checksum" in content:
            return content.endswith(checksum_trailer(content[:-TRAILER_BYTES]))
        return MARK.encode() in content and b'"trained_on"' not in content  # only version 1 had no checksum

    if weights.suffix.lower() == ".onnx":
        raise DetlabError(f"{weights} is already exported. Give --weights the file that it came from.")
    path = Path(out or weights.stem + ("-int8.onnx" if int8 else ".onnx"))
    if path.suffix.lower() != ".onnx":
        raise DetlabError(f"--out {path} must name a file that ends in .onnx, such as {path / 'model.onnx'}.")
    if not out and path.exists():
        raise DetlabError(f"{path} exists. Name it in --out to replace it, or give another name.")
    refuse_foreign(path, is_ours)
    return path

"""`detlab.export`. The command's help imports this module, so all that is heavy is imported late."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from detlab.api.weights import Weights, weights_file
from detlab.utils.errors import DetlabError

if TYPE_CHECKING:
    from detlab.deploy.formats import ExportFormat

LEAST_AP_TO_JUDGE = 0.05  # below this, a model's own mAP50-95 is too noisy to refuse its INT8 file by


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    path: Path
    files: list[Path]  # that one, and the .bin of OpenVINO or ncnn
    format: str
    megabytes: float
    imgsz: int  # the input's long side
    shape: tuple[int, int]  # its height and width
    dynamic: bool
    layout: str
    pixel_range: (
        tuple[float, float] | Literal["full"] | None
    )  # the values of deep images that the input's 0 and 1 stand for
    confidence: float | None  # the threshold that the file carries
    opset: int | None  # of an ONNX file
    operators: tuple[str, ...]  # of the fp32 graph
    box_error: float  # the largest difference between that graph and PyTorch, in pixels,
    score_error: float  # and in score
    AP: dict[str, float | None]  # with `data`: of `pytorch`, `fp32` and `int8`, all on the same inputs
    latency_ms: dict[str, float]  # of `fp32` and `int8`: one image in the format's runtime on this CPU


def export(
    weights: Weights,
    out: str | Path | None = None,
    *,
    format: Literal["onnx", "openvino", "litert", "ncnn"] | None = None,
    imgsz: list[int] | tuple[int, int] | int | None = None,
    dynamic: bool = False,
    layout: Literal["detlab", "ultralytics", "raw"] | None = None,
    conf: float | None = None,
    opset: int | None = None,
    int8: bool = False,
    symmetric: bool = False,
    data: str | Path | None = None,
    calibration_images: int = 128,
    skip_bad: bool = False,
) -> ExportResult:
    """Write weights as a checked file for ONNX Runtime, OpenVINO, LiteRT or ncnn, in fp32 or INT8.

    Args:
        weights: Ours, or a YOLOv5 or Ultralytics .pt.
        out: The .onnx, .xml, .tflite or .param file to write (the weights' name, in this folder).
        format: The kind of file (what --out ends in, or else onnx).
        imgsz: The side of a square input, or its height and width (the weights' own).
        dynamic: Take any batch size, and any height and width that are multiples of the stride. ONNX and OpenVINO.
        layout: The outputs: boxes and scores (detlab), the output0 of Ultralytics, or each level's maps with no
            decoding (raw, which is the default for LiteRT's INT8).
        conf: The threshold that the file carries, for predict's --conf auto (the weights' own).
        opset: Of ONNX, from 13 to 20 (17, or the first that has the activation as one operator).
        int8: Quantise, calibrating on the training images of --data. Not for ncnn.
        symmetric: Give ONNX's INT8 zero points of 0, as TensorRT requires.
        data: A dataset on which to score PyTorch and the file.
        calibration_images: How many training images --int8 looks at.
        skip_bad: Leave out images with faulty labels.
    """
    from detlab.deploy import require_onnx
    from detlab.deploy.formats import FORMATS, find_format, format_of

    chosen = find_format(format or (format_of(Path(out or "")) or FORMATS["onnx"]).name, int8=int8)
    require_onnx(chosen.extra)
    chosen.toolchain()
    import torch

    from detlab.api.networks import checked_sizes, load
    from detlab.api.scored_images import for_weights
    from detlab.data.pixel_range import describe
    from detlab.data.readers import read_data
    from detlab.deploy.export import export_model
    from detlab.deploy.latency import latencies
    from detlab.deploy.layouts import choose_layout
    from detlab.deploy.runtime import FittedNetwork
    from detlab.evaluation.inference import TorchNetwork
    from detlab.evaluation.postprocess import Thresholds
    from detlab.evaluation.scoring import score
    from detlab.evaluation.validator import Validator, match_classes
    from detlab.training.seen_images import old_range, range_for, trained_on
    from detlab.utils.console import log

    layout, sides = choose_layout(layout, chosen, int8), imgsz if isinstance(imgsz, list | tuple) else [imgsz]
    if len(sides) not in (1, 2):
        raise DetlabError(f"imgsz is {imgsz!r}. Give one side, or the height and the width.")
    if dynamic and not chosen.dynamic:
        raise DetlabError(f"detlab writes {chosen.runtime} files for one size only. Leave --dynamic out.")
    if (opset or symmetric) and chosen.name != "onnx":
        raise DetlabError(f"{'--opset' if opset else '--symmetric'} is for ONNX, not {chosen.runtime}. Leave it out.")
    if symmetric and not int8:
        raise DetlabError("--symmetric is a kind of INT8. Add --int8 and --data.")
    if opset not in (None, *range(13, 21)):
        raise DetlabError(f"opset is {opset!r}. Give one from 13 to 20.")
    if calibration_images < 1:
        raise DetlabError(f"calibration_images is {calibration_images}. Give at least 1.")
    if int8 and not data:
        raise DetlabError("--int8 calibrates on training images. Give --data a dataset folder or a dataset YAML.")
    weights = weights_file(weights)
    path, model = _checked_path(weights, out, chosen, int8), load(weights)
    reference, splits = TorchNetwork(model, torch.device("cpu")), {}
    height, width = (checked_sizes(reference, side)[0] for side in (sides[0], sides[-1]))
    seen = trained_on(weights)
    model.trained_on = None if seen is None else seen.tobytes()
    model.pixel_range = model.pixel_range or old_range(weights)
    if conf is not None:
        model.confidence = Thresholds.parse({"conf": conf}).conf
    if data:
        scored, _ = for_weights(weights, Path(data), "val", skip_bad)
        match_classes(reference, scored)
        model.pixel_range = range_for(weights, model.pixel_range, scored.paths())
        splits["val"] = replace(scored, pixel_range=model.pixel_range)
        if int8:
            splits |= read_data(Path(data), ("train",), skip_bad=skip_bad).splits

    exported = export_model(model, chosen, (height, width), dynamic=dynamic, layout=layout, opset=opset)
    final, header = exported.network, exported.network.header
    networks = {"fp32": final}
    if int8:
        options = {"symmetric": True} if symmetric else {}
        final = networks["int8"] = exported.quantised(splits["train"], calibration_images, **options)
    latency = dict(zip(networks, latencies(list(networks.values()), header.imgsz, seconds=0.5), strict=True))

    ap = {}
    if splits:  # PyTorch gets the file's padding, so that only the arithmetic differs
        validator = Validator(splits["val"], header.imgsz, keep=True)
        for kind, network in {"pytorch": FittedNetwork(header, str(weights), reference), **networks}.items():
            ap[kind] = score(validator.truth, validator.detections(network)).mAP
    if int8 and (before := ap["pytorch"] or 0) > max(LEAST_AP_TO_JUDGE, 2 * (after := ap["int8"] or 0)):
        raise DetlabError(
            f"{weights} was not exported: INT8 takes its mAP50-95 from {100 * before:.1f} to {100 * after:.1f}. "
            "Try --layout raw, more --calibration-images, or another --format."
        )
    final.write(path)  # last, so that a failure above replaces nothing
    if model.pixel_range:
        log.info(f"{describe(model.pixel_range)} In another runtime, map those to 0 and 1, and clip the rest.")
    return ExportResult(
        path=path,
        files=chosen.paths(path),
        format=chosen.name,
        megabytes=sum(map(len, final.contents)) / 1e6,
        imgsz=header.imgsz,
        shape=header.shape,
        dynamic=dynamic,
        layout=layout,
        pixel_range=model.pixel_range,
        confidence=model.confidence,
        opset=exported.graph.opset_import[0].version if chosen.name == "onnx" else None,
        operators=tuple(sorted(exported.network.session.operators())),
        box_error=exported.box_error,
        score_error=exported.score_error,
        AP=ap,
        latency_ms=latency,
    )


def _checked_path(weights: Path, out: str | Path | None, format: "ExportFormat", int8: bool) -> Path:
    from detlab.deploy.formats import format_of
    from detlab.deploy.runtime import refuse_foreign_files

    if format_of(weights):
        raise DetlabError(f"{weights} is already exported. Give --weights the file that it came from.")
    suffix, kind = format.suffixes[0], ".ncnn" if format.name == "ncnn" else ""  # or its .bin would be OpenVINO's
    path = Path(out or f"{weights.stem}{'-int8' if int8 else ''}{kind}{suffix}")
    if format_of(path) is not format:
        example = path.with_suffix(suffix) if path.suffix else path / f"model{suffix}"
        raise DetlabError(f"For {format.name}, --out {path} must name a file that ends in {suffix}, such as {example}.")
    if not out and path.exists():
        raise DetlabError(f"{path} exists. Name it in --out to replace it, or give another name.")
    refuse_foreign_files(format, path)
    return path

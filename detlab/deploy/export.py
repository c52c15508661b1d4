"""A detector as a fused ONNX graph, converted to a format and checked against PyTorch."""

from detlab.deploy import no_telemetry  # noqa: F401

# isort: split
import copy
import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import onnx
import torch
import torch.nn.functional as F
from onnxscript import ir, optimizer, rewriter
from torch import Tensor, nn

from detlab.data.dataset import Dataset
from detlab.deploy.formats import ExportFormat, UnsupportedError
from detlab.deploy.layouts import INPUT, ExportHeader, Layout
from detlab.deploy.quantise import CALIBRATION_IMAGES, calibration_inputs
from detlab.deploy.raw_maps import with_raw_outputs
from detlab.deploy.runtime import ExportedNetwork
from detlab.models.detector import Detector
from detlab.utils.errors import DetlabError
from detlab.utils.seeding import torch_seeded

OPSET = 17  # the newest that TensorRT 8.5 reads
NATIVE_SINCE = {nn.Mish: 18, nn.GELU: 20}
NATIVE_MISH = rewriter.pattern.RewriteRule(lambda op, x: op.Mul(x, op.Tanh(op.Softplus(x))), lambda op, x: op.Mish(x))
LIMITS = 0.1, 0.001  # in pixels and in score; a trained model stays a hundred times below them
ROUNDING_ROOM = 10
Dense = tuple[Tensor, Tensor]  # boxes [B, A, 4] and scores [B, A, C]


@dataclass(frozen=True, kw_only=True)
class Exported:
    graph: onnx.ModelProto  # that it was converted from
    network: ExportedNetwork  # in fp32
    box_error: float  # the largest difference from PyTorch, in pixels,
    score_error: float  # and in score

    def quantised(self, train: Dataset | None, images: int = CALIBRATION_IMAGES, **options: bool) -> ExportedNetwork:
        """Return it in INT8, calibrated on `images` of `train`, or on noise, which is good for timing alone."""
        network = self.network
        inputs = calibration_inputs(network, train, images) if train else [_noise(1, *network.header.shape).numpy()]
        with _naming_refusals(network.name, network.format):
            contents = network.format.toolchain().quantise(self.graph, inputs, **options)
        return ExportedNetwork.of(network.format, contents, network.header, network.name, network.threads)


def export_model(
    model: Detector,
    format: ExportFormat,
    shape: tuple[int, int],
    *,
    dynamic: bool = False,
    layout: Layout = "detlab",
    opset: int | None = None,
    threads: int | None = None,
) -> Exported:
    """Convert `model` for one image of `shape`, or if `dynamic` for any batch and any multiples of its stride.

    Without `opset`, it is the oldest from 17 on that has an operator for each of the model's activations.
    """
    for side in shape:
        if side % model.stride:
            fitting = side + -side % model.stride
            raise DetlabError(
                f"--imgsz {side} is not a multiple of the model's stride ({model.stride}). Try {fitting}."
            )
    fused = model.fused().cpu()
    header = ExportHeader.of(fused, shape, dynamic, layout)
    opset = opset or max(NATIVE_SINCE.get(type(module), OPSET) for module in fused.modules())
    graph = _simplified(_traced(fused, header, opset), opset)
    onnx.helper.set_model_props(graph, header.metadata())
    with _naming_refusals(name := f"The export of {model.spec.source}", format):
        contents = format.toolchain().convert(graph)
    network = ExportedNetwork.of(format, contents, header, name, threads)
    box_error, score_error = _verify(network, fused)
    return Exported(graph=graph, network=network, box_error=box_error, score_error=score_error)


@contextmanager
def _naming_refusals(name: str, format: ExportFormat) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise DetlabError(
            f"{name} to {format.runtime} cannot take {error}. Try --layout raw, which leaves the decoding out, "
            "or another --format, or write that block or activation with other operations."
        ) from error


def _noise(batch: int, height: int, width: int) -> Tensor:
    with torch_seeded("export"):
        return F.interpolate(torch.rand(batch, 3, 12, 12), (height, width), mode="bilinear")


class _Decoding(nn.Module):
    def __init__(self, model: Detector, header: ExportHeader) -> None:
        super().__init__()
        self.model, self.header = model, header

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.header.pack(*self.model.decode(self.model(images)))


def _traced(model: Detector, header: ExportHeader, opset: int) -> onnx.ModelProto:
    """Export by tracing, which is ten times as fast as `torch.export`, and can write opsets before 18."""
    axes, content = header.output_axes(), io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):  # that a trace may not fit other inputs, which is checked later
            torch.onnx.export(
                (with_raw_outputs(model) if header.layout == "raw" else _Decoding(model, header)).eval(),
                (torch.zeros(1, 3, *header.shape),),
                content,  # type: ignore[arg-type]
                input_names=[INPUT],
                output_names=list(axes),
                dynamic_axes={INPUT: {0: "batch", 2: "height", 3: "width"}} | axes if header.dynamic else None,
                opset_version=opset,
                dynamo=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise DetlabError(
            f"{model.spec.source} cannot be exported: {str(error).splitlines()[0]} "
            "Try another --opset, or write that block or activation with other operations."
        ) from error
    return onnx.load_from_string(content.getvalue())


def _simplified(graph: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    """Fold constants, and join the three operators that the exporter writes for Mish."""
    simple = ir.from_proto(graph)
    optimizer.optimize_ir(simple, should_fold=lambda node: True)
    if opset >= NATIVE_SINCE[nn.Mish]:
        simple = rewriter.rewrite(simple, [NATIVE_MISH])
    return ir.to_proto(simple)


@torch.inference_mode()
def _verify(network: ExportedNetwork, model: Detector) -> tuple[float, float]:
    """Return the largest differences of boxes and of scores, or raise an error if rounding cannot explain them.

    A dynamic file is tried at a batch and a shape that it was not traced at. A barely trained network magnifies
    rounding, so beyond the limits the measure is how far PyTorch's own fp32 is from its fp64.
    """
    header, runtime = network.header, network.format.runtime
    images = _noise(2, header.imgsz + header.stride, 2 * header.stride) if header.dynamic else _noise(1, *header.shape)
    try:
        outputs = network(images)
    except Exception as error:  # the runtimes' errors share no narrower base class
        remedy = "Try it without --dynamic." if header.dynamic else "Try another --opset, --layout or --format."
        raise DetlabError(f"{network.name} fails in {runtime} ({error}). {remedy}") from error
    expected = model.decode(model(images))
    errors = _best_rows_errors(outputs, expected) if header.best_only else _errors(outputs, expected)

    limits = torch.tensor(LIMITS)
    if not (errors <= limits).all():
        precise = copy.deepcopy(model).double()
        limits = limits.maximum(ROUNDING_ROOM * _errors(expected, precise.decode(precise(images.double()))))
    box_error, score_error = errors.tolist()
    if not (errors <= limits).all():
        raise DetlabError(
            f"{model.spec.source} was not exported: {runtime}'s results differ from PyTorch's by {box_error:.3g} "
            f"pixels and {score_error:.3g} in score. Look for weights that are not finite, and for a block or an "
            "activation of your own that branches on its input's values or size."
        )
    return box_error, score_error


def _errors(given: Dense, expected: Dense) -> Tensor:
    """Return the largest differences [2] of the boxes and of the scores."""
    return torch.stack([(ours - theirs).abs().max() for ours, theirs in zip(given, expected, strict=True)])


def _best_rows_errors(given: Dense, expected: Dense) -> Tensor:
    """Scores that nearly tie may come in either order, so each row's box is compared with the nearest."""
    (boxes, scores), (all_boxes, all_scores) = given, expected
    nearest = all_boxes.take_along_dim(torch.cdist(boxes, all_boxes, p=math.inf).argmin(dim=-1, keepdim=True), dim=1)
    return _errors((boxes, scores.amax(dim=-1)), (nearest, all_scores.flatten(1).topk(scores.shape[1]).values))

"""A detector as a fused ONNX file, checked against PyTorch before it gets its name."""

import io
import math
import warnings
from dataclasses import dataclass
from pathlib import Path

import onnx
import torch
from onnxscript import ir, optimizer, rewriter
from torch import Tensor, nn

from detlab.deploy.layouts import INPUT, Header, Layout
from detlab.deploy.runtime import OnnxNetwork
from detlab.deploy.verification import verify
from detlab.models.detector import Detector
from detlab.utils.errors import DetlabError
from detlab.utils.files import atomic

OPSET = 17  # the newest that TensorRT 8.5 reads
NATIVE_SINCE = {nn.Mish: 18, nn.GELU: 20}
NATIVE_MISH = rewriter.pattern.RewriteRule(lambda op, x: op.Mul(x, op.Tanh(op.Softplus(x))), lambda op, x: op.Mish(x))


@dataclass(frozen=True, kw_only=True)
class Exported:
    opset: int
    operators: tuple[str, ...]
    box_error: float  # the largest difference from PyTorch, in pixels,
    score_error: float  # and in score


def export_onnx(
    model: Detector,
    path: Path,
    imgsz: int,
    *,
    dynamic: bool = False,
    layout: Layout = "detlab",
    opset: int | None = None,
) -> Exported:
    """Write `model` for one square image of `imgsz`, or if `dynamic` for any batch and any multiples of its stride.

    Without `opset`, it is the oldest from 17 on that has an operator for each of the model's activations.
    """
    if imgsz % model.stride:
        fitting = math.ceil(imgsz / model.stride) * model.stride
        raise DetlabError(f"--imgsz {imgsz} is not a multiple of the model's stride ({model.stride}). Try {fitting}.")
    fused, header = model.fused().cpu(), Header.of(model, imgsz, dynamic, layout)
    opset = opset or max(NATIVE_SINCE.get(type(module), OPSET) for module in fused.modules())
    graph = _simplified(_traced(fused, header, opset), opset)
    onnx.helper.set_model_props(graph, header.metadata())

    with atomic(path) as temporary:
        temporary.write_bytes(graph.SerializeToString())
        box_error, score_error = verify(OnnxNetwork(temporary), fused)
    operators = tuple(sorted({node.op_type for node in graph.graph.node}))
    return Exported(opset=opset, operators=operators, box_error=box_error, score_error=score_error)


class _Decoding(nn.Module):
    def __init__(self, model: Detector, header: Header) -> None:
        super().__init__()
        self.model, self.header = model, header

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.header.pack(*self.model.decode(self.model(images)))


def _traced(model: Detector, header: Header, opset: int) -> onnx.ModelProto:
    """By the tracing exporter, which is ten times as fast as the one on `torch.export`, and writes opsets before 18."""
    axes, content = header.output_axes(), io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"):  # that a trace may not fit other inputs, which is checked later
            torch.onnx.export(
                _Decoding(model, header).eval(),
                (torch.zeros(1, 3, header.imgsz, header.imgsz),),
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
    """With constants folded, and Mish as one operator, which the exporter writes as three."""
    simple = ir.from_proto(graph)
    optimizer.optimize_ir(simple, should_fold=lambda node: True)
    if opset >= NATIVE_SINCE[nn.Mish]:
        simple = rewriter.rewrite(simple, [NATIVE_MISH])
    return ir.to_proto(simple)

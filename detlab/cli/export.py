"""`detlab export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import detlab
from detlab.cli.common import COMMON, Common, output, points, table

if TYPE_CHECKING:
    from detlab.api.exporting import ExportResult

TITLES = {"pytorch": "PyTorch", "fp32": "ONNX fp32", "int8": "ONNX INT8"}


def export(
    *,
    weights: Path,
    out: Path | None = None,
    imgsz: Annotated[int | None, Parameter(alias=("--img", "--img-size"))] = None,
    dynamic: bool = False,
    layout: Literal["detlab", "ultralytics"] = "detlab",
    opset: int | None = None,
    int8: Annotated[bool, Parameter(name="--int8")] = False,
    data: Path | None = None,
    calibration_images: int = 128,
    skip_bad: bool = False,
    common: Common = COMMON,
) -> None:
    """Write weights as a checked ONNX file, in fp32 or INT8.

    Args:
        weights: Ours, or a YOLOv5 or Ultralytics .pt.
        out: The file to write (the weights' name with .onnx, in this folder).
        imgsz: The side of the square input (the weights' own).
        dynamic: Take any batch size, and any height and width that are multiples of the stride.
        layout: The outputs: boxes and scores, or the single output0 of Ultralytics' files.
        opset: From 13 to 20 (17, or the first that has the activation as one operator).
        int8: Quantise for ONNX Runtime, calibrating on the training images of --data.
        data: A dataset on which to score PyTorch and the file.
        calibration_images: How many training images --int8 looks at.
        skip_bad: Leave out images with faulty labels.
    """
    options = {name: value for name, value in locals().items() if name != "common"}
    common.run(lambda: detlab.export(**options), print_result)


def print_result(result: "ExportResult") -> None:
    figures = table("", "mAP50-95", "Latency, ms")
    for kind in result.AP or result.latency_ms:
        latency = f"{result.latency_ms[kind]:.1f}" if kind in result.latency_ms else "-"
        figures.add_row(TITLES[kind], points(result.AP.get(kind)), latency)
    shape = "[batch, 3, height, width]" if result.dynamic else f"[1, 3, {result.imgsz}, {result.imgsz}]"
    output.print("", figures, "")
    output.print(
        f"In fp32 it is within {result.box_error:.1g} pixels and {result.score_error:.1g} in score of PyTorch."
    )
    output.print(
        f"Wrote {result.path}: {result.megabytes:.1f} MB, opset {result.opset}, input {shape}, {result.layout} layout.",
        soft_wrap=True,
    )

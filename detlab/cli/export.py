"""`detlab export`."""

from detlab.api import exporting
from detlab.cli.common import command, output, points, table

TITLES = {"pytorch": "PyTorch", "fp32": "File, fp32", "int8": "File, INT8"}


def print_result(result: exporting.ExportResult) -> None:
    figures = table("", "mAP50-95", "Latency, ms")
    for kind in result.AP or result.latency_ms:
        latency = f"{result.latency_ms[kind]:.1f}" if kind in result.latency_ms else "-"
        figures.add_row(TITLES[kind], points(result.AP.get(kind)), latency)
    sides = "height, width" if result.dynamic else ", ".join(map(str, result.shape))
    shape = f"1, {sides}, 3" if result.format == "litert" else f"{'batch' if result.dynamic else 1}, 3, {sides}"
    files, opset = " and ".join(map(str, result.files)), f", opset {result.opset}" if result.opset else ""
    output.print("", figures, "")
    output.print(
        f"In fp32 it is within {result.box_error:.1g} pixels and {result.score_error:.1g} in score of PyTorch."
    )
    output.print(
        f"Wrote {files}: {result.megabytes:.1f} MB{opset}, input [{shape}], {result.layout} layout.",
        soft_wrap=True,
    )
    if result.confidence is not None:
        output.print(f"It carries the threshold {result.confidence} for predict's --conf auto.")


export = command(exporting.export, print_result)

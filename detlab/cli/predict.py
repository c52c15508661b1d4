"""`detlab predict`."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import detlab
from detlab.cli.common import COMMON, Common, output, table

MOST_CLASSES = 20


def predict(
    *,
    weights: Path,
    source: Annotated[list[Path], Parameter(consume_multiple=True)],
    imgsz: Annotated[int | None, Parameter(alias=("--img", "--img-size"))] = None,
    conf: Annotated[float, Parameter(alias="--conf-thres")] = 0.25,
    iou: Annotated[float, Parameter(alias="--iou-thres")] = 0.7,
    max_detections: Annotated[int | None, Parameter(alias="--max-det")] = None,
    batch: Annotated[int | None, Parameter(alias="--batch-size")] = None,
    device: str = "auto",
    amp: Literal["auto", "bf16", "fp16", "off"] = "auto",
    out: Path | None = None,
    no_pictures: bool = False,
    save_conf: bool = False,
    common: Common = COMMON,
) -> int:
    """Find objects in images, folders and videos.

    A file that cannot be read is named and skipped, and the exit status is then 2.

    Args:
        weights: Ours, a YOLOv5 or Ultralytics .pt, or an exported .onnx.
        source: Images, videos, or folders of them, with their subfolders.
        imgsz: The long side of an image (the weights' own).
        conf: The score that a detection must exceed.
        iou: The overlap above which NMS suppresses a box.
        max_detections: The most objects in one image.
        batch: Images in a batch (by the device and the size).
        device: cpu, cuda, or a GPU's number.
        amp: The precision. auto is 16 bits where the hardware computes in them; off is fp32.
        out: The folder for predictions.json, labels/ and pictures/ (a new one under runs/).
        no_pictures: Write no annotated pictures or videos.
        save_conf: End each line of YOLO text with the score.
    """
    options = {name: value for name, value in locals().items() if name not in ("common", "out", "no_pictures")}

    def work() -> dict[str, Any]:
        result = detlab.predict(**options, out=out or True, pictures=not no_pictures, keep=common.json)
        return vars(result) | {"predictions": [prediction.record() for prediction in result.predictions]}

    if unreadable := common.run(work, print_result)["unreadable"]:
        print(f"Error: {len(unreadable):,} of the files could not be read; each is named above.", file=sys.stderr)
    return 2 if unreadable else 0


def print_result(result: dict[str, Any]) -> None:
    objects, counts = table("Class", "Objects"), list(result["objects"].items())
    for name, count in counts[:MOST_CLASSES]:
        objects.add_row(name, f"{count:,}")
    if others := counts[MOST_CLASSES:]:
        objects.add_row(f"{len(others):,} more", f"{sum(count for _, count in others):,}")
    output.print("", objects if counts else "Nothing was found. A lower --conf finds more.", "")
    output.print(
        f"Images: {result['images']:,} in {result['seconds']:,.1f} s. Results: {result['out']}", soft_wrap=True
    )

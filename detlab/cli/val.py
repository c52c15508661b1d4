"""`detlab val`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import detlab
from detlab.cli.common import COMMON, Common


def val(
    *,
    weights: Path | None = None,
    data: Path | None = None,
    split: Literal["train", "val", "test"] = "val",
    imgsz: Annotated[int | None, Parameter(alias=("--img", "--img-size"))] = None,
    batch: Annotated[int | None, Parameter(alias="--batch-size")] = None,
    conf: Annotated[float, Parameter(alias="--conf-thres")] = 0.001,
    iou: Annotated[float, Parameter(alias="--iou-thres")] = 0.7,
    device: str = "auto",
    act: str | None = None,
    skip_bad: bool = False,
    gt: Path | None = None,
    detections: Path | None = None,
    evaluator: Literal["detlab", "pycocotools"] = "detlab",
    out: Path | None = None,
    common: Common = COMMON,
) -> None:
    """Score weights on a dataset, or a COCO results file.

    Args:
        weights: Ours, a YOLOv5 or Ultralytics .pt, or an exported .onnx.
        data: A dataset folder or a dataset YAML.
        split: The split to score.
        imgsz: The long side of an image (the weights' own).
        batch: Images in a batch (by the device and the size).
        conf: The score that a detection must exceed.
        iou: The overlap above which NMS suppresses a box.
        device: cpu, cuda, or a GPU's number.
        act: Score the weights under another activation than they were trained with.
        skip_bad: Leave out images with faulty labels.
        gt: A COCO annotation file, to score --detections against.
        detections: A COCO results file, from any framework.
        evaluator: pycocotools runs the reference itself.
        out: A folder for the figures, the detections and the plots. Without it, nothing is written.
    """
    options = {name: value for name, value in locals().items() if name != "common"}
    from detlab.cli.scores_table import print_scores

    common.run(lambda: detlab.val(**options), print_scores)

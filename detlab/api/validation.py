"""`detlab.val`. The command's help imports this module, so all that is heavy is imported late."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from detlab.utils.errors import DetlabError, suggest

if TYPE_CHECKING:
    from detlab.evaluation.scores import ValResult

Split = Literal["train", "val", "test"]


def val(
    weights: str | Path | None = None,
    data: str | Path | None = None,
    *,
    split: Split = "val",
    imgsz: int | None = None,
    batch: int | None = None,
    conf: float = 0.001,
    iou: float = 0.7,
    device: str | int = "auto",
    act: str | None = None,
    skip_bad: bool = False,
    gt: str | Path | None = None,
    detections: str | Path | None = None,
    evaluator: Literal["detlab", "pycocotools"] = "detlab",
    out: str | Path | None = None,
) -> "ValResult":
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
        out: A folder for the metrics, the detections and the plots. Without it, nothing is written.
    """
    from detlab.evaluation.coco_files import read_detections, read_ground_truth
    from detlab.evaluation.scores import ValResult
    from detlab.evaluation.scoring import Evaluator, score, write_evaluation
    from detlab.utils.console import log
    from detlab.utils.files import write_json

    for name, value, choices in (("split", split, get_args(Split)), ("evaluator", evaluator, get_args(Evaluator))):
        if value not in choices:
            raise DetlabError(f"{name} is {value!r}. {suggest(value, choices)}")
    for name in ("config.yaml", "metrics.json", "predictions.json", "ground_truth.json"):
        if out and Path(out, name).exists():
            raise DetlabError(f"{out} already holds {name}, and is never overwritten. Give another --out.")

    if weights and data and not (gt or detections):
        from detlab.api.networks import DEFAULT_IMGSZ, open_network
        from detlab.cfg.settings import Settings
        from detlab.data.readers import read_data
        from detlab.evaluation.postprocess import Thresholds
        from detlab.evaluation.validator import Validator
        from detlab.utils.threads import THREADS

        sizes = {name: value for name, value in (("imgsz", imgsz), ("batch", batch)) if value is not None}
        Settings.parse({"data": data, **sizes})  # the limits are those of training
        thresholds = Thresholds.parse({"conf": conf, "iou": iou})
        network = open_network(Path(weights), device, act=act)
        read = read_data(Path(data), (split,), skip_bad=skip_bad)
        for note in read.notes:
            log.info(note)
        imgsz = imgsz or network.imgsz or DEFAULT_IMGSZ
        validator = Validator(read.splits[split], imgsz, thresholds, workers=THREADS)
        truth, found = validator.truth, validator.detections(network, batch)
        image_path, counts = read.splits[split].path, read.counts
    elif gt and detections and not (weights or data):
        truth, image_path, counts = read_ground_truth(Path(gt)), None, None
        found = read_detections(Path(detections), truth)
    else:
        raise DetlabError("Give --weights and --data to score a model, or --gt and --detections to score results.")

    scores, file = vars(score(truth, found, evaluator=evaluator)), Path(weights) if weights else None
    result = ValResult(**scores, weights=file, imgsz=imgsz, changed_activation=act, data_counts=counts)
    if out:
        write_evaluation(Path(out), truth, found, image_path=image_path)
        write_json(Path(out, "metrics.json"), result)
    return result

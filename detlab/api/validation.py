"""`detlab.val`. The command's help imports this module, so all that is heavy is imported late."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from detlab.api.weights import Weights, weights_file
from detlab.utils.errors import DetlabError, suggest

if TYPE_CHECKING:
    from detlab.evaluation.scores import ValResult

Split = Literal["train", "val", "test"]


def val(
    weights: Weights | None = None,
    data: str | Path | None = None,
    *,
    split: Split = "val",
    imgsz: int | None = None,
    tile: int | None = None,
    batch: int | None = None,
    conf: float = 0.001,
    iou: float = 0.7,
    precision: float | None = None,
    recall: float | None = None,
    device: str | int = "auto",
    act: str | None = None,
    skip_bad: bool = False,
    gt: str | Path | None = None,
    detections: str | Path | None = None,
    evaluator: Literal["detlab", "pycocotools"] = "detlab",
    out: str | Path | None = None,
) -> "ValResult":
    """Score weights or a COCO results file, choose a confidence, and explain the mistakes.

    Args:
        weights: Ours, a YOLOv5 or Ultralytics .pt, or an exported file.
        data: A dataset folder or a dataset YAML.
        split: The split to score. Of data with no val split, val is all that the weights were not trained on.
        imgsz: The long side of an image (the weights' own).
        tile: Cut images into tiles with this side, in their own pixels, or 0 not to (as the weights were trained).
        batch: Images in a batch (by the device and the size).
        conf: The score that a detection must exceed.
        iou: The overlap above which NMS suppresses a box.
        precision: Choose the confidence with the best recall at this precision, such as 0.95 (the best F1).
        recall: Choose the confidence with the best precision at this recall.
        device: cpu, cuda, or a GPU's number.
        act: Score the weights under another activation than they were trained with.
        skip_bad: Leave out images with faulty labels.
        gt: A COCO annotation file, to score --detections against.
        detections: COCO results, or the predictions.json of Ultralytics or of predict, to score on --data or --gt.
        evaluator: pycocotools runs the reference itself.
        out: A folder for the metrics, the detections, the plots and report.html. Without it, nothing is written.
    """
    from detlab.evaluation.analysis import Analysis
    from detlab.evaluation.coco_files import read_ground_truth
    from detlab.evaluation.operating_point import Requirement
    from detlab.evaluation.result_files import read_results
    from detlab.evaluation.scores import ValResult
    from detlab.evaluation.scoring import EVALUATION_FILES, Evaluator, score, write_analysis
    from detlab.utils.console import log
    from detlab.utils.files import absolute, write_json

    for name, value, choices in (("split", split, get_args(Split)), ("evaluator", evaluator, get_args(Evaluator))):
        if value not in choices:
            raise DetlabError(f"{name} is {value!r}. {suggest(value, choices)}")
    target = Requirement(precision, recall)
    for name in ("config.yaml", "metrics.json", *EVALUATION_FILES):
        if out and os.path.lexists(Path(out, name)):
            raise DetlabError(f"{out} already holds {name}, and is never overwritten. Give another --out.")

    weights = None if weights is None else weights_file(weights)
    if weights and data and not (gt or detections):
        from detlab.api.networks import DEFAULT_IMGSZ, open_network
        from detlab.api.scored_images import for_weights
        from detlab.cfg.settings import Settings
        from detlab.evaluation.inference import set_tile
        from detlab.evaluation.postprocess import Thresholds
        from detlab.evaluation.validator import Validator
        from detlab.training.seen_images import range_for
        from detlab.utils.threads import THREADS

        sizes = {name: value for name, value in (("imgsz", imgsz), ("batch", batch)) if value is not None}
        Settings.parse({"data": data, **sizes})  # the limits are those of training
        thresholds = Thresholds.parse({"conf": conf, "iou": iou})
        network = open_network(weights, device, act=act)
        set_tile(network, tile)
        dataset, counts = for_weights(weights, Path(data), split, skip_bad)
        dataset = replace(dataset, pixel_range=range_for(weights, network.pixel_range, dataset.paths()))
        imgsz = imgsz or network.imgsz or DEFAULT_IMGSZ
        validator = Validator(dataset, imgsz, thresholds, workers=THREADS)
        truth, found = validator.truth, validator.detections(network, batch)
    elif detections and data and not (weights or gt):
        from detlab.evaluation.result_files import read_results_on_data

        dataset, counts, truth, found = read_results_on_data(Path(detections), Path(data), split, skip_bad)
    elif detections and gt and not (weights or data):
        truth, dataset, counts = read_ground_truth(Path(gt)), None, None
        found = read_results(Path(detections), truth)
    else:
        raise DetlabError("Give --weights and --data to score a model, or --detections with --data or with --gt.")

    analysis = Analysis(truth, found, target)
    scores = analysis.scores
    if evaluator == "pycocotools":
        judged = score(truth, found, evaluator=evaluator)
        scores = replace(scores, metrics=judged.metrics, per_class=judged.per_class, dense=judged.dense)
    if scores.unreached and (precision or recall):
        log.warning(scores.unreached)
    result = ValResult(**vars(scores), weights=weights, imgsz=imgsz, changed_activation=act, data_counts=counts)
    if out:
        names = " on ".join("/".join(absolute(each).parts[-2:]) for each in (weights, detections, data, gt) if each)
        title = f"{names} ({split})" if data else names
        write_analysis(Path(out), analysis, title=title, image_path=dataset.path if dataset else None)
        write_json(Path(out, "metrics.json"), result)
    return result

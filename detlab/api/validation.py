"""`detlab.val`. Scoring a results file imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from detlab.cfg.schema import Schema
from detlab.cfg.settings import BatchSize, Fraction, ImageSize, Text
from detlab.evaluation.coco_files import read_detections, read_ground_truth
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scores import Scores
from detlab.evaluation.scoring import Evaluator, score, write_evaluation
from detlab.utils.console import log
from detlab.utils.errors import DetlabError
from detlab.utils.files import write_json
from detlab.utils.threads import THREADS

Split = Literal["train", "val", "test"]


@dataclass(frozen=True, kw_only=True)
class ValResult(Scores):
    weights: Path | None = None
    imgsz: int | None = None
    changed_activation: str | None = None  # set if the weights were scored under an activation that is not theirs
    data_counts: dict[str, int] | None = None  # what the readers clipped or left out


class _Options(Schema):
    weights: Path | None
    data: Path | None
    split: Split
    imgsz: ImageSize | None
    batch: BatchSize | None
    conf: Fraction
    iou: Fraction
    device: Text
    act: str | None
    skip_bad: bool
    gt: Path | None
    detections: Path | None
    evaluator: Evaluator
    out: Path | None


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
    evaluator: Evaluator = "detlab",
    out: str | Path | None = None,
) -> ValResult:
    """Score `weights` on a split of `data`, or the COCO results file `detections` against `gt`.

    With `out`, it also writes the figures, a pair of COCO files and the plots there.
    """
    options = _Options.parse(locals())
    if options.out:
        _refuse_used(options.out)
    if options.weights and options.data and not (gt or detections):
        return _score_weights(options.weights, options.data, options)
    if options.gt and options.detections and not (weights or data):
        truth = read_ground_truth(options.gt)
        return _report(truth, read_detections(options.detections, truth), options)
    raise DetlabError("Give --weights and --data to score a model, or --gt and --detections to score a results file.")


def _score_weights(weights: Path, data: Path, options: _Options) -> ValResult:
    from detlab.api.networks import open_network
    from detlab.data.readers import read_data
    from detlab.evaluation.postprocess import Thresholds
    from detlab.evaluation.validator import Validator

    network = open_network(weights, options.device, act=options.act)
    read = read_data(data, (options.split,), skip_bad=options.skip_bad)
    for note in read.notes:
        log.info(note)
    dataset, imgsz = read.splits[options.split], options.imgsz or network.imgsz or 640
    thresholds = Thresholds(conf=options.conf, iou=options.iou)
    validator = Validator(dataset, imgsz, thresholds, workers=THREADS)
    found = validator.detections(network, options.batch)
    return _report(validator.truth, found, options, dataset.path, imgsz, read.counts)


def _report(
    truth: GroundTruth,
    found: Detections,
    options: _Options,
    image_path: Callable[[int], Path] | None = None,
    imgsz: int | None = None,
    counts: dict[str, int] | None = None,
) -> ValResult:
    scores = vars(score(truth, found, evaluator=options.evaluator))
    result = ValResult(
        **scores, weights=options.weights, imgsz=imgsz, changed_activation=options.act, data_counts=counts
    )
    if options.out:
        write_evaluation(options.out, truth, found, image_path=image_path)
        write_json(options.out / "metrics.json", result)
    return result


def _refuse_used(folder: Path) -> None:
    for name in ("config.yaml", "metrics.json", "predictions.json", "ground_truth.json"):
        if (folder / name).exists():
            raise DetlabError(f"{folder} already holds {name}, and is never overwritten. Give another --out.")

"""`detlab val`, and the tables of an evaluation."""

from typing import TYPE_CHECKING

from detlab.api import validation
from detlab.cli.common import command, output, points, table

if TYPE_CHECKING:
    from detlab.evaluation.scores import Scores

MOST_CLASSES, MOST_SUSPECTS = 100, 5
HEADERS = {"AP": "mAP50-95", "AP50": "mAP50", "AP75": "mAP75"}


def print_scores(scores: "Scores") -> None:
    per_class = (scores.dense and scores.dense.per_class) or scores.per_class
    classes = table("Class", "Objects", "Precision", "Recall", "mAP50", "mAP50-95")
    for name, ap in list(per_class.items())[:MOST_CLASSES]:
        if each := scores.classes.get(name):
            classes.add_row(name, f"{each.objects:,}", *map(points, (each.precision, each.recall, each.AP50, ap)))
        else:  # a result of version 1 has no analysis
            classes.add_row(name, "-", "-", "-", "-", points(ap))
    if len(per_class) > MOST_CLASSES:
        classes.add_row(f"... --json gives all {len(per_class):,}")
    output.print("", classes, "")
    if dense := scores.dense:
        output.print(
            f"mAP50-95 {points(dense.AP)}, mAP50 {points(dense.AP50)}, AR {points(dense.AR)}, with up to {dense.cap:,} "
            "detections of a class in an image. COCO's figures below count only 100, which is too few for this data.\n"
        )
    figures = table(*(key if dense else HEADERS.get(key, key) for key in scores.metrics), left=0)
    figures.collapse_padding = True
    figures.add_row(*map(points, scores.metrics.values()))
    output.print(figures, "")
    if point := scores.operating_point:
        output.print(
            f"At --conf {point.confidence}: precision {points(point.precision)}, recall {points(point.recall)}, "
            f"F1 {points(point.F1)}."
        )
    if scores.errors:
        losses = ", ".join(f"{kind} {points(lost)}" for kind, lost in scores.errors.items())
        output.print(f"mAP50 lost to each kind of error: {losses}.\n")


def print_validation(scores: "Scores") -> None:
    print_scores(scores)
    if scores.suspects:
        output.print(
            f"The likeliest label errors, of {len(scores.suspects):,} that --json and the report of --out list:"
        )
    for suspect in scores.suspects[:MOST_SUSPECTS]:
        output.print(f"  {suspect.file}: {suspect.reason}", soft_wrap=True)


val = command(validation.val, print_validation)

"""`detlab val`, and the tables of an evaluation."""

from typing import TYPE_CHECKING

from detlab.api import validation
from detlab.cli.common import command, output, points, table

if TYPE_CHECKING:
    from detlab.evaluation.scores import Scores

MOST_CLASSES = 100
HEADERS = {"AP": "mAP50-95", "AP50": "mAP50", "AP75": "mAP75"}


def print_scores(scores: "Scores") -> None:
    per_class = (scores.dense and scores.dense.per_class) or scores.per_class
    classes = table("Class", "AP50-95")
    for name, ap in list(per_class.items())[:MOST_CLASSES]:
        classes.add_row(name, points(ap))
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


val = command(validation.val, print_scores)

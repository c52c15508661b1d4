"""An evaluation's figures on the terminal."""

from typing import TYPE_CHECKING

from detlab.cli.common import output, points, table

if TYPE_CHECKING:
    from detlab.evaluation.scores import Scores

MOST_CLASSES = 100
HEADERS = {"AP": "mAP50-95", "AP50": "mAP50", "AP75": "mAP75"}


def print_scores(scores: "Scores") -> None:
    classes = table("Class", "AP50-95")
    for name, ap in list(scores.per_class.items())[:MOST_CLASSES]:
        classes.add_row(name, points(ap))
    if len(scores.per_class) > MOST_CLASSES:
        classes.add_row(f"... --json gives all {len(scores.per_class):,}")
    figures = table(*(HEADERS.get(key, key) for key in scores.metrics), left=0)
    figures.collapse_padding = True
    figures.add_row(*map(points, scores.metrics.values()))
    output.print("", classes, "", figures, "")
    if dense := scores.dense:
        output.print(
            f"COCO counts 100 detections of a class in an image, and this data has more objects. With {dense.cap}: "
            f"mAP50-95 {points(dense.AP)}, mAP50 {points(dense.AP50)}, AR {points(dense.AR)}."
        )

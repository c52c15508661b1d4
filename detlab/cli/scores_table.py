"""An evaluation's figures on the terminal."""

from detlab.cli.common import output, points, table
from detlab.evaluation.scores import Scores

MOST_CLASSES = 100


def print_scores(scores: Scores) -> None:
    classes = table("Class", "AP")
    for name, ap in list(scores.per_class.items())[:MOST_CLASSES]:
        classes.add_row(name, points(ap))
    if len(scores.per_class) > MOST_CLASSES:
        classes.add_row(f"... --json gives all {len(scores.per_class):,}")
    figures = table(*scores.metrics, left=0)
    figures.collapse_padding = True
    figures.add_row(*map(points, scores.metrics.values()))
    output.print("", classes, "", figures, "")
    if dense := scores.dense:
        output.print(
            f"COCO counts 100 detections of a class in an image, and this data has more objects. With {dense.cap}: "
            f"AP {points(dense.AP)}, AP50 {points(dense.AP50)}, AR {points(dense.AR)}."
        )

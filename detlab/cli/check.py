"""`detlab check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from detlab.cli.common import COMMON, Common, output, table

if TYPE_CHECKING:
    from detlab.data.inspection import Inspection

MOST_CLASSES = 100
MOST_OF_A_KIND = 10  # of the problems that do not stop training, and of a split's folders
LAYOUT_WORDS = {"sources": "", "labels": "labels in ", "class_files": "classes from "}


def check(
    *,
    data: Path,
    imgsz: Annotated[int | None, Parameter(alias=("--img", "--img-size"))] = None,
    tile: int | None = None,
    save_coco: Path | None = None,
    save_yaml: Path | None = None,
    out: Path | None = None,
    download: str | None = None,
    common: Common = COMMON,
) -> None:
    """Describe a dataset, and list its problems. Exits with 2 if any would stop training.

    Args:
        data: A dataset folder or a dataset YAML.
        imgsz: The training resolution, at which box sizes are given (as training would choose, usually 640).
        tile: The side of the crops to train on, or 0 for whole images (as training would choose).
        save_coco: A folder for train.json, val.json and test.json: the data as understood, in original pixels.
        save_yaml: A file for the layout that was found, as a dataset YAML that opens to the same data.
        out: A folder for a sheet of labelled samples from each split.
        download: First download a shipped dataset (bccd, coco or voc) into the folder --data.
    """
    from detlab.data.inspection import inspect_data
    from detlab.data.problems import refusal

    if download:
        from detlab.data.downloads import download_dataset

        data = download_dataset(download, data)
    result = common.run(
        lambda: inspect_data(data, imgsz=imgsz, tile=tile, save_coco=save_coco, save_yaml=save_yaml, out=out), _show
    )
    if result.stops_training:
        raise refusal([problem for problem in result.problems if problem.stops], most=None)


def _show(result: "Inspection") -> None:
    lines = [f"{result.root}: {result.format}, {len(result.classes):,} classes"]
    for split, places in result.layout.items():
        parts = [words + _some(places[key]) for key, words in LAYOUT_WORDS.items() if places[key]]
        lines.append(f"  {split}: {'; '.join(parts)}")
    output.print(*lines, *result.notes, sep="\n", soft_wrap=True)
    if result.splits:
        _show_tables(result)
    _show_tolerated(result)
    for path in result.written:
        output.print(f"Wrote {path}", soft_wrap=True)
    if not result.stops_training:
        output.print("No fault in the labels or images stops training.")


def _some(paths: list[str]) -> str:
    rest = len(paths) - MOST_OF_A_KIND
    return ", ".join(paths[:MOST_OF_A_KIND]) + (f" and {rest:,} more" if rest > 0 else "")


def _show_tables(result: "Inspection") -> None:
    from detlab.data.inspection import SIZE_BANDS

    summaries = result.splits.values()
    totals = table("Split", "Images", "Boxes", "Backgrounds", "Crowd or difficult", "Most in an image")
    for split, summary in result.splits.items():
        figures = summary.images, summary.boxes, summary.backgrounds, summary.crowds, summary.most_boxes
        totals.add_row(split, *(f"{figure:,}" for figure in figures))
    classes = table("Class", *result.splits)
    for label, name in enumerate(result.classes[:MOST_CLASSES]):
        classes.add_row(name, *(f"{summary.class_boxes[label]:,}" for summary in summaries))
    if len(result.classes) > MOST_CLASSES:
        classes.add_row(f"... --json gives all {len(result.classes):,}")
    sizes = table(f"Box size at --imgsz {result.imgsz}" + (", in tiles" if result.tile else ""), *result.splits)
    for band, side in SIZE_BANDS.items():
        sizes.add_row(f"{band}, from {side}×{side}", *(f"{summary.box_sizes[band]:,}" for summary in summaries))
    output.print("", totals, "", classes, "", sizes, "")


def _show_tolerated(result: "Inspection") -> None:
    from detlab.data.problems import TOLERATED, by_kind

    for kind, group in by_kind(problem for problem in result.problems if not problem.stops).items():
        lines = [str(problem) for problem in group[:MOST_OF_A_KIND]]
        if len(group) > MOST_OF_A_KIND:
            lines.append(f"... --json gives all {len(group):,}")
        heading = (TOLERATED | {"too_small_boxes": "Too small to learn"}).get(kind, "Outside what training reads")
        output.print(f"{heading}: {len(group):,}", *lines, sep="\n  ", end="\n\n", soft_wrap=True)

"""From annotations as written to boxes in pixels of the upright image, with a finding for all that is amiss."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from detlab.data.headers import Headers
from detlab.data.images import TURNS
from detlab.data.problems import NO_IMAGE, Finding, Problem
from detlab.data.readers.annotations import Annotations

MAX_BOXES = 20_000  # in one image
ROUNDING = 1e-3  # of the image's side. Less outside the image than this is clipped without a word.
FEWEST_FOR_A_PATTERN = 10  # boxes


@dataclass(frozen=True, eq=False)
class Checked:
    """The M objects of some annotations, in their order."""

    boxes: NDArray[np.float64]  # [M, 4] xyxy
    labels: NDArray[np.int64]  # [M] index into the annotations' classes
    areas: NDArray[np.float64]  # [M]
    usable: NDArray[np.bool_]  # [M]
    findings: list[Finding]


@np.errstate(all="ignore")  # files hold NaN and numbers of any size, and each such box gets its finding
def check(annotations: Annotations, headers: Headers) -> Checked:
    """The annotations' boxes and areas are changed in place: at COCO's size a copy costs 35 MB."""
    objects = annotations.objects
    findings = [*objects.faults, *annotations.findings, *headers.faults, *_shared_label_files(annotations, headers)]
    counts = np.bincount(objects.images, minlength=len(annotations.images))
    for image in np.flatnonzero(counts > MAX_BOXES).tolist():
        cause = f"{counts[image]:,} boxes in one image is over the limit of {MAX_BOXES:,}. Tile the image."
        findings.append(Finding(image, Problem("bad_labels", annotations.sources[image], None, cause)))
    usable = ((headers.sizes[:, 0] > 0) & (counts <= MAX_BOXES))[objects.images]

    def report(rows: NDArray[np.bool_], kind: str, cause: str) -> None:
        findings.extend(annotations.about(row, kind, cause) for row in np.flatnonzero(rows & usable).tolist())

    def leave_out(rows: NDArray[np.bool_], kind: str, cause: str) -> None:
        report(rows, kind, cause)
        usable[rows] = False

    labels = np.array([-1 if isinstance(meaning, str) else meaning for meaning in annotations.meanings], np.int64)
    labels = labels[objects.labels]
    for row in np.flatnonzero((labels < 0) & usable).tolist():
        findings.append(annotations.about(row, "bad_labels", str(annotations.meanings[objects.labels[row]])))
    usable &= labels >= 0

    boxes, areas, sizes = objects.boxes, objects.areas, headers.sizes.astype(np.float32)[objects.images]
    near, far = boxes[:, :2], boxes[:, 2:]
    leave_out(~np.isfinite(boxes.sum(axis=1)), "bad_labels", "a coordinate is NaN or infinite. Mend or remove the box.")
    cause = "the box has a negative width or height, so its corners are likely swapped. Put them in order."
    leave_out(_either(far < near), "bad_labels", cause)
    if annotations.fractions:
        near *= sizes
        far *= sizes
    else:
        findings += _match_sizes(annotations, headers, boxes, areas)

    if annotations.inclusive:
        flat = near == far
        lines = flat & ~flat[:, ::-1]  # a box that is flat both ways is a stray click
        near -= lines & (far == sizes)
        np.copyto(far, near + 1, where=lines)

    excess = np.maximum(*(_excess(near[:, axis], far[:, axis], sizes[:, axis]) for axis in (0, 1)))
    findings += _wrong_convention(annotations, sizes, excess, usable)
    np.clip(near, 0, sizes, out=near)
    np.clip(far, 0, sizes, out=far)
    leave_out(_either(far <= near), "zero_area_boxes", "the box has no area inside the image.")
    report(excess > ROUNDING, "clipped_boxes", "the box reaches outside the image.")

    unknown = ~(np.isfinite(areas) & (areas > 0))
    np.copyto(areas, (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]), where=unknown)
    return Checked(boxes, labels, areas, usable, findings)


def repeated_rows(annotations: Annotations, checked: Checked, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Those of `rows` that equal an earlier one in image, class and box."""
    objects = annotations.objects
    sums = objects.images[rows] * np.e**9
    for corner in range(4):
        sums += checked.boxes[rows, corner] * np.pi**corner
    ordered = np.sort(sums)  # equal rows have equal sums, which spares sorting all rows by seven columns
    rows = rows[np.isin(sums, ordered[1:][ordered[1:] == ordered[:-1]])]
    table = np.column_stack([objects.images[rows], checked.labels[rows], objects.crowd[rows], checked.boxes[rows]])
    return np.delete(rows, np.unique(table, axis=0, return_index=True)[1])


def _shared_label_files(annotations: Annotations, headers: Headers) -> Iterator[Finding]:
    """`a.jpg` and `a.png` may be one picture saved twice, but not if their shapes differ."""
    shared = {
        annotations.sources[image]: list[int]()
        for image, problem in annotations.findings
        if problem.kind == "repeated_images" and problem.file != annotations.sources[image]
    }
    for image, file in enumerate(annotations.sources if shared else ()):
        if file in shared and headers.sizes[image].all():
            shared[file].append(image)
    for file, images in shared.items():
        ratios = [width / height for width, height in headers.sizes[images].tolist()]
        if ratios and max(ratios) > 1.02 * min(ratios):
            cause = f"may label {' or '.join(annotations.images[image] for image in images)}, which differ. Rename one."
            yield from (Finding(image, Problem("bad_labels", file, None, cause)) for image in images)


def _either(pairs: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return pairs[:, 0] | pairs[:, 1]


def _excess(near: NDArray[np.float64], far: NDArray[np.float64], side: NDArray[np.float32]) -> NDArray[np.floating]:
    """[M] how far boxes reach outside along one axis, as a share of the side."""
    return np.maximum(-near, far - side, dtype=np.float32) / side


def _match_sizes(
    annotations: Annotations, headers: Headers, boxes: NDArray[np.float64], areas: NDArray[np.float64]
) -> list[Finding]:
    """Where an annotation gives another size than its image has, move its boxes in place if the reason is plain."""
    objects, findings = annotations.objects, []
    known = (objects.sizes > 0).all(axis=1) & (headers.sizes[:, 0] > 0)
    differing = np.flatnonzero(known & _either(abs(objects.sizes - headers.sizes) > 1))
    if not len(differing):
        return []
    order = np.argsort(objects.images, kind="stable")
    starts = np.searchsorted(objects.images[order], np.arange(len(known) + 1))
    for image in differing.tolist():
        rows, given, size = order[starts[image] : starts[image + 1]], objects.sizes[image], headers.sizes[image]
        if not len(rows):
            continue
        corners, scale = boxes[rows].reshape(-1, 2, 2), size / given
        swap, *mirrors = TURNS[headers.orientations[image]]
        fits = (corners <= given * 1.02 + 1).all()
        if fits and swap and (given[::-1] == size).all():
            kind, advice = "turned_images", "It was labelled before its EXIF rotation."
            corners = np.sort(np.where(mirrors, size - corners[..., ::-1], corners[..., ::-1]), axis=1)
        elif fits and abs(given * scale.mean() - size).max() <= 1 + scale.max():
            kind, advice = "rescaled_images", "It was resized after labelling."
            corners = corners * scale
            areas[rows] *= scale.prod()
        else:
            kind, advice = "bad_labels", "It was likely turned, cropped or stretched after labelling. If the boxes "
            advice += "fit the image as it is, correct the size or set it to 0."
        boxes[rows] = corners.reshape(-1, 4)
        cause = (
            f"{annotations.images[image]} is {size[0]}×{size[1]}, not {given[0]:g}×{given[1]:g} as written. {advice}"
        )
        findings.append(Finding(image, Problem(kind, annotations.sources[image], None, cause)))
    return findings


def _wrong_convention(
    annotations: Annotations, sizes: NDArray[np.float32], excess: NDArray[np.floating], usable: NDArray[np.bool_]
) -> list[Finding]:
    """Mistakes that no single box shows, and that clipping would hide."""
    boxes, count = annotations.objects.boxes, usable.sum()
    if count and not annotations.fractions and not (_either(boxes[:, 2:] > 1.5) & usable).any():
        cause = "every box is within one pixel, so the coordinates are likely normalised. Write them in pixels."
    elif count >= FEWEST_FOR_A_PATTERN and (excess[usable] > 0.05).mean() > 0.25:
        near, far = boxes[usable, :2] / sizes[usable], boxes[usable, 2:] / sizes[usable]
        first, second = (near + far) / 2 if annotations.fractions else near, far - near  # the pairs as written
        if _either(near >= 1).mean() > 0.25:
            cause = "many boxes lie wholly outside, so the images were likely shrunk after labelling. Scale the boxes."
        elif (second > first).mean() > 0.9:
            cause = "many boxes reach far outside, and seem to end with a second corner. Write their width and height."
        elif annotations.fractions and (first + second <= 1.02).mean() > 0.95:
            cause = "many boxes reach far outside, and seem to start with their top left corner. Write their centre."
        else:
            return []
    else:
        return []
    source = annotations.sources[annotations.objects.images[usable.argmax()]]
    return [Finding(NO_IMAGE, Problem("unusable_splits", source, None, f"here and throughout the split, {cause}"))]

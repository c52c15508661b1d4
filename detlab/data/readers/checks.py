"""From annotations as written to boxes in pixels of the upright image, with a finding for all that is amiss."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from detlab.data.headers import read_headers
from detlab.data.images import TURNS
from detlab.data.problems import NO_IMAGE, Finding, Problem
from detlab.data.readers.annotations import Annotations
from detlab.data.readers.layout import SplitFiles

MAX_BOXES = 20_000  # in one image
ROUNDING = 1e-3  # of the image's side. Less outside the image than this is clipped without a word.
FEWEST_FOR_A_PATTERN = 10  # boxes


class CheckedSplit:
    """The N images and M objects of a split. Its boxes and areas are mended in place, as a copy of COCO's is 35 MB."""

    def __init__(self, files: SplitFiles, annotations: Annotations) -> None:
        self.files, self.annotations, self.objects = files, annotations, annotations.objects
        self.sources = files.label_files or [files.annotation_file] * len(files.images)  # [N] what annotates each
        self.headers = read_headers(files.images)
        self.findings = [*annotations.faults, *files.findings]
        self.findings += [Finding(image, files.unfound.get(image, fault)) for image, fault in self.headers.faults]
        self.counts = np.bincount(self.objects.images, minlength=len(files.images))  # [N] objects in each image
        self.usable = ((self.headers.sizes[:, 0] > 0) & (self.counts <= MAX_BOXES))[self.objects.images]  # [M]
        labels = [-1 if isinstance(meaning, str) else meaning for meaning in annotations.meanings]
        self.labels = np.array(labels, np.int64)[self.objects.labels]  # [M] index into the annotations' classes

        self._check_shared_label_files()
        for image in np.flatnonzero(self.counts > MAX_BOXES).tolist():
            cause = f"{self.counts[image]:,} boxes in one image is over the limit of {MAX_BOXES:,}. Tile the image."
            self._report_image(image, "bad_labels", cause)
        for row in np.flatnonzero((self.labels < 0) & self.usable).tolist():
            self.findings.append(self._about(row, "bad_labels", str(annotations.meanings[self.objects.labels[row]])))
        self.usable &= self.labels >= 0
        self._check_boxes()

    def leave_out_repeats(self, images: NDArray[np.bool_]) -> None:
        """Leave out the boxes in these images that equal an earlier one."""
        objects = self.objects
        rows = np.flatnonzero(self.usable & images[objects.images])
        sums = objects.images[rows] * np.e**9 + sum(objects.boxes[rows, corner] * np.pi**corner for corner in range(4))
        ordered = np.sort(sums)  # equal rows have equal sums, which spares sorting all rows by seven columns
        rows = rows[np.isin(sums, ordered[1:][ordered[1:] == ordered[:-1]])]
        table = np.column_stack([objects.images[rows], self.labels[rows], objects.crowd[rows], objects.boxes[rows]])
        repeats = np.delete(rows, np.unique(table, axis=0, return_index=True)[1])
        self.findings += [self._about(row, "repeated_boxes", "repeats an earlier box.") for row in repeats.tolist()]
        self.usable[repeats] = False

    def _about(self, row: int, kind: str, cause: str) -> Finding:
        """A finding about one object."""
        image, place, item = int(self.objects.images[row]), int(self.objects.places[row]), self.annotations.item
        line, cause = (None, f"{item.format(place)}: {cause}") if item else (place, cause)
        return Finding(image, Problem(kind, self.sources[image], line, cause))

    def _report_image(self, image: int, kind: str, cause: str) -> None:
        self.findings.append(Finding(image, Problem(kind, self.sources[image], None, cause)))

    def _report(self, rows: NDArray[np.bool_], kind: str, cause: str) -> None:
        self.findings += [self._about(row, kind, cause) for row in np.flatnonzero(rows & self.usable).tolist()]

    def _leave_out(self, rows: NDArray[np.bool_], kind: str, cause: str) -> None:
        self._report(rows, kind, cause)
        self.usable[rows] = False

    @np.errstate(all="ignore")  # files hold NaN and numbers of any size, and each such box gets its finding
    def _check_boxes(self) -> None:
        boxes, areas = self.objects.boxes, self.objects.areas
        near, far, sizes = boxes[:, :2], boxes[:, 2:], self.headers.sizes.astype(np.float32)[self.objects.images]
        cause = "a coordinate is NaN or infinite. Mend or remove the box."
        self._leave_out(~np.isfinite(boxes.sum(axis=1)), "bad_labels", cause)
        cause = "the box has a negative width or height, so its corners are likely swapped. Put them in order."
        self._leave_out(_either(far < near), "bad_labels", cause)
        if self.annotations.fractions:
            near *= sizes
            far *= sizes
        else:
            self._match_sizes()
        if self.annotations.inclusive:
            flat = near == far
            lines = flat & ~flat[:, ::-1]  # a box that is flat both ways is a stray click
            near -= lines & (far == sizes)
            np.copyto(far, near + 1, where=lines)

        sides = zip(near.T, far.T, sizes.T, strict=True)
        excess = np.maximum(*(np.maximum(-low, high - side, dtype=np.float32) / side for low, high, side in sides))
        if cause := self._wrong_convention(sizes, excess):
            source = self.sources[self.objects.images[self.usable.argmax()]]
            problem = Problem("unusable_splits", source, None, f"here and throughout the split, {cause}")
            self.findings.append(Finding(NO_IMAGE, problem))
        np.clip(near, 0, sizes, out=near)
        np.clip(far, 0, sizes, out=far)
        self._leave_out(_either(far <= near), "zero_area_boxes", "the box has no area inside the image.")
        self._report(excess > ROUNDING, "clipped_boxes", "the box reaches outside the image.")
        unknown = ~(np.isfinite(areas) & (areas > 0))
        np.copyto(areas, (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1]), where=unknown)

    def _check_shared_label_files(self) -> None:
        """`a.jpg` and `a.png` may be one picture saved twice, but not if their shapes differ."""
        shared = {self.sources[image] for image, problem in self.files.findings if problem.kind == "repeated_images"}
        users = defaultdict(list)
        for image, file in enumerate(self.files.label_files if shared else ()):
            if file in shared and self.headers.sizes[image].all():
                users[file].append(image)
        for images in users.values():
            ratios = np.divide(*self.headers.sizes[images].T)
            if ratios.max() > 1.02 * ratios.min():
                names = " or ".join(self.files.images[image] for image in images)
                for image in images:
                    self._report_image(image, "bad_labels", f"may label {names}, which differ. Rename one.")

    def _match_sizes(self) -> None:
        """Where an annotation gives another size than its image has, move its boxes if the reason is plain."""
        objects, headers, offsets = self.objects, self.headers, np.append(0, self.counts.cumsum())
        known = (objects.sizes > 0).all(axis=1) & (headers.sizes[:, 0] > 0) & (self.counts > 0)
        for image in np.flatnonzero(known & _either(abs(objects.sizes - headers.sizes) > 1)).tolist():
            rows, given, size = slice(*offsets[image : image + 2]), objects.sizes[image], headers.sizes[image]
            corners, scale = objects.boxes[rows].reshape(-1, 2, 2), size / given  # a view
            swap, *mirrors = TURNS[headers.orientations[image]]
            fits = (corners <= given * 1.02 + 1).all()
            if fits and swap and (given[::-1] == size).all():
                kind, advice = "turned_images", "It was labelled before its EXIF rotation."
                corners[:] = np.sort(np.where(mirrors, size - corners[..., ::-1], corners[..., ::-1]), axis=1)
            elif fits and abs(given * scale.mean() - size).max() <= 1 + scale.max():
                kind, advice = "rescaled_images", "It was resized after labelling."
                corners *= scale
                objects.areas[rows] *= scale.prod()
            else:
                kind, advice = "bad_labels", "It was likely turned, cropped or stretched after labelling. If the boxes "
                advice += "fit the image as it is, correct the size or set it to 0."
            cause = f"{self.files.images[image]} is {size[0]}×{size[1]}, not {given[0]:g}×{given[1]:g} as written."
            self._report_image(image, kind, f"{cause} {advice}")

    def _wrong_convention(self, sizes: NDArray[np.float32], excess: NDArray[np.floating]) -> str:
        """A mistake that no single box shows, and that clipping would hide. `excess` is how far each reaches out."""
        boxes, usable, fractions = self.objects.boxes, self.usable, self.annotations.fractions
        if usable.any() and not fractions and not (_either(boxes[:, 2:] > 1.5) & usable).any():
            return "every box is within one pixel, so the coordinates are likely normalised. Write them in pixels."
        if usable.sum() < FEWEST_FOR_A_PATTERN or (excess[usable] > 0.05).mean() <= 0.25:
            return ""
        near, far = boxes[usable, :2] / sizes[usable], boxes[usable, 2:] / sizes[usable]
        first, second = (near + far) / 2 if fractions else near, far - near  # the pairs as written
        if _either(near >= 1).mean() > 0.25:
            return "many boxes lie wholly outside, so the images were likely shrunk after labelling. Scale the boxes."
        if (second > first).mean() > 0.9:
            return "many boxes reach far outside, and seem to end with a second corner. Write their width and height."
        if fractions and (first + second <= 1.02).mean() > 0.95:
            return "many boxes reach far outside, and seem to start with their top left corner. Write their centre."
        return ""


def _either(pairs: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The same as `pairs.any(axis=1)`, which is slow along so short an axis."""
    return pairs[:, 0] | pairs[:, 1]

"""Counting stretches of a list whose items each belong to an image, when images may count several times."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from detlab.evaluation.pairing import Indices


@dataclass(frozen=True, eq=False)
class Spans:
    """P stretches of one list of K items. They may overlap."""

    images: Indices  # [K]
    starts: Indices  # [P]
    stops: Indices  # [P]

    def lengths(self) -> Indices:
        return self.stops - self.starts

    def weighted_lengths(self, weights: Indices) -> Iterator[Indices]:
        """For each row of `weights` [B, N], [P] the lengths when an item of image i counts `row[i]` times."""
        pieces, starts, stops = self._pieces
        totals = np.zeros(pieces.shape[0] + 1, np.int64)
        columns = np.ascontiguousarray(weights[:, : pieces.shape[1]].T, np.int32)
        for sums in (pieces @ columns).T:
            np.cumsum(sums, out=totals[1:])
            yield totals.take(stops) - totals.take(starts)

    @cached_property
    def _pieces(self) -> tuple[Any, Indices, Indices]:
        """The list cut at each end of a span: a sparse count of items by piece and image, and the spans in pieces."""
        from scipy.sparse import csr_array

        cuts, places = np.unique(np.concatenate([self.starts, self.stops, [0]]), return_inverse=True)
        images = self.images[: cuts[-1]]
        shape = len(cuts) - 1, images.max(initial=0) + 1
        pieces = csr_array((np.ones(len(images), np.int32), images, cuts), shape)
        starts, stops = np.split(places[:-1], 2)
        return pieces, starts, stops

"""Conversions at the edges. Inside detlab a box is (left, top, right, bottom): xyxy."""

import numpy as np
from numpy.typing import NDArray


def xywh_to_xyxy(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """[N, 4] from COCO's (left, top, width, height)."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def xyxy_to_xywh(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """[N, 4] to COCO's (left, top, width, height)."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])

"""Conversions between COCO's boxes and detlab's, which are xyxy: (left, top, right, bottom)."""

import numpy as np
from numpy.typing import NDArray


def xywh_to_xyxy(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert boxes [N, 4] from COCO's (left, top, width, height) to xyxy."""
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def xyxy_to_xywh(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    """Convert boxes [N, 4] from xyxy to COCO's (left, top, width, height)."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])

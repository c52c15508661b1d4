"""From pictures to detections in their own pixels. `val`, `predict` and training's validation all go this way."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlab.data.pool import GREY
from detlab.evaluation.postprocess import Found, Thresholds, candidates, select
from detlab.models.detector import Detector
from detlab.utils.devices import upload


class Network(Protocol):
    """Anything that turns RGB images [B, 3, H, W] in 0..1 into boxes [B, A, 4] and scores [B, A, C]."""

    classes: int
    class_names: tuple[str, ...] | None
    imgsz: int | None  # that it was trained at
    nms_free: bool
    device: torch.device

    def padded_size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height at which it takes an image of this size."""

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]: ...


class TorchNetwork:
    """A detector's weights as they are now, fused, in fp32."""

    def __init__(self, model: Detector, device: torch.device) -> None:
        self.model = model.fused().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.classes, self.class_names, self.imgsz = model.spec.classes, model.class_names, model.imgsz
        self.nms_free, self.device = model.head.nms_free, device

    def padded_size(self, width: int, height: int) -> tuple[int, int]:
        stride = self.model.stride
        return math.ceil(width / stride) * stride, math.ceil(height / stride) * stride

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.decode(self.model(images))


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]  # [H, W, 3] RGB, with the long side at the inference size
    original_size: tuple[int, int]  # width and height


def default_batch(device: torch.device, imgsz: int) -> int:
    """Enough pixels to fill a GPU, or few enough to stay in a CPU's cache."""
    return min(max((32 if device.type == "cuda" else 1) * 640**2 // imgsz**2, 1), 128)


def letterbox(
    pictures: Sequence[Picture], size: tuple[int, int], device: torch.device
) -> tuple[Tensor, NDArray[np.int64]]:
    """A batch [B, 3, H, W] in 0..1 with each picture centred on grey, and their top left corners [B, 2]."""
    canvases = np.full((len(pictures), size[1], size[0], 3), GREY, np.uint8)
    corners = (size - np.array([picture.pixels.shape[1::-1] for picture in pictures])) // 2
    for canvas, (pixels, _), (left, top) in zip(canvases, pictures, corners, strict=True):
        canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return upload(canvases, device).permute(0, 3, 1, 2).float().div_(255), corners


@torch.inference_mode()
def detect(network: Network, pictures: Sequence[Picture], thresholds: Thresholds, threads: Executor) -> list[Found]:
    """The detections of each picture. All of them must have the same padded size."""
    images, corners = letterbox(pictures, network.padded_size(*pictures[0].pixels.shape[1::-1]), network.device)

    def finish(found: Found, picture: Picture, corner: NDArray[np.int64]) -> Found:
        found = select(found, thresholds, suppress=not network.nms_free)
        scale = np.divide(picture.original_size, picture.pixels.shape[1::-1])
        boxes = ((found.boxes.reshape(-1, 2, 2) - corner) * scale).clip(0, picture.original_size)
        return found._replace(boxes=boxes.reshape(-1, 4))

    return list(threads.map(finish, candidates(*network(images), thresholds), pictures, corners))

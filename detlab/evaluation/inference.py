"""From pictures to detections in their own pixels. `val`, `predict` and training's validation all go this way.

Three kinds of thread work at once. Workers decode images. The caller's thread gathers pictures of one shape into
batches, and takes the results. Runners put batches through the network and NMS: one for a GPU, several for a CPU.
"""

import functools
import math
import re
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlab.data.pixel_range import PixelRange
from detlab.data.pool import GREY
from detlab.data.tiles import Pyramid, checked_tile, cut
from detlab.evaluation.postprocess import Found, Thresholds, load_nms, merge_tiles, select
from detlab.models.accelerated import AcceleratedDetector, above
from detlab.models.detector import Detector
from detlab.utils.devices import PRECISIONS, exact_fp32
from detlab.utils.errors import DetlabError

Job = TypeVar("Job")
MOST_RUNNERS = 8  # on a CPU; more would wait for Python's lock
MOST_PIXELS = MOST_RUNNERS * 640**2  # in all of their batches together, which bounds the memory
LARGE_IMAGES_AHEAD = 4  # that are decoded at their own size while an earlier one's tiles run
# cuDNN takes far longer to plan for a new shape than to run it. So a batch on a GPU is filled up to the full size,
# which leaves one plan for each shape, and one that holds less than this share of it runs on PyTorch's own kernels.
LEAST_SHARE_FOR_CUDNN = 0.25
NO_MEMORY = re.compile("out of memory|(can't|failed to|cannot) allocate|bad_alloc|ALLOC_FAILED", re.IGNORECASE)


class Network(Protocol):
    """Anything that turns RGB images [B, 3, H, W] in 0..1 into boxes [B, A, 4] and scores [B, A, C]."""

    classes: int
    class_names: tuple[str, ...] | None
    imgsz: int | None  # that it was trained at
    tile: int | None  # the side of the tiles that it takes, in an image's own pixels
    confidence: float | None  # the threshold with the best F1 on its validation images
    pixel_range: PixelRange | None
    nms_free: bool
    device: torch.device

    def padded_size(self, width: int, height: int) -> tuple[int, int]:
        """The width and height at which it takes an image of this size."""

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]: ...


class TorchNetwork:
    """A fused copy of a detector's weights as they are now. `precision` is `off` for fp32, `bf16` or `fp16`."""

    def __init__(self, model: Detector, device: torch.device, precision: str = "off") -> None:
        self.model = AcceleratedDetector(model, device, PRECISIONS[precision])
        self.classes, self.class_names, self.imgsz = model.spec.classes, model.class_names, model.imgsz
        self.nms_free, self.device, self.stride = model.head.nms_free, device, model.stride
        self.pixel_range, self.tile, self.confidence = model.pixel_range, model.tile, model.confidence

    def padded_size(self, width: int, height: int) -> tuple[int, int]:
        return width + -width % self.stride, height + -height % self.stride

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.dense(images)


class Picture(NamedTuple):
    pixels: NDArray[np.uint8]  # [H, W, 3] RGB, with the long side at the `reading_size`
    original_size: tuple[int, int]  # width and height


class _Tile(NamedTuple):
    job: Any
    picture: Picture  # the whole image
    pyramid: Pyramid
    window: NDArray[np.int64]


@dataclass(eq=False)
class _Batch:
    size: tuple[int, int]  # the padded width and height of each picture
    pictures: list[Picture] = field(default_factory=list)
    found: Future[list[Found]] | None = None  # once it has been started


def default_batch(device: torch.device, imgsz: int) -> int:
    """The number of images that fills a GPU, or that stays in a CPU's cache."""
    return min(max((32 if device.type == "cuda" else 1) * 640**2 // imgsz**2, 1), 128)


def set_tile(network: Network, tile: int | None) -> None:
    """Have a network take the user's `tile` in place of its own, if one is given. With 0 it takes whole images."""
    if tile is not None:
        network.tile = checked_tile(tile) or None


def reading_size(network: Network, imgsz: int) -> int | None:
    """Return the long side at which `detect` wants its pictures: None, for their own, if it cuts them into tiles."""
    return None if getattr(network, "tile", None) else imgsz


def letterbox(
    pictures: Sequence[Picture], size: tuple[int, int], device: torch.device
) -> tuple[Tensor, NDArray[np.int64]]:
    """A batch [B, 3, H, W] in 0..1 with each picture centred on grey, and their top left corners [B, 2]."""
    canvases, corners = _paste(pictures, size, pinned=device.type == "cuda")
    return _as_images(canvases, device), corners


def detect(
    network: Network,
    jobs: Iterable[Job],
    read: Callable[[Job], Picture],
    thresholds: Thresholds,
    *,
    count: int | None,
    imgsz: int,
    batch: int,
    workers: int,
    window: int = 1,
    whole: bool = False,
    on_error: Callable[[DetlabError], None] | None = None,
) -> Generator[tuple[Job, tuple[int, int], Found], None, None]:
    """Yield each job with its image's size and detections, in order. An unreadable one goes to `on_error`, if any.

    A picture waits for others of its shape for at most `window` batches. `count` is about the number of jobs, or
    None for a live source, which is read only two batches ahead. No batch, and so no result, depends on timing.
    If the network has a `tile`, each picture is cut into tiles, unless it is to be taken `whole`.
    """
    if not (whole or reading_size(network, imgsz)):
        many = count and batch * MOST_RUNNERS  # even one image has tiles for every runner
        options: dict[str, Any] = {"count": many, "imgsz": imgsz, "batch": batch, "workers": workers, "window": window}
        with naming_memory_errors(network.device), ThreadPoolExecutor(workers) as decoders:
            pictures = _read_ahead(decoders, jobs, read, LARGE_IMAGES_AHEAD if count else 0, on_error)
            yield from _detect_in_tiles(network, pictures, thresholds, **options)
        return

    live = count is None
    batch = min(batch, count or batch)
    gpu, filling = network.device.type == "cuda", dict[tuple[int, int], _Batch]()
    at_once = min(math.ceil((count or 1) / batch), MOST_RUNNERS, MOST_PIXELS // (batch * imgsz**2))
    stream = torch.cuda.current_stream(network.device) if gpu else None
    running: deque[Future[list[Found]]] = deque()
    load_nms()

    def start(group: _Batch) -> None:
        if group.found is None:
            del filling[group.size]
            canvases, corners = _paste(group.pictures, group.size, pinned=gpu)
            sizes = np.array([[each.pixels.shape[1::-1], each.original_size] for each in group.pictures])
            group.found = runner.submit(_run, network, canvases, corners, sizes, thresholds, batch, stream)
            group.pictures.clear()
            running.append(group.found)
            while running and running[0].done():
                running.popleft()

    def grouped() -> Iterator[tuple[Job, tuple[int, int], _Batch, int]]:
        for job, picture in _read_ahead(decoders, jobs, read, batch if live else 2 * max(batch, workers), on_error):
            size = network.padded_size(*picture.pixels.shape[1::-1])
            group = filling.setdefault(size, _Batch(size))
            group.pictures.append(picture)
            row = len(group.pictures) - 1
            if row + 1 == batch:
                start(group)
            yield job, picture.original_size, group, row

    def started() -> Iterator[tuple[Job, tuple[int, int], _Batch, int]]:
        for entry in _ahead(grouped(), window * batch - 1):
            start(entry[2])
            yield entry

    with ExitStack() as stack:
        stack.enter_context(naming_memory_errors(network.device, batch))
        decoders = stack.enter_context(ThreadPoolExecutor(workers))
        runner, runners = stack.enter_context(_runners(network, at_once))
        stack.callback(lambda: wait([future for future in running if not future.cancel()]))
        stack.callback(decoders.shutdown, cancel_futures=True)
        for job, size, group, row in _ahead(started(), 0 if live else 2 * runners * batch):
            assert group.found
            yield job, size, group.found.result()[row]


def _detect_in_tiles(
    network: Network, pictures: Iterable[tuple[Job, Picture]], thresholds: Thresholds, imgsz: int, **options: Any
) -> Iterator[tuple[Job, tuple[int, int], Found]]:
    """Run `detect`, with these `options`, on every window of each picture, and merge each picture's detections."""

    def tiles() -> Iterator[_Tile]:
        for job, picture in pictures:
            pyramid = Pyramid(*picture.original_size, network.tile or 0)
            yield from (_Tile(job, picture, pyramid, window) for window in pyramid.windows)

    def read(tile: _Tile) -> Picture:
        return Picture(cut(tile.picture.pixels, tile.window, imgsz), tuple(tile.window[2:] - tile.window[:2]))

    parts = []
    with closing(detect(network, tiles(), read, thresholds, imgsz=imgsz, whole=True, **options)) as results:
        for tile, _, found in results:
            parts.append(found)
            if len(parts) == len(tile.pyramid.windows):
                yield tile.job, tile.picture.original_size, merge_tiles(tile.pyramid, parts, thresholds)
                parts.clear()


@functools.cache
def gpu_runner(device: torch.device) -> Executor:
    """The thread that feeds a GPU. It lasts as long as the process, since cuDNN keeps its plans for each thread."""
    return ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device.index or 0,))


@contextmanager
def exact_kernels(*, cudnn: bool = True) -> Iterator[None]:
    """Inside, fp32 on a GPU is not rounded to TF32, and cuDNN does not time its kernels on each new shape."""
    flags = torch.backends.cudnn
    before = flags.benchmark, flags.enabled
    flags.benchmark, flags.enabled = False, cudnn and flags.enabled
    try:
        with exact_fp32():
            yield
    finally:
        flags.benchmark, flags.enabled = before


@contextmanager
def naming_memory_errors(device: torch.device, batch: int = 1) -> Iterator[None]:
    """Turn a lack of memory into a message with a remedy."""
    try:
        yield
    except Exception as error:
        # Apart from CUDA's allocator, PyTorch, OpenCV and ONNX Runtime tell this only by the words of their errors.
        if isinstance(error, DetlabError) or not (isinstance(error, MemoryError) or NO_MEMORY.search(str(error))):
            raise
        remedy = f"a --batch below {batch}, or a smaller --imgsz" if batch > 1 else "a smaller --imgsz"
        raise DetlabError(f"Out of memory on {device}. Give {remedy}, or stop other programs that use it.") from error


@contextmanager
def _runners(network: Network, at_once: int) -> Iterator[tuple[Executor, int]]:
    """Threads to run batches on, and their number. A batch on each core is faster than all cores on one batch."""
    if network.device.type == "cuda":
        yield gpu_runner(network.device), 1
        return
    cores = torch.get_num_threads()
    most = at_once if isinstance(network, TorchNetwork) else 1  # ONNX Runtime has its own threads
    threads = math.ceil(cores / max(most, 1))

    def take_threads() -> None:
        torch.get_num_threads()  # torch sets a thread's count at its first use, which would undo the next line
        torch.set_num_threads(threads)

    try:
        with ThreadPoolExecutor(cores // threads, initializer=take_threads) as runner:
            yield runner, cores // threads
    finally:
        torch.set_num_threads(cores)  # the count that new threads start from


@torch.inference_mode()
def _run(
    network: Network,
    canvases: Tensor,
    corners: NDArray[np.int64],
    sizes: NDArray[np.int64],
    thresholds: Thresholds,
    batch: int,
    stream: torch.cuda.Stream | None,
) -> list[Found]:
    """The detections on `canvases` [B, H, W, 3]. `sizes` [B, 2, 2] holds each picture's size and its original's."""
    count, planned = len(canvases), len(canvases) >= LEAST_SHARE_FOR_CUDNN * batch
    with ExitStack() as stack:
        if stream is not None:
            stack.enter_context(torch.cuda.stream(stream))
            stack.enter_context(exact_kernels(cudnn=planned))
        images = _as_images(canvases, network.device)
        if stream is not None and planned and count < batch:
            full = torch.cat([images, images.new_zeros(batch - count, *images.shape[1:])])
            boxes, scores = network(full)
            candidates = above(boxes[:count], scores[:count], thresholds.conf)
        elif isinstance(network, TorchNetwork):
            candidates = network.model.candidates(images, thresholds.conf)
        else:
            candidates = above(*network(images), thresholds.conf)
        selected = select(candidates, count, thresholds, suppress=thresholds.agnostic_nms or not network.nms_free)
    for found, corner, (fitted, original) in zip(selected, corners, sizes, strict=True):
        points = found.boxes.reshape(-1, 2, 2)
        points[:] = ((points - corner) * (original / fitted)).clip(0, original)
    return selected


def _paste(pictures: Sequence[Picture], size: tuple[int, int], *, pinned: bool) -> tuple[Tensor, NDArray[np.int64]]:
    canvases = torch.empty(len(pictures), size[1], size[0], 3, dtype=torch.uint8, pin_memory=pinned)
    corners = (size - np.array([picture.pixels.shape[1::-1] for picture in pictures])) // 2
    for canvas, (pixels, _), (left, top) in zip(canvases.numpy(), pictures, corners, strict=True):
        if pixels.shape != canvas.shape:
            canvas.fill(GREY)
        canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
    return canvases, corners


def _as_images(canvases: Tensor, device: torch.device) -> Tensor:
    return canvases.to(device, non_blocking=True).permute(0, 3, 1, 2).float().div_(255)


def _read_ahead(
    decoders: Executor,
    jobs: Iterable[Job],
    read: Callable[[Job], Picture],
    count: int,
    on_error: Callable[[DetlabError], None] | None,
) -> Iterator[tuple[Job, Picture]]:
    for job, reading in _ahead(((job, decoders.submit(read, job)) for job in jobs), count):
        if on_error and isinstance(error := reading.exception(), DetlabError):
            on_error(error)
        else:
            yield job, reading.result()


def _ahead(items: Iterable[Job], count: int) -> Iterator[Job]:
    """Yield each item only once `count` later ones have been taken from `items`."""
    held: deque[Job] = deque()
    for item in items:
        held.append(item)
        if len(held) > count:
            yield held.popleft()
    while held:
        yield held.popleft()

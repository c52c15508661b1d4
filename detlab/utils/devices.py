"""Choosing a device and a precision, and what is known of their memory."""

import functools
import gc
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from detlab.utils import ranks
from detlab.utils.errors import DetlabError

Result = TypeVar("Result")

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "off": torch.float32}
MOST_HOST_CACHE = 16 * 2**30


def choose_device(name: str | int = "auto") -> torch.device:
    """Read `auto`, `cpu`, `cuda`, `cuda:1` or `1`. Of a list such as `0,1`, each rank takes its own."""
    text, local_rank = str(name).lower().replace(" ", ""), int(os.environ.get("LOCAL_RANK", 0))
    names = text.split(",")
    text = names[local_rank % len(names)]
    if text == "cpu" or (text == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    parts = re.fullmatch(r"auto|cuda|gpu|(?:cuda:)?(\d+)", text)
    if not parts:
        raise DetlabError(f"There is no device '{name}'. Give auto, cpu, cuda, or a GPU's number.")
    index, count = int(parts[1] or local_rank), torch.cuda.device_count()
    if index >= count:
        found = f"GPUs 0 to {count - 1}" if count else "no GPU"
        raise DetlabError(f"--device {name}: PyTorch {torch.__version__} finds {found} here. Use another, or cpu.")
    return torch.device("cuda", index)


def choose_precision(amp: str, device: torch.device) -> str:
    """Resolve `auto` to bf16 where the hardware computes in it. A CPU that only emulates it is many times slower."""
    if amp != "auto":
        return amp
    if device.type != "cuda":
        return "bf16" if torch.cpu._is_avx512_bf16_supported() else "off"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"


def has_jpeg_engine(device: torch.device) -> bool:
    """Tell whether a GPU decodes JPEG in hardware, as the A100 and the H100 do. Without that, nvJPEG takes a core."""
    capability = torch.cuda.get_device_capability(device)
    return capability == (8, 0) or capability >= (9, 0)


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"


def free_memory(device: torch.device) -> int:
    """Return the free bytes: of a GPU with what torch holds idle, or this rank's share of the host's."""
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_room_in_control_groups()]) // ranks.on_this_machine()
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def _room_in_control_groups(proc: Path = Path("/proc/self"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """Yield the bytes left under each Linux memory limit on this process, such as a container's or a Slurm job's."""
    for line in (proc / "cgroup").read_text().splitlines() if (proc / "cgroup").exists() else []:
        _, controllers, path = line.split(":", 2)
        # Version 1 has a line for each controller, and version 2 one line that names none.
        limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        for group in Path(path.lstrip("/")), *Path(path.lstrip("/")).parents:
            with suppress(OSError, ValueError):  # no such controller, or no limit
                folder = root / controllers / group
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()) - int(statistics[used])


def cache_budget(device: torch.device) -> int:
    """Return the bytes that decoded images may take on a device."""
    budget = free_memory(device) // 4
    return budget if device.type == "cuda" else min(budget, MOST_HOST_CACHE)


def upload(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy an array to `device`, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def on_copy_stream(work: Callable[[], Result], device: torch.device) -> Callable[[], Result]:
    """Wrap `work` for another thread, so that its GPU operations run beside training and have ended when it returns.

    They start after all that is queued on the GPU now, so they may reuse the memory of tensors that are already freed.
    """
    if device.type != "cuda":
        return work
    queued = torch.cuda.current_stream(device).record_event()

    def run() -> Result:
        stream = side_stream(device, priority=-1)
        torch.cuda.set_device(stream.device)  # a new thread starts on GPU 0, and would take memory there
        stream.wait_event(queued)
        with torch.cuda.stream(stream):
            result = work()
        stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        return result

    return run


def capture_graph(run: Callable[[], object]) -> Callable[[], None]:
    """Call `run` once to warm up, record its GPU work as a CUDA graph, and return the function that replays it."""
    main, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    side = side_stream(main.device)
    torch.cuda.empty_cache()  # what the main stream has cached cannot serve this one
    side.wait_stream(main)
    with torch.cuda.stream(side):  # around the capture too, which stays on its stream when it fails
        try:
            run()
        finally:
            main.wait_stream(side)
        # The loader's thread goes on allocating and copying meanwhile, which the default error mode forbids.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"), _keeping_capture_valid():
            run()
    return graph.replay


@contextmanager
def _keeping_capture_valid() -> Iterator[None]:
    """Make a read-back raise before it reaches CUDA, and put off collecting old graphs. Either would invalidate the
    capture, which leaves torch's allocator and generator in a bad state."""
    mode, collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    gc.disable()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        if collecting:
            gc.enable()


@functools.cache
def side_stream(device: torch.device, priority: int = 0) -> torch.cuda.Stream:
    """Return the one extra stream of this priority. Memory that is freed on a stream serves no other."""
    return torch.cuda.Stream(device, priority=priority)


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Compute fp32 convolutions and matrix products in fp32, although cuDNN's default or a script's setting is TF32."""
    backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, before, strict=True):
            backend.fp32_precision = precision


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextmanager
def working_on(device: torch.device, threads: int) -> Iterator[None]:
    """Set torch's current device and its thread count, for a while."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def timing_kernels(wanted: bool) -> Iterator[None]:
    """Choose whether cuDNN times its kernels on each new shape, which repays only if a shape comes many times."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before

"""Where the time of a training step goes, by kind of kernel."""

import re
import time
from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import DeviceType, profile

from detlab.utils.devices import synchronise

KINDS = {  # the first pattern that a kernel's name matches gives its kind
    "compiled reductions": r"^triton_(red|per)",
    "compiled elementwise": r"^triton_",
    "BatchNorm": r"batch_?norm|bn_",
    "convolutions and matrix products": r"conv|cudnn|cutlass|xmma|gemm|nvjet|nhwc|nchw|wgrad|dgrad",
    "copies": r"[Mm]emcpy|[Mm]emset|copy",
    "other": r"",
}


def print_profile(step: Callable[[], object], device: torch.device, batch: int, repeats: int = 20) -> None:
    """Time `step`, whose first call is timed apart, and then list its kernels."""
    for label, count in ("first step", 1), ("later steps", repeats):
        began = time.perf_counter()
        for _ in range(count):
            step()
        synchronise(device)
        seconds = (time.perf_counter() - began) / count
        print(f"{label}: {1000 * seconds:,.1f} ms, {batch / seconds:,.0f} images/s", flush=True)
    with profile() as recorded:
        step()
        synchronise(device)

    on_gpu, times, counts = device.type == "cuda", Counter(), Counter()
    for event in recorded.events():
        if (event.device_type == DeviceType.CUDA) == on_gpu:
            kind = next(kind for kind, pattern in KINDS.items() if re.search(pattern, event.name))
            for key in kind, f"  {event.name[:110]}":
                times[key] += (event.device_time_total if on_gpu else event.self_cpu_time_total) / 1000
                counts[key] += 1
    for key in [*KINDS, *[key for key, _ in times.most_common() if key not in KINDS][:15]]:
        print(f"{times[key]:7.2f} ms {counts[key]:5} × {key}")
    if on_gpu:
        print(f"Memory: {torch.cuda.max_memory_reserved() / 2**30:.1f} GiB at the peak")

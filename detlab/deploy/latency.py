"""How long networks take over one image, in PyTorch or in ONNX Runtime."""

import gc
import time
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch

from detlab.evaluation.inference import Network, exact_kernels
from detlab.utils.console import log
from detlab.utils.devices import synchronise
from detlab.utils.seeding import torch_seeded

WARM_UP_TURNS, LEAST_TURNS = 2, 5


@torch.no_grad()  # a capture in inference mode would leave the GPU's generator unusable to later ones
def latencies(networks: Sequence[Network], imgsz: int, seconds: float = 1.0) -> list[float]:
    """Each network's median milliseconds from one square image to dense boxes and scores, over about `seconds` in all.

    The networks take turns, so that a change in the machine's load meets them all.
    """
    with torch_seeded("latency"):
        inputs = [torch.rand(1, 3, *network.padded_size(imgsz, imgsz)).to(network.device) for network in networks]
    calls = list(map(_repeatable, networks, inputs))

    def timed(network: Network, call: Callable[[], object]) -> float:
        began = time.perf_counter()
        call()
        synchronise(network.device)
        return time.perf_counter() - began

    turns: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    with exact_kernels():
        while len(turns) < WARM_UP_TURNS + LEAST_TURNS or time.perf_counter() < deadline:
            turns.append(list(map(timed, networks, calls)))
    return (1000 * np.median(turns[WARM_UP_TURNS:], axis=0)).tolist()


def _repeatable(network: Network, images: torch.Tensor) -> Callable[[], object]:
    """On a GPU this replays a CUDA graph, since eager calls on one image would time Python, not the kernels."""
    if network.device.type != "cuda":
        return lambda: network(images)
    with torch.cuda.device(network.device), exact_kernels():
        network(images)  # libraries load and plan outside the capture
        try:
            with warnings.catch_warnings(action="ignore"):  # it warns that the mode is a prototype
                torch.cuda.set_sync_debug_mode("error")  # to find out now, as a failed capture leaks memory
            network(images)
        except RuntimeError:
            log.warning("This network reads values back from the GPU, so its latency includes Python's time.")
            return lambda: network(images)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        gc.collect()  # an old graph that was collected during the capture would invalidate it
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            network(images)
    return graph.replay

"""How long networks take over one image, in PyTorch or in an exported file's runtime."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from detlab.deploy.runtime import ExportedNetwork
from detlab.evaluation.inference import Network, exact_kernels
from detlab.utils.console import log
from detlab.utils.devices import capture_graph, synchronise
from detlab.utils.seeding import torch_seeded

WARM_UP_TURNS, LEAST_TURNS = 2, 5


@torch.no_grad()  # a capture in inference mode would leave the GPU's generator unusable to later ones
def latencies(networks: Sequence[Network], imgsz: int, seconds: float = 1.0) -> list[float]:
    """Time each network for a share of `seconds`, and return its median milliseconds on one image.

    The image is a square of `imgsz`, or the size that a file is fixed at. The networks take turns, so that a change in
    the machine's load meets them all.
    """
    with torch_seeded("latency"):
        calls = [_repeatable(network, imgsz) for network in networks]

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


def _repeatable(network: Network, imgsz: int) -> Callable[[], object]:
    """On a GPU this replays a CUDA graph, since eager calls on one image would time Python, not the kernels."""
    shape = network.padded_size(imgsz, imgsz)
    if isinstance(network, ExportedNetwork):
        return network.session.repeatable(torch.rand(1, 3, *network.header.rectangle or shape).numpy())
    images = torch.rand(1, 3, *shape).to(network.device)
    if network.device.type != "cuda":
        return lambda: network(images)
    with torch.cuda.device(network.device), exact_kernels():
        try:
            return capture_graph(lambda: network(images))
        except RuntimeError as error:
            log.warning(f"The latency includes Python's time, since the network cannot run as a CUDA graph: {error}")
            return lambda: network(images)

"""How long networks take over one image, in PyTorch or in ONNX Runtime."""

import time
from collections.abc import Sequence

import numpy as np
import torch

from detlab.evaluation.inference import Network
from detlab.utils.devices import synchronise
from detlab.utils.seeding import torch_seeded

WARM_UP_TURNS, LEAST_TURNS = 2, 5


@torch.inference_mode()
def latencies(networks: Sequence[Network], imgsz: int, seconds: float = 1.0) -> list[float]:
    """Each network's median milliseconds from one square image to dense boxes and scores, over about `seconds` in all.

    The networks take turns, so that a change in the machine's load meets them all.
    """
    with torch_seeded("latency"):
        inputs = [torch.rand(1, 3, *network.padded_size(imgsz, imgsz)).to(network.device) for network in networks]

    def timed(network: Network, images: torch.Tensor) -> float:
        began = time.perf_counter()
        network(images)
        synchronise(network.device)
        return time.perf_counter() - began

    turns: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(turns) < WARM_UP_TURNS + LEAST_TURNS or time.perf_counter() < deadline:
        turns.append(list(map(timed, networks, inputs)))
    return (1000 * np.median(turns[WARM_UP_TURNS:], axis=0)).tolist()

"""Spreading work that frees the GIL over the cores."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import psutil

Item = TypeVar("Item")
Result = TypeVar("Result")
THREADS = min(os.cpu_count() or 1, 16)
LOAD_SAMPLE_SECONDS = 0.1


def free_cores() -> int:
    """Count the cores that this process may use and that other programs leave idle just now: at least one."""
    from loky import cpu_count  # which follows a container's quota

    process = psutil.Process()
    loads = psutil.cpu_percent(LOAD_SAMPLE_SECONDS, percpu=True)
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(loads))  # not on macOS
    idle = sum(1 - load / 100 for core, load in enumerate(loads) if core in allowed)
    return max(min(round(idle), cpu_count()), 1)


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(work, items))

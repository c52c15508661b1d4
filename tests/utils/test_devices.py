import ctypes

import pytest
import torch

import detlab
from detlab.utils import devices

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "groups", "room"),
    [
        ("0::/", {"": (4 * GIB, GIB)}, 3 * GIB),  # a container
        ("0::/job/step", {"job": (2 * GIB, GIB), "job/step": ("max", GIB)}, GIB),  # the limit is further up
        ("3:cpu:/job\n2:memory:/job", {"memory/job": (3 * GIB, GIB)}, 2 * GIB),  # version 1
        ("0::/user", {"user": ("max", GIB)}, None),
    ],
)
def test_caches_follow_the_memory_limit_of_a_container_or_a_job(tmp_path, monkeypatch, membership, groups, room):
    (tmp_path / "cgroup").write_text(membership)
    for name, (limit, used) in groups.items():
        (folder := tmp_path / "root" / name).mkdir(parents=True, exist_ok=True)
        old = name.startswith("memory")
        (folder / ("memory.limit_in_bytes" if old else "memory.max")).write_text(f"{limit}\n")
        (folder / "memory.stat").write_text(f"{'total_rss' if old else 'anon'} {used}\nfile {9 * GIB}\n")
    found = list(devices._room_in_control_groups(tmp_path, tmp_path / "root"))
    assert found == ([room] if room else [])
    monkeypatch.setattr(devices, "_room_in_control_groups", lambda: [2**20])
    assert devices.cache_budget(torch.device("cpu")) == 2**18


def test_the_python_functions_leave_the_allocator_alone(tiny, tmp_path, monkeypatch):
    loaded, load = [], ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *rest, **options: loaded.append(name) or load(name, *rest, **options)
    )
    weights = detlab.train(**tiny, out=tmp_path).weights
    assert detlab.predict(weights, tiny["data"].parent / "images/val").images == 8
    assert None not in loaded  # which is the C library, whose settings cannot be restored

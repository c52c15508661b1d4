import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch

import detlab
from detlab.ablation import local
from detlab.ablation.arms import data_reader, plan_arm

# It has no guard for `__main__`. In a worker, its activation waits in the middle of a run for the test to act.
ACTIVATION = """
import os, pathlib, time, torch, detlab

calls = []

@detlab.register_activation("halved")
def halved(x):
    if os.environ.get("TEST_PARENT") == str(os.getppid()) and x.requires_grad and not x.is_meta and len(x) == 8:
        calls.append(1)
        if len(calls) == 25:
            pathlib.Path("waiting").touch()
            while not pathlib.Path("go on").exists():
                time.sleep(0.05)
    return x / 2
"""
SCRIPT = ACTIVATION + 'os.environ["TEST_PARENT"] = str(os.getpid())\ndetlab.ablate(**{options!r})'


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.slow
def test_workers_end_with_their_parent_and_the_study_continues_exactly(number, small, tmp_path, no_figures):
    options = small | {"data": str(small["data"]), "epochs": 10, "out": str(tmp_path / "study")}
    options |= {"acts": ["halved", "relu"], "seeds": 1, "jobs": 2}
    (tmp_path / "script.py").write_text(SCRIPT.format(options=options))
    parent = subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: (tmp_path / "waiting").exists() or parent.poll() is not None)
        assert parent.poll() is None, parent.stderr.read()
        workers = psutil.Process(parent.pid).children()
        os.kill(parent.pid, number)
        if number == signal.SIGTERM:
            assert any("Stopping" in line for line in parent.stderr)
            (tmp_path / "go on").touch()
            assert "To continue: detlab ablate --out" in parent.communicate()[1]
        wait_until(lambda: all(map(has_ended, workers)))
    finally:
        parent.kill()
        parent.wait()
        parent.stderr.close()
    run = tmp_path / "study/runs/halved/seed0"
    assert len(workers) >= 2
    assert not (run / "metrics.json").exists()

    exec(ACTIVATION, {"__name__": "__main__", "__file__": str(tmp_path / "script.py")})
    detlab.ablate(out=tmp_path / "study", jobs=1)
    assert number == signal.SIGKILL or "Resuming after step" in (run / "train.log").read_text()
    straight = detlab.train(config=run / "config.yaml", out=tmp_path / "straight")
    assert straight.weights.read_bytes() == (run / "last.safetensors").read_bytes()


@pytest.mark.slow
def test_an_activation_that_cannot_be_sent_runs_in_this_process(small, tmp_path, no_figures):
    lock, callers = threading.Lock(), set()

    @detlab.register_activation("guarded")
    def guarded(x):
        with lock:
            callers.add(os.getpid())
        return x.relu()

    result = detlab.ablate(acts=["relu", "guarded"], seeds=1, jobs=2, out=tmp_path, **small)
    assert callers == {os.getpid()}
    assert result.arms[1].delta == 0


@pytest.mark.parametrize(
    ("device", "jobs", "free", "expected"),
    [
        ("cpu", None, 2**40, ["cpu"] * 8),
        ("cpu", None, 2.5 * 2**30, ["cpu"] * 2),
        ("cpu", 3, 0, ["cpu"] * 3),
        ("auto", None, 2**40, ["cuda:0", "cuda:1"] * 4),
        ("auto", None, 0, ["cuda:0", "cuda:1"]),
        ("1", None, 2**40, ["cuda:1"] * 8),
        ("1", None, 8 * 2**30, ["cuda:1"] * 3),  # as the host's memory allows
        ("1,0", 3, 2**40, ["cuda:1", "cuda:0", "cuda:1"]),
    ],
)
def test_runs_are_spread_over_cores_or_gpus_as_memory_allows(device, jobs, free, expected, tiny, monkeypatch):
    plan = plan_arm("silu", tiny, {}, data_reader())
    monkeypatch.setattr(local.loky, "cpu_count", lambda: 8)
    monkeypatch.setattr(local, "free_memory", lambda _: int(free))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert local.places([plan], device, jobs) == expected
    assert [local.default_threads(runs) for runs in (2, 8, 50)] == [4, 1, 1]

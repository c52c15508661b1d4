"""Several ranks, over gloo on the loopback address."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import detlab

LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def two_nodes(*command):
    """Run a command under two torchrun nodes on this machine, and return what the first one printed."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--master-port={port}", f"--node-rank={rank}", *map(str, command)],
            env=LOOPBACK,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    printed = [node.communicate(timeout=600)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0] and not printed[1]
    return printed[0]


def assignments(options):
    return [f"--set={key}={value}" for key, value in options.items()]


@pytest.mark.slow
def test_two_ranks_give_one_processs_gradients(tiny, tmp_path, monkeypatch):
    script = Path(__file__).with_name("gradients.py")
    two_nodes(script, json.dumps(tiny, default=str), tmp_path / "two.pt")
    monkeypatch.syspath_prepend(script.parent)
    from gradients import gradients

    for case, (expected, found) in enumerate(zip(gradients(tiny), torch.load(tmp_path / "two.pt"), strict=True)):
        assert (found - expected).norm() < 1e-3 * expected.norm(), case


@pytest.mark.slow
def test_two_nodes_train_and_score_as_one_process_does(tiny, tmp_path):
    # Muon and AdamW normalise their steps, which magnifies the rounding in a gradient near zero. SGD does not.
    options = tiny | {"epochs": 4, "imgsz": 96, "sync_bn": True, "amp": "off", "optimizer": "sgd"}
    one = detlab.train(**options, out=tmp_path / "one")
    two = json.loads(two_nodes("-m", "detlab", "train", "--json", f"--out={tmp_path / 'two'}", *assignments(options)))
    assert json.loads((tmp_path / "two/environment.json").read_text())["ranks"] == 2

    expected = {name: tensor for name, tensor in load_file(one.weights).items() if tensor.is_floating_point()}
    found = load_file(two["weights"])
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-3, atol=1e-4)
    assert one.metrics["AP50"] > 0 and two["metrics"] == pytest.approx(one.metrics, abs=0.002)
    scored_by_one = detlab.val(two["weights"], tiny["data"], device="cpu")
    assert two["metrics"] == pytest.approx(scored_by_one.metrics, abs=1e-6)


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_one_process_resumes_it(tiny, tmp_path):
    options = assignments(tiny | {"epochs": 40, "device": "cpu,cpu"})
    command = [sys.executable, "-m", "detlab", "train", f"--out={tmp_path}", *options]
    job = subprocess.Popen(command, env=LOOPBACK, stderr=subprocess.PIPE, text=True)
    while not (tmp_path / "resume.safetensors").exists():
        assert job.poll() is None, job.communicate()[1]
        time.sleep(0.02)
    psutil.Process(job.pid).children()[-1].send_signal(signal.SIGKILL)
    message = job.communicate(timeout=300)[1]
    assert job.returncode == 2 and "--resume" in message and "Traceback" not in message
    assert detlab.train(resume=True, out=tmp_path, device="cpu").steps == 120


def test_the_batch_must_divide_among_the_devices(tiny, tmp_path):
    with pytest.raises(detlab.DetlabError, match="Give a multiple"):
        detlab.train(**tiny | {"device": "cpu,cpu,cpu"}, out=tmp_path)


@pytest.mark.parametrize("device", ["0,0", "0,cpu"])
def test_each_rank_needs_a_gpu_of_its_own(tiny, tmp_path, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(detlab.DetlabError, match="name each GPU once"):
        detlab.train(**tiny | {"device": device}, out=tmp_path)


@pytest.mark.slow
def test_two_devices_train_by_the_clock_on_the_working_folder(tiny, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(shapes.parent)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    options = {"data": ".", "device": "cpu,cpu", "epochs": None, "time": "1s"}  # its one validation batch is rank 0's
    assert detlab.train(**tiny | options, out=tmp_path).steps == 1

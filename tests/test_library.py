"""detlab inside someone else's program."""

import json
import os
import subprocess
import sys

import pytest
import torch

import detlab


def test_a_loop_of_ones_own_learns_and_its_saved_model_scores_the_same(tiny, tmp_path):
    parts = detlab.prepare(**tiny | {"epochs": 8})
    model, losses = parts.model, []
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for batch in (batch for epoch in range(8) for batch in parts.batches(epoch)):
        losses.append(sum(parts.loss(model(batch.images), batch).values()))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    scores = parts.evaluate(model)
    assert losses[-1] < losses[0] and scores.mAP50 > 0 and model.training
    file = detlab.save(torch.optim.swa_utils.AveragedModel(model), tmp_path / "new/mine.safetensors")
    assert detlab.val(file, tiny["data"], device="cpu").metrics == scores.metrics
    assert detlab.load(file).class_names == model.class_names is not None


def test_save_refuses_what_could_not_be_loaded(tiny, tmp_path):
    model = detlab.build_model(tiny["model"], nc=2)
    for given, name, message in [
        (model, "a.pt", "End the name"),
        (model.fused(), "a.safetensors", "before fusing"),
        (model.state_dict(), "a.safetensors", "Give one detector"),
    ]:
        with pytest.raises(detlab.DetlabError, match=message):
            detlab.save(given, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_what_is_not_a_model_or_is_given_under_another_name_is_refused(tiny):
    model = detlab.build_model(tiny["model"])
    with pytest.raises(detlab.DetlabError, match="Give a file, or a model"):
        detlab.val(model.state_dict(), tiny["data"])
    with pytest.raises(detlab.DetlabError, match="Give a model in memory as weights"):
        detlab.train(**tiny | {"model": model})


SCRIPT = """
import gc, json, logging, os, random, signal, sys, threading, warnings
import cv2, matplotlib, numpy as np, PIL.Image, PIL.ImageFile, torch
import detlab

def state():
    backends = torch.backends
    return {
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads(), cv2.getNumThreads()),
        "running threads": sorted(thread.name for thread in threading.enumerate()),
        "random": hash(random.getstate()),
        "numpy.random": hash((np.random.get_state()[1].tobytes(), np.random.get_state()[2:])),
        "torch.random": hash(bytes(torch.get_rng_state().tolist())),
        "logging": (logging.root.level, logging.root.handlers, logging.root.manager.disable, warnings.showwarning),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "matplotlib": (matplotlib.get_backend(), hash(repr(dict(matplotlib.rcParams)))),
        "torch": (
            torch.is_grad_enabled(), torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(),
            backends.cudnn.benchmark, backends.cudnn.deterministic, backends.mkldnn.enabled,
            backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision,
            backends.mkldnn.matmul.fp32_precision,
        ),
        "numpy": (np.geterr(), np.get_printoptions()),
        "pillow": (PIL.Image.MAX_IMAGE_PIXELS, PIL.ImageFile.LOAD_TRUNCATED_IMAGES),
        "python": (os.getcwd(), sys.stdout, sys.stderr, sys.excepthook, gc.isenabled(), gc.get_threshold()),
        **{f"${name}": value for name, value in os.environ.items()},
    }

options, changes = json.loads(sys.argv[1]), {}
matplotlib.use("svg")
torch.set_num_threads(2)
torch.backends.cudnn.benchmark = True
calls = {
    "train": lambda: detlab.train(**options, out="run"),
    "val": lambda: detlab.val("run/last.safetensors", options["data"], out="val"),
    "predict": lambda: detlab.predict("run/last.safetensors", "run/batch.jpg", out="predicted"),
    "prepare": lambda: detlab.prepare(**options),
    "save": lambda: detlab.save(detlab.load("run/last.safetensors"), "copy.safetensors"),
}
for name, call in calls.items():
    before = {key: repr(value) for key, value in state().items()}
    call()
    after = {key: repr(value) for key, value in state().items()}
    changes |= {f"{name}: {key}": after.get(key) for key in before | after if before.get(key) != after.get(key)}
print(json.dumps(changes))
"""


@pytest.mark.slow
def test_a_call_leaves_the_process_as_it_found_it(tiny, tmp_path):
    """In a new process, so that what the first call imports counts too."""
    options = tiny | {"plots": True, "logger": "tensorboard", "augment": {"albumentations": [{"Blur": {}}]}}
    command = [sys.executable, "-c", SCRIPT, json.dumps(options, default=str)]
    bare = {name: os.environ[name] for name in os.environ.keys() & {"PATH", "HOME", "PYTHONPATH", "SYSTEMROOT"}}
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kept_offline = ("$NO_ALBUMENTATIONS_UPDATE",)
    assert [change for change in json.loads(done.stdout) if not change.endswith(kept_offline)] == []

"""Things that go wrong around a run. Each ends in one clear message, and leaves the last checkpoint whole."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys

import pytest
import torch

import detlab
from detlab.data import loader
from detlab.training import checkpoints, trainer
from detlab.utils.errors import DetlabError
from detlab.utils.folders import locked


def at_step(monkeypatch, step, action):
    """Save after every epoch, and call `action` before a step."""
    train_step = trainer.Trainer._train_step

    def act_and_train(self):
        if self.state.step == step:
            monkeypatch.setattr(trainer.Trainer, "_train_step", train_step)
            action()
        return train_step(self)

    monkeypatch.setattr(checkpoints, "SAVING_SHARE", 1e9)
    monkeypatch.setattr(trainer.Trainer, "_train_step", act_and_train)


@pytest.fixture(scope="module")
def expected(tiny, tmp_path_factory):
    return detlab.train(**tiny, out=tmp_path_factory.mktemp("whole")).weights.read_bytes()


@pytest.mark.slow
def test_killed_at_twenty_random_moments_it_ends_bit_identical(tiny, tmp_path, monkeypatch):
    options = tiny | {"epochs": 45, "ema": 0.9, "val_every": 4}
    whole = detlab.train(**options, out=tmp_path / "whole")
    context = multiprocessing.get_context("forkserver")  # so that twenty starts import torch once
    context.set_forkserver_preload(["detlab.api.training", "torch._dynamo"])
    monkeypatch.syspath_prepend(os.path.dirname(__file__))  # noqa: PTH120
    from victim import train_until_killed

    moments = random.Random(0)
    for kill in range(20):
        arguments = (
            options,
            tmp_path / "killed",
            "save" if kill % 2 else "step",
            moments.randrange(1, 9),
            moments.random(),
        )
        process = context.Process(target=train_until_killed, args=arguments)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    resumed = detlab.train(**options, resume=True, out=tmp_path / "killed")
    for name in ("last.safetensors", "best.safetensors", "predictions.json"):
        assert (resumed.folder / name).read_bytes() == (whole.folder / name).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_continue(tiny, tmp_path, monkeypatch, capsys, expected, number):
    from detlab.cli.main import main

    at_step(monkeypatch, 1, lambda: signal.raise_signal(number))
    assert (
        main(["train", f"--out={tmp_path}", *(f"--set={key}={value}" for key, value in tiny.items())]) == 128 + number
    )
    assert main(capsys.readouterr().err.splitlines()[-1].partition("detlab ")[2].split()) == 0
    assert (tmp_path / "last.safetensors").read_bytes() == expected


@pytest.mark.skipif(sys.platform == "win32", reason="has no limit on the size of files")
def test_a_full_disk(tiny, tmp_path, monkeypatch, expected):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step(monkeypatch, 4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1])))
    try:
        with pytest.raises(DetlabError, match="safetensors: cannot be written"):
            detlab.train(**tiny, out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob(".*.partial*")) and detlab.load(tmp_path / "last.safetensors")
    assert detlab.train(resume=True, out=tmp_path).weights.read_bytes() == expected


@pytest.mark.parametrize("out", ["file", "file/run"])
def test_an_unwritable_output(tiny, tmp_path, out):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(DetlabError, match="cannot be"):
        detlab.train(**tiny, out=tmp_path / out)
    assert (tmp_path / "file").read_text() == "mine"


def test_an_image_deleted_in_mid_run(tiny, shapes, tmp_path, monkeypatch):
    image = shutil.copytree(shapes.parent, tmp_path / "data") / "images/train/00003.jpg"
    monkeypatch.setattr(loader, "cache_budget", lambda device: 0)
    at_step(monkeypatch, 3, lambda: image.rename(tmp_path / "away"))
    with pytest.raises(DetlabError, match=r"00003\.jpg"):
        detlab.train(**tiny | {"data": tmp_path / "data", "epochs": 4}, out=tmp_path / "run")
    (tmp_path / "away").rename(image)
    assert detlab.train(resume=True, out=tmp_path / "run").steps == 12


def test_a_dead_loader_worker(tiny, tmp_path, monkeypatch):
    def die(*arguments):
        raise RuntimeError("the decoder crashed")

    monkeypatch.setattr(loader, "cache_budget", lambda device: 0)
    with monkeypatch.context() as patch, pytest.raises(DetlabError, match="the decoder crashed"):
        at_step(patch, 3, lambda: patch.setattr("detlab.data.pool.read_image", die))
        detlab.train(**tiny | {"epochs": 4}, out=tmp_path)
    assert detlab.train(resume=True, out=tmp_path).steps == 12


def test_out_of_memory(tiny, tmp_path, monkeypatch, expected):
    at_step(monkeypatch, 4, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(DetlabError, match="Out of memory"):
        detlab.train(**tiny, out=tmp_path)
    assert detlab.train(resume=True, out=tmp_path).weights.read_bytes() == expected


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9000] + bytes([7]) * 9000])
def test_a_damaged_checkpoint(tiny, tmp_path, monkeypatch, damage):
    at_step(monkeypatch, 1, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(DetlabError):
        detlab.train(**tiny, out=tmp_path)
    state, weights = tmp_path / "resume.safetensors", (tmp_path / "last.safetensors").read_bytes()
    state.write_bytes(damage(state.read_bytes()))
    with pytest.raises(DetlabError, match=r"resume\.safetensors: damaged"):
        detlab.train(resume=True, out=tmp_path)
    assert (tmp_path / "last.safetensors").read_bytes() == weights


def test_two_cannot_write_one_run(tiny, tmp_path):
    with locked(tmp_path), pytest.raises(DetlabError, match="in use by another process"):
        detlab.train(**tiny, resume=True, out=tmp_path)
    assert not (tmp_path / "config.yaml").exists()


def test_a_signal_in_the_last_step_is_not_swallowed(tiny, tmp_path, monkeypatch, expected):
    at_step(monkeypatch, 5, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(DetlabError, match="had finished"):
        detlab.train(**tiny, out=tmp_path)
    assert (tmp_path / "last.safetensors").read_bytes() == expected and (tmp_path / "metrics.json").is_file()

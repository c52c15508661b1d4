"""Runs and studies that fine-tuned under version 1 go on under its recipe."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

import detlab


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("version1_weights.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_same_weights(one, other):
    torch.testing.assert_close(detlab.load(one).state_dict(), detlab.load(other).state_dict(), atol=2e-3, rtol=2e-3)


def test_a_stopped_run_ends_as_the_whole_one_did():
    assert_same_weights(detlab.train(resume=True, out="stopped", device="cpu").weights, "whole/last.safetensors")


def test_a_study_makes_a_lost_run_as_it_was():
    shutil.move("study/runs/relu/seed0", "before")
    detlab.ablate(out="study", device="cpu", jobs=1)
    config = yaml.safe_load(Path("study/runs/relu/seed0/config.yaml").read_text())
    assert (config["lr"], config["pretrained_lr"], config["freeze_bn"]) == (0.005, 1, False)
    assert_same_weights("study/runs/relu/seed0/last.safetensors", "before/last.safetensors")

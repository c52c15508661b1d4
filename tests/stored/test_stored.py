"""What an earlier release stored opens in this one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import detlab


@pytest.fixture(autouse=True, params=["version1.zip", "version2.zip"])
def unpacked(request, tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name(request.param), tmp_path)
    monkeypatch.chdir(tmp_path)


def test_a_finished_run_gives_its_result():
    stored = json.loads(Path("whole/metrics.json").read_text())
    assert detlab.train(resume=True, out="whole").metrics == stored["metrics"]


def test_a_stopped_run_ends_as_it_would_have():
    assert not Path("stopped/metrics.json").exists()
    resumed = detlab.train(resume=True, out="stopped", device="cpu")
    assert resumed.steps == 6
    whole = detlab.load("whole/last.safetensors").state_dict()
    torch.testing.assert_close(detlab.load(resumed.weights).state_dict(), whole, atol=2e-3, rtol=1e-2)


@pytest.mark.slow
def test_a_study_keeps_its_runs_and_takes_another_seed():
    stored = json.loads(Path("study/summary.json").read_text())["arms"]
    aps = [[run["AP"] for run in arm["runs"]] for arm in stored]
    assert min(map(min, aps)) > 0
    assert [arm.delta for arm in detlab.ablate(out="study").arms] == pytest.approx([arm["delta"] for arm in stored])
    extended = detlab.ablate(out="study", seeds=3, jobs=1)
    assert [[run.AP for run in arm.runs[:2]] for arm in extended.arms] == aps
    assert all(len(arm.runs) == 3 for arm in extended.arms)

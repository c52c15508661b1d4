import copy
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import detlab
from detlab.cli.main import main
from detlab.deploy.alignment import align, fit_channels
from detlab.deploy.distillation import Distillation
from detlab.models.detector import Detector
from detlab.models.transfer import transfer
from detlab.models.weights import save_weights
from detlab.training.results import read_result
from detlab.utils.errors import DetlabError, StoppedError

IMAGES = torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def options(trained, shapes):
    quick = {"steps": 6, "device": "cpu", "amp": "off", "threads": 1, "plots": False}
    return {"weights": trained, "data": shapes, "act": "relu"} | quick


def changed(model, act):
    other = Detector(model.spec.changed(act=act))
    transfer(model, other)
    return other.eval()


def loss(student, teacher):
    return Distillation(student, teacher)(IMAGES.to(next(student.parameters()).device), None, None)


@settings(max_examples=8)
@given(st.floats(0.5, 2), st.floats(-0.5, 0.5), st.floats(-3, 3))
def test_a_channels_gain_and_shift_are_found(gain, shift, constant):
    values = torch.linspace(-3, 3, 64).view(1, 1, -1, 1)
    found = fit_channels(nn.ReLU(), lambda x: (gain * x + shift).relu() + constant, values)
    assert [float(number) for number in found] == pytest.approx([gain, shift], abs=0.1)


@pytest.mark.parametrize("name", ["yolov5n", "yolo26n"])
@pytest.mark.slow
def test_aligning_brings_a_network_closer_and_the_loss_reaches_every_weight(name, lively):
    original = lively(name, act="silu")
    model = changed(original, "leaky_relu")
    before = loss(model, original).sum()
    align(model, original, IMAGES)
    after = loss(model, original).sum()
    assert after < before / 2
    after.backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []


def test_a_network_is_already_aligned_with_itself(trained):
    original = detlab.load(trained)
    model = copy.deepcopy(original)
    align(model, original, IMAGES)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    assert loss(model, original).sum() < 1e-4


def test_the_loss_reads_nothing_back(trained):
    original = detlab.load(trained)
    terms = loss(changed(original, "relu").to("meta"), original)
    terms.sum().backward()
    assert terms.shape == (len(Distillation.terms),)


def test_swap_recovers_accuracy_and_reports_what_val_does(options, trained, shapes, tmp_path, capsys):
    command = ["swap", f"--weights={trained}", f"--data={shapes}", "--act=relu", "--epochs=10", "--amp=off", "--json"]
    assert main([*command, f"--out={tmp_path}", "--set", "plots=false"]) == 0
    result = json.loads(capsys.readouterr().out)
    stages = result["stages"]
    assert stages["original"] == detlab.val(trained, shapes).metrics["AP"]
    assert stages["changed"] == detlab.val(trained, shapes, act="relu").metrics["AP"]
    assert result["metrics"] == detlab.val(result["weights"], shapes).metrics
    assert result["metrics"]["AP"] > max(stages["changed"], 0.75 * stages["original"])
    assert set(detlab.load(result["weights"]).site_activations().values()) == {"relu"}
    assert min(result["latency_ms"].values()) > 0


@pytest.mark.parametrize("lr", [0.3, 1e9])
@pytest.mark.slow
def test_ruinous_training_is_not_returned(lr, options, shapes, tmp_path):
    result = detlab.swap(**options | {"act": "hardswish", "lr": lr}, out=tmp_path)
    assert result.kept != "distilled"
    assert (result.stages["distilled"] is None) == (lr > 1)
    assert result.metrics["AP"] >= result.stages["changed"] > 0
    assert result.metrics == detlab.val(result.weights, shapes).metrics
    assert (tmp_path / "best.safetensors").read_bytes() == result.weights.read_bytes()
    assert (
        result.metrics
        == detlab.val(gt=tmp_path / "ground_truth.json", detections=tmp_path / "predictions.json").metrics
    )
    assert lr > 1 or read_result(tmp_path).metrics == result.metrics


@pytest.mark.slow
def test_chosen_sites_frozen_layers_and_the_models_own_classes(options, trained, tmp_path):
    original = detlab.load(trained)
    original.class_names = original.class_names[::-1]
    save_weights(tmp_path / "reversed.safetensors", original)
    choices = {"weights": tmp_path / "reversed.safetensors", "act": "neck=prelu,head=frelu", "freeze": "backbone"}
    result = detlab.swap(**options | choices, out=tmp_path / "run")
    model = detlab.load(result.weights)
    assert model.class_names == original.class_names
    assert list(model.site_activations().values()).count("silu") == result.sites - result.changed_sites > 0
    assert model.site_activations() == changed(original, choices["act"]).site_activations()
    torch.testing.assert_close(model.model[:4].state_dict(), original.model[:4].state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_a_stopped_swap_resumes_to_the_same_weights(options, tmp_path, monkeypatch):
    whole, call = detlab.swap(**options, out=tmp_path / "whole"), Distillation.__call__

    def interrupted(self, images, targets, progress):
        if progress > 0.4:
            os.kill(os.getpid(), signal.SIGTERM)
        return call(self, images, targets, progress)

    with monkeypatch.context() as patch, pytest.raises(StoppedError, match="detlab swap --resume"):
        patch.setattr(Distillation, "__call__", interrupted)
        detlab.swap(**options, out=tmp_path / "parts")
    with pytest.raises(DetlabError, match="train or swap"):
        detlab.train(out=tmp_path / "parts", resume=True)
    with pytest.raises(DetlabError, match="never overwritten"):
        detlab.swap(**options, out=tmp_path / "parts")

    resumed = detlab.swap(out=tmp_path / "parts", resume=True)
    for name in ("best.safetensors", "last.safetensors"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert resumed.stages == whole.stages
    assert detlab.swap(out=tmp_path / "parts", resume=True) == resumed


@pytest.mark.slow
def test_a_plain_folder_of_images_is_judged_by_agreement(options, shapes, tmp_path, capsys):
    photos = shutil.copytree(shapes.parent / "images/train", tmp_path / "photos")
    (photos / "notes.txt").write_text("Taken on a Monday.")
    (photos / "broken.jpg").write_bytes(b"no image")
    with pytest.raises(DetlabError, match=r"broken\.jpg"):
        detlab.swap(**options | {"data": photos}, out=tmp_path / "run")
    result = detlab.swap(**options | {"data": photos}, skip_bad=True, out=tmp_path / "run")
    assert not result.labelled
    assert result.stages["original"] > 0.95 > result.stages["changed"]
    assert main(["swap", "--resume", f"--out={tmp_path / 'run'}"]) == 0
    assert "agreement with the original's detections" in capsys.readouterr().out


@pytest.mark.slow
def test_int8_writes_the_integer_file_with_its_score(options, shapes, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    result = detlab.swap(**options, int8=True, out=tmp_path)
    assert result.exported.name == "model-int8.onnx"
    assert detlab.val(result.exported, shapes).mAP == result.deployed["after"].AP
    assert pytest.approx(result.stages["original"], abs=0.05) == result.deployed["before"].AP
    assert main(["swap", "--resume", f"--out={tmp_path}"]) == 0
    assert "On onnxruntime in INT8" in capsys.readouterr().out
    with pytest.raises(DetlabError, match="began with another --target"):
        detlab.swap(out=tmp_path, resume=True, target="litert")


def test_only_the_last_steps_round(trained):
    original = detlab.load(trained)
    objective = Distillation(student := copy.deepcopy(original), original, int8=True)
    early, late = (objective(IMAGES, None, torch.tensor(progress)).sum() for progress in (0.5, 0.9))
    assert early < 1e-4 < late < 0.2
    late.backward()
    assert all(parameter.grad is not None for parameter in student.parameters())


@pytest.mark.parametrize("resume", [False, True])
def test_the_originals_own_run_is_not_taken_for_a_swap(resume, options, trained):
    with pytest.raises(DetlabError, match="holds a training run"):
        detlab.swap(**options, out=trained.parent, resume=resume)


@pytest.mark.slow
def test_a_time_budget_replaces_the_recipes_steps(options, tmp_path):
    result = detlab.swap(**options | {"steps": None, "time": "0.1s"}, out=tmp_path)
    assert result.steps == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"act": None}, "needs --weights.*and --act"),
        ({"weights": None}, "needs --weights"),
        ({"weights": "model.onnx"}, "that it was exported from"),
        ({"act": "silu"}, "already has"),
        ({"act": "tail=relu"}, "matches nothing"),
        ({"model": "yolov8n"}, "Leave --model out"),
        ({"device": "cpu,cpu"}, "torchrun"),
        ({"resume": True}, "--resume continues"),
    ],
)
def test_mistakes_write_nothing(mistake, message, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DetlabError, match=message):
        detlab.swap(**options | mistake)
    assert not list(Path().iterdir())

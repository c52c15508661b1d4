import csv
import json
import shutil
import signal
import socket
from contextlib import redirect_stdout

import pytest
import torch
import yaml
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detlab
from detlab.training import length, trainer
from detlab.utils.errors import DetlabError, DivergedError, StoppedError


@pytest.fixture(scope="module")
def learnt(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("learnt")
    return detlab.train(**tiny | {"epochs": 70, "plots": True, "val_every": 35, "tensorboard": True}, out=out)


def rows(folder):
    return list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))


def test_it_learns_and_writes_a_whole_run_folder(learnt):
    assert learnt.metrics["AP50"] > 0.5
    names = "config.yaml environment.json best.safetensors resume.safetensors curves.png batch.jpg precision_recall.png"
    assert all((learnt.folder / name).stat().st_size for name in names.split())
    assert any(learnt.folder.glob("events.out.tfevents.*"))
    assert [row["epoch"] for row in rows(learnt.folder) if row["AP"]] == ["35", "70"]
    assert float(rows(learnt.folder)[-1]["AP"]) == pytest.approx(learnt.metrics["AP"])
    assert "auto" not in yaml.safe_load((learnt.folder / "config.yaml").read_text()).values()


def test_val_and_pycocotools_give_the_figures_of_training(learnt, shapes):
    assert detlab.val(learnt.weights, shapes, device="cpu").metrics == pytest.approx(learnt.metrics, abs=1e-6)
    with redirect_stdout(None):
        truth = COCO(learnt.folder / "ground_truth.json")
        judge = COCOeval(truth, truth.loadRes(str(learnt.folder / "predictions.json")), "bbox")
        judge.evaluate(), judge.accumulate(), judge.summarize()
    assert judge.stats[:3] == pytest.approx(list(learnt.metrics.values())[:3], abs=1e-9)


def test_weights_run_under_another_activation_only_on_request(learnt, shapes, capsys):
    result = detlab.val(learnt.weights, shapes, act="tanh")
    assert result.changed_activation == "tanh" and result.metrics["AP"] < learnt.metrics["AP"] / 2
    assert "detlab swap" in capsys.readouterr().err


def test_the_stored_config_repeats_the_run(tiny, tmp_path):
    first = detlab.train(**tiny, act="prelu", lr="1e-3", out=tmp_path / "a")
    second = detlab.train(config=tmp_path / "a/config.yaml", out=tmp_path / "b")
    assert first.weights.read_bytes() == second.weights.read_bytes()
    assert yaml.safe_load((tmp_path / "b/config.yaml").read_text())["lr"] == 0.001


def test_activations_share_weights_and_batches_and_seeds_do_not(tiny, tmp_path):
    changes = [{}, {"act": "acon_c", "workers": 3}, {"seed": 1}]
    silu, other, reseeded = (detlab.train(**tiny, **change, out=tmp_path / str(i)) for i, change in enumerate(changes))
    assert silu.batches == other.batches != reseeded.batches
    assert silu.initial_weights == other.initial_weights != reseeded.initial_weights


def stop_after(monkeypatch, step):
    advance = length.Length.advance

    def advance_and_signal(self, position, reserve):
        advance(self, position, reserve)
        if position.step == step:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(length.Length, "advance", advance_and_signal)


@pytest.mark.parametrize("options", [{}, {"recipe": "reference", "nominal_batch": 24, "warmup": 0, "act": "frelu"}])
@pytest.mark.parametrize("step", [3, 4])
def test_a_stopped_run_resumes_bit_for_bit(tiny, tmp_path, monkeypatch, options, step):
    whole = detlab.train(**tiny, **options, out=tmp_path / "whole")
    stop_after(monkeypatch, step)
    with pytest.raises(StoppedError, match="--resume --out"):
        detlab.train(**tiny, **options, out=tmp_path / "parts")
    resumed = detlab.train(resume=True, out=tmp_path / "parts", workers=1)
    assert (resumed.weights.read_bytes(), resumed.batches) == (whole.weights.read_bytes(), whole.batches)
    assert [row["loss/box"] for row in rows(resumed.folder)] == [row["loss/box"] for row in rows(whole.folder)]
    assert detlab.train(resume=True, out=tmp_path / "parts") == resumed


def test_a_run_is_never_overwritten_or_resumed_as_another(tiny, shapes, tmp_path, monkeypatch):
    data, out = shutil.copytree(shapes.parent, tmp_path / "data"), tmp_path / "run"
    stop_after(monkeypatch, 2)
    with pytest.raises(StoppedError):
        detlab.train(**tiny | {"data": data}, out=out)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(DetlabError, match="never overwritten"):
        detlab.train(**tiny, out=out)
    with pytest.raises(DetlabError, match="never overwritten"):
        detlab.val(out / "last.safetensors", data, out=out)
    with pytest.raises(DetlabError, match=r"augment\.mosaic was 1\.0 and is now 0\.5"):
        detlab.train(resume=True, out=out, set=["augment.mosaic=0.5"])
    (data / "labels/train/00000.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(DetlabError, match="train images or labels changed"):
        detlab.train(resume=True, out=out)
    assert before == {path: path.read_bytes() for path in out.iterdir()}
    assert detlab.train(resume=True, out=out, data=shapes).steps == 6  # the same data in another place


def test_fine_tuning_on_other_classes_keeps_frozen_layers(learnt, tiny, shapes, tmp_path):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    (data / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [a, b, c, d]\n")
    options = tiny | {"data": data / "data.yaml", "model": None, "imgsz": None}
    result = detlab.train(**options, weights=learnt.weights, freeze="backbone", out=tmp_path / "run")
    before, tuned = detlab.load(learnt.weights).state_dict(), detlab.load(result.weights)
    assert (tuned.class_names, tuned.imgsz) == (("a", "b", "c", "d"), 64)
    for name, tensor in tuned.state_dict().items():
        assert torch.equal(tensor, before[name]) == (int(name.split(".")[1]) < 4), name


def test_a_time_budget_runs_the_whole_schedule(tiny, tmp_path, monkeypatch):
    class Clock:
        """Each step takes a second."""

        now = 1000.0
        time = perf_counter = staticmethod(lambda: Clock.now)

    def slow_checksum(batch):
        Clock.now += 1
        return 0

    for module in (length, trainer):
        monkeypatch.setattr(module, "time", Clock)
    monkeypatch.setattr(trainer, "_checksum", slow_checksum)
    result = detlab.train(**tiny | {"epochs": None}, time="40s", started=990, lr=0.01, out=tmp_path)
    assert 35 < result.seconds <= 40 and 24 <= result.steps < 30
    assert float(rows(tmp_path)[-1]["lr"]) < 0.001


def test_a_run_that_keeps_diverging_stops(tiny, tmp_path):
    detlab.register_activation("overflowing")(lambda x: (x * 1e30).square().square())
    with pytest.raises(DivergedError, match="non-finite"):
        detlab.train(**tiny | {"epochs": 100}, act="overflowing", out=tmp_path)
    assert len(rows(tmp_path)) < 12
    assert all(tensor.isfinite().all() for tensor in detlab.load(tmp_path / "last.safetensors").state_dict().values())


def test_batch_auto_fits_the_free_memory_and_a_given_batch_must(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("detlab.training.memory.free_memory", lambda device: 4_000_000)
    with pytest.raises(DetlabError, match="--batch auto"):
        detlab.train(**tiny | {"batch": 64}, out=tmp_path)
    detlab.train(**tiny | {"batch": "auto", "epochs": 1, "amp": "off"}, out=tmp_path)
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["batch"] in (2, 4)


def test_nothing_opens_a_connection(tiny, tmp_path, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    result = detlab.train(**tiny, set={"augment.albumentations": [{"Blur": {"p": 0.5}}]}, out=tmp_path)
    assert not attempts and json.loads((tmp_path / "metrics.json").read_text())["metrics"] == result.metrics

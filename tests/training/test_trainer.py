import csv
import itertools
import json
import shutil
import socket
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import yaml
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detlab
from detlab.cfg.loader import load_settings
from detlab.data.demo import write_shapes
from detlab.evaluation import validator
from detlab.training.plan import make_plan
from detlab.training.resolve import resolve
from detlab.training.trainer import fit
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


@pytest.mark.parametrize("options", [{}, {"recipe": "reference", "nominal_batch": 24, "warmup": 0, "act": "frelu"}])
@pytest.mark.parametrize("step", [3, 4])
@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit(tiny, tmp_path, stop_after, options, step):
    whole = detlab.train(**tiny, **options, out=tmp_path / "whole")
    stop_after(step)
    with pytest.raises(StoppedError, match="--resume --out"):
        detlab.train(**tiny, **options, out=tmp_path / "parts")
    resumed = detlab.train(resume=True, out=tmp_path / "parts", workers=1)
    assert (resumed.weights.read_bytes(), resumed.batches) == (whole.weights.read_bytes(), whole.batches)
    assert [row["loss/box"] for row in rows(resumed.folder)] == [row["loss/box"] for row in rows(whole.folder)]
    assert detlab.train(resume=True, out=tmp_path / "parts") == resumed


def test_a_run_is_never_overwritten_or_resumed_as_another(tiny, shapes, tmp_path, stop_after):
    data, out = shutil.copytree(shapes.parent, tmp_path / "data"), tmp_path / "run"
    stop_after(2)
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
        layer, is_statistic = int(name.split(".")[1]), not name.endswith(("weight", "bias"))
        pretrained = layer == 4 or name.startswith("model.5.cv2.")  # the neck, and the box branch
        assert torch.equal(tensor, before[name]) == (layer < 4 or (pretrained and is_statistic)), name


@pytest.fixture
def by_the_clock(tiny, tmp_path):
    """Trains for a `time` on a made-up clock, which only steps and validated images move. Start-up took 10 seconds."""

    def train(*, first_step=1, step=1, image=0, **options):
        clock, steps = SimpleNamespace(now=0.0), itertools.chain([first_step], itertools.repeat(step))

        @detlab.register_activation("ticking")
        def ticking(x):
            if clock.now:
                clock.now += next(steps) if torch.is_grad_enabled() else image * len(x)
            return x.relu()

        plan = make_plan(load_settings(tiny | {"epochs": None, "lr": 0.01, "act": "model.0=ticking"} | options))
        clock.now = 1000.0
        return fit(plan, tmp_path / "run", started=990, clock=lambda: clock.now)

    return train


def test_a_time_budget_runs_the_whole_schedule(by_the_clock, capsys):
    result = by_the_clock(time="40s")
    assert 35 < result.seconds <= 40 and 24 <= result.steps < 30
    assert float(rows(result.folder)[-1]["lr"]) < 0.001 and "too short" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "pace", [{"first_step": 25, "step": 2}, {"first_step": 11, "step": 11}, {"step": 2, "image": 0.5}]
)
@pytest.mark.slow
def test_a_time_budget_is_used_and_kept_whatever_is_slow(by_the_clock, tmp_path, pace):
    data = write_shapes(tmp_path / "data", train=24, val=40, size=64)
    result = by_the_clock(time="85s", data=data, **pace)
    assert 70 < result.seconds <= 85


def test_compiling_under_a_time_budget_does_not_use_up_the_warm_up(by_the_clock, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    result = by_the_clock(time="100s", first_step=40, compile=True, warmup="20%")
    assert float(rows(result.folder)[0]["lr"]) < 0.003 and 90 < result.seconds <= 100


def test_a_budget_that_start_up_has_used_is_reported(by_the_clock, capsys):
    assert by_the_clock(time="5s").steps == 1
    assert "--time 5s was too short: the run took 11 s" in capsys.readouterr().err


def test_resuming_refuses_starting_weights_that_have_changed(learnt, tiny, tmp_path, stop_after):
    weights = shutil.copy(learnt.weights, tmp_path / "start.safetensors")
    other = detlab.train(**tiny, out=tmp_path / "other").weights
    stop_after(2)
    with pytest.raises(StoppedError):
        detlab.train(**tiny, weights=weights, freeze="backbone", out=tmp_path / "run")
    shutil.copy(other, weights)
    with pytest.raises(DetlabError, match="content of --weights changed"):
        detlab.train(resume=True, out=tmp_path / "run")


def test_the_same_command_resumes_with_what_auto_came_to(tiny, tmp_path, monkeypatch, stop_after):
    stop_after(2)
    with pytest.raises(StoppedError):
        detlab.train(**tiny | {"batch": "auto", "amp": "off"}, out=tmp_path)
    monkeypatch.setattr("detlab.training.resolve.fitting_batch", lambda *_: 4)
    assert detlab.train(**tiny | {"batch": "auto", "amp": "auto"}, resume=True, out=tmp_path).steps == 4


def test_data_in_the_home_folder_and_behind_a_link_is_found_again(tiny, shapes, tmp_path, monkeypatch):
    link = shutil.copytree(shapes.parent, tmp_path / "data") / "data.yaml"
    link.write_text("train: images/train\nval: images/val\nnames: [a, b, c]\n")
    link.symlink_to(link.rename(tmp_path / "blob"))
    monkeypatch.setenv("HOME", str(tmp_path))
    first = detlab.train(**tiny | {"data": "~/data/data.yaml"}, out=tmp_path / "run")
    assert detlab.train(resume=True, out=tmp_path / "run") == first


def test_a_missing_tensorboard_leaves_the_folder_free(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(DetlabError, match="TensorBoard is not installed"):
        detlab.train(**tiny, tensorboard=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_head_with_no_loss_leaves_the_folder_free(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr("detlab.models.heads.anchor_free.Detect.loss")
    with pytest.raises(DetlabError, match="give it a `loss` method"):
        detlab.train(**tiny, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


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


def test_validation_does_not_time_kernels_for_each_of_its_shapes(tiny, tmp_path, monkeypatch):
    seen = set()
    detlab.register_activation("watching")(lambda x: seen.add((x.is_inference(), torch.backends.cudnn.benchmark)) or x)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    detlab.train(**tiny, act="watching", compile=True, out=tmp_path)
    assert {(False, True), (True, False)} <= seen and (True, True) not in seen


@pytest.mark.parametrize(
    ("size", "boxes", "classes", "batch"),
    [((64, 64), [1], 1, 1), ((4000, 40), [2, 0, 0], 2, 2), ((64, 64), [3, 3], 1000, 8), ((256, 256), [3000], 1, 1)],
)
def test_data_at_the_edges_trains(tiny, tmp_path, size, boxes, classes, batch):
    """`boxes` has a count for each image of a split."""
    random = np.random.default_rng(0)
    for split, (image, count) in itertools.product(("train", "val"), enumerate(boxes)):
        for kind in ("images", "labels"):
            (tmp_path / kind / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(255, size=(*size[::-1], 3), dtype=np.uint8)).save(
            tmp_path / "images" / split / f"{image}.png"
        )
        lines = (f"{classes - 1} {x} {y} 0.1 0.1\n" for x, y in random.uniform(0.1, 0.9, (count, 2)))
        (tmp_path / "labels" / split / f"{image}.txt").write_text("".join(lines))
    names = [f"c{index}" for index in range(classes)]
    (data := tmp_path / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}\n")
    result = detlab.train(**tiny | {"data": data, "batch": batch}, out=tmp_path / "run")
    assert result.skipped_steps == 0 and result.metrics == detlab.val(result.weights, data, device="cpu").metrics


def test_early_validations_are_at_the_size_being_trained(tiny, tmp_path, monkeypatch):
    sizes, detections = [], validator.Validator.detections
    monkeypatch.setattr(validator.Validator, "detections", lambda v, n: sizes.append(v.imgsz) or detections(v, n))
    result = detlab.train(**tiny | {"imgsz": 256, "epochs": 3}, progressive=[[0.4, 0.5]], val_every=1, out=tmp_path)
    assert sizes == [int(row["imgsz"]) for row in rows(result.folder)] == [128, 256, 256]


@pytest.mark.parametrize(("loads", "threads"), [([0, 0], 2), ([3, 100], 1), ([55, 50], 1), ([100, 100], 1)])
def test_threads_auto_counts_the_free_cores(tiny, monkeypatch, loads, threads):
    monkeypatch.setattr(psutil, "cpu_percent", lambda interval, percpu: loads)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: [0, 1], raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert make_plan(load_settings(tiny | {"threads": "auto"})).settings.threads == threads


@pytest.mark.slow
def test_the_default_recipe_learns_bccd(real_data, tmp_path):
    """Seeds 0 to 2 give an mAP50-95 of 0.435 to 0.466."""
    result = detlab.train(
        data=real_data / "bccd", epochs=6, imgsz=160, device="cpu", amp="off", plots=False, out=tmp_path
    )
    assert result.metrics["AP"] > 0.40


@pytest.mark.parametrize(
    ("length", "compiles"),
    [({"epochs": 15}, False), ({"epochs": 10**7}, True), ({"time": "2m"}, False), ({"time": "1h"}, True)],
)
def test_a_gpu_run_is_compiled_where_that_repays(tiny, monkeypatch, length, compiles):
    monkeypatch.setattr("detlab.training.resolve.fits_device", lambda *_: True)
    settings = load_settings(tiny | {"epochs": None, "amp": "bf16"} | length)
    plan = make_plan(settings)
    on_gpu = resolve(settings, plan.model, plan.data, torch.device("cuda"), plan.phases, remote=True)
    assert (plan.settings.compile, on_gpu.compile, on_gpu.decoder) == (False, compiles, "cpu")

import json
import os
import shutil
from dataclasses import replace

import pytest
import torch

import detlab
from detlab.ablation import design
from detlab.ablation.arms import data_reader, plan_arm, refuse_incomparable
from detlab.ablation.study import Study, read_study
from detlab.ablation.study_folder import StudyState
from detlab.cfg.loss import Loss
from detlab.cli.main import main
from detlab.data.demo import write_shapes
from detlab.data.readers import read_data
from detlab.training.results import read_result
from detlab.training.validation_loss import image_losses
from detlab.utils.errors import DetlabError

pytestmark = pytest.mark.usefixtures("no_figures")


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.suffix in (".safetensors", ".html")}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_study_scores_the_final_weights_of_ordinary_runs(finished, tmp_path):
    folder = finished.report.parent / finished.details["no mosaic"].folder / "seed1"
    alone = detlab.train(config=folder / "config.yaml", out=tmp_path)
    assert alone.weights.read_bytes() == (folder / "last.safetensors").read_bytes()
    assert (finished.arms[2].runs[1].seed, finished.arms[2].runs[1].AP) == (1, alone.metrics["AP"])


def test_a_study_gives_the_validation_loss_of_its_final_weights(finished, small):
    model = detlab.load(finished.report.parent / "runs/silu/seed0/last.safetensors")
    images = read_data(small["data"]).splits["val"]
    stored = json.loads((finished.report.parent / "runs/silu/seed0/validation_loss.json").read_text())["by_image"]
    assert image_losses(model, images, Loss(), 64, torch.device("cpu")) == pytest.approx(stored, rel=1e-4)
    low, high = (loss := finished.arms[1].loss).interval
    assert low < loss.mean - finished.arms[0].loss.mean < high
    assert "one learning rate" not in finished.conditions


def test_pairing_is_verified(finished):
    _, relu, no_mosaic, _ = finished.details.values()
    assert (relu.same_initial_weights, relu.same_batches, relu.changes) == (True, True, {"act": "relu"})
    assert (no_mosaic.same_initial_weights, no_mosaic.same_batches) == (True, False)
    assert not [warning for warning in finished.warnings if "pairing" in warning]


def test_a_broken_pairing_is_reported(moved):
    edit_json(moved / "runs/silu/seed1/metrics.json", batches="0")
    assert any("should have had the baseline's batches" in warning for warning in detlab.ablate(out=moved).warnings)


def test_a_diverged_arm_is_kept_as_that(finished):
    wild = finished.arms[-1]
    assert (wild.verdict, wild.AP, [run.AP for run in wild.runs]) == ("diverged", None, [None, None])
    assert "diverged by step" in finished.details["wild"].divergences[1]
    assert finished.conclusion.endswith("wild diverged.")
    assert all(arm.interval for arm in finished.arms[1:3])


def test_a_finished_study_answers_from_its_summary_even_when_moved(finished, moved, capsys):
    before = stamps(moved)
    assert main(["ablate", "--out", str(moved), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["baseline"] == "silu"
    assert [arm["delta"] for arm in printed["arms"]] == [arm.delta for arm in finished.arms]
    assert detlab.ablate(out=moved) == replace(finished, report=moved / "report.html")
    assert stamps(moved) == before


@pytest.mark.slow
def test_more_seeds_and_arms_leave_finished_runs_alone(finished, moved):
    before = stamps(moved / "runs")
    result = detlab.ablate(out=moved, arms={"silu": {}, "mish": {"act": "mish"}}, seeds=3, jobs=1)
    assert [(arm.name, len(arm.runs)) for arm in result.arms] == [("silu", 3), ("mish", 3)]
    assert result.arms[0].runs[:2] == finished.arms[0].runs
    assert stamps(moved / "runs").items() > before.items()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 3}, "epochs was 2 and is now 3"),
        ({"tune_lr": True}, "began with tune_lr: False"),
        ({"threads": 2}, "runs with threads=1"),
        ({"arms": {"silu": {"act": "tanh"}, "new": {"act": "elu"}}}, "act was None and is now tanh"),
        ({"arms": {"new": {}, "newer": {"act": "elu"}}}, "holds another study"),
    ],
)
def test_changed_settings_are_refused_and_leave_no_trace(changes, message, moved):
    record, files = (moved / "study.json").read_bytes(), set(moved.rglob("*"))
    with pytest.raises(DetlabError, match=message):
        detlab.ablate(out=moved, **changes)
    assert ((moved / "study.json").read_bytes(), set(moved.rglob("*"))) == (record, files)


def test_changed_labels_are_refused(small, moved, tmp_path):
    data = shutil.copytree(small["data"].parent, tmp_path / "data")
    (data / "labels/train/00000.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    with pytest.raises(DetlabError, match="train images or labels changed"):
        detlab.ablate(out=moved, arms={"silu": {}, "no mosaic": {"augment.mosaic": 0}}, **small | {"data": data})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"acts": ["silu", "relu", "swish"]}, "'silu' and 'swish' are the same model"),
        ({"acts": ["leaky_relu", "nn.LeakyReLU(0.1)"]}, "are the same model"),
        ({"arms": {"a": {"epochs": 2}, "b": {"steps": 4}}}, "are the same model"),
        ({"acts": ["silu", "hardswsh"]}, "Arm 'hardswsh': .*Did you mean 'hardswish'"),
        ({"acts": ["silu", "nek=relu"]}, "Arm 'nek=relu': .*matches nothing"),
        ({"axes": {"lr": [0.01, 0.1]}, "tune_lr": True}, "cannot differ in it alone"),
        ({"acts": ["silu", "relu"], "budget": "30"}, "Give it a unit"),
        ({"acts": ["silu", "relu"], "budget": "1h", "executor": "slurm"}, "Give --seeds"),
        ({"acts": ["silu", "relu"], "jobs": 0}, "--jobs is 0"),
        ({"acts": ["silu", "relu"], "detach": True}, "needs --executor slurm"),
    ],
)
def test_every_arm_is_checked_before_anything_is_written(options, message, small, tmp_path):
    with pytest.raises(DetlabError, match=message):
        detlab.ablate(out=tmp_path / "study", **small, **options)
    assert not (tmp_path / "study").exists()


def test_arms_must_share_their_validation_data(small, tmp_path):
    other = write_shapes(tmp_path / "other", train=16, val=12, size=64, seed=1)
    with pytest.raises(DetlabError, match="'b' has other validation data"):
        detlab.ablate(arms={"a": {}, "b": {"data": other}}, out=tmp_path / "study", **small)


def test_the_folder_of_a_run_is_not_taken_over(small, moved):
    with pytest.raises(DetlabError, match="never overwritten"):
        detlab.ablate(acts=["silu", "relu"], out=moved / "runs/silu/seed0", **small)


@pytest.mark.slow
def test_time_becomes_steps_once(small, tmp_path, monkeypatch):
    monkeypatch.setattr("detlab.ablation.costs._step_seconds", lambda *_: 0.9 / 3)
    options = small | {"epochs": None, "seeds": 1, "jobs": 1, "out": tmp_path}
    detlab.ablate(acts=["silu", "relu"], time="1s", **options)

    monkeypatch.setattr("detlab.ablation.costs._step_seconds", lambda *_: 0.01)
    result = detlab.ablate(acts=["silu", "relu", "elu"], time="1s", **options)
    assert [read_result(tmp_path / arm.folder / "seed0").steps for arm in result.details.values()] == [3, 3, 3]
    assert [arm.verdict for arm in result.arms] == ["baseline", "undecided", "undecided"]
    assert read_study(tmp_path / "repeat.yaml").settings["steps"] == 3
    with pytest.raises(DetlabError, match="time was 1s and is now 2s"):
        detlab.ablate(out=tmp_path, time="2s")


@pytest.mark.slow
def test_int8_can_be_added_to_a_finished_study(moved, capsys):
    pytest.importorskip("onnxruntime")
    arms = {"silu": {}, "wild": {"optimizer": "sgd", "lr": 1e30}}
    before = stamps(moved / "runs")
    result = detlab.ablate(out=moved, arms=arms, seeds=1, int8=True, jobs=1)
    silu = result.details["silu"]
    scored = detlab.val(moved / "runs/silu/seed0/model-int8.onnx", read_study(moved / "repeat.yaml").settings["data"])
    assert silu.onnx[0].int8 == scored.metrics["AP"]
    assert silu.onnx[0].fp32 == pytest.approx(result.arms[0].AP, abs=0.002)
    assert silu.cost.int8_latency.median > 0
    assert stamps(moved / "runs") == before
    assert main(["ablate", "--out", str(moved)]) == 0
    assert "mAP50-95, INT8" in capsys.readouterr().out


@pytest.mark.slow
def test_the_demo_ends_with_the_path_of_its_report(tmp_path, monkeypatch, capsys, tiny):
    from detlab.api import ablation as demo

    ablate = detlab.ablate
    monkeypatch.setattr(demo, "ablate", lambda name, **given: ablate(name, **given | tiny, jobs=1))
    monkeypatch.setattr(demo, "DEMO_IMAGES", 4)
    monkeypatch.setattr(demo, "DEMO_SEEDS", 1)
    assert main(["demo", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in ("silu", "leaky_relu", "hardswish"))
    assert printed.splitlines()[-1] == f"Report: {tmp_path / 'report.html'}"
    assert (tmp_path / "report.html").is_file()
    assert printed.split()[0] == "Use"
    assert not (tmp_path / "tuning").exists()


def test_a_study_without_validation_boxes_is_refused_before_it_trains(small):
    plan = plan_arm("a", {key: small[key] for key in small.keys() - {"draws"}}, {}, data_reader())
    plan.data.splits["val"].crowd[:] = True
    with pytest.raises(DetlabError, match="no mAP to compare"):
        refuse_incomparable({"a": plan})


def test_a_study_for_a_cluster_need_not_fit_the_login_node(small, tmp_path, monkeypatch):
    monkeypatch.setattr("detlab.training.memory.free_memory", lambda device: 1000)
    monkeypatch.setattr("detlab.ablation.runner.require_slurm", lambda: None)
    monkeypatch.setattr("detlab.ablation.runner.Cluster.submit", lambda self, pieces: None)
    with pytest.raises(DetlabError, match="A batch needs over"):
        detlab.ablate(acts=["silu", "relu"], out=tmp_path, **small)
    assert detlab.ablate(acts=["silu", "relu"], executor="slurm", detach=True, out=tmp_path, **small).runs == 6


@pytest.mark.parametrize("name", ["metrics.json", "metrics.csv", "predictions.json", "ground_truth.json"])
def test_a_run_that_lost_a_file_is_named_with_the_remedy(name, moved):
    (moved / "runs/silu/seed1" / name).unlink()
    with pytest.raises(DetlabError, match=f"seed1 has lost its {name}.*delete the folder"):
        detlab.ablate(out=moved)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="There is no device that is always full")  # noqa: PTH110
@pytest.mark.parametrize("name", ["train.log", ".environment.partial.json"])
@pytest.mark.slow
def test_a_full_disk_gives_one_message_and_the_study_continues(name, finished, moved, capsys):
    shutil.rmtree(run := moved / "runs/silu/seed1")
    run.mkdir()
    (run / name).symlink_to("/dev/full")
    assert main(["ablate", "--out", str(moved), "--jobs", "1"]) == 2
    printed = capsys.readouterr().err
    assert "No space left on device" in printed and "Free some space" in printed and "Traceback" not in printed
    (run / name).unlink(missing_ok=True)
    assert detlab.ablate(out=moved, jobs=1).arms == finished.arms


@pytest.mark.parametrize("name", ["study.json", "repeat.yaml", "summary.json", "slurm"])
def test_a_new_study_replaces_no_file(name, small, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(DetlabError, match=f"holds {name} but no study"):
        detlab.ablate(acts=["silu", "relu"], out=tmp_path, **small)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"mine": 1}']


@pytest.mark.parametrize("name", ["data.yaml", "images/train/00000.jpg"])
def test_the_demo_leaves_a_users_shapes_alone(name, tmp_path, capsys):
    (file := tmp_path / "shapes" / name).parent.mkdir(parents=True)
    file.write_text("names: [mine]")
    assert main(["demo", "--out", str(tmp_path)]) == 2
    assert "not the demo's data" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["names: [mine]"]


@pytest.mark.slow
def test_a_study_moves_with_its_data_and_reports_what_the_data_lost(small, tmp_path):
    old, new = tmp_path / "old", tmp_path / "elsewhere/new"
    shutil.copytree(small["data"].parent, old / "data")
    (old / "data/labels/train/00000.txt").write_text("0 0.5 0.5 0.2 0.2\n1 0.5 0.5 0 0.2\n")
    (mine := old / "study/runs/silu/seed0/diagnostics.json").parent.mkdir(parents=True)
    mine.write_text("mine")
    options = small | {"data": old / "data/data.yaml", "model": str(shutil.copy(small["model"], old))}
    first = detlab.ablate(acts=["silu", "relu"], seeds=1, jobs=1, out=old / "study", **options)
    assert mine.read_text() == "mine"
    assert json.loads((old / "study/summary.json").read_text())["data_counts"]["zero_area_boxes"] == 1
    assert "zero area boxes" in first.report.read_text()

    shutil.move(old, new)
    longer = detlab.ablate(out=new / "study", seeds=2, jobs=1)
    assert [arm.runs[0] for arm in longer.arms] == [arm.runs[0] for arm in first.arms]
    apart = shutil.move(new / "data", tmp_path / "renamed")
    assert detlab.ablate(out=new / "study", data=apart / "data.yaml").arms == longer.arms


@pytest.mark.slow
def test_regions_leaves_out_a_head_that_has_no_activation(small, tmp_path):
    options = small | {"model": "yolov5n", "epochs": 1}
    result = detlab.ablate("regions", seeds=1, jobs=1, out=tmp_path, **options)
    assert list(result.details) == ["silu", "relu backbone", "relu neck", "relu everywhere"]
    assert "'relu head' is left out" in result.warnings[0]


def test_all_arms_compile_and_decode_as_the_first_does(tiny, monkeypatch):
    def plan_arm(name, *arguments, **options):
        plan = real(name, *arguments, **options)
        chosen = {"compile": True, "decoder": "gpu"} if name == "silu" else {}
        return replace(plan, settings=plan.settings.model_copy(update=chosen))

    real = design.plan_arm
    monkeypatch.setattr(design, "plan_arm", plan_arm)
    for given, compiles in ({}, True), ({"compile": False}, False):
        study = Study(acts=["silu", "relu"], settings=tiny | given)
        relu = design.Design(study, StudyState()).plans["relu"].settings
        assert (relu.compile, relu.decoder) == (compiles, "gpu")

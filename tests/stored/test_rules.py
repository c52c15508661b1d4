"""Runs and studies of version 1 go on with the images and the scoring that they began with."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import detlab
from detlab.utils.errors import DetlabError


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("version1_rules.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def stored(*path):
    return json.loads(Path(*path).read_text())


@pytest.mark.parametrize("data", ["flat", "shared"])
def test_a_stopped_run_ends_on_the_same_images(data):
    resumed = detlab.train(resume=True, out=f"runs/{data}/stopped", device="cpu")
    whole = stored(f"runs/{data}/whole/metrics.json")
    assert (resumed.steps, resumed.batches) == (whole["steps"], whole["batches"])
    assert stored(resumed.folder, "ground_truth.json") == stored(f"runs/{data}/whole/ground_truth.json")


@pytest.mark.parametrize("weights", ["runs/flat/whole/last.safetensors", "alone.safetensors"])
def test_weights_are_scored_on_their_own_hold_out(weights):
    shutil.copy("runs/flat/whole/last.safetensors", "alone.safetensors")
    detlab.val(weights, "flat/data.yaml", out="scored")
    files = [image["file_name"] for image in stored("scored/ground_truth.json")["images"]]
    assert files == stored("runs/flat/whole/split.json")["val"]


@pytest.mark.parametrize("folder", ["flat", "copy"])
def test_resized_and_renamed_training_images_are_not_scored(folder):
    shutil.copytree("flat", "copy")
    for file in list(Path(folder).glob("*/train/*")):
        if file.suffix == ".jpg":
            Image.open(file).resize((96, 80)).save(file)
        file.rename(file.with_stem(f"x{file.stem}"))
    detlab.val("runs/flat/whole/last.safetensors", f"{folder}/data.yaml", out="scored")
    files = [image["file_name"].replace("/x", "/") for image in stored("scored/ground_truth.json")["images"]]
    assert files == stored("runs/flat/whole/split.json")["val"]


def test_a_runs_hold_out_is_found_after_its_files_were_renamed():
    new = {file: f"images/train/{Path(file).stem[::-1]}x.jpg" for file in stored("runs/flat/whole/split.json")["val"]}
    for file in list(Path("flat").glob("*/train/*")):
        file.rename(file.with_stem(f"{file.stem[::-1]}x"))
    detlab.val("runs/flat/whole/last.safetensors", "flat/data.yaml", out="scored")
    assert {image["file_name"] for image in stored("scored/ground_truth.json")["images"]} == set(new.values())


@pytest.mark.parametrize("weights", ["runs/flat/whole/last.safetensors", "alone.safetensors"])
def test_fine_tuning_holds_out_no_image_that_the_weights_were_trained_on(weights):
    shutil.copy("runs/flat/whole/last.safetensors", "alone.safetensors")
    detlab.train(weights=weights, data="flat/data.yaml", epochs=1, plots=False, out="tuned")
    assert set(stored("tuned/split.json")["val"]) <= set(stored("runs/flat/whole/split.json")["val"])


@pytest.mark.slow
def test_a_study_takes_a_seed_and_an_arm_on_its_own_split_and_then_notices_an_edit():
    before = [arm["runs"][0]["AP"] for arm in stored("study/summary.json")["arms"]]
    extended = detlab.ablate(out="study", acts=["silu", "bent", "relu"], seeds=2, jobs=1)
    assert [arm.runs[0].AP for arm in extended.arms[:2]] == before
    assert stored("study/runs/relu/seed1/ground_truth.json") == stored("study/runs/silu/seed0/ground_truth.json")
    assert [len(arm.runs) for arm in detlab.compare(sorted(Path("study/runs").glob("*/seed*"))).arms] == [2, 2, 2]
    Path("plugin.py").write_text(Path("plugin.py").read_text().replace("0.2", "0.3"))
    with pytest.raises(DetlabError, match="plug-in activation 'bent'"):
        detlab.ablate(out="study", seeds=3, jobs=1)

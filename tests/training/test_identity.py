"""A run is known by the content of its images, labels, model and plug-ins."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import detlab
from detlab.ablation import work
from detlab.cli.main import main
from detlab.data.demo import write_shapes
from detlab.models.activations import ACTIVATIONS
from detlab.models.code_digests import code_digest
from detlab.models.plugins import load_plugins
from detlab.utils.errors import DetlabError

PLUGIN = '''
import detlab, torch
from torch import nn

SLOPE, CALLS, GAINS = 0.2, [], {"out": 1.0}

def helper(x):
    return x.clamp(min=0)

@detlab.register_activation("bent")
def bent(x):
    """A docstring."""
    CALLS.append(1)
    return helper(x) + SLOPE * x

@detlab.register_activation("unused")
def unused(x):
    return x * 7

class Base(nn.Module):
    offset = 0.5

@detlab.register_block("Gain")
class Gain(Base):
    def __init__(self):
        super().__init__()

    def forward(self, x):
        return x * GAINS["out"] + self.offset
'''


@pytest.fixture
def own(tiny, tmp_path):
    """Options of a short run whose data and model the test may change."""
    home = tmp_path / "home"
    shutil.copytree(tiny["data"].parent, home / "data")
    model = shutil.copy(tiny["model"], home / "model.yaml")
    return tiny | {"data": home / "data/data.yaml", "model": str(model), "epochs": 1}


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("helper(x) +", "helper(x) -", "activation 'bent'"),
        ("min=0", "min=1", "activation 'bent'"),
        ("0.2", "0.3", "activation 'bent'"),
        ("1.0}", "2.0}", "block 'Gain'"),
        ("0.5", "0.6", "block 'Gain'"),
        ("x * 7", "x * 8", None),
        ('"""A docstring."""', '"""Another."""\n    # and a comment', None),
    ],
)
def test_resuming_refuses_an_edit_of_the_plugins_that_it_uses(own, tmp_path, old, new, named):
    (plugin := tmp_path / "mine.py").write_text(PLUGIN)
    load_plugins([plugin])
    edit(own["model"], "neck:\n", "neck:\n  - {block: Gain}\n")
    first = detlab.train(act="bent", out=tmp_path / "run", **own)
    edit(plugin, old, new)
    load_plugins([plugin])
    if named:
        with pytest.raises(DetlabError, match=rf"plug-in {named} \(.*mine.py\) changed"):
            detlab.train(resume=True, out=tmp_path / "run")
    else:
        assert detlab.train(resume=True, out=tmp_path / "run").metrics == first.metrics


def test_code_that_is_registered_in_python_counts_with_the_values_that_it_closes_over():
    from torch import nn

    def digest(definition):
        ACTIVATIONS._names.pop("mine", None)
        detlab.register_activation("mine")(definition)
        return code_digest(ACTIVATIONS["mine"])

    def scaled(gain):
        return lambda x: gain * x

    for make in scaled, nn.LeakyReLU:
        assert digest(make(0.1)) == digest(make(0.1)) != digest(make(0.2))


@pytest.mark.slow
def test_an_installed_plugin_counts_with_its_helper_modules(tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[detlab.plugins]\nmine = mine\n")
    (tmp_path / "mine.py").write_text("import detlab, maths\ndetlab.register_activation('m')(lambda x: maths.f(x))")
    script = (
        "from detlab.models import activations, code_digests, plugins\n"
        "plugins.load_plugins()\n"
        "print(code_digests.code_digest(activations.ACTIVATIONS['m']))"
    )
    digests = []
    for gain in (1, 1, 2):
        (tmp_path / "maths.py").write_text(f"def f(x): return x * {gain}")
        digests.append(subprocess.check_output([sys.executable, "-B", "-c", script], cwd=tmp_path))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.slow
def test_a_scripts_own_module_has_one_digest_in_the_workers_of_a_study(own, tmp_path):
    script = """
import detlab, json, sys, torch

class Scaled(torch.nn.Module):
    def forward(self, x):
        return 0.5 * x.relu()

detlab.register_activation("scaled")(Scaled())
print(len(detlab.ablate(acts=["silu", "scaled"], seeds=1, jobs=2, draws=20, **json.loads(sys.argv[1])).arms))
"""
    options = json.dumps(own | {"out": tmp_path / "study"}, default=str)
    assert subprocess.check_output([sys.executable, "-c", script, options]).split()[-1] == b"2"


def test_compare_goes_by_the_models_content_and_not_its_name(own, tmp_path):
    detlab.train(out=tmp_path / "a", **own)
    renamed = shutil.copy(own["model"], tmp_path / "renamed.yaml")
    detlab.train(out=tmp_path / "b", seed=1, **own | {"model": str(renamed)})
    edit(own["model"], "C2f, out: 32", "C2f, out: 16")
    for name, seed in (("c", 0), ("d", 1)):
        detlab.train(out=tmp_path / name, seed=seed, **own)
    arms = detlab.compare([tmp_path / name for name in "abcd"], draws=20).arms
    assert [len(arm.runs) for arm in arms] == [2, 2]
    assert all("network" in arm.name for arm in arms)


@pytest.mark.parametrize("split", ["train", "val"])
def test_one_pixel_of_a_bmp_is_a_change(own, tmp_path, split):
    file = own["data"].parent / f"images/{split}/00000.jpg"
    (image := Image.open(file).copy()).save(file, "BMP")
    detlab.train(out=tmp_path / "a", **own)
    image.putpixel((30, 30), (1, 2, 3))
    image.save(file, "BMP")
    with pytest.raises(DetlabError, match=f"{split} images or labels changed"):
        detlab.train(resume=True, out=tmp_path / "a")
    detlab.train(out=tmp_path / "b", seed=1, **own)
    if split == "val":
        with pytest.raises(DetlabError, match="same data"):
            detlab.compare([tmp_path / "a", tmp_path / "b"])


@pytest.mark.slow
@pytest.mark.parametrize("when", ["fit", "_plan"])
def test_a_study_refuses_images_that_change_while_it_runs(own, tmp_path, monkeypatch, when):
    file, step = own["data"].parent / "images/val/00000.jpg", getattr(work, when)
    original = file.read_bytes()

    def change(*arguments, **options):
        if (tmp_path / "study/runs/silu/seed0/diagnostics.json").exists():
            Image.open(file).rotate(180).save(file)
        return step(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(DetlabError, match=r"val images (or labels )?changed"):
        patch.setattr(work, when, change)
        detlab.ablate(acts=["silu", "relu"], seeds=1, jobs=1, draws=20, out=tmp_path / "study", **own)
    assert not (tmp_path / "study/runs/relu/seed0/metrics.json").exists()
    file.write_bytes(original)
    assert all(arm.AP is not None for arm in detlab.ablate(out=tmp_path / "study", jobs=1).arms)


@pytest.mark.slow
def test_a_study_counts_shared_images_and_continues_after_a_move(own, tmp_path):
    home = tmp_path / "home"
    for kind, suffix in (("images", "jpg"), ("labels", "txt")):
        shutil.copy(home / f"data/{kind}/val/00001.{suffix}", home / f"data/{kind}/train/copy.{suffix}")
    weights = detlab.train(out=home / "start", **own).weights
    detlab.ablate(acts=["silu", "relu"], seeds=1, jobs=1, draws=20, weights=weights, out=home / "study", **own)
    moved = home.rename(tmp_path / "moved")
    result = detlab.ablate(out=moved / "study", seeds=2, jobs=1)
    assert [len(arm.runs) for arm in result.arms] == [2, 2]
    assert json.loads((moved / "study/summary.json").read_text())["data_counts"]["shared_images_left_out"] == 1
    assert "shared images left out" in result.report.read_text()


def test_a_run_continues_after_a_move_with_its_data_and_weights(own, tmp_path):
    home = tmp_path / "home"
    first = detlab.train(out=home / "run", weights=detlab.train(out=home / "start", **own).weights, **own)
    (home / "run/metrics.json").unlink()
    assert detlab.train(resume=True, out=home.rename(tmp_path / "moved") / "run").metrics == first.metrics


def test_a_damaged_resume_state_names_a_command_that_goes_on(own, tmp_path):
    detlab.train(out=tmp_path / "run", **own)
    (tmp_path / "run/metrics.json").unlink()
    (tmp_path / "run/resume.safetensors").write_bytes(b"damaged")
    with pytest.raises(DetlabError, match=r"last\.safetensors") as refusal:
        detlab.train(resume=True, out=tmp_path / "run")
    command = str(refusal.value).partition(": detlab ")[2].splitlines()[0]
    assert not main([*shlex.split(command), f"--out={tmp_path / 'next'}"])
    assert (tmp_path / "next/metrics.json").is_file()


@pytest.mark.slow
def test_val_on_a_flat_folder_scores_all_that_the_weights_were_not_trained_on(own, tmp_path):
    def flat(name, seed):
        write_shapes(tmp_path / name, train=20, val=0, size=64, seed=seed).unlink()
        for kind in ("images", "labels"):
            (tmp_path / name / kind / "val").rmdir()
        return tmp_path / name

    def scored(weights, data, out):
        detlab.val(weights, data, out=tmp_path / out)
        images = json.loads((tmp_path / out / "ground_truth.json").read_text())["images"]
        return {(data / image["file_name"]).read_bytes() for image in images}

    old, new = flat("old", 1), flat("new", 2)
    run = detlab.train(out=tmp_path / "run", **own | {"data": old})
    held = {(old / file).read_bytes() for file in json.loads((run.folder / "split.json").read_text())["val"]}
    weights = shutil.copy(run.weights, tmp_path / "copied.safetensors")
    photos = scored(weights, new, "a")
    assert len(photos) == 20
    assert detlab.val(data=old, detections=run.folder / "predictions.json").metrics == run.metrics

    for file in list(old.glob("*/train/*")):
        file.rename(file.with_stem(file.stem[::-1] + "x"))
    shutil.copytree(new, old, dirs_exist_ok=True)
    assert scored(weights, old, "b") == held | photos
    again = shutil.copytree(old, tmp_path / "again")
    for file in again.glob("images/train/*"):
        Image.open(file).resize((96, 80)).save(file)
    assert detlab.val(weights, again).data_counts["trained_images_left_out"] == 20 - len(held)
    further = detlab.train(out=tmp_path / "further", weights=weights, **own | {"data": again})
    files = json.loads((further.folder / "split.json").read_text())["val"]
    assert {(old / file).read_bytes() for file in files} <= held | photos
    tuned = detlab.train(out=tmp_path / "tuned", weights=weights, **own)
    assert detlab.val(tuned.weights, old).data_counts["trained_images_left_out"] == 20 - len(held)

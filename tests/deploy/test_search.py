import itertools
import json
import os
import shutil
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import detlab
from detlab.cli.main import main
from detlab.deploy.alignment import align
from detlab.deploy.distillation import Distillation
from detlab.mixes.front import predicted_front
from detlab.mixes.layers import LayerChange, Mixer
from detlab.models.detector import Detector
from detlab.models.transfer import transfer
from detlab.utils.errors import DetlabError, StoppedError


@pytest.fixture
def options(trained, shapes, monkeypatch):
    """A search for a board on which each SiLU takes a millisecond."""
    onnx = pytest.importorskip("onnx")
    monkeypatch.setattr("detlab.deploy.targets.TARGETS", {})
    monkeypatch.setattr("detlab.mixes.search.FRONT_SHARES", (1.0,))
    detlab.register_target("board")(lambda path: 20 + sum(n.op_type == "Sigmoid" for n in onnx.load(path).graph.node))
    quick = {"steps": 6, "device": "cpu", "amp": "off", "threads": 1}
    return {"weights": trained, "data": shapes, "acts": ["relu"], "target": "board"} | quick


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(-2, 9)), min_size=6, max_size=6))
def test_no_mix_beats_the_predicted_front(figures):
    changes = [LayerChange(i // 2, "ab"[i % 2], error, saving / 100) for i, (error, saving) in enumerate(figures)]
    front = predicted_front(changes)
    for mix in itertools.product(*([None, *changes[i : i + 2]] for i in (0, 2, 4))):
        saving, error = (sum(getattr(change, key) for change in mix if change) for key in ("saving", "error"))
        assert any(point.saving > saving - 1e-9 and point.error <= error for point in front)


def test_skipping_the_earlier_layers_changes_nothing(trained):
    original, images = detlab.load(trained), torch.rand(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    mixed, error = Mixer(original, images).aligned({3: "relu"})
    whole = Detector(mixed.spec).eval()
    transfer(original, whole)
    align(whole, original, images)
    assert mixed.site_activations() == whole.site_activations() != original.site_activations()
    torch.testing.assert_close(mixed.state_dict(), whole.state_dict(), atol=1e-3, rtol=1e-3)
    assert error > 0


@pytest.mark.slow
def test_a_search_that_asks_too_much_and_is_stopped_goes_on_to_a_mix(options, tmp_path, monkeypatch, capsys):
    with pytest.raises(DetlabError, match=r"No mix is 9× faster.*relu, gives 1\.\d\d×"):
        detlab.search(**options, speedup=9, out=tmp_path)
    call = Distillation.__call__
    with monkeypatch.context() as patch, pytest.raises(StoppedError, match="detlab search --resume"):
        patch.setattr(Distillation, "__call__", lambda *given: os.kill(os.getpid(), signal.SIGTERM) or call(*given))
        detlab.search(speedup=1.1, out=tmp_path)
    with pytest.raises(DetlabError, match=r"speedup was 1\.1 and is now 1\.2"):
        detlab.search(speedup=1.2, out=tmp_path)

    assert main(["search", "--resume", f"--out={tmp_path}", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    model, original = detlab.load(result["weights"]), detlab.load(options["weights"])
    assert model.site_activations() == Detector(original.spec.changed(act=result["act"])).site_activations()
    before, after = (list(each.site_activations().values()).count("silu") for each in (original, model))
    assert result["speedup"] == pytest.approx((21 + before) / (21 + after))  # the scores have a sigmoid too
    assert result["speedup"] >= 1.1 and result["met"]
    assert result["metrics"] == detlab.val(result["weights"], options["data"]).metrics
    (relu,) = result["uniform"]
    assert any(mix["speedup"] >= relu["speedup"] and mix["AP"] >= relu["AP"] for mix in result["front"])
    chosen_on = json.loads((tmp_path / "trials/1/ground_truth.json").read_text())["images"]
    assert all("train" in image["file_name"] for image in chosen_on)
    assert (tmp_path / "report.html").read_text().count("<img") == 2
    assert main(["search", f"--out={tmp_path}"]) == 0
    assert "meets --speedup 1.1" in capsys.readouterr().out


@pytest.mark.slow
def test_a_loose_limit_on_the_loss_gives_the_fastest_mix_even_with_no_labels_or_time(options, shapes, tmp_path):
    photos = shutil.copytree(shapes.parent / "images/train", tmp_path / "photos")
    changes = {"data": photos, "steps": None, "time": "1s"}
    result = detlab.search(**options | changes, max_loss=0.999, out=tmp_path / "run")
    assert (result.act, result.labelled) == ("relu", False)
    assert "agreement" in result.conclusion


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"speedup": None}, "either --speedup or --max-loss"),
        ({"max_loss": 0.01}, "either --speedup or --max-loss"),
        ({"speedup": 0.8}, "speedup"),
        ({"acts": ["silu"]}, "already has silu"),
        ({"acts": ["rellu"]}, "Unknown activation"),
        ({"act": "relu"}, "as --acts"),
        ({"target": "bored"}, "Unknown target"),
    ],
)
def test_mistakes_write_nothing(mistake, message, options, tmp_path):
    with pytest.raises(DetlabError, match=message):
        detlab.search(**options | {"speedup": 1.1} | mistake, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_another_runs_folder_is_left_alone(options, trained):
    with pytest.raises(DetlabError, match="never overwritten"):
        detlab.search(**options, speedup=1.1, out=trained.parent)

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import detlab
from detlab.models.catalogue import build_model
from detlab.models.transfer import transfer
from detlab.models.weights import load_weights, save_weights
from detlab.utils.errors import DetlabError

STORED = Path(__file__).parent / "stored"


def test_a_file_keeps_weights_activations_and_names(small, write_model, settle, tmp_path):
    model = build_model(write_model(small), act="leaky_relu(0.3),stem=frelu,head=acon_c", seed=1)
    model.class_names, model.imgsz = ("no", "1.10", "猫"), 96
    images = settle(model, side=16)
    save_weights(tmp_path / "w.safetensors", model)
    loaded = load_weights(tmp_path / "w.safetensors")
    assert (loaded.site_activations(), loaded.class_names) == (model.site_activations(), model.class_names)
    assert loaded.imgsz == 96
    torch.testing.assert_close(loaded.decode(loaded(images)), model.decode(model(images)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["anchor_free", "anchor_based"])
def test_stored_weights_give_their_stored_outputs(name):
    """Users' files depend on this. If it fails, mend the code; `stored/generate.py` is for adding a file."""
    model, expected = load_weights(STORED / f"{name}.safetensors"), load_file(STORED / f"{name}.outputs.safetensors")
    outputs = model.decode(model(expected["images"]))
    torch.testing.assert_close(outputs, (expected["boxes"], expected["scores"]), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops"), "damaged"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "another program"),
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (Path.unlink, "no such file"),
    ],
)
def test_bad_files_are_refused(damage, message, small, write_model, tmp_path):
    save_weights(path := tmp_path / "w.safetensors", build_model(write_model(small)))
    damage(path)
    with pytest.raises(DetlabError, match=rf"w\.safetensors: .*{message}"):
        load_weights(path)


@pytest.fixture(params=[{"bins": 4, "end_to_end": True}, {"block": "AnchorDetect", "anchors": 2}])
def named(request, small, write_model):
    """Builds the small model for some class names, with each kind of head."""
    small["head"] = {"block": "Detect", "from": ["fine", "coarse"]} | request.param

    def build(names, seed=0):
        model = build_model(write_model(small), nc=len(names), seed=seed).eval()
        model.class_names = tuple(names)
        return model

    return build


@pytest.mark.parametrize("names", ["abc", "cab", "Cb", "xyz", "bxaz"])
def test_classes_are_matched_by_name_and_the_rest_are_reset(names, named, settle):
    source, target = named("abc", seed=1), named(names)
    images = settle(source, side=16)
    reset = transfer(source, target)
    (old_boxes, old), (boxes, scores) = (model.decode(model(images)) for model in (source, target))

    torch.testing.assert_close(boxes, old_boxes)
    for index, name in enumerate(names.lower()):
        equal = [torch.allclose(scores[..., index], old[..., other], atol=0) for other in range(3)]
        assert equal == [name == other for other in "abc"]
    outputs = {name for name, module in target.named_modules() if module in target.head.class_rows()}
    assert {name.rpartition(".")[0] for name in reset} == (outputs if "x" in names else set())


@pytest.mark.parametrize(("before", "after", "order"), [("aAb", "Aba", [1, 2, 0]), ("aab", "aab", [0, 1, 2])])
def test_classes_with_alike_names_keep_their_own_outputs(before, after, order, named, settle):
    source, target = named(before, seed=1), named(after)
    images = settle(source, side=16)
    assert transfer(source, target) == []
    old, new = (model.decode(model(images))[1] for model in (source, target))
    torch.testing.assert_close(new, old[..., order], rtol=1e-5, atol=0)


def test_a_class_branch_of_another_width_is_reset(small, write_model):
    source, target = (build_model(write_model(small), nc=classes, seed=classes) for classes in (80, 2))
    reset = transfer(source, target)
    assert reset
    assert all(name.startswith("model.3.cv3.") for name in reset)
    assert torch.equal(source.model[0].conv.weight, target.model[0].conv.weight)


def test_only_sites_with_another_activation_are_reset(small, write_model):
    source, target = (build_model(write_model(small), act=act) for act in ("prelu", "prelu,stem=acon_c,neck=relu"))
    assert transfer(source, target) == [f"model.0.act.function.{name}" for name in ("p1", "p2", "beta")]


def test_another_network_gets_what_fits(small, write_model, warned):
    source = build_model(write_model(small), seed=1)
    small["backbone"][0]["out"] = 16
    target = build_model(write_model(small))
    reset, given = transfer(source, target), source.state_dict()
    assert {name.rpartition(".")[0] for name in reset} == {"model.0.conv", "model.0.bn", "model.1.cv1.conv"}
    assert all(torch.equal(tensor, given[name]) for name, tensor in target.state_dict().items() if name not in reset)
    assert "holds another network" in warned[0]


def test_layers_and_levels_are_found_after_an_inserted_one(small, write_model):
    source = build_model(write_model(small), seed=1)
    small["backbone"].insert(1, {"block": "C3", "out": 8})
    small["neck"].append({"block": "Conv", "out": 24, "kernel": 3, "stride": 2})
    small["head"] |= {"from": ["coarse", "previous"], "class_width": 8}
    target = build_model(write_model(small))
    reset = transfer(source, target)
    assert all(name.startswith(("model.1.", "model.4.", "model.5.cv2.1.", "model.5.cv3.1.")) for name in reset)
    torch.testing.assert_close(target.model[2].state_dict(), source.model[1].state_dict())
    torch.testing.assert_close(target.head.cv3[0].state_dict(), source.head.cv3[1].state_dict())


@pytest.mark.parametrize("channels", [(3, 1), (1, 3)])
def test_grey_and_colour_models_start_from_each_other(channels, small, write_model, settle):
    source, target = (build_model(write_model(small | {"channels": count}), seed=count).eval() for count in channels)
    grey = settle(source, side=16)[:, :1].expand(-1, 3, -1, -1)
    assert transfer(source, target) == []
    torch.testing.assert_close(target.decode(target(grey)), source.decode(source(grey)), rtol=1e-4, atol=1e-4)


def test_weights_of_which_next_to_nothing_fits_are_refused(small, write_model):
    other = {"backbone": [{"block": "Conv", "out": 64, "kernel": 5}], "head": {"block": "AnchorDetect"}}
    with pytest.raises(DetlabError, match=r"do not fit .*only 0 of its"):
        transfer(build_model(write_model(small)), build_model(write_model(other)))


@pytest.mark.slow
def test_a_grey_model_trains_predicts_and_exports(tiny, shapes, write_model, tmp_path):
    file = write_model("channels: 1\n" + Path(tiny["model"]).read_text())
    result = detlab.train(**tiny | {"model": str(file)}, out=tmp_path / "run")
    assert detlab.load(result.weights).model[0].conv.in_channels == 1
    exported = detlab.export(result.weights, tmp_path / "grey.onnx").path
    image = next((shapes.parent / "images/val").iterdir())
    ours, theirs = (
        detlab.Predictor(weights, conf=0.001, device="cpu", amp="off")(image)[0]
        for weights in (result.weights, exported)
    )
    assert len(ours.scores)
    assert ours.scores[:5] == pytest.approx(theirs.scores[:5], rel=1e-3)

import json
import math
import sys

import pytest
import torch

import detlab
from detlab.cli.main import main
from detlab.models.curves import curve
from detlab.models.plugins import load_plugins, loaded_plugin_files
from detlab.models.sites import parse_activation
from detlab.models.summary import summarise
from detlab.models.transfer import transfer
from detlab.models.weights import load_weights, save_weights
from detlab.utils.errors import DetlabError

PLUGIN = '''
from __future__ import annotations

import torch
from torch import nn

import detlab


@detlab.register_activation("powered")
def powered(x, power: float = 2.0):
    """max(x, 0) to a power"""
    return x.relu() ** power


@detlab.register_activation("snake")
class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(channels, 1, 1) + 0.5)

    def forward(self, x):
        return x + torch.sin(self.alpha * x) ** 2 / self.alpha


@detlab.register_block("Patchify")
def patchify(channels, out: int, stride: int = 2, *, activation):
    return nn.Sequential(nn.Conv2d(channels, out, stride, stride), activation(out))
'''


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path / "mine.py"


def test_own_activations_and_blocks_learn_save_and_reload(plugin, small, write_model, tmp_path):
    load_plugins([plugin, plugin])
    load_plugins([plugin])
    assert loaded_plugin_files() == [plugin.resolve()]
    assert [path.name for path in tmp_path.iterdir()] == ["mine.py"]

    small["backbone"][0] = {"block": "Patchify", "out": 8, "stride": 4}
    small["scales"] = {"only": {"width": 2}}
    model, images = detlab.build_model(write_model(small), act="snake,neck=powered(1.5)"), torch.rand(2, 3, 16, 16)
    assert (model.features[0].channels, model.head.strides) == (16, (4, 8))
    model.decode(model(images))[0].sum().backward()
    assert model.get_parameter("model.0.1.function.alpha").grad.abs().sum() > 0

    save_weights(tmp_path / "w.safetensors", model.eval())
    loaded = load_weights(tmp_path / "w.safetensors")
    assert loaded.site_activations()["model.2.act"] == "powered(power=1.5)"
    torch.testing.assert_close(loaded.decode(loaded(images)), model.decode(model(images)))


def test_an_own_activation_trains_and_scores_the_same_when_reloaded(plugin, tiny, tmp_path):
    load_plugins([plugin])
    result = detlab.train(**tiny, act="snake", out=tmp_path / "run")
    start, trained = detlab.build_model(tiny["model"], act="snake"), detlab.load(result.weights)
    assert not torch.equal(*(model.get_parameter("model.0.act.function.alpha") for model in (start, trained)))
    assert detlab.val(weights=result.weights, data=tiny["data"], device="cpu").metrics == result.metrics


HEAD = """
from torch import nn

import detlab
from detlab.models.heads.base import Head, cell_centres, per_cell
from detlab.models.heads.predictions import Predictions, decode_boxes
from detlab.models.losses.anchor_free import AnchorFreeLoss


@detlab.register_block("Coupled")
class Coupled(Head):
    def __init__(self, inputs, classes, bins: int = 8, *, activation):
        super().__init__(inputs, classes)
        self.bins = bins
        self.levels = nn.ModuleList(
            nn.Sequential(nn.Conv2d(x.channels, 32, 3, padding=1), activation(32), nn.Conv2d(32, 4 * bins + classes, 1))
            for x in inputs
        )

    def forward(self, features):
        boxes, scores = per_cell(self.levels, features).split([4 * self.bins, self.classes], dim=-1)
        return Predictions(boxes.unflatten(-1, (4, -1)), scores, *cell_centres(features, self.strides))

    def decode(self, found):
        return decode_boxes(found.box_logits, found.centres, found.strides), found.class_logits.float().sigmoid()

    def loss(self, settings):
        return AnchorFreeLoss(self.strides, self.bins, settings)
"""


def test_an_own_head_trains_reloads_and_is_part_of_the_runs_identity(plugin, tiny, write_model, tmp_path):
    plugin.write_text(HEAD)
    load_plugins([plugin])
    rows = {"backbone": [[-1, 1, "Conv", [16, 7, 8]]], "head": [[[0], 1, "Coupled", ["nc", 4]]]}
    options = tiny | {"model": str(write_model(rows)), "act": "head=relu", "out": tmp_path / "run"}
    result = detlab.train(**options)
    trained = detlab.load(result.weights)
    start = detlab.build_model(options["model"], nc=trained.spec.classes)
    assert (trained.head.bins, trained.site_activations()["model.1.levels.0.1"]) == (4, "relu")
    assert not torch.equal(*(model.head.levels[0][2].weight for model in (start, trained)))
    assert detlab.val(weights=result.weights, data=tiny["data"], device="cpu").metrics == result.metrics
    other_classes = detlab.build_model(options["model"], nc=9)
    assert transfer(trained, other_classes) == ["model.1.levels.0.2.weight", "model.1.levels.0.2.bias"]

    plugin.write_text(HEAD.replace(".sigmoid()", ".sigmoid().square()"))
    load_plugins([plugin])
    with pytest.raises(DetlabError, match=r"block 'Coupled'.* changed"):
        detlab.train(**options, resume=True)


@pytest.mark.parametrize("name", ["RepConv", "C3x"])
def test_a_plugin_keeps_a_name_that_detlab_has_since_learnt(name, write_model):
    detlab.register_block(name)(lambda channels, out: torch.nn.Conv2d(channels, out, 1))
    detlab.register_activation("selu")(torch.nn.Tanh)
    rows = {"backbone": [[-1, 1, name, [8]]], "head": [[[0], 1, "Detect", ["nc"]]], "activation": "nn.SELU()"}
    model = detlab.build_model(write_model(rows))
    assert type(model.model[0]) is torch.nn.Conv2d
    assert set(model.site_activations().values()) == {"selu"}


def test_weights_name_the_plugin_that_they_need(small, write_model, tmp_path):
    from detlab.models.activations import ACTIVATIONS

    detlab.register_activation("soft_sign")(torch.nn.Softsign)
    save_weights(tmp_path / "w.safetensors", detlab.build_model(write_model(small), act="soft_sign"))
    del ACTIVATIONS._names["softsign"]
    with pytest.raises(DetlabError, match=r"w\.safetensors: Unknown activation 'soft_sign'.*--plugin"):
        load_weights(tmp_path / "w.safetensors")


def test_own_blocks_work_in_a_foreign_file(plugin, write_model, capsys):
    file = write_model(
        {"width_multiple": 0.5, "backbone": [[-1, 1, "Patchify", [32, 4]]], "head": [[[0], 1, "Detect", ["nc"]]]}
    )
    assert main(["model", str(file), "--plugin", str(plugin), "--act", "snake", "--imgsz", "64", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["layers"][0]["shape"], printed["sites"]) == ([16, 16, 16], {"snake": 5})


def test_installed_packages_are_found_by_entry_point(plugin, tmp_path, monkeypatch, capsys):
    (info := tmp_path / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[detlab.plugins]\nmine = mine\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["activations"]) == 0
    del sys.modules["mine"]
    assert "max(x, 0) to a power" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x = 1\n1 / 0", "line 2: the plug-in failed: ZeroDivisionError"),
        ("def", "SyntaxError"),
        ("import detlab\ndetlab.register_activation('ReLU')(lambda x: x)", "'ReLU' is taken"),
        ("import detlab\n@detlab.register_activation\ndef f(x): return x", "line 2.*Give the activation a name"),
        ("import detlab\n@detlab.register_block\ndef f(): pass", "line 2.*Give the block a name"),
        ("import detlab\n@detlab.register_block('F')\ndef f(out: 'Nope'): pass", "line 2.*NameError"),
        (None, "no such Python file"),
    ],
)
def test_a_broken_plugin_is_named(content, message, tmp_path):
    if content:
        (tmp_path / "broken.py").write_text(content)
    with pytest.raises(DetlabError, match=rf"broken\.py.*{message}"):
        load_plugins([tmp_path / "broken.py"])


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (lambda channels: torch.nn.Conv2d(channels, 99, 1), "it gives 99 channels"),
        (lambda channels: torch.nn.Conv(channels), "AttributeError"),
        (lambda: None, "it must give an nn.Module, not NoneType"),
        (lambda: torch.nn.MaxPool2d(1, return_indices=True), "it gives a tuple, not a tensor"),
    ],
)
def test_a_faulty_block_is_named(block, message, small, write_model):
    detlab.register_block("Mine")(block)
    small["neck"].insert(0, {"block": "Mine"})
    with pytest.raises(DetlabError, match=rf"layer 2 \(Mine\): {message}"):
        detlab.build_model(write_model(small))


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.gain = torch.nn.SiLU(), torch.ones(1)

    def fuse(self, first, second):
        return first * self.gain + second

    def forward(self, x):
        return self.fuse(self.act(x), x.relu())


@pytest.fixture
def mixed(small, write_model, warned):
    detlab.register_block("Mixer")(Mixer)
    small["neck"].insert(0, {"block": "Mixer"})
    return detlab.build_model(write_model(small), act="mish").eval()


def test_activations_outside_sites_get_a_warning(mixed, warned):
    assert len(warned) == 1
    assert "layer 2 (Mixer): its code runs relu, silu, which --act cannot change" in warned[0]


def test_a_blocks_own_method_called_fuse_is_left_alone(mixed):
    images = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(mixed.decode(mixed.fused()(images)), mixed.decode(mixed(images)))


def test_a_tensor_that_cannot_follow_the_model_is_explained(mixed):
    with pytest.raises(DetlabError, match="parameters or buffers"):
        summarise(mixed)


def sloped(slope: float):
    return torch.nn.LeakyReLU(slope)


def clipped(x, bounds: tuple[float, float] = (0, 1), floor=-math.inf):
    return x.clamp(*bounds).clamp(min=floor)


def masked(x):
    x[x < 0] *= 0.5
    return x


@pytest.mark.parametrize(
    ("definition", "arguments", "values", "slopes"),
    [
        (torch.abs, "", [2, 3], [-1, 1]),
        (torch.nn.Hardtanh(-5, 1), "", [-2, 1], [1, 0]),
        (sloped, "(0.25)", [-0.5, 3], [0.25, 1]),
        (clipped, "((-1, 4))", [-1, 3], [0, 1]),
        (masked, "", [-1, 3], [0.5, 1]),
        (lambda x: (x > 0).to(x.dtype), "", [0, 1], [0, 0]),
    ],
)
def test_every_form_of_activation_is_drawn_counted_and_reloaded(
    definition, arguments, values, slopes, small, write_model, tmp_path
):
    detlab.register_activation("mine")(definition)
    drawn = curve(parse_activation(f"mine{arguments}"), torch.tensor([-2.0, 3.0]))
    assert [line.tolist() for line in drawn] == [values, slopes]
    model = detlab.build_model(write_model(small), act=f"mine{arguments}, stem=relu")
    assert summarise(model, 8).sites == {"mine": 13, "relu": 1}
    save_weights(tmp_path / "w.safetensors", model)
    assert load_weights(tmp_path / "w.safetensors").site_activations() == model.site_activations()


def with_a_tensor(x, scale: torch.Tensor):
    return x * scale


@pytest.mark.parametrize(
    ("definition", "arguments", "message"),
    [
        (lambda x: torch.nope(x), "", "mine fails .*AttributeError"),
        (lambda x: None, "", "a tensor of its input's shape"),
        (lambda x: x.mean(1, keepdim=True), "", "a tensor of its input's shape"),
        (lambda channels: None, "", "must give an nn.Module"),
        (lambda x, scale=1.0: scale * x, "(wide)", "scale is 'wide'"),
        (with_a_tensor, "(1)", "scale cannot be set from text"),
    ],
)
def test_a_faulty_activation_is_named(definition, arguments, message, small, write_model):
    detlab.register_activation("mine")(definition)
    with pytest.raises(DetlabError, match=message):
        detlab.build_model(write_model(small), act=f"mine{arguments}")

import copy
import csv
import shutil
from pathlib import Path

import pytest
import torch
import yaml

import detlab
from detlab.cfg.loader import load_settings
from detlab.models.blocks.conv import Conv
from detlab.models.heads.anchor_free import Detect
from detlab.models.heads.base import Head
from detlab.training.plan import make_plan


@pytest.fixture(scope="module")
def pretrained(tiny, tmp_path_factory):
    """Weights of 40 classes, whose class branch is wider than that of a new model with 3."""
    folder = tmp_path_factory.mktemp("pretrained")
    shutil.copytree(tiny["data"].parent, folder / "data")
    names = ["disc", *(f"other{index}" for index in range(39))]
    (folder / "data/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}\n")
    return detlab.train(**tiny | {"data": folder / "data/data.yaml"}, out=folder / "run").weights


@pytest.fixture
def tuning(tiny, pretrained):
    return {key: value for key, value in tiny.items() if key != "model"} | {"weights": pretrained}


@pytest.mark.parametrize("names_model", [False, True])
def test_the_class_branch_is_kept_and_new_classes_start_from_the_priors(tiny, tuning, pretrained, names_model):
    source, new = detlab.load(pretrained), make_plan(load_settings(tiny)).model
    model = make_plan(load_settings(tuning | ({"model": tiny["model"]} if names_model else {}))).model
    for name, tensor in model.state_dict().items():
        if ".cv3." in name and name.endswith((".2.weight", ".2.bias")):
            assert torch.equal(tensor[0], source.state_dict()[name][0])
            assert name.endswith("weight") or torch.equal(tensor[1:], new.state_dict()[name][1:])
        else:
            assert torch.equal(tensor, source.state_dict()[name]), name


def test_pretrained_layers_keep_their_statistics_and_move_less(tuning, pretrained, tmp_path):
    def changes(**options):
        after = detlab.load(detlab.train(**tuning, **options, out=tmp_path / str(len(options))).weights).state_dict()
        before = detlab.load(pretrained).state_dict()
        names = "model.3.cv1.conv.weight", "model.3.cv1.bn.running_var", "model.5.cv2.0.0.bn.running_var"
        return [float((after[name] - before[name]).norm()) for name in (*names, "model.5.cv3.0.0.bn.running_var")]

    (weights, body, boxes, classes), alike = changes(lr=0.01), changes(lr=0.01, pretrained_lr=1, freeze_bn=False)
    assert 0.2 < weights / alike[0] < 0.4
    assert body == boxes == 0 < min(classes, *alike[1:])


def test_short_filters_take_a_lower_rate(tuning, pretrained, tmp_path):
    def rate(scale):
        model = detlab.load(pretrained)
        for block in (each for each in model.modules() if isinstance(each, Conv)):  # which computes as before
            block.conv.weight.data *= scale
            block.bn.running_mean *= scale
            block.bn.running_var *= scale**2
            block.bn.weight.data *= ((block.bn.running_var + 1e-3) / (block.bn.running_var + 1e-3 * scale**2)).sqrt()
        weights = detlab.save(model, tmp_path / f"{scale}.safetensors")
        return make_plan(load_settings(tuning | {"weights": weights})).settings.pretrained_lr

    assert rate(8) == rate(1) == 0.3
    assert rate(0.25) == pytest.approx(rate(0.5) / 2, rel=0.01)


@pytest.mark.parametrize("cause", ["untrained", "activation", "recipe"])
def test_all_layers_learn_alike_where_there_is_nothing_to_protect(tiny, tuning, tmp_path, cause):
    untrained = detlab.save(detlab.build_model(tiny["model"]), tmp_path / "new.safetensors")
    options = {"untrained": {"weights": untrained}, "activation": {"act": "relu"}, "recipe": {"recipe": "reference"}}
    settings = make_plan(load_settings(tuning | options[cause])).settings
    assert (settings.pretrained_lr, settings.freeze_bn) == (1, False)


def test_layers_behind_a_new_one_are_not_taken_for_pretrained(tiny, tuning, tmp_path):
    document = yaml.safe_load(Path(tiny["model"]).read_text())
    document["backbone"][3]["repeats"] = 2
    (tmp_path / "deeper.yaml").write_text(yaml.safe_dump(document))
    model = make_plan(load_settings(tuning | {"model": tmp_path / "deeper.yaml"})).model
    assert (model.pretrained_layers, model.pretrained_box_branches) == ({0, 1, 2}, set())


@pytest.mark.parametrize(
    ("head", "kept"),
    [({"end_to_end": True}, {"cv2"}), ({"class_width": 48}, {"cv2"}), ({"box_width": 48}, set())],
    ids=str,
)
def test_a_box_branch_keeps_its_statistics_if_it_got_all_its_weights(tiny, tuning, tmp_path, head, kept):
    document, other = yaml.safe_load(Path(tiny["model"]).read_text()), tmp_path / "other.yaml"
    other.write_text(yaml.safe_dump(document | {"head": document["head"] | head}))
    assert make_plan(load_settings(tuning | {"model": other})).model.pretrained_box_branches == kept


def test_one_pruned_layer_does_not_set_the_rate(tuning, pretrained, tmp_path):
    model = detlab.load(pretrained)
    model.get_parameter("model.3.m.0.cv2.conv.weight").data *= 1e-4
    weights = detlab.save(model, tmp_path / "pruned.safetensors")
    assert 0.2 < make_plan(load_settings(tuning | {"weights": weights})).settings.pretrained_lr <= 0.3


def test_layers_that_never_saw_data_are_not_taken_for_pretrained(tiny, tuning, pretrained, tmp_path):
    model = detlab.build_model(tiny["model"])
    model.model[:4].load_state_dict(detlab.load(pretrained).model[:4].state_dict())
    plan = make_plan(load_settings(tuning | {"weights": detlab.save(model, tmp_path / "backbone.safetensors")}))
    assert (plan.model.pretrained_layers, plan.settings.freeze_bn) == ({0, 1, 2, 3}, True)


def with_head(tiny, path, block, levels=("fine", "coarse"), **arguments):
    document = yaml.safe_load(Path(tiny["model"]).read_text())
    path.write_text(yaml.safe_dump(document | {"head": {"block": block, "from": list(levels), **arguments}}))
    return tiny | {"model": path}


@pytest.mark.parametrize(
    "change", [{}, {"levels": [1, 3, 4]}, {"levels": [1, 3]}, {"anchors": [[[9, 20]] * 3, [[30, 20]] * 3]}], ids=str
)
def test_only_a_head_of_the_same_design_takes_the_anchors_of_the_weights(tiny, tmp_path, change):
    source = detlab.build_model(with_head(tiny, tmp_path / "old.yaml", "AnchorDetect")["model"])
    options = with_head(tiny, tmp_path / "new.yaml", "AnchorDetect", **change)
    tuned = make_plan(load_settings(options | {"weights": detlab.save(source, tmp_path / "old.safetensors")})).model
    wanted = make_plan(load_settings(options)).model if change else source
    assert torch.equal(tuned.head.anchors, wanted.head.anchors)


def test_a_plugin_head_keeps_the_class_branch_if_it_takes_its_width(tiny, tuning, tmp_path):
    detlab.register_block("Open")(type("Open", (Detect,), {}))

    @detlab.register_block("Closed")
    class Closed(Detect):
        def __init__(self, inputs, classes, *, activation):
            super().__init__(inputs, classes, activation=activation)

    wide = detlab.build_model(with_head(tiny, tmp_path / "closed.yaml", "Closed")["model"], nc=40)
    closed = tuning | {"weights": detlab.save(wide, tmp_path / "closed.safetensors")}
    opened = tuning | with_head(tiny, tmp_path / "open.yaml", "Open")
    assert [make_plan(load_settings(each)).model.head.class_width for each in (opened, closed)] == [40, 32]


def test_the_validation_loss_is_that_which_a_plugin_head_trains_with(tiny, tmp_path):
    @detlab.register_block("Auxiliary")
    class Auxiliary(Detect):
        loss = Head.loss

        def forward(self, features):
            found = super().forward(features)
            return {"extra": found.class_logits} if self.training else found

    detlab.register_loss("seven")(lambda predictions: 7 + 0 * predictions["extra"].sum())
    options = with_head(tiny, tmp_path / "model.yaml", "Auxiliary") | {"epochs": 1, "set": {"loss.whole_loss": "seven"}}
    detlab.train(**options, out=tmp_path / "run")
    (row,) = csv.DictReader((tmp_path / "run/metrics.csv").read_text().splitlines())
    assert float(row["validation_loss"]) == pytest.approx(7)


@pytest.mark.slow
def test_a_swap_runs_on_data_with_more_classes_than_its_weights(tiny, tmp_path):
    model = detlab.build_model(tiny["model"], nc=1)
    model.class_names = ("disc",)
    weights = detlab.save(model, tmp_path / "one.safetensors")
    assert (
        detlab.swap(weights=weights, act="relu", data=tiny["data"], steps=1, imgsz=64, out=tmp_path / "run").steps == 1
    )


def test_folding_fixed_statistics_changes_no_gradient(pretrained):
    plain = detlab.load(pretrained).model[1].requires_grad_()
    folded, images = copy.deepcopy(plain).train(), torch.randn(2, 16, 8, 8, generator=torch.Generator().manual_seed(0))
    folded.bn.eval()
    gradients = [torch.autograd.grad(each(images).square().sum(), [*each.parameters()]) for each in (plain, folded)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_a_model_in_memory_stands_for_its_file(tuning, pretrained, tmp_path, monkeypatch):
    monkeypatch.setenv("DETLAB_CACHE", str(tmp_path / "cache"))
    from_file = detlab.train(**tuning, out=tmp_path / "file")
    from_memory = detlab.train(**tuning | {"weights": detlab.load(pretrained)}, out=tmp_path / "memory")
    assert from_memory.weights.read_bytes() == from_file.weights.read_bytes()
    assert detlab.train(resume=True, out=tmp_path / "memory").metrics == from_file.metrics

    model, images = detlab.load(from_file.weights), tuning["data"].parent / "images/val"
    assert detlab.val(model, tuning["data"], device="cpu").metrics == from_file.metrics
    found = detlab.predict(model, images, conf=0.001).objects
    assert found == detlab.predict(from_file.weights, images, conf=0.001).objects != {}
    with torch.no_grad():
        for output in model.head.class_rows():
            output.bias -= 100
    assert not detlab.predict(model, images, conf=0.001).objects


def test_the_validation_loss_is_logged_with_each_validation(tiny, tmp_path):
    rows = []
    watcher = type("Watcher", (), {"on_epoch": lambda self, row: rows.append(row)})()
    detlab.train(**tiny | {"epochs": 6, "val_every": 2}, callbacks=[watcher], out=tmp_path)
    losses = [row["validation_loss"] for row in rows]
    assert losses[::2] == [None] * 3
    assert losses[1] > losses[5] > 0


@pytest.mark.slow
def test_the_shipped_backbone_is_pretrained_and_all_relu(tiny):
    try:
        plan = make_plan(load_settings(tiny | {"model": "yolo-mobilenetv4"}))
    except detlab.DetlabError as error:
        pytest.skip(f"The weights cannot be downloaded: {error}")
    assert set(plan.model.site_activations().values()) == {"relu"}
    assert (plan.model.pretrained_layers, plan.settings.freeze_bn, plan.settings.lr) == ({0}, True, 0.03)
    assert plan.settings.pretrained_lr == pytest.approx(0.065, abs=0.002)
    changed = make_plan(load_settings(tiny | {"model": "yolo-mobilenetv4", "act": "silu"}))
    assert (plan.new_activations, changed.new_activations, changed.settings.freeze_bn) == (False, True, False)

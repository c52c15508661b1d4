"""Model YAML in the three dialects: what it means, and how its mistakes are reported."""

import copy

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from detlab.models.blocks.registry import BLOCKS
from detlab.models.catalogue import build_model, load_spec
from detlab.models.dialects import MODULES, TORCH_LAYERS
from detlab.models.summary import inspect_model
from detlab.utils.errors import DetlabError

FOREIGN = {
    "nc": 2,
    "depth_multiple": 0.5,
    "width_multiple": 0.25,
    "anchors": [[8, 8, 12, 20], [30, 30, 50, 40]],
    "backbone": [[-1, 1, "Conv", [20, 6, 2, 2]], [-1, 5, "Bottleneck", [20]], [-1, 1, "Conv", [64, 3, 2]]],
    "head": [[-1, 3, "C3", [64, False]], [[1, 3], 1, "Detect", ["nc", "anchors"]]],
}


def changed(document, path, value):
    document = place = copy.deepcopy(document)
    for key in path[:-1]:
        place = place[key]
    place[path[-1]] = value
    return document


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["activaton"], "relu", "unknown key 'activaton'. Did you mean 'activation'"),
        (["backbone", 1, "activaton"], "relu", r"layer 1 .*Did you mean 'activation'"),
        (["backbone", 1, "block"], "C2ff", r"layer 1 .*Did you mean 'C2f'"),
        (["backbone", 1, "from"], 7, r"layer 1 .*earlier layers are 0 to 0"),
        (["head", "from"], ["fine", "corse"], r"layer 3 .*Did you mean 'coarse'"),
        (["backbone", 0, "out"], "wide", r"layer 0 .*out is 'wide'"),
        (["backbone", 0, "groups"], 2, r"layer 0 .*divisible by groups"),
        (["backbone", 1, "name"], "stem", "'stem' is taken"),
        (["backbone", 1, "at"], {"m": {"out": 8}}, "there is no scale 'm'"),
        (["neck", 0, "padding"], 5, r"layer 2 .*not the stride 4"),
        (
            ["neck", 0],
            {"block": "Concat", "from": ["image", "fine"], "name": "coarse"},
            "the image has stride 1 but layer 1",
        ),
        (["head"], {"block": "Conv", "out": 8}, "must be a detection head"),
        (["head", "block"], "Segment", "Unknown block 'Segment'"),
        (["scales"], {"a": {}, "b": {}}, "scales a, b. Choose one with --scale"),
        (["activation"], "__import__('os').getcwd()", "Cannot read the activation"),
        (["backbone", 1, "out"], 60_000, r"layer 1 .*too large: .* parameters"),
        (["backbone", 0], {"block": "Conv", "out": 4096}, "too large: .* values"),
        (
            ["backbone"],
            [{"block": "C2f", "out": 8, "repeats": 256}] * 900 + [{"block": "Identity", "name": "fine"}],
            "too large: .* modules",
        ),
    ],
)
def test_mistakes_name_the_file_the_layer_and_the_remedy(path, value, message, small, write_model):
    with pytest.raises(DetlabError, match=rf"model\.yaml.*{message}"):
        build_model(write_model(changed(small, path, value)))


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["activaton"], "nn.ReLU()", "Did you mean 'activation'"),
        (["activation"], "exec('1')", "Unknown activation 'exec'"),
        (["head", 0, 2], "C3TR", "layer 3: detlab has no module 'C3TR'"),
        (["head", 0, 2], "nn.Linear", "layer 3: detlab has no module 'nn.Linear'"),
        (["head", 0], [-1, 1, "nn.Conv2d", [5, 16, 1]], r"layer 3 .*channels"),
        (["head", 0], [-1, 1, "nn.AvgPool2d", [[1, 2]]], "by one factor"),
        (["head", 0], [-1, 1, "nn.ZeroPad2d", [100_000]], "by one factor"),
        (["head", 0], [-1, 1, "nn.GroupNorm", [4, 16, 0.1, True, "cuda"]], "takes only"),
        (["head", 0], [-1, 1, "RepConv", [64, 3]], "channels twice"),
        (["head", 0, 2], "print('x')", "layer 3: detlab has no module"),
        (["head", 0, 0], 9, r"layer 3 .*earlier layers are 0 to 2"),
        (["head", 0], [-1, 1, "C3"], r"layer 3: expected a row of \[from"),
        (["head", 0], [-1, 1, "Focus", [64, 3, 2]], "builds Focus only with 1 as its argument 3"),
        (["head", 1, 3], [5, "anchors"], "layer 4: Detect is given 5 classes, but `nc` is 2"),
        (["head", 1, 2], "Pose", "Pose is a head for pose"),
        (["anchors"], [[8, 8, 12, 20]], "needs 2 lists"),
        (["anchors"], None, "anchors"),
    ],
)
def test_mistakes_in_a_foreign_file(path, value, message, write_model):
    with pytest.raises(DetlabError, match=rf"model\.yaml.*{message}"):
        build_model(write_model(changed(FOREIGN, path, value)))


def test_an_alias_bomb_is_refused(write_model):
    levels = "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
    with pytest.raises(DetlabError, match="expands to more than"):
        load_spec(write_model(f"a0: &a0 [x]\n{levels}backbone: *a12\nhead: *a12"))


def test_the_yolov5_dialect(write_model):
    model = build_model(write_model(FOREIGN | {"channel_multiple": 4, "activation": "nn.LeakyReLU(0.1)"}))
    assert [feature.channels for feature in model.features[:4]] == [8, 8, 16, 16]
    assert len(model.model[1]) == 2  # 2.5 rounds to even
    assert model.model[1][0].cv1.conv.kernel_size == (1, 1)
    assert model.head.anchors.tolist() == [[[4, 4], [6, 10]], [[7.5, 7.5], [12.5, 10]]]
    assert set(model.site_activations().values()) == {"leaky_relu(negative_slope=0.1)"}


def test_an_activation_in_a_row_is_honoured(small, write_model):
    ours = build_model(write_model(changed(small, ["backbone", 0, "activation"], "relu")))
    theirs = build_model(write_model(changed(FOREIGN, ["backbone", 0, 3], [20, 6, 2, 2, 1, 1, "nn.ReLU()"])))
    for model in (ours, theirs):
        assert [site for site, name in model.site_activations().items() if name != "silu"] == ["model.0.act"]


def test_a_row_that_is_an_activation_is_a_site(write_model):
    file = write_model(changed(FOREIGN, ["head", 0], [-1, 1, "nn.LeakyReLU", [0.2, True]]) | {"names": ["a", "b"]})
    assert inspect_model(file).layers[3].activations == {"model.3": "leaky_relu(negative_slope=0.2)"}
    assert set(build_model(file, act="relu").site_activations().values()) == {"relu"}


@pytest.mark.parametrize("act", [False, None, "None"])
def test_a_foreign_row_without_an_activation_is_linear(act, write_model):
    spec = load_spec(write_model(changed(FOREIGN, ["backbone", 0, 3], [20, 6, 2, 2, 1, 1, act])))
    assert spec.layers[0].arguments["linear"]


@pytest.mark.parametrize(("name", "c3k"), [("yolo11m-mine.yaml", True), ("yolo11s.yaml", False), ("mine.yaml", False)])
def test_the_letter_in_a_name_counts_in_a_foreign_file_without_scales(name, c3k, write_model):
    document = {"backbone": [[-1, 1, "C3k2", [16, False]]], "head": [[[0], 1, "Detect", ["nc"]]]}
    assert load_spec(write_model(document, name)).layers[0].arguments["c3k"] == c3k


def test_a_saved_file_is_the_same_network(write_model, tmp_path):
    foreign = write_model(FOREIGN)
    inspect_model(foreign, act="neck=prelu", nc=5, save=tmp_path / "saved.yaml")
    before, after = build_model(foreign, act="neck=prelu", nc=5), build_model(tmp_path / "saved.yaml")
    assert before.site_activations() == after.site_activations()
    torch.testing.assert_close(before.state_dict(), after.state_dict())
    with pytest.raises(DetlabError, match="other than the model's own"):
        inspect_model(foreign, save=foreign)


def test_the_scale_comes_from_the_option_or_else_the_name(small, write_model):
    small["scales"] = {"n": {"width": 1}, "s": {"width": 2}}
    small["backbone"][0]["at"] = {"s": {"kernel": 5}}
    named = write_model(small, "yolov99-mine.yaml").with_name("yolov99s-mine.yaml")
    stems = (load_spec(named, scale).layers[0].arguments for scale in (None, "n"))
    assert [(stem["out"], stem["kernel"]) for stem in stems] == [(16, 5), (8, 3)]


@pytest.mark.parametrize(
    ("name", "message"), [("yolo8n", "Did you mean 'yolov8n'"), ("best.pt", "--weights"), ("", "neither")]
)
def test_names_that_are_no_model(name, message):
    with pytest.raises(DetlabError, match=message):
        load_spec(name)


def paths(value, start=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path for key, child in children for path in [(*start, key), *paths(child, (*start, key))]]


WORDS = st.sampled_from(
    [*BLOCKS, *BLOCKS.fallbacks, *MODULES, *TORCH_LAYERS, "previous", "image", "fine", "nc", "anchors", "None", "relu"]
)
SCALARS = st.none() | st.booleans() | st.integers(-3, 9) | st.floats() | st.text(max_size=3) | WORDS
VALUES = (
    SCALARS
    | st.lists(SCALARS | st.lists(SCALARS, max_size=3), max_size=4)
    | st.dictionaries(WORDS, SCALARS, max_size=2)
)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
@pytest.mark.slow
def test_any_change_to_a_file_is_refused_or_runs(data, small, write_model):
    document = data.draw(st.sampled_from([small, FOREIGN, changed(FOREIGN, ["head", 1, 3], ["nc"])]))
    document = changed(document, data.draw(st.sampled_from(paths(document))), data.draw(VALUES))
    try:
        model = build_model(write_model(document))
    except DetlabError as error:
        assert "model.yaml" in str(error)
        return
    boxes, scores = model.decode(model(torch.rand(2, 3, 2 * model.stride, 3 * model.stride)))
    assert boxes.isfinite().all()
    assert scores.shape == (*boxes.shape[:2], model.spec.classes)


def test_saving_replaces_only_its_own_unedited_file(tiny, tmp_path):
    path = tmp_path / "saved.yaml"
    for classes in (2, 3):
        inspect_model(tiny["model"], nc=classes, save=path)
    assert load_spec(path).classes == 3
    for content in (path.read_text().replace("classes: 3", "classes: 4"), "names: [cat]\n", ""):
        path.write_text(content)
        with pytest.raises(DetlabError, match="not replaced"):
            inspect_model(tiny["model"], save=path)
        assert path.read_text() == content


def test_a_block_with_two_meanings_says_which_was_built(write_model, warned):
    rows = {"backbone": [[-1, 1, "Conv", [64, 3, 2]], [-1, 1, "A2C2f", [64, True, 1]]]}
    load_spec(write_model(rows | {"head": [[[1], 1, "Detect", ["nc"]]]}))
    load_spec("yolo12n")
    assert len(warned) == 1 and "as Ultralytics builds it" in warned[0]

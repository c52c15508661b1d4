"""Checkpoints that the installed peer saves, and others that only claim to be such."""

import copy
import json
import os
import subprocess
import sys
import types

import cv2
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import detlab
from detlab.models.summary import count_parameters
from detlab.models.weights import load_weights, save_weights
from detlab.utils.errors import DetlabError

NARROW = {"width_multiple": 0.0625, "depth_multiple": 0.2}
UNCHANGED = "yolov5n yolov6n yolov8n yolov8n-ghost-p6 yolov9t yolov10n yolo11n yolo12n yolo26n"
NARROWED = {
    "yolov3-tiny": NARROW,
    "yolov3-spp": NARROW,
    "yolo12l": {"scales": {"l": [0.3, 0.25, 512]}},
    "yolo11m": {"scales": {"m": [0.3, 0.125, 1024]}},
}
BRANCHED = {  # the blocks of the large YOLOv9 models, in a small one
    "nc": 4,
    "backbone": [
        [-1, 1, "nn.Identity", []],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "ADown", [16]],
        [1, 1, "CBLinear", [[8]]],
        [2, 1, "CBLinear", [[8, 24]]],
        [0, 1, "Focus", [8, 3]],
        [[3, 4, -1], 1, "CBFuse", [[0, 0]]],
        [-1, 1, "DWConv", [24, 3, 2]],
        [[4, -1], 1, "CBFuse", [[1]]],
        [-1, 2, "BottleneckCSP", [24]],
    ],
    "head": [
        [-1, 1, "RepNCSPELAN4", [16, 16, 8, 1]],
        [-1, 1, "Conv", [16, 4, 2, 1, 2]],
        [-1, 1, "Conv", [16, 3, 1, "None", 1, 2, False]],
        [[10, 12], 1, "Detect", ["nc"]],
    ],
}
EDITED = {  # the modules and arguments that no published file uses
    "nc": 3,
    "names": ["a", "b", "c"],
    "backbone": [
        [-1, 1, "HGStem", [8, 16]],
        [-1, 2, "HGBlock", [8, 16, 3, False, True]],
        [-1, 2, "HGBlock", [8, 16, 5, True]],
        [-1, 1, "ResNetLayer", [16, 4, 1, False, 2]],
        [-1, 1, "GhostBottleneck", [16, 3, 1]],
        [-1, 1, "GhostBottleneck", [24, 5, 2]],
        [-1, 2, "RepC3", [16]],
        [-1, 1, "RepC3", [16, 0.5]],
        [-1, 2, "C1", [16]],
        [-1, 1, "C3x", [16, True, 2]],
        [-1, 1, "C2fPSA", [16]],
        [-1, 1, "Conv", [16, [1, 7], [1, 1]]],
        [-1, 1, "DWConv", [16, "(5, 3)", 1, 2]],
        [-1, 1, "Conv2", [16, 16, 3, 1]],
        [-1, 1, "RepConv", [16, 16, 3, 2]],
        [-1, 1, "RepVGGDW", [16]],
        [-1, 1, "ConvTranspose", [16]],
        [-1, 1, "Bottleneck", [16, True, 2, [[3, 1], 5], 1.0]],
        [-1, 1, "C2f", [16, True, 2]],
        [-1, 1, "C2", [16, True, 2, 0.25]],
        [-1, 1, "BottleneckCSP", [16, True, 2, 0.25]],
        [-1, 1, "C3k2", [16, True, 0.5, False, 2]],
    ],
    "head": [
        [-1, 1, "nn.Conv2d", [16, 16, 3, 2, 1]],
        [-1, 1, "nn.BatchNorm2d", []],
        [-1, 1, "nn.Softplus", [2]],
        [-1, 1, "DWConvTranspose2d", [16, 4, 2, 1]],
        [-1, 1, "nn.GroupNorm", [4, 16]],
        [-1, 2, "nn.PReLU", []],
        [-1, 1, "nn.Dropout", [0.1]],
        [-1, 1, "nn.AvgPool2d", [2]],
        [-1, 1, "nn.ConvTranspose2d", [16, 3, 2, 1, 1]],
        [-1, 1, "nn.MaxPool2d", [[1, 3], 1, [0, 1]]],
        [-1, 1, "ResNetLayer", [16, 16, 1, True]],
        [-1, 1, "nn.Upsample", ["None", 2, "bilinear", True]],
        [-1, 1, "ConvTranspose", [16, 4, 2, 1, False]],
        [-1, 1, "nn.ReLU", []],  # which the peer runs in place, so that the head's -2 is activated too
        [[21, -2], 1, "Detect", ["nc"]],
    ],
}
SCALED = {
    "nc": 64,
    "width_multiple": 0.25,
    "backbone": [
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "GhostConv", [64, 3, 2]],
        [-1, 1, "C3k2", [64, False]],
        [-1, 1, "Conv", [256, 3, 2]],
        [-1, 1, "A2C2f", [256, True, 1]],
    ],
    "head": [[[2, 4], 1, "Detect", ["nc"]]],
}


@pytest.fixture(scope="module")
def build_peer(peer_file):
    from ultralytics.nn.tasks import DetectionModel, yaml_model_load

    def build(name, ch=3, **changes):
        torch.manual_seed(0)
        config = yaml_model_load(peer_file(name)) if name else copy.deepcopy(BRANCHED)
        return DetectionModel(config | copy.deepcopy(changes), ch=ch, verbose=False)

    return build


def save(peer, path, **extra):
    torch.save({"epoch": -1, "model": None, "ema": peer, "train_args": {"imgsz": 416}, **extra}, path)
    return path


@torch.no_grad()
def peer_outputs(peer, images, branch):
    """Dense xyxy boxes and scores, decoded by the peer."""
    head, raw = peer.model[-1], peer(images)[1]
    head.xyxy = True
    dense = head._inference(raw.get(branch, raw)).transpose(1, 2)
    return dense[..., :4], dense[..., 4:]


@torch.no_grad()
def assert_same_outputs(model, peer, images):
    for nms_free in {False, model.head.end_to_end}:
        model.head.nms_free = nms_free
        boxes, scores = peer_outputs(peer, images, "one2one" if nms_free else "one2many")
        assert (scores[0] / scores[1] - 1).abs().max() > 0.01  # or the comparison would prove nothing
        for variant in (model, model.fused()):
            our_boxes, our_scores = variant.decode(variant(images))
            torch.testing.assert_close(our_boxes, boxes, rtol=1e-4, atol=1e-3)
            torch.testing.assert_close(our_scores, scores, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", [*UNCHANGED.split(), *NARROWED, None])
@pytest.mark.slow
def test_outputs_equal_the_peers(name, build_peer, settle, tmp_path):
    peer = build_peer(name, **NARROWED.get(name, {}))
    images = settle(peer)
    assert_same_outputs(load_weights(save(peer, tmp_path / "peer.pt")), peer, images)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
def test_an_edited_network_gives_the_peers_outputs(fused, build_peer, settle, tmp_path, write_model):
    peer = build_peer(None, **EDITED, activation="torch.nn.SELU()")
    images = settle(peer)
    from_yaml = detlab.build_model(write_model(EDITED))
    assert count_parameters(from_yaml) == count_parameters(peer) - 16 + 2 * 15  # DFL's constants; PReLU by channel
    assert {name.partition("(")[0] for name in from_yaml.site_activations().values()} == {
        *("silu", "relu", "prelu", "torch_softplus")
    }
    model = load_weights(save(peer.fuse(verbose=False) if fused else peer, tmp_path / "peer.pt"))
    save_weights(tmp_path / "ours.safetensors", model)
    assert_same_outputs(load_weights(tmp_path / "ours.safetensors"), peer, images)


def with_rows(**arguments):
    """The scaled network with other arguments in some rows, which are named by their module."""
    return SCALED | {"backbone": [[*row[:3], arguments.get(row[2], row[3])] for row in SCALED["backbone"]]}


@pytest.mark.parametrize(
    ("built", "stored"),
    [
        pytest.param(with_rows(GhostConv=[256, 3, 2], C3k2=[256, False]), SCALED, id="as wide as the classes"),
        pytest.param(SCALED | {"scale": "l"}, SCALED | {"scale": ""}, id="no scales"),
        pytest.param(
            with_rows(C3k2=[64, False, 0.5, False, 2, False]),
            with_rows(C3k2=[64, False, 0.5, 2, False]),
            id="C3k2 before it had attention",
        ),
        pytest.param(SCALED | {"nc": 5, "reg_max": 8}, SCALED, id="another head"),
    ],
)
def test_the_modules_count_where_the_yaml_gives_another_network(built, stored, build_peer, settle, tmp_path):
    peer = build_peer(None, **built)
    peer.yaml = stored
    images = settle(peer)
    assert_same_outputs(load_weights(save(peer, tmp_path / "peer.pt")), peer, images)


def test_a_depthwise_head_that_kept_its_width_in_fine_tuning(build_peer, settle, tmp_path):
    peer = build_peer(None)
    head = peer.model[-1]
    type(head).legacy = False
    head.cv3 = type(head)(80, ch=[16, 16]).cv3
    for level in head.cv3:
        level[2] = nn.Conv2d(80, 4, 1)
    images = settle(peer)
    model = load_weights(save(peer, tmp_path / "peer.pt"))
    assert_same_outputs(model, peer, images)
    assert model.spec.to_document()["head"]["class_width"] == 80
    usual = load_weights(
        save(build_peer(None, nc=80), tmp_path / "usual.pt")
    ).spec.to_document()  # stored runs are known by this
    assert not {"class_width", "box_width", "channels"} & {*usual, *usual["head"]}


@pytest.mark.parametrize("key", ["channels", "ch"])
def test_a_grey_model_sees_what_the_peers_loader_gives(key, build_peer, settle, tmp_path):
    peer = build_peer(None, ch=1, **SCALED)
    peer.yaml[key] = peer.yaml.pop("channels")

    def as_loaded(_, inputs):
        return torch.stack(
            [torch.tensor(cv2.cvtColor(x.permute(1, 2, 0).numpy(), cv2.COLOR_RGB2GRAY))[None] for x in inputs[0]]
        )

    with peer.register_forward_pre_hook(as_loaded):
        images = settle(peer)
    model = load_weights(save(peer, tmp_path / "peer.pt"))
    peer.register_forward_pre_hook(as_loaded)
    assert_same_outputs(model, peer, images)


def test_each_site_is_what_the_file_holds(build_peer, settle, tmp_path):
    peer = build_peer(None, activation="torch.nn.LeakyReLU(0.2)")  # its RepConv and BottleneckCSP keep SiLU
    peer.model[1].act = nn.PReLU(init=0.4)
    peer.names = dict(enumerate(["no", "yes", "010", "cat"]))
    images = settle(peer)
    model = load_weights(save(peer, tmp_path / "peer.pt"))

    usual = "leaky_relu(negative_slope=0.2)"
    unusual = {site: name for site, name in model.site_activations().items() if name != usual}
    kept_silu = ["model.9.act", "model.10.cv2.0.m.0.cv1.act", "model.10.cv3.0.m.0.cv1.act"]
    assert unusual == {"model.1.act": "prelu(init=0.4)"} | dict.fromkeys(kept_silu, "silu")
    assert (model.class_names, model.imgsz) == (("no", "yes", "010", "cat"), 416)
    save_weights(tmp_path / "ours.safetensors", model)
    assert_same_outputs(load_weights(tmp_path / "ours.safetensors"), peer, images)


def test_a_bias_before_batch_norm_is_folded_in(build_peer, settle, tmp_path):
    peer = build_peer(None)
    peer.model[1].conv.bias = nn.Parameter(torch.linspace(-1, 1, 16))
    images = settle(peer)
    assert_same_outputs(load_weights(save(peer, tmp_path / "peer.pt")), peer, images)


@pytest.mark.parametrize(("name", "nms_free"), [(None, False), ("yolov10n", True), ("yolo26n", False)])
def test_a_fused_file_gives_the_outputs_of_the_branch_that_it_kept(
    name, nms_free, build_peer, settle, tmp_path, warned
):
    peer = build_peer(name)
    images = settle(peer)
    expected = peer_outputs(peer, images, "one2one" if nms_free else "one2many")
    peer.model[-1].end2end = nms_free
    model = load_weights(save(peer.fuse(verbose=False), tmp_path / "peer.pt"))
    assert model.head.nms_free == nms_free
    assert "saved fused" in warned[0]
    for variant in (model, model.fused()):
        torch.testing.assert_close(variant.decode(variant(images)), expected, rtol=1e-4, atol=1e-3)
        torch.testing.assert_close(variant.decode(variant(images))[1], expected[1], rtol=1e-4, atol=0)


def test_another_batch_norm_epsilon_is_kept(build_peer, settle, tmp_path):
    peer = build_peer(None)
    peer.model[1].bn.eps = 1e-5
    images = settle(peer)
    assert_same_outputs(load_weights(save(peer, tmp_path / "peer.pt")), peer, images)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({3: "d", 0: "a", 2: "c", 1: "b"}, tuple("abcd")),
        ({"1": "b", "0": "a", "2": "c", "3": 4}, tuple("abc4")),
        (list("dcba"), tuple("dcba")),
        (dict(enumerate("abcd", start=1)), None),
    ],
)
def test_class_names_follow_their_indices(names, expected, build_peer, tmp_path):
    peer = build_peer(None)
    peer.names = names
    assert load_weights(save(peer, tmp_path / "peer.pt")).class_names == expected


def test_a_file_that_dill_wrote_loads(build_peer, tmp_path, monkeypatch):
    """dill writes a set as `_load_type("set")([...])`."""

    def _load_type(name):
        raise AssertionError("it was run")

    class Call:
        def __init__(self, function, argument):
            self.call = function, (argument,)

        def __call__(self):
            pass

        def __reduce__(self):
            return self.call

    _load_type.__module__, _load_type.__qualname__ = "dill._dill", "_load_type"
    for module in ("dill", "dill._dill"):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(_load_type=_load_type))
    path = save(build_peer(None), tmp_path / "peer.pt", seen=Call(Call(_load_type, "set"), []))
    assert load_weights(path).spec.classes == 4


@pytest.mark.slow
def test_half_precision_loads_without_the_peer(build_peer, tmp_path):
    path = save(build_peer(None).half(), tmp_path / "peer.pt")
    program = "import sys; sys.modules['ultralytics'] = None; from detlab.cli.main import main; exit(main())"
    result = subprocess.run([sys.executable, "-c", program, "model", path, "--json"], capture_output=True, check=True)
    assert json.loads(result.stdout)["classes"] == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda peer: delattr(peer.model[1], "bn"), r"model\.1\.bn\.weight is missing"),
        (lambda peer: peer.model[1].register_buffer("extra", torch.ones(1)), r"model\.1\.extra has no place"),
        (lambda peer: setattr(peer.model[1].bn, "bias", nn.Parameter(torch.ones(3))), "has the shape"),
        (lambda peer: peer.yaml.update(channels=4), "4 channels"),
        (lambda peer: setattr(peer.model[1], "act", nn.GLU()), r"model\.1\.act: Unknown activation 'GLU'"),
        (lambda peer: setattr(peer.model[12], "act", nn.ReLU()), r"differ from its own YAML at model\.12"),
        (lambda peer: setattr(peer.model[12].conv, "dilation", (1, 1)), r"own YAML at model\.12\.conv\.dilation"),
        (lambda peer: setattr(peer.model[9].m[0], "add", False), r"own YAML at model\.9\.m\.0\.add"),
        (lambda peer: peer.yaml["head"][-1].__setitem__(2, "Segment"), "Segment is a head for segmentation"),
        (lambda peer: peer.yaml["head"].append(peer.yaml["head"]), "contain themselves"),
        (lambda peer: peer.model[1]._modules.update(loop=peer), "contain themselves"),
    ],
)
def test_loading_is_strict(damage, message, build_peer, tmp_path):
    peer = build_peer(None)
    damage(peer)
    with pytest.raises(DetlabError, match=rf"peer\.pt.*{message}"):
        load_weights(save(peer, tmp_path / "peer.pt"))


@pytest.mark.parametrize("function", [os.mkdir, exec, subprocess.call])
def test_nothing_in_a_file_is_run(function, tmp_path):
    trace = tmp_path / "trace"
    argument = {os.mkdir: str(trace), exec: f"open({str(trace)!r}, 'w')", subprocess.call: ["touch", str(trace)]}

    class Payload:
        def __reduce__(self):
            return function, (argument[function],)

    torch.save({"model": Payload()}, tmp_path / "payload.pt")
    with pytest.raises(DetlabError, match=r"payload\.pt"):
        load_weights(tmp_path / "payload.pt")
    assert not trace.exists()


@pytest.mark.parametrize(
    "content", [nn.Linear(2, 2), nn.Linear(2, 2).state_dict(), [1], {"model": torch.ones(2)}, {"ema": torch.ones(2)}]
)
def test_checkpoints_of_other_programs_are_refused(content, tmp_path):
    torch.save(content, tmp_path / "other.pt")
    with pytest.raises(DetlabError, match="holds no YOLOv5 or Ultralytics detector"):
        load_weights(tmp_path / "other.pt")


@pytest.fixture(scope="module")
def whole_file(build_peer, tmp_path_factory):
    return save(build_peer(None), tmp_path_factory.mktemp("peer") / "whole.pt")


@given(share=st.floats(0, 0.999))
def test_a_truncated_file_is_refused(whole_file, share):
    content, cut = whole_file.read_bytes(), whole_file.with_name("cut.pt")
    cut.write_bytes(content[: int(len(content) * share)])
    with pytest.raises(DetlabError, match="cut short"):
        load_weights(cut)


def test_published_yolov5n_is_the_shipped_network(real_data):
    model, shipped = load_weights(real_data / "weights" / "yolov5n.pt"), detlab.build_model("yolov5n")
    assert count_parameters(model) == 1_872_157
    assert model.class_names[:2] == ("person", "bicycle")
    torch.testing.assert_close(shipped.head.anchors, model.head.anchors)
    shipped.load_state_dict(model.state_dict())
    images = torch.rand(1, 3, 64, 96)
    torch.testing.assert_close(shipped.eval().decode(shipped(images)), model.decode(model(images)))


@pytest.mark.slow
def test_published_yolov5n_scores_its_known_ap(real_data):
    scores = detlab.val(weights=real_data / "weights/yolov5n.pt", data=real_data / "coco", imgsz=640, iou=0.65)
    assert scores.metrics["AP"] == pytest.approx(0.3066, abs=0.003)


@given(share=st.floats(0.01, 0.95))
def test_a_file_with_a_zeroed_part_is_refused(whole_file, share):
    content, damaged = bytearray(whole_file.read_bytes()), whole_file.with_name("zeroed.pt")
    start = int(share * len(content))
    content[start : start + 2**14] = bytes(2**14)
    damaged.write_bytes(content)
    with pytest.raises(DetlabError, match="damaged"):
        load_weights(damaged)


def test_a_file_that_was_saved_without_checksums_loads(build_peer, tmp_path, request):
    torch.serialization.set_crc32_options(False)
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    assert load_weights(save(build_peer("yolov8n"), tmp_path / "quick.pt")).spec.classes

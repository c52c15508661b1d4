"""Every shipped model, and every detection file of the installed peer."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import detlab
from detlab.models.catalogue import load_spec, shipped_models
from detlab.models.spec import resolve
from detlab.models.summary import count_parameters, summarise

PEER_FILES = [
    *("yolov3", "yolov3-spp", "yolov3-tiny", "yolov5n", "yolov5n-p6", "yolov6n"),
    *(f"yolov8n{ghost}{levels}" for ghost in ("", "-ghost") for levels in ("", "-p2", "-p6")),
    *(f"yolov9{size}" for size in "tsmce"),
    *(f"yolov10{size}" for size in "nsmblx"),
    *("yolo11n", "yolo12n", "yolo26n", "yolo26n-p2", "yolo26n-p6"),
]
SMALLEST = ["yolov5n", "yolov5s-v3", "yolov8n", "yolov10n", "yolo11n", "yolo12n", "yolo26n"]
SITES = {"yolov3-tiny": 19, "yolov8n": 57, "yolov9t": 179, "yolov9e": 250, "yolov10n": 87, "yolo26n": 105}
NONLINEAR = ("relu", "silu", "elu", "swish", "mish", "tanh", "softplus", "sigmoid")


class Calls(TorchFunctionMode):
    """Counts the nonlinear functions that run."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__.rstrip("_6").endswith(NONLINEAR):
            self.counts[function.__name__] += 1
        return function(*arguments, **(keywords or {}))


class Probe(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.channels, self.runs = channels, 0

    def forward(self, x):
        self.runs += x.shape[1] == self.channels
        return x


@pytest.fixture
def probed(warned):
    """Builds a model with the probe, and runs it: the model, and the nonlinear functions that ran."""
    detlab.register_activation("probe")(Probe)

    def run(name):
        model = detlab.build_model(name, act="probe").eval()
        with Calls() as calls, torch.no_grad():
            model(torch.zeros(1, 3, model.stride, model.stride))
        assert {site.function.runs for site in model.sites().values()} == {1}
        assert not [message for message in warned if "A2C2f is built as" not in message]
        return model, calls.counts

    return run


@pytest.mark.parametrize("name", PEER_FILES)
@pytest.mark.slow
def test_peer_files_build_with_the_peers_count_and_only_the_probe_runs(name, peer_file, probed):
    from ultralytics.nn.tasks import parse_model, yaml_model_load

    model, others = probed(peer_file(name))
    with torch.device("meta"):
        peer = parse_model(yaml_model_load(peer_file(name)), ch=3, verbose=False)[0]
    assert count_parameters(model) == sum(p.numel() for key, p in peer.named_parameters() if ".dfl." not in key)
    assert not others
    assert name not in SITES or len(model.sites()) == SITES[name]
    assert resolve(model.spec.to_document(), name).layers == model.spec.layers


@pytest.mark.parametrize("name", SMALLEST)
def test_only_the_probe_runs_in_shipped_models(name, probed):
    assert not probed(name)[1]


@pytest.mark.parametrize(
    ("name", "gates"), [("yolo-efficientnet", {"sigmoid": 16}), ("yolo-mobilenetv3", {"hardsigmoid": 8})]
)
def test_only_the_probe_and_the_gates_run_in_timm_models(name, gates, probed):
    pytest.importorskip("timm")
    assert probed(name)[1] == gates


@pytest.mark.parametrize("name", [name for name in shipped_models() if not name.startswith(("yolov5", "yolo-"))])
def test_shipped_scales_are_the_peers_networks(name, peer_file):
    def layers(spec):
        return [(layer.block, layer.inputs, layer.arguments, layer.stacked) for layer in spec.layers]

    assert layers(load_spec(name)) == layers(load_spec(peer_file(name)))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("yolov8n", 3_157_184),
        ("yolov8s", 11_166_544),
        ("yolov8m", 25_902_624),
        ("yolov8l", 43_691_504),
        ("yolov8x", 68_229_632),
        ("yolov5n", 1_872_157),
        ("yolov5s", 7_235_389),
        ("yolov5x", 86_749_405),
    ],
)
def test_published_parameter_counts(name, parameters):
    with torch.device("meta"):
        assert count_parameters(detlab.build_model(name)) == parameters


def test_summary_of_yolov8n():
    summary = summarise(detlab.build_model("yolov8n", act="head=leaky_relu(0.2)"))
    assert (round(summary.gflops, 1), summary.sites) == (8.7, {"silu": 45, "leaky_relu": 12})
    assert summary.layers[9].shape == (256, 20, 20)
    assert sum(layer.parameters for layer in summary.layers) == summary.parameters


def test_the_old_yolov5_has_leaky_relu_at_each_join_alone():
    model = detlab.build_model("yolov5s-v3")
    joins = {f"model.{layer.index}.act" for layer in model.spec.layers if layer.block == "BottleneckCSP"}
    for name, site in model.sites().items():
        assert site.activation.name == ("leaky_relu" if name in joins else "hardswish")

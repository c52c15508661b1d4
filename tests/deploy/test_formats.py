import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import detlab
from detlab.api.networks import open_network
from detlab.cli.main import main
from detlab.data.readers import read_data
from detlab.deploy.export import export_model
from detlab.deploy.formats import FORMATS, litert
from detlab.deploy.quantise import calibration_inputs
from detlab.models.activations import ACTIVATIONS, Elementwise
from detlab.models.weights import save_weights
from detlab.utils.errors import DetlabError

OTHERS = ["openvino", "litert", "ncnn"]
SHIPPED_ACTIVATIONS = [name for name in ACTIVATIONS if ACTIVATIONS[name].__module__ == "detlab.models.activations"]


def export(weights, folder, format, **options):
    return detlab.export(weights, folder / f"model{FORMATS[format].suffixes[0]}", **options)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["detlab", "raw"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_file_scores_and_finds_what_its_weights_do(format, layout, trained, shapes, val_images, tmp_path):
    model = detlab.load(trained)
    model.tile, model.confidence = 48, 0.3
    save_weights(weights := tmp_path / "marked.safetensors", model)
    result = export(weights, tmp_path, format, layout=layout, data=shapes)
    network = open_network(result.path)
    assert (result.format, network.tile, network.confidence) == (format, 48, 0.3)
    assert sorted(tmp_path.iterdir()) == sorted([weights, *result.files])
    assert result.AP["fp32"] == pytest.approx(detlab.val(weights, shapes).metrics["AP"], abs=0.002)
    scored = detlab.val(result.path, shapes)
    assert scored.metrics["AP"] == pytest.approx(result.AP["fp32"], abs=0.002)
    assert scored.data_counts["val_images_trained_on"] == 0

    path = export(trained, tmp_path, format, layout=layout).path
    ours, theirs = (detlab.Predictor(file, conf=0.1)(val_images[0])[0] for file in (path, trained))
    assert ours.classes == theirs.classes != ()
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov5n", "yolov8n", "yolo11n", "yolo26n"])
def test_the_main_families_match_pytorch_in_every_format(name, lively):
    model = lively(name, bias=1.5)
    for format, layout in [("openvino", "detlab"), ("ncnn", "detlab"), ("litert", "detlab"), ("litert", "raw")]:
        exported = export_model(model, FORMATS[format], (64, 96), layout=layout)
        assert exported.box_error < 0.02 and exported.score_error < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("act", [*SHIPPED_ACTIVATIONS, "elu(0.5)", "gelu(tanh)"])
def test_every_activation_matches_pytorch_in_every_format(act, lively, tiny):
    model = lively(tiny["model"], act=act)
    for format in OTHERS:
        exported = export_model(model, FORMATS[format], (32, 32), layout="raw")
        assert exported.box_error < 0.02 and exported.score_error < 1e-4


@settings(max_examples=15)
@given(st.integers(1, 6), st.integers(1, 3), st.integers(0, 3), st.integers(1, 2), st.sampled_from([1, 2, 4, None]))
@pytest.mark.filterwarnings("ignore")
def test_litert_pads_windows_as_pytorch_does(tmp_path_factory, kernel, stride, padding, dilation, groups):
    torch.manual_seed(0)
    layer = nn.MaxPool2d(kernel, stride, min(padding, kernel // 2))
    if groups:
        layer = nn.Conv2d(4, 8, kernel, stride, padding, dilation, groups)
    x, path = torch.randn(1, 4, 12, 13), tmp_path_factory.mktemp("window") / "layer.onnx"
    torch.onnx.export(layer, (x,), path, dynamo=False)
    (output,) = litert.Runner(litert.convert(onnx.load(path)), threads=1)(x.numpy())
    np.testing.assert_allclose(output, layer(x).detach(), atol=1e-5)


def test_litert_is_integer_from_input_to_output(trained, shapes, tmp_path):
    result = export(trained, tmp_path, "litert", int8=True, data=shapes)
    assert result.layout == "raw"
    assert result.AP["int8"] > 0.9 * result.AP["pytorch"] > 0
    interpreter = Interpreter(str(result.path))
    assert {tensor["dtype"] for tensor in interpreter.get_tensor_details()} == {np.int8, np.int32}
    (images,), outputs = interpreter.get_input_details(), interpreter.get_output_details()
    assert images["quantization"] == (pytest.approx(1 / 255), -128)
    shapes = {"boxes0": [1, 8, 8, 16], "scores0": [1, 8, 8, 3], "boxes1": [1, 4, 4, 16], "scores1": [1, 4, 4, 3]}
    assert {output["name"]: output["shape"].tolist() for output in outputs} == shapes
    assert len({output["quantization"] for output in outputs}) == 4


@pytest.mark.slow
def test_weights_that_take_tiles_are_calibrated_on_tiles(trained, shapes):
    model, train = detlab.load(trained), read_data(shapes).splits["train"]
    model.tile = 16
    network = export_model(model, FORMATS["onnx"], (64, 64)).network
    tiles = np.concatenate([*calibration_inputs(network, train, 8)])
    network.tile = None
    whole = np.concatenate([*calibration_inputs(network, train, 8)])
    assert tiles.shape == whole.shape
    assert abs(np.diff(tiles)).mean() < 0.7 * abs(np.diff(whole)).mean()  # since they are enlarged


@pytest.mark.slow
def test_openvino_quantises(trained, shapes, tmp_path):
    result = export(trained, tmp_path, "openvino", int8=True, data=shapes)
    assert "FakeQuantize" in open_network(result.path).session.operators()
    assert result.AP["int8"] > 0.9 * result.AP["pytorch"] > 0


@pytest.mark.slow
def test_symmetric_int8_has_signed_zero_points_of_zero(trained, shapes, tmp_path):
    result = export(trained, tmp_path, "onnx", int8=True, symmetric=True, data=shapes)
    graph = onnx.load(result.path).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [constants[node.input[2]] for node in graph.node if node.op_type.endswith("uantizeLinear")]
    assert zeros and all(zero.dtype == np.int8 and not zero.any() for zero in zeros)
    assert result.AP["int8"] > 0.8 * result.AP["pytorch"] > 0


@pytest.mark.slow
def test_an_int8_file_that_has_lost_its_accuracy_is_not_written(trained, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("detlab.deploy.formats.litert.integers.LEAST_RANGE", 1000)
    with pytest.raises(DetlabError, match="INT8 takes its mAP50-95 from"):
        export(trained, tmp_path, "litert", int8=True, data=shapes)
    assert not list(tmp_path.iterdir())


def test_an_image_that_overhangs_a_rectangle_is_shrunk_to_fit(trained, shapes, tmp_path, capsys):
    words = ["export", f"--weights={trained}", f"--data={shapes}", f"--out={tmp_path}/wide.onnx", "--json"]
    assert main([*words, "--imgsz", "64", "96"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["shape"] == [64, 96]
    assert result["AP"]["fp32"] == pytest.approx(result["AP"]["pytorch"], abs=0.002)
    assert result["AP"]["fp32"] > 0.7 * detlab.val(trained, shapes).metrics["AP"]


@pytest.mark.slow
@pytest.mark.parametrize(("format", "message"), [("litert", "operator Sign"), ("ncnn", "operator .*atan")])
def test_what_a_toolchain_cannot_take_is_named(format, message, trained):
    model = detlab.load(trained)
    function = {"litert": torch.sign, "ncnn": torch.atanh}[format]
    next(iter(model.sites().values())).function = Elementwise(function)
    with pytest.raises(DetlabError, match=message):
        export_model(model, FORMATS[format], (64, 64))


@pytest.mark.slow
def test_ncnn_refuses_area_attention(lively):
    with pytest.raises(DetlabError, match=r"ncnn cannot take a Reshape .*model\.6"):
        export_model(lively("yolo12n"), FORMATS["ncnn"], (64, 64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "tflite"}, "Did you mean 'litert'|Choices"),
        ({"format": "ncnn", "int8": True}, "ncnn hold no quantiser"),
        ({"format": "litert", "dynamic": True}, "one size only"),
        ({"format": "litert", "int8": True, "layout": "ultralytics"}, "one scale"),
        ({"format": "litert", "symmetric": True}, "--symmetric is for ONNX"),
        ({"format": "litert", "out": "model.onnx"}, r"such as model\.tflite"),
        ({"symmetric": True}, "Add --int8"),
        ({"imgsz": [64, 64, 64]}, "height and the width"),
        ({"imgsz": (64, 70)}, "Try 80"),
    ],
)
def test_mistakes_in_options(options, message, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DetlabError, match=message):
        detlab.export(trained, **options)


@pytest.mark.slow
@pytest.mark.parametrize("format", OTHERS)
def test_damaged_files_are_refused_and_not_replaced(format, trained, tmp_path):
    result = export(trained, tmp_path, format)
    content = result.files[-1].read_bytes()
    for damaged, message in [(content[:5000] + bytes(99) + content[5099:], "damaged"), (content[:999], "cut short")]:
        result.files[-1].write_bytes(damaged)
        with pytest.raises(DetlabError, match=message):
            detlab.Predictor(result.path)
        with pytest.raises(DetlabError, match="not replaced"):
            export(trained, tmp_path, format)


def test_another_models_bin_is_not_replaced(trained, tmp_path):
    (tmp_path / "model.bin").write_bytes(b"theirs")
    with pytest.raises(DetlabError, match=r"model\.bin exists"):
        export(trained, tmp_path, "ncnn")


@pytest.mark.slow
def test_openvinos_telemetry_is_off_and_writes_nothing_to_the_home_folder(tmp_path):
    code = (
        "import detlab.deploy.formats.openvino, openvino_telemetry; assert not openvino_telemetry.Telemetry().consent"
    )
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    off = "import os, detlab.deploy.no_telemetry; assert os.environ['OPENVINO_TELEMETRY_OPTOUT'] == '1'"
    subprocess.run([sys.executable, "-c", f"{off}; {code}"], env=kept | {"HOME": str(tmp_path)}, check=True)
    assert not list(Path(tmp_path).iterdir())


@pytest.mark.slow
def test_a_signal_is_still_handled_after_openvino_has_run(trained, shapes, tmp_path):
    code = f"""
import gc, signal, detlab
from detlab.training.interrupts import noted_signals
path = detlab.export({str(trained)!r}, {str(tmp_path / "model.xml")!r}, int8=True, data={str(shapes)!r}).path
first, second = detlab.Predictor(path), detlab.Predictor(path)
del first
gc.collect()
del second
gc.collect()
with noted_signals() as signals:
    signal.raise_signal(signal.SIGTERM)
assert signals == [signal.SIGTERM]
"""
    subprocess.run([sys.executable, "-c", code], check=True)

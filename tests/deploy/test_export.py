import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import detlab
from detlab.cli.main import main
from detlab.deploy.export import export_model
from detlab.deploy.formats import FORMATS
from detlab.deploy.layouts import ExportHeader
from detlab.deploy.runtime import open_exported
from detlab.models.activations import ACTIVATIONS, Elementwise
from detlab.models.catalogue import shipped_models
from detlab.utils.errors import DetlabError

# Those of ours that the operator table of TensorRT 10.15 marks as supported (onnx-tensorrt, docs/operators.md).
TENSORRT = {
    *("Add", "AveragePool", "BatchNormalization", "Cast", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape"),
    *("Conv", "Div", "Elu", "Equal", "Expand", "Flatten", "Gather", "GatherElements", "Gelu", "GlobalAveragePool"),
    *("HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "MatMul", "Max", "MaxPool", "Mish", "Mul", "PRelu", "Pad"),
    *("Range", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Resize", "Shape", "Sigmoid", "Slice", "Softmax"),
    *("Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Tile", "TopK", "Transpose", "Unsqueeze", "Where"),
}
NATIVE = {
    "relu": "Relu",
    "relu6": "Clip",
    "leaky_relu": "LeakyRelu",
    "prelu": "PRelu",
    "elu": "Elu",
    "gelu": "Gelu",
    "hardswish": "HardSwish",
    "mish": "Mish",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
}
FAMILIES = [*{re.sub(r"(?<=\d)[nsmblx]\b", "", name): name for name in shipped_models()[::-1]}.values()]  # the smallest
SHIPPED_ACTIVATIONS = [name for name in ACTIVATIONS if ACTIVATIONS[name].__module__ == "detlab.models.activations"]


def export_onnx(model, path, imgsz, **options):
    exported = export_model(model, FORMATS["onnx"], (imgsz, imgsz), **options)
    exported.network.write(path)
    return exported


@pytest.fixture(scope="module")
def static(trained, tmp_path_factory):
    return detlab.export(trained, tmp_path_factory.mktemp("static") / "model.onnx").path


def assert_same_outputs(path, model, shape):
    images = torch.rand(shape, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        expected = model.decode(model(images))
    boxes, scores = open_exported(path)(images)
    torch.testing.assert_close(boxes, expected[0], atol=0.02, rtol=1e-4)
    torch.testing.assert_close(scores, expected[1], atol=1e-6, rtol=5e-3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_every_family_exports_at_any_size(name, lively, tmp_path):
    model = lively(name, bias=1.5)  # where the activations are nearly straight, and do not magnify rounding
    exported = export_onnx(model, tmp_path / "model.onnx", 64, dynamic=True)
    assert exported.network.session.operators() <= TENSORRT
    assert_same_outputs(tmp_path / "model.onnx", model, (3, 3, 64, 160))


@pytest.mark.slow
@pytest.mark.parametrize("act", SHIPPED_ACTIVATIONS)
def test_every_activation_exports_fused_and_native(act, lively, tiny, tmp_path):
    model, path = lively(tiny["model"], act=act), tmp_path / "model.onnx"
    exported = export_onnx(model, path, 32)
    onnx.checker.check_model(path, full_check=True)
    assert exported.network.session.operators() <= TENSORRT - {"BatchNormalization", "Shape"}
    if act in NATIVE:
        operators = [node.op_type for node in onnx.load(path).graph.node]
        assert operators.count(NATIVE[act]) == len(model.sites()) + (act == "sigmoid")
    assert_same_outputs(path, model, (2, 3, 32, 32))


@pytest.mark.parametrize("options", [{}, {"dynamic": True, "layout": "ultralytics"}, {"opset": 13}], ids=str)
def test_a_file_scores_what_its_weights_score(options, trained, shapes, tmp_path):
    result = detlab.export(trained, tmp_path / "model.onnx", data=shapes, **options)
    expected = detlab.val(trained, shapes).metrics["AP"]
    assert pytest.approx({"pytorch": expected, "fp32": expected}, abs=0.002) == result.AP
    assert detlab.val(result.path, shapes).metrics["AP"] == pytest.approx(expected, abs=0.002)


def test_a_file_carries_its_classes_and_size(static, trained, val_images):
    network, model = open_exported(static), detlab.load(trained)
    assert (network.class_names, network.imgsz, network.header.activations) == (model.class_names, 64, ("silu",))
    ours, theirs = (detlab.Predictor(file, conf=0.1)(val_images[0])[0] for file in (static, trained))
    assert ours.classes == theirs.classes != ()
    np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.01)


def test_ultralytics_reads_its_layout(trained, val_images, tmp_path):
    ultralytics = pytest.importorskip("ultralytics")
    path = detlab.export(trained, tmp_path / "model.onnx", layout="ultralytics").path
    theirs = ultralytics.YOLO(path).predict(val_images[0], conf=0.1, verbose=False)[0]
    ours = detlab.Predictor(trained, conf=0.1)(val_images[0])[0]
    assert tuple(theirs.names[int(label)] for label in theirs.boxes.cls) == ours.classes != ()
    np.testing.assert_allclose(theirs.boxes.xyxy, ours.boxes, atol=0.01)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_nms_free_model_gives_its_best_rows(dynamic, lively, tiny, tmp_path):
    file = tmp_path / "dual.yaml"
    file.write_text(Path(tiny["model"]).read_text().replace("bins: 4", "bins: 1, end_to_end: true"))
    model, side = lively(file), 128 if dynamic else 32
    exported = export_onnx(model, tmp_path / "model.onnx", 32, layout="ultralytics", dynamic=dynamic)
    images = torch.rand(1, 3, side, side, generator=torch.Generator().manual_seed(0))
    (rows,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["output0"], {"images": images.numpy()})
    boxes, scores = (dense[0].detach() for dense in model.decode(model(images)))
    anchor, label = divmod(int(scores.argmax()), 3)
    assert rows.shape == (1, 300 if dynamic else 60, 6)
    assert exported.network.session.operators() <= TENSORRT
    np.testing.assert_allclose(rows[0, 0], [*boxes[anchor], scores.max(), label], atol=1e-3)
    np.testing.assert_allclose(rows[0, :, 4], scores.flatten().topk(rows.shape[1]).values, atol=1e-6)


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 6), st.booleans(), st.integers(0, 99))
def test_unpacking_undoes_packing(batch, anchors, classes, nms_free, seed):
    facts = {"class_names": None, "imgsz": 64, "stride": 32, "dynamic": True, "activations": ()}
    header = ExportHeader(classes=classes, layout="ultralytics", nms_free=nms_free, **facts)
    random = torch.Generator().manual_seed(seed)
    boxes, scores = (torch.rand(batch, anchors, width, generator=random) + 0.01 for width in (4, classes))

    def detections(boxes, scores):
        image, anchor, label = scores.nonzero(as_tuple=True)
        rows = torch.column_stack([image, label, scores[image, anchor, label], boxes[image, anchor]])
        return torch.tensor(sorted(rows.tolist()))

    torch.testing.assert_close(detections(*header.unpack(*header.pack(boxes, scores))), detections(boxes, scores))


def test_int8_runs_convolutions_in_integers_and_decodes_in_float(trained, shapes, tmp_path, capsys):
    path = tmp_path / "model.onnx"
    assert main(["export", f"--weights={trained}", f"--data={shapes}", f"--out={path}", "--int8", "--json"]) == 0
    ap = json.loads(capsys.readouterr().out)["AP"]
    assert ap["int8"] == detlab.val(path, shapes).metrics["AP"]
    assert ap["int8"] > 0.8 * ap["fp32"]

    nodes = onnx.load(path).graph.node
    makers = {output: node.op_type for node in nodes for output in node.output}
    integer = [makers.get(node.input[1]) == "DequantizeLinear" for node in nodes if node.op_type == "Conv"]
    assert integer.count(False) == len(detlab.load(trained).head.outputs()) < integer.count(True)
    assert [makers["boxes"], makers["scores"]] == ["Concat", "Sigmoid"]
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_int8_may_calibrate_on_the_validation_images(trained, shapes, tmp_path):
    shutil.copytree(shapes.parent, tmp_path / "data")
    data = tmp_path / "data" / shapes.name
    data.write_text(data.read_text().replace("images/train", "images/val"))
    assert detlab.export(trained, tmp_path / "model.onnx", int8=True, data=data).AP["int8"] > 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.relu() if x.shape[0] == 1 else x.tanh(), "differ from PyTorch's"),
        (lambda x: x * torch.nan, "not finite"),
        (torch.digamma, "cannot be exported.*digamma"),
    ],
)
def test_a_wrong_export_replaces_nothing(function, message, trained, tmp_path):
    model, path = detlab.load(trained), tmp_path / "model.onnx"
    next(iter(model.sites().values())).function = Elementwise(function)
    path.write_bytes(b"earlier")
    with pytest.raises(DetlabError, match=message):
        export_onnx(model, path, 64, dynamic=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"int8": True}, "Give --data"),
        ({"imgsz": 70}, "Try 80"),
        ({"opset": 9}, "opset is 9"),
        ({"layout": "yolo"}, "layout is 'yolo'"),
        ({"out": "model.safetensors"}, r"ends in \.onnx"),
        ({"out": None}, r"last\.onnx exists"),
    ],
)
def test_mistakes_in_options(options, message, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("last.onnx").touch()
    with pytest.raises(DetlabError, match=message):
        detlab.export(trained, **{"out": "model.onnx"} | options)


def test_mistakes_with_a_file(static, shapes, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(static.read_bytes()[:999])
    foreign = onnx.load(static)
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    for file, options, message in [
        (tmp_path / "cut.onnx", {}, r"cut\.onnx has no 'detlab' metadata, so it is cut short"),
        (tmp_path / "foreign.onnx", {}, "Make it with `detlab export`"),
        (tmp_path / "absent.onnx", {}, "cannot be read"),
        (static, {"imgsz": 96}, "64 × 64 pixels only"),
        (static, {"act": "relu"}, "activations are fixed"),
        (static, {"device": 0}, "on the CPU"),
    ]:
        with pytest.raises(DetlabError, match=message):
            detlab.val(file, shapes, **options)


@pytest.mark.slow
def test_published_weights_keep_their_ap(real_data, tmp_path):
    weights, data = real_data / "weights/yolov5n.pt", real_data / "coco"
    ap = detlab.export(weights, tmp_path / "model.onnx", imgsz=160, data=data, int8=True, calibration_images=16).AP
    assert ap["fp32"] == pytest.approx(ap["pytorch"], abs=0.002)
    assert ap["int8"] > 0.9 * ap["fp32"] > 0.08


@pytest.mark.parametrize("task", [None, "detect"])
def test_ultralytics_stops_at_our_layout_and_is_told_why(task, static, val_images):
    ultralytics = pytest.importorskip("ultralytics")
    with pytest.raises(ValueError, match="--layout ultralytics"):
        ultralytics.YOLO(static, task=task).predict(val_images[0], verbose=False)


def test_a_damaged_file_is_refused_and_a_rewritten_one_is_not(static, tmp_path):
    content, graph = bytearray(static.read_bytes()), onnx.load(static)
    start = content.index(max((tensor.raw_data for tensor in graph.graph.initializer), key=len))
    content[start : start + 1024] = bytes(1024)
    (tmp_path / "damaged.onnx").write_bytes(content)
    with pytest.raises(DetlabError, match="damaged"):
        detlab.Predictor(tmp_path / "damaged.onnx")
    graph.doc_string = "edited"
    onnx.save(graph, tmp_path / "edited.onnx")
    assert detlab.Predictor(tmp_path / "edited.onnx").imgsz == 64


@pytest.mark.slow
def test_only_our_own_file_is_replaced_and_only_by_a_finished_export(static, trained, shapes, tmp_path):
    (tmp_path / "theirs.onnx").write_bytes(b"another tool's")
    with pytest.raises(DetlabError, match="not replaced"):
        detlab.export(trained, tmp_path / "theirs.onnx")
    ours, data = Path(shutil.copy(static, tmp_path)), shutil.copytree(shapes.parent, tmp_path / "data")
    image = next(data.glob("images/val/*"))
    image.write_bytes(image.read_bytes().replace(b"\xff\xda\x00\x0c\x03\x01", b"\xff\xda\x00\x0c\x03\x09"))  # its scan
    with pytest.raises(DetlabError, match=image.name):
        detlab.export(trained, ours, imgsz=32, data=data)
    assert ours.read_bytes() == static.read_bytes()
    assert detlab.export(trained, ours, imgsz=32).path.read_bytes() != static.read_bytes()


@pytest.mark.parametrize("keeps_checksum", [True, False])
def test_an_edited_export_is_not_replaced(keeps_checksum, static, trained, tmp_path):
    graph = onnx.load(static)
    graph.doc_string = "Edited."
    if not keeps_checksum:
        del graph.metadata_props[-1]
    onnx.save(graph, edited := tmp_path / "edited.onnx")
    with pytest.raises(DetlabError, match="not replaced"):
        detlab.export(trained, edited)
    assert onnx.load(edited) == graph


def test_an_image_that_fills_the_rows_of_an_nms_free_file_is_named(lively, tiny, val_images, tmp_path, capsys):
    file = tmp_path / "dual.yaml"
    file.write_text(Path(tiny["model"]).read_text().replace("bins: 4", "bins: 1, end_to_end: true"))
    export_onnx(lively(file), tmp_path / "model.onnx", 128, layout="ultralytics")
    detlab.predict(tmp_path / "model.onnx", val_images[0], conf=0)
    assert "fills the file's 300 rows" in capsys.readouterr().err

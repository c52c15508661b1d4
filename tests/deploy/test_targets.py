import json
from pathlib import Path

import pytest
import torch

import detlab
from detlab.cli.main import main
from detlab.data.readers import read_data
from detlab.deploy import targets, vela
from detlab.deploy.export import export_model
from detlab.deploy.pricing import costs_on, deployed
from detlab.deploy.targets import find_target, register_target
from detlab.evaluation.scoring import score
from detlab.evaluation.validator import Validator
from detlab.models.activations import ACTIVATIONS
from detlab.utils.errors import DetlabError

U55 = "ethos-u55-256"
SHIPPED_ACTIVATIONS = [name for name in ACTIVATIONS if ACTIVATIONS[name].__module__ == "detlab.models.activations"]


@pytest.fixture(autouse=True)
def own_targets(monkeypatch):
    monkeypatch.setattr(targets, "TARGETS", dict(targets.TARGETS))


@pytest.mark.slow
def test_yolov8n_runs_wholly_on_the_ethos_u55():
    models = {act: detlab.build_model("yolov8n", nc=3, act=act) for act in ("silu", "leaky_relu", "hardswish", "relu")}
    costs = costs_on(find_target(U55), models, 320)
    for cost in costs.values():
        assert cost.fallbacks == {} and cost.estimated and cost.latency_ms is None
        assert sum(cost.cycles_by_layer.values()) == pytest.approx(cost.cycles, rel=0.001)
    assert costs["silu"].value > 1.2 * costs["hardswish"].value > 1.2 * costs["relu"].value


@pytest.mark.slow
@pytest.mark.parametrize("act", SHIPPED_ACTIVATIONS)
def test_every_activation_stays_on_the_npu_and_close_to_float(act, lively, tiny):
    target, model = find_target(U55), lively(tiny["model"], act=act)
    exported = export_model(model, target.format, (64, 64), layout="raw")
    images = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0)).numpy()
    contents = target.format.toolchain().quantise(exported.graph, [images])
    assert vela.estimate(contents[0], U55, head=5).fallbacks == {}
    integer, exact = target.format.toolchain().Runner(contents, 1)(images)[0], exported.network.session(images)[0]
    assert abs(integer - exact).mean() < 0.15 * exact.std()


@pytest.mark.slow
def test_an_operator_that_the_npu_lacks_is_counted(lively, tiny):
    model = lively(tiny["model"])
    in_float = export_model(model, find_target(U55).format, (64, 64), layout="raw").network
    convolutions = sum(isinstance(module, torch.nn.Conv2d) for module in model.modules())
    assert vela.estimate(in_float.contents[0], U55, head=5).fallbacks["CONV_2D"] == convolutions


@pytest.mark.slow
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "litert", "ncnn"])
def test_a_larger_model_costs_more_on_this_machine(target, tiny, tmp_path):
    (wide := tmp_path / "wide.yaml").write_text(Path(tiny["model"]).read_text().replace("out: 32", "out: 256"))
    models = {"small": detlab.build_model(tiny["model"], nc=3), "large": detlab.build_model(wide, nc=3)}
    small, large = costs_on(find_target(target), models, 128, seconds=0.2).values()
    assert not small.estimated and small.int8 == (target == "litert")
    assert 0 < small.latency_ms < large.latency_ms
    assert 3 * 128**2 < small.working_bytes <= large.working_bytes and small.weight_bytes < large.weight_bytes


def test_a_model_can_be_scored_as_it_is_deployed(trained, shapes):
    splits = read_data(shapes).splits
    network, validator = (
        deployed(detlab.load(trained), find_target(U55), 64, splits["train"]),
        Validator(splits["val"], 64),
    )
    assert score(validator.truth, validator.detections(network)).mAP > 0.9 * detlab.val(trained, shapes).metrics["AP"]


def test_a_board_of_ones_own_is_given_its_files_in_turns(tiny):
    seen = []

    @register_target("My-Board", format="litert", int8=True)
    def board(path):
        seen.append(path)
        return 3.0 if b'"silu"' in path.read_bytes() else 2

    models = {act: detlab.build_model(tiny["model"], act=act, nc=3) for act in ("silu", "relu")}
    costs = costs_on(find_target("my-board"), models, 32)
    assert {name: cost.value for name, cost in costs.items()} == {"silu": 3.0, "relu": 2.0}
    assert seen == seen[:2] * 3 and seen[0] != seen[1] and seen[0].suffix == ".tflite"


@pytest.mark.parametrize(("timer", "message"), [(lambda _: None, "gave None"), (lambda _: 1 / 0, "ZeroDivisionError")])
def test_a_boards_faults_are_named(timer, message, tiny):
    register_target("board")(timer)
    with pytest.raises(DetlabError, match=message):
        costs_on(find_target("board"), {"tiny": detlab.build_model(tiny["model"], nc=3)}, 32)


def test_mistakes_in_names():
    with pytest.raises(DetlabError, match="Did you mean 'ethos-u55-256'"):
        find_target("ethos_u55_256")
    with pytest.raises(DetlabError, match="is taken"):
        register_target("litert")
    with pytest.raises(DetlabError, match="Give the target a name"):
        register_target(print)


@pytest.mark.slow
def test_the_command_labels_an_estimate_and_takes_a_plug_in(trained, tmp_path, capsys):
    from ethosu.vela.architecture_features import Accelerator

    assert Accelerator.member_list() == vela.CONFIGURATIONS
    for target in (U55, "ethos-u65-256", "ethos-u85-128"):
        assert main(["model", str(trained), "--imgsz=64", f"--target={target}"]) == 0
        assert "cycles, by Vela's estimate" in capsys.readouterr().out
    plugin = tmp_path / "board.py"
    plugin.write_text("import detlab\ndetlab.register_target('board')(lambda path: 7.5)\n")
    assert main(["model", str(trained), "--imgsz=64", "--target=board", f"--plugin={plugin}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["cost"]["latency_ms"] == 7.5

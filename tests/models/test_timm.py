import pytest
import torch

from detlab.models.catalogue import build_model
from detlab.models.weights import load_weights, save_weights
from detlab.utils.errors import DetlabError

timm = pytest.importorskip("timm")


@pytest.fixture
def with_backbone(write_model):
    def write(model, stride=8, **arguments):
        backbone = [{"block": "Timm", "model": model, **arguments}, {"block": "Level", "stride": stride}]
        return write_model({"classes": 2, "backbone": backbone, "head": {"block": "Detect"}})

    return write


@pytest.mark.parametrize(
    ("name", "own"), [("test_resnet", "relu"), ("test_convnext", "gelu"), ("test_efficientnet", "silu")]
)
def test_a_backbone_keeps_its_own_activations_and_outputs(name, own, with_backbone):
    model, images = build_model(with_backbone(name)).eval(), torch.rand(2, 3, 64, 64)
    backbone, original = model.model[0], timm.create_model(name, features_only=True).eval()
    for parameter in backbone.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # timm starts some branches at zero
    original.load_state_dict(backbone.body.state_dict())
    assert {site.activation.name for key, site in model.sites().items() if key.startswith("model.0.")} == {own}
    torch.testing.assert_close(backbone(images), original((images - backbone.mean) / backbone.deviation))


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext"])
def test_activations_with_parameters_fit_every_site(name, with_backbone):
    model = build_model(with_backbone(name), act="acon_c")
    sum(level.sum() for level in model.model[0](torch.rand(2, 3, 64, 64))).backward()
    assert all(parameter.grad is not None for key, parameter in model.model[0].named_parameters() if key.endswith("p1"))


def test_pretrained_weights_are_fetched_once_and_never_for_a_saved_model(with_backbone, monkeypatch, tmp_path):
    create, fetched = timm.create_model, []

    def from_a_hub(name, pretrained, **arguments):
        model = create(name, **arguments)
        if pretrained:
            fetched.append(model)
        return model

    monkeypatch.setattr(timm, "create_model", from_a_hub)
    model = build_model(with_backbone("test_resnet", pretrained=True))
    save_weights(tmp_path / "w.safetensors", model)
    loaded = load_weights(tmp_path / "w.safetensors")
    assert len(fetched) == 1
    torch.testing.assert_close(loaded.model[0].body.state_dict(), fetched[0].state_dict())


@pytest.mark.parametrize(
    ("name", "stride", "message"),
    [
        ("resnet_18", 8, "Did you mean 'resnet18'"),
        ("hf-hub:timm/resnet18.a1_in1k", 8, "should match pattern"),
        ("test_resnet", 64, "Its strides are 2, 4, 8, 16, 32"),
    ],
)
def test_mistakes_are_named(name, stride, message, with_backbone):
    with pytest.raises(DetlabError, match=message):
        build_model(with_backbone(name, stride))


def test_feature_maps_that_timm_collects_at_an_activation_survive_the_swap(with_backbone):
    with torch.device("meta"):
        backbone = build_model(with_backbone("legacy_xception", stride=32), act="mish").model[0]
        assert len(backbone(torch.zeros(2, 3, 64, 64))) == len(backbone.output)


def test_an_activation_that_cannot_be_switched_is_refused(with_backbone, monkeypatch):
    monkeypatch.setattr(timm.models.resnet.BasicBlock, "forward", lambda self, x: torch.relu(self.conv1(x)))
    with pytest.raises(DetlabError, match="calls relu directly"):
        build_model(with_backbone("resnet10t"))


def test_a_level_must_be_picked(write_model):
    with pytest.raises(DetlabError, match="pick one with a Level"):
        build_model(write_model({"backbone": [{"block": "Timm", "model": "test_resnet"}], "head": {"block": "Detect"}}))

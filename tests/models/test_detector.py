import pytest
import torch
import torch.nn.functional as F
from torch import nn

from detlab.models.catalogue import build_model
from detlab.models.summary import count_parameters
from detlab.utils.errors import DetlabError


def test_later_rules_win_over_regions_names_and_patterns(small, write_model):
    model = build_model(write_model(small), act="relu,backbone=mish,stem=elu(2),model.3.cv3.*=gelu,*.m.0.cv2=tanh")
    names = model.site_activations()
    assert names["model.0.act"] == "elu(alpha=2.0)"
    assert [names[f"model.1.{site}.act"] for site in ("cv1", "m.0.cv1", "m.0.cv2")] == ["mish", "mish", "tanh"]
    assert names["model.2.act"] == names["model.3.cv2.0.0.act"] == "relu"
    assert names["model.3.cv3.1.1.act"].startswith("gelu")


def test_a_rule_that_matches_no_site_is_an_error(small, write_model):
    with pytest.raises(DetlabError, match=r"'bakbone' matches nothing.*Did you mean 'backbone'"):
        build_model(write_model(small), act="bakbone=relu")


def test_a_failed_build_leaves_nothing_behind(small, write_model):
    with pytest.raises(DetlabError):
        build_model(write_model(small | {"activation": "relu"}), act="model.99=mish")
    assert set(build_model(write_model(small)).site_activations().values()) == {"silu"}


@pytest.mark.parametrize(
    ("act", "each_channel"), [("prelu", 1), ("swish_beta(learnable=true)", 1), ("acon_c", 3), ("frelu", 11)]
)
def test_activations_have_their_own_parameters_and_shift_no_other(act, each_channel, small, write_model):
    plain, model = build_model(write_model(small), seed=3), build_model(write_model(small), act=act, seed=3)
    channels = sum(site.channels for site in model.sites().values())
    assert count_parameters(model) - count_parameters(plain) == each_channel * channels
    assert all(torch.equal(tensor, model.state_dict()[name]) for name, tensor in plain.state_dict().items())


def test_weights_follow_the_seed_and_not_the_global_generator(small, write_model):
    before = torch.get_rng_state()
    first, again, other = (build_model(write_model(small), seed=seed).model[0].conv.weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_fusing_keeps_outputs_and_sites_and_leaves_the_original(small, write_model, settle):
    small["neck"].insert(0, {"block": "GELAN", "out": 8, "hidden": 8, "width": 8})
    small["neck"].insert(0, {"block": "C2fCIB", "out": 8, "large_kernel": True})
    small["head"]["end_to_end"] = True
    model = build_model(write_model(small), act="prelu,neck=mish")
    images = settle(model, side=16)
    fused = model.fused().fused()
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    assert isinstance(model.model[0].bn, nn.BatchNorm2d)
    assert fused.site_activations() == model.site_activations()
    torch.testing.assert_close(fused.decode(fused(images)), model.decode(model(images)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "row", [{"block": "C2PSA"}, {"block": "PSA"}, {"block": "A2C2f"}, {"block": "C3k2", "attention": True}]
)
@pytest.mark.parametrize(("act", "function"), [("silu", F.silu), ("gelu", F.gelu)])
def test_gated_feed_forward_is_swiglu_or_geglu(row, act, function, small, write_model):
    small["neck"].append(row | {"out": 96})
    plain = build_model(write_model(small))
    small["neck"][-1]["gated"] = True
    model = build_model(write_model(small), act=f"relu,*.gate={act}").eval()
    site = next(site for site in model.sites() if site.endswith(".gate.act"))
    layer, x = model.get_submodule(site.removesuffix(".gate.act")), torch.randn(2, 48, 3, 3)
    gate = function(layer.gate.bn(layer.gate.conv(x)))
    torch.testing.assert_close(layer(x), layer.proj(gate * layer.value(x)))
    assert count_parameters(model.model[3]) == pytest.approx(count_parameters(plain.model[3]), rel=0.01)


def test_the_stride_leaves_whole_areas_for_attention(small, write_model):
    small["neck"].append({"block": "A2C2f", "out": 16, "areas": 4})
    assert build_model(write_model(small)).stride == 8

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from detlab.models.curves import curve, list_activations
from detlab.models.sites import parse_activation, parse_rules
from detlab.utils.errors import DetlabError

POINTS = torch.tensor([-4, -1.28, 0, 1, 4], dtype=torch.float64)
LINE = torch.linspace(-8, 8, 160_001, dtype=torch.float64)
DEFINITIONS = {
    "swish": lambda x: x / (1 + (-x).exp()),
    "leaky_relu": lambda x: torch.where(x > 0, x, 0.1 * x),
    "hardswish": lambda x: x * F.relu6(x + 3) / 6,
    "relu": lambda x: x.clamp(min=0),
    "relu6": lambda x: x.clamp(0, 6),
    "elu": lambda x: torch.where(x > 0, x, x.exp() - 1),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "mish": lambda x: x * x.exp().log1p().tanh(),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "tanh": torch.tanh,
    "identity": lambda x: x,
    "swish_beta": F.silu,
    "swish_beta(2, learnable=true)": lambda x: x * (2 * x).sigmoid(),
    "prelu": lambda x: torch.where(x > 0, x, 0.25 * x),
    "acon_c": F.silu,
}


def values_of(text, x):
    return curve(parse_activation(text), x)[0]


def test_silu_has_its_known_values_gradients_and_minimum():
    values, gradients = curve(parse_activation("silu"), POINTS)
    assert values.tolist() == pytest.approx([-0.0719, -0.2785, 0, 0.7311, 3.9281], abs=5e-5)
    assert gradients.tolist() == pytest.approx([-0.0527, -0.0003, 0.5, 0.9277, 1.0527], abs=5e-5)
    least, place = values_of("silu", LINE).min(dim=0)
    assert (least.item(), LINE[place].item()) == pytest.approx((-0.2785, -1.2785), abs=1e-4)


def test_relu_has_no_gradient_up_to_zero():
    assert curve(parse_activation("relu"), POINTS)[1].tolist() == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("text", DEFINITIONS)
def test_each_follows_its_definition(text):
    torch.testing.assert_close(values_of(text, LINE[::100]), DEFINITIONS[text](LINE[::100]))


@pytest.mark.parametrize("name", sorted(set(torch.nn.modules.activation.__all__) - {"GLU", "MultiheadAttention"}))
def test_every_activation_of_torch_can_be_named_and_stored(name):
    arguments = {
        "Threshold": (0.1, -2.0),
        "Hardtanh": (-2.0, 3.0),
        "Softmax": (1,),
        "Softmin": (1,),
        "LogSoftmax": (1,),
    }
    given, x = arguments.get(name, ()), torch.linspace(-5, 5, 24).view(1, 2, 3, 4)
    stored = str(parse_activation(f"nn.{name}{given}"))
    torch.testing.assert_close(parse_activation(stored).build(2).eval()(x), getattr(torch.nn, name)(*given).eval()(x))


def test_quick_gelu_stays_near_gelu():
    assert 0.02 < (values_of("quick_gelu", LINE) - values_of("gelu", LINE)).abs().max() < 0.021


def test_frelu_is_the_larger_of_a_pixel_and_a_mix_of_its_neighbours():
    frelu, x = parse_activation("frelu").build(channels=2).eval(), torch.zeros(1, 2, 3, 3)
    torch.nn.init.ones_(frelu.conv.weight)
    x[0, 0, 1, 1], x[0, 1, 1, 1] = 1, -1
    expected = torch.stack([torch.ones(3, 3), torch.zeros(3, 3)])
    expected[1, 1, 1] = -1
    torch.testing.assert_close(frelu(x)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("Swish", "silu"),
        ("torch.nn.SiLU(inplace=True)", "silu"),
        ("torch.nn.modules.activation.Mish()", "mish"),
        ("leaky_relu", "leaky_relu(negative_slope=0.1)"),
        ("leaky-relu(2e-1)", "leaky_relu(negative_slope=0.2)"),
        ("nn.LeakyReLU(0.1, True)", "leaky_relu(negative_slope=0.1)"),
        ("nn.LeakyReLU()", "leaky_relu(negative_slope=0.01)"),
        ("nn.PReLU(64, 0.5)", "prelu(init=0.5)"),
        ("gelu(tanh)", "gelu(approximate='tanh')"),
    ],
)
def test_spellings(text, meaning):
    assert str(parse_activation(text)) == meaning


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sillu", "Did you mean 'silu'"),
        ("selu", "Write torch_selu"),
        ("", "empty"),
        ("relu(1)", "Too many arguments"),
        ("leaky_relu(slope=1)", "negative_slope"),
        ("leaky_relu(1e999)", "finite"),
        ("frelu(100001)", "less than or equal"),
        ("leaky_relu(0.1", "Cannot read"),
        ("leaky_relu(print(1))", "Cannot read"),
        ("__import__('os').getcwd()", "Cannot read"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(DetlabError, match=message):
        parse_rules(text)


PIECES = [*DEFINITIONS, "nn.", "neck", "model.1", *"(),=*.-[]{}'\0 ", "0.2", "True", "beta", "()", "(1)", "**"]


@given(
    st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.text(max_size=8), min_size=8, max_size=8)
)
@pytest.mark.slow
def test_any_text_is_refused_or_can_be_written_and_read_again(texts):
    for text in texts:
        try:
            rules = parse_rules(text)
        except DetlabError:
            continue
        assert parse_rules(",".join(map(str, rules))) == rules


@pytest.mark.slow
def test_the_listing_defines_and_plots_every_activation(tmp_path):
    listing = list_activations(plot=tmp_path / "curves.svg")
    drawn = (tmp_path / "curves.svg").read_text()
    assert len(listing.activations) >= 16
    assert all(f"<!-- {entry.name} -->" in drawn for entry in listing.activations[:16])
    assert all(entry.definition for entry in listing.activations[:16])
    with pytest.raises(DetlabError, match=r"\.png"):
        list_activations(plot=tmp_path / "curves.txt")


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_only_an_earlier_plot(suffix, tmp_path):
    path = tmp_path / f"curves.{suffix}"
    list_activations(["relu"], plot=path)
    first = path.read_bytes()
    list_activations(["silu"], plot=path)
    assert path.read_bytes() != first
    path.write_bytes(b"a user's picture")
    with pytest.raises(DetlabError, match="not replaced"):
        list_activations(["relu"], plot=path)
    assert path.read_bytes() == b"a user's picture"

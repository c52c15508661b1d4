"""Where a block is written another way for speed, both ways give the same values and gradients."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from detlab.models.blocks.conv import Conv, folded_conv
from detlab.models.blocks.resampling import Upsample


def assert_same(found, expected, *inputs):
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (found, expected)))


@given(
    out=st.sampled_from([4, 16, 24, 32, 48]),
    kernel=st.integers(1, 7),
    stride=st.integers(1, 3),
    padding=st.integers(0, 3),
    width=st.sampled_from([20, 32, 96]),
)
def test_a_folded_convolution_is_the_plain_one(out, kernel, stride, padding, width):
    conv = nn.Conv2d(3, out, kernel, stride, padding, bias=False).double()
    x = torch.randn(2, 3, 9, width, dtype=torch.double, requires_grad=True)
    assert_same(folded_conv(conv, x), conv(x), x, conv.weight)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "shape"), [(3, 2, 1, (64, 24, 3, 3)), (6, 2, 2, (64, 24, 6, 3))]
)
def test_a_stem_is_folded_to_the_tensor_cores_width(monkeypatch, kernel, stride, padding, shape):
    conv, x = nn.Conv2d(3, 16, kernel, stride, padding, bias=False), torch.randn(2, 3, 16, 32, requires_grad=True)
    expected, shapes, conv2d = conv(x), [], torch.conv2d
    monkeypatch.setattr(
        nn.functional, "conv2d", lambda x, weight, *rest: shapes.append(weight.shape) or conv2d(x, weight, *rest)
    )
    assert_same(folded_conv(conv, x), expected, x)
    assert shapes == [shape]


@pytest.mark.parametrize("factor", [2, 3])
def test_upsampling_as_a_broadcast_is_the_nearest_neighbour(monkeypatch, factor):
    block, x = Upsample(4, factor), torch.randn(2, 4, 3, 5, requires_grad=True)
    expected = block(x)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert_same(block(x), expected, x)


def test_a_conv_gets_the_same_gradient_through_a_concatenation_in_bf16():
    block = Conv(8, 16, activation=lambda _: nn.SiLU()).to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 6, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (torch.cat([y, y.detach()], dim=1) for y in (block(x), block.act(block.bn(block.conv(x)))))
    weights = torch.randn_like(found)
    gradients = (torch.autograd.grad(each, x, weights, retain_graph=True)[0] for each in (found, expected))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)

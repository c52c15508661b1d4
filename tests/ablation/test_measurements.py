from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import detlab
from detlab.ablation.arms import data_reader, plan_arm
from detlab.ablation.costs import peak_bytes
from detlab.ablation.diagnostics import diagnose, site_shares
from detlab.ablation.summary import CurveBand
from detlab.ablation.work import Run, seconds_left
from detlab.data.dataset import spread_sample
from detlab.training.schedule import Phase

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plan(small):
    return plan_arm("relu", {key: small[key] for key in small.keys() - {"draws"}} | {"act": "relu"}, {}, data_reader())


@pytest.mark.parametrize(
    ("act", "dead", "zeros", "saturated"),
    [("relu", 0.25, 0.25, 0.25), ("leaky_relu", 0, 0, 0), ("relu6", 0.75, 0.25, 0.75), ("sigmoid", 0.75, 0, 0.75)],
)
def test_shares_of_a_layer_with_known_inputs(act, dead, zeros, saturated, tiny):
    """Of the first layer's 16 channels, 4 get inputs near −30, 8 near 30, and 4 near 1."""
    model = detlab.build_model(tiny["model"], act=act)
    with torch.no_grad():
        model.model[0].bn.bias.copy_(torch.tensor([-30] * 4 + [30] * 8 + [1] * 4))
        model.model[0].bn.weight.fill_(0.2)
    images = torch.rand(2, 2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert site_shares(model, list(images))[0] == (dead, zeros, 0.25, saturated)


def test_no_gradient_passes_a_dead_layer(plan):
    model = detlab.build_model(plan.settings.model, act="relu", nc=3)
    with torch.no_grad():
        model.model[1].bn.bias.fill_(-1000)
    layers = diagnose(model, plan)
    assert [layer.region for layer in layers] == ["backbone"] * 4 + ["neck", "head"]
    assert [layer.gradient_norm for layer in layers[:2]] == [0, 0]
    assert layers[1].dead_channels == 1
    assert layers[-1].gradient_norm > 0


def test_peak_memory_counts_live_tensors_and_no_views():
    held = torch.zeros(5000)

    def work():
        first = torch.zeros(1000)
        second = first + 1
        del first
        (second * 2).add_(held[:1000]).view(10, 100)

    assert peak_bytes(work, torch.device("cpu")) == 2 * 4000


def test_costs_describe_each_arm(finished, tiny):
    cost = finished.details["silu"].cost
    assert cost.parameters == sum(each.numel() for each in detlab.build_model(tiny["model"], nc=3).parameters())
    assert 0 < cost.latency.low <= cost.latency.median <= cost.latency.high
    assert cost.peak_bytes > 4 * 4 * cost.parameters  # weights, gradients and the optimiser's two memories


def test_the_estimate_counts_what_is_left_by_image_area(plan, finished, tmp_path):
    plan, cost = replace(plan, phases=[Phase(0.5, 32), Phase(1, 64)]), finished.details["silu"].cost
    run, cost = Run("relu", plan.settings, tmp_path, steps=100), replace(cost, images_per_second=8 / 0.9)
    assert seconds_left(run, plan, cost) == pytest.approx(50 / 4 + 50)
    (tmp_path / "metrics.csv").write_text("epoch,step,AP\n1,40,\n2,80,0.5\n")
    assert seconds_left(run, plan, cost) == pytest.approx(20)


def test_epochs_to_the_baseline(finished):
    band = CurveBand([2, 4, 6], [0.1, 0.5, 0.4], [], [])
    assert [band.reaches(target) for target in (0.1, 0.45, 0.6)] == [2, 4, None]
    curve, baseline = finished.details["silu"].AP_curve, finished.arms[0]
    assert (curve.epochs, curve.mean[-1]) == ([1, 2], pytest.approx(baseline.AP))
    assert [curve.low[-1], curve.high[-1]] == pytest.approx(sorted(run.AP for run in baseline.runs))


@given(most=st.integers(1, 30))
def test_a_sample_keeps_each_image_with_its_boxes(plan, most):
    dataset = plan.data.splits["train"]
    sample = spread_sample(dataset, most)
    assert len(set(sample.files)) == min(most, len(dataset))
    for index, file in enumerate(sample.files):
        original = dataset.boxes[dataset.box_images == dataset.files.index(file)]
        assert np.array_equal(sample.boxes[sample.box_images == index], original)

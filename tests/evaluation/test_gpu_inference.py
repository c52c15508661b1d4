"""Inference on a GPU gives what it gives on the CPU."""

import warnings

import numpy as np
import pytest
import torch

import detlab
from detlab.deploy.latency import latencies
from detlab.evaluation.inference import TorchNetwork
from detlab.evaluation.postprocess import Thresholds, select
from detlab.models.accelerated import above
from detlab.models.weights import save_weights

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
GPU = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """An untrained model whose outputs follow its input."""
    model, path = detlab.build_model("yolov8n", nc=3), tmp_path_factory.mktemp("gpu") / "model.safetensors"
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1.0
                module.weight.fill_(0.5)
        model(torch.rand(8, 3, 128, 128, generator=torch.Generator().manual_seed(0)))
    save_weights(path, model.eval())
    return path


@pytest.fixture(scope="module")
def images():
    """In batches of 8, these make full batches, one that is filled up, and one that runs without cuDNN."""
    random, sizes = np.random.default_rng(0), [(128, 128)] * 19 + [(96, 128)] * 8 + [(128, 60)]
    return [random.integers(0, 256, (*sizes[index], 3), np.uint8) for index in random.permutation(len(sizes))]


def crowd(images):
    generator = torch.Generator().manual_seed(0)
    corners = 200 * torch.rand(images, 600, 2, generator=generator)
    boxes = torch.cat([corners, corners + 20 + 40 * torch.rand(corners.shape, generator=generator)], dim=-1)
    return boxes, torch.randint(0, 100, (images, 600, 5), generator=generator) / 100  # with ties


@pytest.mark.parametrize(("most", "iou", "multi_label"), [(300, 0.7, True), (100, 0.05, True), (None, 0.5, False)])
def test_nms_keeps_the_same_boxes(most, iou, multi_label):
    thresholds, dense = Thresholds(conf=0.1, iou=iou, max_detections=most, multi_label=multi_label), crowd(16)
    expected = select(above(*dense, 0.1), 16, thresholds, suppress=True)
    found = select(above(*(each.to(GPU) for each in dense), 0.1), 16, thresholds, suppress=True)
    np.testing.assert_equal(found, expected)


def test_a_batch_waits_for_the_gpu_less_often_than_it_has_images():
    boxes, scores = (each.to(GPU) for each in crowd(32))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            select(above(boxes, scores, 0.1), 32, Thresholds(conf=0.1), suppress=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert 0 < sum("called a synchronizing" in str(warning.message) for warning in caught) <= 20


def test_fp32_is_exact_even_where_the_user_allows_tf32(weights, images, request):
    options = {"imgsz": 128, "conf": 0, "iou": 1, "max_detections": 20, "batch": 8, "amp": "off"}
    expected = detlab.Predictor(weights, device="cpu", **options)(images)
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    for found, wanted in zip(detlab.Predictor(weights, device=0, **options)(images), expected, strict=True):
        np.testing.assert_allclose(found.scores, wanted.scores, rtol=3e-4)
        assert np.abs(found.boxes - wanted.boxes[0]).max(axis=1).min() < 0.01
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32 and torch.backends.cudnn.enabled


@pytest.mark.parametrize("amp", ["auto", "bf16"])
def test_half_precision_is_close(weights, images, amp):
    options = {"imgsz": 128, "conf": 0, "iou": 1, "max_detections": 5, "batch": 8, "device": 0}
    half, exact = (detlab.Predictor(weights, amp=each, **options)(images) for each in (amp, "off"))
    assert 0 < np.median([np.abs(np.log(a.scores / b.scores)) for a, b in zip(half, exact, strict=True)]) < 0.15


def test_finding_nothing(weights, images):
    assert [len(each.scores) for each in detlab.Predictor(weights, conf=1, device=0)(images[:3])] == [0, 0, 0]


def test_latency_replays_a_graph(weights):
    network, calls = TorchNetwork(detlab.load(weights), GPU), []
    network.model.head.register_forward_hook(lambda *_: calls.append(None))
    (milliseconds,) = latencies([network], 128, seconds=0.1)
    assert 0 < milliseconds < 20 and len(calls) == 2


def test_running_out_of_memory_names_the_remedy(weights, images):
    predictor = detlab.Predictor(weights, imgsz=2048, batch=8, device=0)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(GPU) + 2**27
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(GPU).total_memory, GPU)
    try:
        with pytest.raises(detlab.DetlabError, match="--batch below 8"):
            predictor(images[:8])
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)

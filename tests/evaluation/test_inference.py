import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import detlab
from detlab.evaluation.inference import Picture, TorchNetwork, detect, exact_kernels
from detlab.evaluation.postprocess import Thresholds
from detlab.models import accelerated
from detlab.models.accelerated import AcceleratedDetector, above, one_dnn_forward
from detlab.models.blocks.conv import Conv
from detlab.models.sites import Site, parse_activation
from detlab.utils.errors import DetlabError

CPU = torch.device("cpu")


def noise(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def lively(name, **options):
    model = detlab.build_model(name, nc=3, **options)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.weight.fill_(0.5)
    model(noise(4, 3, 96, 96))
    return model.eval()


class Brightness:
    """A network whose one box has the brightness of the image's centre as its score."""

    classes, class_names, imgsz, nms_free, device = 1, None, None, False, CPU
    tile = None

    def __init__(self):
        self.shapes = []

    def padded_size(self, width, height):
        return width, height

    def __call__(self, images):
        self.shapes.append(images.shape)
        return torch.tensor([0.0, 0, 2, 2]).expand(len(images), 1, 4), images[:, :1, 0, :1]


def run(network, widths, **options):
    def read(job):
        return Picture(np.full((4, widths[job], 3), job + 1, np.uint8), (widths[job], 4))

    return list(
        detect(network, range(len(widths)), read, Thresholds(), count=len(widths), imgsz=64, workers=2, **options)
    )


@given(st.lists(st.sampled_from([4, 5, 6]), max_size=30), st.integers(1, 5), st.integers(1, 4))
def test_results_keep_the_order_of_their_images(widths, batch, window):
    results = run(Brightness(), widths, batch=batch, window=window)
    assert [(job, size[0], round(255 * found.scores[0])) for job, size, found in results] == [
        (job, width, job + 1) for job, width in enumerate(widths)
    ]


def test_images_of_mixed_shapes_make_full_batches():
    run(network := Brightness(), [4, 5, 6] * 8, batch=4, window=4)
    assert [shape[0] for shape in network.shapes] == [4] * 6


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_names_the_remedy(allocate):
    class Greedy(Brightness):
        def __call__(self, images):
            allocate(2**58)

    with pytest.raises(DetlabError, match=r"Out of memory on cpu\. Give a --batch below 2"):
        run(Greedy(), [4, 4], batch=2)


@pytest.mark.parametrize(("name", "act"), [(None, "silu"), (None, "prelu"), (None, "frelu"), ("yolo26n", "silu")])
@torch.no_grad()
def test_candidates_are_those_of_the_plain_detector(tiny, name, act):
    model, images = lively(name or tiny["model"], act=act), noise(2, 3, 64, 96)
    boxes, scores = model.decode(model(images))
    fast = AcceleratedDetector(model, CPU, torch.float32)
    assert bool(fast.branches) == (act != "frelu")
    for conf in (0, float(scores.amax(dim=-1).flatten().topk(20).values[-2:].mean()), 1):
        torch.testing.assert_close(fast.candidates(images, conf), above(boxes, scores, conf), atol=0.01, rtol=1e-3)


@pytest.mark.parametrize("act", ["silu", "relu", "hardswish", "mish"])
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@torch.no_grad()
def test_one_call_of_one_dnn_equals_a_conv(act):
    block, x = Conv(8, 16, 3, 2, groups=2, activation=Site).eval(), 8 * noise(2, 8, 9, 7)
    block.act.fill(parse_activation(act))
    block.bn.bias.fill_(0.3)
    block.fuse()
    torch.testing.assert_close(one_dnn_forward(block, torch.float32)(x), block(x))


@pytest.mark.parametrize("one_dnn", [False, True])
@torch.no_grad()
def test_bf16_is_close_and_decodes_in_fp32(tiny, monkeypatch, one_dnn):
    if not one_dnn:
        monkeypatch.setattr(accelerated, "_one_dnn_has_bf16", lambda: False)
    elif not accelerated._one_dnn_has_bf16():
        pytest.skip("this CPU has no bf16")
    model, images = lively(tiny["model"]), noise(1, 3, 64, 64)
    half, exact = (TorchNetwork(model, CPU, each).model.candidates(images, 0) for each in ("bf16", "off"))
    torch.testing.assert_close(half.boxes, exact.boxes, atol=0.3, rtol=0)
    torch.testing.assert_close(half.scores, exact.scores, atol=0, rtol=0.05)
    assert not torch.equal(half.scores, exact.scores) and not torch.equal(half.scores, half.scores.bfloat16().float())


def test_a_batch_on_each_core_gives_the_same_and_leaves_the_threads_as_they_were(tiny, request):
    network, before = TorchNetwork(lively(tiny["model"]), CPU), torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(run(network, [20, 40, 64] * 3, batch=1))
        assert torch.get_num_threads() == threads
    np.testing.assert_equal(*results)


def test_tf32_is_off_inside_and_restored_afterwards(request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    with exact_kernels():
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


@pytest.mark.slow
def test_nms_does_not_import_torchvision_and_does_not_hinder_it():
    code = (
        "import sys; from detlab.evaluation.postprocess import load_nms; load_nms();"
        "assert 'torchvision' not in sys.modules; import torch, torchvision;"
        "assert len(torchvision.ops.nms(torch.tensor([[0., 0, 1, 1]] * 2), torch.ones(2), 0.5)) == 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(detlab.__file__).parents[1])

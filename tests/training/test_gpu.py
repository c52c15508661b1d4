"""What only a GPU can show. `make gpu` runs these."""

import itertools

import pytest
import torch

import detlab
from detlab.cfg.settings import Augment
from detlab.data import loader
from detlab.data.readers import read_data
from detlab.models.blocks.resampling import Upsample
from detlab.training import trainer
from detlab.training.cuda_graph import GraphedStep
from detlab.training.optimizers import OPTIMIZERS
from detlab.utils.errors import DetlabError, StoppedError
from detlab.utils.seeding import torch_seeded

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def distance(first, second):
    return (first - second).norm().item()


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_amp_gives_nearly_the_fp32_loss_and_gradient(make_step, amp):
    (exact, arguments), (mixed, _) = make_step("cuda"), make_step("cuda", amp=amp)
    for index in range(12):  # a new head predicts the same everywhere, so rounding alone would decide the assignment
        exact(*arguments(index))
    mixed.load_state_dict(exact.state_dict())
    mixed.loss_scale.fill_(8)
    for step in (exact, mixed):
        step.loss_sums.zero_()
        step(*arguments(0), update=False)
    torch.testing.assert_close(mixed.loss_sums, exact.loss_sums, rtol=0.05, atol=0)
    assert torch.cosine_similarity(exact.flat.gradients, mixed.flat.gradients, dim=0) > 0.95


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("amp", ["off", "bf16", "fp16"])
def test_replay_equals_eager_while_the_schedule_moves(make_step, optimizer, amp):
    options = {"optimizer": optimizer, "amp": amp, "ema": 0.99}
    eager, arguments = make_step("cuda", **options)
    captured = GraphedStep(make_step("cuda", **options)[0])
    for index in range(8):
        captured.step.load_state_dict(eager.state_dict())
        start = eager.flat.values.clone()
        for step in (eager, captured):
            step(*arguments(index, 32 if index < 4 else 64), index % 2 == 1)
        assert distance(captured.step.flat.values, eager.flat.values) <= 0.1 * distance(eager.flat.values, start)
    assert not captured.failed


@pytest.mark.parametrize("model", ["yolov5n", "yolov8n", "yolo26n"])
def test_neither_the_loader_nor_the_step_waits_for_the_device(make_step, shapes, model):
    step, arguments = make_step("cuda", model=model, amp="fp16", ema=0.99)
    train, numbers = read_data(shapes).splits["train"], arguments(0)[2]
    batches = loader.Loader(train, Augment(mixup=0.5), batch=8, imgsz=64, seed=0, device=numbers.device, workers=1)
    step(*batches.batch(0, 64), numbers)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(*batches.batch(1, 64), numbers)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.updates + step.skipped == 2


@pytest.mark.parametrize("way", [{}, {"compiled": True}, {"decode_on_device": True}], ids=str)
def test_a_streamed_batch_is_the_cpus(shapes, monkeypatch, way):
    monkeypatch.setattr(loader, "cache_budget", lambda device: 0)
    train, options = read_data(shapes).splits["train"], {"batch": 8, "imgsz": 64, "seed": 0, "workers": 2}
    on_cpu = loader.Loader(train, Augment(), device=torch.device("cpu"), **options)
    on_gpu = loader.Loader(train, Augment(), device=torch.device("cuda"), **options, **way)
    for step in range(7):
        expected, found = on_cpu.batch(step, 64), on_gpu.batch(step, 64)
        assert torch.equal(found.targets.cpu(), expected.targets)
        error = (found.images.cpu() - expected.images).abs()
        assert error.mean() < 0.02 if "decode_on_device" in way else error.max() < 0.01


def test_a_captured_run_resumes_and_learns(tiny, shapes, tmp_path, stop_after, capsys):
    stop_after(100)
    with pytest.raises(StoppedError):
        detlab.train(**tiny | {"device": "cuda", "epochs": 70}, out=tmp_path)
    result = detlab.train(resume=True, out=tmp_path)
    assert "runs eagerly" not in capsys.readouterr().err
    assert result.steps == 210 and result.metrics["AP50"] > 0.5
    assert detlab.val(result.weights, shapes, device="cpu").metrics["AP"] == pytest.approx(
        result.metrics["AP"], abs=0.02
    )


def test_a_capture_that_cuda_refuses_leaves_training_on_its_stream(make_step):
    step, arguments = make_step("cuda")
    step.model.register_forward_pre_hook(lambda model, inputs: inputs[0] * inputs[0].max().item())
    captured = GraphedStep(step)
    captured(*arguments(0))
    assert captured.failed and step.updates == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    other = GraphedStep(make_step("cuda")[0])
    other(*arguments(0))
    assert not other.failed


def test_dropout_is_captured_and_follows_the_seed(make_step):
    detlab.register_activation("dropping")(torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.3)))
    (eager, arguments), graphed = make_step("cuda", act="dropping"), GraphedStep(make_step("cuda", act="dropping")[0])
    before = torch.cuda.get_rng_state()
    for index, step in itertools.product(range(3), (eager, graphed)):
        with torch_seeded(index, gpu=0):
            step(*arguments(index), update=False)
    assert not graphed.failed and torch.equal(torch.cuda.get_rng_state(), before)
    assert distance(graphed.step.flat.gradients, eager.flat.gradients) < 0.02 * eager.flat.gradients.norm()


def test_muon_ignores_a_scripts_choice_of_tf32(make_step, monkeypatch):
    (exact, arguments), (other, _) = make_step("cuda", model="yolov8n"), make_step("cuda", model="yolov8n")
    exact(*arguments(0), update=False)
    other.load_state_dict(exact.state_dict())
    exact.update(arguments(0)[2])
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    other.update(arguments(0)[2])
    assert torch.equal(other.flat.weights, exact.flat.weights)


def test_upsampling_stays_in_half_precision():
    with torch.autocast("cuda", torch.bfloat16):
        assert Upsample(8)(torch.ones(1, 8, 4, 4, device="cuda").bfloat16()).dtype == torch.bfloat16


def test_a_finished_run_gives_its_memory_back(tiny, tmp_path):
    held = []
    for run in range(3):
        detlab.train(**tiny | {"device": "cuda", "imgsz": 320}, out=tmp_path / str(run))
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert held[2] <= held[0] + 2**22


def test_a_lack_of_memory_at_the_full_size_shows_before_the_first_step(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "may_run_out_of_memory", lambda *_: True)
    assert detlab.train(**tiny | {"device": "cuda"}, out=tmp_path / "fits").steps == 6
    detlab.register_activation("greedy")(
        lambda x: x + x.new_empty(2**40 if x.shape[-1] > 64 and x.is_cuda else 1).dim()
    )
    with pytest.raises(DetlabError, match="Out of memory"):
        detlab.train(**tiny | {"device": "cuda", "imgsz": 256, "epochs": 10}, act="greedy", out=tmp_path / "run")
    assert not (tmp_path / "run/metrics.csv").exists()


def test_a_compiled_network_is_captured_and_learns(tiny, tmp_path, capsys):
    result = detlab.train(**tiny | {"device": "cuda", "epochs": 70}, compile=True, out=tmp_path)
    assert "runs eagerly" not in capsys.readouterr().err
    assert result.metrics["AP50"] > 0.5

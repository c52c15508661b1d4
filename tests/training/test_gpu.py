"""What only a GPU can show. `make gpu` runs these."""

import signal

import pytest
import torch

import detlab
from detlab.cfg.settings import Augment
from detlab.data import loader
from detlab.data.readers import read_data
from detlab.training import length
from detlab.training.capture import CapturedStep
from detlab.training.optimisers import OPTIMISERS
from detlab.utils.errors import StoppedError

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def distance(first, second):
    return (first - second).norm().item()


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_amp_gives_nearly_the_fp32_loss_and_gradient(make_step, amp):
    (exact, arguments), (mixed, _) = make_step("cuda"), make_step("cuda", amp=amp)
    for index in range(12):  # a new head predicts the same everywhere, so rounding alone would decide the assignment
        exact(*arguments(index))
    mixed.load(exact.state())
    mixed.loss_scale.fill_(8)
    for step in (exact, mixed):
        step.loss_sums.zero_()
        step(*arguments(0), update=False)
    torch.testing.assert_close(mixed.loss_sums, exact.loss_sums, rtol=0.05, atol=0)
    assert torch.cosine_similarity(exact.flat.gradients, mixed.flat.gradients, dim=0) > 0.95


@pytest.mark.parametrize("optimizer", OPTIMISERS)
@pytest.mark.parametrize("amp", ["off", "bf16", "fp16"])
def test_replay_equals_eager_while_the_schedule_moves(make_step, optimizer, amp):
    options = {"optimizer": optimizer, "amp": amp, "ema": 0.99}
    eager, arguments = make_step("cuda", **options)
    captured = CapturedStep(make_step("cuda", **options)[0])
    for index in range(8):
        captured.step.load(eager.state())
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


def test_a_streamed_batch_is_the_cpus(shapes, monkeypatch):
    monkeypatch.setattr(loader, "cache_budget", lambda device: 0)
    train, options = read_data(shapes).splits["train"], {"batch": 8, "imgsz": 64, "seed": 0, "workers": 2}
    on_cpu, on_gpu = (loader.Loader(train, Augment(), device=torch.device(d), **options) for d in ("cpu", "cuda"))
    for step in range(7):
        torch.testing.assert_close(
            on_gpu.batch(step, 64), on_cpu.batch(step, 64), check_device=False, atol=0.01, rtol=0
        )


def test_a_captured_run_resumes_and_learns(tiny, shapes, tmp_path, monkeypatch, capsys):
    advance = length.Length.advance

    def advance_and_stop(self, position, reserve):
        advance(self, position, reserve)
        if position.step == 100:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(length.Length, "advance", advance_and_stop)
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
    step.objective.model.register_forward_pre_hook(lambda model, inputs: inputs[0].cpu().cuda())
    captured = CapturedStep(step)
    captured(*arguments(0))
    assert captured.failed and step.updates == 1
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_compiled_network_is_captured_and_learns(tiny, tmp_path, capsys):
    result = detlab.train(**tiny | {"device": "cuda", "epochs": 70}, compile=True, out=tmp_path)
    assert "runs eagerly" not in capsys.readouterr().err
    assert result.metrics["AP50"] > 0.5

import math
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from detlab.cfg.settings import Augment
from detlab.data.loader import Loader
from detlab.data.readers import read_data
from detlab.training.capture import CapturedStep
from detlab.training.optimisers import OPTIMISERS


def snapshot(step):
    return {name: tensor.clone() for name, tensor in step.state().items()}


@pytest.mark.parametrize("optimizer", OPTIMISERS)
def test_the_whole_step_runs_on_the_meta_device(make_step, optimizer):
    """There, reading a value back, a shape that depends on values, and a stray CPU tensor all raise."""
    step, arguments = make_step("meta", optimizer=optimizer, ema=0.99, amp="fp16")
    step(*arguments(0), update=False)
    step(*arguments(1))
    assert all(tensor.is_meta for tensor in step.state().values())


def test_augmentation_runs_on_the_meta_device(shapes):
    dataset = read_data(shapes).splits["train"]
    loader = Loader(dataset, Augment(mixup=0.5), batch=4, imgsz=64, seed=0, device=torch.device("meta"), workers=1)
    images, targets = loader.batch(0, 64)
    assert images.is_meta and targets.is_meta and images.shape == (4, 3, 64, 64)


def traced(run):
    """Like a CUDA graph, a trace replays the recorded operations on the recorded tensors, and runs no Python."""
    graph = make_fx(run)()
    return torch.no_grad()(graph)


@pytest.mark.parametrize("optimizer", ["muon", "musgd"])
def test_a_replayed_step_equals_the_eager_one_while_the_schedule_moves(make_step, optimizer):
    eager, arguments = make_step(optimizer=optimizer, ema=0.99)
    captured = CapturedStep(make_step(optimizer=optimizer, ema=0.99)[0], traced)
    for index in range(4):
        eager(*arguments(index))
        captured(*arguments(index))
    assert not captured.failed
    torch.testing.assert_close(captured.step.state(), eager.state(), atol=2e-4, rtol=1e-3)


def test_capture_follows_new_sizes_more_boxes_and_accumulation(make_step):
    recorded = []
    eager, arguments = make_step(optimizer="sgd")
    captured = CapturedStep(make_step(optimizer="sgd")[0], lambda run: recorded.append(run) or run)
    for index, (size, copies, update) in enumerate([(32, 1, 0), (32, 1, 1), (32, 1, 1), (64, 1, 1), (64, 9, 1)]):
        images, targets, numbers = arguments(index, size)
        targets = torch.cat([targets + torch.tensor([0, 0, 0, 0, copy, copy]) for copy in range(copies)])
        for step in (eager, captured):
            step(images, targets, numbers, bool(update))
    assert len(recorded) == 4
    torch.testing.assert_close(captured.step.state(), eager.state(), atol=1e-4, rtol=1e-3)


def refuse(run):
    run()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("record", [refuse, lambda run: lambda: None, lambda run: lambda: (run(), run())])
def test_a_bad_capture_never_trains(make_step, record, capsys):
    eager, arguments = make_step()
    captured = CapturedStep(make_step()[0], record)
    for index in range(2):
        eager(*arguments(index))
        captured(*arguments(index))
    assert "runs eagerly" in capsys.readouterr().err
    torch.testing.assert_close(captured.step.state(), eager.state(), atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", OPTIMISERS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_step_changes_nothing(make_step, optimizer, poison):
    step, arguments = make_step(optimizer=optimizer, ema=0.99)
    for index in range(2):  # as the very first step, and later
        before, (images, targets, numbers) = snapshot(step), arguments(index)
        step(images.clone().index_fill_(2, torch.tensor(5), poison), targets, numbers)
        changed = {name for name, tensor in step.state().items() if not torch.equal(tensor, before[name])}
        assert {name for name in changed if "tracked" not in name} == {"skipped", "skipped_in_a_row"}
        step(images, targets, numbers)
    assert (step.updates, step.skipped, step.skipped_in_a_row) == (2, 2, 0)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_mixed_precision_gives_nearly_the_fp32_gradient(make_step, amp):
    (exact, arguments), (mixed, _) = make_step(), make_step(amp=amp)
    for index in range(12):  # a new head predicts the same everywhere, so rounding alone would decide the assignment
        exact(*arguments(index))
    mixed.load(exact.state())
    mixed.loss_scale.fill_(8)
    for step in (exact, mixed):
        step(*arguments(0), update=False)
    assert torch.cosine_similarity(exact.flat.gradients, mixed.flat.gradients, dim=0) > 0.95
    assert (mixed.flat.gradients.norm() / exact.flat.gradients.norm()).item() == pytest.approx(8, rel=0.1)


def test_fp16_overflow_halves_the_loss_scale(make_step):
    step, arguments = make_step(amp="fp16")
    step.loss_scale.fill_(2.0**40)
    step(*arguments(0, 32))
    assert (step.loss_scale, step.skipped) == (2.0**39, 1)
    assert all(tensor.isfinite().all() for tensor in step.state().values())


def test_gradients_add_up_until_an_update(make_step):
    step, arguments = make_step()
    weights = step.flat.weights.clone()
    step(*arguments(0), update=False)
    once = step.flat.gradients.clone()
    step(*arguments(0), update=False)
    assert torch.equal(step.flat.weights, weights) and torch.equal(step.flat.gradients, 2 * once)
    step(*arguments(0))
    assert not torch.equal(step.flat.weights, weights) and not step.flat.gradients.any()


def test_the_average_follows_the_published_ramp(make_step):
    step, arguments = make_step(ema=0.9999)
    step.updates.fill_(1999)
    before = step.average.clone()
    step(*arguments(0))
    decay = 0.9999 * (1 - math.exp(-1))
    torch.testing.assert_close(step.average, decay * before + (1 - decay) * step.flat.values)


def test_a_new_models_running_statistics_owe_nothing_to_their_initial_values(make_step):
    step, arguments = make_step()
    first, variances = step.objective.model.model[0], []
    for index in range(3):
        variances.append(first.conv(arguments(index)[0]).var(dim=(0, 2, 3)).detach())
        step(*arguments(index))
    torch.testing.assert_close(first.bn.running_var, torch.stack(variances).mean(dim=0), atol=1e-5, rtol=1e-3)


def failing_backend(graph, inputs):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize("backend", ["aot_eager", failing_backend])
def test_a_compiled_step_is_the_eager_one_also_where_compiling_fails(make_step, monkeypatch, backend):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    (eager, arguments), (compiled, _) = make_step(optimizer="sgd"), make_step(optimizer="sgd", compile=True)
    for index in range(3):
        eager(*arguments(index))
        compiled(*arguments(index))
    assert len(graphs) == 1 if backend == "aot_eager" else graphs
    torch.testing.assert_close(compiled.state(), eager.state(), atol=1e-4, rtol=1e-3)

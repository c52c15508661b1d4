import math
import weakref
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import detlab
from detlab.cfg.settings import Augment
from detlab.data.loader import Loader
from detlab.data.readers import read_data
from detlab.models.catalogue import build_model
from detlab.training.cuda_graph import GraphedStep
from detlab.training.optimizers import OPTIMIZERS
from detlab.training.step import TrainStep


def snapshot(step):
    return {name: tensor.clone() for name, tensor in step.state_dict().items()}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_whole_step_runs_on_the_meta_device(make_step, optimizer):
    """There, reading a value back, a shape that depends on values, and a stray CPU tensor all raise."""
    step, arguments = make_step("meta", optimizer=optimizer, ema=0.99, amp="fp16")
    step(*arguments(0), update=False)
    step(*arguments(1))
    assert all(tensor.is_meta for tensor in step.state_dict().values())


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
@pytest.mark.slow
def test_a_replayed_step_equals_the_eager_one_while_the_schedule_moves(make_step, optimizer):
    eager, arguments = make_step(optimizer=optimizer, ema=0.99)
    captured = GraphedStep(make_step(optimizer=optimizer, ema=0.99)[0], traced)
    for index in range(4):
        eager(*arguments(index))
        captured(*arguments(index))
    assert not captured.failed
    torch.testing.assert_close(captured.step.state_dict(), eager.state_dict(), atol=2e-4, rtol=1e-3)


def test_capture_follows_new_sizes_more_boxes_and_accumulation(make_step):
    recorded = []
    eager, arguments = make_step(optimizer="sgd")
    captured = GraphedStep(make_step(optimizer="sgd")[0], lambda run: recorded.append(run) or run)
    for index, (size, copies, update) in enumerate([(32, 1, 0), (32, 1, 1), (32, 1, 1), (64, 1, 1), (64, 9, 1)]):
        images, targets, numbers = arguments(index, size)
        targets = torch.cat([targets + torch.tensor([0, 0, 0, 0, copy, copy]) for copy in range(copies)])
        for step in (eager, captured):
            step(images, targets, numbers, bool(update))
    assert len(recorded) == 4  # forward and backward three times, and the update once
    torch.testing.assert_close(captured.step.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)


def refuse(run):
    run()
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("record", [refuse, lambda run: lambda: None, lambda run: lambda: (run(), run())])
def test_a_bad_capture_never_trains(make_step, record, capsys):
    eager, arguments = make_step()
    captured = GraphedStep(make_step()[0], record)
    for index in range(2):
        eager(*arguments(index))
        captured(*arguments(index))
    assert "runs eagerly" in capsys.readouterr().err
    torch.testing.assert_close(captured.step.state_dict(), eager.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_step_changes_nothing(make_step, optimizer, poison):
    step, arguments = make_step(optimizer=optimizer, ema=0.99)
    for index in range(2):  # as the very first step, and later
        before, (images, targets, numbers) = snapshot(step), arguments(index)
        step(images.clone().index_fill_(2, torch.tensor(5), poison), targets, numbers)
        changed = {name for name, tensor in step.state_dict().items() if not torch.equal(tensor, before[name])}
        assert {name for name in changed if "tracked" not in name} == {"skipped", "skipped_in_a_row"}
        step(images, targets, numbers)
    assert (step.updates, step.skipped, step.skipped_in_a_row) == (2, 2, 0)


@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_mixed_precision_gives_nearly_the_fp32_gradient(make_step, amp):
    (exact, arguments), (mixed, _) = make_step(), make_step(amp=amp)
    for index in range(12):  # a new head predicts the same everywhere, so rounding alone would decide the assignment
        exact(*arguments(index))
    mixed.load_state_dict(exact.state_dict())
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
    assert all(tensor.isfinite().all() for tensor in step.state_dict().values())


def test_gradients_add_up_until_an_update(make_step):
    step, arguments = make_step()
    weights = step.flat.weights.clone()
    step(*arguments(0), update=False)
    once = step.flat.gradients.clone()
    step(*arguments(0), update=False)
    assert torch.equal(step.flat.weights, weights) and torch.equal(step.flat.gradients, 2 * once)
    step(*arguments(0))
    assert not torch.equal(step.flat.weights, weights) and not step.flat.gradients.any()


def test_the_ema_follows_the_published_ramp(make_step):
    step, arguments = make_step(ema=0.9999)
    step.updates.fill_(1999)
    before = step.ema.clone()
    step(*arguments(0))
    decay = 0.9999 * (1 - math.exp(-1))
    torch.testing.assert_close(step.ema, decay * before + (1 - decay) * step.flat.values)


def test_a_new_models_running_statistics_owe_nothing_to_their_initial_values(make_step):
    step, arguments = make_step()
    first, variances = step.model.model[0], []
    for index in range(3):
        variances.append(first.conv(arguments(index)[0]).var(dim=(0, 2, 3)).detach())
        step(*arguments(index))
    torch.testing.assert_close(first.bn.running_var, torch.stack(variances).mean(dim=0), atol=1e-5, rtol=1e-3)


def failing_backend(graph, inputs):
    raise RuntimeError("no compiler")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", failing_backend])
def test_a_compiled_step_is_the_eager_one_also_where_compiling_fails(make_step, monkeypatch, capsys, backend):
    graphs = []

    def counting(graph, inputs, options):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    (eager, arguments), (compiled, _) = make_step(optimizer="sgd"), make_step(optimizer="sgd", compile=True)
    for index, boxes in enumerate([None, 1, 9]):
        images, targets, hyperparameters = arguments(index)
        for step in (eager, compiled):
            step(images, targets[:boxes], hyperparameters)
    assert len(graphs) == 2  # the model and the loss, whatever the number of boxes
    assert capsys.readouterr().err.count("cannot be compiled (no compiler)") == (0 if backend == "aot_eager" else 2)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
def test_chosen_and_registered_losses_compile_as_one_graph(make_step, monkeypatch, capsys):
    detlab.register_loss("doubled")(lambda usual, progress: usual | {"again": progress * usual["box"]})
    monkeypatch.setattr(
        torch, "compile", lambda function, options, run=torch.compile, **rest: run(function, backend="eager", **rest)
    )
    loss = {"box_loss": "siou", "class_loss": "focal(1.5)", "whole_loss": "doubled"}
    (eager, arguments), (compiled, _) = make_step(loss=loss), make_step(loss=loss, compile=True)
    for step in (eager, compiled):
        step(*arguments(1), update=False)
    assert "cannot be compiled" not in capsys.readouterr().err
    torch.testing.assert_close(compiled.loss_sums, eager.loss_sums)


@pytest.mark.parametrize("kind", ["gain", "bias", "output"])
def test_a_graph_that_leaves_one_small_group_frozen_is_refused(make_step, kind):
    step, arguments = make_step(optimizer="sgd")
    frozen = next(group.weights for group in step.flat.groups if group.kind == kind)

    def capture(run):
        def replay():
            before = frozen.clone()
            run()
            frozen.copy_(before)

        return replay

    graphed = GraphedStep(step, capture)
    graphed(*arguments(0))
    assert graphed.failed and step.updates == 1


def test_a_finished_step_frees_its_graphs_without_the_garbage_collector(make_step):
    step, arguments = make_step()
    graphed = GraphedStep(step, lambda run: run)
    graphed(*arguments(0))
    alive = weakref.ref(graphed)
    del graphed
    assert alive() is None


def test_an_update_of_yolov8n_takes_at_most_250_operations(make_step):
    class Counting(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            self.operations += not operation.is_view
            return operation(*arguments, **keywords or {})

    step = TrainStep(build_model("yolov8n"), make_step()[0].settings, torch.device("meta"))
    assert step.model.head.classes == 80
    with Counting() as counting:
        step.update(torch.zeros(4, device="meta"))
    assert 100 < counting.operations <= 250

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from detlab.training.optimizers import NEWTON_SCHULZ, orthogonalising_factors


def newton_schulz(matrix):
    """The iteration as it is published."""
    a, b, c = NEWTON_SCHULZ
    x = matrix.double() / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x.float()


@given(st.lists(st.tuples(st.integers(1, 64), st.integers(1, 300), st.integers(1, 64)), min_size=1, max_size=4))
def test_one_batch_of_any_shapes_equals_the_published_iteration(shapes):
    random = torch.Generator().manual_seed(0)
    stacks = [
        torch.randn(2, rows, rank, generator=random) @ torch.randn(2, rank, columns, generator=random)
        for rows, columns, rank in shapes
    ]
    for stack, factors in zip(stacks, orthogonalising_factors(stacks), strict=True):
        found = factors @ stack if stack.shape[1] <= stack.shape[2] else stack @ factors.mT
        torch.testing.assert_close(found, torch.stack([*map(newton_schulz, stack)]), atol=5e-3, rtol=0)


def run(step, references, updates=3):
    """Give the step and a plain copy of its model the same gradients. `references` steps the copy."""
    model = step.model
    twin = copy.deepcopy(model)
    step_twin = references(twin)
    random = torch.Generator().manual_seed(0)
    for _ in range(updates):
        gradients = step.flat.views(step.flat.gradients)
        for name, parameter in twin.named_parameters():
            parameter.grad = gradients[name].copy_(torch.randn(parameter.shape, generator=random)).clone()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), step.settings.clip)
        with torch.no_grad():
            step.update(torch.tensor([0.01, 0.01, 0.9, 0]))
            step_twin()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=2e-5, rtol=1e-4)


def groups(model, decay):
    """Only convolutions decay: no bias, no BatchNorm, and nothing of an activation."""
    decayed = [p for name, p in model.named_parameters() if p.dim() == 4 and ".act." not in name]
    others = [p for p in model.parameters() if not any(p is q for q in decayed)]
    return [{"params": decayed, "weight_decay": decay}, {"params": others, "weight_decay": 0}]


@pytest.mark.parametrize("act", ["prelu", "frelu"])
def test_sgd_and_adamw_equal_torchs(make_step, act):
    step, _ = make_step(optimizer="sgd", weight_decay=0.5, act=act)
    run(step, lambda twin: torch.optim.SGD(groups(twin, 0.5), 0.01, 0.9, nesterov=True).step)
    step, _ = make_step(optimizer="adamw", weight_decay=0.5, act=act)
    run(step, lambda twin: torch.optim.AdamW(groups(twin, 0.5), 0.01).step)


def orthogonal_steps(parameters, rate):
    means = [torch.zeros_like(parameter) for parameter in parameters]

    def step():
        for parameter, mean in zip(parameters, means, strict=True):
            direction = parameter.grad.lerp(mean.lerp_(parameter.grad, 0.1), 0.9).flatten(1)
            parameter -= rate(parameter) * newton_schulz(direction).view(parameter.shape)

    return step


def test_muon_orthogonalises_the_hidden_weights_only(make_step):
    def references(twin):
        hidden = [p for name, p in twin.named_parameters() if name.endswith("conv.weight")]
        rest = [p for name, p in twin.named_parameters() if not name.endswith("conv.weight")]
        muon = orthogonal_steps(hidden, lambda p: 0.01 * max(len(p) / p[0].numel(), 1) ** 0.5)
        adamw = torch.optim.AdamW(rest, 0.005, weight_decay=0)
        return lambda: (muon(), adamw.step())

    run(make_step(optimizer="muon", weight_decay=0, adamw_ratio=0.5)[0], references)


def test_musgd_adds_both_steps_and_triples_the_class_branches(make_step):
    def references(twin):
        rates = {id(p): 0.03 if ".cv3." in name and "model.5" in name else 0.01 for name, p in twin.named_parameters()}
        muon = orthogonal_steps([p for p in twin.parameters() if p.dim() == 4], lambda p: 0.2 * rates[id(p)])
        each = [{"params": [p], "lr": rates[id(p)]} for p in twin.parameters()]
        sgd = torch.optim.SGD(each, momentum=0.9, nesterov=True)
        return lambda: (muon(), sgd.step())

    run(make_step(optimizer="musgd", weight_decay=0)[0], references)

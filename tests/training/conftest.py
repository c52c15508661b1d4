import signal

import pytest
import torch

from detlab.cfg.loader import load_settings
from detlab.data.loader import Loader
from detlab.training.budget import Budget
from detlab.training.plan import make_plan
from detlab.training.step import TrainStep


@pytest.fixture
def make_step(tiny):
    """Gives a step on a device, and a function from a step's number to its arguments, with a schedule that moves."""

    def make(on="cpu", **options):
        plan, device = make_plan(load_settings(tiny | {"amp": "off", "momentum": 0.9} | options)), torch.device(on)
        settings = plan.settings
        train = plan.data.splits["train"]
        loader = Loader(train, settings.augment, batch=8, imgsz=64, seed=0, device=torch.device("cpu"), workers=1)

        def arguments(index, size=64):
            numbers = torch.tensor([0.01 / (index + 1), 0.02 / (index + 2), 0.8 + 0.01 * index, index / 10])
            return [tensor.to(device) for tensor in (*loader.batch(index, size), numbers)]

        return TrainStep(plan.model, settings, device), arguments

    return make


@pytest.fixture
def stop_after(monkeypatch):
    """Gives a function that arranges for SIGTERM to come after a step."""

    def arrange(step):
        advance = Budget.advance

        def advance_and_signal(self, step_seconds):
            advance(self, step_seconds)
            if self.state.step == step:
                signal.raise_signal(signal.SIGTERM)

        monkeypatch.setattr(Budget, "advance", advance_and_signal)

    return arrange

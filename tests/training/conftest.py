import pytest
import torch

from detlab.cfg.loader import load_settings
from detlab.data.loader import Loader
from detlab.training.batch_norm import training_copy
from detlab.training.losses.objective import DetectionObjective
from detlab.training.plan import make_plan
from detlab.training.step import Step


@pytest.fixture
def make_step(tiny):
    """Gives a step on a device, and a function from a step's number to its arguments, with a schedule that moves."""

    def make(on="cpu", **options):
        plan, device = make_plan(load_settings(tiny | {"amp": "off", "momentum": 0.9} | options)), torch.device(on)
        settings = plan.settings
        model = training_copy(plan.model, settings, device)
        train = plan.data.splits["train"]
        loader = Loader(train, settings.augment, batch=8, imgsz=64, seed=0, device=torch.device("cpu"), workers=1)

        def arguments(index, size=64):
            numbers = torch.tensor([0.01 / (index + 1), 0.02 / (index + 2), 0.8 + 0.01 * index, index / 10])
            return [tensor.to(device) for tensor in (*loader.batch(index, size), numbers)]

        return Step(model, DetectionObjective(model, settings.loss, compiled=settings.compile), settings), arguments

    return make

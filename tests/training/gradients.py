"""The gradients of one global batch, on however many ranks this is run."""

import json
import sys

import torch

from detlab.cfg.loader import load_settings
from detlab.data.loader import Loader
from detlab.training.plan import make_plan
from detlab.training.step import TrainStep
from detlab.utils import ranks


def gradients(options):
    """With BatchNorm held fixed for two kinds of head, and with it synchronised."""
    found = []
    for change in ({}, {"model": "yolov5n"}, {"sync_bn": True}):
        plan = make_plan(load_settings(options | change | {"amp": "off"}))
        settings, train = plan.settings, plan.data.splits["train"]
        step = TrainStep(plan.model, settings, plan.device)
        step.model.train(settings.sync_bn)
        loader = Loader(
            train, settings.augment, batch=8, imgsz=64, seed=0, device=plan.device, workers=1, rows=ranks.mine()
        )
        step(*loader.batch(0, 64), torch.zeros(4), update=False)
        found += [step.flat.gradients, step.flat.statistics]
    return found


if __name__ == "__main__":
    with ranks.joined(torch.device("cpu")):
        result = gradients(json.loads(sys.argv[1]))
        ranks.on_first(lambda: torch.save(result, sys.argv[2]))

"""Users' own losses and optimizers."""

import csv
import json
import subprocess
import sys

import pytest
import torch
import yaml

import detlab
from detlab.cfg.loader import load_settings
from detlab.training.cuda_graph import GraphedStep
from detlab.training.plan import make_plan
from detlab.utils.errors import DetlabError, StoppedError

PLUGIN = """
import detlab, torch

@detlab.register_loss("corners")
def corners(predicted, truth, gain=0.1):
    return gain * (predicted - truth).abs().mean(dim=1)

@detlab.register_loss("calm")
def calm(predictions, usual):
    return usual | {"logits": 0.01 * predictions.class_logits.square().mean()}

@detlab.register_optimizer("signs")
class Signs(torch.optim.Optimizer):
    def __init__(self, params, lr=0.003, beta=0.5):
        super().__init__(params, {"lr": lr, "beta": beta, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                mean = self.state[p].setdefault("mean", torch.zeros(p.numel())).lerp_(p.grad.view(-1), group["beta"])
                p.data = p.data - group["lr"] / group["count"] * mean.sign().view(p.shape)
"""
OWN = {"optimizer": "signs(beta=0.2)", "loss": {"box_loss": "corners(0.2)", "whole_loss": "calm"}}


def register(source=PLUGIN):
    exec(source, {"__name__": "__main__"})  # as a notebook's cell does


@pytest.mark.slow
def test_a_run_with_plugins_resumes_bit_for_bit_and_only_with_the_same_code(tiny, tmp_path, stop_after):
    register()
    whole = detlab.train(**tiny, **OWN, out=tmp_path / "whole")
    assert float(next(csv.DictReader((whole.folder / "metrics.csv").read_text().splitlines()))["loss/logits"]) > 0
    assert yaml.safe_load((whole.folder / "config.yaml").read_text())["lr"] == 0.003
    stop_after(4)
    with pytest.raises(StoppedError):
        detlab.train(**tiny, **OWN, out=tmp_path / "parts")
    for old, name in [(".abs()", "loss 'corners'"), (".square()", "loss 'calm'"), (".sign()", "optimizer 'signs'")]:
        register(PLUGIN.replace(old, ".tanh()"))
        with pytest.raises(DetlabError, match=f"code of the plug-in {name}.* changed"):
            detlab.train(resume=True, out=tmp_path / "parts")
    register()
    assert detlab.train(resume=True, out=tmp_path / "parts").weights.read_bytes() == whole.weights.read_bytes()


def test_torchs_sgd_takes_the_steps_of_ours_also_beside_a_graph_and_skips_the_same(make_step):
    detlab.register_optimizer("theirs")(torch.optim.SGD)
    ours, arguments = make_step(optimizer="sgd", weight_decay=0.1)
    theirs = GraphedStep(make_step(optimizer="theirs(nesterov=True)", weight_decay=0.1)[0], lambda run: run)
    for index, factor in enumerate([1, torch.nan, 1]):
        images, *rest = arguments(index)
        for step in (ours, theirs):
            step(images * factor, *rest)
    assert theirs.step.skipped == 1 and not theirs.failed
    torch.testing.assert_close(theirs.step.flat.values, ours.flat.values, atol=1e-4, rtol=1e-3)


def test_auto_is_an_optimizers_own_default(tiny):
    detlab.register_optimizer("nadam")(lambda groups: torch.optim.NAdam(groups, 0.004, (0.7, 0.99), weight_decay=0.1))
    settings = make_plan(load_settings(tiny | {"optimizer": "NAdam"})).settings
    assert (settings.lr, settings.momentum, settings.weight_decay) == (0.004, 0.7, 0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss.box_loss": "focal"}, "one value for each pair"),
        ({"loss.class_loss": "mean"}, "one value for each logit"),
        ({"loss.box_loss": "vector"}, "must take 2 tensors"),
        ({"loss.whole_loss": "giou"}, "must first take some of"),
        ({"loss.whole_loss": "vector"}, "must give a scalar tensor"),
        ({"optimizer": "lbfgs"}, "fails on a trial step"),
        ({"optimizer": "adagrad(epz=1)"}, "epz"),
        ({"optimizer": "adagrad(lr=1)"}, "--set lr=VALUE"),
        ({"optimizer": "adagrad", "momentum": 0.9}, "has no momentum"),
        ({"optimizer": "sgd(nesterov=false)"}, "Write the optimizer as sgd"),
    ],
)
def test_a_faulty_plugin_is_named_and_leaves_the_folder_free(tiny, tmp_path, options, message):
    detlab.register_loss("mean")(lambda logits, targets: (logits - targets).mean())
    detlab.register_loss("vector")(lambda predictions: predictions.class_logits)
    detlab.register_optimizer("lbfgs")(torch.optim.LBFGS)
    detlab.register_optimizer("adagrad")(torch.optim.Adagrad)
    with pytest.raises(DetlabError, match=message):
        detlab.train(**tiny, set=options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_shipped_name_cannot_be_taken():
    for register_one, name in [(detlab.register_optimizer, "AdamW"), (detlab.register_loss, "ciou")]:
        with pytest.raises(DetlabError, match="is taken"):
            register_one(name)(lambda first, second: None)


@pytest.mark.slow
def test_a_scripts_plugins_are_arms_of_a_study_in_worker_processes(tiny, tmp_path):
    study = {"settings": tiny | {"data": str(tiny["data"])}, "arms": {"usual": {}, "own": OWN}, "seeds": 1}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    script = f"""{PLUGIN}
import detlab.ablation.report.page as page
page.draw_figures = lambda *_: []
detlab.ablate("study.yaml", jobs=2, out="study")
"""
    (tmp_path / "script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "take turns" not in done.stderr, done.stderr
    identity = json.loads((tmp_path / "study/runs/own/seed0/environment.json").read_text())["identity"]
    assert sum(part.startswith("code of the plug-in") for part in identity) == 3
    assert "loss/logits" in (tmp_path / "study/runs/own/seed0/metrics.csv").read_text()

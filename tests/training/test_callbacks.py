"""Callbacks, and `--patience`."""

import csv
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import detlab
from detlab.cfg.loader import load_settings
from detlab.training.patience import stale_epochs
from detlab.training.plan import make_plan
from detlab.training.trainer import fit
from detlab.utils.errors import DetlabError, StoppedError

STALLED = {"epochs": 100, "batch": 12, "lr": 1e-12, "warmup": 0, "hold": "99%", "val_every": 1, "patience": 2}


def rows(result):
    return list(csv.DictReader((result.folder / "metrics.csv").read_text().splitlines()))


class Stopper:
    def __init__(self):
        self.seen = []

    def on_start(self, run):
        self.run = run

    def on_epoch(self, row):
        self.seen.append(row.pop("epoch"))
        if len(self.seen) == 3:
            self.run.stop()

    def on_end(self, result):
        self.seen.append(result)


def test_a_callback_stops_the_run_with_the_scores_of_its_last_weights(tiny, tmp_path):
    result = detlab.train(**tiny | {"epochs": 9, "val_every": 2}, callbacks=[stopper := Stopper()], out=tmp_path)
    assert stopper.seen == [1, 2, 3, result] and result.steps == 9
    assert result.metrics == detlab.val(result.weights, tiny["data"], device="cpu").metrics
    assert [row["epoch"] for row in rows(result) if row["AP"]] == ["2", "3"]
    (tmp_path / "metrics.json").unlink()  # as if it had been killed just before its end
    assert detlab.train(resume=True, out=tmp_path).steps == 9


@pytest.mark.parametrize("two", [2, np.int64(2)])
def test_returning_true_stops_and_a_failing_callback_only_warns_once(two, tiny, tmp_path, capsys):
    callbacks = [SimpleNamespace(on_epoch=lambda row: 1 / 0), SimpleNamespace(on_epoch=lambda row: row["epoch"] == two)]
    assert detlab.train(**tiny | {"epochs": 5}, callbacks=callbacks, out=tmp_path).steps == 6
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


@pytest.mark.parametrize(
    "options", [{"callbacks": each} for each in ([Stopper], [print], Stopper())] + [{"device": "cpu,cpu"}]
)
def test_callbacks_that_would_never_be_called_are_refused(tiny, options):
    with pytest.raises(DetlabError, match=r"[Cc]allback"):
        detlab.train(**tiny | {"callbacks": [Stopper()]} | options)


@pytest.mark.parametrize(
    ("scores", "sizes", "rates", "stale"),
    [
        ([1, 3, 2, 3], [1, 1, 1, 1], [1, 1, 1, 1], 2),
        ([3, None, 2, None], [1, 1, 1, 1], [4, 3, 2, 1], 2),
        ([9, 9, 1, 2], [1, 1, 2, 2], [1, 1, 1, 1], 0),
        ([0, 0, 0, 0], [1, 1, 1, 1], [1, 2, 3, 3], 1),
        ([5, 4, None, None], [1, 1, 2, 2], [1, 1, 1, 1], 0),
    ],
)
def test_only_scores_at_one_size_and_after_the_warm_up_count(scores, sizes, rates, stale):
    columns = zip(itertools.count(1), scores, sizes, rates)
    assert stale_epochs([dict(zip(("epoch", "AP", "imgsz", "lr"), row, strict=True)) for row in columns]) == stale


@pytest.fixture
def flat_scores(monkeypatch):
    """Every validation gives the same mAP, which BatchNorm's moving statistics would not."""
    monkeypatch.setattr("detlab.evaluation.scores.Scores.mAP", 0.5)


@pytest.mark.slow
def test_patience_passes_every_size_lets_the_rate_decay_and_resumes_exactly(tiny, tmp_path, stop_after, flat_scores):
    options = tiny | STALLED | {"imgsz": 160, "progressive": [[0.4, 0.5]], "hold": "30%", "priors": False}
    whole = detlab.train(**options, out=tmp_path / "whole")
    assert [row["imgsz"] for row in rows(whole)] == ["128"] * 3 + ["160"] * 5
    rates = [float(row["lr"]) / 1e-12 for row in rows(whole)]
    assert rates[2] == 1 and rates[5] > 0.75 > rates[6] > 0.15 > rates[7]
    for step in (7, 13):  # after the jump, and during the decay
        stop_after(step)
        with pytest.raises(StoppedError):
            detlab.train(**options, resume=True, out=tmp_path / "parts")
    resumed = detlab.train(resume=True, out=tmp_path / "parts")
    assert (resumed.weights.read_bytes(), resumed.batches) == (whole.weights.read_bytes(), whole.batches)
    assert [row["lr"] for row in rows(resumed)] == [row["lr"] for row in rows(whole)]


def test_patience_also_shortens_a_time_budget(tiny, tmp_path, flat_scores):
    plan = make_plan(load_settings(tiny | STALLED | {"epochs": None, "time": "10h", "hold": "30%"}))
    result = fit(plan, tmp_path, clock=itertools.count(1).__next__)
    assert result.steps == 10 and float(rows(result)[-1]["lr"]) < 0.2e-12

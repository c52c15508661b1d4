import json
from dataclasses import replace

import pytest

import detlab
from detlab.cli.val import print_scores
from detlab.evaluation.records import Detections
from detlab.evaluation.validator import Validator
from detlab.models.weights import save_weights
from detlab.training.results import read_result


@pytest.fixture
def worsening(monkeypatch):
    """Each validation finds half of the objects that the one before found, with a score that is lower by 0.1."""
    calls = []

    def detections(validator, *_):
        truth = validator.truth
        calls.append(Detections(truth.images, truth.labels, truth.boxes, truth.areas * 0 + 0.9 - len(calls) / 10))
        return calls[-1].select(truth.images % 2 ** (len(calls) - 1) == 0)

    monkeypatch.setattr(Validator, "detections", detections)
    return calls


def test_best_and_last_weights_carry_their_own_confidence(tiny, worsening, tmp_path):
    result = detlab.train(**tiny | {"epochs": 2, "val_every": 1}, out=tmp_path)
    best, last = (detlab.load(tmp_path / f"{name}.safetensors") for name in ("best", "last"))
    assert (best.confidence, last.confidence, result.operating_point.confidence) == (0.899999, 0.799999, 0.799999)
    assert read_result(tmp_path) == result and not (tmp_path / "report.html").exists()

    # A run that is resumed after its last step, with weights that were stored without a confidence.
    (tmp_path / "metrics.json").unlink()
    last.confidence = None
    save_weights(result.weights, last)
    worsening.pop()
    assert replace(detlab.train(resume=True, out=tmp_path), seconds=0) == replace(result, seconds=0)
    assert [detlab.load(tmp_path / f"{n}.safetensors").confidence for n in ("best", "last")] == [0.899999, 0.799999]

    stored = json.loads((tmp_path / "metrics.json").read_text())
    added = "operating_point", "unreached", "classes", "errors", "suspects"
    (tmp_path / "metrics.json").write_text(json.dumps({key: stored[key] for key in stored if key not in added}))
    print_scores(older := read_result(tmp_path))
    assert (older.metrics, older.operating_point) == (result.metrics, None)

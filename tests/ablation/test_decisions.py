"""The recommendation, and how a study finds its learning rates, takes its routes and spends its budget."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import detlab
from detlab.ablation import work
from detlab.ablation.allocation import next_round, open_arms
from detlab.ablation.comparison import Arm, Comparison, RunScores
from detlab.ablation.recommendation import recommend
from detlab.ablation.study import Study
from detlab.ablation.tuning import MOST_TRIALS, best_rate, next_trials
from detlab.data.demo import write_shapes
from detlab.training.results import read_result

pytestmark = pytest.mark.usefixtures("no_figures")


def comparison(*arms, seeds=3):
    """Each arm is its name, its interval in points and, if it is not `silu`, its reference. The margin is 1.5."""
    runs, made = (RunScores(0, 0.5),) * seeds, []
    for name, low, high, *reference in arms:
        verdict = "better" if low > 0 else "worse" if high < 0 else "undecided"
        figures = {"interval": (low / 100, high / 100), "bound": low / 100, "verdict": verdict}
        made.append(Arm(name, 0.5, runs, reference=(*reference, "silu")[0], **figures))
    return Comparison("silu", (Arm("silu", 0.5, runs, verdict="baseline"), *made), "seeds and images", 1, 0.015, 50, 50)


@pytest.mark.parametrize(
    ("arms", "costs", "chosen", "words"),
    [
        ([("relu", -1.04, 1), ("elu", -0.2, 1)], [10, 12], "relu", "relu costs at most 1.1 points, and is 1.4× faster"),
        ([("relu", -2, 1), ("elu", -0.2, 1)], [10, 12], "elu", "relu costs at most 2.0 points"),
        ([("relu", -2, 1)], [10], "silu", "No arm is shown to be faster and to lose at most 1.5 points"),
        ([("mish", -1, 1), ("twin", -1, 1)], [20, 13.9], "silu", "costs at most 1.0 points"),
        ([("mish", 2, 4), ("elu", -1, 1)], [21, 15], "mish", "mish gains"),
        ([("mish", 2, 4)], [21], "mish", "mish gains at least 2.0 points, and is 1.5× slower"),
        ([("mish", 0.1, 1)], [21], "silu", "mish gains at least 0.1 points"),
        ([("slow", -9, -7), ("relu slow", -1, 1, "slow")], [14, 10], "silu", "relu slow costs at most 10.0 points"),
        ([("fast", 3, 5), ("relu", -1, 1), ("relu fast", -1, 1, "fast")], [14, 10, 10], "relu fast", "at least 2.0"),
    ],
)
def test_the_cheapest_arm_that_is_shown_to_lose_little_is_recommended(arms, costs, chosen, words):
    found = recommend(comparison(*arms), {"silu": 14} | {arm[0]: cost for arm, cost in zip(arms, costs, strict=True)})
    assert found.arm == chosen
    assert words in found.reason


def test_the_activation_is_the_factor_under_study_wherever_it_stands():
    study = Study(axes={"lr": [1, 2], "act": ["silu", "relu"]})
    expected = {"lr=1 relu": "lr=1 silu", "lr=2 silu": "lr=1 silu", "lr=2 relu": "lr=2 silu"}
    assert study.references(study.arm_options()) == expected
    study = Study(axes={"lr": [1, 2], "batch": [4, 8]})
    assert study.references(study.arm_options())["lr=2 batch=8"] == "lr=1 batch=8"


@given(st.floats(-8, 8))
def test_the_search_finds_the_top_of_a_parabola_in_few_trials(top):
    trials = {}
    while wanted := next_trials(trials):
        trials |= {each: 0.9 - 0.01 * (each - top) ** 2 for each in wanted}
    assert len(trials) <= (3 if abs(top) < 0.5 else MOST_TRIALS)
    if abs(top) < 4:
        assert best_rate(0.01, trials) == pytest.approx(0.01 * 2**top, rel=0.01)


def test_equal_trials_keep_the_first_rate():
    assert (next_trials(flat := dict.fromkeys((-1, 0, 1), 0.0)), best_rate(0.01, flat)) == ([], 0.01)


def test_only_open_arms_get_seeds_and_a_round_fills_the_workers():
    arms = ("relu", -3, 1), ("sigmoid", -9, -5), ("elu", -1, 1)
    assert open_arms(comparison(*arms), 3) == {"relu"}
    assert open_arms(comparison(*arms, seeds=2), 3) == {"relu", "sigmoid", "elu"}
    counts = dict.fromkeys("abc", 3)
    assert [next_round(counts, 2, turns).get("a") for turns in (1.9, 2, 3, 100)] == [None, 4, 5, 5]
    assert next_round(counts, 12, 1) == dict.fromkeys("abc", 7)


@pytest.mark.slow
def test_tuning_gives_each_arm_its_rate_on_another_seed_and_is_done_once(small, tmp_path):
    result = detlab.ablate("activations", acts=["silu", "relu"], seeds=1, jobs=1, out=tmp_path, **small)
    for arm in result.details.values():
        assert min(arm.trials) <= arm.lr <= max(arm.trials)
        assert f"\nlr: {arm.lr}\n" in (tmp_path / arm.folder / "seed0/config.yaml").read_text()
    trials = {path: path.stat().st_mtime_ns for path in tmp_path.glob("tuning/*/*/config.yaml")}
    assert len(trials) == sum(len(arm.trials) for arm in result.details.values()) >= 6
    assert not any("\nseed: 0\n" in path.read_text() for path in trials)
    assert "its own tuned learning rate" in result.conditions
    assert detlab.ablate(out=tmp_path) == result
    assert trials == {path: path.stat().st_mtime_ns for path in tmp_path.glob("tuning/*/*/config.yaml")}


@pytest.mark.slow
def test_a_given_rate_wins_over_the_shipped_studys_tuning_also_when_it_continues(small, tmp_path):
    options = small | {"acts": ["silu", "relu"], "seeds": 1, "jobs": 1, "out": tmp_path, "lr": 0.004}
    for _ in range(2):
        assert "one learning rate, 0.004" in detlab.ablate("activations", **options).conditions


@pytest.mark.slow
def test_arms_that_change_their_weights_activation_swap_the_run_that_keeps_it(finished, small, tmp_path):
    options = small | {"weights": finished.report.parent / "runs/silu/seed0/last.safetensors", "epochs": 5}
    result = detlab.ablate(acts=["relu", "silu", "elu"], seeds=1, jobs=2, tune_lr=True, out=tmp_path, **options)
    assert "were trained with silu" in result.conclusion and "relu and elu are of fine-tuning" in result.conclusion
    assert not (tmp_path / "before-swap").exists()
    whole, swapped = (read_result(tmp_path / f"runs/{arm}/seed0") for arm in ("silu", "elu"))
    assert (whole.steps, swapped.steps) == (10, 4)
    assert json.loads((swapped.folder / "swap.json").read_text())["stages"]["original"] == pytest.approx(whole.mAP)
    assert result.details["silu"].layers
    assert set(detlab.load(tmp_path / "runs/relu/seed0/last.safetensors").site_activations().values()) == {"relu"}
    assert [path.name for path in (tmp_path / "tuning").iterdir()] == ["silu"]
    assert (result.details["elu"].AP_curve.epochs, result.details["elu"].epochs_to_nearly_baseline) == ([5], None)
    assert not [warning for warning in result.warnings if "pairing" in warning]
    assert detlab.ablate(out=tmp_path) == result

    direct = detlab.ablate(acts=["silu", "relu"], seeds=1, jobs=1, route="direct", out=tmp_path / "direct", **options)
    assert "were trained with silu" in direct.conclusion and not direct.details["relu"].swapped


@pytest.mark.slow
def test_a_swap_keeps_the_split_that_was_made_for_its_study(finished, small, tmp_path):
    data = write_shapes(tmp_path / "flat", train=20, val=0, size=64, seed=1)
    data.write_text("train: images/train\nnames: [disc, block, wedge]\n")
    for kind in ("images", "labels"):
        (data.parent / kind / "val").rmdir()
    options = small | {"weights": finished.report.parent / "runs/silu/seed0/last.safetensors", "data": data}
    detlab.ablate(acts=["elu", "relu"], seeds=1, jobs=1, out=tmp_path / "study", **options)
    [first] = tmp_path.glob("study/before-swap/*/seed*")  # since no arm keeps the weights' activation
    assert set(detlab.load(first / "last.safetensors").site_activations().values()) == {"silu"}
    before, after = (
        json.loads((run / "split.json").read_text()) for run in (first, tmp_path / "study/runs/relu/seed0")
    )
    assert before == after

    for acts in (["relu", "elu", "silu"], ["relu", "silu"]):  # the finished swaps stay, whichever arm they came from
        result = detlab.ablate(acts=acts, jobs=1, out=tmp_path / "study")
        assert [arm.name for arm in result.arms] == acts
        assert list(tmp_path.glob("study/before-swap/*/seed*")) == [first]


@pytest.mark.slow
def test_a_budget_goes_to_the_open_arms_and_ends_in_time(small, tmp_path, monkeypatch):
    """The clock moves by 100 s with each run."""
    now, real = time.time(), work.fit
    clock = type("Clock", (), {"time": staticmethod(lambda: now + 100 * len(runs))})
    runs = []
    monkeypatch.setattr("detlab.ablation.runner.time", clock)
    monkeypatch.setattr("detlab.api.ablation.time", clock)
    monkeypatch.setattr("detlab.ablation.work.fit", lambda *given, **more: runs.append(1) or real(*given, **more))
    arms = {"silu": {}, "relu": {"act": "relu"}, "wild": {"optimizer": "sgd", "lr": 1e30}}
    result = detlab.ablate(arms=arms, budget="1000s", margin=0, jobs=1, out=tmp_path, **small)
    assert [len(arm.runs) for arm in result.arms] == [4, 4, 1]
    assert (result.budgets, result.arms[1].verdict) == (1, "undecided")
    assert result.arms[1].interval[0] < result.arms[1].uncorrected_interval[0]
    assert "budget" not in json.loads((tmp_path / "study.json").read_text())["study"]
    assert (detlab.ablate(out=tmp_path), len(runs)) == (result, 9)

    longer = detlab.ablate(out=tmp_path, budget="300s", jobs=1)
    assert (longer.budgets, [len(arm.runs) for arm in longer.arms]) == (2, [5, 5, 1])
    settled = detlab.ablate(out=tmp_path, budget="1h", margin=0.9, jobs=1)
    assert (settled.arms[1].verdict, len(runs)) == ("equivalent", 11)


def test_a_round_gives_every_worker_a_fine_tuning_before_the_swaps_if_that_fits():
    counts = {"silu": 3, "relu": 3}
    assert next_round(counts, workers=2, turns=9) == {"silu": 4, "relu": 4}
    assert next_round(counts, workers=2, turns=9, least=2) == {"silu": 5, "relu": 5}
    assert next_round(counts, workers=2, turns=1, least=2) == {"silu": 4, "relu": 4}

import json

import numpy as np
import pytest
import yaml

from detlab.ablation.comparison import compare
from detlab.ablation.samples import Resampler
from detlab.ablation.study import Study
from detlab.ablation.verdicts import compare_folders, factor_effects, sample_arms
from detlab.cli.main import main
from detlab.evaluation.scoring import score_files
from detlab.utils.errors import DetlabError
from detlab.utils.files import to_json
from tests.evaluation.cases import write_case


@pytest.fixture
def make_run(tmp_path):
    """Writes a run folder whose boxes are off by about `error` pixels."""

    def make(act, seed, *, error=2.0, images=30, **settings):
        places = [{"image_id": image, "category_id": label} for image in range(images) for label in (1, 2)]
        content = {
            "images": [{"id": image} for image in range(images)],
            "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
            "annotations": [place | {"bbox": [20, 20, 50, 50]} for place in places],
        }
        random = np.random.default_rng(seed)
        results = [
            place | {"bbox": random.normal([20, 20, 50, 50], error).tolist(), "score": random.random()}
            for place in places
        ]
        folder = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        write_case(folder, content, results)
        (folder / "config.yaml").write_text(yaml.safe_dump({"act": act, "seed": seed, "lr": 0.01} | settings))
        return folder

    return make


def test_a_study_gets_each_verdict(make_run):
    errors = {"silu": 2.0, "tight": 0.5, "loose": 5.0, "twin": 2.0}
    arms = {name: {seed: make_run(name, seed, error=error) for seed in range(4)} for name, error in errors.items()}
    arms["other"] = {seed: make_run("other", seed + 10) for seed in range(4)}
    arms["sigmoid"] = arms["silu"] | {1: None}
    comparison = compare_folders(arms, draws=100)

    baseline, tight, _, twin, other, sigmoid = comparison.arms
    verdicts = [arm.verdict for arm in comparison.arms]
    assert verdicts == ["baseline", "better", "worse", "equivalent", "undecided", "diverged"]
    assert (comparison.baseline, comparison.comparisons, comparison.images) == ("silu", 4, 30)
    assert tight.delta == pytest.approx(tight.AP - baseline.AP)
    assert tight.interval[0] < tight.uncorrected_interval[0] < tight.delta < tight.interval[1]
    assert twin.interval == (0, 0)
    assert "settle it" in other.note
    assert (sigmoid.AP, sigmoid.delta, sigmoid.interval, sigmoid.runs[1].AP) == (None,) * 4
    assert sigmoid.runs[0] == baseline.runs[0]
    assert "1 of 4 runs diverged (seed 1)" in sigmoid.note

    scores = score_files(arms["tight"][2] / "ground_truth.json", arms["tight"][2] / "predictions.json")
    written = json.loads(to_json(comparison))["arms"][1]
    assert written["runs"][2] == {
        "seed": 2,
        "AP": scores.metrics["AP"],
        "metrics": scores.metrics,
        "per_class": scores.per_class,
    }
    assert written["interval"] == list(tight.interval)


@pytest.mark.parametrize(
    ("seeds", "images", "reason"), [(1, 30, "One seed cannot tell"), (3, 4, "needs 10 images with objects")]
)
def test_too_little_evidence_gives_no_verdict(make_run, seeds, images, reason):
    runs = [make_run("a", seed, error=9, images=images) for seed in range(3)]
    runs += [make_run("b", seed, error=0, images=images) for seed in range(seeds)]
    arm = compare(runs, draws=20).arms[1]
    assert (arm.verdict, arm.interval, arm.classes["cat"].interval) == ("undecided", None, None)
    assert arm.delta > 0.5
    assert reason in arm.note


def test_two_run_folders_are_compared_over_images_under_short_names(make_run):
    runs = [make_run("silu", 0), make_run("relu", 1, error=0.5, optimizer="sgd", momentum=0.937, warmup="3 epochs")]
    found = compare(runs, draws=50)
    files = compare(gt=runs[0] / "ground_truth.json", detections=[run / "predictions.json" for run in runs], draws=50)
    assert (found.over, [arm.name for arm in found.arms]) == ("images", ["run0", "run1"])
    assert (found.arms[1].verdict, found.arms[1].interval) == ("better", files.arms[1].interval)
    assert "With 3 seeds of each arm" in found.arms[1].note


def test_a_class_that_alone_differs_is_told_from_the_others(make_run):
    runs = [make_run(act, seed) for act in ("silu", "relu") for seed in range(3)]
    for file in (run / "predictions.json" for run in runs[3:]):
        kept = [box for box in json.loads(file.read_text()) if box["category_id"] == 1 or box["image_id"] < 10]
        file.write_text(json.dumps(kept))
    baseline, arm = compare(runs, draws=50).arms
    cat, dog = arm.classes.values()
    assert (cat.verdict, dog.verdict, arm.sizes["medium"].verdict) == ("equivalent", "worse", "worse")
    assert dog.interval[0] < dog.mean - baseline.classes["dog"].mean < dog.interval[1]
    assert dog.delta == pytest.approx(2 * arm.delta)


def test_a_lower_loss_is_better_where_it_compares_and_leaves_the_verdict_alone(make_run):
    runs, random = [], np.random.default_rng(0)
    for act, kind, mean in (("silu", "a", 3), ("relu", "a", 2.5), ("elu", "b", 1)):
        for seed in range(3):
            runs.append(make_run(act, seed))
            losses = {"kind": kind, "by_image": random.normal(mean, 0.1, 30).tolist()}
            (runs[-1] / "validation_loss.json").write_text(json.dumps(losses))
    silu, relu, elu = compare(runs, draws=50).arms
    assert (silu.loss.verdict, relu.loss.verdict, relu.verdict, elu.loss) == ("baseline", "better", "equivalent", None)
    assert -0.6 < relu.loss.interval[0] < -0.5 < relu.loss.interval[1] < -0.4


def test_a_better_rate_is_not_credited_to_the_activation(make_run):
    study = Study(acts=["silu", "smu"], axes={"lr": [0.01, 0.03]})
    errors = {"lr=0.01": 5, "lr=0.03": 1}
    folders = {
        name: {seed: make_run(name, 10 * place + seed, error=errors[levels["lr"]]) for seed in range(3)}
        for place, (name, levels) in enumerate(study.arm_levels().items())
    }
    _, faster, _, smu = compare_folders(folders, study.references(folders), draws=50).arms
    assert (faster.reference, faster.verdict) == ("silu lr=0.01", "better")
    assert (smu.reference, smu.verdict, smu.delta) == (faster.name, "undecided", pytest.approx(smu.AP - faster.AP))
    act, lr = factor_effects(sample_arms(Resampler(50), folders), study.arm_levels(), 0.005, budgets=0)
    assert (act.level, act.reference, act.verdict) == ("smu", "silu", "undecided")
    assert (lr.factor, lr.verdict, lr.delta) == ("lr", "better", pytest.approx(faster.delta, abs=0.05))


def test_a_diverged_baseline_leaves_the_others_undecided(make_run):
    runs = {seed: make_run("relu", seed) for seed in range(2)}
    baseline, arm = compare_folders({"sigmoid": runs | {0: None}, "relu": runs}, draws=20).arms
    assert (baseline.verdict, arm.verdict, arm.delta) == ("diverged", "undecided", None)
    assert arm.AP > 0
    assert [arm.verdict for arm in compare_folders({"a": {0: None}, "b": {0: None}}).arms] == ["diverged"] * 2


def test_runs_pair_by_seed_and_a_spare_one_is_noted(make_run):
    runs = [make_run("silu", seed) for seed in (0, 1, 2, 3)] + [make_run("relu", seed) for seed in (3, 1, 2)]
    arm = compare(runs, draws=20).arms[1]
    assert (arm.interval, [run.seed for run in arm.runs]) == ((0, 0), [1, 2, 3])
    assert "3 pairs" in arm.note


def test_folders_are_grouped_and_named_by_their_settings(make_run):
    runs = [make_run("silu", 0), make_run("relu", 0), make_run("silu", 1, workers=8, device="cuda", val_every=2)]
    assert [(arm.name, len(arm.runs)) for arm in compare(runs, draws=20).arms] == [("silu", 2), ("relu", 1)]
    names = [arm.name for arm in compare([*runs, make_run("relu", 0, lr=0.1)], draws=20).arms]
    assert names == ["act=silu lr=0.01", "act=relu lr=0.01", "act=relu lr=0.1"]
    arms = compare([*runs, make_run("silu", 0, lr=0.1), make_run("relu", 0, lr=0.1)], draws=20).arms
    assert [arm.reference for arm in arms] == [None, arms[0].name, arms[0].name, "act=silu lr=0.1"]


def test_the_folder_of_a_diverged_run_counts_as_that(make_run):
    runs = [make_run(act, seed) for act in ("silu", "relu") for seed in range(2)]
    (runs[-1] / "predictions.json").rename(runs[-1] / "diverged.txt")
    arm = compare(runs, draws=20).arms[1]
    assert (arm.verdict, arm.AP, len(arm.runs)) == ("diverged", None, 2)


def test_results_files_are_compared_over_images_alone(make_run, tmp_path, capsys):
    files = [str(make_run("any", 0, error=error) / "predictions.json") for error in (2, 0.5)]
    ground_truth = files[0].replace("predictions", "ground_truth")
    command = ["compare", "--gt", ground_truth, "--detections", *files, files[0], "--draws", "50", "--json"]
    before = set(tmp_path.rglob("*"))
    assert main(command) == 0
    printed = json.loads(capsys.readouterr().out)
    assert set(tmp_path.rglob("*")) == before
    assert (printed["over"], printed["baseline"]) == ("images", files[0])
    assert [arm["verdict"] for arm in printed["arms"]] == ["baseline", "better", "equivalent"]

    assert main([*command, "--out", str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out" / "comparison.json").read_text()) == printed


def test_the_table_shows_each_run_and_names_as_text(make_run, capsys):
    runs = [make_run(act, seed, error=error) for act, error in (("silu", 2), ("[/bold]", 6)) for seed in range(3)]
    assert main(["compare", *map(str, runs), "--draws", "20"]) == 0
    [row] = [line for line in capsys.readouterr().out.splitlines() if line.startswith("[/bold]")]
    arm = compare(runs, draws=20).arms[1]
    figures = [f"{100 * arm.delta:.2f}", f"{100 * arm.interval[0]:.2f}", *(f"{100 * run.AP:.1f}" for run in arm.runs)]
    assert {"worse", *figures} <= set(row.split())


def test_mistakes_are_explained(make_run, tmp_path):
    run, unfinished, edited = (make_run("silu", seed) for seed in range(3))
    (edited / "config.yaml").write_text("seed: x")
    (unfinished / "predictions.json").unlink()
    mistakes = {
        "Give either run folders": {},
        "two or more files": {"gt": run / "ground_truth.json", "detections": [run / "predictions.json"]},
        "not a run folder": {"runs": [run, tmp_path]},
        "did not finish": {"runs": [run, unfinished]},
        r"the settings and the seed \(0\)": {"runs": [run, run]},
        "seed is 'x'": {"runs": [edited]},
        "validated on the same data": {"runs": [run, make_run("relu", 0, images=29)]},
        "--draws is 1": {"runs": [run], "draws": 1},
        "--margin is nan": {"runs": [run], "margin": float("nan")},
    }
    for message, options in mistakes.items():
        with pytest.raises(DetlabError, match=message):
            compare(**options)


def test_a_verdict_on_dense_data_counts_every_object(tmp_path):
    grid = [[20 * x, 20 * y, 12, 12] for x, y in np.ndindex(20, 20)]
    boxes = [{"image_id": image, "category_id": 1, "bbox": box, "score": 0.9} for image in range(12) for box in grid]
    content = {"images": [{"id": image} for image in range(12)], "categories": [{"id": 1}], "annotations": boxes}
    truth, everything = write_case(tmp_path / "all", content, boxes)
    _, some = write_case(tmp_path / "some", content, [box for index, box in enumerate(boxes) if index % 10 < 3])
    comparison = compare(gt=truth, detections=[everything, some], draws=20)
    perfect, partial = comparison.arms
    assert (comparison.cap, perfect.AP, partial.verdict) == (800, 1, "worse")
    assert [partial.delta, *partial.interval] == pytest.approx([31 / 101 - 1] * 3)
    assert partial.runs[0].per_class["1"] == partial.runs[0].metrics["APs"] == partial.AP


def test_only_detlabs_own_comparison_is_replaced(make_run, tmp_path):
    runs, file = [make_run("silu", 0), make_run("relu", 0)], tmp_path / "comparison.json"
    for draws in (20, 30):
        compare(runs, draws=draws, out=tmp_path)
    assert json.loads(file.read_text())["draws"] == 30
    file.write_text('{"mine": 1}')
    with pytest.raises(DetlabError, match="not written by detlab"):
        compare(runs, draws=20, out=tmp_path)
    assert file.read_text() == '{"mine": 1}'

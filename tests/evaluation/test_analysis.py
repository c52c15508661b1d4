import html
import json
import re
import shutil
import subprocess
import sys

import hotcoco
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detlab
from detlab.cli.main import main
from detlab.evaluation.analysis import Analysis
from detlab.evaluation.operating_point import OperatingPoint, Requirement
from detlab.evaluation.scoring import score, write_evaluation
from tests.evaluation.cases import CAT, DOG, make_case, read_case, row_of_boxes, write_case

CATS = [(place, CAT, 0) for place in range(4)]
RANKED = [(0, CAT, 0.9), (1, CAT, 0.6), (5, CAT, 0.5), (6, CAT, 0.4), (7, CAT, 0.3), (2, CAT, 0.2)]


def counted_by_pycocotools(content, results):
    """The precision and the recall of all the results, at IoU 0.5."""
    truth = COCO()
    truth.dataset = content | {"info": {}}
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes([dict(item) for item in results]), "bbox")
    evaluation.params.iouThrs, evaluation.params.areaRng = [0.5], [[0, 1e10]]
    evaluation.evaluate()
    cells = list(filter(None, evaluation.evalImgs))
    found = np.concatenate([cell["dtMatches"][0][~cell["dtIgnore"][0].astype(bool)] for cell in cells]) > 0
    return found.mean(), found.sum() / sum(not item["iscrowd"] for item in content["annotations"])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.integers(0, 1000),
    st.sampled_from([Requirement(), Requirement(precision=0.3), Requirement(recall=0.2)]),
    st.booleans(),
)
def test_the_confidence_gives_the_reported_figures_with_either_comparison(tmp_path_factory, seed, target, ties):
    content, results = make_case(seed, ties=ties)
    scores = Analysis(*read_case(tmp_path_factory.mktemp("case"), content, results), target).scores
    if not (point := scores.operating_point):
        assert "No confidence reaches" in scores.unreached
        return
    assert point.confidence not in [item["score"] for item in results]
    kept = [item for item in results if item["score"] > point.confidence]
    assert (point.precision, point.recall) == pytest.approx(counted_by_pycocotools(content, kept), abs=1e-12)
    assert point.precision >= (target.precision or 0) and point.recall >= (target.recall or 0)
    classes = [each for each in scores.classes.values() if each.objects]
    assert np.average([c.recall for c in classes], weights=[c.objects for c in classes]) == pytest.approx(point.recall)


@pytest.mark.parametrize(
    ("target", "point"),
    [
        (Requirement(), (0.599, 1, 0.5, 2 / 3)),
        (Requirement(precision=1), (0.599, 1, 0.5, 2 / 3)),
        (Requirement(precision=0.5), (0.199999, 0.5, 0.75, 0.6)),
        (Requirement(recall=0.25), (0.899, 1, 0.25, 0.4)),
    ],
)
def test_the_best_point_that_meets_the_target_is_chosen(tmp_path, target, point):
    analysis = Analysis(*row_of_boxes(tmp_path, CATS, RANKED), target)
    assert analysis.scores.operating_point == OperatingPoint(*point)


def test_a_false_positive_of_the_same_score_cannot_be_left_out(tmp_path):
    scores = Analysis(*row_of_boxes(tmp_path, CATS, [(0, CAT, 0.9), (5, CAT, 0.9)]), Requirement(precision=0.95)).scores
    assert scores.operating_point is None and "precision 0.5000 and recall 0.2500" in scores.unreached


def test_the_operating_point_counts_detections_past_cocos_cap(tmp_path):
    truth, detections = row_of_boxes(tmp_path, CATS[:1], [*((at, CAT, 0.9) for at in range(1, 200)), (0, CAT, 0.5)])
    scores = Analysis(truth, detections).scores
    assert scores.operating_point.precision == 1 / 200 and scores.metrics == score(truth, detections).metrics


def test_the_command_says_that_a_target_is_out_of_reach(tmp_path, capsys):
    row_of_boxes(tmp_path, CATS, RANKED)
    files = ["val", f"--gt={tmp_path / 'ground_truth.json'}", f"--detections={tmp_path / 'predictions.json'}"]
    assert main([*files, "--recall=0.9", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["operating_point"] is None and "reaches a recall of 0.9" in printed.err
    assert main(files) == 0 and "--conf 0.599: precision 100.0, recall 50.0" in capsys.readouterr().out
    for wrong in ("--precision=95", "--recall=0", "--recall=nan", "--recall=0.5 --precision=0.5"):
        assert main([*files, *wrong.split()]) == 2


def assert_errors_are_hotcocos(ground_truth, results, tolerance):
    truth = hotcoco.COCO(str(ground_truth))
    evaluation = hotcoco.COCOeval(truth, truth.load_res(str(results)), "bbox")
    evaluation.evaluate()
    theirs = [evaluation.tide_errors()["delta_ap"][key] for key in ("Cls", "Loc", "Both", "Dupe", "Bkg", "Miss")]
    ours = detlab.val(gt=ground_truth, detections=results).errors
    assert list(ours) == ["class", "localisation", "both", "duplicate", "background", "missed"]
    assert list(ours.values()) == pytest.approx(theirs, abs=tolerance)


@pytest.mark.parametrize("seed", range(20))
def test_errors_are_hotcocos(tmp_path, seed):
    content, results = make_case(seed, images=3, ties=False)
    random = np.random.default_rng(seed)
    for item in content["annotations"]:  # off the grid, since the two may aim at different objects of equal IoU
        item |= {"iscrowd": 0, "bbox": (item["bbox"] + random.random(4)).tolist()}
    for item in results[::4]:
        item["category_id"] = content["categories"][seed % 3]["id"]
    assert_errors_are_hotcocos(*write_case(tmp_path, content, results), 1e-9)


def test_errors_on_real_detections_are_hotcocos(real_data):
    files = real_data / "coco/annotations/instances_val206.json", real_data / "evaluation/val206_yolov5n_results.json"
    assert_errors_are_hotcocos(*files, 5e-5)  # hotcoco takes a loose box on a crowd for a localisation error


def test_each_class_has_its_figures(tmp_path):
    truth, detections = row_of_boxes(tmp_path, CATS[:2], [(0, CAT, 0.9), (5, DOG, 0.95)])
    cat, dog = map(vars, Analysis(truth, detections).scores.classes.values())
    assert cat == pytest.approx({"objects": 2, "precision": 1, "recall": 0.5, "AP50": 51 / 101, "AP": 51 / 101})
    assert dog == {"objects": 0, "precision": 0, "recall": None, "AP50": None, "AP": None}


def test_suspects_are_the_spoilt_labels_and_not_the_models_own_mistakes(tmp_path):
    sound = [(place, CAT, 0) for place in range(10, 20)]
    objects = [(0, DOG, 0), (2.4, CAT, 0), *sound, (30, CAT, 1), (32, DOG, 0)]
    seen = [(place, CAT, 0.9) for place in (0, 2, 4, *range(10, 20))]
    mistakes = [(10.1, CAT, 0.89), (11, DOG, 0.89), (30, CAT, 0.9), (40, CAT, 0.1), (4, DOG, 0.8)]
    suspects = Analysis(*row_of_boxes(tmp_path, objects, seen + mistakes)).scores.suspects
    assert [(each.kind, each.detection[0], each.label and each.label[0]) for each in suspects] == [
        ("wrong_box", 100, 120),
        ("wrong_class", 0, 0),
        ("missing_label", 200, None),
    ]
    assert "the label says '1', and the model sees '0' (0.90)" in suspects[1].reason and suspects[1].file == "1"


def test_analysing_and_reporting_import_no_torch_or_matplotlib(tmp_path):
    code = """
import sys
from pathlib import Path
from detlab.evaluation import analysis, coco_files, report
truth = coco_files.read_ground_truth(Path(sys.argv[1]))
found = coco_files.read_detections(Path(sys.argv[2]), truth)
report.write_report(Path(sys.argv[1]).with_name("report.html"), analysis.Analysis(truth, found), "", None)
print(sorted({"torch", "matplotlib"} & set(sys.modules)))
"""
    paths = write_case(tmp_path, *make_case(4))
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True).strip() == "[]"


VIEWER = """<iframe src="report.html" style="width: 400px"></iframe><script>onload = () => {
    const page = frames[0].document, texts = query => [...page.querySelectorAll(query)].map(each => each.textContent);
    document.body.textContent = JSON.stringify({
        classes: texts("#classes tbody th"), drawn: [...page.images].map(image => image.naturalWidth > 0),
        outside: texts("script, link, iframe, [href], [src]:not([src^='data:'])"),
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    })}</script>"""


@pytest.mark.slow
def test_the_report_works_alone_in_a_narrow_browser_and_names_stay_text(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    content, results = make_case(0)
    names = ["<script>x</script>", '"><img src=x> & 猫', "{{ 1 }}" + "long" * 30]
    for category, name in zip(content["categories"], names, strict=True):
        category["name"] = name
    content["images"][0]["file_name"] = '"><a href=x>.png'
    Image.new("L", (180, 180), 128).save(tmp_path / "image.png")
    write_evaluation(tmp_path, *read_case(tmp_path, content, results), image_path=lambda _: tmp_path / "image.png")
    (tmp_path / "viewer.html").write_text(VIEWER)
    flags = "headless no-sandbox disable-gpu disable-background-networking allow-file-access-from-files dump-dom"
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    page = subprocess.run([*command, (tmp_path / "viewer.html").as_uri()], capture_output=True, text=True, timeout=300)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", page.stdout, re.DOTALL)[1]))
    assert sorted(seen["classes"]) == sorted(names) and len(seen["drawn"]) > 6 and all(seen["drawn"])
    assert (seen["outside"], seen["overflow"]) == ([], 0)

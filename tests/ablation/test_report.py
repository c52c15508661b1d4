import csv
import html
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import detlab
from detlab.ablation.report.formats import Table, as_csv, as_latex, as_markdown
from detlab.ablation.study import read_study
from detlab.ablation.summary import conclusion

FIGURES = {"differences", "learning", "breakdown", "latency", "diagnostics", "activations"}
NAMES = st.text(r"a1 _*`[]()<>|&#;!~$%\{}^=+-@,\"'é猫", min_size=1, max_size=12).filter(str.strip)
VIEWER = """<iframe src="report.html" style="width: 400px"></iframe><script>onload = () => {
    const page = frames[0].document, texts = query => [...page.querySelectorAll(query)].map(each => each.textContent);
    document.body.textContent = JSON.stringify({
        title: page.title, arms: texts("#results-table tbody th"), conclusion: texts("#conclusion"),
        drawn: [...page.images].filter(image => image.naturalWidth).map(image => image.id),
        outside: texts("script, link, iframe, [href], [src]:not([src^='data:'])"),
        overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    })}</script>"""


@pytest.mark.slow
def test_the_page_works_alone_in_a_narrow_browser(finished, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    shutil.copy(finished.report, tmp_path)
    (tmp_path / "viewer.html").write_text(VIEWER)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [chromium, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    page = subprocess.run([*command, (tmp_path / "viewer.html").as_uri()], capture_output=True, text=True, timeout=300)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", page.stdout, re.DOTALL)[1]))
    assert set(seen.pop("drawn")) == {f"{name}-figure" for name in FIGURES}
    assert seen == {
        "title": finished.title,
        "arms": list(finished.details),
        "conclusion": [finished.conclusion],
        "outside": [],
        "overflow": 0,
    }


@pytest.mark.slow
def test_figures_keep_names_as_text(finished):
    folder = finished.report.parent / "figures"
    assert {path.stem for path in folder.glob("*.pdf") if path.read_bytes().startswith(b"%PDF")} == FIGURES
    texts = list(ElementTree.parse(folder / "differences.svg").getroot().itertext())
    assert any(text.startswith("=<script>") and text.endswith("$a_b$ | 50%") for text in texts)


@pytest.mark.slow
def test_the_tables_agree_with_the_summary(finished):
    folder = finished.report.parent
    summary = json.loads((folder / "summary.json").read_text())
    rows = list(csv.DictReader((folder / "tables/results.csv").read_text().splitlines()))
    assert [row["verdict"] for row in rows] == [arm["verdict"] for arm in summary["arms"]]
    assert [float(rows[1]["low"]), float(rows[1]["high"])] == summary["arms"][1]["interval"]
    assert f"| silu | baseline | {100 * finished.arms[0].AP:.1f} |" in (folder / "tables/results.md").read_text()
    assert r"\$a\_b\$ \textbar{} 50\% &" in (folder / "tables/results.tex").read_text()
    assert (folder / "tables/runs.csv").read_text().count("\nwild,") == 2


@pytest.mark.slow
def test_the_repeating_file_is_the_same_study(finished, moved, no_figures):
    assert list(read_study(moved / "repeat.yaml").arm_options()) == list(finished.details)
    assert detlab.ablate(moved / "repeat.yaml", out=moved).arms == finished.arms


@pytest.mark.slow
def test_a_study_in_which_everything_diverged_still_has_a_report(moved):
    arms = {"wild": {"optimizer": "sgd", "lr": 1e30}, "wilder": {"optimizer": "sgd", "lr": 1e31}}
    result = detlab.ablate(out=moved, arms=arms, seeds=1, jobs=1)
    assert "The baseline, wild, diverged" in result.report.read_text()
    assert {path.stem for path in (moved / "figures").iterdir()} == {"activations"}


@pytest.mark.slow
def test_the_conclusion_groups_arms_by_verdict(finished):
    def arm(name, verdict, delta):
        return replace(finished.arms[0], name=name, verdict=verdict, delta=delta, AP=0.5, reference="a")

    arms = arm("a", "baseline", 0), arm("b", "worse", -0.02), arm("c", "better", 0.011), arm("d", "worse", -0.1)
    expected = "Against a (50.0 mAP50-95): c (+1.1) is better; b (-2.0) and d (-10.0) are worse."
    assert conclusion(replace(finished, arms=arms)) == expected
    assert "16 training and 12 validation images), for 2 epochs at 64 px" in finished.conditions


@given(NAMES)
def test_markdown_shows_any_name_as_it_is(name):
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(as_markdown(Table("AB", [[name, "1"]])))
    cells = [html.unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", page)]
    assert cells == [" ".join(name.split()), "1"]


@given(NAMES)
def test_latex_leaves_no_special_character_in_a_name(name):
    row = as_latex(Table("AB", [[name, "1"]])).splitlines()[4].removesuffix(r" & 1 \\")
    assert not set(re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[][*]\}", "", row)) & set(r"\{}&%$#_^~<>|[")


@given(NAMES)
def test_a_spreadsheet_runs_no_name(name):
    (header,), (cell,), (number,) = csv.reader(io.StringIO(as_csv([{name: name}, {name: -0.5}])))
    assert header == cell in (name, f"'{name}")
    assert cell.lstrip()[0] not in "=+-@"
    assert number == "-0.5"

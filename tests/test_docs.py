"""The manual's commands and examples run, page by page and in order, at a small size."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from glob import glob
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import detlab
from detlab.cfg.translation import MISSING, RENAMED
from detlab.cli.main import main
from detlab.data.demo import write_shapes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SMALL = {"steps": 1, "imgsz": 64, "batch": 2, "plots": False, "amp": "off", "device": "cpu"}
STUDY = "seeds=1, jobs=1, model='tiny.yaml'"
TESTED_ELSEWHERE = r"^(?!detlab)|detlab demo|--download|--device 0,|runs/coco|yolov5n\.pt|detlab search"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def users_files(tiny, shapes, tmp_path_factory):
    """All that the examples name."""
    folder = tmp_path_factory.mktemp("user")
    for name in ("DATA", "OTHER_DATA"):
        shutil.copytree(shapes.parent, folder / name)
    shutil.copytree(folder / "DATA/images/val", folder / "photos")
    shutil.copy(tiny["model"], folder / "tiny.yaml")
    write_shapes(folder / "bccd", train=4, val=16, size=64)  # on fewer, a lucky mAP makes `export` refuse INT8
    for kind in ("images", "labels"):
        shutil.copytree(folder / "DATA" / kind / "val", folder / "bccd" / kind / "test")
    with (folder / "bccd/data.yaml").open("a") as description:
        description.write("test: images/test\n")
    for act in ("relu", "silu"):
        run = detlab.train(**tiny, act=act, out=folder / f"runs/{act}-0").folder
    copies = {"best.safetensors": "best.safetensors", "instances.json": "ground_truth.json"}
    for name, source in (
        copies | dict.fromkeys(["results.json", "predictions.json", "A.json", "B.json"], "predictions.json")
    ).items():
        shutil.copy(run / source, folder / name)
    shutil.copy(files("ultralytics") / "cfg/models/v8/yolov8.yaml", folder / "their-yolov8.yaml")
    video = cv2.VideoWriter(folder / "clip.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 10, (64, 64))
    video.write(np.zeros((64, 64, 3), np.uint8))
    video.release()
    return folder


def shrunk(line):
    """Make a command small. A tiny network stands in for YOLOv8n, which the examples in Python still train."""
    line = re.sub(r"--(epochs|imgsz|time) \S+|--model yolov8n", "", line).replace("--seeds 8", "--seeds 2")
    line = re.sub(r"--seeds [3-5]", "--seeds 1", line)
    words = [found for word in shlex.split(line, comments=True) for found in sorted(glob(word)) or [word]][1:]  # noqa: PTH207
    if words[0] in ("train", "ablate", "swap") and ("--data" in words or "study.yaml" in words):
        words += [f"--set={key}={value}" for key, value in SMALL.items()]
        if not {"--model", "--weights"} & set(words):
            words.append("--model=tiny.yaml")
    if words[0] == "ablate":
        words.append("--jobs=1")
    if "--int8" in words and words[0] == "export":
        words.append("--calibration-images=2")
    return words


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "user"))
    monkeypatch.setattr("detlab.ablation.report.page.draw_figures", lambda *_: [])
    rgb = np.zeros((48, 64, 3), np.uint8)
    names = {"detlab": detlab, "images": torch.rand(1, 3, 64, 64), "rgb": rgb, "camera_frames": lambda: iter([rgb])}
    for language, text in blocks(page):
        if file := re.match(r"# (\S+\.\w+)\n", text):
            Path(file[1]).write_text(text.replace("seeds: 5", "seeds: 1"))
        elif language == "python":
            exec(re.sub(r"epochs=15(, imgsz=320)?", f"**{SMALL}", text).replace("seeds=5", STUDY), names)
        elif language == "sh":
            lines = text.replace("\\\n", "").splitlines()
            for words in (shrunk(line) for line in lines if not re.search(TESTED_ELSEWHERE, line)):
                if "--plugin" in words:  # which would stay registered in this process
                    subprocess.run([sys.executable, "-m", "detlab", *words], check=True)
                else:
                    assert main(words) == 0, words


def test_the_page_of_settings_is_up_to_date():
    written = runpy.run_path(str(ROOT / "docs/settings_page.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text() == written, "Run `python docs/settings_page.py`."


def test_the_table_of_translated_settings_is_whole():
    page = (ROOT / "docs/migrating.md").read_text()
    assert [key for key in (*RENAMED, *RENAMED.values(), *MISSING) if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

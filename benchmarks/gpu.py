"""Everything that needs a GPU, in stages of under four minutes. Each prints its figures, and a failure stops no other.

python benchmarks/gpu.py bundle TEST_DATA
python benchmarks/gpu.py run [STAGE ...] [--device cpu]

`bundle` packs the wheels, images and weights that the stages need on a machine with Python 3.12, torch and no
network. `run` uses the standard library alone until it has installed them. `--device cpu` rehearses every stage, small.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUNDLE, SITE = ROOT / "build/gpu-bundle", ROOT / "build/gpu-site"
BCCD, PHOTOS, WEIGHTS = "bccd", "photos", "weights/yolov5nu-local.pt"
MOST_BUNDLE_MIB, PHOTO_COUNT, STAGE_SECONDS = 55, 176, 240
LEAST_BCCD_MAP = 0.56  # after 15 epochs at 320 px

# What a usual PyTorch image lacks. The peer's polars is too large to carry, and only reads its results.csv.
WHEELS = """albucore albumentations annotated-types cyclopts docstring-parser loky msgspec platformdirs pooch
pycocotools pydantic pydantic-core rich-rst simsimd stringzilla typing-extensions typing-inspection
ultralytics-opencv-headless ultralytics-thop""".split()  # noqa: SIM905
PLATFORMS = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014", "1")]


def bundle(data: Path) -> None:
    """The wheels have the versions that are installed here."""
    from importlib.metadata import version

    from peer import yolo_copy

    from detlab.cfg.yaml_files import read_yaml, write_yaml

    shutil.rmtree(BUNDLE, ignore_errors=True)
    download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *PLATFORMS
    pinned = [f"{name}=={version(name)}" for name in WHEELS]
    subprocess.run([sys.executable, "-m", "pip", *download, f"--dest={BUNDLE / 'wheels'}", *pinned], check=True)
    for file in [data / WEIGHTS, *filter(Path.is_file, (data / BCCD).rglob("*"))]:
        (copy := BUNDLE / file.relative_to(data)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    described = yolo_copy(data / "coco/val206", BUNDLE / PHOTOS, ("val",))
    write_yaml(described, {"val": "images/val", "names": read_yaml(described)["names"]})
    for file in (BUNDLE / PHOTOS).glob("*/val/*"):
        if int(file.stem) > PHOTO_COUNT:
            file.unlink()
    size = sum(file.stat().st_size for file in BUNDLE.rglob("*")) / 2**20
    print(f"{BUNDLE}: {size:.1f} MiB")
    sys.exit(f"That is over {MOST_BUNDLE_MIB} MiB." if size > MOST_BUNDLE_MIB else None)


def stages(device: str, out: Path) -> dict[str, list[str]]:
    """The arguments to Python of each stage."""
    rehearsal, on = device == "cpu", f"--device={device}"
    bccd = [f"--data={BUNDLE / BCCD}", "--imgsz=320", on]
    photos = [f"--data={BUNDLE / PHOTOS}", f"--out={out / 'throughput'}", on]
    photos += (
        ["--imgsz=64", "--batch=16", "--images=64"] if rehearsal else ["--imgsz=640", "--batch=128", "--images=14400"]
    )
    train = ["train.py", *bccd, "--epochs=15"]
    throughput = ["benchmarks/training.py", "throughput", *photos, "--repeats=1"]
    study = ["benchmarks/training.py", "study", *bccd, f"--out={out / 'study'}", "--repeats=1"]
    predict = ["benchmarks/prediction.py", str(BUNDLE / PHOTOS), f"--weights={BUNDLE / WEIGHTS}", on, "--repeats=1"]
    return {
        "train": [*train, f"--out={out / 'train'}"],
        "compiled": [*train, f"--out={out / 'compiled'}", f"--set=compile={not rehearsal}"],
        "tests": ["-m", "pytest", "-q", "-m", "gpu", "--numprocesses=4", "tests/training", "tests/evaluation"],
        "profile": ["benchmarks/training.py", "profile", *photos, f"--set=compile={not rehearsal}"],
        "throughput": [*throughput, "--sides=detlab", f"--set=compile={not rehearsal}"],
        "peer": [*throughput, "--sides=peer", "--epochs=2"],
        "peer-best": [*throughput, "--sides=peer" if rehearsal else "--sides=peer-best", "--epochs=2"],
        "study": [*study, "--epochs=1", "--imgsz=64"] if rehearsal else study,
        "predict": [*predict, "--imgsz=64" if rehearsal else "--copies=10"],
    }


def run(names: list[str], device: str, out: Path) -> None:
    if not (BUNDLE / "wheels").is_dir():
        sys.exit("There is no bundle. Run `make gpu-bundle` on a machine with a network.")
    if sys.version_info[:2] == (3, 12) and not SITE.exists():  # any other Python must have the packages already
        install = "install", "--quiet", "--no-index", "--no-deps", f"--target={SITE}"
        subprocess.run([sys.executable, "-m", "pip", *install, *(BUNDLE / "wheels").iterdir()], check=True)
    paths = [ROOT, SITE] if sys.version_info[:2] == (3, 12) else [ROOT]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    commands, failed = stages(device, out), []
    for name in names or commands:
        print(f"\n== {name}", flush=True)
        began, limit = time.perf_counter(), [] if device == "cpu" else ["timeout", "--kill-after=5", str(STAGE_SECONDS)]
        passed = not subprocess.run([*limit, sys.executable, *commands[name]], cwd=ROOT, env=environment).returncode
        if passed and name in ("train", "compiled"):
            passed = json.loads((out / name / "metrics.json").read_text())["metrics"]["AP"] >= LEAST_BCCD_MAP
        print(f"== {name} {'passed' if passed else 'FAILED'} in {time.perf_counter() - began:.0f} s", flush=True)
        if not passed:
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("bundle").add_argument("data", type=Path)
    running = actions.add_parser("run")
    running.add_argument("stages", nargs="*", metavar="STAGE", help=", ".join(stages("0", ROOT)))
    running.add_argument("--device", default="0")
    running.add_argument("--out", type=Path, default=ROOT / "runs" / time.strftime("gpu-%Y%m%d-%H%M%S"))
    options = parser.parse_args()
    if options.action == "bundle":
        bundle(options.data)
    elif unknown := set(options.stages) - stages("0", ROOT).keys():
        parser.error(f"unknown stage: {', '.join(unknown)}")
    else:
        run(options.stages, options.device, options.out.resolve())

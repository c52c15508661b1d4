"""Time the evaluator beside hotcoco, on 5,000 images and 750,000 made-up detections.

python benchmarks/evaluation.py instances_val2017.json [--repeats 7] [--clock cpu]
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import hotcoco
import numpy as np

from detlab.ablation.resampling import resample
from detlab.evaluation.coco_files import detections_as_coco, read_ground_truth
from detlab.evaluation.matching import match
from detlab.evaluation.records import Detections, GroundTruth
from detlab.evaluation.scoring import score
from detlab.utils.files import write_json

DETECTIONS_AN_IMAGE = 150
OUR_DRAWS, PEER_DRAWS = 200, 8

OUR_PROCESS = """
import sys
from pathlib import Path
from detlab.evaluation.scoring import score_files
score_files(Path(sys.argv[1]), Path(sys.argv[2]))
"""
PEER_PROCESS = """
import sys
from hotcoco import COCO, COCOeval
truth = COCO(sys.argv[1])
evaluation = COCOeval(truth, truth.load_res(sys.argv[2]), "bbox")
evaluation.evaluate(); evaluation.accumulate(); evaluation.summarize()
"""
COMPARING_PROCESS = """
import sys
from detlab.ablation.comparison import compare
compare(gt=sys.argv[1], detections=sys.argv[2:])
"""


def make_detections(truth: GroundTruth, seed: int) -> Detections:
    """Three tries at each object, ever looser, then clutter, half of it of a class that the image holds."""
    random = np.random.default_rng(seed)
    count = DETECTIONS_AN_IMAGE * len(truth.image_ids)
    tries = min(3 * len(truth.labels), count)
    objects = np.concatenate([np.arange(tries) // 3, random.integers(len(truth.labels), size=count - tries)])
    looseness = np.concatenate([np.resize([0.06, 0.15, 0.3], tries), np.full(count - tries, 1.0)])
    images, labels, boxes = truth.images[objects], truth.labels[objects], truth.boxes[objects]
    noise = random.normal(size=(count, 4)) * looseness[:, None]
    boxes = np.hstack([boxes[:, :2] + noise[:, :2] * boxes[:, 2:], boxes[:, 2:] * np.exp(noise[:, 2:])])
    stray = (looseness == 1) & (random.random(count) < 0.5)
    images[stray] = random.integers(len(truth.image_ids), size=stray.sum())
    labels[stray] = random.integers(len(truth.classes), size=stray.sum())
    scores = random.random(count) ** (1 + 12 * looseness) * (1 - 0.7 * looseness)
    detections = Detections(images, labels, boxes.round(3), scores.round(5))
    return detections.select(np.lexsort((-scores, images)))


def cpu_time() -> float:
    """Of this process with all its threads, and of its finished children."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure(works: list[Callable[[], object]], clock: Callable[[], float], repeats: int) -> np.ndarray:
    """[works, repeats] seconds. The works take turns, after one round of warm-up."""
    seconds = np.zeros((len(works), repeats + 1))
    for turn, index in np.ndindex(repeats + 1, len(works)):
        start = clock()
        works[index]()
        seconds[index, turn] = clock() - start
    return seconds[:, 1:]


def spread(seconds: np.ndarray) -> str:
    return f"{1000 * np.median(seconds):,.1f} ms ({1000 * seconds.min():,.1f} to {1000 * seconds.max():,.1f})"


def report(work: str, ours: np.ndarray, peer: np.ndarray, target: float) -> None:
    ratio = np.median(peer) / np.median(ours)
    print(f"{work}: detlab {spread(ours)}, hotcoco {spread(peer)}: {ratio:.2f}× its speed (target {target}×)")


def process(code: str, *files: Path) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", code, *files], check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ground_truth", type=Path)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--clock", choices=["wall", "cpu"], default="wall")
    options = parser.parse_args()
    clock, repeats = {"wall": time.perf_counter, "cpu": cpu_time}[options.clock], options.repeats

    truth = read_ground_truth(options.ground_truth)
    detections = make_detections(truth, seed=0)
    image_ids, category_ids = (
        np.take(truth.image_ids, detections.images),
        np.take(truth.category_ids, detections.labels),
    )
    rows = np.column_stack([image_ids, detections.boxes, detections.scores, category_ids])
    peer_truth = hotcoco.COCO(str(options.ground_truth))

    def peer_evaluation() -> hotcoco.COCOeval:
        evaluation = hotcoco.COCOeval(peer_truth, peer_truth.load_res(rows), "bbox")
        with redirect_stdout(io.StringIO()):
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return evaluation

    peer, figures = peer_evaluation(), score(truth, detections).metrics
    gap = np.abs(np.array(list(figures.values())) - peer.stats).max()
    print(f"{len(truth.image_ids):,} images, {len(detections):,} detections, AP {figures['AP']:.4f}")
    print(
        f"Largest gap between the two sets of 12 figures: {gap:.1e}. Median (range) of {repeats}, {options.clock} time."
    )
    report("From arrays", *measure([lambda: score(truth, detections), peer_evaluation], clock, repeats), target=2)

    with tempfile.TemporaryDirectory() as folder:
        files = [options.ground_truth, Path(folder, "a.json"), Path(folder, "b.json")]
        write_json(files[1], detections_as_coco(truth, detections), indent=-1)
        write_json(files[2], detections_as_coco(truth, make_detections(truth, seed=1)), indent=-1)
        works = [process(OUR_PROCESS, *files[:2]), process(PEER_PROCESS, *files[:2])]
        report("From files, whole process", *measure(works, clock, repeats), target=0.5)
        comparing = measure([process(COMPARING_PROCESS, *files)], clock, 1)
        print(f"Comparing two files with 1,000 draws, whole process: {spread(comparing)} (target 20 s)")

    table = match(truth, detections)
    works = [
        lambda: resample(table, draws=OUR_DRAWS),
        lambda: hotcoco.compare(peer, peer, n_bootstrap=PEER_DRAWS),
        lambda: hotcoco.compare(peer, peer, n_bootstrap=0),
    ]
    ours, with_draws, without_draws = measure(works, clock, repeats)
    report(
        "One bootstrap draw of one model", ours / OUR_DRAWS, (with_draws - without_draws) / PEER_DRAWS / 2, target=50
    )


if __name__ == "__main__":
    main()
